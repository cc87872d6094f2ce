import shlex
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from mlflow import MlflowClient
from private_slurm import INSTALLED, ask, private_slurm
from support import REPO, chexds, error_of, free_port, mlflow_server, read_json, read_rows, status_of, wait_until

from chexds.cluster import submission
from chexds.cluster.slurm import seconds_in
from chexds.training.costs import Work

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not INSTALLED:
        pytest.skip("needs SLURM: install Debian's slurmctld, slurmd, slurm-client and munge")
    with private_slurm(tmp_path_factory.mktemp("slurm")):
        yield


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def drained():
    wait_until(lambda: not ask("squeue", "--noheader"), 400)


def epochs(member):
    return len(read_rows(member / "history.csv")) if (member / "history.csv").exists() else 0


def logs(run):
    return "\n".join(path.read_text() for path in sorted(run.glob("slurm/*.log")))


def test_a_preempted_task_finishes_as_if_undisturbed_while_mlflow_restarts(
    cluster, config, phantoms, tmp_path, monkeypatch, capsys
):
    run, port = tmp_path / 'it\'s $a "run" 100%j', free_port()
    images = shutil.copytree(phantoms[0], tmp_path / "x-ray images; *")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
    command = ["submit", shutil.copy(config, tmp_path), "--images", images, "--labels", phantoms[1], "--out", run]
    command += ["--cpus=1", "--time=10", "track=true", "members.vit=null", "members.trees.source=resnet"]
    command += ["train.epochs=150", "train.patience=150"]
    member = run / "members/resnet"

    def curve():
        client = MlflowClient(uri)
        experiment = client.get_experiment_by_name("tiny")
        found = client.search_runs([experiment.experiment_id]) if experiment else []
        own = [entry.info.run_id for entry in found if entry.info.run_name == "resnet"]
        return sorted(point.step for id in own for point in client.get_metric_history(id, "val_loss")), found

    with mlflow_server(tmp_path, port):
        chexds(*command)
        assert {name: row["state"] for name, row in status_of(run).items()}.items() >= {("resnet", "queued")}
        chexds(*command)
        assert "what is unfinished is in the queue" in capsys.readouterr().out
        assert "another config" in error_of(*command, "train.lr=0.5")
        (tmp_path / config.name).write_text("spoilt after submission")
        wait_until(lambda: epochs(member) > 1)
        assert status_of(run)["resnet"]["state"] == "running"
        # A job of a higher tier takes the whole node, until the server is gone.
        hold = "--wrap=until [ -e go ]; do sleep 0.2; done"
        subprocess.run(["sbatch", "--partition=urgent", "--exclusive", hold], check=True)
        wait_until(lambda: read_json(member / "member.json")["state"] == "stopped", 60)
        wait_until(lambda: curve()[0], 60)
        assert curve()[0][-1] < 150
    stopped_at = epochs(member)
    (tmp_path / "go").touch()
    wait_until(lambda: epochs(member) > stopped_at)
    with mlflow_server(tmp_path, port):
        drained()
        steps, found = curve()
    assert {row["state"] for row in status_of(run).values()} == {"finished"}, logs(run)
    assert steps == list(range(1, 151))
    assert Counter(entry.info.status for entry in found) == {"FINISHED": 4}
    assert logs(run).count("resnet: resuming") == 1 and (run / "tables/auroc.csv").exists()

    calm = ["--config", run / "config.yaml", "--member=0", "--shards", run / "shards", "--out=calm", "track=false"]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    subprocess.run([sys.executable, "-m", "chexds", "train", *calm], check=True, capture_output=True)
    assert (member / "test.csv").read_bytes() == (tmp_path / "calm/members/resnet/test.csv").read_bytes()
    shutil.copy(config, tmp_path)
    chexds(*command)
    assert "all is finished" in capsys.readouterr().out and not ask("squeue", "--noheader")


def test_the_users_code_reaches_every_rank_as_it_was_submitted(cluster, halves, tmp_path):
    config = shutil.copytree(REPO / "examples", tmp_path / "mine") / "own-code.yaml"
    chexds("submit", config, "--shards", halves, "--out=run", "--ranks=2", "--cpus=1", "data.size=32", "track=false")
    shutil.rmtree(config.parent)
    drained()
    assert read_json("run/metrics.json")["members"]["mine"]["test"]["mean_auroc"] > 0.9, logs(tmp_path / "run")
    assert read_json("run/members/mine/member.json")["setup"]["ranks"] == 2 and list(
        tmp_path.glob("run/code/*/mine.py")
    )


def test_pooled_shards_reach_the_tasks_with_their_class_map(cluster, config, shards, halves, tmp_path):
    (names := tmp_path / "map.csv").write_text("Top,Mass\n")
    pooling = ["--shards", shards, halves, "members.resnet=null", "--class-map", names, "--other-patients"]
    chexds("submit", config, *pooling, "--out=run", "--cpus=1", f"job.scratch={tmp_path}/scratch")
    names.unlink()
    drained()
    assert (tmp_path / "run/metrics.json").exists(), logs(tmp_path / "run")
    sources = read_json("run/metrics.json")["members"]["vit"]["test"]["sources"]
    assert [own["auroc"]["Mass"] is not None for own in sources.values()] == [True, True]


def test_two_ranks_requeue_themselves_when_warned_but_not_when_cancelled(cluster, config, shards, tmp_path):
    run = tmp_path / "run"
    member = run / "members/vit"
    chexds(
        *("submit", config, "--shards", shards, "--out", run, "--ranks=2", "--cpus=1", "members.resnet=null"),
        *("train.epochs=9999", "train.patience=9999"),
    )
    task = status_of(run)["vit"]["job"]
    wait_until(lambda: epochs(member))
    subprocess.run(["scancel", "--batch", "--signal=USR1", task], check=True)  # what the nearing time limit sends
    wait_until(lambda: status_of(run)["vit"]["state"] == "queued", 60)
    stopped_at = epochs(member)
    wait_until(lambda: epochs(member) > stopped_at)
    subprocess.run(["scancel", task], check=True)
    drained()
    states = {name: row["state"] for name, row in status_of(run).items()}
    assert states == {"vit": "stopped", "ensemble": "cancelled"}, logs(run)
    assert logs(run).count("on 2 x CPU") == logs(run).count("Stopped.") == 2


def test_scripts_run_by_hand_and_submit_queues_only_what_they_left(cluster, config, shards, tmp_path, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("CHEXDS_PYTHON", sys.executable)
    same = ["--shards", shards, "--out", run, "--seeds=2", "members.resnet=null", "track=true"]
    subprocess.run(["sbatch", "--array=1", REPO / "slurm/train.sbatch", "--config", config, *same], check=True)
    drained()
    assert not list(run.rglob("mlflow.db"))  # SQLite is left to the one ensemble job.
    chexds("submit", config, *same)
    drained()
    rows = status_of(run)
    assert rows["seed0/vit"]["job"].endswith("_0") and not rows["seed1/vit"]["job"]
    assert {row["state"] for row in rows.values()} == {"finished"}, logs(run)
    assert read_json(run / "summary.json")["runs"] == ["seed0", "seed1"]
    client = MlflowClient(f"sqlite:///{run}/mlflow.db")
    names = [entry.info.run_name for entry in client.search_runs(client.get_experiment_by_name("tiny").experiment_id)]
    assert sorted(names) == ["run/seed0", "run/seed0/ensemble", "run/seed1", "run/seed1/ensemble", "vit", "vit"]


def test_a_task_that_cannot_stop_is_requeued_before_its_time_limit(cluster, tmp_path, monkeypatch):
    """Its stand-in for Python ignores the warning, as a rank that is compiling does."""
    (deaf := tmp_path / "python").write_text("#!/bin/bash\ntrap '' USR1\necho >> starts\nexec sleep 600\n")
    deaf.chmod(0o755)
    monkeypatch.setenv("CHEXDS_PYTHON", str(deaf))
    monkeypatch.setenv("CHEXDS_SAVE_SECONDS", "1")
    task = ask("sbatch", "--parsable", REPO / "slurm/train.sbatch")
    wait_until((tmp_path / "starts").exists)
    subprocess.run(["scancel", "--batch", "--signal=USR1", task], check=True)
    wait_until(lambda: "Restarts=1" in ask("scontrol", "show", "job", task), 30)
    subprocess.run(["scancel", task], check=True)
    drained()


def test_the_doctor_runs_on_a_compute_node(cluster, config, tmp_path):
    chexds("doctor", config, "--submit", "--cpus=2", "members.vit=null")
    drained()
    findings = next(tmp_path.glob("chexds-doctor-*.log")).read_text()
    assert "torch.compile works" in findings and "chosen" in findings and "FAILED" not in findings


def test_a_rejected_job_leaves_none_queued(cluster, config, shards):
    message = error_of("submit", config, "--shards", shards, "--out=run", "--cpu-partition=none", "--sbatch=--hold")
    assert "invalid partition" in message and not ask("squeue", "--noheader")


@pytest.fixture
def no_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")


def test_a_dry_run_prints_the_chain_and_writes_nothing(no_slurm, config, phantoms, tmp_path, capsys):
    source = ["--images", phantoms[0], "--labels", phantoms[1], "--out", "my run", "--seeds=2", "--folds=2"]
    slurm = [
        "--partition=gpu",
        "--cpu-partition=cpu",
        "--time=8",
        "--nodes=2",
        "--gpus=4",
        "--sbatch=--comment=a b",
        "--memory=9",
    ]
    chexds("submit", config, *source, *slurm, "--dry-run", "members.trees.source=vit")
    shard, networks, trees, ensemble = map(set, map(shlex.split, capsys.readouterr().out.splitlines()))
    assert {"--partition=cpu", "--size=32", "--comment=a b"} <= shard
    assert {"--array=0,1,3,4,6,7,9,10", "--dependency=afterok:SHARDS_JOB", f"--out={tmp_path}/my run"} <= networks
    assert {"--partition=gpu", "--nodes=2", "--gres=gpu:4", "--ntasks-per-node=4", "--signal=B:USR1@120"} <= networks
    assert {"--array=2,5,8,11", "--dependency=afterok:NETWORKS_JOB"} <= trees
    assert {"--dependency=afterok:CLASSICAL_JOB", "--kill-on-invalid-dep=yes"} <= ensemble
    assert not list(tmp_path.iterdir())


@pytest.fixture
def asked_for(config, shards, tmp_path, monkeypatch, capsys):
    """The options of each training array, on a partition of nodes with eight GPUs."""
    listing = "cpu 8 9000 (null)\\ngpu* 64 500000 gpu:a100:8(S:0-1),shard:32\\ngpu* 4 9000 (null)\\n"
    (sinfo := tmp_path / "sinfo").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    sinfo.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    # The resnet's step is long, and divides well. The ViT's is all host.
    sizes = {True: Work(1, 10**14, 1, 1, 10**8), False: Work(1000, 1, 1, 1, 1)}
    monkeypatch.setattr(submission, "inspect_network", lambda member, *_: sizes["resnet" in member.backbone])

    def asked_for(*flags):
        chexds("submit", config, "--shards", shards, "--out=run", "--dry-run", "train.batch_size=32", *flags)
        lines = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if "--array" in line]
        return [dict(word.partition("=")[::2] for word in line) for line in lines]

    return asked_for


def test_submit_sizes_tasks_as_the_scheduler_does_with_an_array_per_size(asked_for):
    wide, narrow = asked_for()
    assert (wide["--array"], wide["--gres"], wide["--ntasks-per-node"]) == ("0", "gpu:4", "4")
    assert (narrow["--array"], narrow["--gres"], narrow["--mem"]) == ("1", "gpu:1", "8000M")
    assert int(wide["--mem"][:-1]) > 4 * 5000
    assert {array["--gres"] for array in asked_for("--seeds=8")} == {"gpu:1"}


def test_flags_win_over_the_sizes(asked_for):
    [both] = asked_for("--gpus=2", "--memory=20")
    assert (both["--array"], both["--gres"], both["--mem"]) == ("0,1", "gpu:2", "20G")
    [both] = asked_for("--gpus=2", "--train-sbatch=--gpus-per-task=1", "--sbatch=--mem-per-cpu=2G")
    assert not both.keys() & {"--gres", "--mem"}
    first, second = asked_for("--at-once=1")
    assert first["--array"].endswith("%1") and second["--dependency"] == "afterany:NETWORKS_1_JOB"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("members.vit.backbone=densnet121", 'Did you mean "densenet121"'),
        ("members.vit.pretrained=true", "Cannot load the pretrained weights"),
        ("--split=oficial", 'Did you mean "official"'),
        ("data.size=64", "Pass data.size=32"),
        ("--time=4h", "takes minutes"),
        ("--nodes=20", "cannot be divided over 20 ranks"),
        ("--folds=60", "too few for 60 folds"),
        ("--seeds=1", "sbatch is not installed"),
    ],
)
def test_a_mistake_is_found_before_queueing(no_slurm, config, shards, flag, message):
    assert message in error_of("submit", config, "--shards", shards, "--out=run", flag)


def test_a_missing_image_is_found_before_queueing(no_slurm, config, phantoms, tmp_path):
    next((images := shutil.copytree(phantoms[0], tmp_path / "images")).glob("*00007*")).unlink()
    assert "00007.png: missing" in error_of("submit", config, "--images", images, "--labels", phantoms[1], "--out=run")


def test_time_limits_are_read_as_sbatch_reads_them():
    limits = {"5": 300, "5:30": 330, "4:00:00": 14400, "1-2": 93600, "1-0:30": 88200, "2-00:00:05": 172805}
    assert {limit: seconds_in(limit) for limit in limits} == limits


def test_a_budget_and_a_study_run_on_the_cluster(cluster, config, halves, tmp_path):
    source = [config, "--shards", halves, "--cpus=1", "members.vit=null"]
    chexds(*(command := ["submit", *source, "--out=run", "--budget=10m", "train.max_epochs=3"]))
    chexds(*command)
    chexds("tune", *source, "--out=study", "--submit", "--at-once=2", "--trials=3", "--search=train.lr", "track=true")
    drained()
    record = read_json(tmp_path / "run/members/resnet/member.json")
    assert 9 < record["settings"]["minutes"] < 10 and record["schedule"]["epochs"] == 3
    assert (tmp_path / "run/report.html").exists(), logs(tmp_path / "run")
    assert [row["state"] for row in read_rows(tmp_path / "study/trials.csv")] == ["complete"] * 3, logs(
        tmp_path / "study"
    )
    client = MlflowClient(f"sqlite:///{tmp_path}/study/mlflow.db")
    assert (
        len(client.search_runs([client.get_experiment_by_name("tiny").experiment_id], "tags.trial = 'complete'")) == 3
    )
