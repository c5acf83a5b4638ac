"""The size, training time and inference time of a run. An unrecorded value is ``None``."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch.utils.flop_counter import FlopCounterMode

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.compare.budgets import compute_mean_minutes
from nnunet_sunetpp.experiments.compare.runs import Run
from nnunet_sunetpp.inference.loading import load_network

_SLICE_PIXELS = 512 * 512


def compute_run_cost(runs: Sequence[Run]) -> dict[str, float | None]:
    folds = [fold for run in runs for fold in run.folds.values()]
    peak_bytes = [fold.training.peak_memory_bytes for fold in folds if fold.training]
    return _measure_network_size(runs[0]) | {
        "iterations": _compute_mean_or_none([fold.iterations for fold in folds if fold.iterations]),
        "training_minutes": compute_mean_minutes(runs),
        "peak_memory_gib": max(peak_bytes, default=0) / 2**30 or None,
        "seconds_per_case": _compute_mean_or_none(
            [s for f in folds if f.validation for s in f.validation.seconds]
        ),
    }


def _measure_network_size(run: Run) -> dict[str, float | None]:
    model = run.model
    try:
        network = load_network(model, model.folds[0])
    except (SunetppError, RuntimeError):  # A cascade, or a trainer that is not installed here
        return {"million_parameters": None, "gflop_per_slice": None}
    slices, patch_size = model.processing.slices, model.processing.patch_size
    sample = torch.empty(1, len(model.channel_names) * slices, *patch_size, device="meta")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network.to("meta")(sample)
    return {
        "million_parameters": sum(weight.numel() for weight in network.parameters()) / 1e6,
        "gflop_per_slice": counter.get_total_flops() / math.prod(patch_size) * _SLICE_PIXELS / 1e9,
    }


def _compute_mean_or_none(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
