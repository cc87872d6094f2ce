"""The plans of `chexds run auto`. `pytest tests/test_auto.py -s -k plans` prints them."""

from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import error_of, printed, read_json

import chexds
from chexds.auto import survey
from chexds.auto.catalogue import BACKBONES, SIDE
from chexds.auto.rules import choose
from chexds.auto.survey import DataSurvey, Means
from chexds.cluster.machine import Gpu, Machine
from chexds.cluster.preflight import inspect_network
from chexds.config import Member, seconds_of
from chexds.config_files import load_config
from chexds.known_checkpoints import known_checkpoint

MACHINES = {"cpu": Machine(8, 32e9), **{gpus: Machine(8 * gpus, 5e11, (Gpu("0", "", 8e10),) * gpus) for gpus in (1, 8)}}


def data_of(images, side=1024):
    counts = {"train": images * 7 // 10, "val": images // 10, "test": images // 5, "classes": 14}
    return DataSurvey(counts, 0.04, int(0.004 * images), side)


def planned(data, machine, budget="2h", **options):
    means = Means(MACHINES[machine], 1.5, budget, 0.95 * seconds_of(budget))
    return load_config(yaml.safe_load(choose(data, means, **options).text()))


def outline(config):
    train = config.train
    return config.data.size, " ".join(config.members), train.epochs, train.batch_size, config.folds, train.mode


SMALL = "resnet18 resnet18_pyramid densenet121 dinov2_probe convnext_tiny"
LARGE = "convnext_v2_base dinov2_base convnext_tiny densenet121"
PLANS = {  # size, members, epochs, batch, folds and mode
    (200, "cpu"): (224, SMALL, 33, 16, 5, "probe_finetune"),
    (200, 1): (224, SMALL, 33, 16, 5, "probe_finetune"),
    (200, 8): (224, SMALL, 33, 16, 5, "probe_finetune"),
    (10_000, "cpu"): (224, SMALL, 18, 32, 1, "finetune"),
    (10_000, 1): (320, SMALL, 18, 32, 5, "finetune"),
    (10_000, 8): (320, SMALL, 18, 32, 5, "finetune"),
    (400_000, "cpu"): (128, "resnet18", 8, 32, 1, "finetune"),
    (400_000, 1): (320, LARGE, 6, 64, 1, "finetune"),
    (400_000, 8): (512, LARGE, 10, 64, 1, "finetune"),
}


@pytest.mark.parametrize(("images", "machine"), PLANS)
def test_plans_for_two_hours(images, machine):
    print(images, machine, *(found := outline(planned(data_of(images), machine))))
    assert found == PLANS[images, machine]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(20, 10**6), st.integers(16, 3000), st.sampled_from(list(MACHINES)), st.integers(2, 3000))
def test_every_plan_is_a_config_that_suits_its_images_and_more_time_never_gives_less(images, side, machine, minutes):
    short, long = (planned(data_of(images, side), machine, f"{minutes * factor}m", folds=1) for factor in (1, 3))
    assert short.data.size <= long.data.size <= side
    assert not any(map(known_checkpoint, long.networks.values()))


def test_a_common_finding_is_not_reweighted():
    assert planned(replace(data_of(5000), prevalence=0.6), "cpu").train.loss == "bce"


def test_a_backbone_that_cannot_be_had_gives_way_to_the_next():
    usual, without = (planned(data_of(10_000), "cpu", missing=missing) for missing in ([], ["densenet121"]))
    assert "densenet121" in usual.members and without.members and "densenet121" not in without.members
    assert all(member.pretrained for member in without.networks.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full_size] * ("base" in name)) for name in BACKBONES]
)
def test_the_catalogue_has_each_backbones_work_and_settings_that_it_takes(name):
    backbone = BACKBONES[name]
    work = inspect_network(
        Member(backbone=backbone.weights, size=SIDE, **{"start_size": 64} | backbone.settings), False
    )
    assert work.flops == pytest.approx(backbone.work.flops, rel=0.02)
    assert work.parameters == pytest.approx(backbone.work.parameters, rel=0.02)


@pytest.mark.slow
def test_from_images_to_a_model_with_the_one_backbone_that_can_be_had(phantoms, tmp_path, monkeypatch, capsys):
    tiny = replace(BACKBONES["resnet18"], weights="test_resnet", settings={"pretrained": False})
    monkeypatch.setitem(BACKBONES, "resnet18", tiny)
    monkeypatch.setattr(survey, "can_get", lambda weights: weights == "test_resnet")
    command = ["run", "auto", "--images", phantoms[0], "--labels", phantoms[1], "--out", (run := tmp_path / "run")]
    command += ["--budget=9m", "--folds=1", "track=false", "train.max_epochs=1", "train.epochs=1"]
    assert "The plan for" in printed(*command, "--dry-run") and not run.exists()
    assert "cannot get the weights of convnext_tiny" in capsys.readouterr().err
    assert "Did you mean" in error_of(*command, "train.lrr=1") and not run.exists()
    printed(*command)
    text = (run / "auto.yaml").read_text()
    assert "# The images have no more detail" in text and read_json(run / "shards/dataset.json")["size"] == 64
    assert chexds.load(run).classes == read_json(run / "metrics.json")["classes"]
    assert "Kept the finished members" in printed(*command) and (run / "auto.yaml").read_text() == text
    assert "keeps its plan" in error_of(*command[:-5], "--budget=1h", *command[-3:])


@pytest.mark.slow
def test_fit_takes_auto_which_needs_some_pretrained_weights(halves, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(chexds.ChexdsError, match="cannot get any pretrained weights"):
        chexds.fit("auto", halves, tmp_path / "run", budget="9m", verbose=False)
    assert not (tmp_path / "run").exists()


def test_auto_leaves_another_run_alone(finished, shards):
    assert "did not plan" in error_of("run", "auto", "--shards", shards, "--out", finished)
