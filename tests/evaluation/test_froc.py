"""Candidates, FROC curves and volume agreement, on arrays with known answers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from nnunet_sunetpp.evaluation.candidates import MISSED, Detections, find_peaks, match_candidates
from nnunet_sunetpp.evaluation.froc import FrocCurve, compute_operating_points
from nnunet_sunetpp.evaluation.scores import score_masks
from nnunet_sunetpp.evaluation.summary import (
    compute_icc,
    compute_volume_agreement,
    compute_volumes_ml,
)


def make_line(*values):
    return np.array(values).reshape(1, 1, -1)


def make_detections(lesion_confidences, false_confidences, diameter_mm=5.0):
    return Detections(
        np.full(len(lesion_confidences), diameter_mm),
        np.array(lesion_confidences),
        np.array(false_confidences),
    )


def test_match_candidates_counts_only_separate_subthreshold_components_at_peak():
    probability = make_line(0.2, 0.9, 0.6, 0, 0.3, 0.2, 0, 0.4, 0.2, 0, 0.05, 0, 0.7)
    reference = make_line(0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0) > 0
    mask = probability > 0.5
    actual = match_candidates(reference, mask, find_peaks(probability, mask), 1.0)
    assert actual.found_at.tolist() == [0.9, 0.3, MISSED, MISSED]
    assert actual.false_at.tolist() == [0.7, 0.4]


def test_match_candidates_excludes_candidates_in_ignored_voxels():
    probability = make_line(0.9, 0.6, 0, 0.8, 0, 0.3, 0, 0.7, 0.6)
    reference, ignored = make_line(0, 1, *[0] * 7) > 0, make_line(1, 0, 0, 1, 1, 1, 1, 1, 0) > 0
    mask = probability > 0.5
    actual = match_candidates(reference, mask, find_peaks(probability, mask), 1.0, ignored)
    assert (actual.found_at.tolist(), actual.false_at.tolist()) == ([0.9], [0.7])


@given(st.integers(0, 10**6))
def test_match_candidates_on_random_masks_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    probability = rng.random((5, 7, 6)) * (rng.random((5, 7, 6)) < rng.random() * 0.3)
    reference, mask = rng.random((5, 7, 6)) < rng.random() * 0.2, probability > 0.5
    lesions, components, reference_map = (
        ndimage.label(a)[0] for a in (mask, probability >= 0.1, reference)
    )
    candidates = [lesions == k for k in range(1, lesions.max() + 1)]
    for component in (components == k for k in range(1, components.max() + 1)):
        candidates += [] if mask[component].any() else [probability == probability[component].max()]
    expected = [
        max(
            (probability[m].max() for m in candidates if (reference_map[m] == k).any()),
            default=MISSED,
        )
        for k in range(1, reference_map.max() + 1)
    ]
    actual = match_candidates(reference, mask, find_peaks(probability, mask), 1.0)
    assert sorted(actual.found_at) == sorted(expected)
    false_confidences = [
        probability[candidate].max() for candidate in candidates if not reference[candidate].any()
    ]
    assert sorted(actual.false_at) == sorted(false_confidences)


def test_froc_curve_counts_negative_cases_and_carries_last_recall_forward():
    curve = FrocCurve(
        [make_detections([0.9, 0.6, 0.2, MISSED], [0.8]), make_detections([], [0.5, 0.4])]
    )
    assert curve.compute_recall([0, 0.5, 1, 1.5, 4]).tolist() == [0.25, 0.5, 0.5, 0.75, 0.75]
    assert curve.count_detected(0.5).tolist() == [2, 0]
    points = [p for p in compute_operating_points([curve], ["a", "b"]) if p.size == "all sizes"]
    assert [p.carried_forward for p in points] == [False, False, False, True, True]


def test_compute_recall_with_tied_confidences_interpolates_linearly():
    curve = FrocCurve([make_detections([1.0, 1.0], [1.0] * 4)])
    assert curve.compute_recall([0, 1, 2, 4]).tolist() == [0, 0.25, 0.5, 1]


def test_compute_recall_is_independent_of_mask_threshold():
    probability = make_line(0.9, 0, 0.45, 0, 0.4, 0, 0.35, 0, 0.3)
    reference = make_line(1, 0, 0, 0, 1, 0, 0, 0, 1) > 0
    for mask in (probability > 0.5, probability > 0.2):
        curve = FrocCurve([match_candidates(reference, mask, find_peaks(probability, mask), 1.0)])
        assert curve.compute_recall([0, 1, 2]) == pytest.approx([1 / 3, 2 / 3, 1])


def test_compute_recall_by_size_counts_all_false_positives_and_omits_unknown_size():
    cases = [
        make_detections([0.9], [], 25),
        make_detections([0.5], [0.7], 5),
        make_detections([0.9], [], np.nan),
    ]
    curve = FrocCurve(cases)
    assert curve.compute_recall([0, 1], "under 10 mm").tolist() == [0, 1]
    assert curve.compute_recall([0], "20 mm and over").tolist() == [1]
    assert curve.count_lesions().sum() == 3
    assert not compute_operating_points([FrocCurve([make_detections([], [0.5])])], ["a"])


def test_compute_operating_points_resamples_patients_and_averages_seeds():
    cases = [make_detections([0.9 if k % 4 else MISSED], []) for k in range(40)]
    once = compute_operating_points([FrocCurve(cases)], [*map(str, range(40))])[0]
    assert (once.low, once.high) == pytest.approx((0.75 - 0.134, 0.75 + 0.134), abs=0.02)
    twice = compute_operating_points([FrocCurve(cases * 2)], [*map(str, range(40))] * 2)[0]
    assert (twice.low, twice.high) == (once.low, once.high)
    zero_recall_curve = FrocCurve([make_detections([MISSED], [])] * 40)
    assert (
        compute_operating_points([FrocCurve(cases), zero_recall_curve], [*map(str, range(40))])[
            0
        ].recall
        == 0.375
    )


def test_compute_icc_matches_shrout_and_fleiss_example():
    ratings = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]
    assert compute_icc(np.array(ratings, float)) == pytest.approx(0.29, abs=0.005)
    assert np.isnan(compute_icc(np.full((3, 2), 0.1)))


def test_compute_volume_agreement_with_two_seeds_does_not_narrow_limits():
    def score_line(reference_length, prediction_length, spacing_mm=(10, 10, 10)):
        return score_masks(
            make_line(*range(9)) < reference_length,
            make_line(*range(9)) < prediction_length,
            spacing_mm,
        )

    first = compute_volumes_ml(
        [
            score_line(2, 2),
            score_line(4, 5),
            score_line(6, 8),
            score_line(0, 3),
            score_line(1, 9, None),
        ]
    )
    second = compute_volumes_ml([score_line(2, 4), score_line(4, 5), score_line(6, 6)])
    agreement = compute_volume_agreement([first, second])
    assert (agreement.n, agreement.bias_ml) == (3, 1)
    assert (agreement.lower_limit_ml, agreement.upper_limit_ml) == pytest.approx((-0.96, 2.96))
