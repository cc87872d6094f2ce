import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from support import printed, read_json, read_rows, write_rows

import chexds
from chexds.data.labels import Labels
from chexds.data.phantoms import write_phantoms
from chexds.evaluation.assessment import assess
from chexds.evaluation.shortcuts import audit_shortcuts


def cohort(seed, count=3000):
    """Edema is mostly in AP views. Mass has nothing to do with the view."""
    rng = np.random.default_rng(seed)
    ap, sex = rng.random(count) < 0.3, rng.choice(["F", "M"], count)
    targets = np.c_[rng.random(count) < np.where(ap, 0.3, 0.02), rng.random(count) < 0.1].astype(np.int8)
    metadata = {
        "view": np.where(ap, "AP", "PA").tolist(),
        "sex": sex.tolist(),
        "age": list(map(str, rng.integers(20, 90, count))),
    }
    labels = Labels(
        list(map(str, range(count))), [str(n // 2) for n in range(count)], ["Edema", "Mass"], targets, metadata
    )
    return labels, ap, rng.normal(size=(count, 2))


def audit(labels, scores, **more):
    return audit_shortcuts(labels, scores, assess(labels, scores, resamples=200), **more)


def test_a_model_that_reads_the_view_is_named_and_the_numbers_are_scikit_learns():
    labels, ap, noise = cohort(0)
    scores = noise + np.c_[3 * ap, 2 * labels.targets[:, 1]]
    found, edema = audit(labels, scores, training=cohort(1)[0]), labels.targets[:, 0]
    assert found["flagged"] == {"Edema": ["view"]} and "Edema owes much of its score to the view." in found["verdict"]
    assert found["metadata_auroc"]["view"]["Edema"] == pytest.approx(roc_auc_score(edema, ap))
    each = [roc_auc_score(edema[rows], scores[rows, 0]) for rows in (ap, ~ap)]
    assert found["within_auroc"]["view"]["Edema"] == pytest.approx(
        np.average(each, weights=[edema[ap].sum(), edema[~ap].sum()])
    )
    assert "Markers and borders were not checked" in found["verdict"]
    assert audit(labels, scores)["flagged"] == {"Edema": ["view"]}
    both = audit(labels, scores, masked=noise + 3 * ap[:, None])["verdict"]
    assert both == "Edema owes much of its score to the view and to what lies outside the lungs, such as markers."


@pytest.mark.parametrize("seed", range(8))
def test_a_model_that_reads_the_finding_raises_no_alarm_though_the_view_predicts_it(seed):
    labels, _, noise = cohort(seed, 1200)
    found = audit(labels, noise + 2 * labels.targets, masked=cohort(seed + 100, 1200)[2])
    assert not found["flagged"] and found["metadata_auroc"]["view"]["Edema"] > 0.7


def test_a_site_that_has_only_cases_is_a_shortcut():
    labels, _, noise = cohort(0)
    labels.metadata["site"] = np.where(labels.targets[:, 1], "A", "B").tolist()
    assert audit(labels, noise + 3 * labels.targets)["flagged"] == {"Mass": ["site"]}


@pytest.mark.slow
def test_a_planted_marker_is_named_and_the_clean_findings_are_not(config, tmp_path):
    images, labels = write_phantoms(tmp_path, 1000, size=32)
    for row in (rows := read_rows(labels)):
        if row["Mass"] == "1":
            pixels = np.array(Image.open(images / row["image"]))
            pixels[1:5, 1:5] = 255
            Image.fromarray(pixels).save(images / row["image"])
    source = [
        "--images",
        images,
        "--labels",
        write_rows(tmp_path / "marked.csv", rows),
        "--out",
        (run := tmp_path / "run"),
    ]
    printed(
        "run", config, *source, "members.vit=null", "train.epochs=8", "train.lr=3e-3", "train.flip=0", "train.rotate=0"
    )
    result = chexds.evaluate(run)
    assert result.shortcuts == {"Mass": ["periphery"]} and result.to_dict()["auroc"]["Cardiomegaly"] > 0.6
    sentence = "Mass owes much of its score to what lies outside the lungs"
    assert sentence in str(result) and sentence in (run / "report.html").read_text()

    for file in run.rglob("test-masked.csv"):  # as in a run of an earlier release
        file.unlink()
    printed("report", run)
    assert "Markers and borders were not checked" in read_json(run / "evaluation.json")["shortcuts"]["verdict"]
