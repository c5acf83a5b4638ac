"""The one rule that gives a slice its neighbours, in training, validation and prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_STACKING_PREPROCESSOR = "SliceStackingPreprocessor"
_UNSTACKED_KEY = "unstacked_preprocessor_name"
# The axis order of each plane, with the slice axis first. Each permutation is its own inverse.
PLANE_ORDERS = ((0, 1, 2), (1, 0, 2), (2, 1, 0))
# The largest ratio between two spacings at which one network can serve all three planes
_MAX_ANISOTROPY = 2


def compute_neighbour_indices(centres: int | np.ndarray, depth: int, slices: int) -> np.ndarray:
    """Indices of the ``slices`` slices around each centre, in a volume ``depth`` slices deep.

    Past either end the stack is mirrored about its own centre i: a missing i−k becomes i+k.
    Where both are missing, the nearest slice of the volume is taken.

    >>> compute_neighbour_indices(1, depth=9, slices=5).tolist()
    [3, 0, 1, 2, 3]
    >>> compute_neighbour_indices(0, depth=2, slices=5).tolist()
    [0, 1, 0, 1, 1]
    """
    offsets = np.arange(slices) - slices // 2
    centre = np.asarray(centres)[..., None]
    indices, mirrored = centre + offsets, centre - offsets
    nearest = indices.clip(0, depth - 1)
    use_mirror = (indices != nearest) & (mirrored >= 0) & (mirrored < depth)
    return np.where(use_mirror, mirrored, nearest)


def choose_slice_count(spacing_mm: Sequence[float]) -> int:
    """Three slices, or one if its neighbours are more than four pixels away.

    >>> [choose_slice_count(mm) for mm in ([1, 0.8, 0.8], [4, 1.5, 1.5], [3.6, 0.6, 0.6])]
    [3, 3, 1]
    """
    return 3 if spacing_mm[0] <= 4 * min(spacing_mm[1:]) else 1


def has_three_planes(patch_size: Sequence[int], device_resident: bool | None) -> bool:
    """Whether a 2D network trains on the three planes of a 3D configuration."""
    return len(patch_size) == 3 and bool(device_resident)


def is_nearly_isotropic(spacing_mm: Sequence[float]) -> bool:
    return max(spacing_mm) <= _MAX_ANISOTROPY * min(spacing_mm)


def get_plane_size(patch_size: Sequence[int]) -> list[int]:
    """The smallest 2D patch that contains every plane of ``patch_size``.

    >>> get_plane_size([40, 56, 32]), get_plane_size([56, 32])
    ([56, 40], [56, 32])
    """
    *depth, height, width = patch_size
    return [max([height, *depth]), max([width, *depth])]


def stack_slices(volume: np.ndarray, slices: int) -> np.ndarray:
    """Turn ``(modalities, depth, H, W)`` into ``(modalities × slices, depth, H, W)``.

    Channel ``m * slices + k`` holds the k-th slice of modality m's stack.
    """
    modalities, depth, *plane = volume.shape
    indices = compute_neighbour_indices(np.arange(depth), depth, slices)
    return np.take(volume, indices.T, axis=1).reshape(modalities * slices, depth, *plane)


def configure_stacking(configuration: dict[str, Any], slices: int) -> dict[str, Any]:
    """The plans configuration that ``nnUNetv2_predict`` needs for stacks of ``slices``."""
    changed = dict(configuration)
    unstacked = changed.pop(_UNSTACKED_KEY, configuration["preprocessor_name"])
    if slices == 1:
        return changed | {"preprocessor_name": unstacked}
    return changed | {"preprocessor_name": _STACKING_PREPROCESSOR, _UNSTACKED_KEY: unstacked}
