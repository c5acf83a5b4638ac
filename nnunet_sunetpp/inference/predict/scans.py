"""Reads a case's channels onto one grid, for a model."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import is_placeholder
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.regularization import GridRegularization
from nnunet_sunetpp.imaging.scans.channels import (
    Scan,
    align_channel,
    get_frames_of_reference,
    read_channel,
)
from nnunet_sunetpp.imaging.scans.names import split_words
from nnunet_sunetpp.imaging.volumes.files import read_itk_header
from nnunet_sunetpp.imaging.volumes.nifti import find_voxel_file
from nnunet_sunetpp.imaging.volumes.raster_files import find_spacing_file
from nnunet_sunetpp.inference.options import Channel
from nnunet_sunetpp.inference.predict.cases import Case, find_cases
from nnunet_sunetpp.inference.raster_format import RasterFormat
from nnunet_sunetpp.inference.series_choice import choose_series

_MIN_OVERLAP = 0.25
# A series name such as t2_flair contains a channel name, but is another contrast.
_OTHER_CONTRASTS = {"flair", "stir", "tirm", "star", "map", "sub", "mip", "post", "gd", "ce"}


def list_source_files(case: Case, series: list[Series]) -> list[Path]:
    frames = (frame for channel_series in series for frame in channel_series.sort_frames())
    sidecars = filter(
        None, (find_voxel_file(path) or find_spacing_file(path) for path in case.files)
    )
    return [*case.files, *sidecars] or list(dict.fromkeys(frame.path for frame in frames))


def find_series(case: Case, channels: Sequence[Channel]) -> list[Series]:
    """Each channel's series, by its pattern or else its name. One channel needs neither."""
    if case.problem:
        raise SunetppError(case.problem)
    if case.dicom is None:
        return []
    if len(channels) == 1:
        return choose_series(case.dicom, [channels[0].pattern or ""], "--series")
    names = ", ".join(channel.name for channel in channels)
    try:
        selected = choose_series(
            case.dicom, [channel.search_term for channel in channels], "--channel NAME="
        )
    except SunetppError as error:
        raise SunetppError(
            f"The model needs a series for each of {names}. {str(error).replace('NAME= ', 'NAME=')}"
        ) from error
    for channel, series in zip(channels, selected, strict=True):
        other_contrasts = _OTHER_CONTRASTS & (
            set(split_words(series.description)) - set(split_words(channel.name))
        )
        if other_contrasts and not channel.pattern:
            raise SunetppError(
                f"Only {series} fits the channel {channel.name}, and that may be another contrast. "
                f"If it is right, add --channel {quote(f'{channel.name}={series.key}')}."
            )
    return selected


def read_scan(
    case: Case,
    series: list[Series],
    channels: Sequence[Channel],
    trusts_positions: bool,
    raster: RasterFormat | None = None,
) -> Scan:
    if raster:
        return raster.read_scan(case.files, len(channels))
    warnings = [
        f"{channel.name} is {channel_series}."
        for channel, channel_series in zip(channels, series, strict=False)
        if len(channels) > 1 or channel.pattern
    ]
    if len(get_frames_of_reference(series)) > 1 and not trusts_positions:
        raise SunetppError(
            f"{' and '.join(map(str, series))} have different frames of reference, so their "
            f"positions may not agree. If they are registered, add --trust-positions."
        )
    inputs: Sequence[Series | Path] = series or case.files
    sources = zip(inputs, channels, strict=True)
    volumes = [read_channel(source, warnings, channel.pet_unit) for source, channel in sources]
    scan = align_channels(volumes, channels, warnings)
    file = next(iter(case.files), None)
    return replace(scan, series=series, file=file, has_orientation=not (file and _is_2d_file(file)))


def _is_2d_file(path: Path) -> bool:
    """nnU-Net's readers never reorient a file with two dimensions."""
    with suppress(RuntimeError):  # ITK cannot open every file that we read.
        return read_itk_header(path).GetDimension() == 2
    return False


def read_single_scan(
    inputs: Sequence[Path],
    channels: Sequence[Channel],
    trusts_positions: bool,
    raster: RasterFormat | None = None,
) -> Scan:
    case, *others = find_cases(inputs, channels, raster).cases
    if others:
        raise SunetppError(
            case.problem
            or f"The input holds {len(others) + 1} scans. Name the files or the folder of only one."
        )
    return read_scan(case, find_series(case, channels), channels, trusts_positions, raster)


def align_channels(
    volumes: Sequence[Volume], channels: Sequence[Channel], warnings: list[str]
) -> Scan:
    grid = GridRegularization(volumes[0].grid).grid
    if is_placeholder(grid):
        warnings.append(
            "Its header may be a placeholder. Check its orientation and its 1 mm spacing."
        )
    on_grid = [
        Volume(_align_with_overlap_check(channel.name, volume, grid, warnings), grid)
        for channel, volume in zip(channels, volumes, strict=True)
    ]
    return Scan(on_grid, warnings=list(dict.fromkeys(warnings)), source_grid=volumes[0].grid)


def _align_with_overlap_check(
    name: str, channel: Volume, grid: Grid, warnings: list[str]
) -> np.ndarray:
    if channel.grid is grid:
        return channel.array
    array = align_channel(name, channel, grid, warnings)
    lattice = itertools.product(*(np.linspace(0, length - 1, 9) for length in grid.size))
    overlap = channel.grid.contains(grid.to_positions_mm(np.array(list(lattice)))).mean()
    if overlap < _MIN_OVERLAP:
        raise SunetppError(
            f"Channel {name} covers only {overlap:.0%} of the first channel. Check that the scans "
            f"belong together, and are registered."
        )
    return array
