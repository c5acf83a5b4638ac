"""Selects the DICOM series for prediction or export."""

from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import has_same_voxels
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.geometry import Grid
from nnunet_sunetpp.imaging.regularization import GridRegularization
from nnunet_sunetpp.imaging.scans.choice import select_by_patterns
from nnunet_sunetpp.imaging.scans.dicom_masks import classify_dicom
from nnunet_sunetpp.imaging.scans.listing import is_dicom_candidate, list_files_recursively


def choose_series(
    folder: Path, patterns: Sequence[str], option: str = "--series", grid: Grid | None = None
) -> list[Series]:
    """One series for each pattern, or without patterns the folder's only scan.

    A pattern is a series number, or a part of a series' description or folder. ``grid`` decides
    where several series remain. ``option`` is the option that error messages name.
    """
    scans = find_series(folder)
    selected = [
        _select_single_series(scans, pattern, folder, option, grid) for pattern in patterns or [""]
    ]
    if repeated := [series for series in selected if selected.count(series) > 1]:
        raise SunetppError(
            f"Two {option} patterns pick {repeated[0]} in {folder}. Make them more specific."
        )
    return selected


def find_series(directory: Path) -> list[Series]:
    """Recursively find one patient's series, except localisers and masks. Also accepts a file."""
    if not directory.exists():
        raise SunetppError(f"{directory} does not exist. Name the folder of a DICOM series.")
    files = [*filter(is_dicom_candidate, list_files_recursively(directory))]
    if scans := classify_dicom(files, directory, False, is_named_as_mask=lambda _: False).scans:
        return scans
    raise SunetppError(f"{directory} holds no DICOM scan. Name the folder of a CT or MR series.")


def _select_single_series(
    scans: list[Series], pattern: str, directory: Path, option: str, grid: Grid | None
) -> Series:
    root = directory if directory.is_dir() else directory.parent
    matches = select_by_patterns(scans, [pattern], root) if pattern else scans
    problem = f"{len(matches) or 'No'} scans in {directory} " + (
        f"fit {option} {quote(pattern)}" if pattern else "could be meant"
    )
    if len(matches) > 1 and grid is not None:
        matches = [series for series in matches if _has_grid(series, grid)]
        problem = f"{len(matches) or 'No'} scans in {directory} have the mask's grid"
    if len(matches) == 1:
        return matches[0]
    listed = matches or scans
    raise SunetppError(
        f"{problem}. You can choose from: {'; '.join(map(str, listed))}. Pick one by its number "
        f"or a part of its name, as in {option} {listed[0].key}."
    )


def _has_grid(series: Series, grid: Grid) -> bool:
    try:
        slices = series.compute_grid(warnings=[])
        return has_same_voxels(grid, slices) or has_same_voxels(
            grid, GridRegularization(slices).grid
        )
    except SunetppError:
        # Skip an invalid series. Its error is reported if the user selects it.
        return False
