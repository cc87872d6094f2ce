"""Training a study's trials, one after another, on one device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optuna

from chexds import stopping
from chexds.config import Config
from chexds.config_files import load_config
from chexds.data.alignment import align_predictions
from chexds.data.shards import Shards
from chexds.ensembling.methods import METHODS, held_out
from chexds.errors import ChexdsError, describe, is_out_of_memory
from chexds.evaluation.metrics import summarise
from chexds.ownership import RESULT, STATE
from chexds.runs.experiment import Experiment
from chexds.runs.opening import open_run
from chexds.runs.run_data import RunData, read_config
from chexds.runs.run_folder import RunFolder
from chexds.training.distributed import DistributedContext
from chexds.training.listener import Listener
from chexds.training.recipe import train_member
from chexds.tuning.study import Study, shown

CHECKS, FIRST_CHECK = 10, 4
"""A member is judged at each tenth of its epochs, from the fourth on: a high learning rate looks worse at first."""


class _Pruned(stopping.Stopped):
    """The trial is below the median of those before it."""


@dataclass
class TrialRunner:
    study: Study
    experiment: Experiment
    shards: Shards
    deadline: float
    """By `time.time()`. The trial that is then running is saved, and the next command continues it."""
    tell: Callable[[str, Any], None]
    """Hears that a trial's folder has `changed`, and how it has `progressed`."""

    @stopping.listening(defer=True)
    def run(self) -> None:
        context = DistributedContext(self.study.config.job)
        while time.time() < self.deadline:
            stopping.check()
            with self.study.next_trial() as trial:
                if trial is None:
                    return
                try:
                    self._run_trial(trial, context)
                except stopping.Stopped:
                    self.study.note(trial, "stopped")
                    if stopping.asked():
                        raise
                finally:
                    self._changed(self.study.folder(trial.number))

    def _changed(self, run: RunFolder) -> None:
        if run.config_file.exists():
            self.tell("changed", run.path)

    def _run_trial(self, trial: optuna.Trial, context: DistributedContext) -> None:
        run, title = self.study.folder(trial.number), f"trial {trial.number}"
        print(f"{title}: {', '.join(f'{key}={shown(value)}' for key, value in trial.params.items())}", flush=True)
        try:
            if trial.params.keys() != self.study.space.keys():
                raise ChexdsError("It was killed while its values were drawn.")
            config, experiment = load_config(self.study.config, trial.params), self.experiment
            data = open_run(
                run, config, self.shards, experiment.split, list(config.members), (0, 1), experiment.other_patients
            )
            for number, (name, member) in enumerate(config.members.items()):
                listener = Listener(lambda: self._changed(run), self._judge(trial, number, name))
                train_member(member, self.shards, data, run.member(name), context, listener)
            self.study.end(trial, "complete", value := validation_score(run, read_config(run), data))
            print(f"{title}: validation AUROC {value:.4f}", flush=True)
        except _Pruned:
            self.study.end(trial, "pruned")
            print(f"{title}: pruned", flush=True)
        except (ChexdsError, RuntimeError) as error:
            if not isinstance(error, ChexdsError) and not is_out_of_memory(error):
                raise
            self.study.end(trial, "failed", error=describe(error))
            print(f"{title}: failed. {describe(error)}", flush=True)
        for folder in run.members():  # The winner is trained anew, and a study's weights would fill a disk.
            STATE.remove(*folder.checkpoints())
            RESULT.remove(folder.weights)

    def _judge(self, trial: optuna.Trial, number: int, name: str) -> Callable[[dict[str, Any]], None]:
        def progressed(now: dict[str, Any]) -> None:
            self.tell("progressed", (f"trial {trial.number}/{name}", now))
            if time.time() > self.deadline:
                raise stopping.Stopped
            if now.get("best_val_auroc") is None:
                return
            # All that it has passed are reported, since trials may differ in their epochs.
            passed = range(FIRST_CHECK, min(CHECKS, CHECKS * int(now["epoch"]) // now["epochs"] + 1))
            for step in (due := sorted({number * CHECKS + check for check in passed} - reported)):
                trial.report(now["best_val_auroc"], step)
                reported.add(step)
            if due and trial.should_prune():
                raise _Pruned

        reported = set(trial.study.trials[trial.number].intermediate_values)
        return progressed


def validation_score(run: RunFolder, config: Config, data: RunData) -> float:
    """The mean AUROC of the ensemble, on validation patients that its weights were not fitted to."""
    names = list(config.members if config.ensemble.classical else config.networks)
    val = align_predictions(data.labels, {"val": [run.member(name).predictions("val") for name in names]})["val"]
    methods = METHODS if config.ensemble.method == "best" else [config.ensemble.method]
    each = [held_out(method, val, config.seed, config.ensemble) for method in methods] if len(names) > 1 else val.scores
    labels = val.labels
    return max(summarise(labels.classes, labels.targets, scores, labels.sources())["mean_auroc"] for scores in each)
