"""The rows of a comparison: each model, ensemble or best fold, with the scores of each seed."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_sunetpp.evaluation.scores import Scores
from nnunet_sunetpp.evaluation.statistics import (
    Difference,
    apply_holm_correction,
    compute_paired_difference,
)
from nnunet_sunetpp.evaluation.summary import summarise_label
from nnunet_sunetpp.experiments.compare.runs import Run
from nnunet_sunetpp.experiments.evaluate import ScoreTable
from nnunet_sunetpp.storage.label_sets import Region
from nnunet_sunetpp.storage.model import StoredModel


@dataclass(eq=False)
class SeedResult:
    """One seed of a model, or one seed of each member of an ensemble."""

    members: tuple[Run, ...]
    masks: dict[str, Path] = field(default_factory=dict)
    table: ScoreTable = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " + ".join(run.name for run in self.members)

    def get_scores(self, region: Region) -> list[Scores]:
        return [regions[region] for regions in self.table.values()]

    def values(self, score: str = "dice", region: Region | None = None) -> np.ndarray:
        """Return ``score`` for each case, averaged over its labels if ``region`` is ``None``."""
        rows = [
            [case_scores[region]] if region else case_scores.values()
            for case_scores in self.table.values()
        ]
        values = np.array([[getattr(scores, score) for scores in row] for row in rows], float)
        with np.errstate(invalid="ignore"):  # A case without any score gets NaN.
            return np.nansum(values, axis=1) / np.isfinite(values).sum(1)

    @property
    def mean_dice(self) -> float:
        return compute_nanmean(self.values())


@dataclass(eq=False)
class Entry:
    """A model or an ensemble. Its scores are means over ``repeats``, which has one for each seed.

    Where a single run is needed, as in an overlay image, the lowest seed is used, not the best.
    """

    name: str
    repeats: list[SeedResult]

    @property
    def members(self) -> tuple[Run, ...]:
        """The runs of the lowest seed."""
        return self.repeats[0].members

    @property
    def runs(self) -> list[Run]:
        return [run for repeat in self.repeats for run in repeat.members]

    def values(self, score: str = "dice", region: Region | None = None) -> np.ndarray:
        """Return ``score`` for each case, averaged over the seeds."""
        return np.mean([repeat.values(score, region) for repeat in self.repeats], axis=0)

    def summarise_region(self, region: Region) -> dict[str, Any]:
        """Average ``summarise_label`` over the seeds. Counts can therefore be fractional."""
        return _average_summaries(
            [summarise_label(repeat.get_scores(region)) for repeat in self.repeats]
        )

    @property
    def mean_dice(self) -> float:
        return compute_nanmean(self.values())

    @property
    def seed_dice_sd(self) -> float | None:
        """The standard deviation of the seeds' mean Dice."""
        means = [repeat.mean_dice for repeat in self.repeats]
        return float(np.std(means, ddof=1)) if len(means) > 1 else None


@dataclass(frozen=True)
class Contrast:
    first: Entry
    second: Entry
    difference: Difference


Quantity = Callable[[SeedResult], np.ndarray]


@dataclass
class EvaluationSplit:
    """The cross-validation, or a test set. ``baseline`` is the name of one of its models.

    ``best_folds`` are displayed, but excluded from significance tests and model selection.
    """

    references: dict[str, Path]
    patients: dict[str, str]
    entries: list[Entry]
    baseline: str | None = None
    best_folds: list[Entry] = field(default_factory=list)

    @property
    def models(self) -> list[Entry]:
        return [entry for entry in self.entries if len(entry.members) == 1]

    @property
    def ensembles(self) -> list[Entry]:
        return [entry for entry in self.entries if len(entry.members) > 1]

    @property
    def runs_by_model(self) -> dict[str, list[Run]]:
        return {entry.name: entry.runs for entry in self.models}

    @property
    def has_seeds(self) -> bool:
        return any(len(entry.repeats) > 1 for entry in self.entries)

    @property
    def ranked_models(self) -> list[Entry]:
        return sorted(self.models, key=lambda entry: -entry.mean_dice)

    @property
    def model_pairs(self) -> list[tuple[Entry, Entry]]:
        """All pairs if ``baseline`` is ``None``, since the best model is selected by score."""
        ranked = self.ranked_models
        if self.baseline is None:
            return list(itertools.combinations(ranked, 2))
        (baseline,) = (entry for entry in ranked if entry.name == self.baseline)
        return [(entry, baseline) for entry in ranked if entry is not baseline]

    def compute_contrasts(
        self,
        quantity: Quantity,
        weights: np.ndarray | None = None,
        pairs: Sequence[tuple[Entry, Entry]] | None = None,
    ) -> list[Contrast]:
        """Test any quantity, with Holm's correction over the pairs: by default, ``model_pairs``.

        ``quantity`` gives one seed's value for each case, in the order of ``patients``.
        ``compute_paired_difference`` documents ``weights``.
        """
        pairs = self.model_pairs if pairs is None else pairs
        entries = {entry for pair in pairs for entry in pair}
        values = {
            entry: np.array([quantity(repeat) for repeat in entry.repeats]) for entry in entries
        }
        patients = list(self.patients.values())
        differences = [
            compute_paired_difference(values[a], values[b], patients, weights) for a, b in pairs
        ]
        return [
            Contrast(*p, d) for p, d in zip(pairs, apply_holm_correction(differences), strict=True)
        ]

    def compute_model_contrasts(
        self, score: str = "dice", region: Region | None = None
    ) -> list[Contrast]:
        return self.compute_contrasts(lambda repeat: repeat.values(score, region))

    def compute_headline_contrasts(self) -> list[Contrast]:
        """Test Dice: each model against ``baseline``, or else the best against each other."""
        best_model = self.ranked_models[0]
        return [
            contrast
            for contrast in self.compute_model_contrasts()
            if self.baseline or contrast.first is best_model
        ]

    def compute_ensemble_contrasts(self) -> list[Contrast]:
        best_model = self.ranked_models[0]
        return self.compute_contrasts(
            SeedResult.values, pairs=[(ensemble, best_model) for ensemble in self.ensembles]
        )


def compute_nanmean(values: np.ndarray) -> float:
    scored = values[~np.isnan(values)]
    return float(scored.mean()) if len(scored) else math.nan


def _average_summaries(summaries: Sequence[Any]) -> Any:
    if isinstance(summaries[0], dict):
        return {
            key: _average_summaries([summary[key] for summary in summaries]) for key in summaries[0]
        }
    valid_values = [summary for summary in summaries if summary is not None]
    return (
        statistics.fmean(valid_values)
        if len(set(valid_values)) > 1
        else next(iter(valid_values), None)
    )


def select_best_folds(validation: EvaluationSplit) -> list[Entry]:
    """Restrict each seed to its best fold and that fold's cases, as the MFP-Net paper does."""
    return [
        Entry(
            f"{model.name}, best fold only (optimistic)",
            list(map(_select_best_fold, model.repeats)),
        )
        for model in validation.models
    ]


def _select_best_fold(repeat: SeedResult) -> SeedResult:
    (run,) = repeat.members
    candidates = []
    for number, fold in run.folds.items():
        single_fold_run = replace(
            run, model=StoredModel(run.model.folder, [str(number)]), folds={number: fold}
        )
        if table := {case: repeat.table[case] for case in fold.cases if case in repeat.table}:
            candidates.append(
                SeedResult((single_fold_run,), {case: repeat.masks[case] for case in table}, table)
            )
    return candidates[np.nanargmax([candidate.mean_dice for candidate in candidates])]
