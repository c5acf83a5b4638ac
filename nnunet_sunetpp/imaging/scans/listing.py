"""Lists the files in users' input directories."""

import os
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.files import is_dicom
from nnunet_sunetpp.imaging.scans.names import get_natural_sort_key
from nnunet_sunetpp.imaging.volumes.files import is_volume_file
from nnunet_sunetpp.imaging.volumes.nifti import find_header_file

_IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "dicomdir", "$recycle.bin"}


def list_entries(directory: Path) -> list[Path]:
    """The entries of ``directory``, except hidden files, system files and symlink cycles."""
    try:
        names = sorted(os.listdir(directory), key=get_natural_sort_key)  # noqa: PTH208
    except OSError as error:
        raise SunetppError(f"Cannot read the folder {directory}: {error.strerror}.") from error
    paths = (
        directory / n for n in names if not n.startswith(".") and n.lower() not in _IGNORED_NAMES
    )
    return [path for path in paths if not _is_symlink_cycle(path)]


def _is_symlink_cycle(path: Path) -> bool:
    """Whether ``path`` is a link to one of its ancestors, or to a directory that contains one."""
    if not os.path.isdir(path):  # noqa: PTH112
        return False
    target, ancestors = path.resolve(), Path(os.path.abspath(path)).parents  # noqa: PTH100
    is_link = target != path.parent.resolve() / path.name
    return is_link and any(directory.resolve().is_relative_to(target) for directory in ancestors)


def list_files_recursively(path: Path) -> list[Path]:
    return (
        [file for entry in list_entries(path) for file in list_files_recursively(entry)]
        if path.is_dir()
        else [path]
    )


def is_data_candidate(file: Path) -> bool:
    return is_volume_file(file) or is_dicom_candidate(file)


def is_dicom_candidate(file: Path) -> bool:
    try:
        # Raw voxels can start with the same bytes as a DICOM file without a preamble.
        return file.suffix.lower() == ".dcm" or (is_dicom(file) and not find_header_file(file))
    except OSError:
        return True  # The error is raised later, when its case is read.
