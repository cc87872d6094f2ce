import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score
from support import ODD, TINY, contents, printed, read_json, read_rows, read_scores, wait_until

import chexds

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("form", ["as read", "indexed", "typed", "lists"])
def test_a_dataframe_gives_the_shards_of_its_file(phantoms, shards, tmp_path, form):
    frame, classes = pd.read_csv(phantoms[1]), read_json(shards / "dataset.json")["classes"]
    if form == "indexed":
        frame = frame.set_index("image").sample(frac=1, random_state=0)
    elif form == "typed":
        frame = frame.astype({"patient": float, classes[0]: bool, classes[1]: "Int8", "image": "category"})
    elif form == "lists":
        listed = [[name for name in classes if row[name]] for _, row in frame.iterrows()]
        frame = frame.drop(columns=classes).assign(findings=listed)
    before = frame.copy()
    made = chexds.make_shards(phantoms[0], frame, tmp_path, size=32, classes=classes)
    assert (tmp_path / "index.csv").read_bytes() == (shards / "index.csv").read_bytes()
    assert frame.equals(before) and made.to_frame()[classes].sum().sum() > 0


def test_a_missing_label_in_a_dataframe_is_an_error_with_its_position(phantoms, tmp_path):
    frame = pd.read_csv(phantoms[1]).astype({"Mass": float})
    frame.loc[7, "Mass"] = np.nan
    with pytest.raises(chexds.ChexdsError, match=r"(?s)DataFrame has rows.*row 7: Mass.*--blank"):
        chexds.make_shards(phantoms[0], frame, tmp_path, size=32)
    split = frame[["image"]].assign(split=np.array(["train", "val", "test"])[frame["patient"] % 3])
    made = chexds.make_shards(phantoms[0], frame, tmp_path, size=32, blank="ignore", split=split).to_frame()
    assert made["Mass"].isna().sum() == 1 and made["split"].sort_index().tolist() == split["split"].tolist()


def test_a_script_without_a_main_guard_fits_what_the_command_does_and_keeps_its_process(config, shards, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""
import logging, os, signal, sys, threading, psutil, numpy as np
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    return handlers, logging.root.level, list(logging.root.handlers), dict(os.environ), os.getcwd()
before = state()
import chexds
print("once")
overrides = {{"train.epochs": np.int64(1), "members.vit": None}}
thread = threading.Thread(target=chexds.fit, args=({yaml.safe_load(TINY)!r}, {str(shards)!r}, "api", overrides))
thread.start(), thread.join()
chexds.evaluate(chexds.Run("api"))
assert state() == before and "torch" not in sys.modules and not psutil.Process().children()
"""
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("once") == 1 and "weighted mean" in done.stdout, done.stderr
    printed("run", config, "--shards", shards, "--out", tmp_path / "cli", "train.epochs=1", "members.vit=null")
    assert len({(tmp_path / out / "ensemble/test.csv").read_bytes() for out in ["api", "cli"]}) == 1


def test_an_interrupted_fit_saves_and_continues(config, shards, tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    member, overrides = tmp_path / "members/resnet", {"train.epochs": 30, "train.patience": 30, "members.vit": None}

    def interrupt():
        wait_until((member / "history.csv").exists)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        chexds.fit(config, shards, tmp_path, overrides, verbose=False)
    assert read_json(member / "member.json")["state"] == "stopped" and "has not finished" in repr(chexds.Run(tmp_path))
    run = chexds.fit(chexds.load_config(config, overrides), shards, tmp_path, verbose=False)
    assert run.history()["epoch"].tolist() == list(range(1, 31))
    with pytest.raises(chexds.ChexdsError, match="other settings"):
        chexds.fit(run.config, shards, run, {"train.lr": 0.5})


def test_results_agree_with_the_commands_and_with_scikit_learn(finished):
    run = chexds.Run(finished)
    before, result = contents(finished), chexds.evaluate(run, by="sex")
    assert result.to_dict() == json.loads(printed("evaluate", finished, "--by", "sex", "--json"))
    raw, labels = run.predictions("test", raw=True), run.labels("test")
    np.testing.assert_array_equal(raw, read_scores(finished / "ensemble/test.csv"))
    assert raw.index.equals(labels.index) and not np.allclose(raw, run.predictions("test"))
    frame = result.to_frame()
    assert frame.at["Mass", "auroc"] == pytest.approx(roc_auc_score(labels["Mass"], raw["Mass"]))
    assert (frame["auroc_low"] <= frame["auroc_high"]).all() and result.by["sex"]["F"].images < result.images
    assert result.mean_auroc_ci[0] < result.mean_auroc < result.mean_auroc_ci[1]

    of_frames = chexds.evaluate(run.predictions(), labels=labels)
    assert (of_frames.mean_auroc, of_frames.mean_auroc_ci) == (result.mean_auroc, result.mean_auroc_ci)
    member = run.member_predictions("vit")
    pairs = [chexds.compare(run, f"{finished}:vit"), chexds.compare(run, member), chexds.compare(raw, member, labels)]
    assert len({pair.mean_difference_ci for pair in pairs}) == 1 and pairs[0].to_frame().shape[0] == len(frame)
    for shown in [run, result, pairs[0]]:
        assert "<table" in shown._repr_html_() and "<b>$" not in shown._repr_html_() and ODD in repr(shown)
    assert contents(finished) == before


def test_features_follow_the_order_given(finished, phantoms, tmp_path):
    paths = [phantoms[0] / row["image"] for row in read_rows(finished / "ensemble/test.csv")][4::-1]
    state, model = torch.get_rng_state(), chexds.load(chexds.Run(finished))
    assert torch.equal(state, torch.get_rng_state())
    features = model.embed([*paths, paths[0]])
    assert set(features) == {"resnet", "vit"} and np.array_equal(features["vit"][0], features["vit"][-1])
    logits = model.networks["resnet"].head(torch.tensor(features["resnet"][:-1]))
    stored = chexds.Run(finished).member_predictions("resnet").loc[[path.name for path in paths]]
    np.testing.assert_allclose(logits.sigmoid(), stored, atol=1e-5)
    assert model.heatmaps(paths, ["Mass", "effusion"]).shape == (5, 2, 32, 32)
    (tmp_path / "bad.png").write_text("no image")
    with pytest.raises(chexds.ChexdsError, match=r"bad\.png"):
        model.embed([*paths, tmp_path / "bad.png"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: chexds.Run(run / "members"), "not a run folder"),
        (lambda run: chexds.Run(run).predictions("train"), "val or test"),
        (lambda run: chexds.evaluate(run, resamples=3), "200 to 20000"),
        (lambda run: chexds.evaluate(run, by=["sx"]), '"sex"'),
        (lambda run: chexds.evaluate(pd.DataFrame({"image": ["a"], "Mass": [0.1]})), "needs either --labels"),
        (lambda run: chexds.make_shards(run, run / "labels.csv", run / "x", uncertain="zero"), "negative or positive"),
        (lambda run: chexds.make_shards(run, pd.DataFrame(), run / "x"), 'column named "image"'),
        (lambda run: chexds.fit("demo", run, run / "x", {"train.epoch": 1}), '"train.epochs"'),
        (lambda run: chexds.fit("demo", run, run / "x", {"train.loss": max}), "file.py:name"),
        (lambda run: chexds.fit("demo", run, run / "x", seeds=0), "above 0"),
        (lambda run: chexds.load(run, precision="half"), "bf16 or fp32"),
        (lambda run: chexds.load(run).heatmaps(run, ["Mas"]), '"Mass"'),
    ],
)
def test_bad_input_raises_the_one_error(finished, call, message):
    with pytest.raises(chexds.ChexdsError, match=message):
        call(finished)
    assert not (finished / "x").exists()
