"""A run repeated over seeds and folds. Each repeat is a whole run folder of its own, under `RUN/repeats`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from chexds.config import Config, Member
from chexds.config_files import find_member
from chexds.data.shards import Shards
from chexds.data.splits import SplitSource
from chexds.errors import ChexdsError
from chexds.ownership import HIDDEN, RESULT, STATE
from chexds.runs.opening import claim_run, open_run
from chexds.runs.run_data import RunData
from chexds.runs.run_folder import FORMAT_VERSION, REPEATS, STORE, RunFolder, repeats_lock, summary_files
from chexds.storage import locked, write_json


@dataclass(frozen=True)
class Repeat:
    path: Path
    config: Config
    fold: tuple[int, int] = (0, 1)

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path)

    def unfinished(self) -> list[str]:
        """A classical member is too, if its source is about to be trained anew."""
        return [
            name
            for name, member in self.config.members.items()
            if not all(self.run.member(needed).finished() for needed in {name, getattr(member, "source", name)})
        ]


class Repeats(list[Repeat]):
    """With one seed and one fold, the only repeat is the run folder itself."""

    def __init__(self, path: Path, config: Config, seeds: int = 1, other_patients: bool = False) -> None:
        self.other_patients, folds = other_patients, config.folds
        self.path, self.config, self.repeated = path, config, seeds * folds > 1
        if self.repeated and (path / "config.yaml").exists():
            raise ChexdsError(f"{path} holds a run without --seeds or --folds. Choose another --out.")
        earlier: list[Member] = []
        for more in range(seeds):
            names = [f"seed{_later(config.seed, more)}" + f"-fold{fold + 1}" * (folds > 1) for fold in range(folds)]
            paths = [path / "repeats" / name if self.repeated else path for name in names]
            seeded = _seeded(config, more, earlier, paths)
            self.extend(Repeat(own, seeded, (fold, folds)) for fold, own in enumerate(paths))

    def tasks(self) -> list[tuple[Repeat, str]]:
        """Each member of each repeat, in the order of a SLURM array's indices."""
        return [(repeat, name) for repeat in self for name in self.config.members]

    def task(self, name_or_index: str) -> tuple[Repeat, str]:
        if not self.repeated:
            return self[0], find_member(self.config, name_or_index)
        if name_or_index.isdecimal() and int(name_or_index) < len(self.tasks()):
            return self.tasks()[int(name_or_index)]
        raise ChexdsError(f"With these --seeds and --folds, --member is a number from 0 to {len(self.tasks()) - 1}.")

    def record(self) -> None:
        """Say in the folder which repeats it holds."""
        if self.repeated:
            self.path.mkdir(parents=True, exist_ok=True)
            with repeats_lock(self.path):
                RESULT.claim(self._own_files())
                write_json(
                    self.path / REPEATS, {"format_version": FORMAT_VERSION, "runs": [r.path.name for r in self]}, STATE
                )

    def _own_files(self) -> list[Path]:
        return [
            *summary_files(self.path),
            *(home := RunFolder(self.path)).ensemble_files(),
            home.report,
            home.evaluation,
            *[self.path / STORE] * self.config.track,
        ]

    def claim(self) -> None:
        """Refuse other people's files in a new run's folder, before any work is done. Opening a run checks the rest."""
        if self.repeated and not (self.path / REPEATS).exists():
            RESULT.claim(self._own_files())
        for repeat in self:
            if repeat.run.config_file.exists():
                repeat.run.record()
            else:
                claim_run(repeat.run, repeat.config)

    @contextmanager
    def reserved(self, tasks: Sequence[tuple[Repeat, str]]) -> Iterator[None]:
        """Keep other commands off these members. One that is refused later would have left its config behind."""
        with ExitStack() as held:
            for repeat, name in tasks:
                lock = self.path / HIDDEN / "members" / f"{repeat.path.name * self.repeated}.{name}"
                held.enter_context(locked(lock, 1, f"Another process is training {repeat.run.member(name).path}."))
            yield

    def open(self, repeat: Repeat, shards: Shards, split: SplitSource | None, names: Sequence[str]) -> RunData:
        data = open_run(repeat.run, repeat.config, shards, split, names, repeat.fold, self.other_patients)
        self.record()
        return data

    def open_all(self, shards: Shards, split: SplitSource | None, stand_for: "Repeats | None" = None) -> list[RunData]:
        names = list(self.config.members)
        opened = [
            open_run(repeat.run, repeat.config, shards, split, names, repeat.fold, self.other_patients, real.run)
            for repeat, real in zip(self, stand_for or self, strict=True)
        ]
        require_one_test_set(self.path, opened)
        self.record()
        return opened


def require_one_test_set(path: Path, repeats: Sequence[RunData]) -> None:
    if len({(*data.labels.classes, *(data.labels.images[row] for row in data.rows("test"))) for data in repeats}) > 1:
        raise ChexdsError(f"The repeats in {path} have different test sets. Give the --split that the first ones had.")


def _seeded(config: Config, more: int, earlier: list[Member], folds: Sequence[Path]) -> Config:
    """With each seed raised by `more`, and further while its network would equal an `earlier` one, which it joins.

    A network that has begun in one of these `folds` keeps its seed.
    """
    members = {name: replace(member, seed=_later(member.seed, more)) for name, member in config.members.items()}
    for name, member in config.networks.items():
        network = replace(member, seed=members[name].seed, minutes=None)  # A budget may give equals other minutes.
        begun = (folder for path in folds if (folder := RunFolder(path).member(name)).has_results())
        if network in earlier and not any(folder.settings().seed == network.seed for folder in begun):
            while network in earlier:
                network = replace(network, seed=_later(network.seed, 1))
            members[name] = replace(member, seed=network.seed)
        earlier.append(network)
    return replace(config, seed=_later(config.seed, more), members=members)


def _later(seed: int, more: int) -> int:
    return (seed + more) % 2**32
