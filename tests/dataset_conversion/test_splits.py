import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnunet_sunetpp.dataset_conversion.splits import (
    compile_patient_pattern,
    group_patients,
    split_cases,
)


def make_label_volumes(case_count, seed=0):
    rng = np.random.default_rng(seed)
    present = rng.random((case_count, 3)) < (0.8, 0.3, 0.1)
    return {
        f"c{i}": volumes for i, volumes in enumerate(present * rng.lognormal(7, 2, (case_count, 3)))
    }


@given(
    owners=st.lists(st.integers(0, 14), min_size=1, max_size=30),
    fraction=st.sampled_from([0, 0.01, 0.2, 0.9]),
    seed=st.integers(0, 9),
)
def test_split_cases_assigns_each_patient_to_exactly_one_partition(owners, fraction, seed):
    label_volumes = make_label_volumes(len(owners))
    patients = dict(zip(label_volumes, map(str, owners), strict=True))
    split = split_cases(label_volumes, patients, fraction, seed)
    partitions = [*split.folds, split.test]
    assert sorted(case for partition in partitions for case in partition) == sorted(label_volumes)
    assert sum(len({patients[case] for case in partition}) for partition in partitions) == len(
        set(owners)
    )
    assert all(split.folds)
    assert bool(split.test) == (fraction > 0 and len(set(owners)) > 1)
    for fold in split.to_nnunet_splits():
        assert sorted(fold["train"] + fold["val"] + split.test) == sorted(label_volumes)


def test_split_cases_with_same_seed_is_deterministic_and_balanced():
    label_volumes = make_label_volumes(100)
    patients = {case: case for case in label_volumes}
    split = split_cases(label_volumes, patients, 0, seed=1)
    assert (
        split
        == split_cases(label_volumes, patients, 0, seed=1)
        != split_cases(label_volumes, patients, 0, 2)
    )
    by_fold = np.array([[label_volumes[case] for case in fold] for fold in split.folds])
    assert by_fold.shape == (5, 20, 3)
    assert (np.ptp((by_fold > 0).sum(axis=1), axis=0) <= (3, 2, 1)).all()
    radii = np.sqrt(by_fold.sum(axis=2)).sum(axis=1)
    assert radii.max() / radii.min() < 1.3


def test_group_patients_joins_cases_by_id_or_name():
    names = {"a": "P1_pre", "b": "P1_post", "c": "P2", "d": "P3", "e": "P4", "f": "P5"}
    ids = {"a": "", "b": "77", "c": "77", "d": "ANON", "e": "ANON", "f": "78"}
    patients = group_patients(names, ids, {}, compile_patient_pattern(r"^P\d+"), [])
    assert [name[-1] for name in patients.values()] == list("111234")


def test_group_patients_with_one_id_for_all_cases_ignores_it_and_warns():
    names, warnings = {case: case for case in "abcde"}, []
    assert (
        len(set(group_patients(names, dict.fromkeys(names, "X1"), {}, None, warnings).values()))
        == 5
    )
    assert warnings
