"""The tables of a comparison."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from nnunet_sunetpp.evaluation.lesions import SIZE_CLASSES
from nnunet_sunetpp.evaluation.scores import SCORE_NAMES
from nnunet_sunetpp.evaluation.statistics import RESAMPLES
from nnunet_sunetpp.evaluation.units import MILLIMETRES, rename_unit, rename_unit_in_keys
from nnunet_sunetpp.experiments.compare.ablation import build_ablation_table
from nnunet_sunetpp.experiments.compare.comparison import Comparison
from nnunet_sunetpp.experiments.compare.cost import compute_run_cost
from nnunet_sunetpp.experiments.compare.entries import Contrast, Entry, EvaluationSplit, SeedResult
from nnunet_sunetpp.experiments.compare.fairness import describe_budgets
from nnunet_sunetpp.experiments.compare.run_metadata import RELEASE
from nnunet_sunetpp.report.publication import Table

_TITLES = ("Dice", "PPV", "Sensitivity", "HD95 (mm)", "MSD (mm)", "NSD")
_HEADINGS = dict(zip(SCORE_NAMES, _TITLES, strict=True))
_RULES = {"any_overlap": "any overlap", "iou_over_half": "IoU over 0.5"}
DIFFERENCE_COLUMNS = {
    "Difference": "{mean:+.3f}",
    "95% interval": "{low:+.3f} to {high:+.3f}",
    "p": "{p:.2g}",
    "Holm's p": "{holm_p:.2g}",
    "n": "{cases}",
    "Result": "{result}",
}
Summaries = list[tuple[dict[str, str], dict[str, Any]]]


def build_comparison_tables(comparison: Comparison) -> list[Table]:
    tables, unit = (
        [_build_cost_table(comparison), _build_metadata_table(comparison)],
        comparison.length_unit,
    )
    for section in comparison.report_sections:
        split = section.split
        summaries = [
            ({"label": name, "model": entry.name}, entry.summarise_region(region))
            for region, name in comparison.labels.names.items()
            for entry in split.entries
        ]
        section_tables = [
            _build_ranking_table(split),
            _build_seed_table(split),
            _build_difference_table(split),
            _build_label_difference_table(comparison, split),
        ]
        section_tables.append(build_ablation_table(split))
        summary_tables = [
            _build_score_table(comparison, summaries),
            _build_convention_table(summaries, split, unit),
        ]
        lesion_names = comparison.lesion_labels.names.values()
        lesion_summaries = [summary for summary in summaries if summary[0]["label"] in lesion_names]
        summary_tables += [
            _build_lesion_table(lesion_summaries, rule, split, unit) for rule in _RULES
        ]
        for table in summary_tables if split.has_seeds else ():
            table.note += " With several seeds, each figure is the mean of the seeds' figures."
        section_tables += summary_tables
        for table in section_tables:
            table.key = section.prefix + table.key
            table.title += f", {section.title_suffix}"
        tables += section_tables
    return [_rename_unit_in_table(table, unit) for table in tables if table.rows]


def _rename_unit_in_table(table: Table, unit: str) -> Table:
    columns = {rename_unit(k, unit): rename_unit(cell, unit) for k, cell in table.columns.items()}
    rows = [rename_unit_in_keys(row, unit) for row in table.rows]
    return replace(table, columns=columns, rows=rows)


def _build_ranking_table(split: EvaluationSplit) -> Table:
    rows = [
        {
            "model": entry.name,
            "dice_mean": entry.mean_dice,
            "dice_median": float(np.median(dice)) if len(dice) else None,
            "n": len(dice),
            "seeds": len(entry.repeats),
            "dice_sd_between_seeds": entry.seed_dice_sd,
        }
        for entry in sorted(split.entries, key=lambda entry: -entry.mean_dice)
        for dice in [entry.values()[~np.isnan(entry.values())]]
    ]
    columns = {"Model": "{model}", "Mean": "{dice_mean:.3f}", "Median": "{dice_median:.3f}"}
    note = (
        "A case's Dice is the mean over the labels that its reference holds. A + B is the mean of "
        "their probabilities. A validation case is predicted only by the folds that did not train "
        "on it, and a test case by all folds together."
    )
    if split.best_folds:
        rows += map(_build_best_fold_row, split.best_folds)
        note += (
            " A best fold is the one with the highest validation Dice, used alone as in the "
            "MFP-Net paper. In cross-validation it is scored on the cases that chose it, so its "
            "Dice is too high. These rows take no part in the tests or the choice."
        )
    if split.has_seeds:
        columns |= {"SD between seeds": "{dice_sd_between_seeds:.3f}", "Seeds": "{seeds}"}
        note += " With several seeds, it is also the mean over the seeds."
    return Table("ranking", "Dice of models and ensembles", columns | {"n": "{n}"}, rows, note)


def _build_best_fold_row(entry: Entry) -> dict[str, Any]:
    """The seeds' best folds may differ, and then so do their cases."""
    scored = [dice[~np.isnan(dice)] for dice in map(SeedResult.values, entry.repeats)]
    return {
        "model": entry.name,
        "dice_mean": float(np.mean([repeat.mean_dice for repeat in entry.repeats])),
        "dice_median": float(np.median(np.concatenate(scored))) if len(scored[0]) else None,
        "n": min(map(len, scored)),
        "seeds": len(entry.repeats),
        "dice_sd_between_seeds": entry.seed_dice_sd,
    }


def _build_seed_table(split: EvaluationSplit) -> Table:
    rows = [
        {"model": entry.name, "seed": run.seed, "run": run.name, "dice_mean": repeat.mean_dice}
        for entry in split.ranked_models
        for run, repeat in zip(entry.runs, entry.repeats, strict=True)
        if split.has_seeds
    ]
    columns = {"Model": "{model}", "Seed": "{seed}", "Mean Dice": "{dice_mean:.3f}"}
    note = "The runs of one model differ only in their seed, so their differences are chance."
    return Table("seeds", "Dice of each seed", columns, rows, note)


def describe_test_method(split: EvaluationSplit) -> str:
    """Describe the significance test between the entries of ``split``."""
    counts = [len(entry.repeats) for entry in split.entries]
    sentences = ["A difference is the first minus the second, paired by case."]
    if max(counts) > 1:
        sentences.append(
            "With several seeds, the interval and p cover both the patients and the training runs "
            "(Banerjee's method)."
        )
    if min(counts) == 1:
        sentences.append(
            f"With one seed on each side, the interval is from {RESAMPLES:,} bootstrap draws of "
            f"patients, p is from Wilcoxon's signed-rank test on each patient's mean, and the "
            f"ranks must point the same way as the mean."
        )
    clear = "A difference is clear if Holm's p is under 0.05 and the interval leaves out 0."
    return " ".join([*sentences, clear])


def build_contrast_row(contrast: Contrast) -> dict[str, Any]:
    result = "clear" if contrast.difference.is_clear else "no clear difference"
    names = {"first": contrast.first.name, "second": contrast.second.name}
    return names | asdict(contrast.difference) | {"result": result}


def _build_difference_table(split: EvaluationSplit) -> Table:
    rows = list(
        map(
            build_contrast_row,
            [*split.compute_model_contrasts(), *split.compute_ensemble_contrasts()],
        )
    )
    columns = {"First": "{first}", "Second": "{second}"} | DIFFERENCE_COLUMNS
    note = describe_test_method(split)
    note += " The pairs of models are corrected together, and so are the ensembles."
    return Table("differences", "Differences in Dice", columns, rows, note, text_columns=2)


def _build_label_difference_table(comparison: Comparison, split: EvaluationSplit) -> Table:
    rows = [
        {"label": name, "score": rename_unit(_HEADINGS[score], comparison.length_unit)}
        | build_contrast_row(contrast)
        for region, name in comparison.labels.names.items()
        for score in (("dice",) if comparison.has_many_labels else SCORE_NAMES)
        for contrast in split.compute_model_contrasts(score, region)
    ]
    names = {"Label": "{label}", "Score": "{score}", "First": "{first}", "Second": "{second}"}
    note = describe_test_method(split)
    note += " Each label and score is corrected by itself, so these are leads only."
    title = "Differences by label and score"
    return Table("label_differences", title, names | DIFFERENCE_COLUMNS, rows, note, 4)


def _build_score_table(comparison: Comparison, summaries: Summaries) -> Table:
    rows = [
        names
        | {
            f"{n}_{statistic}": summary[n][statistic]
            for n in SCORE_NAMES
            for statistic in ("mean", "sd", "n")
        }
        | {"missed_cases": summary["missed_cases"]}
        for names, summary in summaries
    ]
    columns = {"Label": "{label}", "Model": "{model}"}
    for name, heading in _HEADINGS.items():
        digits = 1 if name.endswith("_mm") else 3
        columns[heading] = f"{{{name}_mean:.{digits}f}} ± {{{name}_sd:.{digits}f}}"
    columns |= {"Missed": "{missed_cases:.4g}", "n": "{dice_n}"}
    if any(row["dice_n"] != row["nsd_n"] for row in rows):
        columns["n with distances"] = "{nsd_n}"
    note = (
        f"Mean ± SD over the n whole volumes whose reference holds the label. HD95 is the larger "
        f"directed 95th percentile between surfaces, MSD the mean distance in both directions, and "
        f"NSD the share of both surfaces within {comparison.tolerance_mm:g} "
        f"{comparison.length_unit}. A missed case has an empty prediction: it scores 0, and the "
        f"image's diagonal as its distances."
    ) + " Distances are in pixels (px)." * (comparison.length_unit != MILLIMETRES)
    return Table("scores", "Scores by label", columns, rows, note, text_columns=2)


def _build_convention_table(summaries: Summaries, split: EvaluationSplit, unit: str) -> Table:
    kinds = ("nnunet_mean_dice", "lits_dice_per_case", "global_dice")
    rows = [
        names
        | {kind: summary[kind] for kind in kinds}
        | {f"empty_{key}": value for key, value in summary["cases_without_reference"].items()}
        for names, summary in summaries
    ]
    columns = {
        "Label": "{label}",
        "Model": "{model}",
        "nnU-Net's Dice": "{nnunet_mean_dice:.3f}",
        "LiTS's Dice per case": "{lits_dice_per_case:.3f}",
        "Global Dice": "{global_dice:.3f}",
        "Empty cases marked": "{empty_with_false_positives:.4g} of {empty_n}",
        "Their false lesions": "{empty_false_positive_lesions:.0f}",
    }
    if unit == MILLIMETRES:
        columns["Their ml"] = "{empty_false_positive_ml:.2f}"
    note = (
        f"Of {len(split.patients)} cases. nnU-Net leaves out a case if both masks are empty, LiTS "
        f"scores it 1, and the global Dice pools all voxels. An empty case has no such label in "
        f"its reference."
    )
    return Table("conventions", "Other Dice conventions, and empty cases", columns, rows, note, 2)


def _build_lesion_table(
    summaries: Summaries, rule: str, split: EvaluationSplit, unit: str
) -> Table:
    columns, rows = {"Label": "{label}", "Model": "{model}"}, []
    keys = {size: size.replace(" ", "_") for size in SIZE_CLASSES if unit == MILLIMETRES}
    for size, key in keys.items():
        columns[f"Recall, {size}"] = f"{{recall_{key}:.2f}} (n = {{n_{key}}})"
    for names, summary in summaries:
        detection = dict(summary["lesions"][rule])
        sizes = detection.pop("recall_by_size")
        by_size = {f"{n}_{key}": v for size, key in keys.items() for n, v in sizes[size].items()}
        rows.append(names | detection | by_size)
    columns |= {"Recall": "{recall:.2f} (n = {reference})", "Precision": "{precision:.2f}"}
    columns |= {"F1": "{f1:.2f}", "False positives per case": "{false_positives_per_case:.1f}"}
    note = (
        f"Pooled over {len(split.patients)} cases. A lesion is a 6-connected component, and its "
        f"size is the diameter of a ball of its volume, or in 2D of a disk of its area. "
        f"It counts as found at {_RULES[rule]} with "
        f"one lesion of the other mask. Recall is the share that was found, out of the n lesions "
        f"in the references."
    )
    return Table(f"lesions_{rule}", f"Lesions at {_RULES[rule]}", columns, rows, note, 2)


def _build_cost_table(comparison: Comparison) -> Table:
    rows = [
        {
            "model": entry.name,
            "folds": len(entry.runs[0].folds),
            **compute_run_cost(entry.runs),
            "dice_mean": entry.mean_dice,
        }
        for entry in comparison.validation.models
    ]
    columns = {
        "Model": "{model}",
        "Dice": "{dice_mean:.3f}",
        "Parameters (M)": "{million_parameters:.2f}",
        "GFLOP per slice": "{gflop_per_slice:.1f}",
        "Iterations": "{iterations:,.0f}",
        "Training (min)": "{training_minutes:.1f}",
        "Peak memory (GiB)": "{peak_memory_gib:.1f}",
        "Seconds per case": "{seconds_per_case:.2f}",
        "Folds": "{folds}",
    }
    note = (
        "GFLOP are for one pass of the network as published over 512×512 voxels. Iterations and "
        "training time are a fold's mean. Peak memory is in training: the GPU's tensors, or on a "
        "CPU the whole process. A case's time is one fold's, with mirroring and resampling. Times "
        "are as recorded, whatever else the machine was doing."
    )
    note += f" {describe_budgets(comparison.validation.runs_by_model)}"
    return Table("cost", "Cost", columns, rows, note)


def _build_metadata_table(comparison: Comparison) -> Table:
    rows: list[dict[str, str]] = []
    models = comparison.validation.models
    for entry in models:
        folds = [fold.metadata for run in entry.runs for fold in run.folds.values()]
        rows.append({n: " / ".join(dict.fromkeys(f.get(n, "–") for f in folds)) for n in folds[0]})
    names = list(dict.fromkeys(name for row in rows for name in row))
    shared = [name for name in names if len({row.get(name) for row in rows}) == 1]
    table = [
        {"model": entry.name} | {name: row.get(name) for name in names}
        for entry, row in zip(models, rows, strict=True)
    ]
    differing = {
        name if name == RELEASE else name.capitalize().replace("_", " "): f"{{{name}}}"
        for name in names
        if name not in shared
    }
    columns = {"Model": "{model}"} | differing
    note = "The same for all: " + "; ".join(f"{name} {rows[0][name]}" for name in shared) + "."
    return Table("traits", "What else differs", columns, table, note, len(columns))
