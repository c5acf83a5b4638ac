"""Sorts one patient's DICOM files into scans and annotations."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.files import is_dicom, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.index import DicomIndex, index_dicom
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.scans.listing import is_dicom_candidate, list_entries

_MIN_VOLUME_SLICES = 4
_IDENTIFIER_PATTERN = re.compile(r"[a-f]*\d[\da-f.-]*")


def index_study(files: Sequence[Path], directory: Path) -> DicomIndex:
    """Index the series, except localisers, and the annotations. All ``files`` must be DICOM."""
    for path in files:
        with wrap_read_errors(path):
            if not is_dicom(path):
                raise _make_not_dicom_error(path)
    index = index_dicom(files)
    if len(index.patient_ids) > 1:
        raise SunetppError(
            f"The images in {directory} carry {len(index.patient_ids)} different patient IDs. Give "
            f"each patient a folder of their own."
        )
    _check_no_corrupt_slices(index, set(files))
    return replace(index, series=_drop_localisers(index.series))


def _drop_localisers(series: list[Series]) -> list[Series]:
    diagnostic = [s for s in series if not s.frames[0].is_localiser]
    # Not every scanner tags its localisers, but they have few slices in any one plane.
    volumes = [s for s in diagnostic if len(s.frames) >= _MIN_VOLUME_SLICES]
    return [
        s
        for s in diagnostic
        if s in volumes or s.frames[0].is_mosaic or any(map(s.is_other_phase_of, volumes))
    ] or diagnostic


def _check_no_corrupt_slices(index: DicomIndex, indexed_paths: set[Path]) -> None:
    """Raise for a non-DICOM file that is named like a slice, as after a failed copy.

    At either end of a series, the missing slice would leave no detectable gap.
    """
    paths_by_directory: dict[Path, set[Path]] = defaultdict(set)
    for series in index.series:
        if len(paths := {frame.path for frame in series.frames}) > 1:
            for path in paths:
                paths_by_directory[path.parent].add(path)
    for directory, paths in paths_by_directory.items():
        name_templates, extensions = (
            {_get_name_template(p) for p in paths},
            {_get_extension(p) for p in paths},
        )
        lengths = {len(path.name) for path in paths}
        for path in list_entries(directory):
            if (
                path in indexed_paths
                or not path.is_file()
                or _get_extension(path) not in extensions
            ):
                continue
            is_similar = len(path.name) in lengths or _IDENTIFIER_PATTERN.search(
                path.name.casefold()
            )
            is_slice_name = _get_name_template(path) in name_templates or (
                is_similar and not path.stat().st_size
            )
            if is_slice_name and not is_dicom_candidate(path):
                raise _make_not_dicom_error(path)


def _get_name_template(path: Path) -> str:
    """The file name, with each serial number, UID or hash replaced by ``#``."""
    return _IDENTIFIER_PATTERN.sub("#", path.name.casefold())


def _get_extension(path: Path) -> str:
    return path.suffix.casefold() if path.suffix[1:].isalpha() else ""


def _make_not_dicom_error(path: Path) -> SunetppError:
    return SunetppError(
        f"{path} is empty or damaged: it is named like a slice, but it is not a DICOM file. Export "
        f"the series again, or remove the file if it is not a slice."
    )
