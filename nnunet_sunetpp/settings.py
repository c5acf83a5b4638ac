"""The settings of a training run: typed, validated, and stored in the plans."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, Self, get_args, get_origin

from nnunet_sunetpp.errors import SunetppError

PLANS_KEY = "sunetpp"
ENVIRONMENT_PREFIX = "SUNETPP_"
NETWORK_MODULES_VARIABLE = "SUNETPP_NETWORK_MODULES"
_OTHER_VARIABLES = {"SUNETPP_TEST_DATA", NETWORK_MODULES_VARIABLE}

Precision = Literal["auto", "float32", "bfloat16"]
Upsampling = Literal["learned", "bilinear", "nearest"]
Skips = Literal["concat", "add"]

RESIDENT_SETTINGS = ("device_resident", "strong_augmentation", "intensity_augmentation")
SMALL_LESION_RECIPE = {"patch_dice": 0.5, "empty_patch_weight": 0.25}

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def _define_setting(default: Any, group: str, help_text: str, allow_zero: bool = False) -> Any:
    """``network`` and ``loss`` settings count only for trainers that list them in their defaults.

    ``machine`` settings may differ between folds, and change when a run resumes.
    """
    return field(
        default=default, metadata={"group": group, "help_text": help_text, "zero": allow_zero}
    )


@dataclass(frozen=True)
class Settings:
    """Every setting of a training run. ``None`` leaves the choice to the trainer.

    The manual's page on settings describes each of them. A trainer has its own in ``settings``.

    Example:
        ```python
        from nnunet_sunetpp import Settings

        settings = Settings(slices=3).updated({"epochs": 100})
        ```
    """

    slices: int = _define_setting(1, "recipe", "The number of slices in a stack. It must be odd.")
    encoder: str | None = _define_setting(
        None, "network", "A model of timm that replaces the paper's encoder, or none."
    )
    encoder_pretrained: bool | None = _define_setting(
        None, "network", "Whether that encoder starts from its pretrained weights."
    )
    width: int | None = _define_setting(
        None, "network", "The first level's channels, 4 or more. Each further level doubles them."
    )
    depth: int | None = _define_setting(None, "network", "The number of levels, from 2 to 8.")
    residual: bool | None = _define_setting(
        None, "network", "Whether the encoder has residual units."
    )
    squeeze_excitation: bool | None = _define_setting(
        None, "network", "Whether the encoder has channel attention."
    )
    se_ratio: int | None = _define_setting(
        None, "network", "The reduction ratio of the channel attention."
    )
    upsampling: Upsampling | None = _define_setting(
        None,
        "network",
        "How the decoder up-samples: learned (a 4×4 transposed convolution), bilinear or nearest.",
    )
    skips: Skips | None = _define_setting(
        None, "network", "How skip connections join the decoder: concat or add."
    )
    nested: bool | None = _define_setting(
        None, "network", "Whether the network has the inner nodes of UNet++."
    )
    variant: Literal[1, 2] | None = _define_setting(
        None, "network", "1 for MFP-Net1, or 2 for MFP-Net2."
    )
    wide_branches: bool | None = _define_setting(
        None, "network", "Whether each reuse branch has half the channels of its source level."
    )
    epochs: int = _define_setting(1000, "recipe", "The number of epochs.")
    minutes: float | None = _define_setting(
        None, "recipe", "The training time, in place of epochs."
    )
    iterations: int | None = _define_setting(
        None, "recipe", "The number of training batches in an epoch."
    )
    validation_iterations: int | None = _define_setting(
        None, "recipe", "The number of validation batches after each epoch."
    )
    batch_size: int | None = _define_setting(
        None, "recipe", "The batch size, over all GPUs together."
    )
    seed: int = _define_setting(
        0, "recipe", "The random seed for the initial weights and every batch.", True
    )
    learning_rate: float = _define_setting(0.01, "recipe", "The learning rate in the first epoch.")
    deep_supervision: bool = _define_setting(
        True, "recipe", "Whether the coarser levels have a loss too."
    )
    mirroring: bool | None = _define_setting(
        None, "recipe", "Whether images are mirrored in training and prediction."
    )
    patience: int | None = _define_setting(
        None,
        "recipe",
        "Training stops after this many epochs without a better validation Dice. With 0, it "
        "never stops early.",
        True,
    )
    pretrained: str | None = _define_setting(
        None, "recipe", "The mark that crossval gives a run that starts from a trained model."
    )
    optimizer: Literal["adam", "sgd"] | None = _define_setting(
        None, "loss", "The optimiser: adam, or sgd with momentum 0.9."
    )
    class_weights: tuple[float, ...] | None = _define_setting(
        None, "loss", "The weight of each class, with the background first, as in 1,10,4."
    )
    patch_dice: float | None = _define_setting(
        None, "loss", "The share of the Dice loss that is computed patch by patch.", True
    )
    empty_patch_weight: float | None = _define_setting(
        None, "loss", "With patch_dice, the penalty for marking a patch that lacks the label.", True
    )
    log_dice: float | None = _define_setting(
        None, "loss", "With patch_dice, the weight of a term for labels with a low Dice.", True
    )
    lesion_pasting: float | None = _define_setting(
        None, "loss", "The share of patches that are offered lesions from other cases.", True
    )
    device_resident: bool | None = _define_setting(
        None, "loss", "Whether batches are sampled and augmented in the memory of the device."
    )
    strong_augmentation: bool | None = _define_setting(
        None, "loss", "With device_resident, whether to augment more than nnU-Net does."
    )
    intensity_augmentation: tuple[bool, ...] | None = _define_setting(
        None, "loss", "With device_resident, for each channel, whether its values are augmented."
    )
    shared_scale: tuple[bool, ...] | None = _define_setting(
        None, "loss", "For each channel, whether all cases get the same normalisation, as in CT."
    )
    resize: tuple[int, ...] | None = _define_setting(
        None,
        "planning",
        "The new size as rows and columns, with or without a slice count before them.",
    )
    crop: tuple[int, ...] | None = _define_setting(
        None, "planning", "The rows and columns kept around the centre."
    )
    precision: Precision = _define_setting(
        "auto", "machine", "The number type: auto, float32 or bfloat16."
    )
    activation_checkpointing: bool | None = _define_setting(
        None, "machine", "Whether to save memory by computing activations twice."
    )
    gpu_memory_gb: float | None = _define_setting(
        None, "machine", "The memory in GB that training may use."
    )
    pool_gb: float | None = _define_setting(
        None, "machine", "With device_resident, the memory in GB that the training cases may use."
    )
    encoder_weights: str | None = _define_setting(
        None, "machine", "A file with the encoder's pretrained weights, in place of the download."
    )
    checkpoint_minutes: float = _define_setting(
        3.0, "machine", "The longest time between two checkpoints.", True
    )

    def __post_init__(self) -> None:
        for name in _TYPES:
            object.__setattr__(self, name, _validate_setting(name, getattr(self, name)))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with ``changes``, whose values may also be the text that a user would type."""
        return replace(self, **validate_settings(changes))

    def to_json(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self).items()
        }

    @classmethod
    def from_configuration(cls, configuration: Mapping[str, Any]) -> Self:
        """Read the settings that ``configuration`` stores. The environment is ignored."""
        stored = cls().updated(configuration.get(PLANS_KEY, {}))
        # Only the tuned trainers paste lesions. Earlier releases trained them with the CPU loader.
        if stored.lesion_pasting is not None and stored.device_resident is None:
            stored = replace(stored, device_resident=False)
        # Earlier releases had neither setting. Only MFP-Net has variants, and only SUNet++ nests.
        if stored.variant and stored.wide_branches is None:
            return replace(stored, wide_branches=False)
        if stored.nested is not None and stored.encoder is None:
            return replace(stored, encoder="none")
        return stored


def list_setting_names(*groups: str) -> list[str]:
    return [setting.name for setting in fields(Settings) if setting.metadata["group"] in groups]


MACHINE_SETTINGS = frozenset(list_setting_names("machine"))
PLANNING_SETTINGS = frozenset(list_setting_names("planning"))
COMMON_SETTINGS = frozenset(list_setting_names("recipe", "planning", "machine"))
_TYPES: dict[str, Any] = {each.name: each.type for each in fields(Settings)}
_ZERO_ALLOWED_SETTINGS = {each.name for each in fields(Settings) if each.metadata["zero"]}


def drop_none_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def format_value(value: Any) -> str:
    """Format a setting's ``value`` for a message."""
    if value is None:
        return "not set"
    return str(value).lower() if isinstance(value, bool) else str(value)


def serialize_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else str(value).lower()


def get_variable_name(setting: str) -> str:
    return ENVIRONMENT_PREFIX + setting.upper()


def validate_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate ``values``, keyed by setting name, and convert each to its type."""
    if not isinstance(values, Mapping):
        raise SunetppError(
            f'"{PLANS_KEY}" in the plans must hold names and values, as in {{"slices": 3}}, '
            f"but it is {values!r}."
        )
    for name in values:
        if name not in _TYPES:
            raise _make_unknown_setting_error(
                name, f'under "{PLANS_KEY}" in the plans', list(_TYPES)
            )
    return {name: _validate_setting(name, value) for name, value in values.items()}


def resolve_planned_settings(plans: Mapping[str, Any], configuration_name: str) -> dict[str, Any]:
    """nnU-Net's inheritance replaces a whole entry, but settings are inherited one by one."""
    entry = plans["configurations"][configuration_name]
    parent = (
        resolve_planned_settings(plans, entry["inherits_from"]) if "inherits_from" in entry else {}
    )
    return parent | validate_settings(entry.get(PLANS_KEY, {}))


def read_environment_overrides(environment: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """The settings that ``SUNETPP_<NAME>`` variables give. An empty variable counts as unset."""
    known = {get_variable_name(name): name for name in _TYPES}
    overrides = {}
    for variable, text in environment.items():
        is_setting_variable = (
            variable.upper().startswith(ENVIRONMENT_PREFIX) and variable not in _OTHER_VARIABLES
        )
        if is_setting_variable and text.strip():
            if variable not in known:
                raise _make_unknown_setting_error(variable, "in the environment", list(known))
            overrides[known[variable]] = text
    return validate_settings(overrides)


def _make_unknown_setting_error(name: str, location: str, known: list[str]) -> SunetppError:
    names_by_lowercase = {candidate.lower(): candidate for candidate in known}
    close_matches = get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=0.75)
    hint = f" Did you mean {names_by_lowercase[close_matches[0]]}?" if close_matches else ""
    return SunetppError(
        f"Unknown setting {name} {location}.{hint} Remove it, or type one of: {', '.join(known)}."
    )


def _validate_setting(name: str, value: Any) -> Any:
    value_type = _TYPES[name]
    if isinstance(value_type, UnionType) or NoneType in get_args(value_type):
        if value is None or str(value).strip().lower() == "auto":
            return None
        value_type = get_args(value_type)[0]
    try:
        converted = _convert_value(value, value_type, allow_zero=name in _ZERO_ALLOWED_SETTINGS)
    except (KeyError, TypeError, ValueError):
        expected, example = _describe_type(value_type, allow_zero=name in _ZERO_ALLOWED_SETTINGS)
        raise SunetppError(
            f"The setting {name} must be {expected}, not {value!r}. "
            f"Type, for example, {get_variable_name(name)}={example}."
        ) from None
    if name == "slices" and converted % 2 == 0:
        raise SunetppError(
            f"The slice count must be odd, so that the segmented slice is the middle of its "
            f"stack, but it is {converted}. Type SUNETPP_SLICES={converted - 1} or "
            f"SUNETPP_SLICES={converted + 1}."
        )
    if name in ("patch_dice", "lesion_pasting") and converted > 1:
        raise SunetppError(
            f"The setting {name} must be a share from 0 to 1, but it is {converted}."
        )
    return converted


def _convert_value(value: Any, value_type: Any, allow_zero: bool) -> Any:
    """Convert ``value`` through its string form, so that JSON and user input parse alike."""
    if get_origin(value_type) is tuple:
        items = value.split(",") if isinstance(value, str) else value
        return tuple(_convert_value(item, get_args(value_type)[0], allow_zero) for item in items)
    if value_type is str:
        if not isinstance(value, str | os.PathLike) or not str(value).strip():
            raise ValueError(value)
        return str(value).strip()
    text = str(value).strip().lower()
    if get_origin(value_type) is Literal:
        return {str(choice): choice for choice in get_args(value_type)}[text]
    if value_type is bool:
        return _BOOLEANS[text]
    number = value_type(text)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        raise ValueError(text)
    return number


def _describe_type(value_type: Any, allow_zero: bool) -> tuple[str, str]:
    if get_origin(value_type) is tuple:
        item, _ = _describe_type(get_args(value_type)[0], allow_zero)
        example = "true,false" if get_args(value_type)[0] is bool else "64,64"
        return f"a list with commas, each item {item}", example
    if get_origin(value_type) is Literal:
        return " or ".join(map(str, get_args(value_type))), str(get_args(value_type)[0])
    if value_type is str:
        return "a name", "NAME"
    if value_type is bool:
        return "true or false", "false"
    bound = "of 0 or more" if allow_zero else "above 0"
    return (f"a whole number {bound}", "5") if value_type is int else (f"a number {bound}", "0.5")
