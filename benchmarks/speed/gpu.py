"""Checks training on a GPU, and measures its accuracy, its time and its throughput.

python -m benchmarks.speed.gpu RAW_DATASET_DIRECTORY
python -m benchmarks.speed.gpu --device cpu    rehearses on a tiny synthetic data set
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import torch

from benchmarks.speed.environment import BenchmarkEnvironment
from nnunet_sunetpp.experiments.crossval.nnunet_commands import read_failure_reason, run_function
from nnunet_sunetpp.nnunet_compat import NNUNET_VERSION
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.splits import SPLITS_FILE, read_splits
from nnunet_sunetpp.utils.atomic import write_json

# The last stage uses the data that the second preprocesses.
STAGES = ("checks", "accuracy", "throughput")
_REPOSITORY = Path(__file__).parents[2]
_REHEARSAL_OPTIONS = ("--folds", "0", "--epochs", "1", "--iterations", "2", "--batch-size", "2")
# Each trainer's epochs, CPU cores and loader processes
_THROUGHPUT_RUNS = {"SUNetPPTunedTrainer": (9, 2, 0), "nnUNetTrainer": (2, 16, 12)}


def copy_dataset(source: Path) -> Dataset:
    """Copy ``source`` to nnUNet_raw, and put cases with identical images into the same fold."""
    dataset = Dataset.from_name(source.name)
    shutil.copytree(source, dataset.raw, copy_function=shutil.copyfile)
    dataset.raw.chmod(0o755)
    if splits := read_splits(path := dataset.raw / SPLITS_FILE):
        patients = Snapshot(dataset).patients
        folds = {patients[case]: k for k, split in enumerate(splits) for case in split["val"]}
        cases = sorted(case for split in splits for case in split["val"])
        for index, split in enumerate(splits):
            split["val"] = [case for case in cases if folds[patients[case]] == index]
            split["train"] = [case for case in cases if folds[patients[case]] != index]
        write_json(path, splits)
        shutil.rmtree(dataset.preprocessed, ignore_errors=True)  # Its checksums would save time.
    return dataset


def measure_accuracy(dataset: Dataset, options: list[str], report_directory: Path) -> None:
    sunetpp, number = Path(sys.executable).with_name("sunetpp"), str(dataset.number)
    start_time = time.monotonic()
    subprocess.run([sunetpp, "crossval", number, "--models", "sunetpp-tuned", *options], check=True)
    subprocess.run([sunetpp, "compare", number, "-o", report_directory], check=True)
    minutes = (time.monotonic() - start_time) / 60
    summaries = sorted(dataset.results.glob("*/fold_*/validation/summary.json"))
    cases = [case for path in summaries for case in json.loads(path.read_text())["metric_per_case"]]
    dice = [mean(case["metrics"][label]["Dice"] for case in cases) for label in cases[0]["metrics"]]
    print(
        f"Dice {mean(dice):.4f} over {len(cases)} cases in {len(summaries)} folds (by label "
        f"{', '.join(f'{value:.4f}' for value in dice)}), {minutes:.1f} minutes from the raw data "
        "to the report"
    )


def measure_throughput(dataset: Dataset, device: str, directory: Path) -> None:
    rates = []
    for trainer, (epoch_count, core_count, worker_count) in _THROUGHPUT_RUNS.items():
        result_path, log = directory / f"{trainer}.json", directory / f"{trainer}.log"
        variables = {
            "nnUNet_n_proc_DA": str(worker_count if device == "cuda" else 0),
            "nnUNet_results": str(directory / "throughput"),
            "OMP_NUM_THREADS": "1",
            # Not the repository, whose nnunet_sunetpp would hide the installed package.
            "PYTHONPATH": str(_REPOSITORY / "benchmarks"),
        }
        arguments = (result_path, device, dataset.name, trainer, epoch_count, core_count)
        call = ("speed.epoch", "main", arguments, variables, log)
        if status := run_function(*call, uses_gpu=device == "cuda"):
            raise SystemExit(read_failure_reason(status, log))
        result = json.loads(result_path.read_text())
        rates.append(result["megapixels_per_second"])
        print(
            f"{trainer}, at most {core_count} cores: {rates[-1]:.1f} megapixels/s, "
            f"{result['epoch_seconds']:.2f} s an epoch, batch {result['batch']}, "
            f"GPU {result['gpu_percentage']:.0f}% busy"
        )
    print(f"The tuned model trains on {rates[0] / rates[1]:.1f} times as many pixels a second.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", type=Path, help="a data set in nnU-Net's raw format")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--jobs", default="5", help="the folds that share the GPU")
    parser.add_argument("--directory", type=Path, help="keeps the models and the report")
    options = parser.parse_args()
    is_rehearsal = options.device == "cpu"
    if not (options.dataset or is_rehearsal):
        parser.error("give the data set's directory, as in make benchmark-gpu DATASET=DIR")
    sys.stdout.reconfigure(line_buffering=True)
    name = "A rehearsal on the CPU" if is_rehearsal else torch.cuda.get_device_name()
    print(f"{name}, torch {torch.__version__}, nnU-Net {NNUNET_VERSION}")
    if "checks" in options.stages:
        pytest = Path(sys.executable).with_name("pytest")
        checks = [pytest, "-q", "tests/test_cuda.py", "-k", "resident"]
        subprocess.run(checks, check=True, cwd=_REPOSITORY)
    with TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        environment = BenchmarkEnvironment(directory, options.device)
        if options.dataset:
            dataset = copy_dataset(options.dataset)
        else:
            dataset = Dataset.from_name(environment.create_dataset((32, 32)))
        if "accuracy" in options.stages:
            budget = _REHEARSAL_OPTIONS if is_rehearsal else ("--jobs", options.jobs)
            measure_accuracy(dataset, ["--device", options.device, *budget], directory / "report")
        if "throughput" in options.stages:
            measure_throughput(dataset, options.device, directory)


if __name__ == "__main__":
    main()
