"""Finding image files, and turning them into the pixels that shards hold."""

import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from chexds.data.names import IMAGE_EXTENSIONS, image_key
from chexds.errors import ChexdsError

RESIZE = "stretch"
"""The name under which shards record the rule of `decode`: the whole image fills the square, and nothing is cropped."""
FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP")


def decode(content: bytes, size: int) -> bytes:
    """An image file as size x size grey pixels of 8 bits, row by row."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        ImageOps.exif_transpose(image, in_place=True)
        # Pillow's filters widen with the scale, so this shrinks without aliasing.
        return _grey(image).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2).tobytes()
    except UnidentifiedImageError as error:
        raise ChexdsError("not an image" if content else "empty file") from error
    except Exception as error:  # Pillow's readers raise many types on damaged files.
        raise ChexdsError(str(error)) from error


def _grey(image: Image.Image) -> Image.Image:
    if image.mode == "L":
        return image
    if image.mode in {"I", "F"} and image.format != "PPM":
        raise ValueError("signed or 32-bit pixels have no fixed white; save it with 8 or 16 unsigned bits")
    if image.mode.startswith("I"):
        # Pillow would clip to 255. Detectors store 10 to 16 bits in 16, so white is the top of the bits in use.
        pixels = np.asarray(image)
        white = 2 ** max(8, int(pixels.max()).bit_length()) - 1
        return Image.fromarray(np.rint(pixels * np.float32(255 / white)).astype(np.uint8))
    return image.convert("L")


def find_images(roots: Sequence[Path], names: Sequence[str]) -> list[list[str]]:
    """For each name, the files under `roots` that it could mean. Exactly one is right.

    Folders in a name count only where they must, to tell apart files or labels with the same last part.
    """
    files = defaultdict(list)
    seen: set[str] = set()
    for root in roots:
        for file in _walk(root, seen):
            files[_last(file)].append(file)
    uses = Counter(map(_last, names))
    matches = []
    for name in names:
        candidates = files.get(_last(name), [])
        if len(candidates) > 1 or uses[_last(name)] > 1:
            in_place = [file for file in candidates if image_key(file).endswith("/" + image_key(name).lstrip("/"))]
            candidates = in_place if in_place or uses[_last(name)] > 1 else candidates
            candidates = sorted({os.path.realpath(file) for file in candidates})
        matches.append(candidates)
    return matches


def _last(name: str) -> str:
    return image_key(name).rpartition("/")[2]


def _walk(root: Path, seen: set[str]) -> Iterator[str]:
    if not root.exists():
        raise ChexdsError(f"{root} does not exist. --images takes folders of images.")
    if not root.is_dir():
        if root.suffix[1:].casefold() not in IMAGE_EXTENSIONS:
            raise ChexdsError(f"{root} is neither a folder nor an image. If it is an archive, unpack it.")
        yield str(root.absolute())
    for folder, folders, files in os.walk(root.absolute(), followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # a link has led back here
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (f"{folder}/{name}" for name in files if not name.startswith("."))
