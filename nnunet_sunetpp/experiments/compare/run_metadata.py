"""Describes how a fold was trained, from what it recorded.

A setting alone is no evidence, since a subclass may override the method that reads it. The sources
are the training record, and for checkpoints that lack an entry, debug.json and the training log.
"""

import re
from collections.abc import Mapping
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.experiments.catalogue import serialize_value
from nnunet_sunetpp.imaging.volumes.raster_files import RASTER_EXTENSIONS
from nnunet_sunetpp.lookup_hook import TRAINER_NAMES
from nnunet_sunetpp.settings import list_setting_names
from nnunet_sunetpp.slice_stacking import has_three_planes
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.dataset_json import get_channel_names
from nnunet_sunetpp.storage.label_sets import parse_label_set
from nnunet_sunetpp.storage.run_logs import read_logged_metadata

NOT_RECORDED = "not recorded"
NONE = "none"
RELEASE = "nnU-Net release"
_METADATA_NAMES = (
    *("trainer", "network", "encoder", "slices", "patch", "batch", "spacing", "normalisation"),
    *("loss", "deep supervision", "optimiser", "learning rate", "schedule", "lesion pasting"),
    *("augmentation", "mirroring", "precision", "device", RELEASE, "seed"),
)
_NETWORK_SETTINGS = [
    name for name in list_setting_names("network") if not name.startswith("encoder")
]
_PATCH_DICE_SETTINGS = ("patch_dice", "empty_patch_weight", "log_dice")
_CROSS_ENTROPIES = {
    "DC_and_CE_loss": "cross-entropy",
    "DC_and_BCE_loss": "binary cross-entropy",
    "MaskedDiceCrossEntropy": "cross-entropy",
}
_SCHEDULES = {
    "PolyLRScheduler": "polynomial decay",
    "WarmUpSchedule": "linear warm-up, then polynomial decay",
    "StepSchedule": "constant",
}


def describe_training(checkpoint: Checkpoint) -> dict[str, str]:
    """Map each property that can differ between runs to its value as text."""
    settings, plans = checkpoint.settings, PlansManager(checkpoint.plans)
    configuration = plans.get_configuration(checkpoint.configuration_name).configuration
    recorded = read_logged_metadata(checkpoint, configuration)
    recorded |= checkpoint.record.traits if checkpoint.record else {}
    slices = settings.get("slices", 1 if checkpoint.trainer_name == "nnUNetTrainer" else None)
    if has_three_planes(configuration["patch_size"], settings.get("device_resident")):
        slices = f"{slices} in each of three planes"
    elif len(configuration["patch_size"]) == 3:
        slices = "3D"
    has_unit = checkpoint.dataset_json["file_ending"].lower() not in RASTER_EXTENSIONS
    metadata = recorded | {
        "trainer": checkpoint.trainer_name,
        "encoder": _describe_encoder(checkpoint, configuration),
        "slices": slices,
        "spacing": "×".join(map(str, settings.get("resize") or ()))
        or "×".join(f"{length:.3g}" for length in configuration["spacing"]) + " mm" * has_unit,
        "normalisation": _describe_normalisation(checkpoint, configuration),
        "loss": _describe_loss(checkpoint, recorded),
        "optimiser": _describe_optimizer(checkpoint, recorded),
        "learning rate": _describe_learning_rate(checkpoint, recorded),
        "schedule": _describe_schedule(checkpoint, recorded),
        "lesion pasting": _describe_pasting(checkpoint, recorded),
        "augmentation": _describe_augmentation(checkpoint),
        "mirroring": serialize_value(bool(checkpoint.mirror_axes)),
        RELEASE: checkpoint.nnunet_version,
        "seed": settings.get("seed"),
    }
    described = {
        n: NOT_RECORDED if metadata.get(n) is None else str(metadata[n]) for n in _METADATA_NAMES
    }
    return described | {
        name: serialize_value(value)
        for name in _NETWORK_SETTINGS
        if (value := settings.get(name)) is not None
    }


def _describe_encoder(checkpoint: Checkpoint, configuration: Mapping[str, Any]) -> str:
    encoder = configuration["architecture"]["arch_kwargs"].get("encoder")
    if encoder in (None, NONE):
        return NONE
    origins = checkpoint.record.all_origins if checkpoint.record else None
    return f"{encoder} ({'pretrained' if origins else 'random initial weights'})"


def _describe_normalisation(checkpoint: Checkpoint, configuration: Mapping[str, Any]) -> str:
    schemes = [
        scheme + " (one scale for all cases)" * (scheme == "CTNormalization")
        for scheme in configuration["normalization_schemes"]
    ]
    if len(set(schemes)) == 1:
        return schemes[0]
    channels = get_channel_names(checkpoint.dataset_json)
    return " and ".join(f"{s} for {name}" for s, name in zip(schemes, channels, strict=False))


def _describe_loss(checkpoint: Checkpoint, recorded: Mapping[str, str]) -> str | None:
    name, settings = recorded.get("loss"), checkpoint.settings
    if name is None:
        return None
    if name == "WeightedCrossEntropy" and settings.get("class_weights"):
        return f"{name} (class weights {serialize_value(settings['class_weights'])})"
    if "loss modules" in recorded:
        has_patch_dice = "PatchDice" in recorded["loss modules"].split()
    else:
        has_patch_dice = bool(settings.get("patch_dice")) and name in _CROSS_ENTROPIES
        if has_patch_dice and checkpoint.trainer_name not in TRAINER_NAMES:
            return f"{name}, whose Dice term is {NOT_RECORDED}"
    if has_patch_dice:
        weights = ", ".join(f"{n} {settings[n]:g}" for n in _PATCH_DICE_SETTINGS if settings.get(n))
        prefix = f"{_CROSS_ENTROPIES[name]} plus" if name in _CROSS_ENTROPIES else f"{name} with"
        name = f"{prefix} per-patch Dice" + f" ({weights})" * bool(weights)
    return f"{name} with {recorded['loss weights']}" if recorded.get("loss weights") else name


def _read_group_values(checkpoint: Checkpoint, recorded: Mapping[str, str], key: str) -> list[str]:
    """The distinct values of ``key`` in the optimizer's parameter groups."""
    groups = (checkpoint.content.get("optimizer_state") or {}).get("param_groups", "")
    text = recorded.get("parameter groups", str(groups))
    return list(dict.fromkeys(re.findall(rf"\b{key}'?: (True|\d[\d.e-]*)", text)))


def _describe_optimizer(checkpoint: Checkpoint, recorded: Mapping[str, str]) -> str | None:
    is_nesterov, details = bool(_read_group_values(checkpoint, recorded, "nesterov")), []
    titles = {"momentum": "Nesterov " * is_nesterov + "momentum", "weight_decay": "weight decay"}
    for key, title in titles.items():
        if any(map(float, values := _read_group_values(checkpoint, recorded, key))):
            details.append(f"{title} {' or '.join(values)}")
    name = recorded.get("optimiser")
    return f"{name} ({', '.join(details)})" if name and details else name


def _describe_learning_rate(checkpoint: Checkpoint, recorded: Mapping[str, str]) -> str | None:
    rate = recorded.get("learning rate")
    multiplier = min(map(float, _read_group_values(checkpoint, recorded, "share")), default=1)
    if rate is None or multiplier == 1:
        return rate
    return f"{rate} ({multiplier:g} times that for pretrained weights)"


def _describe_schedule(checkpoint: Checkpoint, recorded: Mapping[str, str]) -> str | None:
    scheduler, trainer = recorded.get("scheduler"), checkpoint.trainer_name
    milestones = re.findall(r"[\d.]+", recorded.get("milestones", ""))
    if scheduler is None and trainer in TRAINER_NAMES:
        # Earlier timed runs logged only the scheduler's wrapper.
        if trainer == "MFPNetPaperTrainer":
            return "division by 10 after 50% and 75% of the training"
        scheduler = "WarmUpSchedule" if "Tuned" in trainer else "PolyLRScheduler"
        scheduler = "StepSchedule" if trainer == "SUNetPPPaperTrainer" else scheduler
    if milestones and (epochs := checkpoint.settings.get("epochs")):
        fractions = " and ".join(f"{float(epoch) / epochs:.0%}" for epoch in milestones)
        return f"division by 10 after {fractions} of the training"
    return scheduler and _SCHEDULES.get(scheduler, scheduler)


def _describe_augmentation(checkpoint: Checkpoint) -> str:
    """A trainer that overrides nnU-Net's loader rejects the setting ``device_resident``."""
    if not checkpoint.settings.get("device_resident"):
        return "augmentation by the CPU loader"
    strength = "strong" if checkpoint.settings.get("strong_augmentation") else "nnU-Net-like"
    flags = checkpoint.settings.get("intensity_augmentation") or ()
    channels = zip(get_channel_names(checkpoint.dataset_json), flags, strict=False)
    unchanged = " and ".join(name for name, is_augmented in channels if not is_augmented)
    exception = f" (without intensity changes in {unchanged})" if unchanged else ""
    return f"{strength} augmentation on the training device{exception}"


def _describe_pasting(checkpoint: Checkpoint, recorded: Mapping[str, str]) -> str:
    if not (fraction := checkpoint.settings.get("lesion_pasting")):
        return NONE
    if "pasted labels" not in recorded:
        return f"labels that were {NOT_RECORDED} (lesion_pasting {fraction:g})"
    regions = parse_label_set(checkpoint.dataset_json, checkpoint.path).names
    values = map(int, recorded["pasted labels"].split())
    names = ", ".join(regions.get((value,), f"label {value}") for value in values)
    return f"{names} (lesion_pasting {fraction:g})" if names else NONE
