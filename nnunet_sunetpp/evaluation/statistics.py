"""Paired significance tests between two models' scores on the same cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special, stats

RESAMPLES = 10_000
SIGNIFICANCE = 0.05
_MIN_P_VALUE = 1e-12
# The exact distribution takes O(n³) time. Above this count, the normal approximation is accurate.
MAX_EXACT_PATIENT_COUNT = 300
# Subtraction leaves rounding errors that would separate ties and hide zeros.
_DIFFERENCE_DECIMALS = 12


@dataclass(frozen=True)
class Difference:
    """The mean of the paired differences, its 95% interval, and the two-sided p.

    With one seed for each model, p is Wilcoxon's. A few large gains can outweigh many small
    losses. The ranks then oppose the mean, and their small p is no evidence for it.
    """

    mean: float
    low: float
    high: float
    p: float
    holm_p: float
    cases: int
    patients: int
    ranks_oppose: bool = False
    first_seeds: int = 1
    second_seeds: int = 1

    @property
    def is_clear(self) -> bool:
        is_one_sided = self.low > 0 or self.high < 0
        return self.holm_p < SIGNIFICANCE and is_one_sided and not self.ranks_oppose


def compute_paired_difference(
    first: np.ndarray,
    second: np.ndarray,
    patients: Sequence[str],
    weights: np.ndarray | None = None,
) -> Difference:
    """The difference in the mean of any quantity that each case has, such as its Dice.

    ``first`` and ``second`` have a column for each case, and a row for each seed. The rows are not
    paired, and their numbers may differ. A case is left out if it has a NaN or a weight of 0.
    With each case's recall as the quantity and its number of lesions as the weight, the result is
    the difference in the recall over all lesions.

    >>> recall = np.array([[1.0, 0.5], [0.0, 0.25]])
    >>> compute_paired_difference(recall[0], recall[1], ["a", "b"], weights=np.array([1, 4])).mean
    0.4
    """
    first, second = np.atleast_2d(first), np.atleast_2d(second)
    differences = first.mean(0) - second.mean(0)
    weights = np.ones(len(differences)) if weights is None else np.asarray(weights, float)
    is_scored = ~np.isnan(differences) & (weights > 0)
    _, patient_indices = np.unique(np.asarray(patients)[is_scored], return_inverse=True)
    weights = weights[is_scored]
    # One patient's cases are not independent, so the sampling unit is the patient.
    sums, totals = (
        np.bincount(patient_indices, weights * differences[is_scored]),
        np.bincount(patient_indices, weights),
    )
    mean = float(sums.sum() / totals.sum()) if len(sums) else math.nan
    seed_counts = (len(first), len(second))
    result = Difference(
        mean, math.nan, math.nan, 1.0, 1.0, len(patient_indices), len(sums), False, *seed_counts
    )
    if len(sums) < 2:
        return result
    by_patient = np.round(sums / np.bincount(patient_indices), _DIFFERENCE_DECIMALS)
    nonzero = by_patient[by_patient != 0]
    if seed_counts == (1, 1):
        return _test_over_patients(result, sums, totals, nonzero)
    seed_means = [values[:, is_scored] @ weights / weights.sum() for values in (first, second)]
    return _test_over_patients_and_seeds(result, sums, totals, seed_means, len(nonzero))


def compute_min_p_value(patient_count: int) -> float:
    """Return the smallest two-sided p of a sign test over ``patient_count`` patients."""
    return min(2.0 ** (1 - patient_count), 1.0)


def compute_signed_rank_p(nonzero_differences: np.ndarray) -> float:
    """Wilcoxon's two-sided p over all sign assignments. Ties get their mean rank.

    >>> compute_signed_rank_p(np.array([0.1, 0.1, 0.1, 0.1]))
    0.125
    """
    if len(nonzero_differences) > MAX_EXACT_PATIENT_COUNT:
        return float(stats.wilcoxon(nonzero_differences, method="asymptotic").pvalue)
    doubled_ranks = (2 * stats.rankdata(np.abs(nonzero_differences))).astype(int)
    is_positive = nonzero_differences > 0
    smaller_sum = min(doubled_ranks[is_positive].sum(), doubled_ranks[~is_positive].sum())
    # The probability of each rank sum from 0 to smaller_sum
    probabilities = np.append(1.0, np.zeros(smaller_sum))
    for rank in doubled_ranks:
        probabilities[rank:] += probabilities[:-rank]
        probabilities /= 2
    return min(2 * float(probabilities.sum()), 1.0)


def _test_over_patients(
    result: Difference, sums: np.ndarray, totals: np.ndarray, nonzero: np.ndarray
) -> Difference:
    sample_indices = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.percentile(
        sums[sample_indices].sum(1) / totals[sample_indices].sum(1), (2.5, 97.5)
    ).tolist()
    p = compute_signed_rank_p(nonzero)
    ranks_oppose = bool(result.mean * (np.sign(nonzero) @ stats.rankdata(np.abs(nonzero))) < 0)
    return replace(result, low=low, high=high, p=p, holm_p=p, ranks_oppose=ranks_oppose)


def _test_over_patients_and_seeds(
    result: Difference,
    sums: np.ndarray,
    totals: np.ndarray,
    seed_means: Sequence[np.ndarray],
    differing_patient_count: int,
) -> Difference:
    """Banerjee's interval (1961): each source of variance gets the t of its own sample size.

    Welch's pooled degrees of freedom would understate the uncertainty of two or three seeds.
    The sign test over ``differing_patient_count`` patients is the lower bound of p.
    """
    residuals = (sums - result.mean * totals) / totals.sum()
    variances = [residuals @ residuals * len(sums) / (len(sums) - 1)]
    degrees_of_freedom = [len(sums) - 1]
    for means in seed_means:
        # A model with one seed is assumed to have the other model's seed variance.
        sample = means if len(means) > 1 else max(seed_means, key=len)
        variances.append(sample.var(ddof=1) / len(means))
        degrees_of_freedom.append(len(sample) - 1)

    def compute_margin(p: float) -> float:
        return math.sqrt(special.stdtrit(degrees_of_freedom, p / 2) ** 2 @ variances)

    p, effect_size = (
        max(compute_min_p_value(differing_patient_count), _MIN_P_VALUE),
        abs(result.mean),
    )
    if effect_size <= compute_margin(1.0):
        p = 1.0
    elif effect_size < compute_margin(p):
        p = math.exp(
            optimize.brentq(
                lambda log_p: compute_margin(math.exp(log_p)) - effect_size, math.log(p), 0
            )
        )
    half_width = compute_margin(SIGNIFICANCE)
    return replace(
        result, low=result.mean - half_width, high=result.mean + half_width, p=p, holm_p=p
    )


def apply_holm_correction(family: Sequence[Difference]) -> list[Difference]:
    """Set ``holm_p`` of each difference, corrected for ``len(family)`` comparisons."""
    order = np.argsort([difference.p for difference in family], kind="stable")
    scaled = [family[index].p * (len(family) - rank) for rank, index in enumerate(order)]
    corrected = dict(zip(order, np.minimum(np.maximum.accumulate(scaled), 1), strict=True))
    return [replace(result, holm_p=float(corrected[index])) for index, result in enumerate(family)]


def compute_nested_cv_score(scores: np.ndarray, folds: np.ndarray) -> float:
    """Return the mean score when each fold uses the candidate that is best on the other folds.

    ``scores`` has a row for each candidate. The mean of the best row has selection bias.
    """
    scores, folds = scores[:, ~np.isnan(scores[0])], folds[~np.isnan(scores[0])]
    if len(set(folds)) < 2:
        return math.nan
    selected_scores = (
        scores[scores[:, folds != k].mean(1).argmax(), folds == k] for k in set(folds)
    )
    return float(np.concatenate(list(selected_scores)).mean())
