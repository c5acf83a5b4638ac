"""Reads PNG, BMP and TIFF files into the arrays that nnU-Net's readers give.

The light install has no nnU-Net, so tests compare this with NaturalImage2DIO and Tiff3DIO.
"""

import json
import math
import re
from pathlib import Path

import numpy as np
from PIL import Image

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Volume, build_validated_grid, check_size

TIFF_EXTENSIONS = (".tif", ".tiff")
RASTER_EXTENSIONS = (".png", ".bmp", *TIFF_EXTENSIONS)
_COLOUR_CHANNEL_COUNTS = (3, 4)


def is_raster_file(path: Path) -> bool:
    return path.name.lower().endswith(RASTER_EXTENSIONS)


def read_raster_channels(path: Path, is_3d: bool | None = None) -> list[Volume]:
    """One volume for a grey image or a 3D TIFF, and three or four for RGB or RGBA.

    A 2D image is one slice with a spacing of 1, so lengths are in pixels. ``is_3d`` says whether
    the reader is Tiff3DIO. By default, a TIFF with three axes is 3D unless the last axis has the
    length 3 or 4.
    """
    array, is_tiff = _decode_file(path), path.suffix.lower() in TIFF_EXTENSIONS
    has_three_axes = array.ndim == 3
    is_channel_last = has_three_axes and array.shape[-1] in _COLOUR_CHANNEL_COUNTS
    if is_3d is None:
        is_3d = is_tiff and has_three_axes and not is_channel_last
    if is_3d and is_tiff and has_three_axes:
        channels = array[None]
    elif not is_3d and is_channel_last:
        channels = np.moveaxis(array, -1, 0)[:, None]
    elif not is_3d and is_tiff and has_three_axes and len(array) in _COLOUR_CHANNEL_COUNTS:
        channels = array[:, None]
    elif not is_3d and array.ndim == 2:
        channels = array[None, None]
    else:
        expected = "a 3D TIFF" if is_3d else "a 2D image in grey, RGB or RGBA"
        raise SunetppError(f"{path} has the shape {array.shape}, expected {expected}.")
    spacing = _read_spacing(path) if is_3d else [1.0] * 3
    grid = build_validated_grid(
        channels.shape[:0:-1], np.zeros(3), np.diag(spacing[::-1]), path, []
    )
    return [Volume(channel, grid) for channel in channels]


def find_spacing_file(path: Path) -> Path | None:
    """The CASE.json that holds the spacing of the 3D TIFF CASE.tif or CASE_0000.tif."""
    if path.suffix.lower() not in TIFF_EXTENSIONS:
        return None
    stems = (path.stem, re.sub(r"_\d{4}$", "", path.stem))
    return next(filter(Path.is_file, (path.with_name(f"{stem}.json") for stem in stems)), None)


def _read_spacing(path: Path) -> list[float]:
    """In the order of the array's axes. Without a spacing file, it is 1."""
    if (spacing_file := find_spacing_file(path)) is None:
        return [1.0] * 3
    try:
        spacing = list(map(float, json.loads(spacing_file.read_bytes())["spacing"]))
    except (OSError, ValueError, KeyError, TypeError):
        spacing = []
    if len(spacing) != 3 or not all(0 < value < math.inf for value in spacing):
        raise SunetppError(
            f'{spacing_file} must hold three positive numbers, as in {{"spacing": [2, 0.5, 0.5]}}.'
        )
    return spacing


def _decode_file(path: Path) -> np.ndarray:
    try:
        if path.suffix.lower() in TIFF_EXTENSIONS:
            import tifffile

            with tifffile.TiffFile(path) as tiff:
                check_size(tiff.series[0].shape, path)
                array = tiff.asarray()
        else:
            with Image.open(path) as image:
                # nnU-Net sees the colours of a palette, and not its indices.
                mode = image.palette.mode if image.mode == "P" and image.palette else None
                array = np.array(image.convert(mode) if mode else image)
    except SunetppError:
        raise
    except Exception as error:  # Each decoder has its own exception types.
        raise SunetppError(
            f"{path} is truncated, damaged or in an unsupported encoding ({error})."
        ) from error
    return array.astype(np.uint8) if array.dtype == bool else array
