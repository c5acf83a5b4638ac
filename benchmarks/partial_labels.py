"""Measures how much of the gap to full annotation the marginal loss closes.

    python benchmarks/partial_labels.py RAW/Dataset030_ACDC WORK --device cuda --epochs 20

It trains sunetpp-tuned with one budget on each condition, and scores the same held-out patients:

    few      5 patients with all labels
    partial  those, and 45 patients with one label each
    full     the same 50 patients with all labels
    ignore   as partial, but as a trainer sees it that has no marginal loss (optional)

The source has one channel, and a case's name up to its first underscore is its patient. Repeating
the command continues it. docs/measurements.md has the options for a slow CPU.
"""

import argparse
import hashlib
import json
import os
from itertools import chain
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_sunetpp import crossval, evaluate
from nnunet_sunetpp.storage.annotations import (
    ANNOTATIONS_KEY,
    mask_unannotated,
    record_annotations,
)

CONDITIONS = ("few", "partial", "full", "ignore")
FEW_COUNT, FULL_COUNT = 5, 50
SHRUNK_PIXEL_MM, SHRUNK_SIZE = 3.0, 80


def list_patients(source: Path) -> list[list[str]]:
    """Return each patient's cases in a fixed random order, without patients that repeat a scan."""
    cases: dict[str, list[str]] = {}
    owners: dict[bytes, str] = {}
    duplicates = set()
    for path in sorted(source.glob("imagesTr/*_0000.nii.gz")):
        patient = path.name.partition("_")[0]
        cases.setdefault(patient, []).append(path.name.removesuffix("_0000.nii.gz"))
        digest = hashlib.sha256(sitk.GetArrayFromImage(sitk.ReadImage(path)).tobytes()).digest()
        if owners.setdefault(digest, patient) != patient:
            duplicates.add(patient)
    return [cases[p] for p in np.random.default_rng(0).permutation(sorted({*cases} - duplicates))]


def shrink_volume(volume: sitk.Image, interpolator: int) -> sitk.Image:
    """Resample the centre of each slice to ``SHRUNK_SIZE`` pixels of ``SHRUNK_PIXEL_MM``."""
    size, spacing = np.array(volume.GetSize()), np.array(volume.GetSpacing())
    corner = (size[:2] - 1 - (SHRUNK_SIZE - 1) * SHRUNK_PIXEL_MM / spacing[:2]) / 2
    return sitk.Resample(
        volume,
        [SHRUNK_SIZE, SHRUNK_SIZE, int(size[2])],
        interpolator=interpolator,
        outputOrigin=volume.TransformContinuousIndexToPhysicalPoint([*corner, 0.0]),
        outputSpacing=[SHRUNK_PIXEL_MM, SHRUNK_PIXEL_MM, spacing[2]],
        outputDirection=volume.GetDirection(),
    )


def write_condition(condition: str, patients: list[list[str]], options: argparse.Namespace) -> str:
    """Write a data set whose only fold validates on the held-out patients, and return its name."""
    name = f"Dataset{901 + CONDITIONS.index(condition)}_{condition}"
    raw, preprocessed = (options.work / kind / name for kind in ("raw", "preprocessed"))
    if (raw / "dataset.json").exists():
        return name
    for directory in (raw / "imagesTr", raw / "labelsTr", preprocessed):
        directory.mkdir(parents=True, exist_ok=True)
    dataset_json = json.loads((options.source / "dataset.json").read_text())
    labels = dataset_json["labels"]
    names = [label for label in labels if label != "background"]
    training = patients[: FEW_COUNT if condition == "few" else FULL_COUNT]
    held_out = patients[FULL_COUNT:][: options.held_out]
    annotated = {
        case: [names[index % len(names)]]
        for index, cases in enumerate(training[FEW_COUNT:])
        for case in cases
        if condition in ("partial", "ignore")
    }
    split = {"train": [*chain(*training)], "val": [*chain(*held_out)]}
    for case in (*split["train"], *split["val"]):
        paths = (f"imagesTr/{case}_0000.nii.gz", f"labelsTr/{case}.nii.gz")
        image, mask = (sitk.ReadImage(options.source / path) for path in paths)
        mask.CopyInformation(image)
        if options.shrink:
            image = shrink_volume(image, sitk.sitkLinear)
            mask = shrink_volume(mask, sitk.sitkNearestNeighbor)
        pixels, values = map(sitk.GetArrayFromImage, (image, mask))
        values = mask_unannotated(values, [pixels], labels, annotated.get(case, names))
        (mask := sitk.GetImageFromArray(values)).CopyInformation(image)
        for volume, path in zip((image, mask), paths, strict=True):
            sitk.WriteImage(volume, raw / path)
    dataset_json = record_annotations(dataset_json, annotated)
    if condition == "ignore":
        del dataset_json["sunetpp"][ANNOTATIONS_KEY]
    dataset_json["numTraining"] = len(split["train"]) + len(split["val"])
    (preprocessed / "splits_final.json").write_text(json.dumps([split]))
    (raw / "dataset.json").write_text(json.dumps(dataset_json))
    return name


def train_and_score(name: str, options: argparse.Namespace) -> list[float]:
    """Print each run's Dice for each label, and return each run's mean over the labels."""
    budget = {key: getattr(options, key) for key in ("epochs", "iterations", "batch_size")}
    outcome = crossval(
        name,
        ["sunetpp-tuned"],
        seeds=options.seeds,
        settings=budget,
        device=options.device,
        at_once=options.jobs,
        save_probabilities=False,
    )
    if outcome.failures:
        raise SystemExit(str(outcome.failures))
    means = []
    for summary in sorted(
        (options.work / "results" / name).glob("*/fold_0/validation/summary.json")
    ):
        model = summary.parents[2].name
        directories = (options.work / "raw" / name / "labelsTr", summary.parent)
        scores = evaluate(*directories, options.work / "scores" / name / model, predicted_only=True)
        dice = {label["name"]: label["dice"]["mean"] for label in scores["labels"].values()}
        means.append(float(np.mean([*dice.values()])))
        by_label = ", ".join(f"{label} {value:.4f}" for label, value in dice.items())
        print(f"{name} {model}: {means[-1]:.4f} ({by_label}), {scores['cases']} cases", flush=True)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="a fully labelled raw data set")
    parser.add_argument("work", type=Path, help="a directory for one set of options")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS[:3])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device")
    parser.add_argument("--jobs", type=int, help="the number of seeds that train in parallel")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--iterations", type=int, default=250)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--held-out", type=int, help="the number of scored patients (default: all)")
    parser.add_argument("--shrink", action="store_true", help="use 80×80 pixels of 3 mm")
    options = parser.parse_args()
    for kind in ("raw", "preprocessed", "results"):
        (directory := options.work.absolute() / kind).mkdir(parents=True, exist_ok=True)
        os.environ[f"nnUNet_{kind}"] = str(directory)
    patients = list_patients(options.source)
    dice = {
        condition: train_and_score(write_condition(condition, patients, options), options)
        for condition in options.conditions
    }
    means = {condition: np.mean(values) for condition, values in dice.items()}
    for condition, values in dice.items():
        line = f"{condition}: Dice {means[condition]:.4f}, {min(values):.4f} to {max(values):.4f}"
        if condition in ("partial", "ignore") and {"few", "full"} <= means.keys():
            fraction = (means[condition] - means["few"]) / (means["full"] - means["few"])
            line += f", closes {fraction:.0%} of the gap"
        print(line)


if __name__ == "__main__":
    main()
