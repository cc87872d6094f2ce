"""Label files, images, splits and shards. Nothing here imports torch."""
