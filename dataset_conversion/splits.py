"""Groups cases by patient, and splits the patients into seeded, stratified folds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.scans.duplicates import group_cases, iter_grouping_keys
from nnunet_sunetpp.imaging.scans.names import normalize_name

FOLD_COUNT = 5
_CASE_COUNT_WEIGHT = 3.0
_SWAP_ATTEMPTS_PER_PATIENT = 200


@dataclass(frozen=True)
class Split:
    """The validation cases of each fold, and the held-out test cases."""

    folds: list[list[str]]
    test: list[str]

    def to_nnunet_splits(self) -> list[dict[str, list[str]]]:
        all_cases = {case for fold in self.folds for case in fold}
        return [{"train": sorted(all_cases - set(fold)), "val": fold} for fold in self.folds]


def split_cases(
    label_volumes: Mapping[str, np.ndarray],
    patients: Mapping[str, str],
    test_fraction: float,
    seed: int,
) -> Split:
    """Split the cases by patient. Fewer than five training patients give fewer folds.

    ``label_volumes`` maps each case to the volume of each label. Patients are assigned to
    partitions at random. A random swap is then accepted if it reduces the squared deviation from
    the partitions' target fractions of the stratification features.
    """
    cases = list(label_volumes)
    _, patient_indices = np.unique([patients[case] for case in cases], return_inverse=True)
    patient_count = int(patient_indices.max()) + 1
    stratification_features = np.zeros(
        (
            patient_count,
            (
                case_features := _compute_stratification_features(
                    np.array(list(label_volumes.values()))
                )
            ).shape[1],
        )
    )
    np.add.at(stratification_features, patient_indices, case_features)

    test_count = min(
        max(round(patient_count * test_fraction), test_fraction > 0), patient_count - 1
    )
    fold_count = min(FOLD_COUNT, patient_count - test_count)
    rng = np.random.default_rng(seed)
    partition = rng.permutation(
        [*np.arange(patient_count - test_count) % fold_count, *[fold_count] * test_count]
    )
    target_fractions = np.array(
        [(1 - test_count / patient_count) / fold_count] * fold_count + [test_count / patient_count]
    )
    excess = -np.outer(target_fractions, stratification_features.sum(axis=0))
    np.add.at(excess, partition, stratification_features)
    for a, b in rng.integers(patient_count, size=(_SWAP_ATTEMPTS_PER_PATIENT * patient_count, 2)):
        feature_delta = stratification_features[b] - stratification_features[a]
        # The change in the summed squares of both partitions' excess, halved.
        if (
            partition[a] != partition[b]
            and feature_delta @ (excess[partition[a]] - excess[partition[b]] + feature_delta)
            < -1e-12
        ):
            excess[partition[a]] += feature_delta
            excess[partition[b]] -= feature_delta
            partition[a], partition[b] = partition[b], partition[a]

    partition_cases = [
        sorted(np.array(cases)[partition[patient_indices] == k].tolist())
        for k in range(fold_count + 1)
    ]
    return Split(partition_cases[:fold_count], partition_cases[fold_count])


def _compute_stratification_features(label_volumes: np.ndarray) -> np.ndarray:
    """Return one row per case. Each column sums to its weight, so rare classes count equally."""
    total_volumes = label_volumes.sum(axis=1)
    # Tertiles of total volume also balance small lesions, which barely affect a sum of volumes.
    tertile = np.searchsorted(np.quantile(total_volumes, (1 / 3, 2 / 3)), total_volumes)
    columns = np.column_stack(
        [np.ones(len(label_volumes)), label_volumes > 0, np.sqrt(label_volumes), np.eye(3)[tertile]]
    )
    columns /= np.maximum(columns.sum(axis=0), 1e-12)
    columns[:, 0] *= _CASE_COUNT_WEIGHT
    return columns


_PLACEHOLDER_ID = re.compile(
    r"(anon(ym(ous|i[sz]ed)?)?(id|patient)?|unknown|none|na|removed|patient|0*)"
)


def compile_patient_pattern(text: str | None) -> re.Pattern[str] | None:
    try:
        return None if text is None else re.compile(text)
    except re.error as error:
        raise SunetppError(
            f"--patient-pattern is not a valid regular expression: {error}."
        ) from error


def select_patient_ids(patient_ids: Mapping[str, str], warnings: list[str]) -> dict[str, str]:
    """Return ``patient_ids`` without the placeholders that anonymisers write."""
    ids = {
        case: id_
        for case, id_ in patient_ids.items()
        if not _PLACEHOLDER_ID.fullmatch(normalize_name(id_))
    }
    if len(ids) > 2 and len(set(ids.values())) == 1:
        warnings.append(
            "All cases carry one patient ID. It probably comes from anonymisation, so it was "
            "ignored."
        )
        return {}
    return ids


def group_patients(
    source_names: Mapping[str, str],
    patient_ids: Mapping[str, str],
    signatures: Mapping[str, Sequence[str]],
    pattern: re.Pattern[str] | None,
    warnings: list[str],
    other_keys: Sequence[tuple[str, str]] = (),
) -> dict[str, str]:
    """Map each case to a pseudonym. Cases share one if an ID, name match or signature is equal.

    ``other_keys`` are more ``(case, grouping key)`` pairs.
    """
    ids = select_patient_ids(patient_ids, warnings)
    grouping_keys = [*other_keys, *((case, f"id {id_}") for case, id_ in ids.items())]
    if pattern:
        matches = {case: pattern.search(name) for case, name in source_names.items()}
        grouping_keys += [(case, f"name {match[0]}") for case, match in matches.items() if match]
        if unmatched := [case for case, match in matches.items() if not match]:
            raise SunetppError(
                f"--patient-pattern finds no patient in {source_names[unmatched[0]]!r}, so that "
                f"patient's cases could end up in different folds. It must match every case name."
            )
    scan_keys = list(iter_grouping_keys(signatures))
    for case, first_case in group_cases(source_names, scan_keys).items():
        if case != first_case:
            warnings.append(
                f"{case} holds the same scan as {first_case}, so they count as one patient."
            )
    groups = group_cases(source_names, grouping_keys + scan_keys)
    numbers: dict[str, int] = {}
    return {
        case: f"patient_{numbers.setdefault(groups[case], len(numbers) + 1):03}"
        for case in source_names
    }
