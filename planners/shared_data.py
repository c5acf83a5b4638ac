"""Decides whether plans can share the preprocessed files of ``nnUNetPlans``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from batchgenerators.utilities.file_and_folder_operations import load_json
from nnunetv2.paths import nnUNet_preprocessed

NNUNET_PLANS_NAME = "nnUNetPlans"
NNUNET_DATA_IDENTIFIER = f"{NNUNET_PLANS_NAME}_2d"
_AXIS_ORDER_KEYS = ("transpose_forward", "image_reader_writer")
_PREPROCESSING_KEYS = ("preprocessor_name", "spacing", "normalization_schemes", "use_mask_for_norm")


def get_plans_path(dataset_name: str, plans_name: str) -> Path:
    return Path(nnUNet_preprocessed, dataset_name, f"{plans_name}.json")


def has_conflicting_nnunet_plans(
    plans: Mapping[str, Any], configuration: Mapping[str, Any]
) -> bool:
    """Whether the data set has ``nnUNetPlans`` whose preprocessing differs from ``plans``."""
    path = get_plans_path(plans["dataset_name"], NNUNET_PLANS_NAME)
    if not path.exists():
        return False
    nnunet_plans = load_json(path)
    nnunet_configuration = nnunet_plans["configurations"].get("2d", {})
    return any(nnunet_plans[key] != plans[key] for key in _AXIS_ORDER_KEYS) or not all(
        np.array_equal(configuration[key], nnunet_configuration.get(key))
        for key in _PREPROCESSING_KEYS
    )
