"""nnU-Net's default resampling, a few slices at a time and without its float64 copies."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from nnunet_sunetpp.storage.processing import ANISOTROPY_THRESHOLD, Resampling

# Called with (start, stop), it returns those slices of a ``(z, y, x)`` volume, in float32.
SlabReader = Callable[[int, int], np.ndarray]

_SLAB_VOXELS = 2**22
_BAND_ROWS = 64
# Cubic spline weights decay by _POLE per sample, and are negligible after 18 samples.
_POLE, _SPLINE_RADIUS = math.sqrt(3) - 2, 18


def split_into_slabs(
    shape: Sequence[int], max_voxels: int = _SLAB_VOXELS
) -> Iterator[tuple[int, int]]:
    step = max(1, max_voxels // math.prod(shape[1:]))
    return ((start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def find_separate_axis(
    resampling: Resampling, source_spacing: Sequence[float], target_spacing: Sequence[float]
) -> int | None:
    """The axis that nnU-Net resamples separately between these spacings, if there is one."""
    if resampling.force_separate_z is None:
        anisotropic = [
            spacing
            for spacing in (source_spacing, target_spacing)
            if max(spacing) / min(spacing) > ANISOTROPY_THRESHOLD
        ]
    else:
        anisotropic = [source_spacing] if resampling.force_separate_z else []
    axes = [
        k for spacing in anisotropic[:1] for k, mm in enumerate(spacing) if max(spacing) / mm == 1
    ]
    return axes[0] if len(axes) == 1 else None


@dataclass
class ResamplingReader:
    """A ``SlabReader`` that resamples ``source`` from ``source_shape`` to ``target_shape``."""

    source: SlabReader
    source_shape: Sequence[int]
    target_shape: Sequence[int]
    resampling: Resampling
    separate_axis: int | None = None

    def __call__(self, start: int, stop: int) -> np.ndarray:
        if tuple(self.source_shape) == tuple(self.target_shape):
            return self.source(start, stop)
        orders = [
            self.resampling.order_z if axis == self.separate_axis else self.resampling.order
            for axis in range(3)
        ]
        z_matrix = _compute_weight_matrix(self.source_shape[0], self.target_shape[0], orders[0])
        z_weights, span = _trim_zero_columns(z_matrix[start:stop])
        slab = source = self.source(span.start, span.stop)

        def resize_slab(slab: np.ndarray, axis: int) -> np.ndarray:
            if axis:
                return resize_axis(slab, axis - 3, self.target_shape[axis], orders[axis])
            keeps_depth = self.source_shape[0] == self.target_shape[0]
            return slab if keeps_depth else np.tensordot(z_weights, slab, 1)

        for axis in range(3):
            slab = slab if axis == self.separate_axis else resize_slab(slab, axis)
        if self.resampling.order > 1:
            # nnU-Net clips spline overshoot to the range of each resized slice or volume.
            is_per_slice = self.separate_axis == 0
            bounds = self._compute_value_range(source) if is_per_slice else self._volume_value_range
            slab = slab.clip(*bounds)
        return slab if self.separate_axis is None else resize_slab(slab, self.separate_axis)

    def _compute_value_range(self, slab: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        axes = tuple(axis for axis in range(3) if axis != self.separate_axis)
        return slab.min(axes, keepdims=True), slab.max(axes, keepdims=True)

    @cached_property
    def _volume_value_range(self) -> tuple[np.ndarray, np.ndarray]:
        slabs = (self.source(*bounds) for bounds in split_into_slabs(self.source_shape))
        ranges = np.array(list(map(self._compute_value_range, slabs)))
        return ranges[:, 0].min(0), ranges[:, 1].max(0)


def resize_axis(array: np.ndarray, axis: int, target_length: int, order: int) -> np.ndarray:
    """Resize the last axis (−1) or the one before it (−2)."""
    if array.shape[axis] == target_length:
        return array
    shape = list(array.shape)
    shape[axis] = target_length
    resized = np.empty(shape, np.float32)
    for rows, band, span in _compute_weight_bands(array.shape[axis], target_length, order):
        if axis == -1:
            np.matmul(array[..., span], band.T, out=resized[..., rows])
        else:
            np.matmul(band, array[..., span, :], out=resized[..., rows, :])
    return resized


@lru_cache(maxsize=16)
def _compute_weight_bands(
    source_length: int, target_length: int, order: int
) -> list[tuple[slice, np.ndarray, slice]]:
    """Split the weight matrix into row bands without zero columns, for faster multiplication."""
    row_spans = (slice(start, start + _BAND_ROWS) for start in range(0, target_length, _BAND_ROWS))
    matrix = _compute_weight_matrix(source_length, target_length, order)
    return [(rows, *_trim_zero_columns(matrix[rows])) for rows in row_spans]


def _trim_zero_columns(weights: np.ndarray) -> tuple[np.ndarray, slice]:
    used = np.flatnonzero(weights.any(0))
    span = slice(int(used[0]), int(used[-1]) + 1)
    return np.ascontiguousarray(weights[:, span]), span


@lru_cache(maxsize=8)
def _compute_weight_matrix(source_length: int, target_length: int, order: int) -> np.ndarray:
    """Spline resizing is linear and separable, so along one axis it is this matrix.

    Beyond the ends, the outermost sample is repeated.
    """
    order = 0 if source_length == target_length else order
    positions = (source_length / target_length * (np.arange(target_length) + 0.5) - 0.5)[:, None]
    radius = _SPLINE_RADIUS if order == 3 else order
    samples = np.floor(positions + 0.5).astype(int) + np.arange(-radius, radius + 1)
    distances = positions - samples
    if order == 3:
        # The interpolating spline is a sum of B-splines, of which four are nonzero at a position.
        knots = np.floor(distances)[..., None] + np.arange(-1, 3)
        knot_distances = np.abs(distances[..., None] - knots)
        splines = ((2 - knot_distances) ** 3 - 4 * (1 - knot_distances).clip(0) ** 3) / 6
        taps = (math.sqrt(3) * _POLE ** np.abs(knots) * splines).sum(-1)
    else:
        taps = (1 - np.abs(distances)).clip(0) if order else np.ones_like(distances)
    matrix = np.zeros((target_length, source_length))
    np.add.at(matrix, (np.arange(target_length)[:, None], samples.clip(0, source_length - 1)), taps)
    # The far tails would be denormal numbers, which CPUs multiply slowly.
    return np.where(np.abs(matrix) < 1e-10, 0, matrix).astype(np.float32)
