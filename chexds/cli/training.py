"""The commands that make shards and train."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import chexds
from chexds import stopping
from chexds.cli.execution import show
from chexds.cli.parser import CONFIG_HELP, SPLIT_HELP, Parser, given, positive
from chexds.data.options import LabelOptions, ShardOptions
from chexds.errors import ChexdsError

if TYPE_CHECKING:
    from chexds.config import Config
    from chexds.runs.experiment import Experiment


def shard(parser: Parser) -> None:
    """Turn images and their labels into WebDataset shards with an index."""
    parser.add_source(required=True)
    parser.add("--out", type=Path, required=True, metavar="DIR", help="the folder for the shards")
    parser.add("--size", type=positive, help="side in pixels (default: 224)")
    parser.add("--seed", type=int, metavar="N", help="the split's seed (default: 0)")
    args = parser.parse()
    options = given(ShardOptions, args) | given(LabelOptions, args)
    show(chexds.make_shards(args.images, args.labels, args.out, **options))


def run(parser: Parser) -> None:
    """Shard, train the members side by side on all local GPUs (or the CPU), and fit the ensemble.

    Repeat it to continue.
    """
    parser.add_experiment()
    parser.add(
        "--ranks", type=positive, metavar="N", help="processes for each member (default: the scheduler's choice)"
    )
    parser.add("--at-once", type=positive, metavar="N", help="the most jobs that run at a time")
    parser.add("--dry-run", action="store_true", help="check everything, print the plan, and write nothing")
    config = _config(args := parser.parse())
    from chexds.cluster.workers import start_server

    start_server()  # It imports torch while this process imports the rest.
    from chexds.auto import plan_automatically
    from chexds.cluster.experiment import Demands, plan_experiment, run_experiment

    experiment, demands = _experiment(args, config), Demands(args.ranks, args.at_once)
    if _is_auto(args):
        experiment = plan_automatically(experiment, _overrides(args), args.dry_run, demands)
    show((plan_experiment if args.dry_run else run_experiment)(experiment, demands))


def submit(parser: Parser) -> None:
    """Check a run, then queue on SLURM whatever it still lacks: sharding, arrays of training tasks and the ensemble."""
    parser.add_experiment()
    parser.add("--dry-run", action="store_true", help="check everything, and print the sbatch commands")
    add = parser.add_slurm()
    add("--cpu-partition", metavar="NAME", help="for sharding and the ensemble, which use no GPU (default: the same)")
    add("--at-once", type=positive, metavar="N", help="the most tasks of an array that run at a time")
    add("--total-gpus", type=positive, metavar="N", help="those that you expect to get at once (default: one node's)")
    add("--gpu-memory", type=positive, metavar="GB", help="of each GPU (default: 40)")
    add("--train-sbatch", action="append", metavar="OPTION", help="for training only")
    config = _config(args := parser.parse())
    from chexds.cluster.submission import Resources, submit_experiment

    experiment, resources = _experiment(args, config), Resources(**given(Resources, args))
    if _is_auto(args):
        from chexds.auto import plan_automatically

        experiment = plan_automatically(experiment, _overrides(args), args.dry_run, resources)
    submit_experiment(experiment, resources, args.dry_run)


def tune(parser: Parser) -> None:
    """Search a config's settings with Optuna, with a trial on each device, and write the best config.

    No trial scores the test set. Repeat it to continue, or with more --trials.
    """
    parser.add("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_shards("several are pooled", required=True)
    parser.add("--out", type=Path, required=True, metavar="DIR", help="the study's folder")
    about = "KEY=LOW..HIGH, KEY=A,B,C, or KEY for its usual range (default: learning rates, weight decay and crops)"
    parser.add("--search", action="append", default=[], metavar="KEY=VALUES", help=about)
    parser.add("--trials", type=positive, default=30, metavar="N", help="in all (default: %(default)s)")
    parser.add("--budget", metavar="TIME", help="stop after this time, such as 2h, and save the running trials")
    parser.add("--at-once", type=positive, metavar="N", help="trials at a time (default: one per GPU, or per core)")
    parser.add("--split", help=f"split the shards anew: {SPLIT_HELP}")
    parser.add("--submit", action="store_true", help="run the trials in a SLURM array")
    parser.add_pooling()
    parser.add_overrides()
    parser.add_slurm()
    args = parser.parse()
    config = chexds.load_config(args.config, args.overrides)
    from chexds.cluster.workers import start_server

    start_server()
    from chexds.cluster.resources import Resources
    from chexds.tuning import launch

    search = _experiment(args, config), args.search, args.trials, args.budget
    if args.submit:
        return show(launch.submit_study(*search, Resources(**given(Resources, args))))
    if given(Resources, args).keys() - {"at_once"}:
        raise ChexdsError("The SLURM flags need --submit.")
    show(launch.tune(*search, args.at_once))


@stopping.listening(defer=True)
def train(parser: Parser) -> None:
    """Train one member of a config. Start it with `accelerate launch`, on any number of ranks, or alone."""
    parser.add("--config", required=True, help=CONFIG_HELP)
    parser.add("--member", required=True, help="a name, or a position from 0 over all seeds and folds")
    parser.add_shards("several are pooled", required=True)
    parser.add("--out", type=Path, required=True, metavar="RUN", help="the run folder")
    parser.add("--split", help=f"split the shards anew: {SPLIT_HELP}")
    parser.add_pooling()
    parser.add_repeats()
    parser.add_overrides()
    args = parser.parse()
    from chexds.cluster.task import train_task

    train_task(_experiment(args, chexds.load_config(args.config, _overrides(args))), args.member)


def demo(parser: Parser) -> None:
    """Run the whole flow on synthetic chest phantoms. It downloads nothing."""
    parser.add("--out", type=Path, default=Path("runs/demo"), metavar="RUN", help="default: runs/demo")
    parser.add_overrides()
    args = parser.parse()
    from chexds.cluster.experiment import run_demo

    show(run_demo(args.out, args.overrides))


def status(parser: Parser) -> None:
    """Show each member's state, stage, epoch, best score, speed and time left, and the error of one that failed."""
    parser.add("run", type=Path, metavar="RUN")
    args = parser.parse()
    from chexds.cluster.overview import overview

    show(overview(args.run))


def doctor(parser: Parser) -> None:
    """Check that this machine can train, and time the fast paths on it. Later runs use the timings."""
    about = "whose networks to time (default: chexds on a GPU, demo on a CPU)"
    parser.add("config", nargs="?", metavar="CONFIG", help=about)
    parser.add("--shards", metavar="DIR", help="measure how fast these are read")
    parser.add("--submit", action="store_true", help="run the checks on a compute node")
    parser.add_overrides()
    parser.add_slurm()
    args = parser.parse()
    if args.config and "=" in args.config and not Path(args.config).exists():
        args.config, args.overrides = None, [args.config, *args.overrides]
    chexds.load_config(args.config or "demo", args.overrides)
    from chexds.cluster.diagnosis import diagnose
    from chexds.cluster.submission import Resources, submit_doctor

    if args.submit:
        return show(submit_doctor(args.config, args.overrides, args.shards, Resources(**given(Resources, args))))
    if given(Resources, args).keys() - {"ranks"}:
        raise ChexdsError("The SLURM flags need --submit.")
    failed = 0
    for finding in diagnose(args.config, args.overrides, args.shards, args.ranks or 1):
        failed += finding.state == "FAILED"
        show(f"{finding.state:<8}{finding.subject + ':':<13} {finding.text}")
    if failed:
        raise ChexdsError(f"{failed} check{'s' * (failed > 1)} failed.")


def schema(parser: Parser) -> None:
    """Print the config's JSON Schema, with which an editor completes and checks a config."""
    parser.parse()
    from chexds.config_files import schema_text

    show(schema_text())


def _config(args: argparse.Namespace) -> "Config":
    for_images = [args.images, args.labels, args.resize, args.skip_bad, given(LabelOptions, args)]
    if any(for_images) if args.shards else not args.images:
        raise ChexdsError("Give either --shards, or --images with their --labels and the flags on how to read them.")
    if not _is_auto(args):
        return chexds.load_config(args.config, _overrides(args), args.start_from)
    from chexds.config_files import blank_config

    return blank_config(_overrides(args), args.start_from)


def _is_auto(args: argparse.Namespace) -> bool:
    from chexds.config_files import is_auto

    return is_auto(args.config)


def _overrides(args: argparse.Namespace) -> list[str]:
    """--budget and --folds set the config's keys of those names."""
    flags = {key: getattr(args, key, None) for key in ("budget", "folds")}
    return [*args.overrides, *(f"{key}={value}" for key, value in flags.items() if value is not None)]


def _experiment(args: argparse.Namespace, config: "Config") -> "Experiment":
    from chexds.data.pool import Pooling
    from chexds.runs.experiment import Experiment, shard_request

    pooling = Pooling(args.class_map, "same" if args.same_patients else None)
    rest = getattr(args, "seeds", 1), args.other_patients, pooling
    if args.shards:
        return Experiment(config, args.out, args.shards, args.split, *rest)
    options = ShardOptions(**given(ShardOptions, args)), LabelOptions(**given(LabelOptions, args))
    request = shard_request(config, args.out, args.images, args.labels, *options)
    return Experiment(config, args.out, request, None, *rest)
