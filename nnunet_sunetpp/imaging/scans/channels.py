"""Reads a case's scans, and aligns them to one grid."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import is_placeholder, reorient_to_grid, resample_image
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.modality import PetUnit
from nnunet_sunetpp.imaging.regularization import GridRegularization, resample_to_regular_grid
from nnunet_sunetpp.imaging.volumes.files import read_volume

ScanSource = Series | Path


@dataclass
class Scan:
    """All channels lie on one regular grid. ``series`` is empty for volume files.

    ``source_grid`` is the first channel's grid as it was stored, before any resampling, and
    ``file`` is its volume file. ``has_orientation`` is false for a plain array.
    """

    channels: list[Volume]
    series: list[Series] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    source_grid: Grid | None = None
    file: Path | None = None
    has_orientation: bool = True

    @property
    def grid(self) -> Grid:
        return self.channels[0].grid

    @property
    def regularization(self) -> GridRegularization:
        return GridRegularization(self.source_grid or self.grid)


def read_channel(scan: ScanSource, warnings: list[str], pet_unit: PetUnit = "stored") -> Volume:
    """Read ``scan`` on its source grid, which may be tilted or unevenly spaced."""
    if isinstance(scan, Series):
        return scan.read_slices(warnings, pet_unit)
    return read_volume(scan, warnings)


def get_frames_of_reference(scans: Iterable[ScanSource]) -> set[str]:
    """The FrameOfReferenceUIDs of ``scans``. Positions are comparable only within one."""
    return {scan.frame_of_reference for scan in scans if isinstance(scan, Series)} - {""}


def align_channel(name: str, channel: Volume, grid: Grid, warnings: list[str]) -> np.ndarray:
    """The array of ``channel`` on ``grid``: reoriented if that suffices, or else resampled."""
    channel = resample_to_regular_grid(channel, warnings)
    if (reoriented := reorient_to_grid(channel, grid)) is not None:
        return reoriented
    if is_placeholder(channel.grid) or is_placeholder(grid):
        raise SunetppError(
            f"Channel {name} is not on the grid of the other channels, and one of them has a "
            f"placeholder header, which does not say where it lies. Save the channels again with "
            f"their geometry."
        )
    warnings.append(f"Channel {name} was resampled linearly to the case's grid.")
    return resample_image(channel, grid)
