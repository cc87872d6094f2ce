import shutil
from dataclasses import asdict

import numpy as np
import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file
from support import BACKBONES, chexds, error_of, launch, read_json, read_rows, read_scores, write_rows

from chexds import make_shards
from chexds.config import Member
from chexds.config_files import load_config
from chexds.data.phantoms import write_phantoms
from chexds.errors import ChexdsError
from chexds.models.backbones import create_backbone
from chexds.models.backbones.timm_models import imagenet_parameters
from chexds.models.classifier import Classifier, Features
from chexds.models.heads import concat_pool

MEMBERS = {**load_config("chexds").members, **load_config("synthensemble").members}
# Millions of parameters as published, to the digits published.
MILLIONS = {
    "coatnet": 73.9,
    "convnext_v2": 198,
    "maxvit": 116,
    "swin_v2": 49.7,
    "volo": 58.7,
    "densenet121": 8,
    "swin_b": 88,
}
FAMILIES = {name: (MILLIONS[name], smallest) for name, (_, smallest) in BACKBONES.items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_configs_backbones_have_their_published_size(name):
    published = FAMILIES[name][0]
    assert round(imagenet_parameters(MEMBERS[name]) / 1e6, isinstance(published, float)) == published


@pytest.mark.parametrize(
    ("size", "families"),
    [(64, ["convnext_v2", "densenet121", "volo"]), pytest.param(224, list(FAMILIES), marks=pytest.mark.full_size)],
)
@pytest.mark.slow
def test_each_family_trains_through_the_stages_on_two_ranks_that_stay_equal(tmp_path, size, families):
    images, labels = write_phantoms(tmp_path, 10, size)
    write_rows(labels, [{**row, "Mass": number % 2} for number, row in enumerate(read_rows(labels))])
    make_shards([images], labels, tmp_path / "shards", size=size)
    short = {"head_epochs": 1, "epochs": 1, "final_epochs": 1, "batch_size": 4, "pretrained": False, "size": size}
    members = {
        name: {
            **asdict(MEMBERS["convnext_v2"]),
            **short,
            "backbone": MEMBERS[name].backbone if size == 224 else FAMILIES[name][1],
        }
        for name in families
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"data": {"size": size}, "members": members}))
    launch(2, "tests/stage_worker.py", tmp_path / "config.yaml", tmp_path / "shards", run := tmp_path / "run")
    first, second = (read_json(run / f"digests-{rank}.json") for rank in (0, 1))
    assert first == second and set(first) == set(families)
    for name, stages in first.items():
        assert list(stages) == ["head", "main", "final"] and len(set(stages.values())) == 3
        assert np.isfinite(read_scores(run / "members" / name / "test.csv")).all()
    shutil.rmtree(run)  # gigabytes


@pytest.mark.parametrize(
    ("name", "width"), [("coatnet", 2048), ("convnext_v2", 3072), ("volo", 1024), ("swin_b", 2048)]
)
def test_features_have_the_papers_widths(name, width):
    with torch.device("meta"):
        model = Classifier(Member(backbone=MEMBERS[name].backbone, head="mlp"), 14, pretrained=False)
        widths = [Features(model, kind)(torch.zeros(2, 1, 224, 224)).shape[1] for kind in ["pooled", "head"]]
    assert widths == [width, 512]


def test_maps_and_tokens_pool_alike():
    maps = torch.arange(24.0).view(1, 2, 3, 4)
    expected = torch.tensor([[5.5, 17.5, 11, 23]])
    assert concat_pool(maps, False).equal(expected)
    assert concat_pool(maps.permute(0, 2, 3, 1), True).equal(expected)
    assert concat_pool(maps.flatten(2).transpose(1, 2), False).equal(expected)


@pytest.mark.parametrize("head", ["linear", "mlp"])
@pytest.mark.parametrize(
    "backbone", ["test_convnext", "mobilenetv3_small_050", "deit_tiny_distilled_patch16_224", "levit_128s"]
)
def test_every_trained_parameter_of_other_backbones_gets_a_gradient(backbone, head):
    model = Classifier(Member(backbone=backbone, size=64, head=head), 3, pretrained=False, dtype=torch.bfloat16)
    model(torch.rand(2, 1, 64, 64)).sum().backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())
    assert model.head[-1].weight.grad is not None


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "volo_d1_224", "coatnet_pico_rw_224"])
def test_a_weights_file_loads_at_another_input_size(tmp_path, backbone):
    saved = timm.create_model(backbone).state_dict()
    torch.save(saved, tmp_path / "weights.pth")
    member = Member(backbone=backbone, size=96, pretrained=str(tmp_path / "weights.pth"))
    model = Classifier(member, 3, pretrained=True)
    kept = [
        tensor.equal(saved[name])
        for name, tensor in model.backbone.named_parameters()
        if tensor.shape == saved[name].shape
    ]
    assert len(kept) > 20 and all(kept)


@pytest.mark.parametrize("fault", ["another model", "a layer short", "no tensors", "absent"])
def test_a_wrong_weights_file_is_never_a_silent_random_start(tmp_path, fault):
    path, saved = tmp_path / "weights.safetensors", timm.create_model("test_resnet").state_dict()
    if fault == "another model":
        save_file(timm.create_model("test_vit").state_dict(), path)
    elif fault == "a layer short":
        save_file({name: tensor for name, tensor in saved.items() if name != "layer2.0.conv1.weight"}, path)
    elif fault == "no tensors":
        path.write_text("<html>")
    with pytest.raises(ChexdsError, match=r"weights\.safetensors"):
        create_backbone(Member(backbone="test_resnet", pretrained=str(path)), pretrained=True)


def test_a_weights_file_is_known_by_its_bytes_and_not_its_path(job, tmp_path, capsys):
    save_file(timm.create_model("test_resnet").state_dict(), first := tmp_path / "first.safetensors")
    chexds("train", *job(), f"members.resnet.pretrained={first}")
    moved = first.rename(tmp_path / "moved.safetensors")
    chexds("train", *job(), f"members.resnet.pretrained={moved}")
    assert "finished earlier" in capsys.readouterr().out
    save_file(timm.create_model("test_resnet").state_dict(), moved)
    assert "pretrained: was" in error_of("train", *job(), f"members.resnet.pretrained={moved}")
