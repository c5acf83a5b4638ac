"""Aggregates one label's scores and volume agreement (Bland-Altman, ICC) over the cases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunet_sunetpp.evaluation.lesions import SIZE_CLASSES, classify_size
from nnunet_sunetpp.evaluation.scores import SCORE_NAMES, Scores

DEFINITIONS = {
    "dice, ppv, sensitivity": "Of voxels, as fractions. An empty prediction scores 0.",
    "hd95_mm": "The larger of the two directed 95th percentiles between surface voxels.",
    "msd_mm": "The mean distance between surface voxels, both directions pooled.",
    "nsd": "The share of both surfaces' voxels within tolerance_mm of the other surface.",
    "apl_mm": "The added path length: the reference's outline along pixel edges that is not on "
    "the prediction's outline, summed over the slices.",
    "surface": "The faces of a single slice and the border with ignored voxels are no surface.",
    "missed_cases": "Cases with an empty prediction. Their distances are the image's diagonal.",
    "cases_without_reference": "Left out of the seven scores, whatever was predicted.",
    "partial_cases": "Left out of every score of a label that they do not have annotated.",
    "nnunet_mean_dice": "The mean Dice, without the cases where both masks are empty.",
    "lits_dice_per_case": "The mean Dice, where two empty masks score 1.",
    "global_dice": "The Dice of all cases' voxels pooled.",
    "lesions": "6-connected components, sized by the diameter of a ball of their volume, or "
    "in 2D of a disk of their area.",
    "volumes": "Prediction minus reference: the mean, ± 1.96 SD, and ICC(2,1) of the two volumes.",
}
_MATCHING_RULES = {"any_overlap": 0.0, "iou_over_half": 0.5}


def summarise_label(cases: Sequence[Scores]) -> dict[str, Any]:
    cases = [case for case in cases if case.is_annotated]
    shared = np.array([case.shared_voxels for case in cases])
    sizes = np.array([case.reference_voxels + case.prediction_voxels for case in cases])
    dice = 2 * shared[sizes > 0] / sizes[sizes > 0]
    negative_cases = [case for case in cases if not case.reference_voxels]
    return {
        **{
            name: _summarise_distribution([getattr(case, name) for case in cases])
            for name in (*SCORE_NAMES, "apl_mm")
        },
        "missed_cases": sum(c.reference_voxels > 0 and not c.prediction_voxels for c in cases),
        "cases_without_reference": {
            "n": len(negative_cases),
            "with_false_positives": sum(case.prediction_voxels > 0 for case in negative_cases),
            "false_positive_lesions": sum(len(case.prediction.voxels) for case in negative_cases),
            "false_positive_ml": _sum_predicted_ml(negative_cases),
        },
        "nnunet_mean_dice": _divide_or_none(dice.sum(), len(dice)),
        "lits_dice_per_case": _divide_or_none(dice.sum() + len(cases) - len(dice), len(cases)),
        "global_dice": _divide_or_none(2 * shared.sum(), sizes.sum()),
        "lesions": {
            name: _summarise_detection(cases, iou) for name, iou in _MATCHING_RULES.items()
        },
    }


def replace_nan_with_none(record: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each NaN value of ``record``, since JSON cannot represent it."""
    return {k: None if isinstance(v, float) and np.isnan(v) else v for k, v in record.items()}


def _sum_predicted_ml(cases: Sequence[Scores]) -> float | None:
    """Over the ``cases`` that have a volume. ``None`` if no predicted voxel has one."""
    volumes = [c.prediction_voxels * c.voxel_mm3 / 1000 for c in cases if c.prediction_voxels]
    return None if volumes and np.isnan(volumes).all() else float(np.nansum(volumes))


def _summarise_distribution(values: Sequence[float]) -> dict[str, Any]:
    valid_values = np.array(values)[~np.isnan(values)]
    return {
        "n": len(valid_values),
        "mean": _divide_or_none(valid_values.sum(), len(valid_values)),
        "median": float(np.median(valid_values)) if len(valid_values) else None,
        "sd": float(valid_values.std(ddof=1)) if len(valid_values) > 1 else None,
    }


def _summarise_detection(cases: Sequence[Scores], iou_threshold: float) -> dict[str, Any]:
    is_detected = np.array([x for c in cases for x in c.reference.best_iou]) > iou_threshold
    is_true_positive = np.array([x for c in cases for x in c.prediction.best_iou]) > iou_threshold
    diameters_mm = np.array([x for c in cases for x in c.compute_diameters_mm(c.reference)])
    classes = np.where(np.isnan(diameters_mm), -1, classify_size(diameters_mm))
    recall, precision = (
        _divide_or_none(is_detected.sum(), len(is_detected)),
        _divide_or_none(is_true_positive.sum(), len(is_true_positive)),
    )
    f1 = 2 * recall * precision / (recall + precision) if recall and precision else 0.0
    return {
        "reference": len(is_detected),
        "predicted": len(is_true_positive),
        "recall": recall,
        "precision": precision,
        "f1": None if recall is None else f1,
        "false_positives_per_case": _divide_or_none((~is_true_positive).sum(), len(cases)),
        "recall_by_size": {
            name: {
                "n": len(hits := is_detected[classes == index]),
                "recall": _divide_or_none(hits.sum(), len(hits)),
            }
            for index, name in enumerate(SIZE_CLASSES)
        },
    }


def _divide_or_none(numerator: Any, denominator: Any) -> float | None:
    return float(numerator / denominator) if denominator else None


_NORMAL_95 = 1.96


@dataclass(frozen=True)
class VolumeAgreement:
    """Bland-Altman limits and ICC. Differences are the predicted minus the reference volume."""

    n: int
    reference_ml: float
    bias_ml: float
    lower_limit_ml: float
    upper_limit_ml: float
    icc: float


def compute_volumes_ml(cases: Sequence[Scores]) -> np.ndarray:
    """Return a (reference, prediction) row for each case with the label and a known spacing."""
    rows = [
        np.multiply([case.reference_voxels, case.prediction_voxels], case.voxel_mm3 / 1000)
        for case in cases
        if case.reference_voxels and not math.isnan(case.voxel_mm3)
    ]
    return np.reshape(rows, (-1, 2))


def compute_volume_agreement(volumes_by_seed: Sequence[np.ndarray]) -> VolumeAgreement:
    """Average each statistic over the seeds. Averaging the volumes would understate errors."""
    if not len(volumes_by_seed[0]):
        return VolumeAgreement(0, *[math.nan] * 5)
    return VolumeAgreement(
        len(volumes_by_seed[0]),
        *np.mean(list(map(_compute_agreement_statistics, volumes_by_seed)), axis=0).tolist(),
    )


def _compute_agreement_statistics(volumes: np.ndarray) -> list[float]:
    differences = volumes[:, 1] - volumes[:, 0]
    bias = differences.mean()
    half_width = _NORMAL_95 * differences.std(ddof=1) if len(volumes) > 1 else math.nan
    return [volumes[:, 0].mean(), bias, bias - half_width, bias + half_width, compute_icc(volumes)]


def compute_icc(ratings: np.ndarray) -> float:
    """Shrout and Fleiss's ICC(2,1), with a row for each case and a column for each rater."""
    case_count, rater_count = ratings.shape
    if case_count < 2:
        return math.nan
    case_means, rater_means = ratings.mean(1), ratings.mean(0)
    between_cases, between_raters = (
        rater_count * case_means.var(ddof=1),
        case_count * rater_means.var(ddof=1),
    )
    residuals = ratings - case_means[:, None] - rater_means + ratings.mean()
    error = (residuals**2).sum() / ((case_count - 1) * (rater_count - 1))
    total = (
        between_cases
        + (rater_count - 1) * error
        + rater_count * (between_raters - error) / case_count
    )
    return (
        float((between_cases - error) / total) if total > 1e-12 * ratings.max() ** 2 else math.nan
    )
