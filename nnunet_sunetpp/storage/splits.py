"""The folds that all models of a data set share."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.documents import make_corrupt_file_error, read_json
from nnunet_sunetpp.utils.atomic import write_json

SPLITS_FILE = "splits_final.json"
_NNUNET_SPLIT_SEED = 12345
_FOLD_COUNT = 5

Splits = list[dict[str, list[str]]]


def read_splits(path: Path) -> Splits:
    """Empty if there is no such file."""
    splits = read_json(path, list) if path.exists() else []
    if not all(isinstance(split, dict) and {"train", "val"} <= split.keys() for split in splits):
        raise make_corrupt_file_error(path, 'each fold needs the entries "train" and "val"')
    return splits


def list_split_cases(splits: Splits) -> set[str]:
    return {case for split in splits for case in (*split["train"], *split["val"])}


def ensure_splits(path: Path, cases: Iterable[str], patients: Mapping[str, str]) -> None:
    """Unless ``path`` exists, atomically write nnU-Net's default splits, grouped by patient."""
    if path.exists():
        return
    patient_by_case = {case: patients.get(case, case) for case in sorted(cases)}
    if len(patient_ids := sorted(set(patient_by_case.values()))) < _FOLD_COUNT:
        raise SunetppError(
            f"Five folds need at least five patients, but this data set has only "
            f"{len(patient_ids)}. Cases that hold the same scan count as one patient. Add "
            f"patients, or write your own folds to {path}."
        )
    # Imported lazily, since importing scikit-learn takes seconds.
    from nnunetv2.utilities.crossval_split import generate_crossval_split

    splits = []
    for split in generate_crossval_split(patient_ids, _NNUNET_SPLIT_SEED, _FOLD_COUNT):
        held_out = set(split["val"])
        validation = [case for case, patient in patient_by_case.items() if patient in held_out]
        splits.append({"train": sorted(patient_by_case.keys() - validation), "val": validation})
    write_json(path, splits)


def extend_splits(splits: Splits, added: Collection[str], patients: Mapping[str, str]) -> Splits:
    """As ``update_splits``, but no case is removed."""
    cases = {*list_split_cases(splits), *added}
    return update_splits(splits, cases, added, {c: patients.get(c, c) for c in cases}) or splits


def update_splits(
    splits: Splits, cases: Collection[str], added: Iterable[str], patients: Mapping[str, str]
) -> Splits:
    """Return ``splits`` restricted to ``cases``, and extended by the ``added`` cases.

    An added case is validated with its patient's other cases, or else in the smallest fold. No
    other case moves. The result is empty if a fold would have no training or validation case.
    """
    updated = [
        {p: [c for c in split[p] if c in cases] for p in ("train", "val")} for split in splits
    ]
    for case in sorted(set(added) - list_split_cases(updated)) if updated else ():
        patient_cases = {
            other for other in list_split_cases(updated) if patients[other] == patients[case]
        }
        target_splits = [split for split in updated if patient_cases.intersection(split["val"])]
        if not patient_cases:
            target_splits = [min(updated, key=lambda split: len(split["val"]))]
        for split in updated:
            split[
                "val" if any(split is target_split for target_split in target_splits) else "train"
            ].append(case)
    return updated if all(split["val"] and split["train"] for split in updated) else []
