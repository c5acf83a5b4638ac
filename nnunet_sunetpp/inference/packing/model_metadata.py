"""Builds the manifest's metadata from an allowlist of fields.

Other fields are omitted, since they can contain case identifiers or paths.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.modality import parse_modalities
from nnunet_sunetpp.inference.orientation import get_training_orientations
from nnunet_sunetpp.inference.review.sources import load_profile
from nnunet_sunetpp.storage.dataset_json import get_channel_record
from nnunet_sunetpp.storage.documents import read_json
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.label_sets import parse_label_set
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.packed import Member


def build_member(model: StoredModel, orientation: str | None) -> Member:
    custom, manager = model.processing.custom_steps, model.plans.label_manager_class.__name__
    if custom := [*custom, *{manager} - {"LabelManager"}]:
        raise SunetppError(
            f"{model.folder} cannot be packed, because its plans use {' and '.join(custom)} in a "
            f"way that needs nnU-Net itself. Predict with the model's folder instead."
        )
    card = {
        "version": model.version_name,
        "cross_validation": _summarize_cross_validation(model),
        "pretrained_encoder": _describe_pretrained_encoder(model),
        "started_from_other_weights": _is_fine_tuned(model),
    }
    return Member(
        model.trainer_name,
        model.folds,
        list(map(int, model.first_checkpoint.mirror_axes)),
        get_training_orientations(model, orientation),
        model.processing,
        _filter_dataset_json(model),
        load_profile([model]).to_json(),
        card,
    )


def _filter_dataset_json(model: StoredModel) -> dict[str, Any]:
    dataset_json = model.dataset_json
    modality = dataset_json.get("sunetpp", {}).get("modality", "")
    indices = range(len(model.channel_names))
    modalities = (
        get_channel_record(dataset_json, "channel_modalities", index) for index in indices
    )
    units = (get_channel_record(dataset_json, "pet_units", index) for index in indices)
    return {
        "channel_names": {str(k): name for k, name in enumerate(model.channel_names)},
        **{
            key: dataset_json[key]
            for key in ("labels", "regions_class_order", "colors", "structures")
            if key in dataset_json
        },
        "file_ending": dataset_json["file_ending"],
        "sunetpp": {
            "modality": " ".join(sorted(parse_modalities(modality))),
            "channel_modalities": [" ".join(sorted(parse_modalities(m))) for m in modalities],
            "pet_units": [unit if unit in ("SUV", "stored") else "" for unit in units],
        },
    }


def _summarize_cross_validation(model: StoredModel) -> dict[str, dict[str, float]]:
    """Each label's mean Dice, over the validation cases that have the label."""
    names = parse_label_set(model.dataset_json, model.folder).names
    scores: dict[str, list[float]] = {}
    # The fold "all" is validated on its own training cases.
    for fold in (Fold(model.folder / f"fold_{k}") for k in model.folds if k != "all"):
        if not fold.is_complete(model.dataset_json["file_ending"], with_probabilities=False):
            continue
        for case in read_json(fold.summary_file)["metric_per_case"]:
            for key, metrics in case["metrics"].items():
                region = tuple(sorted(map(int, re.findall(r"\d+", key))))
                if metrics["n_ref"] and region in names:
                    scores.setdefault(names[region], []).append(metrics["Dice"])
    return {
        name: {"dice": round(float(np.mean(dice_scores)), 4), "cases": len(dice_scores)}
        for name, dice_scores in scores.items()
    }


def _describe_pretrained_encoder(model: StoredModel) -> dict[str, str] | None:
    if not (encoder := model.configuration.configuration.get("pretrained_encoder")):
        return None
    name = Path(str(encoder.get("name", "")).replace("\\", "/")).name
    return {"name": name} | {
        key: str(encoder[key]) for key in ("licence", "sha256") if key in encoder
    }


def _is_fine_tuned(model: StoredModel) -> bool | None:
    """``None`` if the checkpoints do not record it. The weights' path is private, and omitted."""
    records = (model.load_checkpoint(fold).record for fold in model.folds)
    flags = {record.pretrained if record else None for record in records}
    return True if True in flags else None if None in flags else False
