"""nnU-Net gives a 2D image a slice distance of 999, or of 999 pixels. It is a placeholder."""

from collections.abc import Sequence

import numpy as np

from nnunet_sunetpp.imaging.geometry import Grid

DUMMY_SPACING = 999.0
_ROUNDING_TOLERANCE = 0.99


def is_dummy_spacing(slice_mm: float, pixel_mm: float) -> bool:
    return slice_mm >= _ROUNDING_TOLERANCE * DUMMY_SPACING * min(1.0, pixel_mm)


def replace_dummy_spacing(
    spacing_mm: Sequence[float] | np.ndarray, size: Sequence[int]
) -> np.ndarray:
    """Return ``spacing_mm`` with 1 mm for a dummy value on an axis whose ``size`` is 1.

    >>> replace_dummy_spacing([499.5, 0.5, 0.5], [1, 20, 20]).tolist()
    [1.0, 0.5, 0.5]
    """
    spacing_mm = np.array(spacing_mm, float)
    axis = int(spacing_mm.argmax())
    if size[axis] == 1 and is_dummy_spacing(spacing_mm[axis], spacing_mm.min()):
        spacing_mm[axis] = 1.0
    return spacing_mm


def remove_dummy_spacing(grid: Grid) -> Grid:
    """The grid for measuring sizes, on which a 2D image is 1 mm thick."""
    spacing_mm = replace_dummy_spacing(grid.spacing_mm, grid.size)
    if np.array_equal(spacing_mm, grid.spacing_mm):
        return grid
    return Grid(grid.size, grid.origin_mm, grid.direction * spacing_mm)
