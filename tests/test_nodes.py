"""Several launchers as several nodes, and DeepSpeed."""

import signal
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import REPO, chexds, free_port, launch, read_json, read_rows, read_scores, stop_at_step, wait_until

pytestmark = pytest.mark.slow

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the deepspeed extra")
STAGED = ["train.head_epochs=1", "train.final_epochs=1", "train.first_layer_lr=0.1", "train.micro_batch=4"]


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    started = []

    def nodes(arguments):
        command = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file={REPO}/launch/multi-node.yaml"]
        command += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
        for node in (0, 1):
            own = [*command, f"--machine_rank={node}", REPO / "chexds/train.py", *arguments(node)]
            started.append(subprocess.Popen(own, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return started

    yield nodes
    for process in started:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children():
                child.kill()
        process.communicate()


def scores(tmp_path, *outs):
    return (read_scores(tmp_path / out / "members/vit/test.csv") for out in outs)


def test_two_nodes_train_one_member_from_their_own_copies_of_the_shards(nodes, job, shards, tmp_path):
    for process in nodes(lambda node: [*job("vit"), f"job.scratch={tmp_path}/disk{node}"]):
        printed = process.communicate(timeout=200)[0]
        assert process.returncode == 0, printed
    assert read_json(tmp_path / "run/members/vit/member.json")["setup"]["ranks"] == 2
    assert len(list(tmp_path.glob("disk?/*/train-000000.tar"))) == 2
    chexds("train", *job("vit", "calm"))
    np.testing.assert_allclose(*scores(tmp_path, "run", "calm"), atol=1e-4)


@pytest.mark.parametrize("fate", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.full_size)])
def test_when_a_rank_dies_or_freezes_the_other_node_fails_within_a_minute(nodes, job, tmp_path, fate):
    first, second = nodes(lambda _: [*job("vit"), "train.epochs=9999", "train.patience=9999"])
    wait_until((tmp_path / "run/members/vit/history.csv").exists)
    psutil.Process(second.pid).children()[0].send_signal(fate)
    assert "lost touch with the others" in first.communicate(timeout=60)[0] and first.returncode


@needs_deepspeed
@pytest.mark.parametrize("config_file", ["deepspeed", pytest.param("deepspeed-zero1", marks=pytest.mark.full_size)])
def test_zero_matches_ddp_and_each_resumes_the_others_checkpoint(job, tmp_path, monkeypatch, config_file):
    """One process, then ZeRO, which is stopped in turn, then ZeRO to the end."""
    chexds("train", *job("vit", "calm"), *STAGED)
    stop_at_step(monkeypatch, 3, "train", *job("vit"), *STAGED)
    done = launch(2, "tests/stop_worker.py", 9, *job("vit"), *STAGED, name=config_file, check=False)
    assert f"with ZeRO-{1 if 'zero1' in config_file else 2}" in done.stdout and "Stopped." in done.stderr, done.stderr
    launch(2, "chexds/train.py", *job("vit"), *STAGED, name=config_file)
    np.testing.assert_allclose(*scores(tmp_path, "run", "calm"), atol=1e-4)
    weights = (load_file(tmp_path / out / "members/vit/model.safetensors") for out in ["run", "calm"])
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@needs_deepspeed
def test_zero_matches_ddp_with_batch_norm_in_a_range_test(job, tmp_path):
    settings = ["train.head=mlp", "train.head_epochs=1", "train.epochs=1", "train.lr=auto"]
    for out, zero in [("ddp", 0), ("zero", 2)]:
        launch(2, "chexds/train.py", *job(out=out), *settings, f"job.zero={zero}")
    folders = [tmp_path / out / "members/resnet" for out in ["ddp", "zero"]]
    assert [read_json(folder / "member.json")["setup"]["zero"] for folder in folders] == [0, 2]
    ddp, zero = ([float(row["loss"]) for row in read_rows(folder / "range_test_1.csv")] for folder in folders)
    assert zero[:48] == pytest.approx(ddp[:48], rel=1e-4) and min(ddp[:48]) < 0.98 * ddp[0]  # Later, rounding grows.
