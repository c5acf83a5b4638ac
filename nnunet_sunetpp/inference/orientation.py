"""Determines the geometry that a model's reader assigns to a scan, and the target orientation."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import BODY_AXES, Grid
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.imaging.volumes.files import is_volume_file
from nnunet_sunetpp.imaging.volumes.reader_views import ReaderView, read_reader_view
from nnunet_sunetpp.inference.models import Model
from nnunet_sunetpp.storage.packed import PackedModel
from nnunet_sunetpp.storage.processing import VOLUME_READERS
from nnunet_sunetpp.utils.installation import RAW_VARIABLE

AS_STORED = "stored"
_MIN_THICKNESS_RATIO = 1.5


def get_training_orientations(model: Model, override: str | None) -> list[str]:
    """Return orientation codes by descending frequency, or an empty list if they are unknown."""
    if override:
        axes = {BODY_AXES.get(axis_code) for axis_code in override.upper()}
        if override != AS_STORED and (len(override) != 3 or axes != set(BODY_AXES.values())):
            raise SunetppError(f"--orientation takes a code such as RAS or LPS, or {AS_STORED}.")
        return [override if override == AS_STORED else override.upper()]
    if model.processing.has_reorienting_reader:
        return ["RAS"]
    if model.processing.reader not in VOLUME_READERS:
        return [AS_STORED]
    if isinstance(model, PackedModel):
        return model.orientations
    record = model.first_checkpoint.record
    # Without a record, the validation masks still have their images' headers.
    directories = [*model.folder.glob("fold_*/validation")]
    if not directories and (raw := os.environ.get(RAW_VARIABLE)):
        directories = [Path(raw, model.plans.dataset_name, "imagesTr")]
    if record and record.orientations:
        return record.orientations
    files = filter(is_volume_file, (path for f in directories for path in sorted(f.glob("[!.]*"))))
    views = filter(None, (read_reader_view(path, model.processing.reader) for path in files))
    return [code for code, _ in Counter(view.orientation for view in views).most_common()]


def get_reader_view(scan: Scan, model: Model) -> ReaderView:
    """Return the orientation and spacing that the reader in the plans would assign to ``scan``.

    An unsupported file, or a scan resampled to a regular grid, keeps ``scan.grid``.
    """
    is_as_stored = (scan.source_grid or scan.grid).is_regular
    reader = model.processing.reader
    view = read_reader_view(scan.file, reader) if scan.file and is_as_stored else None
    if view is None:
        # As NIfTI stores it, so that a DICOM series and its converted file resample alike.
        spacing = scan.grid.spacing_mm.astype(np.float32)
        # A scan without an orientation is not reoriented, even by a reader that converts to RAS.
        is_ras = model.processing.has_reorienting_reader and not scan.has_orientation
        code = "RAS" if is_ras else scan.grid.orientation
        return ReaderView(code, spacing, is_stated=scan.has_orientation)
    # nibabel ignores units. Apply the unit if the result is closer to the training spacing.
    training_spacing = np.median(model.processing.median_spacing)
    log_errors = np.abs(
        np.log(np.median(view.spacing) * np.array([1, view.unit_mm]) / training_spacing)
    )
    if log_errors[1] < log_errors[0]:
        return replace(view, spacing=view.spacing * view.unit_mm, unit_mm=1.0)
    return view


def choose_orientation(
    scan: Scan, view: ReaderView, training_orientations: list[str], model: Model
) -> str:
    if not training_orientations and scan.series:
        raise SunetppError(
            f"{model.path} does not show the orientation of its training scans, and a DICOM "
            "series may have another one. Give the orientation of the training scans, as in "
            "--orientation RAS."
        )
    if not training_orientations or training_orientations == [AS_STORED]:
        return view.orientation
    if not view.is_stated and not model.processing.has_reorienting_reader:
        return view.orientation
    # Prefer a training orientation whose slice axis is the scan's thick axis.
    slice_axis = 2 - model.processing.transpose_forward[0]
    thick_axis = _find_thick_body_axis(view.to_grid(scan.grid.size))
    candidates = (
        code for code in training_orientations if BODY_AXES[code[slice_axis]] == thick_axis
    )
    return next(candidates, training_orientations[0])


def _find_thick_body_axis(grid: Grid) -> str | None:
    _, middle, thickest = sorted(grid.spacing_mm)
    is_anisotropic = thickest > _MIN_THICKNESS_RATIO * middle
    return BODY_AXES[grid.orientation[grid.spacing_mm.argmax()]] if is_anisotropic else None
