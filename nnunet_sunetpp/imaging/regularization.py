"""Resamples tilted or unevenly spaced slices to a regular grid, and maps labels back to them.

The regular grid keeps the slices' plane and pixel size. So gantry tilt only shifts each slice
within its plane, and labels return to the source's slices exactly as they were.
"""

import math

import numpy as np

from nnunet_sunetpp.imaging.geometry import Grid, UnevenGrid, Volume, check_size, find_even_runs

# Limits the number of output slices when a few source slices are very close.
_MAX_UPSAMPLING_FACTOR = 8
_ROUNDING_TOLERANCE = 1e-3


def resample_to_regular_grid(image: Volume, warnings: list[str]) -> Volume:
    return GridRegularization(image.grid).resample_image(image.array, warnings)


def resample_labels_to_regular_grid(labels: Volume) -> Volume:
    return GridRegularization(labels.grid).resample_labels(labels.array)


def round_half_up(index: np.ndarray) -> np.ndarray:
    """Round ``index`` half up, so that a thick slice extends equally to both sides."""
    return np.floor(index + 0.5 + _ROUNDING_TOLERANCE).astype(int)


class GridRegularization:
    """``grid`` is the regular grid that covers ``source``, or ``source`` if that is regular."""

    def __init__(self, source: Grid) -> None:
        self.source = self.grid = source
        if source.is_regular:
            return
        slice_axis = source.slice_axis
        in_plane_axes = [axis for axis in range(3) if axis != slice_axis]
        self._axis = 2 - slice_axis
        steps_mm = source.axes_mm[:, in_plane_axes]
        normal = np.cross(*steps_mm.T)
        normal /= np.linalg.norm(normal) * np.sign(normal @ source.axes_mm[:, slice_axis])
        slice_origin_indices = np.outer(np.arange(source.size[slice_axis]), np.eye(3)[slice_axis])
        offsets_mm = source.to_positions_mm(slice_origin_indices) - source.origin_mm
        *shifts, heights_mm = np.linalg.solve(np.column_stack([steps_mm, normal]), offsets_mm.T)
        corner = round_half_up(np.min(shifts, axis=1))
        # Where each source slice starts in the regular grid, as (row, column)
        self._shifts = (np.transpose(shifts) - corner)[:, ::-1]
        levels_mm = (
            _compute_even_levels(heights_mm) if isinstance(source, UnevenGrid) else heights_mm
        )
        # Each regular slice's fractional source index, and each source slice's regular index
        self._source_indices = np.interp(levels_mm, heights_mm, np.arange(len(heights_mm)))
        self._regular_indices = round_half_up(
            np.interp(heights_mm, levels_mm, np.arange(len(levels_mm)))
        )
        size, axes_mm = np.array(source.size), source.axes_mm.copy()
        size[in_plane_axes] += round_half_up(self._shifts.max(axis=0))[::-1]
        size[slice_axis], axes_mm[:, slice_axis] = (
            len(levels_mm),
            normal * (levels_mm[1] - levels_mm[0]),
        )
        check_size(size.tolist(), "The scan, on a regular grid,")
        origin_mm = source.origin_mm + steps_mm @ corner + normal * levels_mm[0]
        self.grid = Grid(tuple(size.tolist()), origin_mm, axes_mm)

    def resample_image(self, array: np.ndarray, warnings: list[str]) -> Volume:
        """Interpolate ``array`` linearly onto ``grid``, padding with its minimum value."""
        if self.grid is self.source:
            return Volume(array, self.grid)
        warnings.append(self._describe_resampling())
        result = np.full(self.grid.shape, array.min(), array.dtype)
        sources, targets = self._view_planes(array), self._view_planes(result)
        for target, fractional_index in zip(targets, self._source_indices, strict=True):
            nearest = int(round_half_up(fractional_index))
            window = self._get_window(nearest, sources)
            corner = np.array([span.start for span in window])
            values = _shift_plane(sources[nearest], corner - self._shifts[nearest])
            if (weight := abs(float(fractional_index) - nearest)) > _ROUNDING_TOLERANCE:
                neighbour = nearest + (1 if fractional_index > nearest else -1)
                values += weight * (
                    _shift_plane(sources[neighbour], corner - self._shifts[neighbour]) - values
                )
            target[window] = values if array.dtype.kind == "f" else np.rint(values, out=values)
        return Volume(result, self.grid)

    def resample_labels(self, array: np.ndarray) -> Volume:
        """Resample ``array`` onto ``grid`` by nearest neighbour."""
        if self.grid is self.source:
            return Volume(array, self.grid)
        result = np.zeros(self.grid.shape, array.dtype)
        sources, targets = self._view_planes(array), self._view_planes(result)
        nearest = round_half_up(self._source_indices)
        for target, z in zip(targets, nearest, strict=True):
            target[self._get_window(z, sources)] = sources[z]
        # Also copy source slices that are nearest to no regular slice, so no lesion is lost.
        for z in np.setdiff1d(np.arange(len(sources)), nearest):
            target = targets[self._regular_indices[z]][self._get_window(z, sources)]
            np.copyto(target, sources[z], where=target == 0)
        return Volume(result, self.grid)

    def resample_to_source(self, array: np.ndarray) -> Volume:
        """Resample ``array`` from ``grid`` onto ``source`` by nearest neighbour."""
        if self.grid is self.source:
            return Volume(array, self.source)
        result = np.empty(self.source.shape, array.dtype)
        regular, targets = self._view_planes(array), self._view_planes(result)
        for z, regular_index in enumerate(self._regular_indices):
            targets[z] = regular[regular_index][self._get_window(z, targets)]
        return Volume(result, self.source)

    def to_source_indices(self, regular_indices: np.ndarray, axis: int) -> np.ndarray:
        """Map ``regular_indices`` along ``axis`` to source indices, at each plane's centre."""
        centres = np.tile((np.array(self.grid.size) - 1) / 2, (len(regular_indices), 1))
        centres[:, axis] = regular_indices
        source_indices = self.source.to_indices(self.grid.to_positions_mm(centres))[:, axis]
        return round_half_up(source_indices).clip(0, self.source.size[axis] - 1)

    def _view_planes(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self._axis, 0)

    def _get_window(self, z: int, sources: np.ndarray) -> tuple[slice, ...]:
        start = round_half_up(self._shifts[z])
        return tuple(map(slice, start, start + sources.shape[1:]))

    def _describe_resampling(self) -> str:
        slice_axis = 2 - self._axis
        cosine = self.source.direction[:, slice_axis] @ self.grid.direction[:, slice_axis]
        degrees = math.degrees(math.acos(min(cosine, 1)))
        causes = [f"{degrees:.1f}° of gantry tilt"] * bool(self._shifts.max() > _ROUNDING_TOLERANCE)
        causes += ["uneven slice spacing"] * isinstance(self.source, UnevenGrid)
        return (
            f"The scan has {' and '.join(causes)}. It was resampled to a regular grid with slices "
            f"{self.grid.spacing_mm[slice_axis]:.3g} mm apart."
        )


def _compute_even_levels(heights_mm: np.ndarray) -> np.ndarray:
    """Evenly spaced heights that include the finest run of slices, which needs no interpolation."""
    gaps_mm = np.diff(heights_mm)
    runs = find_even_runs(gaps_mm)
    runs = [run for run in runs if run.stop - run.start > 1] or runs
    finest = min(runs, key=lambda run: gaps_mm[run].mean())
    step_mm = max(gaps_mm[finest].mean(), gaps_mm.mean() / _MAX_UPSAMPLING_FACTOR)
    first, last = round_half_up((heights_mm[[0, -1]] - heights_mm[finest.start]) / step_mm)
    # Add a slice if the counts are equal, so that a mask's size identifies its grid.
    slice_count = last - first + 1 + (last - first + 1 == len(heights_mm))
    return heights_mm[finest.start] + (first + np.arange(slice_count)) * step_mm


def _shift_plane(plane: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Sample ``plane`` linearly from the fractional index ``start``, with edge padding."""
    values = plane.astype(np.result_type(plane.dtype, np.float32))
    for axis, offset in enumerate(start.tolist()):
        if abs(offset) > _ROUNDING_TOLERANCE:
            below = np.arange(plane.shape[axis]) + math.floor(offset)
            values, above = (values.take(i, axis, mode="clip") for i in (below, below + 1))
            above -= values
            above *= offset % 1
            values += above
    return values
