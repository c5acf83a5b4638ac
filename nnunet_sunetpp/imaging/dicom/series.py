"""Assembles the frames of one DICOM series into a volume."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.frames import Frame
from nnunet_sunetpp.imaging.dicom.pet import compute_unit_factors
from nnunet_sunetpp.imaging.dicom.pixels import read_pixels
from nnunet_sunetpp.imaging.dicom.slice_spacing import check_spacing, is_evenly_spaced
from nnunet_sunetpp.imaging.geometry import Grid, UnevenGrid, Volume, build_validated_grid
from nnunet_sunetpp.imaging.modality import PetUnit
from nnunet_sunetpp.imaging.regularization import resample_to_regular_grid

_MAX_SHIFT_PIXELS = 0.5


@dataclass(frozen=True, eq=False)
class Series:
    """The frames of one volume. ``key`` is its series number, with a suffix if that is shared.

    ``repeats`` are further images of the same slices, which annotations may refer to.
    """

    key: str
    uid: str
    description: str
    modality: str
    frame_of_reference: str
    frames: tuple[Frame, ...] = ()
    repeats: tuple[Frame, ...] = ()
    unpositioned_paths: tuple[Path, ...] = ()

    def __str__(self) -> str:
        return (
            f'series {self.key} "{self.description}" ({self.modality}, {len(self.frames)} slices)'
        )

    def is_other_phase_of(self, other: "Series") -> bool:
        """Whether this is a parallel multi-slice volume with the same series UID as ``other``."""
        is_parallel = self.frames[0].can_stack_with(other.frames[0])
        return self.uid == other.uid and is_parallel and len(self.frames) > 1

    def sort_frames(self) -> list[Frame]:
        """The frames sorted by position along the slice normal, not by name or InstanceNumber."""
        normal = self.frames[0].plane.normal
        return sorted(self.frames, key=lambda frame: frame.plane.origin_mm @ normal)

    def compute_grid(self, warnings: list[str]) -> Grid:
        """The grid of the source slices. It may be sheared, or unevenly spaced."""
        frames = self.sort_frames()
        first_plane, source = frames[0].plane, f"{self} in {frames[0].path.parent}"
        self._check_readable(source)
        origins_mm = np.array([frame.plane.origin_mm for frame in frames])
        heights_mm = (origins_mm - first_plane.origin_mm) @ first_plane.normal
        step_mm = first_plane.normal * (first_plane.spacing_hint_mm or 1.0)
        if len(frames) > 1:
            check_spacing(origins_mm @ first_plane.normal, frames, source)
            step_mm = (origins_mm[-1] - origins_mm[0]) / (len(frames) - 1)
        size, spacing_mm = (*first_plane.shape[::-1], len(frames)), step_mm @ first_plane.normal
        # The in-plane axes are exact, so only the slice step is made orthogonal.
        axes_mm = np.vstack([first_plane.steps_mm, first_plane.normal * spacing_mm]).T
        grid = build_validated_grid(
            size, first_plane.origin_mm, axes_mm, source, warnings, allow_tilt=False
        )
        if _compute_in_plane_shifts(grid, origins_mm).max() > _MAX_SHIFT_PIXELS:
            grid = Grid(size, grid.origin_mm, np.column_stack([grid.axes_mm[:, :2], step_mm]))
            if (shifts := _compute_in_plane_shifts(grid, origins_mm)).max() > _MAX_SHIFT_PIXELS:
                raise SunetppError(
                    f"The slices of {source} do not lie in a straight line: "
                    f"{frames[int(shifts.argmax())].path.name} is {shifts.max():.1f} pixels to one "
                    f"side. Export each stack of slices as a series of its own."
                )
            build_validated_grid(size, grid.origin_mm, grid.axes_mm, source, warnings=[])
        if is_evenly_spaced(heights_mm):
            return grid
        return UnevenGrid(size, grid.origin_mm, grid.axes_mm, heights_mm / spacing_mm)

    def read_slices(self, warnings: list[str], pet_unit: PetUnit = "stored") -> Volume:
        """The series on its source grid. A PET series is converted to ``pet_unit``."""
        grid = self.compute_grid(warnings)
        if self.repeats:
            warnings.append(f"Images that repeat a slice were skipped: {len(self.repeats)}.")
        frames = self.sort_frames()
        if self.modality == "PT" and any((factors := compute_unit_factors(frames, pet_unit)) != 1):
            warnings.append(f"The PET values were converted to {pet_unit}.")
            frames = [
                replace(frame, slope=frame.slope * factor, intercept=frame.intercept * factor)
                for frame, factor in zip(frames, factors, strict=True)
            ]
        return Volume(read_pixels(frames, self.modality == "CT", warnings), grid)

    def read(self, repairs: list[str]) -> Volume:
        """The series on a regular grid. It is resampled if it is tilted or unevenly spaced."""
        return resample_to_regular_grid(self.read_slices(repairs), repairs)

    def _check_readable(self, source: str) -> None:
        if self.unpositioned_paths:
            raise SunetppError(
                f"{self.unpositioned_paths[0]} belongs to {self}, but its header is damaged, gives "
                "no position or does not fit the other slices. Export the series again, or remove "
                f"the file if it is not a slice."
            )
        if any(frame.is_mosaic for frame in self.frames):
            raise SunetppError(
                f"{source} is stored as a mosaic, with all slices tiled in one image. Mosaics are "
                f"not read. Convert the series to NIfTI with dcm2niix, and use that file."
            )


def _compute_in_plane_shifts(grid: Grid, origins_mm: np.ndarray) -> np.ndarray:
    """Each slice's in-plane offset from ``grid``, in pixels."""
    return np.abs(grid.to_indices(origins_mm)[:, :2]).max(axis=1)
