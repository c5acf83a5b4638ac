"""Traces a mask along its pixel edges, so that the contours enclose exactly its area."""

from collections.abc import Iterable

import numpy as np


def trace_contours(mask: np.ndarray) -> list[np.ndarray]:
    """One closed polygon for each 4-connected component of ``mask``.

    Vertices are (column, row), with pixel centres at integers. Each hole is joined to the
    outline around it by a zero-width slit, DICOM's keyhole. A reader then gets the same pixels
    whether it unites contours, counts crossings or counts windings.

    >>> trace_contours(np.array([[False, True]]))[0].tolist()
    [[0.5, -0.5], [1.5, -0.5], [1.5, 0.5], [0.5, 0.5]]
    """
    rows = np.flatnonzero(mask.any(axis=1))
    if not len(rows):
        return []
    cropped_rows = mask[rows[0] : rows[-1] + 1]
    columns = np.flatnonzero(cropped_rows.any(axis=0))
    padded = np.zeros((len(cropped_rows) + 2, columns[-1] - columns[0] + 3), bool)
    padded[1:-1, 1:-1] = cropped_rows[:, columns[0] : columns[-1] + 1]

    corners, successors, is_convex = _link_corners(padded)
    # Corners are in row-major order, so a ring starts at its top left, which is concave in a hole.
    rings = _collect_rings(successors, range(len(successors)))
    if holes := [ring for ring in rings if not is_convex[ring[0]]]:
        polygons = _connect_holes(padded, corners, successors, holes)
    else:
        polygons = [corners[ring] for ring in rings]
    first_corner = np.array([columns[0], rows[0]]) - 0.5
    return [polygon + first_corner for polygon in polygons]


def _link_corners(padded: np.ndarray) -> tuple[np.ndarray, list[int], np.ndarray]:
    """Return the corners of the contours, each corner's successor, and which are convex.

    Corner (x, y) is the centre of ``padded[y : y + 2, x : x + 2]``. Contours have the mask on their
    right.
    """
    vertical_edges, horizontal_edges = padded[:, 1:] != padded[:, :-1], padded[1:] != padded[:-1]
    is_corner = (vertical_edges[1:] | vertical_edges[:-1]) & (
        horizontal_edges[:, 1:] | horizontal_edges[:, :-1]
    )
    y, x = np.divmod(np.flatnonzero(is_corner), is_corner.shape[1])
    neighbours = padded[np.add.outer(y, (0, 1, 0, 1)), np.add.outer(x, (0, 0, 1, 1))]
    # A corner belongs to one of its four pixels. Diagonally adjacent pixels get one corner each.
    is_corner_pixel = (neighbours != neighbours[:, [1, 0, 3, 2]]) & (
        neighbours != neighbours[:, [2, 3, 0, 1]]
    )
    corner_index, pixel = np.nonzero(is_corner_pixel & (neighbours | neighbours[:, ::-1]))
    x, y, is_convex = x[corner_index], y[corner_index], neighbours[corner_index, pixel]
    is_right, is_below = np.divmod(pixel, 2)

    # Along any row or column, the corners pair up as the two ends of an edge.
    in_row = np.arange(len(x)) ^ 1
    by_column = np.lexsort((is_below, y, x))
    in_column = np.empty_like(by_column)
    in_column[by_column] = by_column[in_row]
    successors = np.where((is_right == is_below) == is_convex, in_row, in_column)
    return np.column_stack([x, y]), successors.tolist(), is_convex


def _collect_rings(successors: list[int], starts: Iterable[int]) -> list[list[int]]:
    rings, visited = [], set[int]()
    for start in starts:
        if start not in visited:
            ring, corner = [start], successors[start]
            while corner != start:
                ring.append(corner)
                corner = successors[corner]
            visited.update(ring)
            rings.append(ring)
    return rings


def _connect_holes(
    padded: np.ndarray, corners: np.ndarray, successors: list[int], holes: list[list[int]]
) -> list[np.ndarray]:
    """Connect each of ``holes`` to the next contour on its left by a zero-width slit."""
    height = len(padded)
    keys = corners @ (height, 1)
    rising = np.flatnonzero(corners[successors, 1] < corners[:, 1])
    rising = rising[keys[rising].argsort()]
    rising_keys, points, successors = keys[rising], corners.tolist(), list(successors)
    # Top to bottom, so that several slits into one rising edge are inserted in its order.
    for hole in holes:
        x, y = points[hole[0]]
        slit_start = [x - int((padded[y, x::-1] & padded[y + 1, x::-1]).argmin()), y]
        edge = int(rising[rising_keys.searchsorted(slit_start[0] * height + y)])
        new_index = len(points)
        points += [slit_start, [x, y], slit_start]
        successors += [hole[0], new_index + 2, successors[edge]]
        successors[edge], successors[hole[-1]] = new_index, new_index + 1
    vertices = np.array(points)
    polygons = (vertices[ring] for ring in _collect_rings(successors, range(len(corners))))
    # A slit that ends on a corner repeats it.
    return [p[(p != np.roll(p, 1, axis=0)).any(axis=1)] for p in polygons]
