"""Shard, train every member on all local GPUs (or the CPU), and fit the ensemble. Repeat it to continue."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from chexds import command
from chexds.errors import ChexdsError

if TYPE_CHECKING:
    from chexds.experiment.run_folder import RunFolder
    from chexds.experiment.settings import Config


def run_all(args: argparse.Namespace) -> None:
    if any([args.images, args.labels, args.classes]) if args.shards else not (args.images and args.labels):
        raise ChexdsError("Give either --shards, or both --images and --labels.")

    from chexds.experiment.config import load_config

    config = load_config(args.config, args.overrides)

    from chexds.data.sharding import make_shards
    from chexds.data.shards import Shards
    from chexds.evaluation.table import results_table
    from chexds.experiment.run_folder import RunFolder
    from chexds.experiment.tracking import Tracker, how_to_open
    from chexds.fusion.ensembling import ensemble_run

    run = RunFolder(args.out)
    if not args.shards:
        make_shards(
            args.images,
            args.labels,
            run.shards,
            size=config.data.size,
            split=args.split,
            seed=config.data.split_seed,
            classes=args.classes,
            workers=args.workers,
        )
    shards = Shards(args.shards or run.shards)
    data = run.open(config, shards, args.split if args.shards else None, list(config.members))
    with Tracker(run, config.track) as tracker:
        tracker.update()
        if kept := _finished(config, run):
            print(f"Kept the finished members: {', '.join(kept)}")
        if waiting := [name for name in config.members if name not in kept]:
            from chexds.cluster.local import train_members

            if args.shards:
                shards.verify()
            train_members(config, waiting, shards, data, run, args.ranks, tracker.update)
        print(f"\n{results_table(ensemble_run(run))}\n", flush=True)
    print(f"The results are in {run.path}. " + (how_to_open(run) if config.track else ""))


def _finished(config: "Config", run: "RunFolder") -> list[str]:
    """A classical member is not, if its source is about to be trained anew."""
    return [
        name
        for name, member in config.members.items()
        if run.member(name).finished() and run.member(getattr(member, "source", name)).finished()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds run", description=__doc__)
    parser.add_argument("config", metavar="CONFIG", help=command.CONFIG_HELP)
    command.add_source(parser, required=False)
    parser.add_argument("--shards", type=Path, metavar="DIR", help="existing shards, instead of --images and --labels")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    parser.add_argument("--ranks", type=command.positive, metavar="N", help="processes (default: one per GPU, or one)")
    command.add_overrides(parser)
    command.execute(parser, run_all, argv)
