"""An existing converted data set, and the comparison of a source case with its cases.

A case is identified by its scan, since exports reuse and change directory names.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import Any, Self

import numpy as np

from nnunet_sunetpp.dataset_conversion import source_table
from nnunet_sunetpp.dataset_conversion.annotated_labels import list_annotated_labels
from nnunet_sunetpp.dataset_conversion.case_loading import LoadedCase
from nnunet_sunetpp.dataset_conversion.dataset_files import FILE_EXTENSION, list_case_files
from nnunet_sunetpp.dataset_conversion.outcome import CaseOutcome
from nnunet_sunetpp.dataset_conversion.record import CaseRecord, ConversionRecord, get_record_path
from nnunet_sunetpp.dataset_conversion.recovery import (
    check_patient_pattern,
    read_patient_id,
    recover_record,
)
from nnunet_sunetpp.dataset_conversion.request import Options, Preset, Request
from nnunet_sunetpp.dataset_conversion.spacing_imputation import apply_spacing
from nnunet_sunetpp.dataset_conversion.stored_options import merge_options
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.duplicates import compute_scan_signature
from nnunet_sunetpp.imaging.volumes.nifti import read_header, read_nifti
from nnunet_sunetpp.storage.annotations import get_annotated_labels, get_output_labels
from nnunet_sunetpp.storage.dataset_json import (
    get_channel_names,
    get_channel_record,
    get_patient_ids,
    read_dataset_json,
)
from nnunet_sunetpp.storage.structures import STRUCTURES_KEY, parse_structure_records
from nnunet_sunetpp.storage.versions import get_version_number

# Holds a directory for each version, with the files that the next version replaced.
REPLACED_DIRECTORY = "replaced"


@dataclass
class StoredDataset:
    """``given`` are the options of this run, and ``request`` includes the stored ones."""

    directory: Path
    dataset_json: dict[str, Any]
    rows: list[source_table.Row]
    record: ConversionRecord
    request: Request
    given: Options
    test_cases: set[str]

    @classmethod
    def read(cls, directory: Path, preset: Preset, given: Options) -> Self:
        path = directory / "dataset.json"
        dataset_json = read_dataset_json(path)
        if (kind := dataset_json.get("sunetpp", {}).get("source")) != preset.key:
            raise SunetppError(
                f"{directory} was converted as the kind {kind}, so type: sunetpp convert {kind}"
                if kind
                else f"--add needs a data set of sunetpp convert, which {directory} is not."
            )
        rows = source_table.read_rows(directory, given.overwrite)
        stored_record = ConversionRecord.load(get_record_path(directory))
        record = stored_record or recover_record(dataset_json, rows, preset, given)
        values = get_output_labels(dataset_json["labels"])
        structures = parse_structure_records(dataset_json, [*values.keys() - {"background"}], path)
        clinical_names = defaultdict(str, {name: s.name or name for name, s in structures.items()})
        request = merge_options(record, preset, given, clinical_names)
        if values != request.label_values:
            raise SunetppError(
                f'"labels" in {path} were edited. --add needs those that the data set was made '
                f"with: {request.label_values}."
            )
        test_cases = _list_cases(directory / "imagesTs")
        stored = cls(directory, dataset_json, rows, record, request, given, {*test_cases})
        stored._complete_record([*_list_cases(directory / "imagesTr"), *test_cases])
        if not stored_record:
            check_patient_pattern(record, get_patient_ids(dataset_json))
        return stored

    def _complete_record(self, cases: Iterable[str]) -> None:
        """Make the record list exactly ``cases``, reading the images of those that it lacks."""
        record, version = self.record, get_version_number(self.dataset_json)
        rows = {row["case"]: row for row in self.rows if not row["refusal"]}
        # The versions differ if the data set or the record was restored from a backup.
        known_cases, record.cases = record.cases if record.version == version else {}, {}
        record.version = version
        for case in cases:
            if case not in known_cases:
                images = self.list_files(case)[: len(self.channel_names)]
                row = rows.get(case)
                known_cases[case] = CaseRecord(
                    row["source"] if row else "",
                    read_patient_id(Path(row["path"])) if row and row["path"] else None,
                    [compute_scan_signature(read_nifti(path, []).array) for path in images],
                )
            record.cases[case] = known_cases[case]

    @cached_property
    def channel_names(self) -> list[str]:
        return get_channel_names(self.dataset_json)

    @property
    def structures(self) -> dict[str, Any]:
        return self.dataset_json.get(STRUCTURES_KEY, {})

    @property
    def unknown_spacing_cases(self) -> list[str]:
        return self.dataset_json["sunetpp"].get("unknown_spacing", [])

    @cached_property
    def _partial_cases(self) -> dict[str, list[str]]:
        return get_annotated_labels(self.dataset_json)

    @cached_property
    def _case_by_stamp(self) -> dict[str, str]:
        return {s: case for case, record in self.record.cases.items() for s in record.stamps}

    def list_files(self, case: str) -> list[Path]:
        return list_case_files(self.directory, case, len(self.channel_names))

    def read_spacing(self, case: str) -> np.ndarray:
        return read_header(self.list_files(case)[0])["pixdim"][1:4]

    def find_by_stamp(self, outcome: CaseOutcome) -> str | None:
        """Return the case whose source is unmodified, unless an option may change its result."""
        case, given = self._case_by_stamp.get(outcome.stamp), self.given
        may_gain_labels = case in self._partial_cases and (given.labels or given.allow_missing)
        return None if may_gain_labels or outcome.source.name in given.list_scoped_cases() else case

    def match_case(self, outcome: CaseOutcome, case: LoadedCase) -> CaseOutcome:
        """Return ``outcome`` with its status. ``case`` takes over what only the data set knows."""
        signatures = [compute_scan_signature(channel.array) for channel in case.channels]
        records = self.record.cases
        same_scan = [
            name
            for name, record in records.items()
            if record.signatures == signatures
            and (len(self.list_files(name)) > len(signatures)) == (case.labels is not None)
        ]
        same_name = [name for name in same_scan if records[name].source_name == outcome.source.name]
        if not (candidates := same_name or (same_scan if any(signatures) else [])):
            self._check_modalities(case)
            self._check_scoped_options(outcome.source.name)
            return outcome
        for name in candidates:
            if self._is_unchanged(name, outcome, case):
                return replace(outcome, stored_case=name, status="unchanged")
        if len(candidates) > 1:
            raise SunetppError(
                f"It has the scan of {' and '.join(candidates)}, so it could correct either. Give "
                f"it the source name of one, such as {quote(records[candidates[0]].source_name)}."
            )
        self._check_spacing(candidates[0], outcome.source.name, case)
        return replace(outcome, stored_case=candidates[0], status="corrected")

    def _check_scoped_options(self, source_name: str) -> None:
        """Raise if a new scan would inherit a stored option, since it reuses ``source_name``."""
        inherited = {*self.record.options.list_scoped_options(source_name)}
        inherited -= {*self.given.list_scoped_options(source_name)}
        if inherited and any(r.source_name == source_name for r in self.record.cases.values()):
            raise SunetppError(
                f"The data set's {min(inherited)} for {source_name} was given for another scan of "
                "that name. Rename this source, or give that option for it."
            )

    def _check_spacing(self, name: str, source_name: str, case: LoadedCase) -> None:
        """Raise if a correction would undo the ``--spacing`` of the case ``name``."""
        if source_name in self.given.spacings_mm or name in self.unknown_spacing_cases:
            return
        actual, expected = case.channels[0].grid.spacing_mm, self.read_spacing(name)
        if not np.allclose(actual, expected, rtol=1e-3):
            sizes = [" × ".join(f"{size:.4g}" for size in mm) for mm in (actual, expected)]
            raise SunetppError(
                f"Its spacing is {sizes[0]} mm, but the same scan in {name} has {sizes[1]} mm. "
                f"Give the true one with --spacing {quote(f'{source_name}=X,Y,Z')}."
            )

    def _check_modalities(self, case: LoadedCase) -> None:
        for index, (name, modality) in enumerate(
            zip(self.channel_names, case.channel_modalities, strict=True)
        ):
            expected = get_channel_record(self.dataset_json, "channel_modalities", index) or (
                modality if self.request.options.channels else name
            )
            if modality not in expected.split(" and "):
                raise SunetppError(
                    f"Its scan is {modality}, but channel {index} of the data set is {expected}."
                )

    def _is_unchanged(self, name: str, outcome: CaseOutcome, case: LoadedCase) -> bool:
        """Whether ``case`` equals the case ``name``, as it is or as it was before a correction."""
        files = self.list_files(name)
        volumes = [read_nifti(path, warnings=[]) for path in files]
        if not case.spacing_is_known:
            spacing_mm = volumes[0].grid.spacing_mm
            case.channels = [apply_spacing(channel, spacing_mm) for channel in case.channels]
            case.labels = case.labels and apply_spacing(case.labels, spacing_mm)
        has_same_images = all(map(_is_same_volume, case.channels, volumes))
        if case.labels is None:
            return has_same_images
        values, stored_labels = self.request.label_values, volumes[-1]
        stored_names = self._partial_cases.get(name, self.request.label_names)
        # A label that was annotated as absent stays so.
        absent = [n for n in stored_names if not (stored_labels.array == values[n]).any()]
        case.unannotated = [n for n in case.unannotated if n not in absent]
        names = list_annotated_labels(self.request, case.unannotated, self.structures)
        array = case.labels.array
        labels = Volume(array * np.isin(array, [values[n] for n in names]), case.labels.grid)

        def has_same_labels(stored: Volume) -> bool:
            without_ignore = stored.array * (stored.array < len(values))
            return _is_same_volume(labels, Volume(without_ignore, stored.grid))

        if has_same_labels(stored_labels):
            if {*names} <= {*stored_names} or not has_same_images:
                return has_same_images
        elif outcome.source.name not in self.given.list_scoped_cases():
            for path in self.directory.glob(f"{REPLACED_DIRECTORY}/*/labels*/{files[-1].name}"):
                if has_same_labels(read_nifti(path, warnings=[])):
                    outcome.choices.append(
                        f"not used: these are the contours of {path.parents[1].name}, which were "
                        f"corrected since. To restore them, name their file with --annotation "
                        f"{quote(f'{outcome.source.name}=FILE')}"
                    )
                    return True
        if lost := [n for n in stored_names if n not in names]:
            missing = ", ".join([n for n in lost if n in case.unannotated] or lost)
            raise SunetppError(
                f"It corrects {name}, but lacks {missing}, which {name} has. A correction "
                "replaces all contours of a case, so export them together."
            )
        if removed := [n for n in stored_names if n not in absent and values[n] not in array]:
            outcome.choices.append(f"removed by this correction: {', '.join(removed)}")
        return False


def _list_cases(image_directory: Path) -> list[str]:
    suffix = f"_0000{FILE_EXTENSION}"
    return sorted(path.name.removesuffix(suffix) for path in image_directory.glob(f"[!.]*{suffix}"))


def _is_same_volume(first: Volume, second: Volume) -> bool:
    return first.grid.matches(second.grid) and np.array_equal(first.array, second.array)
