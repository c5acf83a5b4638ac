"""Compares the models' lesion detection at equal false positives."""

from functools import partial
from typing import Any

import numpy as np

from nnunet_sunetpp.evaluation.froc import FrocCurve
from nnunet_sunetpp.evaluation.lesions import SIZE_CLASSES
from nnunet_sunetpp.experiments.compare.entries import EvaluationSplit, SeedResult
from nnunet_sunetpp.experiments.compare.tables import (
    DIFFERENCE_COLUMNS,
    build_contrast_row,
    describe_test_method,
)
from nnunet_sunetpp.report.detection import Curves, build_froc_table
from nnunet_sunetpp.report.publication import Table
from nnunet_sunetpp.storage.label_sets import LabelSet, Region

# One prespecified rate and size class: selecting among several tests would inflate type I error.
TESTED_RATE, TESTED_SIZE = 1.0, SIZE_CLASSES[0]


class DetectionComparison:
    """The FROC curves of one split, for the models with confidences in every seed and case."""

    def __init__(self, split: EvaluationSplit, labels: LabelSet) -> None:
        self.split, self.labels = split, labels
        self.models = [
            m for m in split.models if all(_has_confidences(r, labels) for r in m.repeats)
        ]
        self._curves = {
            (repeat, region): FrocCurve(
                [s.detections for s in repeat.get_scores(region) if s.detections]
            )
            for model in self.models
            for repeat in model.repeats
            for region in labels.names
        }

    @property
    def models_without_curves(self) -> list[str]:
        return [model.name for model in self.split.models if model not in self.models]

    @property
    def curves(self) -> Curves:
        """The curves of the labels that occur in at least one reference."""
        return {
            name: {m.name: [self._curves[r, region] for r in m.repeats] for m in self.models}
            for region, name in self.labels.names.items()
            if self.models and self._curves[self.models[0].repeats[0], region].count_lesions().any()
        }

    def build_tables(self) -> list[Table]:
        return [
            build_froc_table(self.curves, list(self.split.patients.values())),
            self._build_difference_table(),
        ]

    def _build_difference_table(self) -> Table:
        pairs = [pair for pair in self.split.model_pairs if set(pair) <= set(self.models)]
        rows: list[dict[str, Any]] = []
        for region, name in self.labels.names.items() if pairs else ():
            lesion_counts = self._curves[self.models[0].repeats[0], region].count_lesions(
                TESTED_SIZE
            )
            if not lesion_counts.any():
                continue
            for contrast in self.split.compute_contrasts(
                partial(self._compute_case_recall, region), lesion_counts, pairs
            ):
                seeds = (*contrast.first.repeats, *contrast.second.repeats)
                is_carried = any(self._curves[r, region].last_rate < TESTED_RATE for r in seeds)
                extra_fields = {"lesions": int(lesion_counts.sum()), "carried_forward": is_carried}
                rows.append({"label": name} | build_contrast_row(contrast) | extra_fields)
        columns = {"Label": "{label}", "First": "{first}", "Second": "{second}"}
        columns |= DIFFERENCE_COLUMNS | {"Difference": "{mean:+.3f}{dagger}"}
        note = (
            f"Recall of lesions {TESTED_SIZE} at {TESTED_RATE:g} false positive per "
            f"case, in the n cases that have one. {describe_test_method(self.split)} Each label "
            f"is corrected by itself. † A curve ends before this point, so its last "
            f"recall is carried forward."
        )
        display_rows = [row | {"dagger": "†" * row["carried_forward"]} for row in rows]
        title = "Differences in small-lesion recall"
        return Table("froc_differences", title, columns, display_rows, note, 3, csv_rows=rows)

    def _compute_case_recall(self, region: Region, repeat: SeedResult) -> np.ndarray:
        curve = self._curves[repeat, region]
        return curve.count_detected(TESTED_RATE, TESTED_SIZE) / curve.count_lesions(
            TESTED_SIZE
        ).clip(1)


def _has_confidences(repeat: SeedResult, labels: LabelSet) -> bool:
    return all(scores.detections for region in labels.names for scores in repeat.get_scores(region))
