"""The two sides of a comparison, on the same images and the classes that both predict."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from chexds.data.label_files import read_label_file
from chexds.data.labels import Labels
from chexds.data.names import image_key
from chexds.data.panel import Panel, read_panels, read_scored
from chexds.data.reading import Reading
from chexds.data.tables import plain
from chexds.errors import ChexdsError, refuse, suggestion
from chexds.evaluation.scored import Scored
from chexds.experiment.run_folder import RunFolder


def check_label_flags(has_files: bool, label_file: Path | None, reading: Reading) -> None:
    """Refuse flags that would be passed over."""
    if not has_files and (label_file or reading != Reading()):
        raise ChexdsError("Runs have their own labels. --labels and its flags are for prediction files.")
    if not label_file and reading != Reading():
        raise ChexdsError("The flags on how to read a label file need --labels.")


def line_up(names: Sequence[str], label_file: Path | None, reading: Reading) -> tuple[Labels, dict[str, np.ndarray]]:
    """The labels, and each side's scores (images, classes) by its name."""
    files = [Path(name) for name in names if Path(name).is_file()]
    panels = {name: _of_run(name) for name in names if Path(name) not in files}
    check_label_flags(bool(files), label_file, reading)
    if files and not (label_file or panels):
        raise ChexdsError("Prediction files need --labels.")
    file = label_file and read_label_file(label_file, reading)
    for name in [name for name in names if name not in panels]:
        if file:
            panels[name] = read_scored(file, {"test": [Path(name)]})["test"]
        else:
            panels[name] = read_panels(next(iter(panels.values())).labels, {"test": [Path(name)]})["test"]
    first, second = (panels[name] for name in names)
    odd = set(map(image_key, first.labels.images)) ^ set(map(image_key, second.labels.images))
    refuse("A paired comparison needs the same test images, and only one side has", sorted(odd))
    theirs = [plain(name) for name in second.labels.classes]
    if not (shared := [name for name in first.labels.classes if plain(name) in theirs]):
        raise ChexdsError(f"{names[0]} and {names[1]} have no class in common.")
    labels, rows = first.labels.with_classes(shared, names[0]), second.labels.rows_of(first.labels.images, names[0])
    columns = [theirs.index(plain(name)) for name in shared]
    differing = np.flatnonzero((labels.targets != second.labels.targets[rows][:, columns]).any(axis=1))
    refuse("The two sides have different labels for", [labels.images[row] for row in differing])
    return labels, {
        names[0]: first.scores[0][:, [first.labels.classes.index(name) for name in shared]],
        names[1] + " (again)" * (names[0] == names[1]): second.scores[0][rows][:, columns],
    }


def _of_run(name: str) -> Panel:
    path, model = Path(name), None
    if path.parent.name == "members":
        path, model = path.parent.parent, path.name
    elif not path.is_dir():
        folder, _, model = name.rpartition(":")
        if not folder or not (path := Path(folder)).is_dir():
            raise ChexdsError(f"{name} does not exist. Give a run folder, RUN:MEMBER or a prediction file.")
    scored = Scored(RunFolder(path))
    models: dict[str, Callable[[], np.ndarray]] = {
        "ensemble": scored.scores,
        "mean": scored.mean_scores,
        "best": partial(scored.member_scores, scored.best_member()),
        **{member: partial(scored.member_scores, member) for member in scored.results["members"]},
    }
    if model is not None and model not in models:
        raise ChexdsError(f'{path} has no model "{model}" among {", ".join(models)}.{suggestion(model, models)}')
    return Panel(scored.labels("test"), (scored.scores() if model is None else models[model]())[None])
