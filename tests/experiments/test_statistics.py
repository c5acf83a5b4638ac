"""The significance tests between models, against SciPy and against hand-computed values."""

import itertools

import numpy as np
import pytest
from scipy import stats

from benchmarks.significance import Noise, compute_rejection_rate
from nnunet_sunetpp.evaluation.statistics import (
    Difference,
    apply_holm_correction,
    compute_nested_cv_score,
    compute_paired_difference,
)


def make_patient_ids(count):
    return [f"p{index:03}" for index in range(count)]


@pytest.mark.parametrize("lead", [0.0, 0.04])
def test_paired_difference_matches_scipy(lead):
    first, second = np.random.default_rng(1).normal([[lead], [0]], 0.05, (2, 40))
    actual = compute_paired_difference(first, second, make_patient_ids(40))
    interval = stats.bootstrap([first - second], np.mean, method="percentile", rng=5)
    assert (actual.low, actual.high) == pytest.approx(interval.confidence_interval, abs=1e-3)
    assert actual.p == pytest.approx(stats.wilcoxon(first, second).pvalue)
    assert actual.mean == pytest.approx(first.mean() - second.mean())
    assert actual.is_clear == bool(lead)


def test_paired_difference_with_repeated_scans_keeps_interval_and_p_value():
    first, second = np.random.default_rng(2).random((2, 12))
    once = compute_paired_difference(first, second, make_patient_ids(12))
    repeated = compute_paired_difference(
        np.tile(first, 9), np.tile(second, 9), make_patient_ids(12) * 9
    )
    assert (repeated.low, repeated.high, repeated.p) == pytest.approx((once.low, once.high, once.p))
    assert (repeated.cases, repeated.patients) == (108, 12)


@pytest.mark.parametrize("scores", [[], [0.5], [np.nan, np.nan], [0.2, 0.4, np.nan, 0.9]])
def test_paired_difference_with_equal_or_too_few_scores_is_not_clear(scores):
    actual = compute_paired_difference(
        np.array(scores), np.array(scores), make_patient_ids(len(scores))
    )
    assert (actual.p, actual.is_clear) == (1, False)


def test_holm_correction_matches_hand_computed_p_values():
    family = [Difference(1, 1, 1, p, p, 9, 9) for p in (0.04, 0.01, 0.03, 0.6)]
    assert [difference.holm_p for difference in apply_holm_correction(family)] == pytest.approx(
        [0.09, 0.04, 0.09, 0.6]
    )


def test_nested_selection_scores_each_choice_on_the_held_out_fold():
    scores = np.array([[0.9, 0.9, 0.1, np.nan], [0.2, 0.2, 0.8, np.nan]])
    folds = np.array([0, 0, 1, 1])
    assert compute_nested_cv_score(scores, folds) == pytest.approx(0.5 / 3)


def test_paired_difference_with_few_gains_and_many_losses_is_not_clear():
    gains = np.append(np.linspace(-0.02, -0.01, 105), np.linspace(0.2, 0.3, 26))
    actual = compute_paired_difference(gains, np.zeros(131), make_patient_ids(131))
    assert actual.low > 0
    assert actual.p < 0.05
    assert not actual.is_clear


def test_paired_difference_with_seeds_adds_seed_variance_to_patient_variance():
    rng = np.random.default_rng(3)
    patient = rng.normal(0, 0.05, 40)
    first, second = (
        patient + np.array([[0.2], [0.3], [0.25]]),
        np.array([[0.0], [0.02]]) * np.ones(40),
    )
    actual = compute_paired_difference(first, second, make_patient_ids(40))
    errors = [stats.sem(patient), stats.sem([0.2, 0.3, 0.25]), stats.sem([0, 0.02])]
    margin = np.linalg.norm(stats.t.isf(0.025, [39, 2, 1]) * errors)
    assert (actual.mean - actual.low, actual.high - actual.mean) == pytest.approx((margin, margin))
    assert np.linalg.norm(stats.t.isf(actual.p / 2, [39, 2, 1]) * errors) == pytest.approx(
        actual.mean
    )
    assert compute_paired_difference(first[::-1], second, make_patient_ids(40)).p == pytest.approx(
        actual.p
    )


def test_paired_difference_with_identical_seeds_matches_paired_t_test():
    first, second = np.random.default_rng(4).random((2, 30))
    actual = compute_paired_difference(
        np.tile(first, (3, 1)), np.tile(second, (2, 1)), make_patient_ids(30)
    )
    assert actual.p == pytest.approx(stats.ttest_rel(first, second).pvalue)


@pytest.mark.parametrize(("patients", "is_clear"), [(5, False), (6, True)])
def test_paired_difference_with_many_seeds_still_requires_six_patients(patients, is_clear):
    first, second = np.ones((9, patients)), np.zeros((9, patients))
    assert compute_paired_difference(first, second, make_patient_ids(patients)).is_clear == is_clear


@pytest.mark.parametrize("seeds", [1, 3])
def test_paired_difference_with_weights_equals_repeated_cases(seeds):
    first, second = np.random.default_rng(5).random((2, seeds, 20))
    weights = np.arange(20) % 4
    weighted = compute_paired_difference(first, second, make_patient_ids(20), weights)
    repeated = compute_paired_difference(
        *(np.repeat(x, weights, -1) for x in (first, second, make_patient_ids(20)))
    )
    assert (weighted.mean, weighted.low) == pytest.approx((repeated.mean, repeated.low))
    assert weighted.patients == 15


@pytest.mark.parametrize("seeds", [(2, 2), (3, 3), (5, 5), (1, 3)])
def test_simulated_seed_noise_is_rarely_called_clear(seeds):
    assert (
        compute_rejection_rate(Noise(seed=0.033, fold=0.033), seeds, difference=0, trials=300)
        <= 0.05
    )


def test_simulation_shows_false_positives_for_one_seed_and_power_for_five():
    assert compute_rejection_rate(Noise(seed=0.047), (1, 1), difference=0, trials=20) > 0.2
    assert compute_rejection_rate(Noise(fold=0.047), (5, 5), difference=0.1, trials=50) > 0.9


@pytest.mark.parametrize("seed_count", [1, 3])
def test_paired_difference_with_4_of_42_patients_differing_is_not_clear(seed_count):
    first = np.tile(np.append([0.25] * 4, np.zeros(38)), (seed_count, 1))
    actual = compute_paired_difference(first, 0 * first, make_patient_ids(42))
    assert (actual.p, actual.is_clear) == (pytest.approx(0.125), False)


@pytest.mark.parametrize("seed", range(4))
def test_paired_difference_with_zeros_and_ties_matches_enumerated_signs(seed):
    steps = np.random.default_rng(seed).choice([-2, -1, 1, 2, 3], 11)
    ranks = stats.rankdata(np.abs(steps))
    rank_sums = np.array([*itertools.product([-1, 1], repeat=11)]) @ ranks
    expected = np.mean(np.abs(rank_sums) >= abs(np.sign(steps) @ ranks))
    # The offsets make tied differences unequal in their last bits.
    second = np.linspace(0.3, 0.6, 60)
    first = second + np.append(steps / 10, np.zeros(49))
    assert compute_paired_difference(first, second, make_patient_ids(60)).p == pytest.approx(
        expected
    )


def test_paired_difference_with_many_patients_matches_normal_approximation():
    first, second = np.random.default_rng(6).random((2, 600))
    expected = stats.wilcoxon(first, second).pvalue
    assert compute_paired_difference(first, second, make_patient_ids(600)).p == pytest.approx(
        expected, rel=0.01
    )


def test_simulated_sparse_differences_are_rarely_called_clear():
    noise = Noise(differing_patient_count=4)
    assert compute_rejection_rate(noise, (1, 1), difference=0.5, trials=10) == 0
