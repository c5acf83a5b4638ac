"""Crops, normalises and resamples a scan as nnU-Net does, without a float copy of all of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnunet_sunetpp.imaging.geometry import find_bounding_box
from nnunet_sunetpp.imaging.holes import fill_holes
from nnunet_sunetpp.imaging.paper_preprocessing import compute_crop_box
from nnunet_sunetpp.inference.engine.normalization import make_normalizing_reader, make_slab_reader
from nnunet_sunetpp.inference.engine.resampling import (
    ResamplingReader,
    SlabReader,
    find_separate_axis,
    split_into_slabs,
)
from nnunet_sunetpp.storage.processing import FIXED_SIZE, Processing, Resampling

_LINEAR = Resampling("", 1, 0, False)
_READ_AHEAD_SLICES = 16


@dataclass
class LazyImage:
    """A ``(channels, z, y, x)`` image that is computed when it is read, as ``image[:, slices]``."""

    channels: Sequence[SlabReader]
    size: Sequence[int]
    _cache: tuple[int, np.ndarray] | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.channels), *self.size

    def __getitem__(self, key: tuple[slice, np.ndarray]) -> np.ndarray:
        min_index, max_index = int(key[1].min()), int(key[1].max())
        cache = self._cache
        if cache is None or not cache[0] <= min_index <= max_index < cache[0] + cache[1].shape[1]:
            stop = min(max_index + 1 + _READ_AHEAD_SLICES, self.size[0])
            slab = np.stack([read(min_index, stop) for read in self.channels])
            cache = self._cache = min_index, slab
        return cache[1][key[0], key[1] - cache[0]]

    def to_array(self) -> np.ndarray:
        image = np.empty(self.shape, np.float32)
        for read, channel in zip(self.channels, image, strict=True):
            for start, stop in split_into_slabs(self.size):
                channel[start:stop] = read(start, stop)
        return image


@dataclass
class Preprocessed:
    """The network's input image, and nnU-Net's properties for undoing the crop and resampling."""

    image: np.ndarray | LazyImage
    properties: dict[str, Any]


def preprocess(
    channels: Sequence[np.ndarray],
    properties: Mapping[str, Any],
    processing: Processing,
    max_eager_voxels: float = math.inf,
) -> Preprocessed:
    """An image with more than ``max_eager_voxels`` is returned as a ``LazyImage``."""
    transposed = [channel.transpose(processing.transpose_forward) for channel in channels]
    if processing.preprocessor == FIXED_SIZE:
        box, size = compute_crop_box(transposed[0].shape, processing.resize, processing.crop)
        cropped = _crop_channels(transposed, box)
        resized = [
            ResamplingReader(make_slab_reader(channel), channel.shape, size, _LINEAR)
            for channel in cropped
        ]
        slabs = _normalize_channels(list(LazyImage(resized, size).to_array()), processing, None)
    else:
        box = _compute_nonzero_box(transposed)
        cropped = _crop_channels(transposed, box)
        source_spacing, target_spacing = get_spacings(properties, processing)
        source_shape, resampling = cropped[0].shape, processing.image_resampling
        size = [
            round(a / b * length)
            for a, b, length in zip(source_spacing, target_spacing, source_shape, strict=True)
        ]
        mask = _compute_nonzero_mask(cropped) if any(processing.use_mask_for_norm) else None
        separate_axis = find_separate_axis(resampling, source_spacing, target_spacing)
        slabs = [
            ResamplingReader(read_slab, source_shape, size, resampling, separate_axis)
            for read_slab in _normalize_channels(cropped, processing, mask)
        ]
    image = LazyImage(slabs, size)
    crop_properties = {
        "shape_before_cropping": transposed[0].shape,
        "bbox_used_for_cropping": box,
        "shape_after_cropping_and_before_resampling": cropped[0].shape,
    }
    is_small = math.prod(image.shape) <= max_eager_voxels
    return Preprocessed(image.to_array() if is_small else image, {**properties, **crop_properties})


def get_spacings(
    properties: Mapping[str, Any], processing: Processing
) -> tuple[list[float], list[float]]:
    """Return the source and the target spacing. A 2D model keeps the source's slice spacing."""
    source_spacing = [properties["spacing"][axis] for axis in processing.transpose_forward]
    return source_spacing, processing.get_target_spacing(source_spacing)


def _crop_channels(
    channels: Sequence[np.ndarray], box: Sequence[Sequence[int]]
) -> list[np.ndarray]:
    return [channel[tuple(slice(*bounds) for bounds in box)] for channel in channels]


def _compute_nonzero_box(channels: Sequence[np.ndarray]) -> list[list[int]]:
    """An all-zero scan is not cropped."""
    full_box = tuple(slice(0, length) for length in channels[0].shape)
    boxes = list(filter(None, map(find_bounding_box, channels))) or [full_box]
    return [
        [min(span.start for span in spans), max(span.stop for span in spans)]
        for spans in zip(*boxes, strict=True)
    ]


def _compute_nonzero_mask(channels: Sequence[np.ndarray]) -> np.ndarray:
    nonzero = np.zeros(channels[0].shape, bool)
    for channel in channels:
        nonzero |= channel != 0
    return fill_holes(nonzero)


def _normalize_channels(
    channels: Sequence[np.ndarray], processing: Processing, mask: np.ndarray | None
) -> list[SlabReader]:
    schemes, uses_mask = processing.normalization_schemes, processing.use_mask_for_norm
    return [
        make_normalizing_reader(
            channel, schemes[k], processing.intensities[k], mask if uses_mask[k] else None
        )
        for k, channel in enumerate(channels)
    ]
