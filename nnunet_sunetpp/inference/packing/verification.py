"""Verifies that a packed model predicts the same masks as the original model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.inference.ensemble import Ensemble
from nnunet_sunetpp.inference.in_memory import build_scan_from_arrays
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.packing.cases import find_raw_cases
from nnunet_sunetpp.inference.training_cases import read_training_case
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.processing import RGB_SCHEME
from nnunet_sunetpp.utils.reporting import log

_SLICES = 3
# torch and ONNX Runtime round differently, which can change the label at a tie.
_MAX_PROBABILITY_ERROR = 0.005
_MAX_CHANGED_FRACTION = 0.001


def verify_packed_masks(models: Sequence[StoredModel], packed: Path, options: Options) -> None:
    """Compare on a tile-sized crop of a training scan, or on a synthetic scan if none is found."""
    training_crop = None
    with suppress(SunetppError):  # The data set may be incomplete.
        training_crop = _crop_training_case(models[0])
    arrays, spacing = training_crop or _generate_synthetic_scan(models[0])
    results = []
    # The packed model gets no options, which also tests its stored post-processing.
    for sources, run_options in ((models, options), ([packed], Options(trust_modality=True))):
        ensemble = Ensemble(sources, replace(run_options, mirroring=False))
        scan = build_scan_from_arrays(arrays, spacing, ensemble.channels)
        result = ensemble.segment(scan, ensemble.prepare(scan), True, None)
        mask = ensemble.postprocessing(Volume(result.labels, scan.grid)).array
        results.append((mask, np.stack(list(result.probabilities.values()))))
    (expected, expected_maps), (mask, maps) = results
    changed, error = np.count_nonzero(mask != expected), np.abs(maps - expected_maps).max()
    max_changed_count = 1 + _MAX_CHANGED_FRACTION * np.count_nonzero(expected)
    if changed > max_changed_count or not error <= _MAX_PROBABILITY_ERROR:
        raise SunetppError(
            f"The packed model does not give the original's masks: {changed:,} voxels changed, "
            f"and probabilities by up to {error:.3f}. No file was written. Predict with the "
            f"model's folder instead."
        )
    log.info(
        "In float32, the packed model matches the original on a part of a %s scan: %d of %d "
        "voxels changed.",
        *("training" if training_crop else "synthetic", changed, mask.size),
    )


def _crop_training_case(model: StoredModel) -> tuple[list[np.ndarray], list[float]] | None:
    if (files := next(iter(find_raw_cases(model).values()), None)) is None:
        return None
    volumes, labels = read_training_case(files)
    grid = volumes[0].grid
    code = "RAS" if model.processing.has_reorienting_reader else grid.orientation
    *channels, mask = (volume.reorient(code) for volume in (*volumes, Volume(labels, grid)))
    spacing, foreground = mask.grid.spacing_mm[::-1], mask.array != 0
    window = []
    for axis, length in enumerate(_compute_tile_shape(model, spacing)):
        peak_index = foreground.sum(tuple({0, 1, 2} - {axis})).argmax()
        start = max(0, min(peak_index - length // 2, foreground.shape[axis] - length))
        window.append(slice(start, start + length))
    return [channel.array[tuple(window)] for channel in channels], spacing.tolist()


def _generate_synthetic_scan(model: StoredModel) -> tuple[list[np.ndarray], list[float]]:
    """Noisy blocks, with the intensities of the labelled voxels in training."""
    processing, rng = model.processing, np.random.default_rng(0)
    spacing = np.array(processing.median_spacing)[processing.transpose_backward]
    shape, arrays = _compute_tile_shape(model, spacing), []
    for statistics, scheme in zip(
        processing.intensities, processing.normalization_schemes, strict=True
    ):
        blocks = rng.normal(size=(2, 6, 6))
        block_indices = (
            np.arange(n) * block_count // n
            for n, block_count in zip(shape, blocks.shape, strict=True)
        )
        values = 2 * blocks[np.ix_(*block_indices)] + 0.3 * rng.normal(size=shape)
        values = statistics.get("mean", 0) + (statistics.get("std") or 1) * values
        arrays.append(values.clip(0, 255) if scheme == RGB_SCHEME else values)
    return arrays, spacing.tolist()


def _compute_tile_shape(model: StoredModel, spacing: np.ndarray) -> list[int]:
    """Return the size of one tile in source voxels, along each axis of the scan's array."""
    processing = model.processing
    source_spacing = spacing[processing.transpose_forward]
    scale = np.divide(processing.get_target_spacing(source_spacing), source_spacing)
    voxels = scale[-len(processing.patch_size) :] * processing.patch_size
    shape = [_SLICES, *voxels.clip(2).astype(int).tolist()][-3:]
    return [shape[axis] for axis in processing.transpose_backward]
