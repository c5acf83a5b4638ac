"""Measures and plots a model's slice contributions, attention and feature maps for one slice."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import BODY_AXES
from nnunet_sunetpp.inference.engine.postprocessing import find_structure
from nnunet_sunetpp.inference.engine.preprocessing import get_spacings
from nnunet_sunetpp.inference.engine.runner import ModelRunner
from nnunet_sunetpp.inference.engine.tiling import split_into_tiles
from nnunet_sunetpp.inference.ensemble import Ensemble, PreparedScan
from nnunet_sunetpp.inference.export import read_structures
from nnunet_sunetpp.inference.loading import load_network
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import Paths, to_paths
from nnunet_sunetpp.inference.predict.scans import read_single_scan
from nnunet_sunetpp.networks import MFPNet, SUNetPP
from nnunet_sunetpp.networks.blocks import SqueezeExcitation
from nnunet_sunetpp.report import explanation_figures as figures
from nnunet_sunetpp.slice_stacking import compute_neighbour_indices
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.outputs import EXPLANATION_FILE, open_explanation_directory
from nnunet_sunetpp.utils.atomic import write_json


def find_feature_modules(network: nn.Module) -> dict[str, nn.Module]:
    """SUNet++'s nodes as ROW_COLUMN, and MFP-Net's reuse branches as FROM_TO."""
    if isinstance(network, SUNetPP):
        units = {f"{row}_0": unit for row, unit in enumerate(network.encoder.units)}
        return units | dict(network.get_submodule("decoder.nodes").named_children())
    if isinstance(network, MFPNet):
        return {
            f"{source}_{level}": branch
            for level, reuse in network.get_submodule("decoder.reuse").named_children()
            for source, branch in reuse.get_submodule("branches").named_children()
        }
    return {}


def find_attention_gates(network: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(network, SUNetPP | MFPNet):
        return {}
    return {
        str(level): unit.attention.gate
        for level, unit in enumerate(network.encoder.units)
        if isinstance(unit.attention, SqueezeExcitation)
    }


@torch.no_grad()
def capture_outputs(
    network: nn.Module, modules: Mapping[str, nn.Module], stack: Tensor
) -> dict[str, np.ndarray]:
    """Return the output of each of ``modules`` for ``stack``, a batch of size 1."""
    outputs: dict[str, np.ndarray] = {}

    def make_hook(name: str) -> Callable[..., None]:
        return lambda module, inputs, output: outputs.update({name: output[0].cpu().numpy().copy()})

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(make_hook(name)))
        network(stack)
    return {name: outputs[name] for name in modules}


def compute_slice_contributions(
    predict_probability: Callable[[Tensor], Tensor], stack: Tensor, slices: int
) -> np.ndarray:
    """For each index in ``stack``, return the drop in probability when that slice is occluded.

    The slice is replaced by the mean of the others, since zeros would be out of distribution.
    """
    baseline, differences = predict_probability(stack), []
    for index in range(slices):
        occluded = stack.unflatten(1, (-1, slices)).clone()
        occluded[:, :, index] = occluded[:, :, [k for k in range(slices) if k != index]].mean(2)
        differences.append(baseline - predict_probability(occluded.flatten(1, 2)))
    return torch.stack(differences).cpu().numpy()


_PLANES = {"SI": "axial", "AP": "coronal", "RL": "sagittal"}
_FIGURE_FILES = ("slices.png", "attention.png", "features.png")


def explain(
    model_dir: str | Path,
    image: Paths,
    output_dir: str | Path,
    *,
    slice_index: int | None = None,
    label: str | int | None = None,
    nodes: Sequence[str] = (),
    fold: int | str | None = None,
    options: Options | None = None,
) -> dict[str, Any]:
    """Write the pictures that apply to this model, and return the numbers behind them.

    ``slice_index`` counts the model's planes from 0, in the order of the scan's own array. By
    default it is the slice with the most of ``label``, and that is any foreground. One fold runs,
    without mirroring.
    """
    options = options or Options()
    output = open_explanation_directory(Path(output_dir), options.overwrite)
    output.check_overwrite_allowed([EXPLANATION_FILE, _FIGURE_FILES[0]])
    stored_model = StoredModel.find_newest(model_dir, None if fold is None else [fold])
    model = replace(stored_model, folds=stored_model.folds[:1])
    ensemble = Ensemble([model], replace(options, mirroring=False))
    runner, slices = ensemble.runners[0], model.processing.slices
    if len(model.configuration.patch_size) == 3:
        raise SunetppError(
            f"{model.folder} is a 3D model, but sunetpp explain works only with 2D models."
        )
    network = load_network(model, model.folds[0]).to(runner.runtime.device)
    sources = _select_feature_modules(find_feature_modules(network), nodes)
    name, select_target = _resolve_target(model, runner, label)
    scan = read_single_scan(
        to_paths(image), ensemble.channels, options.trust_positions, ensemble.raster_format
    )
    prepared = ensemble.prepare(scan)
    axis_codes = [
        prepared.model_grid.orientation[2 - axis] for axis in model.plans.transpose_forward
    ]
    axis = [BODY_AXES[axis_code] for axis_code in prepared.reader_grid.orientation].index(
        BODY_AXES[axis_codes[0]]
    )
    indices = scan.regularization.to_source_indices(
        _compute_source_slice_indices(prepared, axis_codes[0]), axis
    )

    @torch.no_grad()
    def predict_probability(stack: Tensor) -> Tensor:
        return select_target(runner.compute_probabilities(network(stack)[0]))

    if slice_index is None:
        slice_probabilities = runner.generate_screening_probabilities(prepared.preprocessed.image)
        centre = int(
            np.argmax([float(select_target(plane).square().sum()) for plane in slice_probabilities])
        )
    elif not indices.min() <= slice_index <= indices.max():
        raise SunetppError(
            f"The model sees only slices {indices.min()} to {indices.max()} of this scan, so it "
            f"cannot explain slice {slice_index}."
        )
    else:
        centre = int(np.abs(indices - slice_index).argmin())
    full_stack = runner.build_stacks(prepared.preprocessed.image, np.array([centre]))
    padded, _, windows = split_into_tiles(full_stack, model.configuration.patch_size, torch)
    tiles = (padded[window] for window in windows)
    stack = max(tiles, key=lambda tile: float(predict_probability(tile).square().sum()))

    target_spacing = get_spacings(prepared.preprocessed.properties, model.processing)[1]
    view = figures.View(axis_codes[1], axis_codes[2], target_spacing[-2:])
    weights = capture_outputs(network, find_attention_gates(network), stack)
    features = capture_outputs(network, sources, stack)
    result = predict_probability(stack).cpu().numpy()
    stacked = indices[compute_neighbour_indices(centre, len(indices), slices)].tolist()
    contributions = np.zeros((0, *result.shape))
    if slices > 1:
        contributions = compute_slice_contributions(predict_probability, stack, slices)
    changes = (np.abs(contributions).sum((1, 2)) / max(result.sum(), 1)).tolist()
    record = {
        "slice": int(indices[centre]),
        "plane": _PLANES[BODY_AXES[axis_codes[0]]],
        "fold": model.folds[0],
        "label": name,
        "stack": stacked,
        "change_without_each_slice": changes,
        "attention_by_level": {level: values.tolist() for level, values in weights.items()},
        "features": list(features),
        "remarks": prepared.remarks,
    }
    planes = stack[0, :slices].cpu().numpy()
    title_template = (
        "Branch from level {} to {}" if "MFP" in type(network).__name__ else "Node ({}, {})"
    )
    with output.stage_files() as staging:
        write_json(staging / EXPLANATION_FILE, record)
        figures.draw_slices(staging / _FIGURE_FILES[0], view, planes, result, contributions, record)
        if weights:
            figures.draw_attention(staging / _FIGURE_FILES[1], weights)
        if features:
            maps_by_title = {
                title_template.format(*key.split("_")): maps for key, maps in features.items()
            }
            figures.draw_features(staging / _FIGURE_FILES[2], view, maps_by_title)
    return record


def _select_feature_modules(sources: dict[str, Any], nodes: Sequence[str]) -> dict[str, Any]:
    """By default SUNet++'s top row, or the branches into MFP-Net's lowest level."""
    names = [node.replace(",", "_") for node in nodes]
    if unknown := [name for name in names if name not in sources]:
        raise SunetppError(
            f"This network has no {unknown[0]}. The choices for --nodes are: "
            f"{', '.join(sources) or 'none'}."
        )
    if not names:
        is_nested = "1_0" in sources
        last = max((name[-1] for name in sources), default="")
        names = [n for n in sources if (n.startswith("0_") if is_nested else n.endswith(last))]
    return {name: sources[name] for name in names}


def _resolve_target(
    model: StoredModel, runner: ModelRunner, label: str | int | None
) -> tuple[str, Callable[[Tensor], Tensor]]:
    """Return the target's name, and a function that selects it from the class probabilities."""
    structures = read_structures(model.folder)
    if label is None and len(structures) > 1:
        return "any label", runner.compute_foreground_probability
    structure = structures[0] if label is None else find_structure(structures, str(label))
    head = structures.index(structure) if runner.labels.has_regions else structure.values[0]
    return structure.name, lambda probabilities: probabilities[head]


def _compute_source_slice_indices(prepared: PreparedScan, axis_code: str) -> np.ndarray:
    """Return the source index of each preprocessed slice. Slices run toward ``axis_code``."""
    properties, depth = prepared.preprocessed.properties, prepared.preprocessed.image.shape[1]
    first, stop = properties["bbox_used_for_cropping"][0]
    indices = (first + (np.arange(depth) + 0.5) * (stop - first) / depth).astype(int)
    is_reversed = axis_code not in prepared.reader_grid.orientation
    return properties["shape_before_cropping"][0] - 1 - indices if is_reversed else indices
