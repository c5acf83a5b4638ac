"""Finds the cases to predict in input files and directory trees."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.scans.listing import list_entries
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_volume_file, read_itk_header
from nnunet_sunetpp.imaging.volumes.nifti import find_header_file
from nnunet_sunetpp.imaging.volumes.raster_files import is_raster_file, read_raster_channels
from nnunet_sunetpp.inference.options import Channel
from nnunet_sunetpp.inference.predict.channel_files import group_channels
from nnunet_sunetpp.inference.predict.directories import (
    InputDirectory,
    is_label_file,
    is_named_as_mask,
)
from nnunet_sunetpp.inference.raster_format import RasterFormat
from nnunet_sunetpp.storage.predictions import MANIFEST_DIRECTORY

NameParts = tuple[str, ...]


@dataclass
class Case:
    """Either ``files`` has a volume for each channel, or ``dicom`` holds the series."""

    name: str
    files: list[Path] = field(default_factory=list)
    dicom: Path | None = None
    problem: str = ""


@dataclass
class SearchResult:
    """``skipped_files`` maps each reason to the files that were not treated as scans."""

    cases: list[Case] = field(default_factory=list)
    skipped_files: dict[str, list[Path]] = field(default_factory=dict)
    volumes: dict[Path, NameParts] = field(default_factory=dict)

    def find_name_collision(self) -> list[Case]:
        """Return cases with the same name, ignoring letter case as some file systems do."""
        counts = Counter(case.name.casefold() for case in self.cases)
        name = next((name for name, count in counts.items() if count > 1), None)
        return [case for case in self.cases if case.name.casefold() == name]

    def skip_files(self, files: Sequence[Path], reason: str) -> None:
        if files:
            self.skipped_files.setdefault(reason, []).extend(files)


def find_cases(
    inputs: Sequence[Path], channels: Sequence[Channel], raster: RasterFormat | None = None
) -> SearchResult:
    """With ``raster``, the scans are PNG, BMP or TIFF files, and otherwise volumes or DICOM."""
    search = partial(_search_raster_files, raster=raster) if raster else _search_volumes_and_dicom
    if missing := [path for path in inputs if not path.exists()]:
        raise SunetppError(f"{missing[0]} does not exist.")
    inputs = [find_header_file(path) or path for path in inputs]
    paths = list(dict.fromkeys(Path(os.path.abspath(path)) for path in inputs))  # noqa: PTH100
    result = search(dict.fromkeys(paths, ()), channels)
    if len(paths) > 1 and (
        result.find_name_collision() or any(case.problem for case in result.cases)
    ):
        # As with */t1.nii.gz, only the directory names may distinguish the cases.
        common = Path(os.path.commonpath(paths))
        directories = {path: path if path.is_dir() else path.parent for path in paths}
        result = search({p: f.relative_to(common).parts for p, f in directories.items()}, channels)
    if collision := result.find_name_collision():
        sources = " and ".join(str(case.dicom or case.files[0]) for case in collision)
        raise SunetppError(
            f"{sources} have the same case name, so they would share one result. Rename one of "
            "them."
        )
    if not result.cases:
        reasons = "".join(f" Files {reason} were skipped." for reason in result.skipped_files)
        kinds = "PNG, BMP or TIFF" if raster else "NIfTI, NRRD, MetaImage or DICOM"
        raise SunetppError(f"{paths[0]} holds no {kinds} scan.{reasons}")
    return result


def _search_volumes_and_dicom(
    inputs: dict[Path, NameParts], channels: Sequence[Channel]
) -> SearchResult:
    """``inputs`` maps each path to the directory names that prefix its case name."""
    result = SearchResult()
    for path, name_parts in inputs.items():
        if path.is_dir():
            _collect_cases(InputDirectory(path), name_parts, result)
        elif is_volume_file(path):
            result.volumes[path] = name_parts
        else:
            result.cases.append(Case("_".join([*name_parts, get_image_stem(path)]), dicom=path))
    _filter_by_pattern(result, channels)
    if len(channels) == 1:
        masks = _find_sibling_masks([path for path in result.volumes if path not in inputs])
        result.skip_files(masks, "that hold labels")
        result.volumes = {path: result.volumes[path] for path in result.volumes.keys() - masks}
    for name, files, problem in group_channels(result.volumes, channels):
        result.cases.append(Case(name, files, problem=problem))
    result.cases.sort(key=lambda case: case.name)
    return result


def _filter_by_pattern(result: SearchResult, channels: Sequence[Channel]) -> None:
    if len(channels) == 1 and (pattern := channels[0].pattern):
        unmatched = [
            path for path in result.volumes if pattern.casefold() not in path.name.casefold()
        ]
        result.skip_files(unmatched, f"without {pattern} in their names")
        result.volumes = {path: result.volumes[path] for path in result.volumes.keys() - unmatched}


def _search_raster_files(
    inputs: dict[Path, NameParts], channels: Sequence[Channel], raster: RasterFormat
) -> SearchResult:
    result = SearchResult()
    for path, name_parts in inputs.items():
        if path.is_dir():
            _collect_raster_files(path, name_parts, result)
        elif is_raster_file(path):
            result.volumes[path] = name_parts
        else:
            result.skip_files([path], "that are not PNG, BMP or TIFF, as the training scans were")
    _filter_by_pattern(result, channels)
    by_channel_count: dict[int, dict[Path, NameParts]] = defaultdict(dict)
    for path, name_parts in result.volumes.items():
        count = 1 if raster.is_3d or len(channels) == 1 else _count_channels(path, len(channels))
        by_channel_count[count][path] = name_parts
    for count, name_parts_by_path in by_channel_count.items():
        # An RGB file supplies three channels, and is matched as the first of them.
        for name, files, problem in group_channels(name_parts_by_path, channels[::count]):
            result.cases.append(Case(name, files, problem=problem))
    result.cases.sort(key=lambda case: case.name)
    return result


def _count_channels(path: Path, default: int) -> int:
    with suppress(SunetppError):  # The error is reported when the case is read.
        return len(read_raster_channels(path, is_3d=False))
    return default


def _collect_raster_files(directory: Path, name_parts: NameParts, result: SearchResult) -> None:
    for path in list_entries(directory):
        if not (is_raster_file(path) or path.is_dir()) or (path / MANIFEST_DIRECTORY).exists():
            continue
        if is_named_as_mask(get_image_stem(path)):
            result.skip_files([path], "that are named as masks")
        elif path.is_dir():
            _collect_raster_files(path, (*name_parts, path.name), result)
        else:
            result.volumes[path] = name_parts


def _find_sibling_masks(files: Sequence[Path]) -> list[Path]:
    """Find label files such as cyst.nii that share a directory and a size with another file."""
    groups: dict[tuple[Path, tuple[int, ...]], list[Path]] = defaultdict(list)
    for file in files:
        with suppress(RuntimeError):  # The error is reported when the case is read.
            groups[file.parent, read_itk_header(file).GetSize()[:3]].append(file)
    return [f for group in groups.values() if len(group) > 1 for f in group if is_label_file(f)]


def _collect_cases(directory: InputDirectory, name_parts: NameParts, result: SearchResult) -> None:
    name = "_".join(name_parts) or directory.path.name
    if directory.problem:
        result.cases.append(Case(name, dicom=directory.path, problem=directory.problem))
    elif directory.is_one_study():
        result.cases.append(Case(name, dicom=directory.path))
        result.skip_files(directory.scans, "that lie among DICOM images")
    else:
        sibling_masks = list(filter(is_label_file, directory.scans)) if directory.studies else []
        result.skip_files(sibling_masks, "that hold labels")
        result.volumes |= {
            file: name_parts for file in directory.scans if file not in sibling_masks
        }
        result.skip_files(directory.masks, "that are named as masks")
        for child in directory.children:
            _collect_cases(child, (*name_parts, child.path.name), result)
