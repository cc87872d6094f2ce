import shlex
import socket
import time
from urllib.parse import quote

import psutil
import pytest
from mlflow import MlflowClient
from support import chexds, error_of, free_port, mlflow_server, read_json, read_rows, start, wait_until

from chexds.reporting.mlflow_sync import _metric_names

pytestmark = pytest.mark.slow


def runs_in(uri):
    client = MlflowClient(uri)
    found = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    assert len({run.info.run_name for run in found}) == len(found)
    return client, {run.info.run_name: run for run in found}


def statuses(run):
    return {name: entry.info.status for name, entry in runs_in(f"sqlite:///{run}/mlflow.db")[1].items()}


def test_a_run_has_comparable_children_and_no_patient_data(config, shards, tmp_path, capsys):
    chexds("run", config, "--shards", shards, "--out", tmp_path / "run", "track=true")
    run = (tmp_path / "run").rename(tmp_path / "moved 100%?")
    chexds("track", run)  # must follow the move, and add nothing twice
    assert shlex.split(capsys.readouterr().out.splitlines()[-1]) == ["chexds", "ui", str(run)]
    client, runs = runs_in(f"sqlite:///{quote(str(run))}/mlflow.db")
    runs["ensemble"] = runs.pop(f"{run.name}/ensemble")
    assert {entry.info.status for entry in runs.values()} == {"FINISHED"}
    parent, metrics = runs.pop(run.name), read_json(run / "metrics.json")
    assert set(runs) == {"resnet", "vit", "ensemble"}
    for name, scores in {**metrics["members"], "ensemble": metrics["ensembles"]["weighted"]}.items():
        assert runs[name].data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert runs[name].data.metrics["test_auroc/No Finding"] == scores["test"]["auroc"]["No Finding"]
        assert runs[name].data.metrics["val_mean_auroc"] == scores["val"]["mean_auroc"]
    for name, weight in metrics["weights"].items():
        assert runs[name].data.metrics["weight"] == runs["ensemble"].data.metrics[f"weight/{name}"] == weight
        assert runs[name].data.params["backbone"] == f"test_{name}"
        curve = [(point.step, point.value) for point in client.get_metric_history(runs[name].info.run_id, "val_loss")]
        assert curve == [
            (int(r["epoch"]), float(r["val_loss"])) for r in read_rows(run / f"members/{name}/history.csv")
        ]
        assert "model.safetensors" in [file.path for file in client.list_artifacts(runs[name].info.run_id)]
    sent = [run / "mlflow.db", *(path for path in (run / "mlflow-artifacts").rglob("*") if path.is_file())]
    assert not any(b"synthetic_0" in path.read_bytes() for path in sent)


def test_a_killed_run_shows_as_failed_and_continues_in_the_same_mlflow_run(config, shards, tmp_path):
    run = tmp_path / "run"
    command = ["run", config, "--shards", shards, "--out", run, "track=true", "members.vit=null"]
    command += ["train.epochs=15", "train.patience=15"]
    with start(*command) as job:
        wait_until((run / "members/resnet/history.csv").exists)
        children = psutil.Process(job.pid).children()
        (worker,) = (
            worker for child in children if "forkserver" in " ".join(child.cmdline()) for worker in child.children()
        )
        worker.suspend()  # as if it were slow to unload
        job.kill()
        time.sleep(4)
        worker.resume()
        job.communicate()  # The output ends when the tracking process has.
    assert statuses(run) == {"run": "FAILED", "resnet": "FAILED"}
    chexds(*command)
    assert statuses(run) == {"run": "FINISHED", "resnet": "FINISHED", "run/ensemble": "FINISHED"}


def test_a_dead_server_fails_no_training_and_track_catches_up(config, shards, tmp_path, monkeypatch, capfd):
    port, run = free_port(), tmp_path / "run"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
    chexds("run", config, "--shards", shards, "--out", run, "track=true")
    assert "MLflow is not up to date" in capfd.readouterr().err
    assert "not finite" in error_of(
        "train",
        "--config",
        config,
        "--member=bad",
        "--shards",
        shards,
        "--out",
        run,
        "members.bad={backbone: test_vit, pretrained: false, lr: 1e30}",
    )
    with mlflow_server(tmp_path, port):
        chexds("track", run)
        runs = runs_in(uri)[1]
    assert (runs["vit"].info.status, runs["bad"].info.status) == ("FINISHED", "FAILED")
    assert not (run / "mlflow.db").exists()


def test_a_server_that_never_answers_holds_up_no_job(job, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("chexds.reporting.tracking.PATIENCE", {"finished": 5})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        chexds("train", *job(), "track=true")
    assert "the server is slow" in capfd.readouterr().err and (tmp_path / "run/members/resnet/test.csv").exists()


@pytest.mark.parametrize("names", [["Mass (>3 cm)", "Mass (<3 cm)"], ["../a", "ödem/ü", "a:b"]])
def test_any_class_name_becomes_a_metric_name_of_its_own(names):
    from mlflow.utils.validation import _validate_metric_name

    renamed = _metric_names(dict.fromkeys(names))
    assert len(renamed) == len(names)
    for name in renamed:
        _validate_metric_name(f"test_auroc/{name}")
