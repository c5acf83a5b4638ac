"""Finds the runs, checks that they are comparable, and scores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.organs import MAX_DETAILED_LABEL_COUNT, select_lesion_labels
from nnunet_sunetpp.evaluation.scores import DEFAULT_TOLERANCE_MM
from nnunet_sunetpp.evaluation.statistics import compute_nested_cv_score
from nnunet_sunetpp.evaluation.units import get_length_unit
from nnunet_sunetpp.experiments.compare import budgets, fairness
from nnunet_sunetpp.experiments.compare.entries import Entry, EvaluationSplit, select_best_folds
from nnunet_sunetpp.experiments.compare.presentation import resolve_display_names
from nnunet_sunetpp.experiments.compare.runs import (
    Run,
    find_model_name,
    find_runs,
    group_runs_by_model,
)
from nnunet_sunetpp.experiments.compare.scoring import ComparisonScorer
from nnunet_sunetpp.experiments.crossval.advice import format_retraining_advice
from nnunet_sunetpp.experiments.evaluate import check_tolerance
from nnunet_sunetpp.storage.cohorts import (
    Cohort,
    read_cohorts,
    read_registered_cohorts,
    register_cohorts,
)
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.label_sets import LabelSet, read_label_set
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.utils.reporting import Progress

_BUDGET_ADVICE = "The model with more training must be the --baseline, or clearly lose. "


@dataclass(frozen=True)
class ReportSection:
    """A split, with its table file prefix, its scores subdirectory and its title."""

    split: EvaluationSplit
    prefix: str
    folder: str
    title: str

    @property
    def title_suffix(self) -> str:
        return f"on the {self.title}" if self.prefix else f"in {self.title}"


@dataclass
class Comparison:
    """``runs`` has every seed of every model. ``validation.models`` has one entry a model."""

    dataset: Dataset
    runs: list[Run]
    labels: LabelSet
    tolerance_mm: float
    problems: list[str]
    caveats: list[str]
    validation: EvaluationSplit
    test: EvaluationSplit | None
    external: dict[str, EvaluationSplit] = field(default_factory=dict)
    # For each pair of models whose budgets differ in a fair way, a sentence that states them
    budget_notes: list[str] = field(default_factory=list)

    @cached_property
    def lesion_labels(self) -> LabelSet:
        """``labels`` without the organs."""
        cases = self.validation.entries[0].repeats[0].table.values()
        return replace(self.labels, names=select_lesion_labels(self.labels.names, cases))

    @property
    def has_many_labels(self) -> bool:
        return len(self.labels.names) > MAX_DETAILED_LABEL_COUNT

    @property
    def length_unit(self) -> str:
        return get_length_unit(next(iter(self.validation.references.values())))

    @property
    def report_sections(self) -> list[ReportSection]:
        """The cross-validation comes first."""
        sections = [ReportSection(self.validation, "", "validation", "cross-validation")]
        sections += [ReportSection(self.test, "test_", "test", "test set")] if self.test else []
        return sections + [
            ReportSection(split, f"test_{name}__", f"test_{name}", f"external test set {name}")
            for name, split in self.external.items()
        ]

    @property
    def best(self) -> Entry:
        """Chosen on the cross-validation alone. In a tie, a single model wins."""
        return max(self.validation.entries, key=lambda entry: entry.mean_dice)

    def compute_nested_cv_dice(self) -> float:
        folds = self.runs[0].get_validation_folds()
        scores = np.array([entry.values() for entry in self.validation.entries])
        return compute_nested_cv_score(
            scores, np.array([folds[c] for c in self.validation.patients])
        )


def build_comparison(
    dataset: int | str,
    models: Sequence[str] | None = None,
    folds: Sequence[int] | None = None,
    *,
    seeds: Sequence[int] | None = None,
    baseline: str | None = None,
    names: Mapping[str, str] | None = None,
    test_sets: Mapping[str, str | Path] | None = None,
    best_fold: bool = False,
    allow_unequal: bool = False,
    ensembles: bool = True,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
    progress: Progress | None = None,
) -> Comparison:
    """Compute the results that ``compare`` reports, without writing the report."""
    check_tolerance(tolerance_mm)
    data = Dataset.find(dataset)
    dataset_snapshot = Snapshot(data)
    finished_runs = find_runs(dataset_snapshot, models, folds, seeds)
    caveats: list[str] = []
    runs_by_model = group_runs_by_model(finished_runs, caveats)
    runs = [run for model_runs in runs_by_model.values() for run in model_runs]
    names_by_model = resolve_display_names(runs_by_model, names or {})
    baseline = (
        None if baseline is None else names_by_model[find_model_name(runs_by_model, baseline)]
    )
    runs_by_model = {names_by_model[name]: model_runs for name, model_runs in runs_by_model.items()}
    changes = fairness.find_changes(dataset_snapshot, runs)
    if changes and not allow_unequal:
        stale = [run.model.folder for run in runs if fairness.find_changes(dataset_snapshot, [run])]
        raise SunetppError(f"{' '.join(changes)} {format_retraining_advice(data, stale)}")
    problems = changes + fairness.find_problems(dataset_snapshot, runs)
    caveats += fairness.find_caveats(dataset_snapshot, runs_by_model)
    if not models and not seeds:
        started = {path.parent.name for path in data.results.glob("*__*__*/fold_[0-9]*")}
        unfinished = sorted(started - {run.model.folder.name for run in finished_runs})
        caveats += [f"{name} is left out: none of these folds is finished." for name in unfinished]
    external = _load_external_test_sets(data, test_sets or {}, runs, caveats)
    if missing := set(folds or ()) - {number for run in runs for number in run.folds}:
        raise SunetppError(f"No model has finished fold {min(missing)}.")
    budget_differences = budgets.find_budget_differences(runs)
    if problems and not allow_unequal:
        raise _make_unfair_error(problems + budget_differences)
    labels = read_label_set(data.dataset_json_file)
    scoring = ComparisonScorer(
        dataset_snapshot, runs_by_model, baseline, labels, tolerance_mm, caveats, progress
    )
    ensemble_members = (
        scoring.list_possible_ensembles() if ensembles and len(runs_by_model) > 1 else []
    )
    validation = scoring.score_validation_split(ensemble_members)
    if np.isnan(validation.entries[0].values()).all():
        raise SunetppError("No validation case has a label in its reference, so none has a score.")
    budget_notes = budgets.describe_fair_differences(validation) if budget_differences else []
    if budget_notes is None:
        problems += budget_differences
        if not allow_unequal:
            raise _make_unfair_error(problems, _BUDGET_ADVICE)
    validation.best_folds = select_best_folds(validation) if best_fold else []
    best_fold_runs = {entry.name: entry.runs for entry in validation.best_folds}
    test = (
        scoring.score_test_split(
            dataset_snapshot, ensemble_members, best_fold_runs, should_predict=False
        )
        if dataset_snapshot.test_cases
        else None
    )
    external_splits = {
        name: split
        for name, snapshot in external.items()
        if (
            split := scoring.score_test_split(
                snapshot, ensemble_members, best_fold_runs, should_predict=name in (test_sets or {})
            )
        )
    }
    return Comparison(
        data,
        runs,
        labels,
        tolerance_mm,
        problems,
        caveats,
        validation,
        test,
        external_splits,
        budget_notes or [],
    )


def _make_unfair_error(problems: Sequence[str], advice: str = "") -> SunetppError:
    return SunetppError(
        f"These runs are not comparable. {' '.join(problems)} {advice}Finish them with sunetpp "
        f"crossval, or choose among them with --models, --folds and --seeds. "
        f"--allow-unequal shows them anyway, with this stated at the top."
    )


def _load_external_test_sets(
    data: Dataset, test_sets: Mapping[str, str | Path], runs: Sequence[Run], caveats: list[str]
) -> dict[str, Snapshot]:
    """Load ``test_sets`` and the stored test sets. An unusable stored set only adds a caveat."""
    cohorts = read_cohorts(test_sets, data)
    snapshots = {cohort.name: Snapshot(data, cohort) for cohort in cohorts}
    for snapshot in snapshots.values():
        fairness.check_cohort_leakage(snapshot, runs)
    register_cohorts(data, cohorts)
    for name, directory in read_registered_cohorts(data).items():
        if name in snapshots:
            continue
        try:
            snapshot = Snapshot(data, Cohort.read(name, directory, data))
            fairness.check_cohort_leakage(snapshot, runs)
        except SunetppError:  # The message contains paths, which the report must not include.
            caveats.append(
                f"The test set {name} is left out, since it is gone or can no longer be used. "
                f"sunetpp compare --test-set {name}=DIR says why."
            )
        else:
            snapshots[name] = snapshot
    return snapshots
