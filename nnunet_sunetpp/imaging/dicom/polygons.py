"""Rasterises one slice's contours. Vertices are (column, row), with pixel centres at integers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# In pixels. Files store positions as rounded decimals, so exact comparisons would fail.
_OUTLINE_TOLERANCE = 1e-4
_ROUNDING_TOLERANCE = 0.06


def fill_polygons(
    polygons: Sequence[np.ndarray], shape: tuple[int, int], xor: bool = False
) -> np.ndarray:
    """Mark each pixel whose centre lies inside the polygons or on an outline.

    A polygon wholly inside another is a hole, and one inside a hole is an island. All others are
    united. With ``xor``, the inside is what an odd number of polygons enclose.

    >>> fill_polygons([np.array([(1, 0), (3, 0), (1, 2)])], (3, 4)).astype(int).tolist()
    [[0, 1, 1, 1], [0, 1, 1, 0], [0, 1, 0, 0]]
    """
    patches = [_Patch.from_polygon(polygon, shape) for polygon in _deduplicate_polygons(polygons)]
    mask = np.zeros(shape, bool)
    if xor:
        for patch in patches:
            mask[patch.box] ^= patch.interior
        for patch in patches:
            mask[patch.box] |= patch.outline
        return mask
    patches.sort(key=lambda patch: -_compute_area(patch.polygon))
    depths = np.zeros(len(patches), int)
    for index, (patch, inner_indices) in enumerate(
        zip(patches, _find_nested_patches(patches), strict=True)
    ):
        depths[inner_indices] = np.maximum(depths[inner_indices], depths[index] + 1)
        if depths[index] % 2 == 0:
            solid = patch.interior | patch.outline
            for hole in (patches[inner_index] for inner_index in inner_indices):
                region, other_region = _intersect_boxes(patch.box, hole.box)
                solid[region] &= ~hole.interior[other_region]
            mask[patch.box] |= solid
    return mask


@dataclass(frozen=True, eq=False)
class _Patch:
    """The pixels of one polygon, within its bounding box. No centre is in both masks."""

    polygon: np.ndarray
    box: tuple[slice, ...]
    interior: np.ndarray
    outline: np.ndarray

    @classmethod
    def from_polygon(cls, polygon: np.ndarray, shape: tuple[int, int]) -> "_Patch":
        left, top = np.ceil(polygon.min(0) - _OUTLINE_TOLERANCE).clip(0, shape[::-1]).astype(int)
        right, bottom = (
            np.floor(polygon.max(0) + _OUTLINE_TOLERANCE + 1).clip(0, shape[::-1]).astype(int)
        )
        size = (bottom - top, right - left + 1)

        def to_column_indices(x: np.ndarray) -> np.ndarray:
            return (x - left).clip(0, right - left).astype(int)

        row, crosses, low, high = _intersect_scanlines(
            polygon, np.arange(top, bottom), _OUTLINE_TOLERANCE
        )
        starts, stops = to_column_indices(np.ceil(low)), to_column_indices(np.floor(high) + 1)
        toggles = np.zeros(size, bool)
        np.logical_xor.at(toggles, (row[crosses], starts[crosses]), True)
        outline = np.zeros(size, bool)
        hit, column = _expand_ranges(starts, stops)
        outline[row[hit], column] = True
        interior = np.logical_xor.accumulate(toggles, axis=1) & ~outline
        return cls(polygon, np.s_[top:bottom, left:right], interior[:, :-1], outline[:, :-1])

    def is_superset_of(self, other: "_Patch") -> bool:
        region, other_region = _intersect_boxes(self.box, other.box)
        return not (
            other.interior[other_region] & ~self.interior[region] & ~self.outline[region]
        ).any()


def _deduplicate_polygons(polygons: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Snap vertices to nearby pixel centres, and drop polygons with the same set of vertices."""
    snapped = [
        p.round() if np.abs(p - p.round()).max() <= _ROUNDING_TOLERANCE else p for p in polygons
    ]
    if len(snapped) == 1:
        return snapped
    return list({np.unique(p.round(3) @ (1, 1j) + 0).tobytes(): p for p in snapped}.values())


def _find_nested_patches(patches: list[_Patch]) -> list[list[int]]:
    """For each patch, the indices of the later patches that it fully contains."""
    if len(patches) < 2:
        return [[] for _ in patches]
    lows = np.array([patch.polygon.min(0) for patch in patches])
    highs = np.array([patch.polygon.max(0) for patch in patches])
    left_to_right = lows[:, 0].argsort()
    starts, stops = lows[left_to_right, 0].searchsorted(
        [lows[:, 0] - _ROUNDING_TOLERANCE, highs[:, 0]]
    )
    nesting = []
    for index, outer in enumerate(patches):
        candidates = left_to_right[starts[index] : stops[index]]
        margins = np.hstack([lows[candidates] - lows[index], highs[index] - highs[candidates]])
        is_in_box = (candidates > index) & (margins.min(1) >= -_ROUNDING_TOLERANCE)
        # The pixel test detects an edge that crosses a concavity between two enclosed vertices.
        inner = [n for n in candidates[is_in_box] if outer.is_superset_of(patches[n])]
        inside = _are_enclosed([patches[n].polygon for n in inner], outer.polygon)
        same_box = set(candidates[is_in_box & (margins.max(1) <= _ROUNDING_TOLERANCE)])
        nesting.append(
            [
                n
                for n, is_inside in zip(inner, inside, strict=True)
                # Two polygons that enclose each other are copies, and neither is a hole.
                if is_inside
                and not (n in same_box and _are_enclosed([outer.polygon], patches[n].polygon)[0])
            ]
        )
    return nesting


def _are_enclosed(polygons: list[np.ndarray], outer: np.ndarray) -> list[bool]:
    """For each polygon, whether all its vertices lie inside ``outer`` or on its outline."""
    if not polygons:
        return []
    vertices = np.concatenate(polygons)
    order = vertices[:, 1].argsort()
    row, crosses, low, high = _intersect_scanlines(outer, vertices[order, 1], _ROUNDING_TOLERANCE)
    vertex = order[row]
    x = vertices[vertex, 0]
    enclosed = np.bincount(vertex[crosses & (high < x)], minlength=len(vertices)) % 2 == 1
    enclosed[vertex[(low <= x) & (x <= high)]] = True
    start_indices = np.cumsum([0, *map(len, polygons[:-1])])
    return np.logical_and.reduceat(enclosed, start_indices).tolist()


def _intersect_scanlines(
    polygon: np.ndarray, heights: np.ndarray, tolerance: float
) -> tuple[np.ndarray, ...]:
    """Intersect the edges of ``polygon`` with horizontal lines at the sorted ``heights``.

    For each intersection, return the line's index, whether the edge crosses it, and the lowest and
    highest x at which the line is within ``tolerance`` of the edge.
    """
    start, end = polygon, np.concatenate([polygon[1:], polygon[:1]])
    top, bottom = np.minimum(start[:, 1], end[:, 1]), np.maximum(start[:, 1], end[:, 1])
    edge, row = _expand_ranges(
        heights.searchsorted(top - tolerance), heights.searchsorted(bottom + tolerance, "right")
    )
    (x0, y0), (x1, y1), y = start[edge].T, end[edge].T, heights[row]
    rise = np.where(y0 == y1, 1e-12, y1 - y0)
    x_limits = x0 + (x1 - x0) * ((y - y0 + [[-tolerance], [tolerance]]) / rise).clip(0, 1)
    return row, (y0 <= y) != (y1 <= y), x_limits.min(0) - tolerance, x_limits.max(0) + tolerance


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges ``starts`` to ``stops``. Return (range indices, values)."""
    lengths = stops - starts
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return range_indices, np.arange(len(range_indices)) - (np.cumsum(lengths) - stops)[
        range_indices
    ]


def _intersect_boxes(*boxes: tuple[slice, ...]) -> list[tuple[slice, ...]]:
    """The intersection of ``boxes``, as slices relative to each box."""
    starts = [max(span.start for span in axis) for axis in zip(*boxes, strict=True)]
    stops = [min(span.stop for span in axis) for axis in zip(*boxes, strict=True)]
    return [
        tuple(
            slice(start - span.start, max(start, stop) - span.start)
            for span, start, stop in zip(box, starts, stops, strict=True)
        )
        for box in boxes
    ]


def _compute_area(polygon: np.ndarray) -> float:
    x, y = (polygon - polygon[0]).T
    return abs(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2
