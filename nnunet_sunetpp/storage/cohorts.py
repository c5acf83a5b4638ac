"""Reads external test sets, and maintains a data set's registry of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.dataset import CaseFiles, Dataset
from nnunet_sunetpp.storage.dataset_json import (
    get_channel_names,
    get_channel_record,
    infer_pet_unit,
    read_dataset_json,
)
from nnunet_sunetpp.storage.documents import (
    check_format,
    make_corrupt_file_error,
    read_json,
    read_json_or_empty,
)
from nnunet_sunetpp.storage.label_sets import format_region_key, read_label_set
from nnunet_sunetpp.utils.atomic import write_json

REGISTRY_FILE = "sunetpp_test_sets.json"
_REGISTRY_FORMAT = 1
# The name is used in directory names and tables.
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
_SPLIT_SUFFIXES = ("", "Tr", "Ts")


@dataclass(frozen=True)
class Cohort:
    """An external test set. ``dataset_json`` is empty if its directory has no dataset.json."""

    name: str
    folder: Path
    cases: dict[str, CaseFiles]
    dataset_json: dict[str, Any]

    @classmethod
    def read(cls, name: str, directory: str | Path, dataset: Dataset) -> Self:
        """Read a test set, which must have the channels, labels and file type of ``dataset``."""
        if not _NAME_PATTERN.fullmatch(name):
            raise SunetppError(
                f"{name!r} cannot be the name of a test set. Use up to 40 letters from A to Z, "
                f"digits, - and _, as in --test-set hospital-b=DIR."
            )
        directory, cases = Path(directory).expanduser().absolute(), dict[str, CaseFiles]()
        has_dataset_json = (file := directory / "dataset.json").exists()
        if has_dataset_json:
            _validate_label_schema(file, dataset)
            _validate_pet_units(file, dataset)
        for split_suffix in _SPLIT_SUFFIXES:
            split_cases = dataset.list_labelled_files(directory, split_suffix)
            if duplicates := sorted(split_cases.keys() & cases.keys()):
                raise SunetppError(f"{directory} has two cases named {duplicates[0]}. Rename one.")
            cases |= split_cases
        if not cases:
            raise SunetppError(
                f"{directory} is not a test set: it has no mask such as "
                f"labels/CASE{dataset.file_extension}, with its scan in "
                f"images/CASE_0000{dataset.file_extension}. The directories may also be called "
                f"labelsTs and imagesTs, or labelsTr and imagesTr, as sunetpp convert writes them."
            )
        return cls(name, directory, cases, read_dataset_json(file) if has_dataset_json else {})

    def qualify_name(self, case: str) -> str:
        """Prefix ``case`` with the test set's name, since a training case may have that name."""
        return f"{self.name}/{case}"


def read_cohorts(directories: Mapping[str, str | Path], dataset: Dataset) -> list[Cohort]:
    if len({name.lower() for name in directories}) < len(directories):
        raise SunetppError("Two test sets have names that differ only in capitals. Rename one.")
    return [Cohort.read(name, directory, dataset) for name, directory in directories.items()]


def read_registered_cohorts(dataset: Dataset) -> dict[str, str]:
    """Return the directory of each registered test set, by name."""
    if not (path := dataset.results / REGISTRY_FILE).exists():
        return {}
    stored = read_json(path)
    check_format(stored.get("format"), _REGISTRY_FORMAT, path)
    directories = stored.get("test_sets")
    if not isinstance(directories, dict) or not all(
        isinstance(f, str) for f in directories.values()
    ):
        raise make_corrupt_file_error(path, 'its entry "test_sets" must map names to directories')
    return directories


def register_cohorts(dataset: Dataset, cohorts: Sequence[Cohort]) -> None:
    registered, names = (
        read_registered_cohorts(dataset),
        {cohort.name.lower() for cohort in cohorts},
    )
    directories = {
        name: directory for name, directory in registered.items() if name.lower() not in names
    }
    directories |= {cohort.name: str(cohort.folder) for cohort in cohorts}
    if directories != registered:
        dataset.results.mkdir(parents=True, exist_ok=True)
        write_json(
            dataset.results / REGISTRY_FILE, {"format": _REGISTRY_FORMAT, "test_sets": directories}
        )


def _validate_label_schema(file: Path, dataset: Dataset) -> None:
    cohort_schema, training_schema = (
        _read_label_schema(path) for path in (file, dataset.dataset_json_file)
    )
    for key, expected in training_schema.items():
        if cohort_schema.get(key, expected) != expected:
            raise SunetppError(
                f"The test set has the {key} {cohort_schema[key]}, but {dataset.name} has "
                f"{expected}. Convert it with the same {key}. If only the spelling differs, "
                f"correct {file}."
            )


def _validate_pet_units(file: Path, dataset: Dataset) -> None:
    """``file`` is the dataset.json of a test set."""
    cohort_json, training_json = read_dataset_json(file), dataset.dataset_json
    fingerprint = read_json_or_empty(dataset.preprocessed / "dataset_fingerprint.json")
    statistics = fingerprint.get("foreground_intensity_properties_per_channel", {})
    for channel, name in enumerate(get_channel_names(training_json)):
        unit = get_channel_record(cohort_json, "pet_units", channel)
        foreground = statistics.get(str(channel), {})
        if not unit or not (foreground or get_channel_record(training_json, "pet_units", channel)):
            continue
        expects_suv = infer_pet_unit(training_json, channel, foreground) == "SUV"
        if expects_suv != (unit == "SUV"):
            raise SunetppError(
                f"The PET channel {name} is in SUV in only one of {file.parent} and "
                f"{dataset.name}. Convert the test set {'without' if expects_suv else 'with'} "
                f"--keep-pet-units."
            )


def _read_label_schema(file: Path) -> dict[str, str]:
    dataset_json, labels = read_dataset_json(file), read_label_set(file)
    assignments = (
        f"{name} = {format_region_key(region)}" for region, name in sorted(labels.names.items())
    )
    schema = {"labels": ", ".join(assignments)}
    if dataset_json.keys() & {"channel_names", "modality"}:
        schema["channels"] = ", ".join(get_channel_names(dataset_json))
    return {key: text.casefold() for key, text in schema.items()}
