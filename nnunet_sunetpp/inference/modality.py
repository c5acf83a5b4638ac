"""Infers the modality and unit of a model's channels, and validates scans against them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.modality import (
    MAX_FAT_HU,
    MAX_SUV,
    PetUnit,
    has_hounsfield_units,
    is_trained_on_hounsfield_units,
    parse_modalities,
)
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.inference.models import Model
from nnunet_sunetpp.inference.options import Channel
from nnunet_sunetpp.inference.review.sources import SCALE_INVARIANT_SCHEMES, load_profile
from nnunet_sunetpp.storage.dataset_json import get_channel_record, infer_pet_unit

# An SUV of 1 is hundreds to thousands of Bq/ml, and patients differ far less.
_MIN_UNIT_RATIO = 20


@dataclass(frozen=True)
class _TrainingModality:
    """``modalities`` has DICOM modality codes. An empty set means any modality except CT."""

    modalities: set[str]

    def __str__(self) -> str:
        return " and ".join(sorted(self.modalities)) or "values that are not Hounsfield units"

    def describe_mismatch(self, voxels: np.ndarray, series_modality: str) -> str:
        if series_modality and series_modality != "OT":
            is_match = (
                series_modality in self.modalities if self.modalities else series_modality != "CT"
            )
            return "" if is_match else f"the series is {series_modality}"
        is_hounsfield = has_hounsfield_units(voxels)
        if is_hounsfield and "CT" not in self.modalities:
            return "the scan has air near −1000, as a CT does"
        if is_hounsfield is False and self.modalities == {"CT"}:
            return "the scan lacks the air and fat of a CT in Hounsfield units"
        return ""


def check_modalities(scan: Scan, model: Model) -> list[str]:
    """Raise for a modality mismatch. Return a warning for each channel that cannot be checked."""
    warnings = []
    for index, name in enumerate(model.channel_names):
        series_modality = scan.series[index].modality if scan.series else ""
        if (training := infer_training_modality(model, index)) is None:
            warnings.append(
                f"The modality was not checked, because neither the name of the channel {name} "
                f"nor its training intensities show what the model was trained on."
            )
            continue
        voxels = scan.channels[index].array
        mismatch = training.describe_mismatch(voxels, series_modality)
        if not (mismatch or series_modality) and _is_possibly_pet(training, name):
            mismatch = _describe_unit_mismatch(voxels, model, index)
        if mismatch:
            raise SunetppError(
                f"The model's channel {name} was trained on {training}, but {mismatch}. Use "
                f"another model. If the scan is right, add --trust-modality."
            )
    return warnings


def infer_training_modality(model: Model, channel: int) -> _TrainingModality | None:
    """Use the channel name, else the converter's record, else the intensity statistics.

    nnU-Net selects CTNormalization by the name CT, so users also give it to other modalities.
    """
    modalities_by_name = [parse_modalities(name) for name in model.channel_names]
    dataset_json = model.dataset_json
    recorded = parse_modalities(get_channel_record(dataset_json, "channel_modalities", channel))
    is_hounsfield = is_trained_on_hounsfield_units(model.processing.intensities[channel])
    if recorded == {"PT"}:
        return _TrainingModality(recorded)
    if modalities_by_name[channel] == {"CT"} and not is_hounsfield:
        is_hounsfield = _has_hounsfield_profile(model, channel, is_hounsfield is None)
        return _TrainingModality({"CT"} if is_hounsfield else recorded - {"CT"})
    if not (recorded or any(modalities_by_name)):
        recorded = parse_modalities(dataset_json.get("sunetpp", {}).get("modality", ""))
    if modalities := modalities_by_name[channel] or recorded:
        return _TrainingModality(modalities)
    return None if is_hounsfield is None else _TrainingModality({"CT"} if is_hounsfield else set())


def _has_hounsfield_profile(model: Model, channel: int, default: bool) -> bool:
    """Whether a training scan has values down to ``MAX_FAT_HU``, even outside its labels."""
    summaries = load_profile([model]).channels
    if channel < len(summaries) and "low" in summaries[channel].ranges:
        return summaries[channel].ranges["low"][0] <= MAX_FAT_HU
    # The noise of a CT makes some values negative in a tissue near 0 HU. An SUV never is.
    foreground = model.processing.intensities[channel]
    is_uptake = foreground.get("min", -1) >= 0 and foreground.get("median", math.inf) < -MAX_FAT_HU
    return default and not is_uptake


def assign_pet_units(channels: Sequence[Channel], models: Sequence[Model]) -> list[Channel]:
    """``channels``, each with the unit to which a PET series must be converted for ``models``."""
    assigned = []
    for index, channel in enumerate(channels):
        units = [_get_pet_unit(model, index) for model in models]
        is_mixed = 0 < units.count("SUV") < len(units)
        if is_mixed and _is_possibly_pet(infer_training_modality(models[0], index), channel.name):
            raise SunetppError(
                f"The channel {channel.name} was trained on SUV in only some of the models, so "
                f"their probabilities cannot be averaged."
            )
        assigned.append(replace(channel, pet_unit=units[0]))
    return assigned


def _get_pet_unit(model: Model, channel: int) -> PetUnit:
    return infer_pet_unit(model.dataset_json, channel, model.processing.intensities[channel])


def _is_possibly_pet(training: _TrainingModality | None, channel_name: str) -> bool:
    if training is None:
        return False
    return training.modalities == {"PT"} or (
        not training.modalities and channel_name.lower() == "ct"
    )


def _describe_unit_mismatch(voxels: np.ndarray, model: Model, channel: int) -> str:
    """Describe an SUV versus Bq/ml mismatch in a volume file, or return an empty string."""
    expected = model.processing.intensities[channel].get("percentile_99_5")
    scheme = model.processing.normalization_schemes[channel]
    if expected is None or scheme.endswith(SCALE_INVARIANT_SCHEMES):
        return ""
    high = np.percentile(voxels[:: max(1, len(voxels) // 16)], 99.9)
    if expected < MAX_SUV < high and high > _MIN_UNIT_RATIO * expected:
        return f"the scan reaches {high:.0f}, like Bq/ml, and the training values {expected:.3g}"
    if (high := voxels.max()) < MAX_SUV < expected and expected > _MIN_UNIT_RATIO * high:
        return f"the scan reaches {high:.3g}, like SUV, and the training values {expected:.0f}"
    return ""
