"""Computes the reasons to review a prediction, and their weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.inference.review.agreement import EnsembleVotes
from nnunet_sunetpp.inference.review.measures import (
    CaseMeasures,
    Measures,
    compute_pattern_distance,
    measure_case,
)
from nnunet_sunetpp.inference.review.profile import Profile, Summary
from nnunet_sunetpp.storage.label_sets import Region, format_region_key

MIN_AGREEMENT = 0.6
# Real scans have 0.5 to 1 between neighbouring voxels, and noise has 0.
_MIN_SMOOTHNESS = 0.2
# A reason has weight 1 at its threshold, so it ranks above any agreement score.
_MAX_WEIGHT = 3.0
_INVALID_SCAN_WEIGHT = 100.0
# Each size, with the factor by which it may lie outside the training range.
_SIZES = {
    "pixel_mm": ("The pixel size", 2.0),
    "slice_mm": ("The slice distance", 2.0),
    "shortest_side_mm": ("The shortest side of the field of view", 1.7),
    "longest_side_mm": ("The longest side of the field of view", 1.7),
}
# Each pattern's message, and the minimum margin above the training scans' distances.
_PATTERNS = {
    "layout": ("The anatomy in {} is unusual: is it another body part or sequence?", 0.25),
    "histogram": ("The contrast of {} is unusual: is it another sequence or body part?", 0.12),
}
_VOLUME_FACTOR = 2.0
_COMPONENT_FACTOR, _COMPONENT_MARGIN = 2.0, 5

_Reasons = Iterator[tuple[float, str]]


@dataclass
class Review:
    """A higher ``risk`` is less trustworthy. A result should be checked if it has ``reasons``."""

    risk: float
    agreement: float | None
    reasons: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"risk": self.risk, "agreement": self.agreement, "reasons": self.reasons}

    @classmethod
    def from_json(cls, stored: Any) -> Self | None:
        """``None`` if ``stored`` is not a review."""
        match stored:
            case {"risk": int() | float(), "agreement": float() | None, "reasons": [*reasons]}:
                return cls(stored["risk"], stored["agreement"], list(map(str, reasons)))
        return None


@dataclass
class Reviewer:
    """Reviews the predictions of one model. ``label_names`` names each label or region."""

    profile: Profile
    channel_names: Sequence[str]
    label_names: Mapping[Region, str]

    def measure(self, channels: Sequence[Volume], mask: np.ndarray) -> CaseMeasures:
        return measure_case(channels, mask, self.label_names)

    def review(self, case: CaseMeasures, ensemble_votes: EnsembleVotes | None) -> Review:
        weighted_reasons = sorted(
            (reason for reason in self._generate_reasons(case) if reason[0] >= 1), reverse=True
        )
        scores = self._compute_agreement_scores(case, ensemble_votes) if ensemble_votes else {}
        low_agreement_reasons = [
            f"The model is unsure of the {name}: its agreement is only {score:.2f}."
            for name, score in scores.items()
            if score < MIN_AGREEMENT
        ]
        mean = float(np.mean(list(scores.values()))) if scores else None
        risk = (
            sum(weight for weight, _ in weighted_reasons)
            + bool(low_agreement_reasons)
            + (0 if mean is None else 1 - mean)
        )
        if causes := [text for weight, text in weighted_reasons if weight == _INVALID_SCAN_WEIGHT]:
            return Review(risk, mean, causes)  # All other reasons follow from these.
        return Review(risk, mean, [text for _, text in weighted_reasons] + low_agreement_reasons)

    def _generate_reasons(self, case: CaseMeasures) -> _Reasons:
        profile, names = self.profile, self.channel_names
        yield from _check_grid(case.grid, profile.grid)
        channels = zip(names, case.channels, profile.channels, profile.rescaled, strict=False)
        for name, measures, summary, is_rescaled in channels:
            subject = f"the channel {name}" if len(names) > 1 else "the scan"
            yield from _check_channel(subject, measures, summary, is_rescaled)
        for region, name in self.label_names.items():
            if training := profile.labels.get(key := format_region_key(region)):
                yield from _check_label(name, case.labels[key], training)

    def _compute_agreement_scores(
        self, case: CaseMeasures, ensemble_votes: EnsembleVotes
    ) -> dict[str, float]:
        """Return the lower of the pairwise and the expected Dice, for each label in the mask."""
        metrics = ensemble_votes.compute_pairwise_dice(), ensemble_votes.compute_expected_dice()
        scores = {}
        for region, name in self.label_names.items():
            label_scores = [
                metric[frozenset(region)] for metric in metrics if frozenset(region) in metric
            ]
            if label_scores and case.labels[format_region_key(region)].values["volume_ml"]:
                scores[name] = min(label_scores)
        return scores


def _check_grid(case: Measures, training: Summary) -> _Reasons:
    for key, (subject, factor) in _SIZES.items():
        if bounds := training.ranges.get(key):
            value = case.values[key]
            text = f"{subject} is {_format_number(value)} mm, against {_format_range(bounds)} mm"
            yield _compute_ratio_weight(value, bounds, factor), f"{text} in training."


def _check_channel(subject: str, case: Measures, training: Summary, is_rescaled: bool) -> _Reasons:
    if "smoothness" not in case.values:
        # Some data sets fill a missing channel with zeros.
        if training.ranges.get("spread", [1])[0]:
            text = f"There is no image in {subject}: all of its values are the same."
            yield _INVALID_SCAN_WEIGHT, text
        return
    # Lower the threshold if the training scans were noisy.
    limit = min(_MIN_SMOOTHNESS, training.ranges.get("smoothness", [1])[0] - 0.1)
    if case.values["smoothness"] < limit:
        yield _INVALID_SCAN_WEIGHT, f"The values of {subject} look like noise, and show no anatomy."
        return
    for key, (text, min_margin) in _PATTERNS.items():
        typical, pattern = np.array(training.patterns.get(key, ())), case.patterns[key]
        if typical.shape == pattern.shape and key in training.ranges:
            median, high = training.ranges[key]
            excess = compute_pattern_distance(pattern, typical) - high
            margin = max(min_margin, 1.5 * (high - median))
            yield min(_MAX_WEIGHT, excess / margin), text.format(subject)
    yield from _check_intensities(subject, case.values, training.ranges, is_rescaled)


def _check_intensities(
    subject: str, case: Mapping[str, float], training: Mapping[str, list[float]], is_rescaled: bool
) -> _Reasons:
    question = "in training: is it another sequence, or another unit?"
    prefix = f"The intensities of {subject} run from {_format_range([case['low'], case['high']])}"
    if {"spread", "median", "low", "high"} <= training.keys():
        # Scanners scale MR differently, which is harmless if the model rescales each scan.
        factor = 8.0 if is_rescaled else 2.0
        weight = _compute_ratio_weight(case["spread"], training["spread"], factor)
        if not is_rescaled:
            step = training["spread"][1] / 2
            weight = max(weight, _compute_offset_weight(case["median"], training["median"], step))
        expected = _format_range([training["low"][0], training["high"][1]])
        yield weight, f"{prefix}, against {expected} {question}"
    elif bounds := training.get("foreground"):
        # With an empty mask, use the scan intensity closest to the training midpoint.
        value = case.get("foreground", np.clip(np.mean(bounds), case["low"], case["high"]))
        if "foreground" in case:
            prefix = f"The labelled voxels of {subject} have a median of {_format_number(value)}"
        weight = _compute_offset_weight(value, bounds, (bounds[1] - bounds[0]) / 4)
        yield weight, f"{prefix}, against {_format_range(bounds)} within the labels {question}"


def _check_label(name: str, case: Measures, training: Summary) -> _Reasons:
    volume_ml, parts = case.values["volume_ml"], case.values["parts"]
    if bounds := training.ranges.get("volume_ml"):
        actual, expected = _format_number(volume_ml), _format_range(bounds)
        text = f"The {name} measures {actual} ml, against {expected} ml in training."
        if not volume_ml:
            text = f"No {name} was found, although the training cases all have one."
        yield _compute_ratio_weight(volume_ml, bounds, _VOLUME_FACTOR), text
    if bounds := training.ranges.get("parts"):
        limit = bounds[1]
        text = f"The {name} has {parts} separate parts, against at most {limit:.0f} in training."
        yield _compute_ratio_weight(parts, [0, limit + _COMPONENT_MARGIN], _COMPONENT_FACTOR), text


def _compute_ratio_weight(value: float, bounds: list[float], factor: float) -> float:
    """Return 0 within ``bounds``, and 1 at a ratio of ``factor`` outside them."""
    nearest = min(max(value, bounds[0]), bounds[1])
    if value == nearest:
        return 0.0
    if min(value, nearest) <= 0:
        return _MAX_WEIGHT
    return min(_MAX_WEIGHT, abs(math.log(value / nearest, factor)))


def _compute_offset_weight(value: float, bounds: list[float], step: float) -> float:
    """Return 0 within ``bounds``, and 1 at a distance of ``step`` outside them."""
    excess = max(bounds[0] - value, value - bounds[1], 0)
    return min(_MAX_WEIGHT, float(excess / step)) if step > 0 else 0.0


def _format_number(value: float) -> str:
    return np.format_float_positional(value, 3, unique=True, fractional=False, trim="-")


def _format_range(bounds: list[float]) -> str:
    return " to ".join(dict.fromkeys(map(_format_number, bounds)))
