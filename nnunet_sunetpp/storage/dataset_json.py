"""Reads dataset.json and this package's entries in it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.modality import MAX_SUV, PetUnit
from nnunet_sunetpp.storage.documents import check_format, make_corrupt_file_error, read_json

DATASET_FORMAT = 1
READER_KEY = "overwrite_image_reader_writer"


def read_dataset_json(path: Path) -> dict[str, Any]:
    dataset_json = read_json(path)
    package_entry = dataset_json.get("sunetpp", {})
    if not isinstance(package_entry, dict):
        raise make_corrupt_file_error(path, 'its entry "sunetpp" must be a JSON object')
    # Users may add the entry by hand, to list their patients, and then it has no version.
    check_format(package_entry.get("format", 1), DATASET_FORMAT, path)
    if not isinstance(dataset_json.get("labels"), dict):
        raise make_corrupt_file_error(path, 'it has no entry "labels" with names and values')
    return dataset_json


def get_channel_names(dataset_json: Mapping[str, Any]) -> list[str]:
    names = dataset_json.get("channel_names") or dataset_json.get("modality")
    items = names.items() if isinstance(names, dict) else ()
    by_index = {int(k): name for k, name in items if str(k).isdecimal() and isinstance(name, str)}
    if not by_index or sorted(by_index) != list(range(len(items))):
        raise SunetppError(
            f"channel_names in dataset.json is {json.dumps(names)}. It must map each channel "
            f'index, from 0 upward, to a name, as in {{"0": "CT", "1": "SUV"}}.'
        )
    return [by_index[index] for index in sorted(by_index)]


def get_channel_record(dataset_json: Mapping[str, Any], key: str, channel: int) -> str:
    """Return the value for ``channel`` in the converter's list ``key``, or an empty string."""
    values = dataset_json.get("sunetpp", {}).get(key)
    return str(values[channel]) if isinstance(values, list) and channel < len(values) else ""


def infer_pet_unit(
    dataset_json: Mapping[str, Any], channel: int, foreground: Mapping[str, float]
) -> PetUnit:
    """Return the recorded unit of ``channel``, or infer it from ``foreground`` or its name."""
    if recorded := get_channel_record(dataset_json, "pet_units", channel):
        return "SUV" if recorded == "SUV" else "stored"
    if (upper_percentile := foreground.get("percentile_99_5")) is not None:
        return "SUV" if upper_percentile < MAX_SUV else "Bq/ml"
    return "SUV" if "suv" in get_channel_names(dataset_json)[channel].lower() else "stored"


def should_keep_orientations(dataset_json: Mapping[str, Any]) -> bool:
    """Return whether the user disabled the reorientation of cases with mixed orientations."""
    return dataset_json.get("sunetpp", {}).get("keep_orientations") is True


def get_patient_ids(dataset_json: Mapping[str, Any]) -> dict[str, str]:
    patient_ids = dataset_json.get("sunetpp", {}).get("patients", {})
    return {case: str(patient) for case, patient in patient_ids.items()}
