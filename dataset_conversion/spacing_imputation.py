"""Imputes unknown spacings with the training cases' median, which nnU-Net's planner then reads.

A false 1 mm enlarges a typical CT by a third, and biases the planned spacing toward 1 mm.
The cases stay in ``unknown_spacing`` of dataset.json, so no metric in mm uses the imputed value.
"""

from pathlib import Path

import numpy as np

from nnunet_sunetpp.dataset_conversion.outcome import Conversion
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.volumes.nifti import read_nifti, write_nifti
from nnunet_sunetpp.utils.atomic import atomic_path


def compute_median_spacing(conversion: Conversion) -> np.ndarray | None:
    """``None`` if no training case has a known spacing."""
    training_summaries = (
        conversion.labelled[case] for fold in conversion.split.folds for case in fold
    )
    known_spacings_mm = [
        summary.spacing_mm for summary in training_summaries if summary.spacing_is_known
    ]
    return np.median(known_spacings_mm, axis=0) if known_spacings_mm else None


def build_spacing_warnings(conversion: Conversion, spacing_mm: np.ndarray | None) -> list[str]:
    if not (case_count := len(_list_unknown_spacing_cases(conversion))):
        return []
    imputation_note = (
        "No training case has a known spacing, so these cases keep the spacing of 1 mm."
    )
    if spacing_mm is not None:
        sizes = " × ".join(f"{size:.3g}" for size in spacing_mm)
        imputation_note = (
            f"They get the median spacing of the other cases instead, which is {sizes} mm."
        )
    return [
        f"Cases with a false 1 mm spacing: {case_count}. {imputation_note} If you know the true "
        "spacing, give it with --spacing."
    ]


def impute_spacing(
    dataset_directory: Path, conversion: Conversion, spacing_mm: np.ndarray | None
) -> None:
    """Rewrite the cases of unknown spacing. The median is known only after all cases are read."""
    if spacing_mm is None:
        return
    for case in _list_unknown_spacing_cases(conversion):
        for path in [
            *dataset_directory.glob(f"images*/{case}_????.*"),
            *dataset_directory.glob(f"labels*/{case}.*"),
        ]:
            volume = read_nifti(path, warnings=[])
            with atomic_path(path) as temporary_path:
                write_nifti(apply_spacing(volume, spacing_mm), temporary_path)


def apply_spacing(volume: Volume, spacing_mm: np.ndarray) -> Volume:
    grid = volume.grid
    return Volume(volume.array, Grid(grid.size, grid.origin_mm, grid.direction * spacing_mm))


def _list_unknown_spacing_cases(conversion: Conversion) -> list[str]:
    """A corrected case keeps the spacing that it has in the data set."""
    outcomes = (outcome for outcome in conversion.outcomes if outcome.status == "new")
    return [o.case for o in outcomes if o.summary and not o.summary.spacing_is_known]
