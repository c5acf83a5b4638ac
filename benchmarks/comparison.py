"""Times sunetpp compare on 5 models with 3 seeds and 130 cases, before and after it has scores.

The scans and the stored runs are synthetic. One tiny fold is really trained, and its checkpoint is
stored again for every model, seed and fold. The masks are the references with random errors.
"""

import argparse
import os
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import get_trainer_from_args
from scipy import ndimage

from nnunet_sunetpp.experiments.catalogue import parse_model
from nnunet_sunetpp.experiments.crossval import crossval
from nnunet_sunetpp.experiments.crossval.nnunet_commands import build_function_command
from nnunet_sunetpp.storage.checkpoint import FINAL_CHECKPOINT, Checkpoint
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.records import ValidationRecord
from nnunet_sunetpp.utils.atomic import write_json
from nnunet_sunetpp.utils.installation import DIRECTORY_VARIABLES

NAME, SHAPE, SEEDS = "Dataset001_Synthetic", (8, 32, 32), 3
RATES = (0.01, 0.02, 0.03, 0.04, 0.05)


def save_image(array: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.GetImageFromArray(array)
    image.SetSpacing((2.0, 2.0, 4.0))
    sitk.WriteImage(image, path)


def generate_random_field(rng: np.random.Generator) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.normal(size=SHAPE), 1.5, mode="wrap")
    return field / field.std()


def write_data(cases: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A case's lesions are where its field is above 2."""
    raw, fields = (
        Dataset.from_name(NAME).raw,
        {f"case{k:03}": generate_random_field(rng) for k in range(cases)},
    )
    for case, field in fields.items():
        save_image((100 + 20 * field).astype(np.int16), raw / f"imagesTr/{case}_0000.nii.gz")
        save_image((field > 2).astype(np.uint8), raw / f"labelsTr/{case}.nii.gz")
    dataset_json = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "lesion": 1}}
    write_json(
        raw / "dataset.json", dataset_json | {"numTraining": cases, "file_ending": ".nii.gz"}
    )
    return fields


def train_checkpoint() -> Checkpoint:
    crossval(NAME, ["mfpnet"], device="cpu", prepare_only=True)
    budget_variables = {"SUNETPP_EPOCHS": "1", "SUNETPP_ITERATIONS": "2", "SUNETPP_BATCH_SIZE": "2"}
    os.environ.update(budget_variables)
    run = get_trainer_from_args(
        NAME, "2d", 0, "MFPNetTrainer", "nnUNetPlans", False, torch.device("cpu")
    )
    run.run_training()
    return Checkpoint.load(run.fold_files.final_checkpoint)


def store_run(
    source: Checkpoint, rate: float, seed: int, fields: dict[str, np.ndarray], data: Dataset
) -> None:
    model = parse_model(f"mfpnet:learning_rate={rate}:seed={seed}")
    model_directory, rng = (
        data.results / model.directory_name,
        np.random.default_rng([seed, int(100 * rate)]),
    )
    plans, record = source.plans, source.record
    assert record
    plans["configurations"]["2d"]["sunetpp"] |= model.settings
    model_directory.mkdir()
    write_json(model_directory / "plans.json", plans)
    shutil.copy(data.dataset_json_file, model_directory)
    for number, split in enumerate(data.splits):
        fold, summary = Fold(model_directory / f"fold_{number}"), []
        fold.validation.mkdir(parents=True)
        fold_record = replace(record, label_digests=dict.fromkeys(split["train"], ""))
        Checkpoint(fold.final_checkpoint, source.content).save(source.progress, fold_record)
        for case in split["val"]:
            logits = 4 * (fields[case] + (0.3 + 4 * rate) * generate_random_field(rng) - 2)
            lesion, stem = (1 / (1 + np.exp(-logits))).astype(np.float32), fold.validation / case
            save_image((lesion > 0.5).astype(np.uint8), stem.with_suffix(".nii.gz"))
            np.savez(stem, probabilities=np.stack([1 - lesion, lesion]))
            shutil.copy(data.preprocessed / f"nnUNetPlans_2d/{case}.pkl", fold.validation)
            counts = {"1": {"n_ref": int((fields[case] > 2).sum())}}
            summary.append({"prediction_file": f"{case}.nii.gz", "metrics": counts})
        ValidationRecord(FINAL_CHECKPOINT, True, [0.1]).save(fold.validation)
        write_json(fold.summary_file, {"metric_per_case": summary})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=130)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new working directory")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        root = options.keep or Path(temporary_directory)
        os.environ.update(
            {name: str(root / name) for name in DIRECTORY_VARIABLES}, nnUNet_n_proc_DA="0"
        )
        fields = write_data(options.cases, np.random.default_rng(0))
        source, data = train_checkpoint(), Dataset.find(NAME)
        for rate in RATES:
            for seed in range(SEEDS):
                store_run(source, rate, seed, fields, data)
        shutil.rmtree(source.path.parent.parent)
        command = build_function_command("nnunet_sunetpp.cli", "main", ["compare", NAME])
        for title in ("With no scores yet", "With the scores kept"):
            started, start_cpu_seconds = time.perf_counter(), os.times().children_user
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            cpu = os.times().children_user - start_cpu_seconds
            print(f"{title}: {time.perf_counter() - started:.1f} s, {cpu:.1f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
