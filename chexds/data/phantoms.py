"""Synthetic chest phantoms with planted findings, for the demo and the tests. They are drawings, not radiographs."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from chexds.data.labels import NO_FINDING
from chexds.data.tables import csv_text
from chexds.storage import write_once

PREVALENCE = {"Cardiomegaly": 0.2, "Effusion": 0.25, "Infiltration": 0.2, "Mass": 0.15, "Pneumothorax": 0.12}


def draw_phantom(findings: set[str], size: int, rng: np.random.Generator) -> np.ndarray:
    """One phantom, as (size, size) uint8. Findings vary in strength, so that some are easy to miss."""
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    x = axis[None, :] * rng.uniform(0.93, 1.07) + rng.normal(0, 0.03)
    y = axis[:, None] * rng.uniform(0.93, 1.07) + rng.normal(0, 0.03)

    def edge(distance: np.ndarray, softness: float) -> np.ndarray:
        return 0.5 - 0.5 * np.tanh(distance / softness)

    def oval(left: float, down: float, width: float, height: float, softness: float = 0.08) -> np.ndarray:
        return edge(np.hypot((x - left) / width, (y - down) / height) - 1, softness)

    side = {name: int(rng.choice([-1, 1])) for name in PREVALENCE}
    strength = {name: rng.uniform(0.05, 1) * (name in findings) for name in PREVALENCE}
    lung = {sign: oval(0.4 * sign, -0.05, 0.3, 0.66) for sign in (-1, 1)}
    if "Effusion" in findings:
        lung[side["Effusion"]] *= edge(y - 0.6 + 0.45 * strength["Effusion"] + 0.3 * (x * x - 0.16), 0.04)
    heart = oval(0.1, 0.3, rng.uniform(0.2, 0.26) + 0.2 * strength["Cardiomegaly"], 0.28)
    air = (lung[-1] + lung[1]) * (1 - heart)

    ribs = 0.06 * np.sin(22 * (y - 0.35 * x * x) + rng.uniform(0, 2 * np.pi))
    markings = 0.25 + ribs
    markings -= 0.25 * strength["Pneumothorax"] * oval(0.52 * side["Pneumothorax"], -0.45, 0.26, 0.36)
    mottle = 0.6 + 0.4 * np.sin(31 * x + rng.uniform(0, 6)) * np.sin(29 * y + rng.uniform(0, 6))
    patch = oval(0.42 * side["Infiltration"], rng.uniform(-0.3, 0.1), 0.25, 0.35, 0.4)
    markings += 0.35 * strength["Infiltration"] * mottle * patch
    mass = oval(rng.uniform(0.3, 0.5) * side["Mass"], rng.uniform(-0.45, 0.0), 0.1, 0.1, 0.2)
    markings += 0.55 * strength["Mass"] * mass

    body = oval(0, 0.2, 0.88, 1.15) * (0.62 + 0.15 * edge(np.abs(x) - 0.07, 0.03) + 0.1 * heart)
    image = (body * (1 - air) + markings * air) * rng.uniform(0.9, 1.1) + rng.normal(0, 0.06, (size, size))
    return np.rint(255 * image.clip(0, 1)).astype(np.uint8)


def write_phantoms(folder: Path, count: int, size: int = 128, seed: int = 0) -> tuple[Path, Path]:
    """Write `count` phantoms, two to a patient, and return their folder and their label file."""
    images, label_file = folder / "images", folder / "labels.csv"
    images.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    targets = {name: rng.random(count) < share for name, share in PREVALENCE.items()}
    names = [f"synthetic_{number:05d}.png" for number in range(count)]
    for number, name in enumerate(names):
        findings = {finding for finding in PREVALENCE if targets[finding][number]}
        Image.fromarray(draw_phantom(findings, size, rng)).save(png := io.BytesIO(), "PNG", compress_level=1)
        write_once(images / name, png.getvalue(), folder)
    targets[NO_FINDING] = ~np.logical_or.reduce(list(targets.values()))
    classes = {name: column.astype(int).tolist() for name, column in targets.items()}
    write_once(label_file, csv_text({"image": names, "patient": [n // 2 for n in range(count)], **classes}).encode())
    return images, label_file
