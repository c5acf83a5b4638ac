"""Validates the output directory, and writes each case's result files."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom_export import Structure, write_dicom
from nnunet_sunetpp.imaging.geometry import UnevenGrid
from nnunet_sunetpp.imaging.modality import is_ct
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.imaging.volumes.mask_checksum import format_mask_checksum
from nnunet_sunetpp.imaging.volumes.nifti import write_nifti
from nnunet_sunetpp.inference.engine.assembly import Segmentation
from nnunet_sunetpp.inference.models import Model
from nnunet_sunetpp.inference.options import FORMATS, Options
from nnunet_sunetpp.inference.predict.cases import Case
from nnunet_sunetpp.inference.predict.findings import Finding, measure_findings
from nnunet_sunetpp.inference.raster_format import RasterFormat
from nnunet_sunetpp.report.overlay import render_overlay_jpeg
from nnunet_sunetpp.report.tables import write_csv
from nnunet_sunetpp.storage.documents import read_json
from nnunet_sunetpp.storage.label_sets import format_region_key, parse_label_set, read_label_set
from nnunet_sunetpp.storage.structures import STRUCTURES_KEY
from nnunet_sunetpp.utils.atomic import atomic_path, write_json


@dataclass
class ResultWriter:
    folder: Path
    options: Options
    structures: Sequence[Structure]
    algorithm: str
    channel_name: str
    raster: RasterFormat | None
    model_version: str = ""

    def get_file_names(self, case: str) -> dict[str, str]:
        """Map each output type to its path, relative to the output directory."""
        if self.raster and self.options.formats is None:
            extensions = {"raster": self.raster.extension}
            extensions |= {"spacing": ".json"} if self.raster.is_3d else {}
        else:
            extensions = {name: FORMATS[name] for name in self.options.formats or ["nifti"]}
        extensions |= {"findings": ".findings.csv"} if self.options.findings else {}
        extensions |= {"overlay": ".overlay.jpg"} if self.options.overlay else {}
        names = {kind: case + extension for kind, extension in extensions.items()}
        keys = [
            format_region_key(structure.values)
            for structure in self.structures
            if self.options.probabilities
        ]
        return names | {key: f"probabilities/{case}.probability-{key}.nii.gz" for key in keys}

    def write(self, case: str, scan: Scan, result: Segmentation) -> list[str]:
        """Write the result files of ``case``, and return the warnings."""
        regularization, warnings = scan.regularization, []
        paths = {kind: self.folder / name for kind, name in self.get_file_names(case).items()}
        labels = regularization.resample_to_source(result.labels)
        # Findings use the source-grid mask, resampled back to the regular grid.
        regular = regularization.resample_labels(labels.array)
        series = scan.series[0] if scan.series else None
        if self.raster and "raster" in paths:
            with atomic_path(paths["raster"]) as partial:
                self.raster.write_mask(labels, partial)
        if "spacing" in paths:
            write_json(paths["spacing"], {"spacing": labels.grid.spacing_mm[::-1].tolist()})
        if "nifti" in paths:
            with atomic_path(paths["nifti"]) as partial:
                write_nifti(labels, partial, scan.file, format_mask_checksum(labels.array))
            if isinstance(labels.grid, UnevenGrid):
                warnings.append(
                    "The NIfTI mask has one slice for each of the scan's. NIfTI cannot store "
                    "uneven spacing, so its header gives the mean. Take sizes from --findings."
                )
        for structure in self.structures if self.options.probabilities else ():
            # On a regular grid, the map is read and written a block of slices at a time.
            values: Any = result.probabilities[frozenset(structure.values)]
            is_regular = regularization.source.is_regular
            probability = regularization.resample_to_source(
                values if is_regular else np.asarray(values)
            )
            (path := paths[format_region_key(structure.values)]).parent.mkdir(exist_ok=True)
            with atomic_path(path) as partial:
                write_nifti(probability, partial, like=scan.file)
        for kind in ("rtstruct", "seg"):
            if kind in paths and series:
                dicom_arguments = (labels, self.structures, series, paths[kind], self.algorithm)
                warnings += write_dicom(kind, *dicom_arguments, model_version=self.model_version)
        if result.confidence is not None:
            confidence = regularization.resample_labels(
                regularization.resample_to_source(result.confidence).array
            )
            findings = measure_findings(
                regular, confidence.array, self.structures, series, labels.grid
            )
            header = [column.name for column in fields(Finding)]
            write_csv(paths["findings"], header, map(astuple, findings))
        if "overlay" in paths:
            with atomic_path(paths["overlay"]) as partial:
                image = scan.channels[0].to_ras()
                as_ct = is_ct(image.array, self.channel_name)
                partial.write_bytes(render_overlay_jpeg(image, regular.to_ras(), as_ct))
        return warnings


_DATASET_JSON_KEYS = ("channel_names", "labels", "regions_class_order", "colors", STRUCTURES_KEY)


def check_output_separate_from_inputs(
    cases: Sequence[Case], inputs: Sequence[Path], output: Path
) -> None:
    """Raise if a result in ``output`` could overwrite an input, or be read as one later."""
    output_directory = output.resolve()
    input_directories = {path.resolve() for path in inputs} | {
        p.resolve().parent for c in cases for p in c.files
    }
    if output_directory in input_directories or any(
        c.dicom and output_directory.is_relative_to(c.dicom.resolve()) for c in cases
    ):
        raise SunetppError(
            f"The output folder {output} lies among the scans. Choose a separate folder for -o."
        )


def ensure_dataset_json(path: Path, model: Model, overwrite: bool) -> None:
    """Write the labels to ``path`` for ``evaluate`` and ``export``, or verify the existing file.

    With ``overwrite``, an existing file gets the ``structures`` of ``model``.
    """
    dataset_json: Mapping[str, Any] = model.dataset_json
    if not path.exists():
        write_json(
            path, {key: dataset_json[key] for key in _DATASET_JSON_KEYS if key in dataset_json}
        )
    elif read_label_set(path).names != parse_label_set(dataset_json, model.path).names:
        raise SunetppError(f"{path} names other labels than this model's. Choose another -o.")
    elif overwrite and STRUCTURES_KEY in dataset_json:
        write_json(path, read_json(path) | {STRUCTURES_KEY: dataset_json[STRUCTURES_KEY]})
