"""A whole experiment on this machine, from shards to each repeat's ensemble."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from chexds.cluster.budget import budgeted, with_kept_plan
from chexds.cluster.display import Display
from chexds.cluster.local import Dispatcher, plan_here
from chexds.cluster.planning import Demands
from chexds.cluster.preflight import check_input
from chexds.cluster.workers import start_server
from chexds.config_files import load_config, shipped
from chexds.data.phantoms import write_phantoms
from chexds.data.pool import Pool
from chexds.data.sharding import ShardRequest
from chexds.data.shards import Shards
from chexds.data.staging import stage
from chexds.ensembling.fitting import ensemble_run, ensemble_together
from chexds.reporting.audit import shard_and_audit
from chexds.reporting.pool_summary import pool_summary
from chexds.reporting.results_table import results_table
from chexds.reporting.tracking import Tracker, how_to_open
from chexds.runs.experiment import Experiment, shard_request
from chexds.runs.own_shards import note_shards
from chexds.runs.repeats import Repeat
from chexds.runs.run_data import RunData
from chexds.stopping import Stopped

PHANTOMS = 3000


def plan_experiment(experiment: Experiment, demands: Demands) -> str:
    """Check everything, and write nothing."""
    counts = check_input(experiment := with_kept_plan(experiment), dry_run=True)
    return str(budgeted(experiment, lambda repeats: plan_here(repeats, counts, demands), counts)[1])


def run_experiment(experiment: Experiment, demands: Demands) -> str:
    """Print the progress, and return where the results are."""
    experiment = with_kept_plan(experiment)
    config, repeats = experiment.config, experiment.repeats
    repeats.claim()
    if isinstance(experiment.source, ShardRequest):
        print(shard_and_audit(experiment.source), flush=True)
    shards = experiment.join([Shards(stage(source, config.job.scratch)) for source in experiment.shards])
    if isinstance(shards, Pool):
        print(pool_summary(shards), flush=True)
    with repeats.reserved(repeats.tasks()):
        opened = repeats.open_all(shards, experiment.split)
        note_shards(repeats.path, experiment.shards)
        if not (isinstance(experiment.source, ShardRequest) or config.job.scratch) and any(
            map(Repeat.unfinished, repeats)
        ):
            shards.verify()
        _train_and_ensemble(experiment, shards, opened, demands)
    if repeats.repeated:
        print(f"{ensemble_together(repeats.path)}\n", flush=True)
    where = f"The results are in {repeats.path}. Start with {repeats.path / 'report.html'}."
    return f"{where}\n{how_to_open(repeats[0].run)}" if config.track else where


def run_demo(out: Path, overrides: Sequence[str]) -> str:
    config = load_config(shipped("configs") / "demo.yaml", overrides)
    start_server()
    print(f"Drawing {PHANTOMS:,} synthetic chest phantoms with planted findings in {out / 'phantoms'}", flush=True)
    images, labels = write_phantoms(out / "phantoms", PHANTOMS)
    return run_experiment(Experiment(config, out, shard_request(config, out, [images], labels)), Demands())


def _train_and_ensemble(experiment: Experiment, shards: Shards, opened: list[RunData], demands: Demands) -> None:
    """`opened` is each repeat's data. One's ensemble and report are made while the others' members train."""
    repeats = experiment.repeats
    with Tracker(repeats.config.track) as tracker, Display() as display, ThreadPoolExecutor(1) as reporter:
        reports: list[Future[None]] = []

        def report(repeat: Repeat) -> None:
            table = results_table(ensemble_run(repeat.run))
            display.print(f"\n{repeat.path}\n" * repeats.repeated + f"\n{table}\n")
            tracker.update(repeat.run, done=True)

        def finished(repeat: Repeat) -> None:
            reports.append(reporter.submit(report, repeat))

        tracker.update(repeats[0].run)  # MLflow takes seconds to start, and so do the workers.
        for repeat in repeats:
            waiting = repeat.unfinished()
            if kept := [name for name in repeat.config.members if name not in waiting]:
                display.print(
                    f"{repeat.path.name}: " * repeats.repeated + f"Kept the finished members: {', '.join(kept)}"
                )
            if not waiting:
                finished(repeat)
        try:
            if len(reports) < len(repeats):
                display.print("Checking the networks, and fetching pretrained weights that are not cached.")
                counts = [data.counts() for data in opened]
                divided, plan = budgeted(experiment, lambda repeats: plan_here(repeats, counts, demands), counts)
                if divided is not experiment:
                    divided.repeats.open_all(shards, None)  # which records the minutes
                    display.print(f"{plan}\n")
                data = {repeat.path: run_data for repeat, run_data in zip(repeats, opened, strict=True)}
                Dispatcher(plan, shards, data, display, lambda repeat: tracker.update(repeat.run), finished).run()
            for pending in reports:
                pending.result()
        except (Stopped, KeyboardInterrupt):
            reporter.shutdown(cancel_futures=True)
            raise
