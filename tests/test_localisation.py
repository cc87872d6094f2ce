from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import BACKBONES, error_of, printed, write_rows

import chexds
from chexds.config import Member
from chexds.data.images import fit_square, square_in
from chexds.evaluation.localisation import Pointing, hottest_point, point_accuracy
from chexds.inference.heatmaps import against_normal, heatmaps_of
from chexds.inference.overlays import overlay
from chexds.models.classifier import Classifier, trained
from chexds.models.pyramid import peak
from chexds.models.weights import load_tensors
from chexds.runs.member_folder import MemberFolder
from chexds.training import hardware
from chexds.training.checkpoints import copy_weights, save_weights
from chexds.training.optimizer import layer_lr_scales


@pytest.mark.parametrize(
    ("backbone", "side"),
    [("test_resnet", 16), ("test_convnext", 16), ("test_vit", 4)]
    + [pytest.param(BACKBONES[name][1], 16, marks=pytest.mark.slow) for name in ("densenet121", "swin_b")],
)
def test_the_scores_are_made_of_the_maps_and_every_parameter_trains(backbone, side):
    model = Classifier(Member(backbone=backbone, head="pyramid", size=64, checkpointing=True), 3, pretrained=False)
    images = 255 * torch.rand(2, 1, 64, 64)
    model.rewrite()
    model(images).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    logits, maps = model.eval().localise(images)
    assert maps.shape == (2, 3, side, side)
    torch.testing.assert_close((logits, peak(maps, torch.full([3], 5.0))), (model(images), logits))
    model.flip_average = True
    torch.testing.assert_close(model.localise(images)[0], model(images))
    torch.testing.assert_close(model.localise(images.flip(-1))[1].flip(-1), model.localise(images)[1])


@pytest.mark.parametrize(
    ("backbone", "precision"),
    [*product(["test_resnet", "test_convnext", "test_vit"], ["fp32", "bf16"])]
    + [pytest.param(BACKBONES[name][1], "auto", marks=pytest.mark.slow) for name in ("densenet121", "swin_b")],
)
def test_a_heat_map_is_the_same_alone_as_among_others_and_mirrors_with_its_image(backbone, precision):
    torch.manual_seed(0)
    dtype = hardware.DTYPES[hardware.choose_precision(precision, torch.device("cpu"))]
    member = Member(backbone=backbone, head="pyramid", size=64, checkpointing=True, flip_average=True)
    weights = Classifier(member, 3, pretrained=False).state_dict()
    weights["head.1.weight"].normal_()
    classes, images = ["A", "B", "No Finding"], torch.randint(256, (2, 1, 64, 64), dtype=torch.uint8)
    (model := trained(member, weights, {"classes": classes, "normal": [2]}, dtype)).rewrite()
    with torch.no_grad():
        maps = heatmaps_of(model, images, [0, 1, 2], classes)
    assert maps.shape == (2, 3, 64, 64) and (maps.amax(dim=(2, 3)) == 1).all() and maps.min() >= 0
    torch.testing.assert_close(heatmaps_of(model, images, [1], classes), maps[:, 1:2])
    torch.testing.assert_close(
        heatmaps_of(model, images.flip(-1), [0, 1, 2], classes).flip(-1), maps, atol=1e-3, rtol=0
    )
    alone = heatmaps_of(model, images[1:], [0, 1, 2], classes)
    torch.testing.assert_close(alone, maps[1:], atol=1e-3 if dtype == torch.float32 else 0.1, rtol=0)


@pytest.mark.parametrize(("head", "revision", "scale"), [("pyramid", 3, 8), ("pyramid", 2, 1), ("linear", 3, 1)])
def test_only_the_last_layer_of_a_new_pyramid_head_learns_faster(head, revision, scale):
    model = Classifier(Member(backbone="test_resnet", head=head, size=64), 2, pretrained=False, revision=revision)
    *others, weight, bias = layer_lr_scales(model, 1.0).values()
    assert set(others) == {1} and weight == bias == scale


def test_one_abnormal_place_decides_a_finding_and_no_finding_alike():
    maps = torch.tensor([-4.0, 4.0]).view(1, 2, 1, 1).repeat(1, 1, 4, 4)
    sharpness = torch.tensor([100.0, -100.0])
    assert peak(maps, sharpness)[0].tolist() == pytest.approx([-4, 4])
    maps[..., 1, 2] *= -1
    assert peak(maps, sharpness)[0].tolist() == pytest.approx([4, -4], abs=0.03)


@pytest.mark.parametrize(("revision", "sign"), [(2, 1), (3, -1)])
def test_weights_keep_the_pooling_of_no_finding_that_they_were_trained_with(revision, sign, tmp_path):
    member, images = Member(backbone="test_resnet", head="pyramid", size=64), 255 * torch.rand(2, 1, 64, 64)
    model = Classifier(member, 2, pretrained=False, revision=revision, normal=[0]).eval()
    torch.nn.init.normal_(model.head[1].weight)
    save_weights(folder := MemberFolder(tmp_path), model, member, ["No Finding", "A"], copy_weights(model), 1)
    weights, about = load_tensors(folder.weights)
    if revision < 3:
        del about["normal"]
    logits, maps = trained(member, weights, about, torch.float32).localise(images)
    torch.testing.assert_close(logits, model(images))
    assert ((logits - maps.mean(dim=(2, 3))).sign() == torch.tensor([sign, 1])).all()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(100, 300),
    st.integers(100, 300),
    st.sampled_from(["stretch", "pad", "crop"]),
    st.floats(-0.9, 0.9),
    st.floats(-0.9, 0.9),
)
def test_a_map_goes_back_to_its_place_under_every_resize_rule(width, height, resize, across, down):
    x, y = (int(side / 2 + shift * min(width, height) / 2) for side, shift in [(width, across), (height, down)])
    image = Image.new("L", (width, height))
    image.paste(255, (x - 2, y - 2, x + 3, y + 3))
    heat, square = np.asarray(fit_square(image, 96, resize), np.float32) / 255, square_in(image, resize)
    assert np.array(hottest_point(heat, square)) * image.size == pytest.approx([x, y], abs=4)
    red = np.asarray(overlay(Image.new("L", image.size), heat, square))[..., 0]
    assert np.unravel_index(red.argmax(), red.shape) == pytest.approx((y, x), abs=4)


def test_a_finding_is_drawn_against_no_finding_or_else_with_the_other_findings():
    maps = torch.tensor([1.0, 3.0, 8.0]).view(1, 3, 1, 1)
    assert against_normal(maps, ["A", "No Finding", "B"]).flatten().tolist() == [-2, 3, 5]
    assert against_normal(maps, ["A", "B", "C"]).flatten().tolist() == [5, 7, 12]


def test_padding_is_never_the_hottest_point():
    heat = np.zeros((8, 8))
    heat[0, 0], heat[4, 6] = 1, 0.5
    assert hottest_point(heat, (0, -0.5, 1, 1.5)) == (6.5 / 8, 0.625)


def test_the_baselines_as_worked_by_hand():
    left, right = np.array([[0, 0, 0.4, 1]]), np.array([[0.45, 0, 1, 1]])
    pointings = [
        Pointing("A", patient, box, (x, 0.5))
        for patient, box, x in [("1", left, 0.2), ("2", left, 0.2), ("3", left, 0.9), ("4", right, 0.9)]
    ]
    found = point_accuracy([*pointings, Pointing("B", "1", left, (0.2, 0.5))], 200)
    assert [found["findings"]["A"][key] for key in ("maps", "centre", "usual_place", "shuffled")] == pytest.approx(
        [3 / 4, 1 / 4, 3 / 4, 5 / 12]
    )
    assert found["findings"]["B"]["shuffled"] is None and found["all"]["maps"] == pytest.approx(4 / 5)
    assert found["all"]["gain_over_shuffled"] == pytest.approx(1 / 3)


def spots(folder, count, first, rng):
    """Wide images, half of them with a bright spot. Boxes are measured in twice their pixels."""
    (folder / "images").mkdir(parents=True)
    labels, boxes = [], []
    for number in range(first, first + count):
        pixels, x, y = rng.integers(0, 120, (48, 64), np.uint8), rng.integers(4, 52), rng.integers(4, 36)
        pixels[y : y + 8, x : x + 8] += np.uint8(130 * (number % 2))
        Image.fromarray(pixels).save(folder / "images" / f"{number}.png")
        labels.append({"image": f"{number}.png", "patient": f"P{number}", "Spot": number % 2})
        box = {"x": 2 * x - 4, "y": 2 * y - 4, "width": 24, "height": 24}
        boxes += [{"image": f"{number}.png", "finding": "spot", **box}] * (number % 2)
    return folder / "images", write_rows(folder / "labels.csv", labels), write_rows(folder / "boxes.csv", boxes)


@pytest.mark.slow
def test_a_head_that_trains_on_image_labels_finds_the_spot(config, tmp_path):
    rng = np.random.default_rng(0)
    (images, labels, boxes), new = spots(tmp_path / "a", 400, 0, rng), spots(tmp_path / "b", 60, 1000, rng)
    settings = [
        "members.vit=null",
        "train.head=pyramid",
        "data.size=64",
        "train.epochs=3",
        "train.rotate=0",
        "train.flip_average=true",
    ]
    printed(
        "run",
        config,
        "--images",
        images,
        "--labels",
        labels,
        "--resize=pad",
        "--out",
        (run := tmp_path / "run"),
        *settings,
    )

    own = chexds.evaluate(run, boxes=boxes, box_size="128x96")
    assert own.mean_auroc > 0.95 and "not in the test set" in str(own)
    alone = chexds.evaluate(run, images=new[0], boxes=new[2], box_size=(128, 96))
    labelled = chexds.evaluate(run, new[1], images=new[0], boxes=new[2], box_size=(128, 96))
    assert alone.mean_auroc is None and labelled.mean_auroc > 0.95 and alone.images == 30
    for found in (result.point_accuracy.loc["all"] for result in (own, alone, labelled)):
        assert found["maps"] > 0.85 and found["shuffled"] < 0.3 and found["gain_over_shuffled_ci"][0] > 0
    assert chexds.load(run).heatmaps(new[0] / "1001.png").shape == (1, 1, 64, 64)

    assert "--box-size" in error_of("evaluate", run, "--images", new[0], "--boxes", new[2])
    assert "Give --box-size" in error_of("evaluate", run, "--boxes", boxes)
    assert "has no boxes" in error_of(
        "evaluate", run, "--boxes", write_rows(tmp_path / "c.csv", [{"image": "1.png", "finding": "Spot"}])
    )
    assert "trained" in error_of("evaluate", run, "--images", images, "--boxes", boxes, "--box-size=128x96")
    printed(
        "train",
        "--config",
        config,
        "--member=resnet",
        "--shards",
        run / "shards",
        "--out",
        tmp_path / "more",
        *settings[:3],
        f"members.resnet.pretrained={run}/members/resnet/model.safetensors",
    )
    printed("paper", run, "--out", tmp_path / "paper")
    methods = (tmp_path / "paper" / "results.tex").read_text()
    assert "at a sharpness of 5" in methods and "soft minimum" not in methods  # These labels have no No Finding.
    printed("export", run, "--out", tmp_path / "model.onnx")
    printed("predict", run, new[0] / "1001.png", "--out", tmp_path / "a.csv", "--heatmaps", tmp_path / "maps")
    assert Image.open(next((tmp_path / "maps").glob("*.png"))).size == (320, 240 + 22)
