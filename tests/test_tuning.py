import signal

import pytest
import yaml
from mlflow import MlflowClient
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from support import error_of, printed, read_json, read_rows, start, status_of, wait_until

from chexds.config_files import load_config
from chexds.errors import ChexdsError
from chexds.tuning.space import own_values, search_space


def test_the_search_space_follows_the_types_of_the_keys(config):
    searches = [
        "train.lr=1e-5..1e-2",
        "train.zoom=0..0.5",
        "train.epochs=2..8",
        "members.vit.loss=bce,focal",
        "train.drop_path",
    ]
    assert list(search_space(load_config(config), searches).values()) == [
        FloatDistribution(1e-5, 1e-2, log=True),
        FloatDistribution(0, 0.5),
        IntDistribution(2, 8),
        CategoricalDistribution(["bce", "focal"]),
        FloatDistribution(0, 0.4),
    ]


@pytest.mark.parametrize("name", ["chexds", "synthensemble", "nih-10k", "best", "demo", "foundation"])
def test_every_shipped_config_can_be_tuned_as_it_is(name):
    space = search_space(config := load_config(name), [])
    assert any(key.endswith(".lr") for key in space)
    assert name != "nih-10k" or own_values(config, space)["members.swin_t.lr"] == 6e-4


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("train.lrr=1e-4..1e-3", 'Did you mean "train.lr"'),
        ("train.zoom=0..2", "from 0 to 0.9"),
        ("train.lr=1e-2..1e-4", "the lower first"),
        ("train.loss=bce", "two plain values"),
        ("train.epochs", "no usual range"),
        ("data.split_seed=1..5", "cannot be searched"),
        ("data={split_seed: 1},{split_seed: 2}", "plain values|cannot be searched|expected"),
    ],
)
def test_a_bad_search_is_one_error(config, search, message):
    with pytest.raises(ChexdsError, match=message):
        search_space(load_config(config), [search])


@pytest.mark.slow
def test_a_killed_study_resumes_and_never_scores_the_test_set(config, halves, tmp_path):
    command = [
        "tune",
        config,
        "--shards",
        halves,
        "--out",
        (out := tmp_path / "study"),
        "members.vit=null",
        "track=true",
    ]
    command += [
        "--search=train.lr=0.001,0.0,1e30",
        "--search=train.zoom=0..0.2",
        "train.epochs=5",
        "train.patience=9",
        "--at-once=2",
    ]
    with start(*command, "--trials=4") as process:
        wait_until(
            lambda: (out / "trials/0000/members/resnet/checkpoint.safetensors").exists() or (out / "best.yaml").exists()
        )
        process.send_signal(signal.SIGKILL)
    first = read_json(out / "trials/0000/trial.json")["params"]
    assert first == {"train.lr": 0.001, "train.zoom": 0}
    assert "Train the winner" in printed(*command, "--trials=10")

    rows = read_rows(out / "trials.csv")
    assert sorted(int(row["trial"]) for row in rows) == list(range(10))
    assert 1 <= [row["state"] for row in rows].count("failed") <= 4
    assert all((row["state"] == "failed") == (float(row["train.lr"]) > 1) for row in rows)
    best = load_config(out / "best.yaml")
    assert (best.train.lr, best.train.zoom) == (0.001, float(rows[0]["train.zoom"])) and float(
        rows[0]["val_auroc"]
    ) > 0.95
    assert not [*out.rglob("test.csv"), *out.rglob("*.safetensors")]
    assert {row["split"] for row in read_rows(out / "trials/0000/labels.csv")} == {"train", "val", "out"}

    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    trials = {entry.info.run_name: entry for entry in found if "trial" in entry.data.tags}
    assert {name: entry.data.tags["trial"] for name, entry in trials.items()} == {
        f"study/{int(row['trial']):04d}": row["state"] for row in rows
    }
    assert trials["study/0000"].data.params["train.lr"] == "0.001"
    assert not any("test" in name for entry in found for name in entry.data.metrics)
    assert status_of(out)["0000/resnet"]["state"] == "finished"

    assert "another search space" in error_of(*command, "--search=train.degrees")
    assert "another config" in error_of(*command, "train.flip=0")
    for other in ("ensemble", "evaluate"):
        assert "chexds tune" in error_of(other, out)
    assert "holds a study" in error_of("run", out / "best.yaml", "--shards", halves, "--out", out)


@pytest.mark.slow
def test_a_study_scores_its_ensemble_and_stops_at_its_budget(config, halves, tmp_path):
    command = [
        "tune",
        config,
        "--shards",
        halves,
        "--out",
        tmp_path,
        "--trials=2",
        "--search=ensemble.method=mean,weighted",
    ]
    assert "2 trial(s) have not ended" in printed(*command, "--budget=0.01s")
    assert "Trials: 2 complete" in printed(*command)
    assert set(yaml.safe_load((tmp_path / "best.yaml").read_text())["members"]) == {"resnet", "vit"}


@pytest.mark.slow
def test_poor_trials_are_pruned_early(config, halves, tmp_path):
    settings = ["members.vit=null", "train.epochs=5", "train.patience=9", "--search=train.lr=1e-7..3e-3"]
    printed("tune", config, "--shards", halves, "--out", tmp_path, "--trials=7", "--at-once=1", *settings)
    pruned = [int(row["trial"]) for row in read_rows(tmp_path / "trials.csv") if row["state"] == "pruned"]
    assert pruned and all(
        len(read_rows(tmp_path / f"trials/{number:04d}/members/resnet/history.csv")) < 5 for number in pruned
    )
