"""Detects structures that lie inside others, and restores the outer ones from a label map."""

from collections.abc import Mapping, Sequence

import cc3d
import numpy as np

from nnunet_sunetpp.imaging.geometry import find_bounding_box

# Hand-drawn contours of a lesion and its organ can cross where the lesion reaches the surface.
_MIN_NESTED_FRACTION = 0.9


def select_values(labels: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """``np.isin`` for a few ``values``, without its temporary arrays."""
    mask = labels == values[0]
    for value in values[1:]:
        mask |= labels == value
    return mask


def add_nested_components(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Return the 3D mask ``outer`` with each 6-connected component of ``inner`` that touches it."""
    if not inner.any() or not (box := find_bounding_box(union := outer | inner)):
        return outer
    component_ids, count = cc3d.connected_components(union[box], connectivity=6, return_N=True)
    has_outer_voxels = np.zeros(count + 1, bool)
    has_outer_voxels[component_ids[outer[box]]] = True
    union[box] = has_outer_voxels[component_ids]
    return union


def detect_nesting(
    label_map: np.ndarray, voxel_indices: Mapping[int, np.ndarray]
) -> dict[tuple[int, int], bool]:
    """For each ``(larger, smaller)`` pair of labels in contact, whether the smaller is nested.

    ``voxel_indices`` has each label's flat indices in the source, where labels may overlap.
    ``label_map`` is the 3D array in which the smaller label has taken the shared voxels.
    """
    flat_labels, nesting = label_map.ravel(), {}
    for pair in cc3d.contacts(label_map, connectivity=6) if len(voxel_indices) > 1 else ():
        # For equal sizes, the later label has taken the shared voxels.
        outer, inner = sorted(sorted(pair), key=lambda value: -len(voxel_indices[value]))
        shared = voxel_indices[outer][flat_labels[voxel_indices[outer]] == inner]
        nesting[outer, inner] = False
        if len(shared):
            remainder = label_map == outer
            added = add_nested_components(remainder, label_map == inner) & ~remainder
            inside_count = np.count_nonzero(added.ravel()[shared])
            nesting[outer, inner] = bool(inside_count >= _MIN_NESTED_FRACTION * added.sum())
    return nesting
