"""Gives added cases their names, patients and folds, and commits them as a new version."""

import re
import shutil
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_sunetpp.dataset_conversion import source_table, spacing_imputation
from nnunet_sunetpp.dataset_conversion.annotated_labels import (
    describe_annotations,
    resolve_annotations,
)
from nnunet_sunetpp.dataset_conversion.dataset_files import list_case_files, move_case
from nnunet_sunetpp.dataset_conversion.outcome import Conversion
from nnunet_sunetpp.dataset_conversion.record import get_record_path
from nnunet_sunetpp.dataset_conversion.splits import (
    Split,
    compile_patient_pattern,
    group_patients,
    select_patient_ids,
)
from nnunet_sunetpp.dataset_conversion.stored_dataset import REPLACED_DIRECTORY, StoredDataset
from nnunet_sunetpp.dataset_conversion.summary_page import render_summary_page
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.dataset_json import get_patient_ids
from nnunet_sunetpp.storage.journal import commit_journal, lock_preprocessed
from nnunet_sunetpp.storage.splits import SPLITS_FILE, Splits, extend_splits, read_splits
from nnunet_sunetpp.storage.versions import add_version, get_version_name
from nnunet_sunetpp.utils.atomic import write_json, write_text
from nnunet_sunetpp.utils.reporting import Progress


@dataclass
class Addition:
    """``staging_directory`` holds the converted cases, and is ``None`` in a dry run."""

    stored: StoredDataset
    conversion: Conversion
    staging_directory: Path | None
    _structures: dict[str, Any] = field(default_factory=dict)
    _splits: Splits = field(default_factory=list)
    _temporary_names: dict[str, str] = field(default_factory=dict)
    _median_spacing_mm: np.ndarray | None = None

    def assign_cases(self) -> None:
        """Complete ``conversion`` and the record, without changing the data set."""
        conversion, stored = self.conversion, self.stored
        outcomes = conversion.outcomes
        conversion.outcomes = [o for o in outcomes if o.status != "unchanged"]
        conversion.unchanged = [
            replace(o, case=o.stored_case) for o in outcomes if o.status == "unchanged"
        ]
        conversion.warnings += [
            f"{outcome.case} has a new RTSTRUCT or SEG that was not used. If it is a correction, "
            "choose it with --annotation."
            for outcome in conversion.unchanged
            if outcome.summary
            and any(
                not is_used and digest not in stored.record.annotation_versions
                for digest, is_used in outcome.summary.annotation_usage.items()
            )
        ]
        self._refuse_competing_corrections()
        self._structures = resolve_annotations(
            conversion, stored.request, self.staging_directory, stored.structures
        )
        self._assign_names()
        conversion.channel_names = stored.channel_names
        conversion.version = stored.record.version = stored.record.version + bool(
            conversion.summaries
        )
        old_cases = list(stored.record.cases)
        stored.record.register_outcomes([*conversion.unchanged, *conversion.outcomes])
        new_cases = [case for case in conversion.labelled if case not in old_cases]
        self._splits = read_splits(stored.directory / SPLITS_FILE)
        conversion.patients = get_patient_ids(stored.dataset_json)
        if new_cases:
            self._assign_patients(old_cases, new_cases)
        self._assign_partitions(old_cases, new_cases)
        if not all(summary.spacing_is_known for summary in conversion.summaries.values()):
            self._median_spacing_mm = self._read_median_spacing(old_cases)
            conversion.warnings += spacing_imputation.build_spacing_warnings(
                conversion, self._median_spacing_mm
            )

    def _refuse_competing_corrections(self) -> None:
        outcomes = self.conversion.outcomes
        counts = Counter(outcome.stored_case for outcome in outcomes)
        for index, outcome in enumerate(outcomes):
            if (case := outcome.stored_case) and counts[case] > 1:
                names = " and ".join(o.source.name for o in outcomes if o.stored_case == case)
                error_message = f"{names} are each a correction of {case}. Remove all but one."
                outcomes[index] = replace(outcome, summary=None, error_message=error_message)
                for path in self._list_staged_files(outcome.case):
                    path.unlink()

    def _assign_names(self) -> None:
        """A new case gets the next number, or in LiTS the number of its file if that is unused."""
        outcomes, key = self.conversion.outcomes, self.stored.request.preset.key
        used_names = {*self.stored.record.cases, *get_patient_ids(self.stored.dataset_json)}
        listed_names = (row["case"] for row in self.stored.rows)
        number = _find_max_number([*used_names, *(n for n in listed_names if n.startswith(key))])
        if key == "lits":
            number = max([number, *(outcome.source.number for outcome in outcomes)])
        for index, outcome in enumerate(outcomes):
            if not outcome.summary:
                continue
            prefix = f"{key}{'_test' * outcome.source.is_unlabelled_test}"
            name = f"{prefix}_{outcome.source.number:03}"
            if not outcome.stored_case and (key != "lits" or name in used_names):
                number += 1
                name = f"{prefix}_{number:03}"
            outcomes[index] = replace(outcome, case=outcome.stored_case or name)
            self._temporary_names[outcomes[index].case] = outcome.case

    def _assign_patients(self, old_cases: list[str], new_cases: list[str]) -> None:
        """Existing cases keep their pseudonyms, which a returning patient's new cases share."""
        conversion, records = self.conversion, self.stored.record.cases
        patients = conversion.patients
        cases = [*(case for case in old_cases if case in patients), *new_cases]
        # Exports are often named after the patient ID, so the name stands in for an unknown ID.
        unknown = [case for case in cases if records[case].patient_id is None]
        ids = {case: records[case].patient_id or "" for case in cases}
        ids |= {case: records[case].source_name for case in unknown}
        old_ids = select_patient_ids({c: ids[c] for c in cases if c not in new_cases}, [])
        if not old_ids and len({patients[case] for case in cases if case in patients}) > 1:
            ids = {case: ids[case] for case in new_cases}  # An anonymiser gave all of them one ID.
        keys = [(case, f"patient {patients[case]}") for case in cases if case in patients]
        keys += self._list_reused_name_keys(cases, new_cases, select_patient_ids(ids, []), unknown)
        pattern = compile_patient_pattern(self.stored.request.options.patient_pattern)
        names = {case: records[case].source_name for case in cases}
        warnings: list[str] = []
        signatures = {case: records[case].signatures for case in cases}
        groups = group_patients(names, ids, signatures, pattern, warnings, keys)
        conversion.warnings += [w for w in warnings if w.partition(" ")[0] not in patients]
        if unknown:
            conversion.warnings.append(
                f"The patient IDs of {len(unknown)} earlier cases are unknown, because their "
                "sources are gone. Those patients are recognised only by source name or scan."
            )
        partitions = {c: f"fold {i}" for i, s in enumerate(self._splits) for c in s["val"]}
        partitions |= dict.fromkeys(self.stored.test_cases, "the test set")
        number = _find_max_number(list(patients.values()))
        for case in new_cases:
            relatives = [c for c in cases if c in patients and groups[c] == groups[case]]
            if len(found := {partitions[c]: c for c in relatives if c in partitions}) > 1:
                locations = " and ".join(f"{c} in {partition}" for partition, c in found.items())
                raise SunetppError(
                    f"{names[case]} belongs to the patient of both {locations}, so it cannot join "
                    "either without a leak. Check its patient ID, or remove it from the source."
                )
            number += not relatives
            patients[case] = patients[relatives[0]] if relatives else f"patient_{number:03}"

    def _list_reused_name_keys(
        self, cases: list[str], new_cases: list[str], ids: dict[str, str], unknown: list[str]
    ) -> list[tuple[str, str]]:
        """A source name with a new scan is the same patient, unless the patient IDs differ."""
        records, keys = self.stored.record.cases, []
        for case in new_cases:
            for other in cases[: -len(new_cases)]:
                if records[other].source_name == records[case].source_name and (
                    other in unknown or len({ids.get(case), ids.get(other)} - {None}) < 2
                ):
                    keys += [(case, f"source {case}"), (other, f"source {case}")]
                    self.conversion.warnings.append(
                        f"{case} has the source name of {other} but another scan, so it is a new "
                        "case of the same patient."
                    )
        return keys

    def _assign_partitions(self, old_cases: list[str], new_cases: list[str]) -> None:
        conversion, stored = self.conversion, self.stored
        patients = conversion.patients
        old_patients = {patients[case] for case in old_cases if case in patients}
        test_patients = {patients[case] for case in stored.test_cases if case in patients}
        new_patients = sorted({patients[case] for case in new_cases} - old_patients)
        fraction = stored.given.test_fraction
        if fraction is not None and fraction != stored.record.options.test_fraction:
            test_count = round(fraction * len(new_patients))
        else:
            if (fraction := stored.record.options.test_fraction) is None:
                fraction = len(test_patients) / max(1, len(old_patients))
            patient_count = len(old_patients) + len(new_patients)
            test_count = max(0, round(fraction * patient_count) - len(test_patients))
        rng = np.random.default_rng([stored.request.options.seed, conversion.version])
        test_patients |= {*rng.permutation(new_patients).tolist()[:test_count]}
        test_cases = {case for case in new_cases if patients[case] in test_patients}
        test_cases |= stored.test_cases | (conversion.summaries.keys() - conversion.labelled.keys())
        added = [case for case in new_cases if case not in test_cases]
        self._splits = extend_splits(self._splits, added, patients)
        folds = [split["val"] for split in self._splits]
        training_cases = [case for case in (*old_cases, *added) if case not in test_cases]
        conversion.split = Split(folds or [training_cases], sorted(test_cases))

    def _read_median_spacing(self, old_cases: list[str]) -> np.ndarray | None:
        excluded = {*self.stored.test_cases, *self.stored.unknown_spacing_cases}
        spacings_mm = [self.stored.read_spacing(case) for case in old_cases if case not in excluded]
        return np.median(spacings_mm, axis=0) if spacings_mm else None

    def _list_staged_files(self, case: str) -> list[Path]:
        directory, channel_count = self.staging_directory, len(self.stored.channel_names)
        return list_case_files(directory, case, channel_count) if directory else []

    def commit(self, root: Path, progress: Progress | None) -> None:
        """Move the staged files, which mirror nnUNet_raw in ``root``, and then preprocess them."""
        conversion, directory = self.conversion, self.stored.directory
        if conversion.summaries:
            self._stage_version(root / directory.name)
        if conversion.outcomes:
            source_table.stage_updated_table(conversion, self.stored.rows, root)
        self.stored.record.save(get_record_path(root / directory.name))
        dataset = Dataset.from_name(directory.name)
        if not (dataset.preprocessed / "dataset.json").exists():
            commit_journal(root, directory)
            return
        # Imported lazily, since importing nnU-Net takes seconds.
        from nnunet_sunetpp.storage.incremental import check_no_training, update_preprocessed

        with lock_preprocessed(dataset.preprocessed):
            if conversion.summaries:
                check_no_training(dataset)
            commit_journal(root, directory)
            update_preprocessed(dataset, progress)

    def _stage_version(self, staging_directory: Path) -> None:
        conversion, stored = self.conversion, self.stored
        for case, temporary_name in self._temporary_names.items():
            files = self._list_staged_files(temporary_name)
            move_case(files, temporary_name, case, is_test=case in conversion.split.test)
        spacing_imputation.impute_spacing(staging_directory, conversion, self._median_spacing_mm)
        files_by_status: dict[str, dict[str, list[Path]]] = {"new": {}, "corrected": {}}
        for outcome in (outcome for outcome in conversion.outcomes if outcome.summary):
            files_by_status[outcome.status][outcome.case] = self._list_staged_files(outcome.case)
        archive = staging_directory / REPLACED_DIRECTORY / get_version_name(conversion.version - 1)
        for path in (path for files in files_by_status["corrected"].values() for path in files):
            relative_path = path.relative_to(staging_directory)
            if path.read_bytes() != (stored.directory / relative_path).read_bytes():
                (archive / relative_path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(stored.directory / relative_path, archive / relative_path)
        unknown_spacing = dict.fromkeys(stored.unknown_spacing_cases, True)
        unknown_spacing |= {c: not s.spacing_is_known for c, s in conversion.summaries.items()}
        entry = stored.dataset_json["sunetpp"] | {
            "patients": conversion.patients,
            "unknown_spacing": [case for case, is_unknown in unknown_spacing.items() if is_unknown],
        }
        training_count = len(stored.record.cases) - len(conversion.split.test)
        dataset_json = stored.dataset_json | {"numTraining": training_count, "sunetpp": entry}
        dataset_json = describe_annotations(dataset_json, self._structures, conversion)
        dataset_json = add_version(dataset_json, *files_by_status.values())
        write_json(staging_directory / "dataset.json", dataset_json)
        if self._splits:
            write_json(staging_directory / SPLITS_FILE, self._splits)
        write_text(staging_directory / conversion.page.name, render_summary_page(conversion))


def _find_max_number(names: list[str]) -> int:
    return max((int(m[0]) for name in names if (m := re.search(r"\d+$", name))), default=0)
