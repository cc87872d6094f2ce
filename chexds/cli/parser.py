"""The flags that several commands share."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from chexds.data.options import FORMAT_NAMES, POLICIES, RESIZES
from chexds.errors import ChexdsError

LABELS_HELP = "a CSV, TSV or Excel table, or a public data set's file (default: class folders)"
SPLIT_HELP = "random (70/10/20 by patient), official, synthensemble, a test set such as site=B, or a CSV of image,split"
CONFIG_HELP = "a YAML file, or the name of a config that ships with chexds"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text}")
    return int(text)


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def given(kind: Any, args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were set, among the fields of this dataclass."""
    values = {field.name: getattr(args, field.name, None) for field in fields(kind)}
    return {name: value for name, value in values.items() if value is not None and value is not False}


def _may_be_shards(word: str) -> bool:
    if word.startswith("-") or re.match(r"[\w.+-]+=", word) or Path(word).is_file():
        return False
    from chexds.config_files import shipped

    return (
        Path(word, "dataset.json").is_file() or not (shipped("configs") / f"{word.removesuffix('.yaml')}.yaml").exists()
    )


class _Store(argparse.Action):
    """argparse would keep only the last of a repeated flag's values."""

    repeated = False

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if flag and self.repeated:
            if self.nargs != "+":
                raise ChexdsError(f"{flag} is given twice, and takes one value.")
            values = [*getattr(namespace, self.dest), *values]
        self.repeated = True
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None, argv: Sequence[str]) -> None:
        super().__init__(prog, description=description)
        self.register("action", None, _Store)
        self.add, self._argv = self.add_argument, argv

    def parse(self) -> argparse.Namespace:
        return self.parse_intermixed_args(self._argv)

    def add_bootstrap(self, default: int) -> None:
        self.add("--resamples", type=positive, default=default, metavar="N", help="default: %(default)s")
        self.add("--json", action="store_true", help="print JSON in place of tables")

    def add_source(self, required: bool) -> None:
        """The flags that name images and their labels, to be sharded."""
        self.add_images(required)
        self.add("--labels", type=Path, metavar="FILE", help=LABELS_HELP)
        self.add("--split", help=SPLIT_HELP)
        self.add("--resize", choices=RESIZES, help="how an image that is not square becomes so (default: stretch)")
        self.add_label_options()

    def add_images(self, required: bool) -> None:
        self.add("--images", nargs="+", type=Path, required=required, metavar="PATH", help="folders, archives or files")
        self.add("--skip-bad", action="store_true", help="go on without missing and unreadable images, and record them")
        self.add("--workers", type=positive, metavar="N", help="images decoded at once (default: all cores)")

    def add_label_options(self, scores: bool = False) -> None:
        add = self.add_argument_group("reading the label file").add_argument
        add(
            "--format",
            choices=FORMAT_NAMES,
            metavar="NAME",
            help=f"where its header does not say: {', '.join(FORMAT_NAMES)}",
        )
        add("--classes", nargs="+", metavar="NAME", help="the classes to keep (default: all that it has)")
        add("--image-column", metavar="NAME", help="where it has no usual name")
        add("--patient-column", metavar="NAME", help="where it has no usual name")
        add("--patient-pattern", metavar="REGEX", help="its match in an image's path is the patient")
        add("--findings-column", metavar="NAME", help="a column that lists each image's findings")
        add("--patient-per-image", action="store_true", help="no two images are of one person")
        add("--uncertain", choices=POLICIES, help="what -1 means (CheXpert and MIMIC: ignore)")
        add("--blank", choices=POLICIES, help="what an empty cell means (CheXpert and MIMIC: negative)")
        add(
            "--where",
            action="append",
            metavar="COLUMN=A,B",
            help="keep these rows, as in view=PA,AP, site!=B or age>=18",
        )
        add("--sheet", metavar="NAME", help="of an Excel workbook that has several tables")
        if scores:
            add("--score-columns", metavar="PATTERN", help="of the predictions, such as '*_pred', where * is the class")

    def add_other_patients(self) -> None:
        about = "equal IDs in two data sets are other people, and weights whose run is lost have seen none of these"
        self.add("--other-patients", action="store_true", help=about)

    def add_same_patients(self) -> None:
        self.add("--same-patients", action="store_true", help="equal IDs in two data sets are the same people")
        self.add_other_patients()

    def add_pooling(self) -> None:
        self.add(
            "--class-map", type=Path, metavar="FILE", help="two columns: a class of pooled shards, and its new name"
        )
        self.add_same_patients()

    def add_per(self) -> None:
        self.add("--per", choices=["image", "study"], help="a study's score is the maximum over its images")

    def add_shards(self, about: str, required: bool = False) -> None:
        """It takes several folders, and overrides or a config may follow them."""
        self.add("--shards", action="append", required=required, metavar="DIR...", help=about)
        words: list[str] = []
        for word in self._argv:
            follows = (len(words) > 1 and words[-2] == "--shards") or (
                bool(words) and words[-1].startswith("--shards=")
            )
            words += ["--shards", word] if follows and _may_be_shards(word) else [word]
        self._argv = words

    def add_experiment(self) -> None:
        """The flags of a whole run, which `run` and `submit` share."""
        self.add("config", metavar="CONFIG", help=f"auto, to choose one for the data and the time; or {CONFIG_HELP}")
        self.add("--budget", metavar="TIME", help="size the schedules to this time, such as 45m or 2h (auto: 1h)")
        self.add_source(required=False)
        self.add_shards("existing shards, instead of --images; several are pooled")
        self.add("--out", type=Path, required=True, metavar="RUN", help="the run folder")
        about = "fine-tune: start each member from the member of the same name there"
        self.add("--from", dest="start_from", type=Path, metavar="RUN", help=about)
        self.add_pooling()
        self.add_repeats()
        self.add_overrides()

    def add_slurm(self) -> Callable[..., object]:
        """What a job asks of SLURM. Returns the function that adds more such flags."""
        add = self.add_argument_group("SLURM").add_argument
        add("--partition", metavar="NAME")
        add("--account", metavar="NAME")
        add("--time", metavar="LIMIT", help="per job; a training task that reaches it requeues itself")
        add("--nodes", type=positive, metavar="N", help="per member (default: 1)")
        add("--gpus", type=count, metavar="N", help="per node (default: the scheduler's choice, if there are any)")
        add("--ranks", type=positive, metavar="N", help="processes per node (default: one per GPU, or one)")
        add("--cpus", type=positive, metavar="N", help="cores per rank (default: 4, or what the nodes have)")
        add("--memory", type=count, metavar="GB", help="per node for training (default: an estimate); 0 asks for none")
        add("--sbatch", action="append", metavar="OPTION", help="for every job, as in --sbatch=--qos=long")
        return add

    def add_repeats(self) -> None:
        self.add("--seeds", type=positive, default=1, metavar="N", help="repeat the run with N training seeds")
        self.add("--folds", type=positive, metavar="K", help="repeat it with K folds, and one test set")

    def add_trust(self) -> None:
        self.add("--trust-code", action="store_true", help="run the Python code that the run stored for its networks")

    def add_overrides(self) -> None:
        self.add("overrides", nargs="*", metavar="key=value", help="config values, such as train.epochs=5")
