"""Builds a stored model's networks, ready to predict."""

import inspect
import os
import threading
import warnings
from pathlib import Path
from typing import Any

import nnunetv2
import torch
from nnunetv2.paths import nnUNet_extTrainer
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from torch import nn

from nnunet_sunetpp.errors import SunetppError, summarize_error
from nnunet_sunetpp.inference.engine.nnunet_runner import NnunetRunner
from nnunet_sunetpp.lookup_hook import TRAINER_NAMES
from nnunet_sunetpp.settings import Precision, Settings
from nnunet_sunetpp.storage.architecture import BUILT_BY_TRAINER, build_planned_network
from nnunet_sunetpp.storage.model import StoredModel

# A trainer search modifies the warning filters, sys.path and sys.modules, which are global.
_TRAINER_SEARCH_LOCK = threading.RLock()


def load_runner(
    model: StoredModel, device: torch.device, precision: Precision = "auto", mirroring: bool = True
) -> NnunetRunner:
    networks = (load_network(model, fold) for fold in model.folds)
    axes = model.first_checkpoint.mirror_axes if mirroring else ()
    return NnunetRunner(
        model.plans, model.configuration, model.dataset_json, networks, axes, device, precision
    )


def load_network(model: StoredModel, fold: str) -> nn.Module:
    """One fold's plain network, in evaluation mode."""
    if model.configuration.previous_stage_name:
        raise SunetppError(
            f"{model.folder} is a cascade model, which sunetpp cannot run. Predict with "
            "nnUNetv2_predict."
        )
    checkpoint = model.load_checkpoint(fold)
    architecture = model.configuration.configuration["architecture"]
    is_planned = checkpoint.trainer_name in (*TRAINER_NAMES, "nnUNetTrainer")
    try:
        head_count = model.plans.get_label_manager(model.dataset_json).num_segmentation_heads
        if not is_planned or architecture.get(BUILT_BY_TRAINER):
            network = _build_network_with_trainer(
                model, head_count, find_trainer(checkpoint.trainer_name)
            )
            network.load_state_dict(checkpoint.weights)
            return network.eval()
        model.plans.check_network(model.configuration)
        slices = Settings.from_configuration(model.configuration.configuration).slices
        # Skip the trainer import and weight initialisation, which are slower than a small scan.
        with torch.device("meta"):
            network = build_planned_network(
                architecture, len(model.channel_names), slices, head_count
            )
        network.load_state_dict(checkpoint.weights, assign=True)
    except (RuntimeError, TypeError) as error:
        raise SunetppError(
            f"The weights in {checkpoint.path} do not fit the network that plans.json and "
            f"dataset.json describe ({summarize_error(error)}). Copy the whole model directory "
            f"again."
        ) from error
    return network.eval()


def find_trainer(name: str) -> Any:
    """Search nnU-Net's trainer directories for the class ``name``, without printing."""
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    root, package = nnunetv2.__path__[0], "nnunetv2.training.nnUNetTrainer"
    builtin_directory = str(Path(root, "training", "nnUNetTrainer"))
    external_directories = (
        nnUNet_extTrainer.get().split(os.pathsep) if nnUNet_extTrainer.is_set() else []
    )
    # It imports all of nnU-Net's trainers, and some of them use deprecated parts of torch.
    with _TRAINER_SEARCH_LOCK, warnings.catch_warnings(action="ignore", category=FutureWarning):
        trainer_class = recursive_find_python_class(builtin_directory, name, package, root)
        for directory in filter(str.strip, external_directories):
            trainer_class = trainer_class or recursive_find_python_class(
                directory, name, None, cleanup_imports_from_base_folder=True
            )
    if not (inspect.isclass(trainer_class) and issubclass(trainer_class, nnUNetTrainer)):
        raise SunetppError(
            f"nnU-Net finds no trainer {name}. Install its package, or set nnUNet_extTrainer to "
            f"the folder that holds its Python file."
        )
    return trainer_class


def _build_network_with_trainer(
    model: StoredModel, head_count: int, trainer_class: Any
) -> nn.Module:
    plans, configuration = model.plans, model.configuration
    package = trainer_class.__module__.partition(".")[0]
    plans.check_network(configuration, {package} - {"nnunetv2", "nnunet_sunetpp"})
    build, architecture_arguments = trainer_class.build_network_architecture, [plans, configuration]
    if "plans_manager" not in inspect.signature(build).parameters:  # nnU-Net's earlier signature
        keys = ("network_class_name", "arch_kwargs", "_kw_requires_import")
        architecture_arguments = [configuration.configuration["architecture"][key] for key in keys]
    channel_count = determine_num_input_channels(plans, configuration, model.dataset_json)
    return build(*architecture_arguments, channel_count, head_count, enable_deep_supervision=False)
