"""Times the tuned model beside the faster of nnU-Net 2.9's two predictors with nnU-Net 2D.

    python -m benchmarks.packed [speed] [small] [long] [--real SCAN] [--avx2]
    python -m benchmarks.packed --nnunet MODEL_DIR --tuned MODEL_DIR [--sunetpp MODEL_DIR]

A model that is not given is built with random weights. The given ones must share one data set.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.environment import BenchmarkEnvironment
from benchmarks.speed.timing import Cost, Table, measure_cost
from nnunet_sunetpp.nnunet_compat import IS_NNUNET_2_8, NNUNET_VERSION
from nnunet_sunetpp.storage.model import StoredModel

from .preparation import (
    build_avx2_environment,
    crop_real_scan,
    get_cpu_name,
    write_packed_files,
    write_synthetic_scan,
)

_TRAINERS = {"nnunet": "nnUNetTrainer", "sunetpp": "SUNetPPTrainer", "tuned": "SUNetPPTunedTrainer"}
_PREDICTORS = ("nnUNetv2_predict", "nnUNetv2_predict_streaming")
_LARGE, _SMALL = (512, 512), (56, 40)


@dataclass
class Benchmark:
    options: argparse.Namespace
    environment: BenchmarkEnvironment
    variables: dict[str, str]

    def measure_speed(self) -> None:
        slices, root, plane = self.options.slices, self.environment.root, (self.options.size,) * 2
        nnunet, tuned = (self._get_model(name, plane) for name in ("nnunet", "tuned"))
        models = {"packed in " + key: file for key, file in write_packed_files(tuned, root).items()}
        models["model directory"] = tuned
        scans = {
            f"Synthetic scan of {slices}×{plane[0]}×{plane[1]}": write_synthetic_scan(
                nnunet, (slices, *plane), root
            )
        }
        if self.options.real:
            directory, shape = crop_real_scan(self.options.real, slices, root)
            scans[f"Real scan, the central {'×'.join(map(str, shape))}"] = directory
        folds, predictors = StoredModel.find(nnunet).folds, list(_PREDICTORS)
        for (title, scan), selected_folds in itertools.product(scans.items(), (folds[:1], folds)):
            table, inputs = (
                Table(f"{title}, {len(selected_folds)} fold(s) with mirroring"),
                ["-i", scan],
            )
            costs = {
                p: self._measure_cost(
                    [*self._build_nnunet_command(p, nnunet, selected_folds), *inputs]
                )
                for p in predictors
            }
            ranking = sorted(costs, key=lambda predictor: costs[predictor].seconds)
            for predictor in ranking:
                table.add(f"nnU-Net 2D, {predictor}", costs[predictor])
            if not self.options.both_predictors:
                predictors = ranking[:1]
            for name, model in models.items():
                command = [*self._build_sunetpp_command(model, "-f", *selected_folds), *inputs]
                table.add(f"Tuned, {name}", self._measure_cost(command))
            if len(selected_folds) == len(folds):
                command = [
                    *self._build_sunetpp_command(models["packed in int8"], "--fastest"),
                    *inputs,
                ]
                table.add("Tuned, packed in int8, --fastest", self._measure_cost(command))

    def measure_small(self) -> None:
        print("\nA scan of 35×56×40. Each time is the best of five runs.")
        for name in ("sunetpp", "tuned"):
            if not (directory := self._get_model(name, _SMALL)):
                continue
            file, scan = (
                write_packed_files(directory, self.environment.root)["int8"],
                write_synthetic_scan(directory, (35, *_SMALL), self.environment.root),
            )
            for options in (["--fastest"], ["-f", StoredModel.find(directory).folds[0]], []):
                command = [*self._build_sunetpp_command(file, *options), "-i", scan]
                seconds = min(self._measure_seconds(command) for _ in range(5))
                print(
                    f"  {name} in int8 {' '.join(options) or 'all folds':<12}{seconds:6.2f} s",
                    flush=True,
                )

    def measure_long(self) -> None:
        directory = self._get_model("tuned", _LARGE) or self._get_model("sunetpp", _LARGE)
        file, root = (
            write_packed_files(directory, self.environment.root)["int8"],
            self.environment.root,
        )
        scan = write_synthetic_scan(directory, (1000, *_LARGE), root)
        cost = self._measure_cost([*self._build_sunetpp_command(file, "--fastest"), "-i", scan])
        print(f"\n1000 slices of 512×512, --fastest: {cost.seconds:.1f} s, {cost.gib:.2f} GiB")

    def _get_model(self, name: str, plane: tuple[int, int]) -> Path | None:
        """If any model directory is given, return ``None`` for a ``name`` without one."""
        if any(getattr(self.options, model_name) for model_name in _TRAINERS):
            return getattr(self.options, name)
        return self.environment.create_model(
            self.environment.create_dataset(plane), _TRAINERS[name], 5
        )

    def _build_nnunet_command(self, predictor: str, directory: Path, folds: list[str]) -> list:
        """With the fewest worker processes that it allows, which is fastest for one scan."""
        trainer, plans, configuration = directory.name.split("__")
        arguments = ["-d", directory.parent.name, "-tr", trainer, "-p", plans, "-c", configuration]
        workers = int(predictor.endswith("streaming"))
        arguments += [
            "-f",
            *folds,
            "-o",
            self.environment.output_directory,
            "-npp",
            workers,
            "-nps",
            workers,
        ]
        program = Path(sysconfig.get_path("scripts"), predictor)
        return [
            "env",
            f"nnUNet_results={directory.parents[1]}",
            program,
            *arguments,
            "-device",
            "cpu",
        ]

    def _build_sunetpp_command(self, file: Path, *options: str) -> list:
        arguments = [
            "predict",
            "-m",
            file,
            "-o",
            self.environment.output_directory,
            "--trust-modality",
            *options,
        ]
        arguments += ["--device", "cpu", "--orientation", "RAS"]
        return [Path(sysconfig.get_path("scripts"), "sunetpp"), *arguments]

    def _measure_cost(self, command: list) -> Cost:
        shutil.rmtree(self.environment.output_directory, ignore_errors=True)
        return measure_cost(command, os.environ | self.variables)

    def _measure_seconds(self, command: list) -> float:
        """Time ``command`` without polling its memory, whose overhead would distort a short run."""
        shutil.rmtree(self.environment.output_directory, ignore_errors=True)
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | self.variables, capture_output=True, check=True)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="speed (the default), small or long"
    )
    parser.add_argument("--avx2", action="store_true", help="limit both programs to AVX2")
    parser.add_argument("--slices", type=int, default=2, help="for speed (default: 2)")
    parser.add_argument("--size", type=int, default=512, help="a slice's edge (default: 512)")
    parser.add_argument(
        "--real", type=Path, metavar="SCAN", help="a volume file or DICOM directory"
    )
    parser.add_argument(
        "--both-predictors",
        action="store_true",
        help="time both in every table (default: after the first table, only the faster)",
    )
    for name in _TRAINERS:
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute(), metavar="DIR")
    options = parser.parse_args()
    parts = options.parts or ["speed"]
    if set(parts) - {"speed", "small", "long"} or options.slices < 1:
        parser.error("The parts are speed, small and long, and --slices takes 1 or more.")
    is_given = any(getattr(options, name) for name in _TRAINERS)
    if "speed" in parts and is_given and not (options.nnunet and options.tuned):
        parser.error("To compare trained models, give both --nnunet and --tuned.")
    if "speed" in parts and IS_NNUNET_2_8:
        parser.error("The part speed needs nnU-Net 2.9, which has the streaming predictor.")
    # nnU-Net's predictors take every core, whatever OMP_NUM_THREADS says.
    thread_count = os.cpu_count()
    print(f"{get_cpu_name()}, {thread_count} threads, nnU-Net {NNUNET_VERSION}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        variables = build_avx2_environment(Path(directory)) if options.avx2 else {}
        variables["OMP_NUM_THREADS"] = str(thread_count)
        benchmark = Benchmark(options, BenchmarkEnvironment(Path(directory), "cpu"), variables)
        for part in parts:
            getattr(benchmark, f"measure_{part}")()


if __name__ == "__main__":
    main()
