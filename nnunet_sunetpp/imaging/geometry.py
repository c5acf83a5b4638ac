"""Voxel grids and volumes in DICOM's patient coordinates (LPS, millimetres)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

from nnunet_sunetpp.errors import SunetppError

# 1024 × 1024 × 2048. A whole-body CT has a quarter of that.
MAX_VOXELS = 2**31
# The cosine between two axes. Directions rounded to two decimals stay under it, and 1° does not.
_MAX_SKEW = 0.012
_ROUNDING_SKEW = 1e-4
# Scanners tilt by up to 30°.
_MAX_TILT_DEGREES = 45
POSITION_TOLERANCE_VOXELS = 0.05
BODY_AXES = {end: axis for axis in ("RL", "AP", "SI") for end in axis}


@dataclass(frozen=True, eq=False)
class Grid:
    """``size`` is (x, y, z). Column k of ``axes_mm`` is one step along index k.

    ``affine_grid`` is the grid of a NIfTI file's affine, if that disagrees with its ``pixdim``.
    """

    size: tuple[int, ...]
    origin_mm: np.ndarray
    axes_mm: np.ndarray
    affine_grid: "Grid | None" = field(default=None, kw_only=True)

    def __str__(self) -> str:
        return (
            f"size {self.size}, origin {self.origin_mm.round(3).tolist()} and axes "
            f"{self.axes_mm.T.round(4).tolist()}"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array on this grid: (z, y, x)."""
        return self.size[::-1]

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.axes_mm, axis=0)

    @property
    def direction(self) -> np.ndarray:
        return self.axes_mm / self.spacing_mm

    @property
    def orientation(self) -> str:
        """The anatomical direction nearest to each of x, y and z, such as "RAS"."""
        return get_orientation_code(self.direction.ravel().tolist())

    @property
    def skews(self) -> np.ndarray:
        """For each axis, the cosine between the other two."""
        return np.abs(self.direction.T @ self.direction)[[1, 0, 0], [2, 2, 1]]

    @property
    def is_regular(self) -> bool:
        """Whether the axes are perpendicular and evenly divided, as ITK and nnU-Net need."""
        return bool(self.skews.max() <= _ROUNDING_SKEW)

    @property
    def slice_axis(self) -> int:
        """The through-plane axis: the other two are orthogonal, preferably with equal spacing."""
        axes = np.flatnonzero(self.skews <= self.skews.min() + _ROUNDING_SKEW).tolist()
        is_square = np.isclose(self.spacing_mm[[1, 0, 0]], self.spacing_mm[[2, 2, 1]], rtol=1e-3)
        return max(axes, key=lambda k: (is_square[k], k))

    def to_positions_mm(self, indices: np.ndarray) -> np.ndarray:
        return indices @ self.axes_mm.T + self.origin_mm

    def to_indices(self, positions_mm: np.ndarray) -> np.ndarray:
        return (positions_mm - self.origin_mm) @ np.linalg.inv(self.axes_mm).T

    def compute_reorientation(self, target_orientation: str) -> tuple[list[int], np.ndarray]:
        """Return the new order of (x, y, z), and for each old axis −1 if it is flipped, else 1."""
        code = self.orientation
        body_axes = [BODY_AXES[end] for end in code]
        order = [body_axes.index(BODY_AXES[end]) for end in target_orientation]
        return order, np.array([1 if end in target_orientation else -1 for end in code])

    def compute_corners_mm(self) -> np.ndarray:
        """The centres of the eight corner voxels."""
        return self.to_positions_mm(
            np.array([*itertools.product(*((0, n - 1) for n in self.size))])
        )

    def contains(self, positions_mm: np.ndarray) -> np.ndarray:
        from_centre = self.to_indices(positions_mm) - (np.array(self.size) - 1) / 2
        return (np.abs(from_centre) <= np.array(self.size) / 2 + 1e-3).all(axis=-1)

    def matches(self, other: "Grid") -> bool:
        """Whether ``other`` has the same voxels in the same order, within rounding error."""
        if self.size != other.size:
            return False
        # Programs that copy a scan's affine to its mask do not all copy its pixdim.
        affines = (self.affine_grid or self, other.affine_grid or other)
        if (self.affine_grid or other.affine_grid) and Grid.matches(*affines):
            return True
        drift = self.to_indices(other.compute_corners_mm()) - self.to_indices(
            self.compute_corners_mm()
        )
        return bool(np.abs(drift).max() <= POSITION_TOLERANCE_VOXELS)


@dataclass(frozen=True, eq=False)
class UnevenGrid(Grid):
    """Slices at changing distances. The z axis is their mean step, and slice k lies at
    ``levels[k]`` such steps."""

    levels: np.ndarray

    @property
    def is_regular(self) -> bool:
        return False

    @property
    def slice_axis(self) -> int:
        return 2

    def to_positions_mm(self, indices: np.ndarray) -> np.ndarray:
        return super().to_positions_mm(_remap_z(indices, np.arange(self.size[2]), self.levels))

    def to_indices(self, positions_mm: np.ndarray) -> np.ndarray:
        return _remap_z(super().to_indices(positions_mm), self.levels, np.arange(self.size[2]))


def _remap_z(
    points: np.ndarray, source_levels: np.ndarray, target_levels: np.ndarray
) -> np.ndarray:
    """Map z from ``source_levels`` to ``target_levels`` piecewise linearly, with extrapolation."""
    points = np.array(points, float)
    k = np.searchsorted(source_levels[1:-1], points[..., 2])
    points[..., 2] = (
        target_levels[k]
        + (points[..., 2] - source_levels[k]) * (np.diff(target_levels) / np.diff(source_levels))[k]
    )
    return points


def find_even_runs(gaps_mm: np.ndarray) -> list[slice]:
    """The runs of consecutive ``gaps_mm`` that are equal within 10%."""
    starts = [0]
    for k, gap_mm in enumerate(gaps_mm):
        if abs(gap_mm / gaps_mm[starts[-1]] - 1) > 0.1:
            starts.append(k)
    return list(map(slice, starts, [*starts[1:], len(gaps_mm)]))


@dataclass(frozen=True, eq=False)
class Volume:
    """An array, indexed (z, y, x), and its grid."""

    array: np.ndarray
    grid: Grid

    def to_itk(self) -> sitk.Image:
        image = sitk.GetImageFromArray(self.array)
        image.SetOrigin(self.grid.origin_mm.tolist())
        image.SetSpacing(self.grid.spacing_mm.tolist())
        image.SetDirection(self.grid.direction.ravel().tolist())
        return image

    def to_ras(self) -> "Volume":
        return self.reorient("RAS")

    def reorient(self, target_orientation: str) -> "Volume":
        """A view whose ``Grid.orientation`` is ``target_orientation``.

        It only flips and transposes, so every voxel keeps its value and its physical position.
        """
        order, signs = self.grid.compute_reorientation(target_orientation)
        first_voxel = np.where(signs < 0, np.array(self.grid.size) - 1, 0)
        grid = Grid(
            tuple(self.grid.size[k] for k in order),
            self.grid.to_positions_mm(first_voxel),
            (self.grid.axes_mm * signs)[:, order],
        )
        flipped = self.array.T[tuple(slice(None, None, sign) for sign in signs)]
        return Volume(flipped.transpose(order).T, grid)

    def crop_to_nonzero(self) -> "Volume":
        """A view of the bounding box of the nonzero voxels, or of one voxel if there are none."""
        box = find_bounding_box(self.array) or (slice(0, 1),) * 3
        origin_mm = self.grid.to_positions_mm(np.array([span.start for span in reversed(box)]))
        array = self.array[box]
        return Volume(array, Grid(array.shape[::-1], origin_mm, self.grid.axes_mm))


def find_bounding_box(array: np.ndarray) -> tuple[slice, ...] | None:
    """The smallest window around the nonzero voxels of a 3D ``array``, or ``None`` without any."""
    if not len(slice_indices := np.flatnonzero(array.any(axis=(1, 2)))):
        return None
    projection = np.asarray(array[slice_indices[0] : slice_indices[-1] + 1].any(axis=0))
    spans = (slice_indices, *(np.flatnonzero(projection.any(axis)) for axis in (1, 0)))
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


def get_orientation_code(direction: Sequence[float]) -> str:
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(direction)


def check_size(size: Sequence[int], source: object) -> None:
    """Validate a header's ``size`` against ``MAX_VOXELS``, before the array is allocated."""
    if min(size) < 1 or math.prod(map(int, size)) > MAX_VOXELS:
        raise SunetppError(
            f"The header of {source} claims {' × '.join(map(str, size))} voxels, and the limit is "
            f"{MAX_VOXELS:,}. If the header is damaged, export the scan again. If the scan is "
            "really this large, crop it."
        )


def build_validated_grid(
    size: Sequence[int],
    origin_mm: np.ndarray,
    axes_mm: np.ndarray,
    source: object,
    warnings: list[str],
    allow_tilt: bool = True,
) -> Grid:
    """Build a grid with orthogonal axes. With ``allow_tilt``, the slice axis may be sheared."""
    check_size(size, source)
    grid = Grid(tuple(map(int, size)), np.asarray(origin_mm, float), np.asarray(axes_mm, float))
    if not (np.isfinite([*grid.origin_mm, *grid.spacing_mm]).all() and grid.spacing_mm.all()):
        raise SunetppError(f"{source} has no valid spacing or position. Export the scan again.")
    orthogonal_axes = [0, 1, 2]
    if allow_tilt and grid.skews.max() > _MAX_SKEW:
        orthogonal_axes.remove(grid.slice_axis)
    direction = grid.direction
    skew = np.abs(
        direction[:, orthogonal_axes].T @ direction[:, orthogonal_axes]
        - np.eye(len(orthogonal_axes))
    ).max()
    if skew > _MAX_SKEW or abs(np.linalg.det(direction)) < math.cos(
        math.radians(_MAX_TILT_DEGREES)
    ):
        raise SunetppError(
            f"{source} is sheared by {math.degrees(math.asin(min(grid.skews.max(), 1))):.1f}°, in "
            f"a way that gantry tilt cannot explain. Its header is probably damaged. Export it "
            f"again, or resample image and mask to a grid with perpendicular axes."
        )
    if skew > _ROUNDING_SKEW:
        warnings.append(f"Direction cosines were off by {skew:.1g}, and were made orthonormal.")
    left, _, right = np.linalg.svd(direction[:, orthogonal_axes], full_matrices=False)
    direction[:, orthogonal_axes] = left @ right
    return Grid(grid.size, grid.origin_mm, direction * grid.spacing_mm)
