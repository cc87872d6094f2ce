"""Turn images and their labels into WebDataset shards with an index."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from chexds import command


def shard(args: argparse.Namespace) -> None:
    from chexds.data.sharding import make_shards

    make_shards(
        args.images,
        args.labels,
        args.out,
        size=args.size,
        split=args.split,
        seed=args.seed,
        classes=args.classes,
        workers=args.workers,
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds shard", description=__doc__)
    command.add_source(parser, required=True)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the shards")
    parser.add_argument("--size", type=command.positive, default=224, help="side in pixels (default: 224)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the split's seed (default: 0)")
    command.execute(parser, shard, argv)


if __name__ == "__main__":
    main()
