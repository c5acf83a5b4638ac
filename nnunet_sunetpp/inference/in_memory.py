"""Builds a ``Scan`` from SimpleITK images or NumPy arrays, validated like a file."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Volume, build_validated_grid
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.imaging.volumes.files import convert_itk_image, validate_voxels
from nnunet_sunetpp.inference.options import Channel
from nnunet_sunetpp.inference.predict.scans import align_channels


def build_scan_from_images(images: Sequence[sitk.Image], channels: Sequence[Channel]) -> Scan:
    _check_channel_count(len(images), channels)
    warnings: list[str] = []
    volumes = [
        convert_itk_image(image, f"The {channel.name} image", warnings)
        for image, channel in zip(images, channels, strict=True)
    ]
    scan = align_channels(volumes, channels, warnings)
    return replace(scan, has_orientation=_has_orientation(images[0]))


def build_scan_from_arrays(
    arrays: Sequence[np.ndarray], spacing: Sequence[float] | None, channels: Sequence[Channel]
) -> Scan:
    if spacing is None or np.shape(spacing) != (3,) or not all(0 < s < math.inf for s in spacing):
        raise SunetppError(
            "An array needs its voxel size in mm, as three positive numbers in the order of its "
            "axes. An example is spacing=(2.5, 0.8, 0.8)."
        )
    stacked = list(arrays[0]) if len(arrays) == 1 and arrays[0].ndim == 4 else arrays
    if len({array.shape for array in stacked}) != 1 or stacked[0].ndim != 3:
        raise SunetppError(
            f"An array must have the shape (z, y, x) or (channels, z, y, x), and all channels "
            f"must have the same shape. The input has {' and '.join(str(a.shape) for a in arrays)}."
        )
    _check_channel_count(len(stacked), channels)
    grid = build_validated_grid(
        stacked[0].shape[::-1], np.zeros(3), np.diag(spacing[::-1]), "The array", []
    )
    volumes = [validate_voxels(Volume(array, grid), "The array") for array in stacked]
    return Scan(volumes, has_orientation=False)


def convert_raster_images(
    images: Sequence[sitk.Image | np.ndarray], channels: Sequence[Channel]
) -> Scan:
    """Each of ``images`` is 2D, in grey or colour. As in nnU-Net, its spacing is ignored."""
    planes: list[np.ndarray] = []
    for image in images:
        array = sitk.GetArrayFromImage(image) if isinstance(image, sitk.Image) else image
        if array.ndim != 2 and (array.ndim != 3 or array.shape[-1] not in (3, 4)):
            raise SunetppError(
                f"The model takes 2D images of the shape (y, x), or (y, x, 3) for RGB. The input "
                f"has the shape {array.shape}."
            )
        planes.extend(np.moveaxis(np.atleast_3d(array), -1, 0))
    return build_scan_from_arrays([plane[None] for plane in planes], (1, 1, 1), channels)


def _check_channel_count(count: int, channels: Sequence[Channel]) -> None:
    if count != len(channels):
        raise SunetppError(
            f"The model takes {len(channels)} channel(s), in the order "
            f"{', '.join(channel.name for channel in channels)}, and the input has {count}. Pass "
            f"one scan at a time, as a list with one image or array for each channel."
        )


def _has_orientation(image: sitk.Image) -> bool:
    """ITK gives a NIfTI file without an orientation a default one, but keeps the header's codes."""
    if image.GetDimension() == 2:  # nnU-Net's readers never reorient it.
        return False
    keys = ("qform_code", "sform_code")
    lacks_forms = all(image.HasMetaDataKey(key) and image.GetMetaData(key) == "0" for key in keys)
    return not (lacks_forms and np.array_equal(image.GetDirection(), np.eye(3).ravel()))
