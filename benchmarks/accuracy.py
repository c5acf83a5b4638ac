"""Stores the scores of the accuracy comparison, and prints its tables from them.

    python benchmarks/accuracy.py shrink 20    gives a planned data set small patches
    python benchmarks/accuracy.py keep 20      adds its finished runs to accuracy.csv
    python benchmarks/accuracy.py tables

Timed runs of another computer go to another file, which --scores names.
For runs of a fixed length, --minutes states the CPU time of a fold, and --pattern selects them.
The runs take hours, so the scores outlive the models. docs/measurements.md has the commands.
"""

import argparse
import csv
import io
import itertools
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from nnunet_sunetpp.evaluation.froc import FrocCurve
from nnunet_sunetpp.evaluation.lesions import SIZE_CLASSES
from nnunet_sunetpp.evaluation.statistics import apply_holm_correction, compute_paired_difference
from nnunet_sunetpp.utils.atomic import write_json, write_text

TUNED = "sunetpp-tuned"
RATES = (1, 4)
BUDGETS = ("minutes=", "epochs=", "iterations=")
Row = dict[str, str]
Runs = dict[tuple[str, float], list[Row]]


def shrink_patches(dataset_id: int) -> None:
    """64×64 or 32×64×64, with as many stages as nnU-Net would plan for such a patch."""
    from nnunet_sunetpp.storage.dataset import Dataset

    for path in Dataset.find(dataset_id).preprocessed.glob("nnUNet*Plans.json"):
        plans = json.loads(path.read_text())
        for name, patch in (("2d", [64, 64]), ("3d_fullres", [32, 64, 64])):
            plans["configurations"][name]["patch_size"] = patch
            arguments = plans["configurations"][name]["architecture"]["arch_kwargs"]
            extra_stage_count, arguments["n_stages"] = max(arguments["n_stages"] - 5, 0), 5
            for key, value in arguments.items():
                if isinstance(value, list) and extra_stage_count:
                    arguments[key] = value[:-extra_stage_count]
        write_json(path, plans)


def store_scores(
    dataset_id: int, folds: list[int], file: Path, pattern: str, stated_minutes: float | None
) -> None:
    from nnunet_sunetpp.experiments.catalogue import get_name_without_seed
    from nnunet_sunetpp.experiments.compare.comparison import build_comparison
    from nnunet_sunetpp.storage.dataset import Dataset
    from nnunet_sunetpp.storage.model import StoredModel

    dataset, rows = (
        Dataset.find(dataset_id),
        {tuple(row.values())[:6]: row for row in read_rows(file)},
    )
    for model_directory in sorted(dataset.results.glob(pattern)):
        if not all((model_directory / f"fold_{k}/validation/summary.json").exists() for k in folds):
            continue
        settings = StoredModel.find(model_directory).first_checkpoint.settings
        comparison = build_comparison(
            dataset_id, [model_directory.name], folds, seeds=[settings["seed"]], ensembles=False
        )
        (run,), (repeat,) = comparison.runs, comparison.validation.models[0].repeats
        lesion = list(comparison.labels.names)[-1]
        scores = repeat.get_scores(lesion)
        curve = FrocCurve(
            [case_scores.detections for case_scores in scores if case_scores.detections]
        )
        parts = get_name_without_seed(model_directory.name).split(":")
        model = ":".join(part for part in parts if not part.startswith(BUDGETS))
        minutes = stated_minutes or settings.get("minutes")
        minutes = minutes or infer_minutes(
            list(rows.values()), dataset.name, model, run.folds[folds[0]].iterations
        )
        for index, case in enumerate(repeat.table):
            fold, predicted = run.get_validation_folds()[case], scores[index].prediction
            values = {
                "dataset": dataset.name,
                "model": model,
                "minutes": f"{minutes:g}",
                "seed": settings["seed"],
                "fold": fold,
                "case": case,
                "iterations": run.folds[fold].iterations,
                "all_labels_dice": f"{repeat.values()[index]:.4f}",
                "last_label_dice": f"{scores[index].dice:.4f}",
                "false_lesions": int(np.sum(predicted.best_iou == 0)),
                "small_lesions": curve.count_lesions(SIZE_CLASSES[0])[index],
                **{
                    f"found_at_{r}": f"{curve.count_detected(r, SIZE_CLASSES[0])[index]:.3g}"
                    for r in RATES
                },
            }
            row = {name: str(value) for name, value in values.items()}
            rows[tuple(row.values())[:6]] = row
    text = io.StringIO()
    writer = csv.DictWriter(text, list(next(iter(rows.values()))), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row for _, row in sorted(rows.items()))
    write_text(file, text.getvalue())


def infer_minutes(rows: list[Row], dataset: str, model: str, iterations: int) -> float:
    """A run of fixed length repeats a timed run of another computer, if it is within 2% of it."""
    counts = defaultdict(list)
    for row in rows:
        if (row["dataset"], row["model"]) == (dataset, model):
            counts[float(row["minutes"])].append(int(row["iterations"]))
    (minutes,) = (
        key
        for key, iteration_counts in counts.items()
        if abs(iterations / np.mean(iteration_counts) - 1) < 0.02
    )
    return minutes


def read_rows(file: Path) -> list[Row]:
    return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def group_by_seed(rows: list[Row], column: str) -> np.ndarray:
    """A row for each seed, and a column for each case."""
    seeds = len({row["seed"] for row in rows})
    return np.array([float(row[column]) for row in rows]).reshape(seeds, -1)


def print_table(runs: Runs, column: str) -> None:
    """Each model's own scores."""
    print(
        "| Model | Minutes | Seeds | Iterations | Dice | By seed | Folds 3 and 4 "
        f"| Small lesions found at {' and '.join(map(str, RATES))} | False per case |"
    )
    for (model, minutes), rows in runs.items():
        dice, is_late = group_by_seed(rows, column), group_by_seed(rows, "fold")[0] > 2
        detection_counts = (
            f"{group_by_seed(rows, f'found_at_{rate}').sum(1).mean():.1f}" for rate in RATES
        )
        small_lesion_count = group_by_seed(rows, "small_lesions")[0].sum()
        cells = [
            *(
                f"`{model}`",
                f"{minutes:g}",
                len(dice),
                f"{group_by_seed(rows, 'iterations').mean():.0f}",
            ),
            f"{np.nanmean(dice):.3f}",
            ", ".join(f"{seed_dice:.3f}" for seed_dice in np.nanmean(dice, axis=1)),
            f"{np.nanmean(dice[:, is_late]):.3f}" if is_late.any() else "",
            f"{' and '.join(detection_counts)} of {small_lesion_count:.0f}",
            f"{group_by_seed(rows, 'false_lesions').mean():.1f}",
        ]
        print("|", " | ".join(map(str, cells)), "|")


def print_differences(runs: Runs, column: str) -> None:
    """Compare the tuned model with each other model that trained for at least as long."""
    pairs = [
        (tuned_key, other_key)
        for tuned_key, other_key in itertools.product(runs, runs)
        if tuned_key[0] == TUNED != other_key[0] and tuned_key[1] <= other_key[1]
    ]
    if not pairs:
        return
    cases = list(dict.fromkeys(row["case"] for row in runs[pairs[0][0]]))
    dice = {key: group_by_seed(rows, column) for key, rows in runs.items()}
    tests = apply_holm_correction(
        [
            compute_paired_difference(dice[tuned_key], dice[other_key], cases)
            for tuned_key, other_key in pairs
        ]
    )
    print("\n| Its minutes | Against | Minutes | Lead (95% interval) | p | Holm's p |")
    for (tuned_key, other_key), test in zip(pairs, tests, strict=True):
        difference = f"{test.mean:+.3f} ({test.low:+.3f} to {test.high:+.3f})"
        cells = [f"{tuned_key[1]:g}", f"`{other_key[0]}`", f"{other_key[1]:g}", difference]
        print("|", " | ".join([*cells, f"{test.p:.2g}", f"{test.holm_p:.2g}"]), "|")


def print_tables(file: Path) -> None:
    datasets: dict[str, Runs] = defaultdict(lambda: defaultdict(list))
    for row in read_rows(file):
        datasets[row["dataset"]][row["model"], float(row["minutes"])].append(row)
    for name, runs in datasets.items():
        rows = next(iter(runs.values()))
        has_one_label = all(row["all_labels_dice"] == row["last_label_dice"] for row in rows)
        for column in ["last_label_dice"] + ([] if has_one_label else ["all_labels_dice"]):
            print(f"\n{name}, {column}")
            print_table(runs, column)
            print_differences(runs, column)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["shrink", "keep", "tables"])
    parser.add_argument("datasets", nargs="*", type=int)
    parser.add_argument("--folds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--scores", type=Path, default=Path(__file__).with_suffix(".csv"))
    parser.add_argument("--pattern", default="*__*__*", help="a glob of model directory names")
    parser.add_argument("--minutes", type=float)
    options = parser.parse_args()
    for dataset_id in options.datasets:
        shrink_patches(dataset_id) if options.step == "shrink" else store_scores(
            dataset_id, options.folds, options.scores, options.pattern, options.minutes
        )
    if options.step == "tables":
        print_tables(options.scores)


if __name__ == "__main__":
    main()
