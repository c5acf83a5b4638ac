"""Synthetic scans and models of real sizes, planned by nnU-Net and saved by the real trainers."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import (
    DatasetFingerprintExtractor,
)
from nnunetv2.run.run_training import get_trainer_from_args
from torch.nn import functional

from nnunet_sunetpp.experiments.crossval.nnunet_commands import run_command
from nnunet_sunetpp.nnunet_compat import CHECKPOINT_SUFFIX
from nnunet_sunetpp.slice_stacking import stack_slices
from nnunet_sunetpp.utils.atomic import write_json
from nnunet_sunetpp.utils.installation import DIRECTORY_VARIABLES

from .timing import Cost, measure_cost

_PIXEL_MM, _SLICE_MM = 0.8, 2.5
_UNFUSED_PREDICTOR_SCRIPT = """
import sys, torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
model, scans, output, device = sys.argv[1:]
predictor = nnUNetPredictor(device=torch.device(device))
predictor.initialize_from_trained_model_folder(model, None)
predictor.network.fast = False
predictor.network.compute_types = {"cpu": torch.float32}
predictor.predict_from_files(scans, output, False, True, 1, 1)
"""


def generate_synthetic_scan(
    shape: tuple[int, ...], lesions: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Noise, with bright boxes of three slices."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(shape, np.uint8)
    for _ in range(lesions):
        z, y, x = (rng.integers(max(1, n - edge)) for n, edge in zip(shape, (3, 8, 8), strict=True))
        labels[z : z + 3, y : y + 8, x : x + 8] = 1
    image = np.stack([rng.normal(100 + 50 * plane, 10).astype(np.int16) for plane in labels])
    return image, labels


def save_image(array: np.ndarray, path: Path, pixel_mm: float = _PIXEL_MM) -> None:
    image = sitk.GetImageFromArray(array)
    image.SetSpacing((pixel_mm, pixel_mm, _SLICE_MM))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path, compressionLevel=1)


@dataclass
class BenchmarkEnvironment:
    root: Path
    device: str

    def __post_init__(self) -> None:
        os.environ.update({name: str(self.root / name) for name in DIRECTORY_VARIABLES})

    def create_dataset(self, plane: tuple[int, int]) -> str:
        name = f"Dataset{plane[0]:03}_Synthetic"
        if (raw := self.root / "nnUNet_raw" / name).exists():
            return name
        # A GPU gets enough pixels for nnU-Net's usual batch of 12, and lesions that are pasted.
        slices, lesions = (25, [1, 32] * 5) if self.device == "cuda" else (3, [4] * 5)
        for case, count in enumerate(lesions):
            image, labels = generate_synthetic_scan((slices, *plane), count, case)
            save_image(image, raw / f"imagesTr/case{case}_0000.nii.gz")
            save_image(labels, raw / f"labelsTr/case{case}.nii.gz")
        dataset_json = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "lesion": 1}}
        dataset_json |= {"numTraining": len(lesions), "file_ending": ".nii.gz"}
        write_json(raw / "dataset.json", dataset_json)
        print(f"Planning and preprocessing synthetic scans of {plane[0]}×{plane[1]}", flush=True)
        # Only the intensities in the plans depend on how many voxels are sampled.
        extractor = DatasetFingerprintExtractor(name, num_processes=1)
        extractor.num_foreground_voxels_for_intensitystats = 10**5
        extractor.show_progress_bar = False
        extractor.run()
        arguments = ("-d", plane[0], "-c", "2d", "-np", 5 if self.device == "cuda" else 1)
        run_command(
            "nnUNetv2_plan_and_preprocess", arguments, {"nnUNet_n_proc_DA": "1"}, self.root / "log"
        )
        return name

    def create_model(
        self, dataset: str, trainer: str, folds: int, learn: bool = False, **settings: int
    ) -> Path:
        """The weights are random unless ``learn``, since only --fast's time depends on them."""
        variables = {f"SUNETPP_{name.upper()}": str(value) for name, value in settings.items()}
        with patch.dict(os.environ, variables, nnUNet_compile="false"), patch("builtins.print"):
            run = get_trainer_from_args(dataset, "2d", 0, trainer, device=torch.device(self.device))
            run.initialize()
            run.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        if learn:
            _train_on_synthetic_scans(run.network, torch.device(self.device))
        run.save_checkpoint(str(Path(run.output_folder, f"checkpoint_final{CHECKPOINT_SUFFIX}")))
        directory = Path(run.output_folder_base)
        write_json(directory / "plans.json", run.plans_manager.plans)
        write_json(directory / "dataset.json", run.dataset_json)
        for fold in range(1, folds):
            shutil.copytree(run.output_folder, directory / f"fold_{fold}", copy_function=os.link)
        return directory.rename(
            directory.with_name(f"{directory.name}_{len(list(directory.parent.iterdir()))}")
        )

    def write_scan(
        self, shape: tuple[int, ...], lesions: int = 0, pixel_mm: float = _PIXEL_MM
    ) -> Path:
        directory = self.root / "x".join(map(str, shape))
        save_image(
            generate_synthetic_scan(shape, lesions, 99)[0], directory / "scan_0000.nii.gz", pixel_mm
        )
        return directory

    @property
    def output_directory(self) -> Path:
        return self.root / "predictions"

    def measure_sunetpp(self, model: Path, scans: Path, *options: str) -> Cost:
        arguments = [
            "predict",
            "-m",
            model,
            "-i",
            scans,
            "-o",
            self.output_directory,
            "--device",
            self.device,
        ]
        return self._measure_cost(
            _build_command("sunetpp", [*arguments, "--orientation", "stored", *options])
        )

    def measure_nnunet(self, model: Path, scans: Path, *options: str) -> Cost:
        """With one worker of each kind, which is fastest for one scan."""
        folds = [path.name.removeprefix("fold_") for path in model.glob("fold_*")]
        arguments = ["-m", model, "-f", *folds, "-i", scans, "-o", self.output_directory, *options]
        arguments += ["-device", self.device, "-npp", 1, "-nps", 1]
        return self._measure_cost(_build_command("nnUNetv2_predict_from_modelfolder", arguments))

    def measure_unfused(self, model: Path, scans: Path) -> Cost:
        program = [sys.executable, "-P", "-c", _UNFUSED_PREDICTOR_SCRIPT]
        return self._measure_cost([*program, model, scans, self.output_directory, self.device])

    def read_mask(self) -> np.ndarray:
        return sitk.GetArrayFromImage(sitk.ReadImage(self.output_directory / "scan.nii.gz"))

    def _measure_cost(self, command: list) -> Cost:
        shutil.rmtree(self.output_directory, ignore_errors=True)
        return measure_cost(command, os.environ)


def _build_command(command: str, arguments: list) -> list:
    """The installed program itself, so that no import of the benchmark's is timed with it."""
    return [Path(sys.executable).with_name(command), *arguments]


def _train_on_synthetic_scans(network: torch.nn.Module, device: torch.device) -> None:
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for step in range(80):
        image, labels = generate_synthetic_scan((6, 32, 32), 1, step)
        stacks = stack_slices((image[None].astype(np.float32) - 100) / 10, 5)
        logits = network(torch.from_numpy(stacks).transpose(0, 1).to(device))[0]
        optimizer.zero_grad()
        functional.cross_entropy(logits, torch.from_numpy(labels).long().to(device)).backward()
        optimizer.step()
