"""What a researcher would write without chexds. Run as `python benchmarks/baselines.py NAME ARGUMENTS...`."""

import os
import sys
from collections.abc import Callable
from multiprocessing import Pool
from pathlib import Path


def _resize(paths: tuple[Path, Path]) -> None:
    from PIL import Image

    Image.open(paths[0]).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR).save(paths[1])


def resize(images: str, out: str) -> None:
    """Pillow on all cores: RGB, resize, save as PNG."""
    Path(out).mkdir()
    with Pool() as pool:
        pool.map(_resize, [(path, Path(out) / f"{path.stem}.png") for path in Path(images).iterdir()], chunksize=16)


def ensemble(folder: str) -> None:
    """SciPy's search with scikit-learn's AUROC, to the same tolerance. Prints the validation AUROC that it reaches."""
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


class _Radiographs:
    def __init__(self, rows: list[tuple[Path, float]], transform: Callable) -> None:
        self.rows, self.transform = rows, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> tuple[object, float]:
        from PIL import Image

        path, label = self.rows[number]
        return self.transform(Image.open(path).convert("RGB")), label


def train(folder: str, epochs: str) -> None:
    """The usual script: DenseNet121 at 224 px in float32, fed by a torchvision DataLoader on all cores."""
    import pandas as pd
    import timm
    import torch
    from sklearn.metrics import roc_auc_score
    from torchvision import transforms

    table = pd.read_csv(f"{folder}/labels.csv").merge(pd.read_csv(f"{folder}/split.csv"))

    def loader(split: str) -> torch.utils.data.DataLoader:
        rows = table[table.split == split]
        moves = [transforms.RandomHorizontalFlip(), transforms.RandomApply([transforms.RandomRotation(10)])]
        scaling = [transforms.ToTensor(), transforms.Normalize(*map(model.pretrained_cfg.get, ["mean", "std"]))]
        transform = transforms.Compose([transforms.Resize((224, 224)), *moves * (split == "train"), *scaling])
        images = _Radiographs([(Path(folder, "images", row.image), row.Mass) for row in rows.itertuples()], transform)
        return torch.utils.data.DataLoader(images, 32, shuffle=split == "train", num_workers=os.cpu_count())

    @torch.no_grad()
    def auroc(split: str) -> float:
        scores = torch.cat([model.eval()(images.to(device)) for images, _ in loader(split)])
        return roc_auc_score(table.Mass[table.split == split], scores.cpu())

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model("densenet121", num_classes=1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for _ in range(int(epochs)):
        for images, labels in loader("train"):
            optimizer.zero_grad()
            logits = model.train()(images.to(device))[:, 0]
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits)).backward()
            optimizer.step()
        print(auroc("val"))
    print(auroc("test"))


if __name__ == "__main__":
    {"resize": resize, "ensemble": ensemble, "train": train}[sys.argv[1]](*sys.argv[2:])
