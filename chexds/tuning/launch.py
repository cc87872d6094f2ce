"""Starting a study's workers: one for each device of this machine, or for each task of a SLURM array."""

import math
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chexds import stopping
from chexds.cluster import slurm, workers
from chexds.cluster.display import Display
from chexds.cluster.machine import Machine, given_cores, this_machine
from chexds.cluster.overview import aligned
from chexds.cluster.preflight import inspect_network
from chexds.cluster.resources import Resources, Size
from chexds.config import seconds_of
from chexds.config_files import config_values, load_config, shipped
from chexds.data.shards import Shards
from chexds.data.staging import stage
from chexds.errors import ChexdsError
from chexds.evaluation.metrics import summarise
from chexds.reporting.tracking import Tracker, how_to_open
from chexds.runs.experiment import Experiment
from chexds.runs.opening import open_run
from chexds.runs.run_folder import RunFolder
from chexds.storage import fingerprint, write_once, yaml_text
from chexds.training import costs
from chexds.tuning.space import search_space
from chexds.tuning.study import Study, shown

SHOWN_TRIALS = 10


def tune(experiment: Experiment, searches: Sequence[str], trials: int, budget: str | None, at_once: int | None) -> str:
    """Run trials until there are so many, or the budget is spent. Return the best ones as a table."""
    deadline = experiment.started + _seconds(experiment, budget)
    study, shards = _open(experiment, searches, trials)
    if left := study.left():
        machine, memory = _inspect(study, len(shards.labels.classes))
        count = min(left, at_once or math.inf, len(machine.gpus) or machine.cores, max(1, machine.memory // memory))
        _supervise(study, experiment, shards, deadline, _environments(machine, int(count)))
    return _summary(study, experiment)


def submit_study(
    experiment: Experiment, searches: Sequence[str], trials: int, budget: str | None, resources: Resources
) -> str:
    """Queue an array whose tasks each run trials on one GPU, and after it a job that brings MLflow up to date."""
    _seconds(experiment, budget)
    if resources.nodes > 1 or (resources.fixed_ranks or 1) > 1:
        raise ChexdsError("A trial has one GPU. Use --at-once to run more of them side by side.")
    resources.check(1)
    study, shards = _open(experiment, searches, trials)
    if not (left := study.left()):
        return _summary(study, experiment)
    memory = _inspect(study, len(shards.labels.classes), "cuda" if resources.uses_gpus else "cpu")[1]
    out, text = study.path.absolute(), yaml_text(config_values(study.config))
    write_once(config := out / f"config-{fingerprint(text)}.yaml", text.encode())
    arguments = [str(config), *_data_flags(experiment), f"--out={out}", f"--trials={trials}", "--at-once=1"]
    arguments += [f"--search={search}" for search in searches] + [f"--budget={budget}"] * bool(budget)

    (jobs := slurm.Jobs(out)).folder.mkdir(exist_ok=True)
    tasks = min(left, resources.at_once or len(resources.machine().gpus) or 4)
    options = [f"--output={jobs.output(array=True)}", f"--array=0-{tasks - 1}", "--job-name=chexds-tune"]
    options += [*resources.for_training(Size(1, 1.5 * memory)), str(shipped("slurm") / "train.sbatch"), *arguments]
    array = slurm.sbatch(options, False, "", CHEXDS_COMMAND="tune", CHEXDS_SAVE_SECONDS=str(resources.warning * 2 // 3))
    if study.config.track:
        track = shlex.join([sys.executable, "-m", "chexds", "track", str(out)])
        options = [f"--output={jobs.output(array=False)}", f"--dependency=afterany:{array}", "--job-name=chexds-track"]
        slurm.sbatch([*options, *resources.for_one_process(), f"--wrap={track}"], False, "")
    return f"Submitted job {array}, of {tasks} task(s). Follow it with `chexds status {study.path}`."


def _data_flags(experiment: Experiment) -> list[str]:
    """Those that give the same data and split, from any folder."""
    named: list[tuple[str, Any]] = [("shards", source) for source in experiment.shards]
    named += [("split", experiment.split), ("class-map", experiment.pooling.class_map)]
    flags = [f"--{name}={Path(value).absolute() if Path(value).exists() else value}" for name, value in named if value]
    flags += ["--other-patients"] * experiment.other_patients
    return flags + ["--same-patients"] * (experiment.pooling.patients == "same")


def _seconds(experiment: Experiment, budget: str | None) -> float:
    return seconds_of(load_config(experiment.config, {"budget": budget}).budget or "") if budget else math.inf


def _open(experiment: Experiment, searches: Sequence[str], trials: int) -> tuple[Study, Shards]:
    """Whatever would fail every trial is refused here, in a folder that stands in for one."""
    if experiment.config.folds > 1 or experiment.config.budget:
        raise ChexdsError("A trial has one fold, and no budget but train.minutes. Pass folds=1 and budget=null.")
    config = experiment.repeats.config
    study = Study(experiment.out, config, search_space(config, searches), trials)
    shards = experiment.join([Shards(stage(source, config.job.scratch)) for source in experiment.shards])
    if not config.job.scratch:
        shards.verify()
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(Path(scratch)), config, shards, experiment.split, list(config.members)
        data = open_run(*run, other_patients=experiment.other_patients, stands_for=RunFolder(study.path))
    val = data.labels.take(data.rows("val").tolist())
    if summarise(val.classes, val.targets, val.targets, val.sources())["mean_auroc"] is None:
        raise ChexdsError("No finding has both label values in the validation set, so no trial could be scored.")
    study.open(data.fingerprint)
    return study, shards


def _inspect(study: Study, classes: int, device: str | None = None) -> tuple[Machine, float]:
    """Also fetch the weights of every backbone that may be tried. Return the machine, and the bytes of one worker."""
    choices = [{key: value} for key, values in study.space.items() for value in getattr(values, "choices", [])]
    configs = [load_config(study.config, change) for change in [{}, *choices]]
    networks = list(
        {(own.backbone, own.pretrained): own for config in configs for own in config.networks.values()}.values()
    )
    calls = [(inspect_network, network, True, 0, classes) for network in networks]
    machine, *works = workers.call_each([(this_machine,), *calls], min(4, given_cores()))
    device = device or ("cuda" if machine.gpus else "cpu")
    pairs = zip(networks, works, strict=True)
    return machine, max(costs.host_memory(network, work, device, network.batch_size) for network, work in pairs)


def _environments(machine: Machine, count: int) -> list[dict[str, str]]:
    threads = os.environ.get("OMP_NUM_THREADS") or str(
        max(1, min(4 if machine.gpus else machine.cores, machine.cores // count))
    )
    gpus = [{"CUDA_VISIBLE_DEVICES": gpu.id} for gpu in machine.gpus[:count]] or [{}] * count
    return [{"OMP_NUM_THREADS": threads, **gpu, **workers.group_environments(1)[0]} for gpu in gpus]


@stopping.listening(defer=True)
def _supervise(
    study: Study, experiment: Experiment, shards: Shards, deadline: float, environments: list[dict[str, str]]
) -> None:
    group: list[workers.Worker] = []
    now: dict[workers.Worker, tuple[str, dict[str, Any]]] = {}
    with Tracker(study.config.track) as tracker, Display() as display:
        try:
            for environment in environments:
                group.append(workers.Worker(_work, study, experiment, shards, deadline, environment=environment))
            while running := [worker for worker in group if not worker.outcome]:
                workers.wait_for_news(running, 0.25)
                for worker in running:
                    for kind, value in worker.events():
                        if kind == "changed":
                            tracker.update(RunFolder(value), done=True)
                        elif kind == "progressed":
                            now[worker] = value
                        elif kind == "err" or value.startswith("trial "):
                            display.print(value, error=kind == "err")
                    if stopping.asked():
                        worker.ask_to_stop()
                display.show({now[worker][0]: ("", now[worker][1]) for worker in running if worker in now}, 0)
        finally:
            for worker in group:
                worker.kill()
    stopping.check()
    for outcome in filter(None, (worker.outcome for worker in group)):
        if outcome.kind != "returned":
            raise ChexdsError(outcome.value) if outcome.kind == "failed" else stopping.Stopped


def _work(study: Study, experiment: Experiment, shards: Shards, deadline: float) -> None:
    from chexds.tuning.trials import TrialRunner

    TrialRunner(study, experiment, shards, deadline, workers.tell).run()


def _summary(study: Study, experiment: Experiment) -> str:
    rows, left = study.ranking(), study.left()
    rest = f"{left} trial(s) have not ended. Run the same command to continue.\n" * bool(left)
    if not rows:
        return rest.strip()
    if rows[0]["state"] != "complete":
        if left:
            return rest.strip()
        raise ChexdsError(f"Every trial failed. The first: {study.folder(0).trial()['error']}")
    table = [["trial", "val AUROC", *study.space]] + [
        [str(row["trial"]), f"{row['val_auroc']:.4f}", *(shown(row[key]) for key in study.space)]
        for row in rows[:SHOWN_TRIALS]
        if row["state"] == "complete"
    ]
    states = [row["state"] for row in rows]
    counts = ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))
    command = shlex.join(["chexds", "run", str(study.best_file), *_data_flags(experiment), "--out=RUN"])
    mlflow = f"\n{how_to_open(study.folder(0))}" * study.config.track
    return (
        f"\n{aligned(table)}\n\nTrials: {counts}. The best of many scores overstates its trial.\n"
        f"{rest}Train the winner, and score the test set, with:\n  {command}{mlflow}"
    )
