"""Starts tiny training runs, the way nnU-Net's command does."""

import os
import subprocess
from pathlib import Path
from unittest.mock import patch

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from nnunet_sunetpp.experiments.crossval.nnunet_commands import (
    build_command_line,
    find_entry_point,
    run_function,
)
from nnunet_sunetpp.nnunet_compat import find_checkpoint, read_safetensors_checkpoint

TRAINERS = [
    "BaselineTrainer",
    "SUNetPPTrainer",
    "MFPNetTrainer",
    "SUNetPPSmallLesionTrainer",
    "SUNetPPPaperTrainer",
    "MFPNetPaperTrainer",
]


def make_tiny_environment(trainer="SUNetPPTrainer", **settings):
    """Return the variables of a tiny run. ``settings`` override them, and ``None`` removes one."""
    tiny_settings = {"epochs": 1, "iterations": 2, "batch_size": 4}
    tiny_settings |= {} if trainer in ("BaselineTrainer", "nnUNetTrainer") else {"width": 4}
    return {
        f"SUNETPP_{n.upper()}": str(v)
        for n, v in (tiny_settings | settings).items()
        if v is not None
    }


def build_trainer(
    dataset,
    trainer="SUNetPPTrainer",
    *,
    fold=0,
    configuration="2d",
    plans="nnUNetPlans",
    resume=False,
    pretrained=None,
    device="cpu",
    **settings,
):
    with patch.dict(os.environ, make_tiny_environment(trainer, **settings)):
        run = get_trainer_from_args(
            dataset, configuration, fold, trainer, plans, resume, torch.device(device)
        )
        maybe_load_checkpoint(run, resume, False, pretrained)
    if trainer == "nnUNetTrainer":
        run.num_epochs, run.num_iterations_per_epoch, run.num_val_iterations_per_epoch = 1, 2, 1
    if not run.was_initialized:
        run.initialize()
    # Drawing nnU-Net's 30 × 54 inch plot takes longer than these runs do.
    run.logger.plot_progress_png = lambda directory: None
    return run


def train_model(*args, **kwargs):
    run = build_trainer(*args, **kwargs)
    run.run_training()
    return run


def get_checkpoint_path(run, name="final"):
    return find_checkpoint(Path(run.output_folder, f"checkpoint_{name}"))


def read_checkpoint(path):
    if path.suffix == ".pth":
        return torch.load(path, weights_only=False)
    return read_safetensors_checkpoint(path)


def load_checkpoint(run, name="final"):
    return read_checkpoint(get_checkpoint_path(run, name))


def load_predictor(run, folds=None, device="cpu"):
    nnunet_predictor = nnUNetPredictor(device=torch.device(device), allow_tqdm=False)
    nnunet_predictor.initialize_from_trained_model_folder(run.output_folder_base, folds)
    return nnunet_predictor


def predict_mask(nnunet_predictor, image_files):
    image, properties = nnunet_predictor.plans_manager.image_reader_writer_class().read_images(
        [str(file) for file in image_files]
    )
    return nnunet_predictor.predict_single_npy_array(image, properties)


def run_command(name, *arguments, check=True, **environment):
    """Run one of nnU-Net's commands in a subprocess."""
    process = subprocess.run(
        build_command_line(name, arguments),
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert not (check and process.returncode), process.stdout[-2000:] + process.stderr[-4000:]
    return process


def run_forked_command(name, *arguments, log, **environment):
    """Run nnU-Net's command ``name`` in a forked process. Return its exit status and output."""
    return run_function(*find_entry_point(name), arguments, environment, log), log.read_text()


def assert_same_weights(first, second):
    torch.testing.assert_close(first["network_weights"], second["network_weights"], rtol=0, atol=0)
