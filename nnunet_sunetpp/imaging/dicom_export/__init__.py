"""Writes a label map as an RTSTRUCT or a SEG of its DICOM series.

Checksums in the file's preamble, which DICOM leaves to the application, identify an unedited export
and its source series. Only such a file is replaced by default.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from nnunet_sunetpp.errors import SunetppError, make_output_exists_error
from nnunet_sunetpp.imaging.alignment import map_to_source_slices
from nnunet_sunetpp.imaging.dicom.files import is_dicom, read_dataset, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.review_status import MANUFACTURER
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom_export.header import (
    AlgorithmType,
    Generation,
    Source,
    choose_character_set,
    read_source,
)
from nnunet_sunetpp.imaging.dicom_export.rtstruct_writer import make_rtstruct
from nnunet_sunetpp.imaging.dicom_export.structures import (
    Structure,
    sanitize_name,
    sanitize_structure_names,
)
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.volumes.files import is_volume_file
from nnunet_sunetpp.utils.atomic import atomic_path, translate_write_errors

__all__ = ["AlgorithmType", "Kind", "Structure", "check_destination", "write_dicom"]

Kind = Literal["rtstruct", "seg"]
_PREAMBLE_BYTES = 128
_CHECKSUM_PREFIX = b"nnunet-sunetpp checksums "


def write_dicom(
    kind: Kind,
    labels: Volume,
    structures: Sequence[Structure],
    series: Series,
    destination: Path,
    algorithm: str = MANUFACTURER,
    overwrite: bool = False,
    model_version: str = "",
    algorithm_type: AlgorithmType = "AUTOMATIC",
) -> list[str]:
    """Write one object, marked as ``algorithm_type`` and unapproved, and return the warnings.

    ``labels`` holds the series' voxels, flipped or transposed in any way. Values that belong to no
    structure are background. ``algorithm`` names their source, such as a model, and
    ``model_version`` its version. Without ``overwrite``, only an unedited export of the same
    series is replaced.
    """
    if kind not in get_args(Kind):
        raise SunetppError(
            f'"{kind}" is not a DICOM format that can be written. Choose rtstruct or seg.'
        )
    if algorithm_type not in get_args(AlgorithmType):
        raise SunetppError(
            f'"{algorithm_type}" is not an algorithm type. Choose '
            f"{', '.join(get_args(AlgorithmType))}."
        )
    if not structures:
        raise SunetppError("There is no structure to export. Name at least one label.")
    warnings: list[str] = []
    grid = series.compute_grid(warnings=[])
    if (array := map_to_source_slices(labels, grid)) is None:
        raise SunetppError(
            f"The mask is not on the grid of {series}. It has {labels.grid}, and the series has "
            f"{grid}. Use the series that it was made from, or resample it onto this one."
        )
    structures = sanitize_structure_names(structures, warnings)
    algorithm = sanitize_name(f"{algorithm} {model_version}") or MANUFACTURER
    generation = Generation(algorithm_type, algorithm, sanitize_name(model_version))
    source = read_source(series, float(grid.spacing_mm[2]), warnings)
    source.header.SeriesDescription = generation.description
    names = [algorithm, model_version, *(f"{s.name} {s.terminology}" for s in structures)]
    source.header.SpecificCharacterSet = choose_character_set(source.header, names)
    make_dataset = make_rtstruct
    if kind == "seg":
        # highdicom takes longer to import than an RTSTRUCT takes to write.
        from nnunet_sunetpp.imaging.dicom_export.seg_writer import make_seg as make_dataset
    dataset = make_dataset(np.ascontiguousarray(array), structures, source, generation)

    def check_overwrite_allowed() -> None:
        check_destination(destination)
        if not overwrite:
            _verify_preamble_checksum(destination, source)

    with translate_write_errors(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(destination, check_overwrite_allowed) as temporary_path:
            dataset.save_as(temporary_path, enforce_file_format=True)
            _write_preamble_checksum(temporary_path, source)
    return warnings


def check_destination(path: Path) -> None:
    """Raise if ``path`` is a scan, another program's DICOM or approved, even with --overwrite."""
    if path.is_dir():
        raise SunetppError(f"{path} is a folder. Name a file, such as {path / 'contours.dcm'}.")
    if path.exists() and not (path.is_file() and _is_replaceable(path)):
        raise SunetppError(
            f"{path} already exists. Only unapproved exports of this program can be replaced, and "
            "this file is not one, so it is kept. Choose another name, or remove the file."
        )


def _is_replaceable(path: Path) -> bool:
    try:
        with wrap_read_errors(path):
            if not path.stat().st_size or not is_dicom(path):
                return not is_volume_file(path)
            header = read_dataset(path)
            is_unapproved = header.get("ApprovalStatus", "UNAPPROVED") == "UNAPPROVED"
            return header.get("Manufacturer") == MANUFACTURER and is_unapproved
    except SunetppError:
        return False


def _write_preamble_checksum(path: Path, source: Source) -> None:
    checksums = b"".join(_compute_checksums(path, source))
    with path.open("rb+") as file:
        file.write(checksums)


def _verify_preamble_checksum(path: Path, source: Source) -> None:
    """Raise an error if ``path`` holds anything but an unedited export of ``source``."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        preamble = file.read(_PREAMBLE_BYTES)
    content_checksum, series_checksum = _compute_checksums(path, source)
    if not preamble.startswith(content_checksum):
        raise make_output_exists_error(path, "was edited, or is not a known result of this command")
    if not preamble.startswith(content_checksum + series_checksum):
        raise make_output_exists_error(path, "was made for another patient or series")


def _compute_checksums(path: Path, source: Source) -> tuple[bytes, bytes]:
    with path.open("rb") as file:
        file.seek(_PREAMBLE_BYTES)
        digest = hashlib.file_digest(file, "sha256")
    content_checksum = _CHECKSUM_PREFIX + digest.hexdigest()[:16].encode()
    # Anonymisers can give two patients the same UIDs, or the same name.
    patient = [str(source.header.PatientID), str(source.header.PatientName)]
    frames = sorted((frame.sop_uid, frame.number) for frame in source.frames)
    digest.update(ascii([patient, frames]).encode())
    return content_checksum, digest.hexdigest()[:16].encode()
