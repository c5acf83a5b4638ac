"""Generates int8 calibration tiles, and measures the accuracy loss on held-out cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.scores import Scores, score_masks
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.tiling import split_into_tiles
from nnunet_sunetpp.inference.ensemble import Ensemble
from nnunet_sunetpp.inference.model_card import format_int8_change
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.packing.cases import read_case
from nnunet_sunetpp.storage.annotations import get_annotated_labels
from nnunet_sunetpp.storage.dataset import CaseFiles, Dataset
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.packed import PackedModel
from nnunet_sunetpp.utils.reporting import Progress, track_progress

MAX_DICE_LOSS = 0.005
MAX_LESION_LOSS = 0.02
_TILES_PER_CASE = 6


def generate_calibration_tiles(
    model: StoredModel, fold: str, cases: Sequence[CaseFiles], options: Options
) -> Iterator[np.ndarray]:
    """Yield ``_TILES_PER_CASE`` network inputs per case, from evenly spaced slices if 2D."""
    ensemble = Ensemble([replace(model, folds=[fold])], options)
    runner, patch_size = ensemble.runners[0], model.processing.patch_size
    rng = np.random.default_rng(0)
    for files in cases:
        image = ensemble.prepare(read_case(files, ensemble.channels)[0]).preprocessed.image
        for fraction in (np.arange(_TILES_PER_CASE) + 0.5) / _TILES_PER_CASE:
            if len(patch_size) == 3:
                sample = np.asarray(image)[None]
            else:
                centres = np.array([int(fraction * image.shape[1])])
                sample = runner.build_stacks(image, centres).numpy()
            padded, _, tiles = split_into_tiles(sample, patch_size, np)
            yield padded[tiles[rng.integers(len(tiles))]]


def measure_int8_change(
    model: StoredModel,
    packed: PackedModel,
    held_out: Mapping[str, Sequence[CaseFiles]],
    options: Options,
    progress: Progress | None,
) -> dict[str, Any]:
    """Score each fold on its ``held_out`` cases, and raise if ``check_accuracy_loss`` fails.

    Each pair of values in the result is (float32, int8).
    """
    count = sum(map(len, held_out.values()))
    scores: dict[str, list[list[Scores]]] = {}
    runs = _score_cases(model, packed, held_out, options)
    for case in track_progress(runs, "Measuring int8", count, progress):
        for name, pair in case.items():
            if pair[0].reference_voxels:
                scores.setdefault(name, []).append(pair)
    if not scores:
        raise SunetppError(
            f"None of the {count} held-out cases has a label, so the accuracy loss of int8 cannot "
            f"be measured. Raise --int8-cases, or pack without --int8."
        )
    change = {
        "cases": count,
        "labels": {name: _summarize_scores(pairs) for name, pairs in scores.items()},
    }
    check_accuracy_loss(change)
    return change


def check_accuracy_loss(change: Mapping[str, Any]) -> None:
    dice = np.mean([label["dice"] for label in change["labels"].values()], axis=0)
    detected_counts = np.sum([label["found"] for label in change["labels"].values()], axis=0)
    if (
        dice[0] - dice[1] > MAX_DICE_LOSS
        or detected_counts[0] - detected_counts[1] > MAX_LESION_LOSS * detected_counts[0]
    ):
        raise SunetppError(
            f"int8 costs this model more than {MAX_DICE_LOSS} mean Dice or {MAX_LESION_LOSS:.0%} "
            f"of the lesions found, so no file was written. Pack it without --int8.\n"
            + "\n".join(format_int8_change(change))
        )


def _score_cases(
    model: StoredModel,
    packed: PackedModel,
    held_out: Mapping[str, Sequence[CaseFiles]],
    options: Options,
) -> Iterator[dict[str, list[Scores]]]:
    dataset = Dataset.from_name(model.plans.dataset_name)
    ignored, extension = Labels(dataset.dataset_json).ignore_label, dataset.file_extension
    partial_cases = get_annotated_labels(dataset.dataset_json)
    for fold, cases in held_out.items():
        pair = (
            Ensemble([replace(model, folds=[fold])], replace(options, device=None)),
            Ensemble([replace(packed, folds=[fold])], Options(trust_modality=True)),
        )
        for files in cases:
            scan, reference = read_case(files, pair[0].channels)
            # In a partial case, an annotated label on the ignore label is a false positive.
            is_partial = files.mask.name.removesuffix(extension) in partial_cases
            is_ignored = (reference == ignored) & (not is_partial)
            masks = [np.where(is_ignored, 0, _predict_mask(ensemble, scan)) for ensemble in pair]
            yield {
                structure.name: [
                    score_masks(
                        np.isin(reference, structure.values), np.isin(mask, structure.values), None
                    )
                    for mask in masks
                ]
                for structure in pair[0].structures
            }


def _predict_mask(ensemble: Ensemble, scan: Scan) -> np.ndarray:
    result = ensemble.segment(scan, ensemble.prepare(scan), False, None)
    postprocessed = ensemble.postprocessing(Volume(result.labels, scan.grid))
    return scan.regularization.resample_to_source(postprocessed.array).array


def _summarize_scores(pairs: Sequence[Sequence[Scores]]) -> dict[str, Any]:
    """A lesion is found if the prediction overlaps it."""
    by_precision = list(zip(*pairs, strict=True))
    return {
        "dice": [round(float(np.mean([s.dice for s in cases])), 5) for cases in by_precision],
        "found": [
            int(sum((s.reference.best_iou > 0).sum() for s in cases)) for cases in by_precision
        ],
        "lesions": sum(len(s.reference.voxels) for s in by_precision[0]),
    }
