"""Turning an image file into the pixels that shards hold. Sharding, evaluation and prediction all come through here."""

import io
import struct
from typing import NamedTuple

import imagecodecs
import numpy as np
import xxhash
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from chexds.data import limits
from chexds.data.grey import eight_bits, require_jpeg_end
from chexds.data.signatures import SIDE, signature
from chexds.errors import ChexdsError, first_line

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP", "JPEG2000")
DICOM_MARK = slice(128, 132)
DICOM_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # of files that lack the preamble and its mark
JPEG_FRAMES = (0xC0, 0xC1, 0xC2, 0xC3)
TIFF_KIND, TIFF_BITS, TIFF_PHOTOMETRIC, TIFF_PLANES = 254, 258, 262, 284


class Picture(NamedTuple):
    pixels: bytes
    """size x size grey pixels of 8 bits, row by row."""
    hash: str
    """Of the grey pixels before resizing, so it is the same in any lossless format and at any size."""
    patient: str
    """A DICOM file's patient ID."""
    signature: bytes


def decode(content: bytes, size: int, resize: str = "stretch", physical: bool = True) -> Picture:
    """`physical` heeds the shape of a DICOM file's pixels in `pad` and `crop`, as shards do from version 3 on."""
    return picture_of(*read_grey(content), size, resize, physical)


def picture_of(image: Image.Image, patient: str, size: int, resize: str, physical: bool) -> Picture:
    digest = xxhash.xxh3_64_hexdigest(image.tobytes(), seed=image.width)
    square = fit_square(image, size, resize, physical)
    whole = square if resize == "stretch" and size >= 2 * SIDE else image
    return Picture(square.tobytes(), digest, patient, signature(whole))


def is_dicom(content: bytes) -> bool:
    return content[DICOM_MARK] == b"DICM" or content.startswith(DICOM_FIRST_GROUPS)


def read_grey(content: bytes) -> tuple[Image.Image, str]:
    """The image in 8-bit grey, and a DICOM file's patient ID."""
    try:
        if is_dicom(content):
            from chexds.data.dicom import read_dicom

            return read_dicom(content)
        return _read_raster(content), ""
    except UnidentifiedImageError as error:
        raise ChexdsError("not an image" if content else "empty file") from error
    except Image.DecompressionBombError as error:
        raise ChexdsError(f"it has too many pixels, and the limit is {limits.PIXELS:,}") from error
    except Exception as error:  # The readers raise many types on damaged files.
        raise ChexdsError(first_line(error)) from error


def square_box(width: int, height: int, resize: str, aspect: float = 1.0) -> tuple[int, int, int, int]:
    """The part of an image that fills the square, as left, top, right and bottom. Under `pad` it overhangs."""
    if resize == "stretch":
        return 0, 0, width, height
    side = (min if resize == "crop" else max)(width, height * aspect)
    across, down = max(1, round(side)), max(1, round(side / aspect))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def pixel_aspect(image: Image.Image, physical: bool = True) -> float:
    """A DICOM pixel's height over its width."""
    aspect = image.info.get("aspect") if physical else None  # A PNG's is a pair, and says nothing of the patient.
    return aspect if isinstance(aspect, float) else 1.0


def square_in(image: Image.Image, resize: str, physical: bool = True) -> tuple[float, ...]:
    """`square_box`, in shares of the image's width and height."""
    box = square_box(*image.size, resize, pixel_aspect(image, physical))
    return tuple(edge / side for edge, side in zip(box, image.size * 2, strict=True))


def fit_square(image: Image.Image, size: int, resize: str, physical: bool = True) -> Image.Image:
    box = square_box(*image.size, resize, pixel_aspect(image, physical))
    if box != (0, 0, *image.size):
        limits.check((box[2] - box[0]) * (box[3] - box[1]), limits.PIXELS, "padded, it has {} pixels")
        image = image.crop(box)
    # Pillow's filters widen with the scale, so this shrinks without aliasing.
    return image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2)


def _deep_jpeg_header(content: bytes) -> tuple[int, ...] | None:
    """Bits, height and width, if this is a JPEG of more than 8 bits."""
    place = 2
    while content.startswith(b"\xff\xd8") and content[place : place + 1] == b"\xff":
        marker, length, *header = struct.unpack_from(">xBHBHH", content, place)
        if marker in JPEG_FRAMES:
            return tuple(header) if header[0] > 8 else None
        place += 2 + length
    return None


def _is_bare(png: Image.Image, content: bytes) -> bool:
    """Whether it has 8 bits, and says nothing of its orientation or of a transparent colour."""
    notes = png.info.keys() & {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif", "transparency"}
    return content[24] == 8 and not notes and b"eXIf" not in content[-(2**16) :]


def _count_pages(image: Image.Image) -> int:
    """Without previews, which a TIFF marks as such and a JPEG's further pictures are."""
    if image.format != "TIFF":
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    previews = [getattr(page, "tag_v2", {}).get(TIFF_KIND, 0) & 1 for page in ImageSequence.Iterator(image)]
    image.seek(previews.index(0) if 0 in previews else 0)
    return previews.count(0)


def _read_raster(content: bytes) -> Image.Image:
    if (header := _deep_jpeg_header(content)) is not None:  # Pillow reads JPEG of 8 bits only.
        limits.check(header[1] * header[2], limits.PIXELS, "it has {} pixels")
        require_jpeg_end(content)
        return eight_bits(imagecodecs.jpeg8_decode(content))
    image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
    if (pages := _count_pages(image)) > 1:
        raise ValueError(f"it has {pages} pages or frames, and a radiograph has one")
    limits.check(image.width * image.height, limits.PIXELS, "it has {} pixels")
    if image.format == "JPEG2000":
        require_jpeg_end(content)
        if (pixels := imagecodecs.jpeg2k_decode(content)).dtype in (np.uint8, np.uint16):
            return eight_bits(pixels)
    if (image.mode in {"I", "F"} or image.format == "JPEG2000") and image.format != "PPM":
        raise ValueError("signed or 32-bit pixels have no fixed white; save it with 8 or 16 unsigned bits")
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I"):  # Pillow would clip these to 255.
        ImageOps.exif_transpose(image, in_place=True)
        grey = eight_bits(np.asarray(image))
        return ImageOps.invert(grey) if tags.get(TIFF_PHOTOMETRIC) == 0 else grey
    if (image.format == "PNG" and content[24] == 16) or 16 in tags.get(TIFF_BITS, ()):
        # Of 16-bit colour, Pillow keeps only the high bytes.
        pixels = imagecodecs.tiff_decode(content) if tags else imagecodecs.png_decode(content)
        grey = eight_bits(np.moveaxis(pixels, 0, -1) if tags.get(TIFF_PLANES) == 2 else pixels)
        grey.info["exif"] = image.getexif().tobytes()
        return ImageOps.exif_transpose(grey)
    if image.format == "PNG" and image.mode in {"L", "RGB", "RGBA"} and _is_bare(image, content):
        image = Image.fromarray(imagecodecs.png_decode(content))  # an eighth faster than Pillow
    else:
        ImageOps.exif_transpose(image, in_place=True)
    # Pillow passes over a palette that was cut off, and shows an index without a colour as black.
    if image.mode in {"P", "PA"} and 3 * np.asarray(image.getchannel(0)).max().item() >= len(image.getpalette() or []):
        raise ValueError("its palette is missing or was cut short")
    return image if image.mode == "L" else image.convert("L")
