"""The recipes. Each trainer states only what differs from ``Trainer``."""

import glob
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from torch import nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.networks import MedT, MFPNet, R2UNet, SUNetPP, UNet3Plus
from nnunet_sunetpp.networks.base import initialize_background_prior
from nnunet_sunetpp.nnunet_compat import list_checkpoints
from nnunet_sunetpp.planners.sunetpp import MFPNetPaperPlanner, SUNetPPPaperPlanner
from nnunet_sunetpp.settings import RESIDENT_SETTINGS, SMALL_LESION_RECIPE, Settings
from nnunet_sunetpp.slice_stacking import choose_slice_count
from nnunet_sunetpp.storage.architecture import NETWORK_PACKAGE
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.plans import read_plans
from nnunet_sunetpp.storage.shared_scale import select_shared_scale_channels
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.trainers.base import Trainer
from nnunet_sunetpp.training.initial_weights import (
    should_load_encoder_weights,
    zero_neighbour_slice_weights,
)
from nnunet_sunetpp.training.objectives import (
    SigmoidMapLoss,
    WeightedCrossEntropy,
    get_pelvic_class_weights,
)
from nnunet_sunetpp.training.optimization import StepSchedule, WarmUpSchedule, build_adamw
from nnunet_sunetpp.training.sampling import Batch
from nnunet_sunetpp.training.spec import (
    PlannedConfiguration,
    Recipe,
    UnusedSettingError,
    choose_budget,
)
from nnunet_sunetpp.training.state import unwrap_module

_SMALL_ROTATION = math.radians(10)
TUNED_RECIPE: dict[str, Any] = SMALL_LESION_RECIPE | {
    "log_dice": 0.3,
    "lesion_pasting": None,  # It depends on the channels.
    "learning_rate": 4e-3,
    "deep_supervision": False,
}
_LESION_PASTING = 0.7
_WEIGHT_DECAY = 0.01
_SEED_SUFFIX = re.compile(r"\+seed=\d+")
_PRETRAINED_LR_MULTIPLIER = 0.3


def _find_started_settings(trainer_name: str, planned: PlannedConfiguration) -> Settings | None:
    """Return the settings of a fold of this model that has been started, with any seed."""
    results = Dataset.from_name(planned.dataset_name).results
    prefix = f"{trainer_name}__{planned.plans['plans_name']}__"
    names = {path.name.removeprefix(prefix) for path in results.glob(f"{glob.escape(prefix)}*")}
    for name in (planned.name, *sorted(names)):
        is_same_model = _SEED_SUFFIX.sub("", name) == _SEED_SUFFIX.sub("", planned.name)
        directory = results / (prefix + name)
        if is_same_model and list_checkpoints(directory, "fold_*/checkpoint_*"):
            configuration = read_plans(directory / "plans.json")["configurations"][name]
            return Settings.from_configuration(configuration)
    return None


class BaselineTrainer(Trainer):
    """The reference for a fair comparison. Unlike the others, it also trains 3D configurations."""

    @classmethod
    def build_recipe(cls, planned: PlannedConfiguration) -> Recipe:
        recipe = super().build_recipe(planned)
        defaults = {n: value for n, value in recipe.defaults.items() if n not in RESIDENT_SETTINGS}
        return replace(recipe, defaults=defaults)


class PaperTrainer(Trainer):
    """Neither paper clips gradients, mirrors, oversamples or supervises deeply."""

    max_gradient_norm = math.inf
    epochs_are_passes = True
    paper_batch_size: ClassVar[int]

    @classmethod
    def build_recipe(cls, planned: PlannedConfiguration) -> Recipe:
        recipe = super().build_recipe(planned)
        # A paper planner starts from the paper's batch, and lowers it only to fit the GPU.
        batch_size = None if "resize" in planned.settings else cls.paper_batch_size
        shared = {"batch_size": batch_size, "deep_supervision": False, "mirroring": False}
        return replace(recipe, defaults={**shared, **recipe.defaults})

    def slice_weight(self, mask: np.ndarray) -> int:
        return 1

    def augmentations(self) -> list[BasicTransform]:
        return []


class SUNetPPTrainer(Trainer):
    """SUNet++ and its stack of slices, inside nnU-Net's recipe."""

    network_class = SUNetPP


class SUNetPPSmallLesionTrainer(SUNetPPTrainer):
    """SUNet++ with a per-patch Dice loss, so that large lesions do not dominate small ones."""

    defaults = SMALL_LESION_RECIPE


class SUNetPPPaperTrainer(PaperTrainer):
    """The published recipe: sigmoid maps, labelled slices only, and early stopping."""

    network_class = SUNetPP
    paper_batch_size = SUNetPPPaperPlanner.paper_batch_size
    # The paper gives a rate of 3e-4 and a momentum of 0.9, but names no optimiser.
    defaults = {"learning_rate": 3e-4, "optimizer": "adam", "patience": 20}

    @classmethod
    def build_recipe(cls, planned: PlannedConfiguration) -> Recipe:
        # Against a constant 0, argmax is the paper's threshold. Regions are sigmoid maps already.
        heads = {"zero_background_logit": not planned.labels.has_regions}
        return replace(super().build_recipe(planned), head_options=heads)

    def slice_weight(self, mask: np.ndarray) -> int:
        return int(np.isin(mask, self.label_manager.foreground_labels).any())

    def build_loss(self) -> nn.Module:
        return SigmoidMapLoss(self.label_manager, ddp=self.is_ddp)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, StepSchedule]:
        self.weight_decay = 0.0
        parameters = self.network.parameters()
        optimizer = (
            torch.optim.Adam(parameters, self.initial_lr, betas=(0.9, 0.999))
            if self.settings.optimizer == "adam"
            else torch.optim.SGD(parameters, self.initial_lr, momentum=0.9)
        )
        return optimizer, StepSchedule(optimizer, self.initial_lr, milestones=())


class MFPNetTrainer(Trainer):
    """MFP-Net inside nnU-Net's recipe."""

    network_class = MFPNet


class MFPNetPaperTrainer(PaperTrainer):
    """The published recipe: weighted cross-entropy, SGD, and a rate that drops twice."""

    network_class = MFPNet
    paper_batch_size = MFPNetPaperPlanner.paper_batch_size
    crop_shift = 1 / 16
    defaults = {"wide_branches": True}

    @classmethod
    def build_recipe(cls, planned: PlannedConfiguration) -> Recipe:
        recipe = super().build_recipe(planned)
        defaults = {"epochs": 400, "class_weights": get_pelvic_class_weights(planned.labels)}
        return replace(recipe, defaults={**defaults, **recipe.defaults})

    def augmentations(self) -> list[BasicTransform]:
        rotation = SpatialTransform(
            self.configuration_manager.patch_size,
            patch_center_dist_from_border=0,
            random_crop=False,
            p_rotation=0.5,
            rotation=(-_SMALL_ROTATION, _SMALL_ROTATION),
        )
        return [rotation]

    def build_loss(self) -> nn.Module:
        weights = self.settings.class_weights or ()
        return WeightedCrossEntropy(self.label_manager, weights).to(self.device)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, StepSchedule]:
        self.weight_decay = 1e-3
        optimizer = torch.optim.SGD(
            self.network.parameters(), self.initial_lr, momentum=0.9, weight_decay=self.weight_decay
        )
        # Epochs 200 and 300 of the paper's 400.
        milestones = (self.num_epochs / 2, self.num_epochs * 3 / 4)
        return optimizer, StepSchedule(optimizer, self.initial_lr, milestones)


class UNet3PlusTrainer(Trainer):
    """UNet 3+ inside nnU-Net's recipe."""

    network_class = UNet3Plus


class R2UNetTrainer(Trainer):
    """R2U-Net inside nnU-Net's recipe.

    The MFP-Net paper clips its gradients, but gives no threshold, so nnU-Net's applies.
    """

    network_class = R2UNet


class MedTTrainer(Trainer):
    """MedT inside nnU-Net's recipe, without deep supervision."""

    network_class = MedT
    defaults: ClassVar[Mapping[str, Any]] = {"deep_supervision": False}

    def initialize(self) -> None:
        if self.settings.deep_supervision:
            raise UnusedSettingError(
                "MedT has one output, so it has no deep supervision to turn on. Remove the setting "
                "deep_supervision."
            )
        super().initialize()


class BaselineTunedTrainer(Trainer):
    """nnU-Net's own network with the tuned recipe, which docs/tuned.md describes."""

    defaults = TUNED_RECIPE

    @classmethod
    def build_recipe(cls, planned: PlannedConfiguration) -> Recipe:
        recipe, snapshot = (
            super().build_recipe(planned),
            Snapshot(Dataset.from_name(planned.dataset_name)),
        )
        shared = select_shared_scale_channels(snapshot, planned.plans, planned.configuration)
        automatic: dict[str, Any] = {
            "device_resident": bool(recipe.network_class) or not planned.is_3d,
            # Both change a lesion's values, which in a quantitative map define the lesion.
            "lesion_pasting": 0.0 if any(shared) else _LESION_PASTING,
            "intensity_augmentation": tuple(not flag for flag in shared) if any(shared) else None,
        }
        # Folds and seeds are ensembled or pooled, so they keep the recipe of an earlier release.
        if started := _find_started_settings(cls.__name__, planned):
            automatic = {name: getattr(started, name) for name in automatic}
        defaults = {"shared_scale": shared} | {
            name: automatic.get(name) if value is None else value
            for name, value in recipe.defaults.items()
        }
        budget = choose_budget(planned, len(snapshot.cases))
        return replace(recipe, defaults=defaults, automatic_budget=budget)

    def initialize(self) -> None:
        super().initialize()
        network = unwrap_module(self.network)
        heads = network.get_submodule("decoder.seg_layers")
        initialize_background_prior(
            heads, first_map_is_background=not self.label_manager.has_regions
        )
        zero_neighbour_slice_weights(network, self.settings.slices)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, WarmUpSchedule]:
        self.weight_decay = _WEIGHT_DECAY
        optimizer = build_adamw(
            self.network, self.initial_lr, _WEIGHT_DECAY, self._get_lr_multiplier
        )
        return optimizer, WarmUpSchedule(optimizer, self.initial_lr, self.num_epochs)

    def _get_lr_multiplier(self, parameter: str) -> float:
        if self.settings.pretrained:
            is_pretrained = "seg_layers." not in parameter
        else:
            is_pretrained = "backbone." in parameter and should_load_encoder_weights(self.settings)
        return _PRETRAINED_LR_MULTIPLIER if is_pretrained else 1.0

    def train_step(self, batch: Batch) -> dict[str, Any]:
        if not self.time_budget:  # nnU-Net sets the rate once in each epoch.
            steps = len(self.progress.losses) + 0.5
            self.lr_scheduler.step(self.current_epoch + steps / self.num_iterations_per_epoch)
        return super().train_step(batch)


class MFPNetTunedTrainer(BaselineTunedTrainer):
    """MFP-Net with the tuned recipe."""

    network_class = MFPNet


class SUNetPPTunedTrainer(BaselineTunedTrainer):
    """A light SUNet++ on an ImageNet encoder, with the tuned recipe."""

    network_class = SUNetPP
    defaults = TUNED_RECIPE | {
        "encoder": "resnet18.a1_in1k",
        "width": 16,
        "se_ratio": 4,
        "upsampling": "nearest",
        "skips": "add",
        "nested": False,
    }

    @classmethod
    def build_recipe(cls, planned: PlannedConfiguration) -> Recipe:
        if planned.network_path.startswith(NETWORK_PACKAGE):
            raise SunetppError(
                f"{planned.plans['plans_name']} holds the settings of another network, which would "
                f"overrule those of {cls.__name__}. Type -p nnUNetPlans."
            )
        return super().build_recipe(planned)

    @classmethod
    def get_defaults(cls, plans: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "slices": choose_slice_count(plans["original_median_spacing_after_transp"]),
            **cls.defaults,
        }
