"""Removes the empty planes of a mask pair, so that scoring time scales with the foreground."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CompactPair:
    """Two masks without their empty planes. ``plane_indices`` has each axis's original indices.

    One plane of each empty run is retained, so that connectivity is unchanged.
    """

    reference: np.ndarray
    prediction: np.ndarray
    plane_indices: tuple[np.ndarray, ...]


def compact_masks(reference: np.ndarray, prediction: np.ndarray) -> CompactPair:
    slices = _select_planes_with_separators(
        reference.any(axis=(1, 2)) | prediction.any(axis=(1, 2))
    )
    masks = [reference, prediction]
    projection = np.zeros(reference.shape[1:], bool)
    for index in slices:
        projection |= reference[index] | prediction[index]
    plane_indices = (
        slices,
        *(_select_planes_with_separators(np.any(projection, axis=axis)) for axis in (1, 0)),
    )
    for axis, indices in enumerate(plane_indices):
        if len(indices) < reference.shape[axis]:
            masks = [mask.take(indices, axis) for mask in masks]
    return CompactPair(
        np.ascontiguousarray(masks[0]), np.ascontiguousarray(masks[1]), plane_indices
    )


def _select_planes_with_separators(occupied: np.ndarray | np.bool_) -> np.ndarray:
    return np.flatnonzero(occupied | np.roll(occupied, 1))
