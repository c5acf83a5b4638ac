"""Fills the holes of a mask."""

import numpy as np


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill the background components of ``mask`` that are not face-connected to its border.

    >>> fill_holes(np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], bool)).astype(int).tolist()
    [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
    """
    import cc3d

    outside = np.pad(~mask, 1, constant_values=True)
    components = cc3d.connected_components(outside, connectivity=4 if mask.ndim == 2 else 6)
    return components[(slice(1, -1),) * mask.ndim] != components.flat[0]
