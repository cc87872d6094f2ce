import base64
import json
import shutil
import urllib.error
import urllib.request

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from saved import dicom
from support import (
    ODD,
    chexds,
    contents,
    error_of,
    free_port,
    mlflow_listening,
    printed,
    read_json,
    read_rows,
    read_scores,
    write_rows,
)
from test_sources import pack

from chexds import load
from chexds.config import Member
from chexds.data.phantoms import write_phantoms
from chexds.evaluation.metrics import auroc
from chexds.inference.heatmaps import heatmaps_of
from chexds.models.classifier import Classifier

pytestmark = pytest.mark.slow


def scored_images(run, phantoms):
    return [phantoms[0] / row["image"] for row in read_rows(run / "ensemble/test.csv")]


def test_raw_predictions_repeat_test_csv(finished, phantoms, tmp_path):
    chexds("predict", finished, *scored_images(finished, phantoms), "--out", out := tmp_path / "new/raw.csv", "--raw")
    assert [row["image"] for row in read_rows(out)] == [path.name for path in scored_images(finished, phantoms)]
    np.testing.assert_allclose(read_scores(out), read_scores(finished / "ensemble/test.csv"), atol=1e-6)
    for taken in [finished / "ensemble/test.csv", finished / "labels.csv"]:
        assert "did not write them" in error_of("predict", finished, phantoms[0], "--out", taken)


@pytest.mark.parametrize("method", ["weighted", "stacking"])
def test_ensembles_with_trees_repeat_test_csv_by_the_stored_resize_rule(config, phantoms, tmp_path, method):
    (images := tmp_path / "images").mkdir()
    for path in phantoms[0].iterdir():
        Image.open(path).crop((8, 0, 40, 48)).save(images / path.name)
    members = [
        "members.vit=null",
        "members.trees={source: resnet, model: forest, trees: 5}",
        f"ensemble.method={method}",
        "ensemble.per_class=true",
    ]
    chexds(
        "run",
        config,
        "--images",
        images,
        "--labels",
        phantoms[1],
        "--resize=pad",
        "--out",
        run := tmp_path / "run",
        *members,
    )
    found = load(run).predict(scored_images(run, [images]), raw=True)
    np.testing.assert_allclose(found.scores, read_scores(run / "ensemble/test.csv"), atol=1e-6)
    if method == "stacking":
        assert "--mlflow" in error_of("export", run, "--out", tmp_path / "a.onnx")


def test_bad_files_lose_no_other_result(finished, phantoms, tmp_path):
    source = phantoms[0] / "synthetic_00000.png"
    (folder := tmp_path / "in").mkdir()
    (folder / "1.2.3").write_bytes(dicom(255 - np.asarray(Image.open(source)), 8, "MONOCHROME1"))
    (folder / "bad.png").write_bytes(source.read_bytes()[:300])
    (folder / "README").write_text("stray")
    (folder / "cut.zip").write_text("no archive")
    pack(folder / "a.tar.gz", {"../../up/a.png": source.read_bytes(), "b/a.png": source.read_bytes()})
    message = error_of(
        "predict", finished, folder, "--out", out := tmp_path / "out.csv", "--heatmaps", tmp_path / "maps"
    )
    assert "2 file(s)" in message and "bad.png" in message and "cut.zip" in message
    np.testing.assert_allclose(read_scores(out), load(finished).predict(source).scores.repeat(3, axis=0), atol=1e-5)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"in", "out.csv", "maps"}
    assert [Image.open(path).width for path in (tmp_path / "maps").glob("*.png")] == [3 * 320] * 3


def test_missing_or_mismatched_weights_are_an_error(finished, config, shards, phantoms, tmp_path):
    weights = shutil.copytree(finished, tmp_path / "run") / "members/resnet/model.safetensors"
    command = ["predict", tmp_path / "run", phantoms[0], "--out", tmp_path / "out.csv"]
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert "damaged" in error_of(*command)
    job = ["--config", config, "--member=resnet", "--shards", finished.with_name("shards"), "members.resnet.head=mlp"]
    chexds("train", *job, "--out", tmp_path / "other")
    shutil.copy(tmp_path / "other/members/resnet/model.safetensors", weights)
    assert "does not hold the weights that resnet was scored with" in error_of(*command)
    weights.unlink()
    assert "lacks weights" in error_of(*command) and not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("backbone", ["test_resnet", "swin_tiny_patch4_window7_224", "test_vit", "volo_d1_224"])
def test_a_heat_map_lies_where_the_evidence_is(backbone):
    """The head is set to detect what a bright patch changes, at the top right."""
    torch.manual_seed(0)
    model = Classifier(Member(backbone=backbone, size=128), 1, pretrained=False).eval().requires_grad_(False)
    plain = torch.full((1, 1, 128, 128), 100.0)
    marked = plain.clone()
    marked[..., 8:40, 88:120] = 255
    model.head[0].weight.copy_(model.pooled(marked) - model.pooled(plain))
    heat = heatmaps_of(model, torch.cat([marked.flip(-1), marked]), [0], ["marked"])[1, 0]
    row, column = divmod(int(heat.argmax()), 128)
    assert row < 56 and column > 72 and heat.max() == 1


def test_external_validation(finished, phantoms, tmp_path):
    images, label_file = write_phantoms(tmp_path, 60, size=40, seed=5)
    rows = read_rows(label_file)
    theirs = [{"image": r["image"], "patient": r["patient"], "Fluid": r["Effusion"], "mass": r["Mass"]} for r in rows]
    command = ["evaluate", finished, "--images", images, "--labels", write_rows(label_file, theirs), "--json"]
    before, model = contents(finished), load(finished)
    scores = model.predict(images).scores[:, [model.classes.index("Effusion")]]
    expected = auroc(np.array([[int(row["Effusion"])] for row in rows]), scores)[0]
    for name, text in {
        "a.csv": "theirs;ours\nFluid;Effusion",
        "b.csv": "effusion,fluid",
        "c.yaml": "Fluid: Effusion",
    }.items():
        (tmp_path / name).write_text(text)
        result = json.loads(printed(*command, "--class-map", tmp_path / name))
        assert (list(result["auroc"]), result["auroc"]["Effusion"]) == (["Effusion", "Mass"], pytest.approx(expected))
    assert result["threshold"]["Mass"] == model.thresholds["Mass"] and contents(finished) == before

    trained = next(row for row in read_rows(finished / "labels.csv") if row["split"] == "train")
    Image.open(phantoms[0] / trained["image"]).save(images / rows[7]["image"], "TIFF")
    assert f"{rows[7]['image']}: the picture {trained['image']}" in error_of(*command)


def test_resized_copies_of_training_images_are_refused(finished, phantoms, tmp_path):
    for path in phantoms[0].iterdir():
        Image.open(path).resize((40, 40)).save(tmp_path / f"{path.stem}.jpg")
    assert ": patient mrn-" in error_of(
        "evaluate", finished, "--images", tmp_path, "--labels", finished.with_name("labels.csv")
    )


def test_onnx_runtime_and_the_served_model_agree_with_pytorch(finished, phantoms, tmp_path):
    chexds("export", finished, "--out", tmp_path / "model.onnx", "--mlflow", tmp_path / "served")
    model, files = load(finished), scored_images(finished, phantoms)[:5]
    expected = model.predict(files).scores
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count in [1, 5]:
        pixels = np.stack([model.pixels(path.read_bytes()) for path in files[:count]])
        np.testing.assert_allclose(session.run(["probabilities"], {"pixels": pixels})[0], expected[:count], atol=1e-4)
    assert ODD in json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    stored = contents(tmp_path / "served/data")
    assert not any(b"MRN-" in own for own in stored.values()) and not list(tmp_path.rglob("*.pkl"))

    def post(files):
        body = {"dataframe_records": [{"image": base64.b64encode(content).decode()} for content in files]}
        url, headers = f"http://127.0.0.1:{port}/invocations", {"Content-Type": "application/json"}
        return json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)))

    with mlflow_listening(tmp_path, port := free_port(), "models", "serve", "-m", "served", "--env-manager=local"):
        answer = post(path.read_bytes() for path in files)["predictions"]
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post([b"no image"])
    np.testing.assert_allclose([[row[name] for name in model.classes] for row in answer], expected, atol=1e-5)


def test_a_student_follows_its_teacher_even_against_the_labels(config, halves, tmp_path):
    """The teacher has learned the opposite of each label, so neither the labels nor a constant can pass for it."""
    (tmp_path / "contrary.py").write_text(
        "from torch.nn.functional import softplus\ndef loss(x, y): return y * softplus(x) + (1 - y) * softplus(-x)"
    )
    quick = ["train.epochs=8", "train.batch_size=16", "train.lr=5e-3", "train.keep_by=last"]
    contrary = [f"train.loss={tmp_path}/contrary.py:loss", "members.vit=null"]
    chexds("run", config, "--shards", halves, "--out", teacher := tmp_path / "teacher", *contrary, *quick)
    options = ["--shards", halves, "--backbone=test_resnet", "members.student.pretrained=false"]
    chexds("distill", teacher, "--out", student := tmp_path / "student", *options, *quick)
    assert read_rows(student / "labels.csv") == read_rows(teacher / "labels.csv")
    taught, learned = (read_scores(run / "ensemble/test.csv") for run in [teacher, student])
    assert read_json(student / "metrics.json")["members"]["student"]["test"]["mean_auroc"] < 0.05
    assert np.corrcoef(taught.ravel(), learned.ravel())[0, 1] > 0.9


def test_embed_writes_a_runs_features_and_a_backbones(finished, phantoms, tmp_path):
    files, out = sorted(phantoms[0].iterdir())[:5], tmp_path / "features.parquet"
    chexds("embed", finished, *files, "--out", out)
    table = pd.read_parquet(out).set_index("image")
    assert table.index.tolist() == [file.name for file in files]
    for name, features in load(finished).embed(files).items():
        np.testing.assert_allclose(np.stack(table[name]), features, atol=1e-5)

    save_file(
        (network := timm.create_model("test_resnet", num_classes=0).eval()).state_dict(), tmp_path / "w.safetensors"
    )
    (tmp_path / "bad.png").write_text("no picture")
    backbone = ["test_resnet", "--size=48", "--precision=fp32", "--pretrained", tmp_path / "w.safetensors"]
    assert "bad.png" in error_of("embed", *backbone, files[0], tmp_path / "bad.png", "--out", out)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = network(((torch.tensor(np.array(Image.open(files[0]))) / 255 - mean) / std)[None])
    np.testing.assert_allclose(np.stack(pd.read_parquet(out)["features"]), expected.detach(), atol=1e-4)
