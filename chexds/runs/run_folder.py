"""The run folder: the record of an experiment. It imports nothing heavy, so that `chexds status` answers at once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from chexds.errors import ChexdsError
from chexds.ownership import LOCK, RESULT, STATE
from chexds.runs.member_folder import MemberFolder
from chexds.storage import check_version, locked, read_json, read_yaml

FORMAT_VERSION = 3
REPEATS, SUMMARY, STORE = "repeats.json", "summary.json", "mlflow.db"
STUDY, TRIALS = "study.json", "trials"
TABLES = ("auroc", "networks", "classical", "ensembles", "data")
TABLE_SUFFIXES = (".csv", ".md", ".tex")
ENSEMBLE_FILES = ("weights.json", "stacking.ubj", "val.csv", "test.csv", "test-masked.csv", "calibration.json")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shards = path / "shards"
        self.ensemble = path / "ensemble"
        self.metrics = path / "metrics.json"
        self.tables, self.figures = path / "tables", path / "figures"
        self.config_file = path / "config.yaml"
        self.labels_file = path / "labels.csv"
        self.signatures_file, self.lineage = path / "signatures.npy", path / "lineage"
        self.report, self.evaluation = path / "report.html", path / "evaluation.json"
        above = path.resolve().parent
        shared = {"repeats": REPEATS, TRIALS: STUDY}.get(above.name)
        self.home = above.parent if shared and above.with_name(shared).exists() else path
        """The folder that holds its MLflow store, which the repeats of a run share, and the trials of a study."""
        self.trial_file = path / "trial.json"
        self.name = "/".join(folder.resolve().name for folder in dict.fromkeys([self.home, path]))

    def member(self, name: str) -> MemberFolder:
        return MemberFolder(self.path / "members" / name)

    def members(self) -> list[MemberFolder]:
        """All that have a folder, whether or not the config still lists them."""
        return [MemberFolder(path) for path in sorted(self.path.glob("members/*/"))]

    def config_values(self) -> dict[str, Any]:
        """What config.yaml holds: every setting, and the run's record."""
        self.refuse_repeats()
        if not self.config_file.is_file():
            raise ChexdsError(f"{self.path} is not a run folder: it has no config.yaml.")
        check_version(self.config_file, (values := read_yaml(self.config_file)).get("record"), FORMAT_VERSION)
        return values

    def record(self) -> dict[str, Any]:
        return self.config_values()["record"]

    def trial(self) -> dict[str, Any]:
        """If it is a trial of `chexds tune`, its parameters and its outcome."""
        return read_json(self.trial_file, FORMAT_VERSION) if self.trial_file.exists() else {}

    def refuse_trial(self) -> None:
        if self.trial_file.exists():
            best = self.home / "best.yaml"
            raise ChexdsError(f"Trials of `chexds tune` keep no model and score no test set. Use `chexds run {best}`.")

    def refuse_repeats(self) -> None:
        if (self.path / STUDY).exists():
            raise ChexdsError(f"{self.path} holds a study of `chexds tune`, and no run. Its result is best.yaml.")
        if (self.path / REPEATS).exists():
            raise ChexdsError(
                f"{self.path} holds a run per seed or fold. Give its --seeds and --folds, or name one of those runs."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        with locked(self.path / LOCK):
            self._adopt()
            yield

    def ensemble_files(self) -> list[Path]:
        return [self.metrics, *(self.ensemble / name for name in ENSEMBLE_FILES)]

    def report_files(self) -> list[Path]:
        """All that is drawn from the results."""
        tables = [self.tables / f"{name}{suffix}" for name in TABLES for suffix in TABLE_SUFFIXES]
        stems = ["class_distribution", "roc_ensemble", "roc_member_*"]
        figures = [path for stem in stems for kind in ("png", "pdf") for path in self.figures.glob(f"{stem}.{kind}")]
        return [self.report, self.evaluation, *tables, *figures]

    def _adopt(self) -> None:
        """Take over the files of a release that kept no record of them, as far as its version wrote such files."""
        if self.config_file.is_file() and not STATE.owns(self.config_file):
            versions = [self.record()["format_version"]]
            for path in filter(Path.is_file, [self.metrics, self.evaluation]):
                with suppress(ChexdsError):
                    versions.append(read_json(path, FORMAT_VERSION)["format_version"])
            files = {self.signatures_file} if "signature_side" in self.record() else set()
            with suppress(OSError), self.labels_file.open("rb") as file:
                files |= {self.labels_file} if file.readline().startswith(b"image,patient,split,") else set()
            if (self.ensemble / "weights.json").exists():
                members = {f"roc_member_{folder.name}" for folder in self.members()}
                files |= {
                    path for path in self.report_files() if "roc_member_" not in path.name or path.stem in members
                }
                files |= set(self.ensemble_files()) - {self.ensemble / "test-masked.csv"}
            if max(versions) == 1:
                files -= {self.report, self.evaluation, self.ensemble / "calibration.json"}
            RESULT.adopt(files)
            STATE.adopt([self.path / STORE, self.config_file])
        for folder in self.members():
            folder.adopt()

    def read_metrics(self) -> dict[str, Any]:
        """The contents of metrics.json, or nothing if a member has been trained anew since it was written."""
        metrics = read_json(self.metrics, FORMAT_VERSION) if self.metrics.exists() else {}
        current = all(self.member(name).record().get("id") == id for name, id in metrics.get("attempts", {}).items())
        return metrics if current else {}


def summary_files(path: Path) -> list[Path]:
    """Of a folder of repeats."""
    return [path / SUMMARY, *(path / "tables" / f"summary{suffix}" for suffix in TABLE_SUFFIXES)]


@contextmanager
def repeats_lock(path: Path) -> Iterator[None]:
    with locked(path / LOCK):
        if (path / REPEATS).exists() and not STATE.owns(path / REPEATS):  # from a release that kept no records
            read_json(path / REPEATS, FORMAT_VERSION)
            RESULT.adopt(summary_files(path))
            STATE.adopt([path / STORE, path / REPEATS])
        yield


def runs_in(path: Path) -> list[RunFolder]:
    """The repeats or the trials in a folder, or the one run that it is."""
    if (path / STUDY).exists() and (trials := sorted(path.glob(f"{TRIALS}/*/config.yaml"))):
        return [RunFolder(file.parent) for file in trials]
    if not (path / REPEATS).exists():
        return [RunFolder(path)]
    return [RunFolder(path / "repeats" / name) for name in read_json(path / REPEATS, FORMAT_VERSION)["runs"]]
