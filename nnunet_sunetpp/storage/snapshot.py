"""The index of a data set: its cases and patients, and what has changed since an earlier state."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from scipy import ndimage

from nnunet_sunetpp.errors import SunetppError, format_truncated_list
from nnunet_sunetpp.imaging.scans.duplicates import (
    group_cases,
    iter_grouping_keys,
    select_distinctive_signatures,
)
from nnunet_sunetpp.nnunet_compat import (
    has_earlier_label_resampling,
    list_preprocessed_cases,
    load_case,
)
from nnunet_sunetpp.slice_stacking import configure_stacking
from nnunet_sunetpp.storage.annotations import get_output_labels
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.cohorts import Cohort
from nnunet_sunetpp.storage.contents import THREAD_COUNT, Content, read_contents
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.dataset_json import (
    get_channel_names,
    get_patient_ids,
    read_dataset_json,
)
from nnunet_sunetpp.storage.documents import read_json_or_empty
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.plans import detect_reader_class, find_reader_class
from nnunet_sunetpp.storage.records import DataState, Origin, describe_changed_files
from nnunet_sunetpp.storage.versions import (
    get_version_name,
    get_version_number,
    list_added_cases,
    list_cases_since,
)
from nnunet_sunetpp.utils.reporting import log

_CROPPED_SHAPE_KEY = "shape_after_cropping_and_before_resampling"


class Snapshot:
    """Reads the raw data, or only nnU-Net's copies of the masks if the raw data is missing.

    With a ``cohort``, its cases are the test cases, under their qualified names.
    """

    def __init__(self, dataset: Dataset, cohort: Cohort | None = None) -> None:
        self.dataset, self.cohort = dataset, cohort
        self.dataset_json = dataset.dataset_json
        self.cases, self.test_cases = dataset.list_training_files(), dataset.list_test_files()
        self.mask_copies = dataset.list_mask_copies()
        self._by_reader: dict[str, Self] = {}
        self._listed_patients = get_patient_ids(self.dataset_json)
        if cohort:
            self.test_cases = {cohort.qualify_name(c): files for c, files in cohort.cases.items()}
            for case, patient in get_patient_ids(cohort.dataset_json).items():
                self._listed_patients[cohort.qualify_name(case)] = cohort.qualify_name(patient)

    @cached_property
    def reader_class(self) -> Any:
        """The reader that the plans name, or else the one that nnU-Net's planner would choose."""
        plans_files = self.dataset.preprocessed.glob("*Plans*.json")
        for path in (self.dataset.get_plans_path("nnUNetPlans"), *sorted(plans_files)):
            if name := read_json_or_empty(path).get("image_reader_writer"):
                return find_reader_class(name)
        images = (image for case in self.cases.values() for image in case.images)
        example = next(iter((*images, *self.mask_copies.values())), None)
        return detect_reader_class(self.dataset_json, example)

    def get_reader_view(self, name: str) -> Self:
        """Return the snapshot for the reader class ``name``. Checksums depend on the reader."""
        if name == self.reader_class.__name__:
            return self
        if name not in self._by_reader:
            snapshot = self._by_reader[name] = copy(self)
            snapshot.reader_class = find_reader_class(name)
            for cached in ("contents", "state"):
                vars(snapshot).pop(cached, None)
        return self._by_reader[name]

    @cached_property
    def contents(self) -> dict[Path, Content]:
        all_cases = [*self.cases.values(), *self.dataset.list_test_files().values()]
        files = {image: False for case in all_cases for image in case.images}
        files |= {case.mask: True for case in self.cases.values()}
        files |= dict.fromkeys(self.mask_copies.values(), True)
        if not files:
            return {}
        reader, cache_directory = self.reader_class, self.dataset.preprocessed / ".sunetpp"
        contents = read_contents(files, reader, cache_directory / "contents.json")
        if self.cohort:
            files = {image: False for case in self.test_cases.values() for image in case.images}
            contents |= read_contents(
                files, reader, cache_directory / f"contents_{self.cohort.name}.json"
            )
        return contents

    @cached_property
    def state(self) -> DataState:
        cases: dict[str, dict] = {}
        for name, files in self.cases.items():
            cases[name] = {"mask": self.contents[files.mask].values}
            if files.images:
                cases[name]["image"] = " ".join(self.contents[f].values for f in files.images)
                cases[name]["signatures"] = self.get_signatures(name)
        return DataState(get_label_schema(self.dataset_json), cases)

    @property
    def version(self) -> int:
        return get_version_number(self.dataset_json)

    def restrict_split(
        self, training: Iterable[str], validation: Iterable[str], version: int
    ) -> tuple[list[str], list[str]]:
        """Return the cases of a fold that ``version`` can still train on and be validated on."""
        later, added = (f(self.dataset_json, version) for f in (list_cases_since, list_added_cases))
        training, name = list(training), get_version_name(version)
        if corrected := sorted((later - added).intersection(training)):
            if later.issuperset(training):
                raise SunetppError(f"Every training case of version {name} has been corrected.")
            names = format_truncated_list(corrected)
            log.warning("Version %s no longer trains on the corrected %s.", name, names)
        return [c for c in training if c not in later], [c for c in validation if c not in added]

    def get_held_out_view(self, name: str, cases: Iterable[str]) -> Self:
        """Return a snapshot whose test set, called ``name``, is the training cases ``cases``."""
        view = copy(self)
        view.contents, view.test_cases = self.contents, {case: self.cases[case] for case in cases}
        view.cohort = Cohort(name, self.dataset.raw, view.test_cases, self.dataset_json)
        return view

    def get_signatures(self, case: str) -> list[str]:
        files = self.cases.get(case) or self.test_cases.get(case)
        return [self.contents[image].signature for image in files.images] if files else []

    @cached_property
    def patients(self) -> dict[str, str]:
        """The patient ID of each case. Cases with the same scan get the same ID."""
        cases, listed = [*self.cases, *self.test_cases], self._listed_patients
        patient_ids = {case: listed.get(case, case) for case in cases}
        grouping_keys = [
            (case, f"patient {patient_id}") for case, patient_id in patient_ids.items()
        ]
        grouping_keys += iter_grouping_keys({case: self.get_signatures(case) for case in cases})
        return {
            case: patient_ids[first] for case, first in group_cases(cases, grouping_keys).items()
        }

    def find_leaks(
        self, training_cases: Iterable[str], held_out_cases: Iterable[str]
    ) -> dict[str, str]:
        """Map each of ``held_out_cases`` to one of ``training_cases`` of the same patient."""
        patients = self._listed_patients | self.patients
        case_by_patient = {patients.get(case, case): case for case in training_cases}
        return {
            case: case_by_patient[p]
            for case in held_out_cases
            if (p := patients.get(case, case)) in case_by_patient
        }

    def find_pretraining_leaks(self, origin: Origin, held_out_cases: Sequence[str]) -> list[str]:
        """Return the ``held_out_cases`` whose patient or scan ``origin`` was trained on."""
        origin_signatures = {
            signature for unique in (origin.cases or {}).values() for signature in unique
        }
        signatures_by_case = {
            case: self.get_signatures(case) for case in (*self.cases, *self.test_cases)
        }
        unique = select_distinctive_signatures(signatures_by_case)
        pretraining_cases = [
            c
            for c, signatures in signatures_by_case.items()
            if origin_signatures & unique[c]
            or (any(signatures) and origin_signatures >= {*signatures})
        ]
        pretraining_cases += list(origin.cases or ()) if origin.dataset == self.dataset.name else []
        return list(self.find_leaks(pretraining_cases, held_out_cases))

    def is_same_scan(self, case: str, other: str) -> bool:
        return case != other and bool(
            {*self.get_signatures(case)} & {*self.get_signatures(other)} - {""}
        )

    def check_test_set_overlap(self) -> None:
        """Raise ``SunetppError`` if a test case has the scan or patient of a training case."""
        if leaks := self.find_leaks(self.cases, self.test_cases):
            pairs = format_truncated_list([f"{case} (as {other})" for case, other in leaks.items()])
            raise SunetppError(
                f"The test set overlaps with the training data, which has the scan or the patient "
                f"of {pairs}. Remove these cases from the test set."
            )

    def check_patient_leakage(
        self, fold: int, training_cases: Iterable[str], held_out_cases: Iterable[str]
    ) -> None:
        for case, other in self.find_leaks(
            training_cases, [*held_out_cases, *self.test_cases]
        ).items():
            if self.is_same_scan(case, other):
                raise SunetppError(
                    f"{case} and {other} hold the same scan, so fold {fold} would be scored on a "
                    f"scan that it trained on. Remove one of them from {self.dataset.raw}."
                )
            raise SunetppError(
                f"Fold {fold} would train on the patient of {case}, and be scored on that case. "
                f"Correct {self.dataset.splits_file}, or the test set."
            )

    def find_changes_since_training(self, fold: Fold, checkpoint: Checkpoint) -> list[str]:
        view = self.get_reader_view(checkpoint.plans["image_reader_writer"])
        if state := fold.get_training_data_state(checkpoint):
            return view.list_unversioned_changes(state, checkpoint.dataset_json)
        # Earlier releases and other trainers recorded less: file checksums, and counts of voxels.
        digests = checkpoint.record.label_digests if checkpoint.record else {}
        counts = fold.read_reference_voxel_counts(self.dataset.file_extension)
        cases: dict[str, dict] = {case: {} for case in (*digests, *counts)}
        later_cases = list_cases_since(
            self.dataset_json, get_version_number(checkpoint.dataset_json)
        )
        changed_masks = [
            (case, "mask")
            for case in sorted(cases.keys() & self.cases.keys() - later_cases)
            if not view._has_matching_mask(case, digests.get(case), counts.get(case, {}))
        ]
        state = DataState(get_label_schema(checkpoint.dataset_json), cases)
        changes = view.list_unversioned_changes(state, checkpoint.dataset_json, is_partial=True)
        return changes + describe_changed_files(changed_masks)

    def list_unversioned_changes(
        self, state: DataState, dataset_json: Mapping[str, Any], is_partial: bool = False
    ) -> list[str]:
        """Describe the changes since ``state`` that no version after ``dataset_json`` records."""
        later_cases = list_cases_since(self.dataset_json, get_version_number(dataset_json))
        if not later_cases:
            return state.list_changes(self.state, is_partial)
        # A version with the first partial case declares the ignore label.
        stored, current = (
            DataState(
                get_label_schema({**entries, "labels": get_output_labels(entries["labels"])}),
                {case: record for case, record in cases.items() if case not in later_cases},
            )
            for entries, cases in (
                (dataset_json, state.cases),
                (self.dataset_json, self.state.cases),
            )
        )
        return state.known_changes + stored.list_changes(current, is_partial)

    def _has_matching_mask(self, case: str, digest: str | None, counts: Mapping[str, int]) -> bool:
        mask = self.contents[self.cases[case].mask]
        mask_copy = self.contents[self.mask_copies.get(case, self.cases[case].mask)]
        is_same_file = digest == mask.file or (digest, mask.values) == (
            mask_copy.file,
            mask_copy.values,
        )
        return (is_same_file or not digest) and all(
            count
            == sum(mask.labels.get(v, {}).get("voxels", 0) for v in re.findall(r"\d+", region))
            for region, count in counts.items()
        )

    def find_preprocessing_changes(self, plans_and_names: Collection[tuple[str, str]]) -> list[str]:
        """Check the configurations in ``plans_and_names``, and all others with a sources file."""
        preprocessed = list(iter_preprocessed_directories(self.dataset))
        selected = {
            directory: (plans, name)
            for directory, plans, name in preprocessed
            if (plans.plans_name, name) in plans_and_names or get_sources_path(directory).exists()
        }
        # The plans are derived from the data, so checking any one directory detects outdated plans.
        checks = list(selected.values()) or [(plans, name) for _, plans, name in preprocessed[:1]]
        change_lists = (self.list_changes_since_preprocessing(*check) for check in checks)
        return self.list_changes_since_copying() or next(filter(None, change_lists), [])

    def list_changes_since_preprocessing(self, plans: PlansManager, name: str) -> list[str]:
        """Describe the changes to the data since the configuration ``name`` was preprocessed.

        nnU-Net's own commands record no sources. In that case, each case is preprocessed again in
        memory and compared, and the sources are recorded if they match.
        """
        view = self.get_reader_view(plans.plans["image_reader_writer"])
        directory = self.dataset.preprocessed / plans.get_configuration(name).data_identifier
        cases, sources_path = list_preprocessed_cases(directory), get_sources_path(directory)
        if (changes := view.list_changes_since_copying()) or not cases:
            return changes
        with ExitStack() as stack:
            with suppress(OSError):  # The directory may be read-only.
                sources_path.parent.mkdir(exist_ok=True)
                stack.enter_context(FileLock(sources_path.with_suffix(".lock")))
            recorded = DataState.load(sources_path)
            changes = (recorded or DataState({}, {c: {} for c in cases})).list_changes(view.state)
            if recorded or changes or not self.cases[cases[0]].images:
                return changes
            if not (changes := self._compare_preprocessed_cases(plans, name, directory)):
                with suppress(OSError, SunetppError):
                    view.state.save(sources_path)
            return changes

    def list_changes_since_copying(self) -> list[str]:
        """Compare the data with nnU-Net's copies of dataset.json and the masks."""
        copy_path = self.dataset.preprocessed / "dataset.json"
        label_schema = get_label_schema(read_dataset_json(copy_path)) if copy_path.exists() else {}
        masks = {c: {"mask": self.contents[path].values} for c, path in self.mask_copies.items()}
        return DataState(label_schema, masks).list_changes(self.state, is_partial=not masks)

    def _compare_preprocessed_cases(
        self, plans: PlansManager, name: str, directory: Path
    ) -> list[str]:
        entry = plans.get_configuration(name).configuration
        configuration = ConfigurationManager(configure_stacking(entry, 1))
        preprocessor = configuration.preprocessor_class
        dataset_class = infer_dataset_class(str(directory))

        def find_changed_file(case: str) -> str | None:
            files = self.cases[case]
            sources = (list(map(str, files.images)), str(files.mask))
            image, mask, properties = preprocessor(verbose=False).run_case(
                *sources, plans, configuration, self.dataset_json
            )
            old_image, old_mask, old_properties = load_case(
                dataset_class(str(directory), [case]), case
            )
            is_same = (
                image.shape == old_image.shape
                and np.allclose(properties["spacing"], old_properties["spacing"])
                and np.allclose(image, old_image[:], atol=1e-3, equal_nan=True)
            )
            if not is_same:
                return "image"
            # Another library version may break a tie between two labels differently.
            differs = mask.clip(0) != old_mask[:].clip(0)
            is_resampled = mask.shape[1:] != tuple(properties[_CROPPED_SHAPE_KEY])
            if is_resampled and has_earlier_label_resampling(old_properties):
                differs &= ndimage.morphological_gradient(mask.clip(0), (1, 3, 3, 3)) == 0
            return "mask" if np.count_nonzero(differs) > 1e-4 * np.count_nonzero(mask > 0) else None

        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            kinds = pool.map(find_changed_file, self.cases)
            return describe_changed_files(list(zip(self.cases, kinds, strict=True)))


def get_label_schema(dataset_json: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of ``dataset_json`` that define the labels and the channels."""
    order = dataset_json.get("regions_class_order")
    labels = [
        [n, list(v) if isinstance(v, tuple) else v] for n, v in dataset_json["labels"].items()
    ]
    return {
        # Later regions overwrite earlier ones, so their order is significant.
        "labels": [labels, order] if order else sorted(labels),
        "channel names": get_channel_names(dataset_json),
        "image reader": dataset_json.get("overwrite_image_reader_writer"),
    }


def get_sources_path(directory: Path) -> Path:
    """It is in a subdirectory, since nnU-Net allows no extra files. Preprocessing deletes it."""
    return directory / ".sunetpp" / "sources.json"


def read_stored_plans(dataset: Dataset) -> dict[Path, PlansManager]:
    files = {path: read_json_or_empty(path) for path in sorted(dataset.preprocessed.glob("*.json"))}
    return {path: PlansManager(plans) for path, plans in files.items() if "configurations" in plans}


def iter_preprocessed_directories(dataset: Dataset) -> Iterator[tuple[Path, PlansManager, str]]:
    """Yield each existing preprocessed directory, once for each configuration that uses it."""
    for plans in read_stored_plans(dataset).values():
        for name in plans.available_configurations:
            directory = dataset.preprocessed / plans.get_configuration(name).data_identifier
            if directory.parent == dataset.preprocessed and list_preprocessed_cases(directory):
                yield directory, plans, name
