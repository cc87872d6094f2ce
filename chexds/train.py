"""Train one member of a config. Start it with `accelerate launch`, on any number of ranks, or alone."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from chexds import command


def train(args: argparse.Namespace) -> None:
    from chexds.experiment.config import find_member, load_config

    config = load_config(args.config, args.overrides)
    name = find_member(config, args.member)

    from chexds.data.shards import Shards
    from chexds.experiment.run_folder import RunFolder
    from chexds.experiment.tracking import Tracker

    shards, run = Shards(args.shards), RunFolder(args.out)

    from chexds.training.ranks import Ranks
    from chexds.training.recipe import train_member

    ranks = Ranks()
    ranks.on_main(shards.verify)
    data = ranks.on_main(lambda: run.open(config, shards, args.split, [name]))
    with Tracker(run, config.track) as tracker:
        train_member(config.members[name], shards, data, run.member(name), ranks, tracker.update)
        ranks.leave()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds train", description=__doc__)
    parser.add_argument("--config", required=True, help=command.CONFIG_HELP)
    parser.add_argument("--member", required=True, metavar="NAME_OR_INDEX", help="a name, or a position from 0")
    parser.add_argument("--shards", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    parser.add_argument("--split", help=f"split the shards anew: {command.SPLIT_HELP}")
    command.add_overrides(parser)
    command.execute(parser, train, argv)


if __name__ == "__main__":
    main()
