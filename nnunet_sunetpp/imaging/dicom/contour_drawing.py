"""Rasterises the closed contours of one ROI on the slices of a grid, which may be sheared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.polygons import fill_polygons
from nnunet_sunetpp.imaging.geometry import Grid

# All in slices. A contour one full slice beyond the last slice indicates a missing slice.
_MAX_SLICE_DISTANCE = 0.9
_MAX_SLANT = 0.5
_COPLANAR_TOLERANCE = 0.05
# Body and couch contours can extend beyond the image. A larger distance indicates corrupt data.
_MAX_OVERHANG_MM = 1000


@dataclass(frozen=True, eq=False)
class Contour:
    """``slice_mm`` is a point of the slice that the contour refers to, if that slice is known."""

    points_mm: np.ndarray
    is_xor: bool = False
    slice_mm: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class _SliceContour:
    height: float
    polygon: np.ndarray
    is_xor: bool


def draw_contours(
    contours: Sequence[Contour],
    grid: Grid,
    shifts: np.ndarray | None,
    roi_description: str,
    warnings: list[str],
) -> np.ndarray:
    """Return a binary mask on ``grid``. ``roi_description`` identifies the ROI in errors.

    ``shifts`` holds each slice's sub-pixel in-plane offset, which ``grid`` does not represent.
    """
    points_mm, corners_mm = (
        np.concatenate([c.points_mm for c in contours]),
        grid.compute_corners_mm(),
    )
    overhangs_mm = points_mm - points_mm.clip(corners_mm.min(0), corners_mm.max(0))
    if np.abs(overhangs_mm).max() > _MAX_OVERHANG_MM:
        raise _make_outside_image_error(roi_description)
    outlines = [grid.to_indices(contour.points_mm) for contour in contours]
    # A reoriented volume may have its slices along any axis.
    slants = np.max([np.ptp(outline, axis=0) for outline in outlines], 0)
    slice_axis = 2 if slants[2] < _COPLANAR_TOLERANCE else int(slants.argmin())
    if slants[slice_axis] > _MAX_SLANT:
        raise _make_series_mismatch_error(roi_description)
    # Project contours along the slice normal, which is not an axis of a sheared grid.
    normal = np.linalg.inv(grid.axes_mm)[slice_axis]
    normal /= np.linalg.norm(normal)
    slices: dict[int, list[_SliceContour]] = defaultdict(list)
    is_clipped = False
    for contour, outline in zip(contours, outlines, strict=True):
        height = float(outline[:, slice_axis].mean())
        index = _find_slice_index(contour, height, grid, slice_axis, roi_description)
        if index is None:
            is_clipped = True
            continue
        offset_mm = grid.to_positions_mm(np.eye(3)[slice_axis] * index) - contour.points_mm.mean(
            axis=0
        )
        outline = grid.to_indices(contour.points_mm + (offset_mm @ normal) * normal)
        if shifts is not None and slice_axis == 2:
            outline[:, :2] -= shifts[index]
        is_clipped |= bool((outline <= -1).any() or (outline >= grid.size).any())
        slices[index].append(
            _SliceContour(height, np.delete(outline, slice_axis, axis=1), contour.is_xor)
        )
    _check_planes(slices, roi_description, warnings)
    mask = np.zeros(grid.shape, np.uint8)
    planes = np.moveaxis(mask, 2 - slice_axis, 0)
    for index, slice_contours in slices.items():
        for group in _group_coplanar_contours(slice_contours):
            polygons, xor = [p.polygon for p in group], any(p.is_xor for p in group)
            planes[index] |= fill_polygons(polygons, (planes.shape[1], planes.shape[2]), xor)
    if is_clipped:
        if not mask.any():
            raise _make_outside_image_error(roi_description)
        warnings.append("An ROI reached past the edge of the image, and was clipped.")
    return mask


def _find_slice_index(
    contour: Contour, height: float, grid: Grid, slice_axis: int, roi_description: str
) -> int | None:
    """Index of the referenced slice, or else of the nearest. ``None`` if it is out of range."""
    last_index = grid.size[slice_axis] - 1
    if contour.slice_mm is not None:
        referenced_index = float(grid.to_indices(contour.slice_mm)[slice_axis])
        # Some programs write wrong references, so one counts only if that slice is a neighbour.
        if (
            0 <= round(referenced_index) <= last_index
            and abs(referenced_index - height) < 1 - _COPLANAR_TOLERANCE
        ):
            return round(referenced_index)
    # Break ties towards the lower index, regardless of rounding in the positions.
    nearest_index = min(max(int(np.ceil(height - 0.51)), 0), last_index)
    if abs(nearest_index - height) < _MAX_SLICE_DISTANCE:
        return nearest_index
    if contour.slice_mm is None or not 0 <= round(referenced_index) <= last_index:
        raise _make_outside_image_error(roi_description)
    return None


def _check_planes(
    slices: dict[int, list[_SliceContour]], roi_description: str, warnings: list[str]
) -> None:
    steps = np.diff(sorted(slices))
    if any(
        abs(p.height - index) > 0.25
        for index, slice_contours in slices.items()
        for p in slice_contours
    ):
        # Contours of thicker slices would leave a striped mask.
        if len(steps) > 1 and (steps > 1).mean() > 0.5:
            raise _make_series_mismatch_error(roi_description)
        warnings.append(
            "Some contours lay between slices. Each was put on the slice that it refers to, or "
            "else on the nearest slice."
        )
    if skipped_count := int((steps - 1).sum()):
        warnings.append(
            f"An ROI has no contour on {skipped_count} slices within it. Those slices stay empty."
        )


def _group_coplanar_contours(slice_contours: list[_SliceContour]) -> Iterator[list[_SliceContour]]:
    """Group by ``height``, so that a contour of an adjacent plane is not treated as a hole."""
    group: list[_SliceContour] = []
    for contour in sorted(slice_contours, key=lambda p: p.height):
        if group and contour.height - group[0].height > _COPLANAR_TOLERANCE:
            yield group
            group = []
        group.append(contour)
    yield group


def _make_outside_image_error(roi_description: str) -> SunetppError:
    return SunetppError(
        f"{roi_description} has contours outside the image. Check that the contours belong to this "
        "scan, and that no slice is missing from the ends of the scan."
    )


def _make_series_mismatch_error(roi_description: str) -> SunetppError:
    return SunetppError(
        f"The contours of {roi_description} do not lie in the image's slices. Export them together "
        "with the series that they were drawn on."
    )
