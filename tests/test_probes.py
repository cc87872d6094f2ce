import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import chexds, error_of, read_json

import chexds as api
from chexds.config import Member
from chexds.data.labels import Labels
from chexds.models.losses import Loss
from chexds.training import probe


def labelled(targets, patients):
    return Labels(list(map(str, range(len(targets)))), list(map(str, patients)), ["A", "B"], targets, {})


def fitted(features, targets, patients):
    loss = Loss(Member(backbone="a", loss="bce"), torch.full([2], 0.5))
    return probe.fit_probe(features, targets.astype(np.float32), labelled(targets, patients), loss, 0)


def test_under_bce_it_is_scikit_learns_logistic_regression_without_the_ignored_labels():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(600, 8)) * np.arange(1, 9) + 5).astype(np.float32)
    targets = (features[:, :2] - 5 + rng.normal(size=(600, 2)) > 0).astype(np.int8)
    targets[::3, 1] = -1
    state, search = fitted(features, targets, range(600))
    scaled = (features - features.mean(0)) / (features.std(0) + 0.01 * features.std(0).mean())
    for column, known in enumerate((targets >= 0).T):
        reference = LogisticRegression(alpha=search["penalty"], tol=1e-8).fit(scaled[known], targets[known, column])
        logits = features @ state["weight"][column].numpy() + state["bias"][column].item()
        assert logits == pytest.approx(reference.decision_function(scaled), abs=0.02)


def test_the_penalty_is_judged_on_other_patients():
    """The features only identify the patient, whose labels are random. Folds by image would score 1."""
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(120), 5)
    features, targets = rng.normal(size=(120, 200)).astype(np.float32), rng.integers(2, size=(120, 2))
    assert fitted(features[patients], targets[patients], patients)[1]["cv_auroc"] < 0.65


def test_folds_share_their_features(job, halves, tmp_path, monkeypatch):
    calls, real = [], probe.score
    monkeypatch.setattr(probe, "score", lambda *arguments: calls.append(1) or real(*arguments))
    for task in (0, 2):
        chexds("train", *job(task, shards=halves), "train.mode=probe", "--folds=2")
    assert len(calls) == 2  # all images, and the test images with their centres hidden
    assert len(list(tmp_path.glob("run/repeats/*/members/resnet/test.csv"))) == 2


def test_a_probe_starts_fine_tuning_from_a_head_that_already_works(job, halves, tmp_path):
    still = ["train.lr=0", "train.epochs=1", "train.prior=true"]
    for mode in ("finetune", "probe_finetune"):
        chexds("train", *job(out=mode, shards=halves), f"train.mode={mode}", *still)
    plain, probed = (
        read_json(tmp_path / mode / "members/resnet/member.json") for mode in ("finetune", "probe_finetune")
    )
    assert probed["scores"]["val"]["mean_auroc"] > 0.98 > plain["scores"]["val"]["mean_auroc"]
    assert "needs the linear head" in error_of("train", *job(), "train.mode=probe", "train.head=mlp")


@pytest.mark.slow
def test_a_probe_ensembles_predicts_and_exports_like_any_member(config, halves, tmp_path):
    import onnxruntime

    from chexds.data.shards import Shards

    settings = {"members.resnet.mode": "probe", "members.resnet.flip_average": True, "ensemble.method": "mean"}
    run = api.fit(config, halves, tmp_path / "run", settings | {"track": True}, verbose=False)
    assert run.report.exists() and read_json(run.path / "metrics.json")["members"]["resnet"]["val"]["mean_auroc"] > 0.98
    expected = run.predictions("test")
    files = [halves.parent / "images" / name for name in expected.index]
    assert api.load(run).predict(files).scores == pytest.approx(expected.to_numpy(), abs=1e-3)
    chexds("export", run.path, "--out", tmp_path / "model.onnx")
    shards, session = Shards(halves), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pixels = shards.read(np.flatnonzero(shards.splits == "test"))
    assert session.run(None, {session.get_inputs()[0].name: pixels})[0] == pytest.approx(expected.to_numpy(), abs=1e-3)
