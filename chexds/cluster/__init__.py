"""Starting training processes."""
