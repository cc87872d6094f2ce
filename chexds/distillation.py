"""Training one small network to give a finished ensemble's scores, in a run of its own with the same split."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from chexds.cluster.experiment import Demands, run_experiment
from chexds.config_files import load_config, parse_config
from chexds.data.gathering import progress
from chexds.data.pool import Pooling
from chexds.data.predictions import Predictions, write_predictions
from chexds.data.shards import Shards
from chexds.errors import ChexdsError
from chexds.inference.bundle import ModelBundle, bundle_of
from chexds.ownership import RESULT
from chexds.runs import lineage
from chexds.runs.experiment import Experiment
from chexds.runs.opening import claim_run
from chexds.runs.own_shards import find_shards, open_shards
from chexds.runs.results import RunResults
from chexds.runs.run_folder import RunFolder
from chexds.storage import fingerprint, write_text, yaml_text

STUDENT = {"loss": "bce", "keep_by": "auroc", "lr": 2e-3, "epochs": 8, "head": "linear", "prior": True}


def distill_run(
    run: Path,
    out: Path,
    shards: Sequence[str] | None,
    backbone: str,
    overrides: Sequence[str],
    trust_code: bool,
    other_patients: bool,
) -> str:
    """Return where the results are."""
    results = RunResults(teacher := RunFolder(run))
    bundle, folders = bundle_of(results, trust_code), find_shards(teacher, shards)
    source, pooling = open_shards(teacher, folders), Pooling(recorded=teacher.record().get("pooling", {}))
    if (out / "config.yaml").exists() and not (out / "student.yaml").exists():
        raise ChexdsError(f"{out} holds another run. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    scores = out.absolute() / f"teacher-{fingerprint(results.metrics['attempts'], bundle.weights, bundle.method)}.csv"
    values = {key: teacher.config_values()[key] for key in ("name", "track", "data")}
    seen = {
        key for name in results.metrics["weights"] for key in teacher.member(name).record().get("pretrained_on", [])
    }
    student = {"backbone": backbone, "teacher": str(scores), "pretrained_on": sorted(seen)}
    values |= {"train": STUDENT, "members": {"student": student}}
    if not (out / "config.yaml").exists():
        claim_run(RunFolder(out), parse_config(values))
    elif "signature_side" not in RunFolder(out).record():
        RESULT.adopt([out / "student.yaml"])  # from a release that kept no records
    write_text(out / "student.yaml", yaml_text(values))
    config = load_config(out / "student.yaml", overrides)
    if not scores.exists():
        taught = _teacher_scores(bundle, source, results.data.rows("train"))
        write_predictions(scores, Predictions(results.labels("train").images, bundle.classes, taught))
    lineage.store(RunFolder(out), lineage.seen_by(teacher, source))
    said = other_patients or bool(teacher.record().get("other_patients"))
    return run_experiment(
        Experiment(config, out, list(map(str, folders)), teacher.labels_file, other_patients=said, pooling=pooling),
        Demands(),
    )


def _teacher_scores(bundle: ModelBundle, shards: Shards, rows: np.ndarray) -> np.ndarray:
    from chexds.inference.predictor import Model
    from chexds.training import hardware

    shards.verify()
    hardware.tune((model := Model(bundle)).device)
    batches = np.split(rows, range(model.batch, len(rows), model.batch))
    counted = progress(batches, "Teacher", len(batches), " batches")
    return np.concatenate([model.score(shards.read(batch), raw=True) for batch in counted])
