"""Generates a paper's methods paragraph, using only what the runs recorded."""

from collections.abc import Iterable, Sequence

from nnunet_sunetpp import __version__
from nnunet_sunetpp.evaluation.statistics import MAX_EXACT_PATIENT_COUNT, RESAMPLES
from nnunet_sunetpp.experiments.compare.comparison import Comparison
from nnunet_sunetpp.experiments.compare.entries import Entry, EvaluationSplit
from nnunet_sunetpp.experiments.compare.fairness import describe_budgets, describe_versions
from nnunet_sunetpp.experiments.compare.run_metadata import NONE, NOT_RECORDED, RELEASE
from nnunet_sunetpp.experiments.compare.verdict import join_names
from nnunet_sunetpp.storage.checkpoint import FINAL_CHECKPOINT

_METADATA_PHRASES = {
    "encoder": "the encoder {}",
    "normalisation": "the intensity normalisation {}",
    "patch": "a patch size of {}",
    "batch": "a batch size of {}",
    "loss": "the loss {}",
    "optimiser": "the optimiser {}",
    "learning rate": "a base learning rate of {}",
    "schedule": 'the learning-rate schedule "{}"',
    "lesion pasting": "lesion pasting of {}",
    "augmentation": "{}",
    "precision": "{} precision",
    "device": "the device {}",
    RELEASE: "nnU-Net {}",
}


def format_methods_paragraph(comparison: Comparison) -> str:
    split = comparison.validation
    unfair = [f"This is not a fair comparison. {' '.join(comparison.problems)}"]
    sentences = [
        *(unfair if comparison.problems else ()),
        _describe_design(comparison),
        *describe_versions(split.runs_by_model),
        describe_budgets(split.runs_by_model),
        *_describe_seeds(split.models),
        *_describe_training_setup(split.models),
        *_describe_checkpoints(split.models),
        *(
            f"The {section.title} ({size}) was predicted by each model's folds together."
            for section in comparison.report_sections[1:]
            for size in [_describe_sample_size(section.split)]
        ),
        "Whole volumes were scored. The primary score was each case's Dice, averaged over the "
        "labels in its reference.",
        *_describe_partial_cases(comparison),
        *(_describe_statistical_tests(split) if len(split.models) > 1 else ()),
        f"The analysis used nnunet-sunetpp {__version__}.",
    ]
    return " ".join(sentences)


def _describe_partial_cases(comparison: Comparison) -> list[str]:
    count = len(comparison.labels.unannotated)
    sentence = (
        f"Only some labels were annotated in {_format_count(count, 'case')}. There, the trainers "
        f"of nnunet-sunetpp used a marginal loss, other trainers ignored all unannotated voxels, "
        f"and only the annotated labels were scored."
    )
    return [sentence] if count else []


def _describe_sample_size(split: EvaluationSplit) -> str:
    patients = _format_count(len({*split.patients.values()}), "patient")
    return f"{_format_count(len(split.patients), 'case')} of {patients}"


def _format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _describe_design(comparison: Comparison) -> str:
    split, planned = comparison.validation, len(comparison.dataset.splits)
    used = len(set.intersection(*(set(run.folds) for run in comparison.runs)))
    design = f"{used}-fold cross-validation"
    if planned and used != planned:
        design = f"{_format_count(used, 'fold')} of a {planned}-fold cross-validation"
    names = join_names([entry.name for entry in split.models], "and")
    return f"We evaluated {names} with nnU-Net, in {design}, on {_describe_sample_size(split)}."


def _group_by_value(models: Sequence[Entry], values: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs of a subject and the value that its models share. Empty values are left out."""
    groups: dict[str, list[str]] = {}
    for entry, value in zip(models, values, strict=True):
        groups.setdefault(value, []).append(entry.name)
    is_shared = len(groups) == 1 and len(models) > 1
    return [
        ("Each model" if is_shared else join_names(n, "and"), v) for v, n in groups.items() if v
    ]


def _describe_seeds(models: Sequence[Entry]) -> list[str]:
    def describe_entry(entry: Entry) -> str:
        known = [str(run.seed) for run in entry.runs if run.seed is not None]
        if len(known) > 1:
            return f"the seeds {join_names(known, 'and')}, whose scores were averaged"
        return f"one seed ({known[0]})" if known else ""

    return [
        f"{subject} had {value}."
        for subject, value in _group_by_value(models, map(describe_entry, models))
    ]


def _describe_training_setup(models: Sequence[Entry]) -> list[str]:
    def describe_entry(entry: Entry) -> str:
        folds, phrases = [fold for run in entry.runs for fold in run.folds.values()], []
        for name, phrase in _METADATA_PHRASES.items():
            values = list(dict.fromkeys(fold.metadata[name] for fold in folds))
            if NOT_RECORDED not in values and values != [NONE]:
                phrases.append(phrase.format(" or ".join(values)))
        phrases += ["deep supervision"] * all(
            f.metadata["deep supervision"] == "true" for f in folds
        )
        is_fine_tuned = any(
            not origin.name.startswith("the encoder ") for fold in folds for origin in fold.origins
        )
        phrases += ["pretrained weights"] * is_fine_tuned
        phrases += ["early stopping on the validation fold"] * any(f.may_stop_early for f in folds)
        return join_names(phrases, "and") if phrases else ""

    return [
        f"{subject} used {value}."
        for subject, value in _group_by_value(models, map(describe_entry, models))
    ]


def _describe_checkpoints(models: Sequence[Entry]) -> list[str]:
    records = [f.validation for entry in models for run in entry.runs for f in run.folds.values()]
    is_final = all(record and record.checkpoint == FINAL_CHECKPOINT for record in records)
    return ["Each fold was scored at its final checkpoint."] if is_final else []


def _describe_statistical_tests(split: EvaluationSplit) -> list[str]:
    tested = f"Each model was compared with {split.baseline}" if split.baseline else ""
    sentences = [f"{tested or 'All pairs of models were compared'}, paired by case."]
    seeds = {max(len(a.repeats), len(b.repeats)) for a, b in split.model_pairs}
    if max(seeds) > 1:
        sentences.append(
            "The 95% confidence intervals and two-sided p-values combine the variance between "
            "patients with the variance between seeds, by the method of Banerjee (1961)."
        )
    if min(seeds) == 1:
        sentences.append(
            f"Between models with one seed each, we used a 95% percentile bootstrap interval "
            f"({RESAMPLES:,} resamples of patients) and the two-sided Wilcoxon signed-rank test "
            f"(exact, if at most {MAX_EXACT_PATIENT_COUNT} patients differ), which do not cover "
            f"the variation between training runs."
        )
    if len(split.model_pairs) > 1:
        count = len(split.model_pairs)
        sentences.append(f"The p-values were corrected for {count} comparisons by Holm's method.")
    return [*sentences, "The significance level was 0.05."]
