"""A DICOM file's stored values, and the shape of its pixels."""

import io
import math

import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array

from chexds.data import dicom_plugin, limits
from chexds.data.dicom_grey import numbers, to_grey
from chexds.data.grey import eight_bits

for _syntax in dicom_plugin.CODECS:
    get_decoder(_syntax).add_plugin("chexds", (dicom_plugin.__name__, "decode_frame"))

REQUIRED = ("Rows", "Columns", "PhotometricInterpretation", "BitsAllocated", "BitsStored", "PixelRepresentation")


def read_dicom(content: bytes) -> tuple[Image.Image, str]:
    """The image in 8-bit grey, with its pixels' `aspect` in its info, and the patient ID. No other field leaves."""
    data = pydicom.dcmread(io.BytesIO(content), force=True)
    if "PixelData" not in data:
        raise ValueError("a DICOM file with no image, or one that was cut short")
    if missing := [name for name in REQUIRED if data.get(name) in (None, "")]:
        raise ValueError(f"its {missing[0]} is missing")
    limits.check(data.Rows * data.Columns, limits.PIXELS, "it has {} pixels")
    if (frames := (numbers(data, "NumberOfFrames") or [1])[0]) > 1:
        raise ValueError(f"it has {frames:.0f} frames, and a radiograph has one")
    if not data.file_meta.get("TransferSyntaxUID"):
        implicit, little = data.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    if data.PhotometricInterpretation.startswith("MONOCHROME"):
        image = to_grey(_stored_values(data), data)
    else:
        image = eight_bits(_colours(data))
    image.info["aspect"] = _aspect(data)
    return image, str(data.get("PatientID") or "").strip()


def _colours(data: pydicom.Dataset) -> np.ndarray:
    lossless = data.file_meta.TransferSyntaxUID in dicom_plugin.NOT_IN_PILLOW
    pixels = pixel_array(data, index=0, decoding_plugin="chexds" if lossless else "")
    return apply_color_lut(pixels, data) if data.PhotometricInterpretation == "PALETTE COLOR" else pixels


def _stored_values(data: pydicom.Dataset) -> np.ndarray:
    plugin = "chexds" if data.file_meta.TransferSyntaxUID in dicom_plugin.CODECS else ""
    words = pixel_array(data, index=0, decoding_plugin=plugin, correct_unused_bits=False)
    if words.itemsize > 2 or words.ndim != 2:
        raise ValueError(f"it has {data.SamplesPerPixel} x {data.BitsAllocated} bits per pixel; grey has 8 to 16")
    bits, signed = data.BitsStored, data.PixelRepresentation
    if -signed * 2 ** (bits - 1) <= int(words.min()) and int(words.max()) < 2 ** (bits - signed):
        return words
    unused = 8 * words.itemsize - bits
    if 0 < (shift := (data.get("HighBit") or 0) + 1 - bits) <= unused:
        return (words << (unused - shift)) >> unused
    # The standard lets the unused bits hold anything, such as an overlay. But if they belong to the picture, it wraps.
    stored = (words << unused) >> unused
    if _roughness(words) < _roughness(stored):
        raise ValueError(f"its pixels reach {int(words.max()):,}, which its BitsStored of {bits} cannot hold")
    return stored


def _roughness(pixels: np.ndarray) -> float:
    return sum(float(np.abs(np.diff(pixels.astype(np.int32), axis=axis)).sum()) for axis in (0, 1))


def _aspect(data: pydicom.Dataset) -> float:
    """A pixel's height over its width. Devices that do not know their spacing write zeros."""
    for name in ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio"):
        sides = numbers(data, name, strict=False)
        if len(sides) == 2 and all(0 < side < math.inf for side in sides):
            return 1.0 if math.isclose(*sides, rel_tol=0.02) else sides[0] / sides[1]
    return 1.0
