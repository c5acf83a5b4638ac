"""Synthetic DICOM scans with contours, laid out as a hospital export is, for the tutorial."""

from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from nnunet_sunetpp.dataset_conversion.synthetic import SPACING_MM, generate_synthetic_case
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom_export import Structure, write_dicom
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.inference.series_choice import choose_series

ANNOTATED_PATIENT_COUNT, NEW_PATIENT_COUNT = 15, 2
_STRUCTURES = (Structure("Liver", (1, 2), (200, 120, 60)), Structure("Lesion", (2,), (255, 0, 0)))
_INTERCEPT_HU = -1024


def write_example_scans(output_directory: Path) -> None:
    """Write patients with an RTSTRUCT into ``scans``, and patients without into ``new_scans``."""
    for existing_directory in filter(
        Path.exists, (output_directory / "scans", output_directory / "new_scans")
    ):
        raise SunetppError(
            f"{existing_directory} exists already. Choose another directory with -o."
        )
    rng = np.random.default_rng(0)
    for number in range(1, ANNOTATED_PATIENT_COUNT + NEW_PATIENT_COUNT + 1):
        image, labels = generate_synthetic_case(rng)
        is_new = number > ANNOTATED_PATIENT_COUNT
        patient_directory = (
            output_directory / ("new_scans" if is_new else "scans") / f"P{number:02}"
        )
        _write_series(image, patient_directory / "CT", patient_directory.name)
        if not is_new:
            (series,) = choose_series(patient_directory, patterns=[])
            mask = Volume(labels, series.compute_grid(warnings=[]))
            write_dicom(
                "rtstruct",
                mask,
                _STRUCTURES,
                series,
                patient_directory / "RS.dcm",
                "Synthetic",
                algorithm_type="MANUAL",
            )


def _write_series(image_hu: np.ndarray, series_directory: Path, patient_id: str) -> None:
    series_attributes: dict[Any, Any] = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "PatientName": f"Synthetic^{patient_id}",
        "PatientID": patient_id,
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "SeriesNumber": 1,
        "SeriesDescription": "Synthetic liver",
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": list(SPACING_MM[1:]),
        "SliceThickness": SPACING_MM[0],
        "RescaleSlope": 1,
        "RescaleIntercept": _INTERCEPT_HU,
    }
    series_directory.mkdir(parents=True)
    for index, plane in enumerate((image_hu - _INTERCEPT_HU).astype(np.uint16)):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.update(series_attributes)
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = [-32, -32, index * SPACING_MM[0]]
        dataset.set_pixel_data(plane, "MONOCHROME2", bits_stored=16)
        dataset.save_as(series_directory / f"{index + 1:03}.dcm", enforce_file_format=True)
