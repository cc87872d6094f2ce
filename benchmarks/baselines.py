"""What a researcher would write without chexds. Run as `python benchmarks/baselines.py NAME ARGUMENTS...`."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import get_context
from pathlib import Path
from typing import Any

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FORK = get_context("fork")
"""Python's default would have each worker import torch again, in every epoch."""


def _resize(paths: tuple[Path, Path]) -> None:
    from PIL import Image

    Image.open(paths[0]).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR).save(paths[1])


def resize(images: str | Path, out: str | Path) -> None:
    """Pillow on all cores: RGB, resize, save as PNG."""
    Path(out).mkdir()
    with FORK.Pool() as pool:
        pool.map(_resize, [(path, Path(out) / f"{path.stem}.png") for path in Path(images).iterdir()], chunksize=16)


def _decode(path: Path) -> None:
    import imagecodecs

    imagecodecs.png_decode(path.read_bytes())


def decode(images: str) -> None:
    """The fastest PNG decoder that we know, on all cores, and nothing else."""
    with FORK.Pool() as pool:
        pool.map(_decode, list(Path(images).iterdir()), chunksize=16)


def ensemble(folder: str) -> None:
    """SciPy's search with scikit-learn's AUROC, run to convergence. Prints the validation AUROC that it reaches."""
    import numpy as np
    import pandas as pd
    from scipy.optimize import differential_evolution
    from sklearn.metrics import roc_auc_score

    tables = [pd.read_csv(path, index_col="image") for path in sorted(Path(folder).glob("*/val.csv"))]
    truth = pd.read_csv(f"{folder}/labels.csv", index_col="image").loc[tables[0].index, tables[0].columns].to_numpy()
    scores = np.stack(tables)

    def cost(weights: np.ndarray) -> float:
        return -roc_auc_score(truth, np.tensordot(weights / weights.sum(), scores, 1))

    print(-differential_evolution(cost, [(0, 1)] * len(scores), tol=0, atol=1e-6, polish=False, rng=0).fun)


def bootstrap(predictions: str, labels: str) -> None:
    """scikit-learn's AUROC, and no other score, on 1,000 resamples of the patients."""
    import numpy as np
    import pandas as pd
    from sklearn.metrics import roc_auc_score

    scores = pd.read_csv(predictions, index_col=0)
    table = pd.read_csv(labels, index_col=0).loc[scores.index]
    truth = table["Finding Labels"].str.get_dummies()[[name.removeprefix("prob_") for name in scores]].to_numpy()
    patients, values = list(table.groupby("Patient ID").indices.values()), scores.to_numpy()
    draws = np.random.default_rng(0).integers(len(patients), size=(1000, len(patients)))
    rows = (np.concatenate([patients[number] for number in draw]) for draw in draws)
    print(np.quantile([roc_auc_score(truth[drawn], values[drawn]) for drawn in rows], [0.025, 0.975]))


class _Radiographs:
    def __init__(self, paths: Sequence[Path], targets: Any, transform: Callable) -> None:
        self.paths, self.targets, self.transform = paths, targets, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> tuple[object, object]:
        from PIL import Image

        return self.transform(Image.open(self.paths[number]).convert("RGB")), self.targets[number]


def loader(
    paths: Sequence[Path],
    targets: Any,
    batch: int,
    train: bool,
    size: int = 224,
    workers: int | None = None,
    **options: Any,
) -> Any:
    """The usual torchvision loader, by default with a worker per core."""
    import torch
    from torchvision import transforms

    moves = [transforms.RandomHorizontalFlip(), transforms.RandomApply([transforms.RandomRotation(10)])]
    scaling = [transforms.ToTensor(), transforms.Normalize(*IMAGENET)]
    images = _Radiographs(
        paths, targets, transforms.Compose([transforms.Resize((size, size)), *moves * train, *scaling])
    )
    workers = len(os.sched_getaffinity(0)) if workers is None else workers
    options |= {"num_workers": workers, "multiprocessing_context": FORK if workers else None}
    return torch.utils.data.DataLoader(images, batch, shuffle=train, **options)


class Trainer:
    """The usual script, in float32. A `tuned` one has autocast, channels-last and a fused optimizer."""

    def __init__(
        self, backbone: str, size: int = 224, tuned: bool = False, compiled: bool = False, classes: int = 14
    ) -> None:
        import timm
        import torch

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        # An expert would not have a CPU emulate bf16, which is slower than float32.
        self.bf16 = tuned and (self.device == "cuda" or torch.cpu._is_avx512_bf16_supported())
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        if tuned:
            torch.backends.cudnn.benchmark = True
            timm.layers.set_fused_attn(True, experimental=self.device == "cuda")
        fixed = timm.models.get_pretrained_cfg(backbone).fixed_input_size
        model = timm.create_model(backbone, num_classes=classes, **{"img_size": size} if fixed else {})
        model = model.to(self.device, memory_format=self.layout)
        self.optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=tuned or None)
        self.eager, self.model = model, torch.compile(model) if compiled else model
        self.schedule: Any = None

    def epoch(self, batches: Any) -> float:
        import torch

        self.model.train()
        for images, labels in batches:
            self.optimizer.zero_grad()
            with torch.autocast(self.device, torch.bfloat16, enabled=self.bf16):
                logits = self.model(images.to(self.device, non_blocking=True, memory_format=self.layout))
            labels = labels.to(self.device, non_blocking=True).float()
            (loss := torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), labels)).backward()
            self.optimizer.step()
            if self.schedule:
                self.schedule.step()
        return loss.item()


class InMemory:
    """A tuned script's images: all on the device, and flipped and rotated there a batch at a time."""

    def __init__(self, pixels: Any, targets: Any, batch: int, train: bool) -> None:
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.pixels, self.targets = (torch.as_tensor(array).to(device) for array in (pixels[:, None], targets))
        self.batch, self.train = batch, train
        self.mean, self.std = (255 * torch.tensor(statistic, device=device).view(3, 1, 1) for statistic in IMAGENET)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        import torch
        from torch.nn.functional import affine_grid, grid_sample

        count, device = len(self.pixels), self.pixels.device
        order = torch.randperm(count, device=device)[: count - count % self.batch]
        flip, rotate, amount = torch.rand(3, count, device=device)
        mirror, angle = 1 - 2 * (flip < 0.5), 0.1745 * (2 * amount - 1) * (rotate < 0.5)
        cos, sin, zero = angle.cos(), angle.sin(), 0 * angle
        moves = torch.stack([mirror * cos, -mirror * sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
        for rows in (order if self.train else torch.arange(count, device=device)).split(self.batch):
            images = self.pixels[rows].float()
            if self.train:
                images = grid_sample(images, affine_grid(moves[rows], images.shape, False), align_corners=False)
            yield (images - self.mean) / self.std, self.targets[rows]


def experiment(folder: str, kind: str, batch: str, epochs: str, *backbones: str) -> None:
    """A tuned script: the members in turn, each validated every epoch and saved at its best, then their mean."""
    import numpy as np
    import torch
    from sklearn.metrics import roc_auc_score

    data = {split: dict(np.load(f"{folder}/{split}.npz")) for split in ("train", "val", "test")}
    scoring = int(batch) * (4 if torch.cuda.is_available() else 1)
    images = {
        split: InMemory(**arrays, batch=int(batch) if split == "train" else scoring, train=split == "train")
        for split, arrays in data.items()
    }

    @torch.no_grad()
    def score(trainer: Trainer, split: str) -> Any:
        model = trainer.eager.eval()
        with torch.autocast(trainer.device, torch.bfloat16, enabled=trainer.bf16):
            logits = [model(pixels.contiguous(memory_format=trainer.layout)) for pixels, _ in images[split]]
        return torch.cat(logits).float().sigmoid().cpu().numpy()

    tested, (count, size, _) = [], data["train"]["pixels"].shape
    for backbone in backbones:
        started = time.perf_counter()
        trainer = Trainer(backbone, size, True, kind == "tuned-compiled", data["train"]["targets"].shape[1])
        steps, best = int(epochs) * (count // int(batch)), -1.0
        trainer.schedule = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 3e-4, steps, cycle_momentum=False)
        for _ in range(int(epochs)):
            trainer.epoch(images["train"])
            if (auroc := roc_auc_score(data["val"]["targets"], score(trainer, "val"))) > best:
                best = auroc
                torch.save(trainer.eager.state_dict(), f"{folder}/best.pt")
            print(f"{backbone}: val AUROC {auroc:.4f} after {time.perf_counter() - started:.1f} s")
        trainer.eager.load_state_dict(torch.load(f"{folder}/best.pt"))
        tested.append(score(trainer, "test"))
    print(roc_auc_score(data["test"]["targets"], np.mean(tested, axis=0)))


def train(folder: str) -> None:
    """The usual script: an epoch of DenseNet121 at 224 px from the originals, then validation and test scores."""
    import pandas as pd
    import torch
    from sklearn.metrics import roc_auc_score

    table = pd.read_csv(f"{folder}/labels.csv").merge(pd.read_csv(f"{folder}/split.csv"))
    trainer = Trainer("densenet121")
    for split in ("train", "val", "test"):
        rows = table[table.split == split]
        targets = rows.filter(like="class").to_numpy().copy()
        batches = loader([Path(folder, "images", name) for name in rows.image], targets, 32, split == "train")
        if split == "train":
            trainer.epoch(batches)
        else:
            with torch.no_grad():
                scores = torch.cat([trainer.model.eval()(images.to(trainer.device)) for images, _ in batches])
            print(roc_auc_score(targets, scores.cpu()))


def load(run: str) -> list[tuple[Any, float, dict]]:
    """A run's members as timm models, each with its weight and its settings."""
    import timm
    from safetensors.torch import load_file

    members = []
    for name, weight in json.loads(Path(run, "ensemble/weights.json").read_text())["weights"].items():
        settings = json.loads(Path(run, "members", name, "member.json").read_text())["settings"]
        tensors = load_file(Path(run, "members", name, "model.safetensors"))
        fixed = timm.models.get_pretrained_cfg(settings["backbone"]).fixed_input_size
        options = settings["options"] | ({"img_size": settings["size"]} if fixed else {})
        model = timm.create_model(settings["backbone"], num_classes=len(tensors["head.0.bias"]), **options)
        head = model.pretrained_cfg["classifier"]
        renamed = {key.removeprefix("backbone.").replace("head.0", head): tensor for key, tensor in tensors.items()}
        model.load_state_dict({key: renamed[key] for key in model.state_dict()})
        members.append((model.eval(), weight, settings))
    return members


def predict(run: str, images: str) -> None:
    """A plain loop over the same members, in float32, with the mirror image where they were scored with it."""
    import torch

    members, paths = load(run), sorted(Path(images).iterdir())
    with torch.no_grad():
        for batch, _ in loader(paths, range(len(paths)), 32, False, members[0][2]["size"]):
            views = [[batch, *[batch.flip(-1)] * settings.get("flip_average", False)] for _, _, settings in members]
            logits = [sum(map(member[0], inputs)) / len(inputs) for member, inputs in zip(members, views, strict=True)]
            print(sum(member[1] * logit.sigmoid() for member, logit in zip(members, logits, strict=True)).tolist())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
