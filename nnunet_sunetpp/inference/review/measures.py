"""Describes one scan and its mask in a few numbers, from a sample of their voxels.

Training scans and new scans are measured by the same functions, so their numbers can be compared.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import cc3d
import numpy as np

from nnunet_sunetpp.imaging.dummy_spacing import remove_dummy_spacing
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.storage.label_sets import Region, format_region_key

_SAMPLE_SIZE = 48
_LAYOUT_SIZE = 6
_MASK_VOXELS = 2**21
_QUANTILES = np.linspace(0.02, 0.98, 17)


@dataclass
class Measures:
    """``values`` are scalars. ``patterns`` are vectors, which are compared by correlation."""

    values: dict[str, float] = field(default_factory=dict)
    patterns: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class CaseMeasures:
    """``labels`` has the keys of ``format_region_key``."""

    grid: Measures
    channels: list[Measures]
    labels: dict[str, Measures]


def measure_case(
    channels: Sequence[Volume], mask: np.ndarray, regions: Iterable[Region]
) -> CaseMeasures:
    """``mask`` lies on the channels' grid."""
    grid = remove_dummy_spacing(channels[0].grid)
    labels = Volume(mask, grid).crop_to_nonzero()
    in_ras = [Volume(channel.array, grid).to_ras() for channel in channels]
    arrays, spacing_mm = [volume.array for volume in in_ras], in_ras[0].grid.spacing_mm[::-1]
    scan_points = [_sample_indices(0, length - 1) for length in arrays[0].shape]
    samples = [array[np.ix_(*scan_points)] for array in arrays]
    nonzero_box = _compute_bounding_box(
        np.any([sample != 0 for sample in samples], axis=0), scan_points, 0
    )
    body_box = _compute_bounding_box(
        (samples[0] > samples[0].mean()) & (samples[0] != 0), scan_points, 1
    )
    points = [_sample_indices(*bounds) for bounds in body_box]
    finest_axis = int(np.where(np.array(arrays[0].shape) > 1, spacing_mm, np.inf).argmin())
    measured = [_measure_channel(array, points, scan_points, finest_axis) for array in arrays]
    corner = grid.to_indices(labels.grid.origin_mm).round().astype(int)[::-1]
    if len(labelled_indices := _sample_labelled_voxels(labels.array) + corner):
        for channel, measures in zip(channels, measured, strict=True):
            measures.values["foreground"] = float(
                np.median(channel.array[tuple(labelled_indices.T)])
            )
    return CaseMeasures(
        measure_grid(spacing_mm, np.ptp(nonzero_box, axis=1) + 1),
        measured,
        _measure_labels(labels, regions),
    )


def measure_grid(spacing_mm: Sequence[float] | np.ndarray, shape: np.ndarray) -> Measures:
    """The order of the axes does not matter. ``shape`` leaves out borders of zeros."""
    sides_mm = np.multiply(spacing_mm, shape)
    return Measures(
        {
            "pixel_mm": float(min(spacing_mm)),
            "slice_mm": float(max(spacing_mm)),
            "shortest_side_mm": float(sides_mm.min()),
            "longest_side_mm": float(sides_mm.max()),
        }
    )


def compute_pattern_distance(pattern: np.ndarray, typical: np.ndarray) -> float:
    """Return 0 for a correlation of 1, 1.41 for a correlation of 0, and 2 for one of −1."""
    return float(np.sqrt(2 * max(0.0, 1 - _compute_correlation(pattern, typical))))


def _sample_indices(first: int, last: int) -> np.ndarray:
    return np.linspace(first, last, _SAMPLE_SIZE).round().astype(int)


def _compute_bounding_box(
    mask: np.ndarray, points: Sequence[np.ndarray], outlier_percent: float
) -> np.ndarray:
    """Return the first and last index along each axis. An empty ``mask`` gives the full extent."""
    indices = np.nonzero(mask if mask.any() else ~mask)
    percentiles = (outlier_percent, 100 - outlier_percent)
    coordinates = (axis[selected] for axis, selected in zip(points, indices, strict=True))
    return np.array([np.percentile(axis, percentiles, method="nearest") for axis in coordinates])


def _measure_channel(
    array: np.ndarray, points: list[np.ndarray], scan_points: list[np.ndarray], finest_axis: int
) -> Measures:
    """``points`` samples the body, and ``scan_points`` the full scan.

    Smoothness is the maximum over both, since a homogeneous body contains only noise.
    """
    sample = array[np.ix_(*points)].astype(float)
    ordered = np.sort(sample[sample != 0])  # Zeros are padding, or lie outside a brain mask.
    if not len(ordered) or sample.min() == sample.max():
        return Measures({"spread": 0.0})
    quantiles = ordered[(_QUANTILES * len(ordered)).astype(int)]
    low, high = quantiles[0], quantiles[-1]
    values = {
        "low": float(low),
        "high": float(high),
        "median": float(np.median(quantiles)),
        "spread": float(high - low),
        "smoothness": max(
            _measure_smoothness(array, indices, finest_axis) for indices in (points, scan_points)
        ),
    }
    # Ranks, so that soft tissue counts as much as air and bone do
    ranks = np.interp(sample, quantiles, _QUANTILES)
    blocks = ranks.reshape((_LAYOUT_SIZE, _SAMPLE_SIZE // _LAYOUT_SIZE) * 3).mean((1, 3, 5))
    histogram = (quantiles - low) / (high - low or 1)
    return Measures(values, {"histogram": histogram, "layout": blocks.ravel()})


def _measure_smoothness(array: np.ndarray, points: list[np.ndarray], axis: int) -> float:
    """The correlation between neighbours along ``axis``, without a constant background."""
    shifted, last = list(points), array.shape[axis] - 1
    shifted[axis] = last - np.abs(last - points[axis] - 1).clip(max=last)
    pairs = np.array([array[np.ix_(*indices)].ravel() for indices in (points, shifted)], float)
    is_foreground = ((pairs != 0) & (pairs != pairs.min())).all(0)
    # A noiseless mask or phantom may have nothing else than its background and one value.
    is_constant = not is_foreground.any() or np.ptp(pairs[:, is_foreground]) == 0
    return _compute_correlation(*(pairs if is_constant else pairs[:, is_foreground]))


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    if not len(first):
        return 0.0
    first, second = first - first.mean(), second - second.mean()
    return float((first * second).sum() / (np.sqrt((first**2).sum() * (second**2).sum()) or 1))


def _subsample_mask(mask: np.ndarray) -> tuple[np.ndarray, int]:
    step = int(np.ceil(np.cbrt(mask.size / _MASK_VOXELS)))
    return np.ascontiguousarray(mask[::step, ::step, ::step]), step


def _sample_labelled_voxels(mask: np.ndarray) -> np.ndarray:
    """The indices of up to 10,000 labelled voxels, one in each row."""
    subsampled, step = _subsample_mask(mask)
    indices = np.flatnonzero(subsampled)
    return step * np.transpose(
        np.unravel_index(indices[:: len(indices) // 10_000 + 1], subsampled.shape)
    )


def _measure_labels(labels: Volume, regions: Iterable[Region]) -> dict[str, Measures]:
    """Volumes are exact. A large mask is subsampled before its components are counted."""
    regions = list(regions)
    voxel_counts = np.zeros(max(map(max, regions), default=0) + 1, int)
    for plane in labels.array:
        plane_labels = plane[(plane > 0) & (plane < len(voxel_counts))]
        voxel_counts += np.bincount(plane_labels.astype(int), minlength=len(voxel_counts))
    subsampled = _subsample_mask(labels.array)[0]
    voxel_ml = float(labels.grid.spacing_mm.prod()) / 1000
    measured = {}
    for region in regions:
        values = {"volume_ml": int(voxel_counts[list(region)].sum()) * voxel_ml, "parts": 0}
        if values["volume_ml"]:
            region_mask = np.logical_or.reduce([subsampled == value for value in region])
            values["parts"] = max(1, cc3d.connected_components(region_mask, return_N=True)[1])
        measured[format_region_key(region)] = Measures(values)
    return measured
