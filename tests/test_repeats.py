import numpy as np
import pandas as pd
import pytest
from support import chexds, contents, error_of, read_json, read_rows, status_of

from chexds import Run, evaluate, load
from chexds.config_files import load_config
from chexds.evaluation.calibration import fit_calibration
from chexds.inference.serving import Served
from chexds.runs.repeats import Repeats

pytestmark = pytest.mark.slow

QUICK = ["members.resnet=null", "train.epochs=1"]


def test_folds_validate_each_patient_once_and_seal_the_test_set(config, phantoms, shards, tmp_path, capsys):
    chexds("run", config, "--shards", shards, "--out", tmp_path, "--folds=3", *QUICK)
    index = read_rows(shards / "index.csv")
    folds = [tmp_path / f"repeats/seed0-fold{number}" for number in (1, 2, 3)]
    places = {}
    for row, *own in zip(index, *(read_rows(fold / "labels.csv") for fold in folds), strict=True):
        splits = [other["split"] for other in own]
        assert sorted(splits) == (["test"] * 3 if row["split"] == "test" else ["train", "train", "val"])
        assert places.setdefault(row["patient"], splits) == splits

    means = [read_json(fold / "metrics.json")["members"]["vit"]["test"]["mean_auroc"] for fold in folds]
    summary = read_json(tmp_path / "summary.json")["members"]["vit"]["mean_auroc"]
    assert summary == {"mean": pytest.approx(np.mean(means)), "sd": pytest.approx(np.std(means, ddof=1)), "all": means}
    shown = f"{np.mean(means):.4f} ± {np.std(means, ddof=1):.4f}"
    assert shown in capsys.readouterr().out and shown in (tmp_path / "tables/summary.md").read_text()
    assert_folds_predict_together(tmp_path, folds, phantoms)
    assert "another split" in error_of("run", config, "--shards", shards, "--out", tmp_path, "--folds=2", *QUICK)
    assert len(status_of(tmp_path)) == 4  # The refused command changed nothing.


def assert_folds_predict_together(run, folds, phantoms):
    of_folds = {split: [Run(fold).member_predictions("vit", split) for fold in folds] for split in ("val", "test")}
    out_of_fold, joint = pd.concat(of_folds["val"]), Run(run)
    pd.testing.assert_frame_equal(joint.predictions("val", raw=True).sort_index(), out_of_fold.sort_index())
    pd.testing.assert_frame_equal(test := joint.predictions(raw=True), sum(of_folds["test"]) / 3)
    expected = fit_calibration(
        out_of_fold.to_numpy(), joint.labels().loc[out_of_fold.index, test.columns].to_numpy(int)
    )
    assert list(load(run).thresholds.values()) == pytest.approx(expected.thresholds)
    files = [phantoms[0] / image for image in test.index]
    np.testing.assert_allclose(load(run).predict(files).scores, joint.predictions(), atol=1e-5)
    assert evaluate(run).mean_auroc == pytest.approx(
        read_json(run / "metrics.json")["members"]["vit"]["test"]["mean_auroc"]
    )
    assert "would be scored here" in error_of("evaluate", run, "--images", phantoms[0], "--labels", phantoms[1])
    chexds("export", run, "--mlflow", run / "served")
    served = Served(run / "served/data/model").predict({"image": [file.read_bytes() for file in files]})
    np.testing.assert_allclose(served, joint.predictions(), atol=1e-5)


def test_a_seed_is_the_run_of_that_seed_and_more_seeds_retrain_none(config, shards, tmp_path):
    command = ["run", config, "--shards", shards, *QUICK, "--out", run := tmp_path / "run"]
    chexds(*command, "--seeds=2", "--split=random", "data.split_seed=5")
    before = contents(run / "repeats/seed1/members")
    assert "different test sets" in error_of(*command, "--seeds=3")
    assert "Give its --seeds" in error_of(*command)
    chexds(*command, "--seeds=3", "--split=random", "data.split_seed=5")
    assert contents(run / "repeats/seed1/members") == before
    assert list(status_of(run)) == ["seed0/vit", "seed1/vit", "seed2/vit", "ensemble"]

    alone = [*command[:-1], tmp_path / "alone", "seed=2", "--split=random", "data.split_seed=5"]
    chexds(*alone)
    *others, last = ((run / f"repeats/seed{seed}/members/vit/test.csv").read_bytes() for seed in range(3))
    assert last == (tmp_path / "alone/members/vit/test.csv").read_bytes() and last not in others
    assert "without --seeds" in error_of(*alone, "--seeds=2")


def test_no_network_is_trained_twice_and_one_that_has_begun_keeps_its_seed(config, shards, tmp_path):
    def seeds(*overrides, count=3):
        repeats = Repeats(tmp_path, load_config("localize", overrides), count)
        return [[member.seed for member in repeat.config.members.values()] for repeat in repeats]

    assert seeds() == seeds("members.first.minutes=3") == [[0, 1], [2, 3], [4, 5]]
    assert seeds("seed=1", count=1) == [[1, 2]]
    assert seeds("members.second.seed=10") == [[0, 10], [1, 11], [2, 12]]
    assert seeds("members.second.lr=1e-3") == [[0, 1], [1, 2], [2, 3]]
    chexds("run", config, "--shards", shards, "--out", tmp_path, "--seeds=2", *QUICK)
    twins = [*QUICK, "members.twin={backbone: test_vit, pretrained: false, seed: 1}"]
    chexds("run", config, "--shards", shards, "--out", tmp_path, "--seeds=2", *twins)
    found = [read_json(path)["settings"]["seed"] for path in sorted(tmp_path.glob("repeats/*/members/*/member.json"))]
    assert found == [1, 0, 2, 1]
