"""Infers the record of a data set that has none, from its dataset.json and its source table."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import Any

from nnunet_sunetpp.dataset_conversion.labels import Label
from nnunet_sunetpp.dataset_conversion.record import ConversionRecord
from nnunet_sunetpp.dataset_conversion.request import Options, Preset
from nnunet_sunetpp.dataset_conversion.source_table import Row
from nnunet_sunetpp.dataset_conversion.splits import group_patients
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.files import is_dicom, read_dataset, wrap_read_errors
from nnunet_sunetpp.storage.annotations import get_annotated_labels, get_output_labels
from nnunet_sunetpp.storage.dataset_json import get_channel_names
from nnunet_sunetpp.storage.documents import compute_file_digest


def recover_record(
    dataset_json: Mapping[str, Any], rows: Sequence[Row], preset: Preset, given: Options
) -> ConversionRecord:
    """Return a record without cases. ``given`` supplies what the stored files do not say."""
    entry, values = dataset_json["sunetpp"], get_output_labels(dataset_json["labels"])
    names = sorted(values.keys() - {"background"}, key=values.__getitem__)
    rows = [row for row in rows if not row["refusal"]]
    choices = [choice for row in rows for choice in row["choices"].split("; ")]
    rois = {name: _list_used_rois(name, choices, preset) for name in names}
    has_preset_labels = names == [label.name for label in preset.labels] and all(
        _fits_preset(label, rois[label.name], given) for label in preset.labels
    )
    labels = {} if has_preset_labels else {n: rois[n] or given.labels.get(n, ()) for n in names}
    channel_names = get_channel_names(dataset_json)
    has_channel_option = len(channel_names) > 1 or (
        not re.fullmatch(r"((CT|MRI|PET|NM|US)( and )?)+", channel_names[0])
    )
    channels = {n: given.channels.get(n, ()) for n in channel_names if has_channel_option}
    required = [f"--label {quote(f'{n}=ROI')}" for n in labels if not labels[n]]
    required += [f"--channel {quote(f'{n}=PATTERN')}" for n in channels if not channels[n]]
    if required:
        raise SunetppError(
            "This data set has no record of its options, so give these once, with the values that "
            f"it was made with: {' '.join(required)}"
        )
    unused = [choice for choice in choices if choice.startswith(("ignored: ", "not used: "))]
    pet_units = entry.get("pet_units", ["stored"])  # Earlier releases wrote stored values.
    options = Options(
        labels=labels,
        ignore_rois=sorted({roi for choice in unused for roi in re.findall('"(.*?)"', choice)}),
        allow_missing=[n for n in names if any(f"{n} is missing" in r["repairs"] for r in rows)],
        channels=channels,
        keep_pet_units="stored" in pet_units or (given.keep_pet_units and "SUV" not in pet_units),
        seed=entry.get("seed", 0),
        partial=bool(get_annotated_labels(dataset_json)),
    )
    used_files = [
        key
        for row in rows
        for file_list in re.findall("(?:^|; )from: ([^;]*)", row["choices"])
        for name in file_list.split(", ")
        for key in (f"{row['source']}/{name}", _read_annotation_digest(Path(row["path"], name)))
        if key
    ]
    is_recovered = not given.labels.keys() >= {*names}
    versions = dict.fromkeys(used_files, 1)
    return ConversionRecord(options, annotation_versions=versions, is_recovered=is_recovered)


def check_patient_pattern(record: ConversionRecord, patients: Mapping[str, str]) -> None:
    """Raise if ``record`` lacks a pattern, and only one explains the pseudonyms in ``patients``."""
    if record.options.patient_pattern:
        return
    cases = {c: r for c, r in record.cases.items() if c in patients and r.patient_id is not None}
    names = {case: r.source_name for case, r in cases.items()}
    ids = {case: r.patient_id or "" for case, r in cases.items()}
    signatures = {case: r.signatures for case, r in cases.items()}
    name_keys = [(case, f"source {name}") for case, name in names.items()]
    groups = group_patients(names, ids, signatures, None, [], name_keys)
    first_case_by_patient: dict[str, str] = {}
    for case in cases:
        if groups[first := first_case_by_patient.setdefault(patients[case], case)] != groups[case]:
            raise SunetppError(
                f"{first} and {case} are one patient, but share no patient ID or scan. Give the "
                "--patient-pattern that the data set was made with once, so that a returning "
                "patient joins their own fold. If there was none, give --patient-pattern '.+'."
            )


def _read_annotation_digest(path: Path) -> str:
    """Return an empty string unless ``path`` is still there, and is a DICOM file."""
    with suppress(OSError):
        return compute_file_digest(path) if is_dicom(path) else ""
    return ""


def _list_used_rois(name: str, choices: Sequence[str], preset: Preset) -> list[str]:
    """Parse ``name <- value 1 + 2`` and ``name <- "A" + "B"``. Lesions occur independently."""
    rois: list[str] = []
    for choice in dict.fromkeys(choices):
        if (source := choice.removeprefix(f"{name} <- ")) != choice:
            parts = re.findall(r"\d+" if source.startswith("value ") else '"(.*?)"', source)
            rois += parts if preset.has_lesions else ["+".join(parts)]
    return list(dict.fromkeys(rois))


def _fits_preset(label: Label, used_rois: Sequence[str], given: Options) -> bool:
    rois = used_rois or given.labels.get(label.name, ())
    return all(roi == str(label.value) or label.has_name(roi) for roi in rois)


def read_patient_id(source_path: Path) -> str | None:
    """Return the ID in the first DICOM file at ``source_path``, or ``None`` if that is gone."""
    with suppress(OSError, SunetppError), wrap_read_errors(source_path):
        paths = source_path.rglob("*") if source_path.is_dir() else [source_path]
        files = (path for path in paths if not path.is_dir() and is_dicom(path))
        patient_ids = (str(read_dataset(path).get("PatientID") or "").strip() for path in files)
        return next(filter(None, patient_ids), "")
    return None
