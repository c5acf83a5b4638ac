"""Distinguishes CT from other modalities, by the declared name or else by the intensities."""

import re
from collections.abc import Mapping
from typing import Literal

import numpy as np

# With "stored", a PET series keeps the values that its files hold, in whichever unit.
PetUnit = Literal["SUV", "Bq/ml", "stored"]
# Tissue stays below this SUV. In Bq/ml, it exceeds this value at any diagnostic dose.
MAX_SUV = 300

# By DICOM's codes
_MODALITY_PATTERNS = {
    "CT": "ct|cect|ncct|cta|cbct",
    "MR": "mri?|t[12]\\w*|flair|z?adc|dwi|dce|swi|stir|hbp",
    "PT": "pt|pet|suv",
}
_AIR_HU = (-1100, -900)
_MIN_AIR_FRACTION = 0.02
_FAT_HU = (-100, -30)
MAX_FAT_HU = _FAT_HU[1]
_MIN_FAT_FRACTION = 0.001
_MAX_BONE_HU = 3100
_MIN_NOISE_HU = 2


def parse_modalities(name: str) -> set[str]:
    """
    >>> parse_modalities("T1ce"), parse_modalities("venous_CT"), parse_modalities("image")
    ({'MR'}, {'CT'}, set())
    """
    words = re.split(r"[\W_]+", name.lower())
    return {
        code
        for code, pattern in _MODALITY_PATTERNS.items()
        if any(re.fullmatch(pattern, w) for w in words)
    }


def is_ct(voxels: np.ndarray, declared: str = "") -> bool:
    """``declared``, a DICOM modality or a channel name, takes precedence if it is unambiguous."""
    if len(modalities := parse_modalities(declared)) == 1:
        return modalities == {"CT"}
    is_hounsfield = has_hounsfield_units(voxels)
    return bool(voxels.min() <= _AIR_HU[1]) if is_hounsfield is None else is_hounsfield


def has_hounsfield_units(voxels: np.ndarray) -> bool | None:
    """Whether ``voxels`` contain air at −1000 HU. ``None`` if the values are inconclusive."""
    sample = voxels[:: max(1, len(voxels) // 16)]
    if np.mean((sample > _AIR_HU[0]) & (sample < _AIR_HU[1])) > _MIN_AIR_FRACTION:
        return True
    return False if np.mean(sample < _FAT_HU[1]) < _MIN_FAT_FRACTION else None


def is_trained_on_hounsfield_units(foreground: Mapping[str, float]) -> bool | None:
    """As ``has_hounsfield_units``, for a channel's ``foreground`` statistics in nnU-Net's plans.

    They cover only the labelled voxels. In CT, these usually include some fat or air. In MR, the
    minimum is exactly 0, and in an 8-bit image the maximum is exactly 255.
    """
    if not {"min", "max", "std", "percentile_00_5", "percentile_99_5"} <= foreground.keys():
        return None
    low, high = foreground["percentile_00_5"], foreground["percentile_99_5"]
    if foreground["min"] <= _FAT_HU[0]:
        return True if _AIR_HU[0] <= low and high <= _MAX_BONE_HU else None
    is_clipped = foreground["min"] == 0 or (foreground["min"] > 0 and foreground["max"] == 255)
    is_rescaled = 0 < foreground["std"] < _MIN_NOISE_HU or high > _MAX_BONE_HU
    return False if is_clipped or is_rescaled else None
