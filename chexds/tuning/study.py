"""A study's folder: Optuna's journal, a run folder for each trial, and the winning config."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import distribution_to_json
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from chexds.config import Config
from chexds.config_files import config_values, load_config, parse_config, store_code
from chexds.data.tables import csv_text
from chexds.errors import ChexdsError
from chexds.ownership import HIDDEN, LOCK, RESULT, STATE
from chexds.runs.run_folder import FORMAT_VERSION, STORE, STUDY, TRIALS, RunFolder
from chexds.storage import Busy, fingerprint, locked, read_json, write_json, write_text, yaml_text
from chexds.tuning.space import Space, own_values

NAME = "chexds"
RANDOM_TRIALS = 6
"""Before TPE has results to go by."""
FINISHED_BEFORE_PRUNING = 3


@dataclass(frozen=True)
class Study:
    """Any number of processes on any nodes may work on one. Each holds the lock of the trial that it trains."""

    path: Path
    config: Config
    space: Space
    trials: int

    @property
    def best_file(self) -> Path:
        return self.path / "best.yaml"

    @property
    def _journal(self) -> Path:
        return self.path / "journal.log"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_storage"}

    @cached_property
    def _storage(self) -> JournalStorage:
        """An append-only file, whose lock is the creation of another. Unlike SQLite, that is safe on NFS."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        return JournalStorage(JournalFileBackend(str(self._journal), JournalFileOpenLock(str(self._journal))))

    def _load(self, draw: int = 0) -> optuna.Study:
        """Each `draw` has its own random numbers, so that two processes never try the same values."""
        seed = (self.config.seed + draw) % 2**32
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=True
            )
        pruner = optuna.pruners.MedianPruner(n_startup_trials=FINISHED_BEFORE_PRUNING, n_min_trials=2)
        return optuna.load_study(study_name=NAME, storage=self._storage, sampler=sampler, pruner=pruner)

    def open(self, data: str) -> None:
        """Start it, or check that it is continued as it began. `data` is the fingerprint of its labels and split."""
        settings = {key: value for key, value in config_values(self.config).items() if key not in {"job", "track"}}
        space = {key: distribution_to_json(distribution) for key, distribution in self.space.items()}
        record = {
            "format_version": FORMAT_VERSION,
            "config": settings,
            "search space": space,
            "data set or split": data,
        }
        if (self.path / "config.yaml").exists() or (self.path / "repeats").exists():
            raise ChexdsError(f"{self.path} holds a run. Choose another --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / LOCK):
            RESULT.claim([self.best_file, self.path / "trials.csv", self._journal, self.path / STORE])
            if (self.path / STUDY).exists():
                old = read_json(self.path / STUDY, FORMAT_VERSION)
                old["config"] = config_values(parse_config(old["config"]))  # A later release has more defaults.
                for key in {"job", "track"}:
                    del old["config"][key]
                if changed := [key for key in list(record)[1:] if fingerprint(old[key]) != fingerprint(record[key])]:
                    raise ChexdsError(f"{self.path} holds a study with another {changed[0]}. Choose another --out.")
                return
            write_text(self._journal, "", STATE)
            study = optuna.create_study(storage=self._storage, study_name=NAME, direction="maximize")
            if own := own_values(self.config, self.space):
                study.enqueue_trial(own)
            store_code(self.config, self.path)
            write_json(self.path / STUDY, record, STATE)

    def folder(self, number: int) -> RunFolder:
        return RunFolder(self.path / TRIALS / f"{number:04d}")

    def begun(self) -> list[FrozenTrial]:
        return [trial for trial in self._load().trials if trial.state != TrialState.WAITING]

    def left(self) -> int:
        """The trials that have yet to end."""
        begun = self.begun()
        return max(self.trials, len(begun)) - sum(trial.state.is_finished() for trial in begun)

    @contextmanager
    def next_trial(self) -> Iterator[optuna.Trial | None]:
        """One that was interrupted, or else a new one, or None if other processes have all that are left."""
        with ExitStack() as held:

            def hold(number: int) -> bool:
                try:
                    held.enter_context(locked(self.path / HIDDEN / TRIALS / str(number), wait=0))
                except Busy:
                    return False
                return True

            with locked(self.path / LOCK):
                study, trial = self._load(len(begun := self.begun())), None
                for old in begun:
                    if old.state == TrialState.RUNNING and not trial and hold(old.number):
                        id = self._storage.get_trial_id_from_study_id_trial_number(
                            self._storage.get_study_id_from_name(NAME), old.number
                        )
                        trial = optuna.Trial(study, id)
                if not trial and len(begun) < self.trials:
                    hold((trial := study.ask(self.space)).number)
                if trial:
                    self.note(trial, "running")
            yield trial

    def note(self, trial: optuna.Trial, state: str, **outcome: Any) -> None:
        (folder := self.folder(trial.number)).path.mkdir(parents=True, exist_ok=True)
        record = {"format_version": FORMAT_VERSION, "params": trial.params, "state": state, **outcome}
        write_json(folder.trial_file, record, STATE)

    def end(self, trial: optuna.Trial, state: str, value: float | None = None, error: str | None = None) -> None:
        """Record it as `complete`, `pruned` or `failed`, and bring the table and the winning config up to date."""
        with locked(self.path / LOCK):
            self.note(trial, state, value=value, error=error)
            trial.set_user_attr("state", state)
            # TPE learns nothing from a trial that it is told has failed, and so would try such values again and again.
            trial.study.tell(trial, value, TrialState.COMPLETE if state == "complete" else TrialState.PRUNED)
            rows = self.ranking()
            write_text(self.path / "trials.csv", csv_text({key: [row[key] for row in rows] for key in rows[0]}))
            if rows[0]["state"] == "complete":
                write_text(self.best_file, self._best_text(rows))

    def ranking(self) -> list[dict[str, Any]]:
        """The trials that have ended, the best first."""
        rows = [
            {
                "trial": trial.number,
                "state": trial.user_attrs["state"],
                "val_auroc": trial.value if trial.state == TrialState.COMPLETE else None,
                **{key: trial.params.get(key) for key in self.space},
            }
            for trial in self.begun()
            if trial.state.is_finished()
        ]
        return sorted(rows, key=lambda row: (row["val_auroc"] is None, -(row["val_auroc"] or 0)))

    def _best_text(self, rows: list[dict[str, Any]]) -> str:
        best = rows[0]
        config = load_config(self.config, {key: best[key] for key in self.space})
        store_code(config, self.path)
        return (
            f"# Trial {best['trial']}, the best of {len(rows)}, with a validation AUROC of {best['val_auroc']:.4f}.\n"
            "# It was chosen by that score, which therefore overstates it. No trial has scored the test set.\n"
            + yaml_text(config_values(config))
        )


def shown(value: object) -> str:
    """A parameter's value."""
    return f"{value:.3g}" if isinstance(value, float) else str(value)
