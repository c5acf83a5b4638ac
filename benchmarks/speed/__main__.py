"""Times each feature beside its reference, on synthetic scans. From the repository root:

python -m benchmarks.speed [--device cuda] [ROW…]
"""

import argparse
import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.environment import BenchmarkEnvironment
from nnunet_sunetpp.networks.precision import get_compute_types

from . import loader, prediction, training


def measure_loading(environment: BenchmarkEnvironment) -> None:
    print("\nSamples a second on one core, from the file to the batch")
    for size, modalities, samples in ((512, 1, 300), (64, 2, 1500)):
        rates = loader.measure_sample_rates(size, modalities, samples)
        for name, rate in rates.items():
            ratio = rate / rates["stock, five channels"]
            print(f"  {size:3}×{size:<3} × {modalities}, {name:<30}{rate:8.0f}{ratio:9.2f}×")


def measure_startup(environment: BenchmarkEnvironment) -> None:
    command = [Path(sys.executable).with_name("sunetpp"), "--help"]
    times = timeit.repeat(lambda: subprocess.check_output(command), number=1, repeat=9)
    print(f"\nsunetpp --help: {statistics.median(times):.2f} s")


ROWS = {
    "large": prediction.measure_large_slices,
    "small": prediction.measure_small_scan,
    "tuned": prediction.measure_tuned_model,
    "fast": prediction.measure_sparse_lesions,
    "memory": prediction.measure_long_scan,
    "step": training.measure_training_step,
    "loader": measure_loading,
    "help": measure_startup,
}
DEFAULT_ROWS = {"cpu": list(ROWS), "cuda": ["large", "step"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--device", choices=list(DEFAULT_ROWS), default="cpu")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # Into a pipe or a file too
    rows = [ROWS[row] for row in options.rows or DEFAULT_ROWS[options.device]]
    print(
        f"{options.device} in {get_compute_types('auto')[options.device]}, {os.cpu_count()} cores"
    )
    with TemporaryDirectory() as directory:
        environment = BenchmarkEnvironment(Path(directory), options.device)
        for row in rows:
            row(environment)


if __name__ == "__main__":
    main()
