"""FROC: lesion recall against false positives per case, as the confidence threshold falls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nnunet_sunetpp.evaluation.candidates import MISSED, Detections
from nnunet_sunetpp.evaluation.lesions import SIZE_CLASSES, classify_size

RATES = (0.25, 0.5, 1.0, 2.0, 4.0)
ALL_SIZES = "all sizes"
SIZES = (ALL_SIZES, *SIZE_CLASSES)
RESAMPLES = 2000
_MAX_CHUNK_ELEMENTS = 2_000_000


class FrocCurve:
    """One trained model's curve for one label. A rate is a number of false positives per case.

    Candidates of equal confidence are taken in random order, so the curve is a straight line there.
    Past the last false positive, the last recall is carried forward.

    >>> lesions = Detections(np.array([5, 30]), np.array([0.6, 0.9]), false_at=np.array([0.7]))
    >>> FrocCurve([lesions]).compute_recall([0, 1, 2]).tolist()
    [0.5, 1.0, 1.0]
    """

    def __init__(self, cases: Sequence[Detections]) -> None:
        self.cases = len(cases)
        self._is_annotated = np.array([case.is_annotated for case in cases], float)
        found_at = np.concatenate([case.found_at for case in cases])
        diameter_mm = np.concatenate([case.diameter_mm for case in cases])
        self._case_indices = np.repeat(
            np.arange(len(cases)), [len(case.found_at) for case in cases]
        )
        self._size_classes = np.where(np.isnan(diameter_mm), -1, classify_size(diameter_mm))
        self._is_found = found_at != MISSED
        # Recall changes only at these thresholds, so false positives are counted only there.
        thresholds, self._threshold_indices = np.unique(found_at, return_inverse=True)
        false_confidences = [np.sort(case.false_at) for case in cases]
        self._false_positives_above, at_least = (
            np.array(
                [
                    len(confidences) - np.searchsorted(confidences, thresholds, side)
                    for confidences in false_confidences
                ],
                float,
            )
            for side in ("right", "left")
        )
        self._false_positives_tied = at_least - self._false_positives_above
        self.last_rate = sum(map(len, false_confidences)) / max(int(self._is_annotated.sum()), 1)

    def count_lesions(self, size: str = ALL_SIZES) -> np.ndarray:
        """Return the number of reference lesions of class ``size`` in each case."""
        return np.bincount(self._case_indices[self._select_size_class(size)], minlength=self.cases)

    def count_detected(self, rate: float, size: str = ALL_SIZES) -> np.ndarray:
        """Return each case's number of detected lesions, at the global threshold for ``rate``."""
        return (
            self._count_hits(size)
            @ self._compute_accepted_fractions(np.ones((1, self.cases)), [rate])[0, 0]
        )

    def compute_recall(self, rates: Sequence[float], size: str = ALL_SIZES) -> np.ndarray:
        return self.compute_weighted_recall(np.ones((1, self.cases)), rates, [size])[0, :, 0]

    def compute_weighted_recall(
        self, weights: np.ndarray, rates: Sequence[float], sizes: Sequence[str]
    ) -> np.ndarray:
        """Return recall by size, rate and row of ``weights``, which has one weight per case."""
        accepted = self._compute_accepted_fractions(weights, rates)
        detected = [
            np.einsum("rdt,dt->rd", accepted, weights @ self._count_hits(size)) for size in sizes
        ]
        with np.errstate(invalid="ignore"):  # Without a lesion, there is no recall.
            return np.array(detected) / np.array(
                [[weights @ self.count_lesions(size)] for size in sizes]
            )

    def _compute_accepted_fractions(
        self, weights: np.ndarray, rates: Sequence[float]
    ) -> np.ndarray:
        """Return the accepted fraction of tied candidates, by rate, weight row and threshold."""
        remaining = (
            np.multiply.outer(rates, weights @ self._is_annotated)[..., None]
            - weights @ self._false_positives_above
        )
        tied = weights @ self._false_positives_tied
        return np.where(tied > 0, (remaining / np.maximum(tied, 1)).clip(0, 1), remaining > -1e-9)

    def _count_hits(self, size: str) -> sparse.csr_array:
        selected = self._select_size_class(size) & self._is_found
        indices = (self._case_indices[selected], self._threshold_indices[selected])
        return sparse.csr_array(
            (np.ones(selected.sum()), indices), self._false_positives_above.shape
        )

    def _select_size_class(self, size: str) -> np.ndarray:
        return (
            self._size_classes >= -1
            if size == ALL_SIZES
            else self._size_classes == SIZES.index(size) - 1
        )


@dataclass(frozen=True)
class OperatingPoint:
    """``recall`` is the mean over the seeds, and ``low`` to ``high`` is its 95% interval."""

    size: str
    false_positives_per_case: float
    recall: float
    low: float
    high: float
    seed_sd: float
    lesions: int
    cases: int
    carried_forward: bool
    curve_ends_at: float


def compute_operating_points(
    curves: Sequence[FrocCurve], patients: Sequence[str]
) -> list[OperatingPoint]:
    """Return the recall at each of ``RATES``, for each size class in the references.

    ``curves`` has one curve per seed. The bootstrap resamples ``patients``, and recomputes the
    threshold for each sample.
    """
    if not (sizes := [size for size in SIZES if curves[0].count_lesions(size).any()]):
        return []
    names, patient_indices = np.unique(patients, return_inverse=True)
    probabilities = np.full(len(names), 1 / len(names))
    draws = np.random.default_rng(0).multinomial(len(names), probabilities, RESAMPLES)[
        :, patient_indices
    ]
    chunks = np.array_split(
        draws, 1 + RESAMPLES * curves[0].count_lesions().sum() // _MAX_CHUNK_ELEMENTS
    )
    bootstrap_recalls = np.concatenate(
        [
            np.mean([s.compute_weighted_recall(c, RATES, sizes) for s in curves], axis=0)
            for c in chunks
        ],
        -1,
    )
    last_rate, points = min(curve.last_rate for curve in curves), []
    for size, by_rate in zip(sizes, bootstrap_recalls, strict=True):
        recalls, lesion_counts = (
            np.array([s.compute_recall(RATES, size) for s in curves]),
            curves[0].count_lesions(size),
        )
        has_interval = len(set(patient_indices[lesion_counts > 0])) > 1
        for rate, seed_recalls, resampled in zip(RATES, recalls.T, by_rate, strict=True):
            low, high = np.nanpercentile(resampled, (2.5, 97.5)) if has_interval else [math.nan] * 2
            seed_sd = seed_recalls.std(ddof=1) if len(seed_recalls) > 1 else math.nan
            estimates = (float(seed_recalls.mean()), float(low), float(high), float(seed_sd))
            counts = (int(lesion_counts.sum()), len(patients))
            points.append(
                OperatingPoint(size, rate, *estimates, *counts, rate > last_rate, last_rate)
            )
    return points
