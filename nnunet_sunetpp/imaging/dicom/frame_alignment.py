"""Aligns the individually positioned frames of a mask to an image's grid."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import align_labels
from nnunet_sunetpp.imaging.dicom.files import Plane
from nnunet_sunetpp.imaging.geometry import Grid, UnevenGrid, Volume, build_validated_grid

_MIN_SLICE_STEP_MM = 0.005


def align_frames(
    masks: Sequence[np.ndarray],
    planes: Sequence[Plane],
    declared_step_mm: float,
    image_grid: Grid,
    path: Path,
    warnings: list[str],
) -> np.ndarray:
    """Return a binary mask on ``image_grid``. The frames and the image may be tilted."""
    if not all(plane.is_parallel_copy_of(planes[0]) for plane in planes):
        raise SunetppError(f"The frames of {path} are not parallel. Export it again.")
    nonempty_indices = [n for n, mask in enumerate(masks) if mask.any()]
    if not nonempty_indices:
        return np.zeros(image_grid.shape, np.uint8)
    normal, origins_mm = planes[0].normal, np.array([plane.origin_mm for plane in planes])
    if isinstance(image_grid, UnevenGrid):
        origin_indices = image_grid.to_indices(origins_mm)
        is_parallel = np.abs(normal @ image_grid.direction[:, :2]).max() < 1e-3
        if is_parallel and np.abs(origin_indices - origin_indices.round())[:, 2].max() < 0.1:
            # The frames coincide with the image's slices, so treat both as evenly spaced.
            image_grid, declared_step_mm = (
                Grid(image_grid.size, image_grid.origin_mm, image_grid.axes_mm),
                0,
            )
            origins_mm = image_grid.to_positions_mm(origin_indices)
            planes = [replace(p, origin_mm=mm) for p, mm in zip(planes, origins_mm, strict=True)]
    heights_mm = origins_mm @ normal
    _check_heights_in_bounds(heights_mm[nonempty_indices], normal, image_grid, path)
    lowest_index, highest_index = (
        min(nonempty_indices, key=heights_mm.item),
        max(nonempty_indices, key=heights_mm.item),
    )
    heights_mm -= heights_mm[lowest_index]
    step_mm = _infer_slice_step_mm(
        heights_mm, planes[lowest_index], declared_step_mm, image_grid, path
    )
    slice_indices = (heights_mm[nonempty_indices] / step_mm).round().astype(int)
    size = (*planes[lowest_index].shape[::-1], slice_indices.max() + 1)
    axes_mm = np.vstack([planes[lowest_index].steps_mm, normal * step_mm]).T
    mask_grid = build_validated_grid(size, origins_mm[lowest_index], axes_mm, path, warnings)
    # With gantry tilt, the frames do not follow each other along their normal.
    if slice_indices.max():
        line_mm = (origins_mm[highest_index] - origins_mm[lowest_index]) / slice_indices.max()
        mask_grid.axes_mm[:, 2] += line_mm - normal * (line_mm @ normal)
    if not np.abs(mask_grid.to_indices(origins_mm[nonempty_indices])[:, :2]).max() < 0.5:
        raise SunetppError(f"The frames of {path} are shifted sideways. Export it again.")
    stack = np.zeros(mask_grid.shape, np.uint8)
    for z, frame in zip(slice_indices, nonempty_indices, strict=True):
        stack[z] |= masks[frame]
    return align_labels(Volume(stack, mask_grid), image_grid, path, warnings)


def _check_heights_in_bounds(
    heights_mm: np.ndarray, normal: np.ndarray, image_grid: Grid, path: Path
) -> None:
    """Reject ``heights_mm`` outside the image, so a corrupt position cannot exhaust memory."""
    corners_mm, margin_mm = image_grid.compute_corners_mm() @ normal, image_grid.spacing_mm.sum()
    lowest_mm, highest_mm = corners_mm.min() - margin_mm, corners_mm.max() + margin_mm
    if not ((lowest_mm <= heights_mm) & (heights_mm <= highest_mm)).all():
        raise SunetppError(
            f"Labelled frames of {path} lie outside the image. Check that the segmentation "
            "belongs to this scan, and that no slice is missing from the ends of the scan."
        )


def _infer_slice_step_mm(
    heights_mm: np.ndarray, plane: Plane, declared_mm: float, image_grid: Grid, path: Path
) -> float:
    """Empty frames are omitted, so the gaps in ``heights_mm`` can be multiples of the step."""
    along_normal_mm = np.abs(plane.normal @ image_grid.axes_mm)
    slice_index = image_grid.to_indices(plane.origin_mm)[along_normal_mm.argmax()]
    is_parallel = along_normal_mm.max() > 0.999 * along_normal_mm.sum()
    min_gap_mm = min(np.diff(np.unique(heights_mm.round(2))), default=0)
    candidates = [plane.spacing_hint_mm or 0, min_gap_mm]
    if is_parallel and abs(slice_index - round(slice_index)) < 0.1:
        # The hint may be a thickness, which need not be the spacing.
        is_coarser = declared_mm > 1.5 * along_normal_mm.max()
        candidates.insert(int(is_coarser), along_normal_mm.max())
    for step_mm in (step_mm for step_mm in candidates if step_mm > _MIN_SLICE_STEP_MM):
        steps = heights_mm / step_mm
        separates_frames = np.ptp(steps) > 0.5 or np.ptp(heights_mm) < 0.1
        if separates_frames and np.abs(steps - steps.round()).max() < 0.1:
            return float(step_mm)
    raise SunetppError(f"The frames of {path} are not evenly spaced. Export it again.")
