"""Decides which labels are nested, and which each case has annotated. Both depend on all cases."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunet_sunetpp.dataset_conversion.dataset_files import list_case_files
from nnunet_sunetpp.dataset_conversion.outcome import Conversion
from nnunet_sunetpp.dataset_conversion.request import Request
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.volumes.nifti import read_nifti, write_nifti
from nnunet_sunetpp.storage.annotations import (
    mask_unannotated,
    record_annotations,
    select_annotated_labels,
)
from nnunet_sunetpp.storage.structures import STRUCTURES_KEY, build_structures_entry
from nnunet_sunetpp.utils.atomic import atomic_path


def list_annotated_labels(
    request: Request, unannotated: Collection[str], structures: Mapping[str, Any]
) -> list[str]:
    nested = {name: record.get("contains", ()) for name, record in structures.items()}
    return select_annotated_labels(request.label_values, unannotated, nested)


def resolve_annotations(
    conversion: Conversion,
    request: Request,
    staging_directory: Path | None,
    existing_structures: Mapping[str, Any],
) -> dict[str, Any]:
    """Mask the label file of each partial case, and return dataset.json's entry of structures.

    A case that has no usable label is refused.
    """
    evidence = [summary.evidence for summary in conversion.labelled.values()]
    names, defaults = request.label_names, request.preset.structures
    structures = build_structures_entry(names, evidence, defaults, existing_structures)
    for index, outcome in enumerate(conversion.outcomes):
        if not (summary := outcome.summary) or not summary.unannotated:
            continue
        annotated = list_annotated_labels(request, summary.unannotated, structures)
        files = (
            list_case_files(staging_directory, outcome.case, len(summary.signatures))
            if staging_directory
            else []
        )
        if annotated:
            summary = replace(summary, unannotated=[n for n in names if n not in annotated])
            conversion.outcomes[index] = replace(outcome, summary=summary)
            if files:
                _mask_label_file(files, request, annotated)
            continue
        error_message = (
            f"It lacks {', '.join(summary.unannotated)}, which leaves no label to train on: a "
            "structure counts as annotated only with those that lie inside it. If a structure is "
            "truly absent, name it with --allow-missing."
        )
        conversion.outcomes[index] = replace(outcome, summary=None, error_message=error_message)
        for path in files:
            path.unlink()
    return structures


def _mask_label_file(files: list[Path], request: Request, annotated: Collection[str]) -> None:
    *images, mask = (read_nifti(path, warnings=[]) for path in files)
    arrays = (image.array for image in images)
    array = mask_unannotated(mask.array, arrays, request.label_values, annotated)
    with atomic_path(files[-1]) as temporary_path:
        write_nifti(Volume(array, mask.grid), temporary_path, like=files[-1])


def describe_annotations(
    dataset_json: Mapping[str, Any], structures: Mapping[str, Any], conversion: Conversion
) -> dict[str, Any]:
    """Return ``dataset_json`` with ``structures``, and the annotated labels of each case."""
    annotated = {
        case: [name for name in conversion.label_names if name not in summary.unannotated]
        for case, summary in conversion.labelled.items()
    }
    entries = {STRUCTURES_KEY: structures} if structures else {}
    return record_annotations({**dataset_json, **entries}, annotated)
