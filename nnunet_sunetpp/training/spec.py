"""Resolves the defaults, the plans and the overrides of one run into its ``RunSpec``."""

import json
import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.networks.base import SliceNetwork
from nnunet_sunetpp.settings import (
    COMMON_SETTINGS,
    PLANNING_SETTINGS,
    PLANS_KEY,
    RESIDENT_SETTINGS,
    Settings,
    drop_none_values,
    get_variable_name,
    resolve_planned_settings,
    validate_settings,
)
from nnunet_sunetpp.slice_stacking import (
    PLANE_ORDERS,
    configure_stacking,
    get_plane_size,
    has_three_planes,
    is_nearly_isotropic,
)
from nnunet_sunetpp.storage.architecture import (
    BUILT_BY_TRAINER,
    NETWORK_PACKAGE,
    PRETRAINED_ENCODER,
    build_architecture_entry,
    get_import_path,
    get_network_defaults,
)
from nnunet_sunetpp.storage.fold_consistency import get_model_signature
from nnunet_sunetpp.storage.shared_scale import apply_shared_scale
from nnunet_sunetpp.training.initial_weights import (
    describe_encoder,
    has_backbone,
    should_load_encoder_weights,
)
from nnunet_sunetpp.utils.shell_commands import format_command

NNUNET_DEFAULT_ITERATIONS = 250
_NNUNET_VALIDATION_ITERATIONS = 50
# Validation steps are not captured in a graph, so 50 of them would leave a GPU idle.
_RESIDENT_VALIDATION_ITERATIONS = 5
_EPOCHS_PER_ROOT_MEGAPIXEL, _EPOCH_RANGE = 4, (10, 500)
# A batch of this size fills a large GPU.
_PIXELS_PER_BATCH, _MIN_BATCH_SIZE = 2**20, 8
# nnU-Net fixes the arguments of a trainer, so a job passes its spec as this entry of the plans.
RUN_SPEC_KEY = "sunetpp_run_spec"


class UnusedSettingError(SunetppError):
    """The trainer would ignore a setting."""


@dataclass(frozen=True)
class PlannedConfiguration:
    """The configuration ``name`` of ``plans``, before the trainer's settings are applied."""

    plans: dict[str, Any]
    name: str
    dataset_json: dict[str, Any]

    @cached_property
    def configuration(self) -> dict[str, Any]:
        if self.name not in self.plans["configurations"]:
            raise SunetppError(
                f"{self.plans['plans_name']} has no configuration {self.name}. SUNet++ and MFP-Net "
                f"are 2D networks. Type: {self.format_2d_command('TRAINER')}"
            )
        return PlansManager(deepcopy(self.plans)).get_configuration(self.name).configuration

    @property
    def dataset_name(self) -> str:
        return self.plans["dataset_name"]

    @property
    def is_3d(self) -> bool:
        return len(self.configuration["patch_size"]) == 3

    @property
    def slices_per_batch(self) -> int:
        """The number of 2D patches that have about as many pixels as the planned batch."""
        batch_size, patch_size = self.configuration["batch_size"], self.configuration["patch_size"]
        return batch_size * math.prod(patch_size) // math.prod(get_plane_size(patch_size))

    @property
    def network_path(self) -> str:
        return self.configuration["architecture"]["network_class_name"]

    @cached_property
    def labels(self) -> LabelManager:
        return PlansManager(self.plans).get_label_manager(self.dataset_json)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return resolve_planned_settings(self.plans, self.name) if self.configuration else {}

    def format_2d_command(self, trainer: str) -> str:
        dataset, plans = self.dataset_name, self.plans["plans_name"]
        return format_command(
            ["nnUNetv2_train", dataset, "2d", "FOLD", "-tr", trainer, "-p", plans]
        )


@dataclass(frozen=True)
class Recipe:
    """A trainer's requirements for the plans. It accepts each setting that is in ``defaults``."""

    trainer: str
    defaults: Mapping[str, Any]
    network_class: type[SliceNetwork] | None = None
    head_options: Mapping[str, bool] = field(default_factory=dict)
    builds_own_network: bool = False
    patch_multiple: int = 1
    epochs_are_passes: bool = False
    # With device_resident and without the setting epochs, these settings apply.
    automatic_budget: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class RunSpec:
    """Everything that defines a training run, apart from its fold and device.

    Attributes:
        plans: The result of ``resolve_plans``, which is saved with the model.
        overrides: The settings from the environment or from options. They take precedence over
            the settings in a checkpoint.
    """

    plans: dict[str, Any]
    configuration_name: str
    dataset_json: dict[str, Any]
    overrides: Mapping[str, Any]

    @property
    def configuration(self) -> dict[str, Any]:
        return self.plans["configurations"][self.configuration_name]

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_configuration(self.configuration)

    @property
    def has_three_planes(self) -> bool:
        return has_three_planes(self.configuration["patch_size"], self.settings.device_resident)

    @property
    def plane_configuration(self) -> dict[str, Any]:
        """``configuration``, with the 2D patch size on which three planes train."""
        return self.configuration | {"patch_size": get_plane_size(self.configuration["patch_size"])}

    @property
    def model_signature(self) -> dict[str, Any]:
        """The values that all folds of the model must share."""
        return get_model_signature(self.plans, self.configuration_name, self.dataset_json)

    def to_json(self) -> dict[str, Any]:
        return {
            "plans": self.plans,
            "configuration": self.configuration_name,
            "dataset_json": self.dataset_json,
            "overrides": dict(self.overrides),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        keys = ("plans", "configuration", "dataset_json", "overrides")
        return cls(*(stored[key] for key in keys))


def choose_budget(planned: PlannedConfiguration, case_count: int) -> dict[str, int]:
    """Return the tuned recipe's ``epochs`` and ``batch_size``, from the size of the data set."""
    configuration = planned.configuration
    depth = planned.plans["original_median_shape_after_transp"][0]
    shape = [depth, *configuration["median_image_size_in_voxels"]][-3:]
    pixel_count = case_count * math.prod(shape) * (len(PLANE_ORDERS) if planned.is_3d else 1)
    patch_pixel_count = math.prod(get_plane_size(configuration["patch_size"]))
    epochs = round(_EPOCHS_PER_ROOT_MEGAPIXEL * math.sqrt(pixel_count / 1e6))
    batch_size = max(_PIXELS_PER_BATCH // patch_pixel_count, _MIN_BATCH_SIZE)
    return {
        "epochs": min(max(epochs, _EPOCH_RANGE[0]), _EPOCH_RANGE[1]),
        "batch_size": min(batch_size, planned.slices_per_batch),
    }


def resolve_plans(
    recipe: Recipe,
    planned: PlannedConfiguration,
    overrides: Mapping[str, Any],
    has_sided_labels: Callable[[], bool],
    stored: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the plans that a run saves, without side effects.

    In order of increasing precedence, settings come from ``recipe.defaults``, from the plans or a
    checkpoint's ``stored`` settings, and from ``overrides``.
    """
    overrides = validate_settings(overrides)
    _check_network(recipe, planned)
    _check_names(recipe, planned, overrides)
    explicit = drop_none_values({**(stored or planned.settings), **overrides})
    settings = Settings().updated({**recipe.defaults, **explicit})
    if settings.device_resident and "epochs" not in {**recipe.defaults, **explicit}:
        settings = Settings().updated(
            {**recipe.automatic_budget, **drop_none_values(recipe.defaults), **explicit}
        )
    if not settings.device_resident and "intensity_augmentation" not in explicit:
        settings = replace(settings, intensity_augmentation=None)
    is_triplanar = has_three_planes(planned.configuration["patch_size"], settings.device_resident)
    automatic = {
        "batch_size": planned.slices_per_batch
        if is_triplanar
        else planned.configuration["batch_size"],
        "mirroring": settings.mirroring is None and not has_sided_labels(),
    }
    if iterations := settings.iterations or (
        0 if recipe.epochs_are_passes else NNUNET_DEFAULT_ITERATIONS
    ):
        # nnU-Net's default ratio, so that validation does not dominate short epochs.
        scaled_count = -(-iterations * _NNUNET_VALIDATION_ITERATIONS // NNUNET_DEFAULT_ITERATIONS)
        limit = _RESIDENT_VALIDATION_ITERATIONS if settings.device_resident else None
        validation_count = min(scaled_count, limit or _NNUNET_VALIDATION_ITERATIONS)
        automatic |= {"iterations": iterations, "validation_iterations": validation_count}
    settings = settings.updated(automatic | drop_none_values(settings.to_json()))
    _check_dimensions(recipe, planned, settings)
    _check_values(recipe, planned, settings)
    multiple, stacked_slices = recipe.patch_multiple, 1 if is_triplanar else settings.slices
    configuration = configure_stacking(planned.configuration, stacked_slices) | {
        PLANS_KEY: settings.to_json(),
        "batch_size": settings.batch_size,
        "patch_size": [
            -(-edge // multiple) * multiple for edge in planned.configuration["patch_size"]
        ],
        "architecture": _resolve_architecture(recipe, planned, settings),
    }
    if is_triplanar:  # nnU-Net pools the Dice of 2D patches, since many lack a label.
        configuration["batch_dice"] = True
    configuration = apply_shared_scale(planned.plans, configuration, settings.shared_scale or ())
    if should_load_encoder_weights(settings):
        configuration[PRETRAINED_ENCODER] = describe_encoder(settings)
    configuration.pop("inherits_from", None)
    configurations = planned.plans["configurations"] | {planned.name: configuration}
    # A JSON round trip, so that the result equals what is read from plans.json.
    return json.loads(json.dumps(planned.plans | {"configurations": configurations}))


def _resolve_architecture(
    recipe: Recipe, planned: PlannedConfiguration, settings: Settings
) -> dict[str, Any]:
    if recipe.network_class:
        return build_architecture_entry(recipe.network_class, settings, **recipe.head_options)
    marker = {BUILT_BY_TRAINER: True} if recipe.builds_own_network else {}
    return planned.configuration["architecture"] | marker


def _check_network(recipe: Recipe, planned: PlannedConfiguration) -> None:
    network = recipe.network_class
    if not planned.network_path.startswith(NETWORK_PACKAGE):
        return
    if network is None or planned.network_path != get_import_path(network):
        plans_option = f"-p {network.__name__}Plans or " if network else ""
        raise SunetppError(
            f"{planned.plans['plans_name']} was made for {planned.network_path.rpartition('.')[2]}"
            f", which {recipe.trainer} does not train. Type {plans_option}-p nnUNetPlans."
        )
    # The network follows the settings, so an edit of arch_kwargs alone would do nothing.
    configurations, defining_name = planned.plans["configurations"], planned.name
    while "architecture" not in configurations[defining_name]:
        defining_name = configurations[defining_name]["inherits_from"]
    arguments = configurations[defining_name]["architecture"]["arch_kwargs"]
    settings = resolve_planned_settings(planned.plans, defining_name)
    for name, default in get_network_defaults(network).items():
        if arguments.get(name, default) != default == settings.get(name, default):
            raise SunetppError(
                f'The plans give {name} as {arguments[name]} under "arch_kwargs" but as '
                f'{default} under "sunetpp". Set the same value in both entries.'
            )


def _check_names(
    recipe: Recipe, planned: PlannedConfiguration, overrides: Mapping[str, Any]
) -> None:
    for name in drop_none_values({**planned.settings, **overrides}):
        if name not in COMMON_SETTINGS and name not in recipe.defaults:
            source = get_variable_name(name) if name in overrides else f'"{name}" in the plans'
            raise UnusedSettingError(
                f"{recipe.trainer} has no use for the setting {name}, so it would have no effect. "
                f"Remove {source}."
            )
    if overrides.get("minutes") and "epochs" in overrides:
        raise SunetppError(
            "A budget is given both in epochs and in minutes. Remove one of them, such as "
            "SUNETPP_EPOCHS or SUNETPP_MINUTES."
        )
    for name in PLANNING_SETTINGS & set(overrides):
        if overrides[name] != planned.settings.get(name):
            raise SunetppError(
                f"{get_variable_name(name)} changes the preprocessed data, so it takes effect when "
                f"a paper planner runs, not in training. Type: unset {get_variable_name(name)}"
            )


def _check_dimensions(recipe: Recipe, planned: PlannedConfiguration, settings: Settings) -> None:
    if not planned.is_3d:
        return
    configuration, advice = planned.configuration, planned.format_2d_command(recipe.trainer)
    is_2d_network = recipe.network_class or recipe.builds_own_network
    if recipe.network_class and settings.device_resident:
        if configuration.get("previous_stage") or configuration.get("next_stage"):
            raise SunetppError(
                f"{recipe.trainer} cannot train {planned.name}, which is a stage of a cascade. "
                f"Train 2d or 3d_fullres."
            )
        if not is_nearly_isotropic(spacing := configuration["spacing"]):
            raise SunetppError(
                f"On {planned.name}, {recipe.trainer} trains one network on all three planes, so "
                f"no spacing may be more than twice another. This data set has "
                f"{'×'.join(f'{mm:.3g}' for mm in spacing)} mm. Train the 2D configuration: "
                f"{advice}"
            )
    elif is_2d_network or settings.slices > 1:
        raise SunetppError(
            f"{recipe.trainer if is_2d_network else 'A stack of slices'} needs a 2D configuration, "
            f"and {planned.name} is 3D. Type: {advice}"
        )
    elif settings.device_resident:
        raise SunetppError(f"device_resident needs a 2D configuration, and {planned.name} is 3D.")


def _check_values(recipe: Recipe, planned: PlannedConfiguration, settings: Settings) -> None:
    for name in RESIDENT_SETTINGS:
        if getattr(settings, name) and not settings.device_resident:
            raise UnusedSettingError(f"{name} does nothing without device_resident. Set both.")
    channel_count = len(planned.configuration["normalization_schemes"])
    if (flags := settings.intensity_augmentation) and len(flags) != channel_count:
        raise SunetppError(
            f"The setting intensity_augmentation needs true or false for each of the "
            f"{channel_count} channels, as in "
            f"SUNETPP_INTENSITY_AUGMENTATION={','.join(['true'] * channel_count)}."
        )
    if settings.empty_patch_weight and settings.patch_dice is None:
        raise UnusedSettingError("empty_patch_weight does nothing without patch_dice. Set both.")
    if settings.log_dice and not settings.patch_dice:
        raise UnusedSettingError(
            "log_dice does nothing without patch_dice. Set both, or both to 0."
        )
    if has_backbone(settings) and settings.residual is False:
        raise UnusedSettingError(
            "residual does nothing with an encoder from timm. Remove one of them."
        )
    if settings.encoder_pretrained is not None and not has_backbone(settings):
        raise UnusedSettingError("encoder_pretrained does nothing without the setting encoder.")
    if settings.deep_supervision and recipe.builds_own_network:
        raise UnusedSettingError(
            f"The network of {recipe.trainer} does not support deep supervision. Remove the "
            "setting deep_supervision."
        )
    count = planned.labels.num_segmentation_heads + planned.labels.has_regions
    if settings.class_weights is not None and len(settings.class_weights) != count:
        raise SunetppError(
            f"This data set needs {count} class weights, with the background's weight first. "
            f"Type, for example, SUNETPP_CLASS_WEIGHTS={','.join(['1'] + ['8'] * (count - 1))}."
        )
