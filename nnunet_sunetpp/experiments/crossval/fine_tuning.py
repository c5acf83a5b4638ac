"""Selects, for each fold, pretrained weights that were not trained on its evaluation cases."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.errors import SunetppError, format_truncated_list
from nnunet_sunetpp.experiments.catalogue import Model, parse_model
from nnunet_sunetpp.experiments.crossval.requests import TrainingRequest
from nnunet_sunetpp.inference.loading import find_trainer
from nnunet_sunetpp.settings import list_setting_names
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.dataset_json import get_channel_names
from nnunet_sunetpp.storage.fold import Fold, list_folds
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.model_versions import (
    join_version,
    list_model_versions,
    read_model_version,
    select_model_version,
    select_previous_version,
    split_version,
)
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.trainers.base import Trainer
from nnunet_sunetpp.training.initial_weights import find_incompatible_layer
from nnunet_sunetpp.training.provenance import get_weight_provenance
from nnunet_sunetpp.utils.shell_commands import format_command


@dataclass
class PretrainedModel:
    stored: StoredModel

    @classmethod
    def find(cls, path_or_name: str | Path, dataset: Dataset, folds: Sequence[int] = ()) -> Self:
        """``path_or_name`` is a model or fold directory, or the name of a model of ``dataset``.

        The default version is the newest before the current one that has finished ``folds``.
        """
        directory = Path(path_or_name)
        if not directory.exists() and len(directory.parts) == 1:
            directory = dataset.results / parse_model(str(path_or_name)).directory_name
        directory = directory.absolute()
        is_own_model = directory.parent.resolve() == dataset.results.resolve()
        if is_own_model and not split_version(directory.name)[1]:
            directory = select_previous_version(directory, dataset.version, [*map(str, folds)])
        stored = StoredModel.find(directory := select_model_version(directory))
        is_model_directory = stored.folder == directory
        if is_model_directory and Fold(stored.folder / "fold_all").final_checkpoint.exists():
            stored = StoredModel.find(directory, ["all", *stored.folds])
        return cls(stored)

    @cached_property
    def tag(self) -> str:
        """The value of the setting ``pretrained``, which makes the directory name unique."""
        dataset = re.sub(r"\D", "", self.stored.plans.dataset_name.partition("_")[0])
        return f"{dataset}-{self.stored.compute_fingerprint()}"

    @property
    def model(self) -> Model:
        """The same trainer and network, without the version, the seed and the budget."""
        checkpoint = self.stored.first_checkpoint
        trainer = checkpoint.trainer_name if checkpoint.is_ours else "BaselineTrainer"
        model = parse_model(
            f"{trainer}__{checkpoint.plans['plans_name']}__{checkpoint.configuration_name}"
        )
        architecture_settings = {*list_setting_names("network"), "slices"}
        changes = {n: v for n, v in model.changes.items() if n in architecture_settings}
        return replace(model, changes=changes, version=0)

    def describe_incompatibility(self, request: TrainingRequest, dataset: Dataset) -> str:
        """Return why these weights cannot initialise the network of ``request``, or ""."""
        if request.plans is None:
            return f"{request.model.trainer} is not one of this package's trainers"
        plans = PlansManager(request.plans)
        modality_count = len(get_channel_names(dataset.dataset_json))
        head_count = plans.get_label_manager(dataset.dataset_json).num_segmentation_heads
        with torch.device("meta"):
            network = find_trainer(request.model.trainer).build_network_architecture(
                plans,
                plans.get_configuration(request.model.configuration),
                modality_count,
                head_count,
            )
        input_channel_counts = (modality_count, modality_count * request.settings["slices"])
        layer = find_incompatible_layer(
            self.stored.first_checkpoint.weights, network.state_dict(), input_channel_counts
        )
        if not layer:
            return ""
        checkpoint = self.stored.first_checkpoint
        reason = f"the pretrained network has no layer like {layer} of {request.model.name}"
        differences = {
            name: value
            for name in list_setting_names("network")
            if (value := checkpoint.settings.get(name)) not in (None, request.settings.get(name))
        }
        if differences and checkpoint.trainer_name == request.model.trainer:
            reason += f", and was trained with {format_command([], differences).strip()}"
        return reason

    def select_checkpoint(self, fold: int, snapshots: Sequence[Snapshot]) -> Path:
        """``snapshots`` are the data set's and those of its external test sets."""
        validation_cases = snapshots[0].dataset.splits[fold]["val"]
        fewest_leaks: list[str] = []
        for name in sorted(self.stored.folds, key=lambda name: (name != "all", name != str(fold))):
            path = self.stored.load_checkpoint(name).path
            leaks = [
                case
                for origin in get_weight_provenance(path)
                for snapshot in snapshots
                for case in snapshot.find_pretraining_leaks(
                    origin, [*validation_cases, *snapshot.test_cases]
                )
            ]
            if not leaks:
                return path
            fewest_leaks = min(fewest_leaks or leaks, leaks, key=len)
        raise SunetppError(
            f"Fold {fold} cannot be fine-tuned from {self.stored.folder}: every fold of that model "
            "was trained on a case that is scored here, such as "
            f"{format_truncated_list([*dict.fromkeys(fewest_leaks)])}. Use a model that was "
            "trained on other patients, or with the same folds."
        )


def find_previous_version(directory: Path, dataset: Dataset) -> int:
    """Return the model's newest finished version before the current one, or 0."""
    return next((n for n, _ in list_model_versions(directory) if n < dataset.version), 0)


def list_previous_models(dataset: Dataset) -> list[Model]:
    """Return the models of this package's trainers that have an earlier version, without seeds."""
    models = {}
    for directory in sorted(dataset.results.glob("*__*__*")):
        with suppress(SunetppError):  # A custom configuration, or a trainer that is not installed
            model = parse_model(directory.name)
            changes = {n: v for n, v in model.changes.items() if n not in ("pretrained", "seed")}
            model = replace(model, changes=changes, version=0)
            if issubclass(find_trainer(model.trainer), Trainer):
                models[model.directory_name] = model
    return [
        m for name, m in models.items() if find_previous_version(dataset.results / name, dataset)
    ]


def find_pretrained_directory(dataset: Dataset, checkpoint: Checkpoint) -> Path | None:
    """The model or fold in nnUNet_results whose tag the fine-tuned `checkpoint` stores."""
    if not (tag := checkpoint.settings.get("pretrained")):
        return None
    dataset_number = re.sub(r"\D", "", tag.partition("-")[0])
    for model_directory in sorted(dataset.results.parent.glob(f"Dataset{dataset_number}*/*__*__*")):
        version = read_model_version(model_directory)
        versioned = model_directory.with_name(join_version(model_directory.name, version))
        folds = (fold.folder for fold in list_folds(model_directory))
        # Without a suffix, the version of the data set's own model depends on --folds.
        has_versions = dataset.version > 1 and model_directory.parent == dataset.results
        for directory in (versioned if has_versions else model_directory, versioned, *folds):
            with suppress(SunetppError):
                if PretrainedModel.find(directory, dataset).tag == tag:
                    return directory
    return None
