"""Aligns masks and additional channels to an image's grid."""

import itertools

import numpy as np
import SimpleITK as sitk

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import POSITION_TOLERANCE_VOXELS, Grid, UnevenGrid, Volume
from nnunet_sunetpp.imaging.regularization import (
    GridRegularization,
    resample_labels_to_regular_grid,
)


def is_placeholder(grid: Grid, spacing_mm: np.ndarray | float = 1.0) -> bool:
    """Whether ``grid`` is the default of a file saved with no geometry, or only a spacing."""
    return bool(
        np.allclose(np.abs(grid.direction), np.eye(3), atol=1e-6)
        and (np.abs(grid.origin_mm) <= 1 + 1e-6).all()
        and (np.allclose(grid.spacing_mm, 1) or np.allclose(grid.spacing_mm, spacing_mm, 1e-3))
    )


def has_placeholder_for(mask_grid: Grid, image_grid: Grid) -> bool:
    """Whether ``mask_grid`` is a placeholder that does not locate the mask in ``image_grid``."""
    # A real resampling to 1 mm would have changed the size.
    has_default_spacing = (
        mask_grid.size == image_grid.size
        and np.allclose(mask_grid.spacing_mm, 1)
        and not np.allclose(image_grid.spacing_mm, 1)
    )
    return (
        has_default_spacing or is_placeholder(mask_grid, image_grid.spacing_mm)
    ) and not has_same_voxels(mask_grid, image_grid)


def adopt_image_header(
    mask: Volume, image_grid: Grid, source: object, warnings: list[str]
) -> Volume:
    """Give ``mask`` the ``image_grid`` if its grid is a placeholder or differs only by rounding."""
    if image_grid.matches(mask.grid):
        if not np.allclose(
            image_grid.compute_corners_mm(), mask.grid.compute_corners_mm(), rtol=0, atol=1e-4
        ):
            warnings.append(
                "The mask's header differed from the image's only by rounding, so the image's "
                "was used."
            )
        return Volume(mask.array, image_grid)
    if not has_placeholder_for(mask.grid, image_grid):
        return mask
    if mask.grid.size == image_grid.size:
        warnings.append(
            "The mask had a placeholder header, so the image's geometry was used for it."
        )
        return Volume(mask.array, image_grid)
    if is_placeholder(image_grid, mask.grid.spacing_mm):
        return mask
    raise SunetppError(
        f"{source} has a placeholder header, and its size {mask.grid.size} is not the image's "
        f"{image_grid.size}, so its position is unknown. Save it again with the image's geometry."
    )


def has_same_voxels(first: Grid, second: Grid) -> bool:
    """Whether two grids differ only by flips and transposes."""
    first, second = sorted((first, second), key=lambda grid: not grid.is_regular)
    return reorient_to_grid(Volume(np.broadcast_to(0, first.shape), first), second) is not None


def reorient_to_grid(volume: Volume, grid: Grid) -> np.ndarray | None:
    """A view of the voxels in the order of ``grid``, if flips and transposes can give one."""
    if sorted(volume.grid.size) != sorted(grid.size):
        return None
    # Try all 48 orientations, since at 45° the nearest one depends on rounding.
    for axes in itertools.permutations(("RL", "AP", "SI")):
        for directions in itertools.product(*axes):
            reoriented = volume.reorient("".join(directions))
            if grid.matches(reoriented.grid) or _is_regular_approximation(reoriented.grid, grid):
                return reoriented.array
    return None


def _is_regular_approximation(header_grid: Grid, source_grid: Grid) -> bool:
    """Whether ``header_grid`` is how a tool such as ITK represents an irregular ``source_grid``."""
    if source_grid.is_regular or header_grid.size != source_grid.size:
        return False
    drift = source_grid.to_indices(header_grid.compute_corners_mm()) - source_grid.to_indices(
        source_grid.compute_corners_mm()
    )
    pixel_ratios = np.delete(
        header_grid.spacing_mm / source_grid.spacing_mm, source_grid.slice_axis
    )
    return bool(
        np.abs(drift).max(axis=1).min() <= POSITION_TOLERANCE_VOXELS
        and np.allclose(pixel_ratios, 1, rtol=1e-3)
        and (header_grid.direction * source_grid.direction).sum(axis=0).min() > 0.7
    )


def map_to_source_slices(labels: Volume, source_grid: Grid) -> np.ndarray | None:
    """``labels`` on ``source_grid``, or ``None`` if on neither that nor its regular grid."""
    if (array := reorient_to_grid(labels, source_grid)) is not None or source_grid.is_regular:
        return array
    regularization = GridRegularization(source_grid)
    array = reorient_to_grid(labels, regularization.grid)
    return None if array is None else regularization.resample_to_source(array).array


def align_labels(
    labels: Volume, image_grid: Grid, source: object, warnings: list[str]
) -> np.ndarray:
    """Resample ``labels`` to ``image_grid``. Raise if a voxel is outside it or a label is lost."""
    if image_grid.matches(labels.grid):
        return labels.array
    if (
        not image_grid.is_regular
        and (array := map_to_source_slices(labels, image_grid)) is not None
    ):
        warnings.append("A mask was put on the scan's tilted or uneven slices, slice for slice.")
        return array
    if isinstance(labels.grid, UnevenGrid):
        labels = resample_labels_to_regular_grid(labels)
    labels = labels.crop_to_nonzero()
    if outside_count := count_voxels_outside(labels, image_grid):
        raise SunetppError(
            f"{outside_count:,} labelled voxels of {source} lie outside the image. Check that the "
            "mask belongs to this scan, and that no slice is missing from the ends of the scan."
        )
    resampled = _resample_with_itk(labels, image_grid, sitk.sitkNearestNeighbor, 0)
    if len(np.unique(resampled[resampled != 0])) < len(np.unique(labels.array[labels.array != 0])):
        raise SunetppError(
            f"A label of {source} is thinner than the image's voxels, and would vanish. Use the "
            f"image that it was drawn on."
        )
    steps = np.linalg.solve(image_grid.axes_mm, labels.grid.axes_mm)
    start = image_grid.to_indices(labels.grid.origin_mm)
    is_aligned = np.allclose(np.abs(steps).sum(0), 1, atol=1e-3) and np.allclose(
        start, start.round(), atol=0.05
    )
    method = (
        "placed by position" if is_aligned else "resampled by position, to the nearest neighbour"
    )
    warnings.append(f"A mask on another grid was {method}.")
    return resampled


def count_voxels_outside(labels: Volume, image_grid: Grid) -> int:
    """The number of nonzero voxels whose centre is outside ``image_grid``."""
    if image_grid.contains(labels.grid.compute_corners_mm()).all():
        return 0
    outside_count = 0
    for z, plane in enumerate(labels.array):
        y, x = np.nonzero(plane)
        centres_mm = labels.grid.to_positions_mm(np.column_stack([x, y, np.full_like(x, z)]))
        outside_count += int(np.count_nonzero(~image_grid.contains(centres_mm)))
    return outside_count


def resample_image(image: Volume, grid: Grid) -> np.ndarray:
    """Interpolate ``image`` linearly onto ``grid``, padding with its minimum value."""
    if grid.matches(image.grid):
        return image.array
    float_image = Volume(image.array.astype(np.float32), image.grid)
    return _resample_with_itk(float_image, grid, sitk.sitkLinear, float(image.array.min()))


def _resample_with_itk(
    volume: Volume, grid: Grid, interpolator: int, fill_value: float
) -> np.ndarray:
    image, size, starts = volume.to_itk(), grid.size, np.zeros((1, 3))
    if isinstance(grid, UnevenGrid):  # ITK needs even spacing, so resample slice by slice.
        size, starts = (*size[:2], 1), np.outer(np.arange(size[2]), (0.0, 0.0, 1.0))
    axes = (grid.spacing_mm.tolist(), grid.direction.ravel().tolist())
    parts = [
        sitk.GetArrayFromImage(
            sitk.Resample(image, size, sitk.Transform(), interpolator, origin_mm, *axes, fill_value)
        )
        for origin_mm in grid.to_positions_mm(starts).tolist()
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
