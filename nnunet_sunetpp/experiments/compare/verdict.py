"""Summarizes a comparison as text: the finding, its evidence and the recommended model."""

import itertools
import math
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_sunetpp.evaluation.statistics import SIGNIFICANCE, Difference, compute_min_p_value
from nnunet_sunetpp.experiments.compare.comparison import Comparison
from nnunet_sunetpp.experiments.compare.entries import Contrast, Entry, EvaluationSplit, SeedResult
from nnunet_sunetpp.experiments.compare.runs import Run
from nnunet_sunetpp.storage.model_versions import join_version, list_model_versions, split_version


@dataclass
class Verdict:
    problems: list[str]
    headline: str
    evidence: list[str]
    choice: list[str]
    model_directories: list[Path]
    options: list[str]
    caveats: list[str]

    def format_command(self, with_variable: bool = False) -> str:
        """``with_variable`` writes paths from $nnUNet_results, for a report that is shared."""
        models = [
            f'"$nnUNet_results"/{shlex.quote("/".join(path.parts[-2:]))}'
            if with_variable
            else shlex.quote(str(path))
            for path in self.model_directories
        ]
        return " ".join(["sunetpp predict -m", *models, *self.options, "-i IN -o OUT"])

    def as_text(self) -> str:
        unfair = [f"NOT A FAIR COMPARISON: {problem}" for problem in self.problems]
        findings = [self.headline, *(f"  {line}" for line in self.evidence)]
        return "\n".join(
            [*unfair, *findings, *self.caveats, *self.choice, f"  {self.format_command()}"]
        )


def summarize_comparison(comparison: Comparison) -> Verdict:
    split = comparison.validation
    contrasts = split.compute_headline_contrasts()
    folds = sorted({number for run in comparison.best.members for number in run.folds})
    is_shared = all([*run.folds] == folds for run in comparison.best.members)
    options = ["--folds", *map(str, folds)] if is_shared else []
    return Verdict(
        problems=comparison.problems,
        headline=" ".join(
            [
                _describe_finding(split, contrasts),
                *comparison.budget_notes,
                *_describe_limitations(split, contrasts),
            ]
        ),
        evidence=[
            *map(_describe_contrast, contrasts),
            *_describe_version_changes(split, contrasts),
        ],
        choice=_describe_best_choice(comparison),
        model_directories=list(map(_get_versioned_path, comparison.best.members)),
        options=options,
        caveats=comparison.caveats,
    )


def _get_versioned_path(run: Run) -> Path:
    """Without its version, the path would select the newest one."""
    directory = run.model.folder
    return directory.with_name(join_version(directory.name, split_version(run.name)[1]))


def _is_earlier_version(earlier: Run, later: Run) -> bool:
    """Test both directions, since a fine-tuned directory does not list a model trained anew."""
    return earlier.version < later.version and any(
        (first.version, first.model.folder) in list_model_versions(second.model.folder)
        for first, second in ((earlier, later), (later, earlier))
    )


def _describe_version_changes(split: EvaluationSplit, reported: list[Contrast]) -> list[str]:
    """Test each model against its previous version, omitting the pairs in ``reported``."""
    pairs = []
    for entry in split.models:
        run = entry.members[0]
        earlier = [other for other in split.models if _is_earlier_version(other.members[0], run)]
        pairs += [(entry, max(earlier, key=lambda e: e.members[0].version))] if earlier else []
    contrasts = split.compute_contrasts(SeedResult.values, pairs=pairs) if pairs else []
    reported_pairs = [{contrast.first.name, contrast.second.name} for contrast in reported]
    return [
        f"New against old: {_describe_contrast(contrast)}"
        for contrast in contrasts
        if {contrast.first.name, contrast.second.name} not in reported_pairs
    ]


def _describe_finding(split: EvaluationSplit, contrasts: list[Contrast]) -> str:
    best_model = split.ranked_models[0]
    if not contrasts:
        dice = _format_dice(best_model)
        return f"{best_model.name} is the only model, with a mean Dice of {dice}."
    subject = split.baseline or best_model.name
    better: list[str] = []
    worse: list[str] = []
    tied: list[str] = []
    for contrast in contrasts:
        other = contrast.first if split.baseline else contrast.second
        is_better = bool(split.baseline) and contrast.difference.mean > 0
        (tied if not contrast.difference.is_clear else better if is_better else worse).append(
            other.name
        )
    if not better and not worse:
        others = join_names(tied, "or")
        return f"There is no clear difference in Dice between {subject} and {others}."
    if not better:
        rest = f", with no clear difference from {join_names(tied, 'or')}" if tied else ""
        return f"{subject} has a better Dice than {join_names(worse, 'and')}{rest}."
    have = "have" if len(better) > 1 else "has"
    sentences = [f"{join_names(better, 'and')} {have} a better Dice than {subject}."]
    sentences += [f"The Dice is worse for {join_names(worse, 'and')}."] if worse else []
    sentences += [f"There is no clear difference for {join_names(tied, 'or')}."] if tied else []
    return " ".join(sentences)


def _describe_limitations(split: EvaluationSplit, contrasts: list[Contrast]) -> list[str]:
    """Describe the limitations from too few patients or a single seed."""
    if not contrasts:
        return []
    limits, test_count = [], len(split.model_pairs)
    patients = contrasts[0].difference.patients
    is_underpowered = test_count * compute_min_p_value(patients) >= SIGNIFICANCE
    if is_underpowered and not any(contrast.difference.is_clear for contrast in contrasts):
        needed = next(
            n
            for n in itertools.count(patients)
            if test_count * compute_min_p_value(n) < SIGNIFICANCE
        )
        limits.append(
            f"There are too few patients for any difference to be significant: {patients} "
            f"{'is' if patients == 1 else 'are'} scored, and at least {needed} are needed."
        )
    if single := [entry.name for entry in split.models if len(entry.repeats) == 1]:
        which = f"for {join_names(single, 'and')}" if split.has_seeds else "each"
        limits.append(
            f"With one seed {which}, this holds for these trained models, and may not hold for "
            f"the methods."
        )
    return limits


def _format_dice(entry: Entry) -> str:
    if entry.seed_dice_sd is None:
        return f"{entry.mean_dice:.3f}"
    return f"{entry.mean_dice:.3f} (SD {entry.seed_dice_sd:.3f} over {len(entry.repeats)} seeds)"


def _describe_contrast(contrast: Contrast) -> str:
    first, second = contrast.first, contrast.second
    return (
        f"{first.name} {_format_dice(first)} against {second.name} {_format_dice(second)}: "
        f"{_format_difference(contrast.difference)}."
    )


def _format_difference(difference: Difference) -> str:
    interval = f"95% interval {difference.low:+.3f} to {difference.high:+.3f}, "
    result = "a clear difference" if difference.is_clear else "no clear difference"
    if compute_min_p_value(difference.patients) >= SIGNIFICANCE:
        result += ", as always with so few patients"
    elif difference.ranks_oppose:
        result += ", and the ranks point the other way"
    return (
        f"{difference.mean:+.3f} ({'' if math.isnan(difference.low) else interval}"
        f"Holm's p = {difference.holm_p:.2g}, n = {difference.cases}), {result}"
    )


def _describe_best_choice(comparison: Comparison) -> list[str]:
    best, split = comparison.best, comparison.validation
    lines = [f"The best choice is {best.name}, with a mean Dice of {best.mean_dice:.3f}."]
    if len(best.repeats) > 1:
        lines.append(
            f"That is the mean of {len(best.repeats)} seeds. The command uses the lowest seed."
        )
    lines += [
        f"Against {pair.second.name} alone, the gain is {_format_difference(pair.difference)}."
        for pair in split.compute_ensemble_contrasts()
        if pair.first is best
    ]
    if len(split.entries) > 1:
        nested_cv_dice = comparison.compute_nested_cv_dice()
        lines.append(
            f"That score helped to choose it among {len(split.entries)}, and so is optimistic."
            if math.isnan(nested_cv_dice)
            else f"Choosing among the {len(split.entries)} on other folds than the scored one "
            f"gives {nested_cv_dice:.3f}."
        )
    for section in comparison.report_sections[1:]:
        for entry in section.split.entries:
            if entry.name != best.name or math.isnan(entry.mean_dice):
                continue
            scored, total = int(np.isfinite(entry.values()).sum()), len(entry.values())
            lines.append(
                f"On the {section.title}, which had no part in the choice, its mean Dice is "
                f"{entry.mean_dice:.3f} over {scored} case{'s' * (scored > 1)}."
                + f" The reference is empty in the other {total - scored}."
                * (scored < total)
            )
    return lines


def join_names(names: list[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
