"""Exports one fold's network as a standard ONNX graph with the same logits."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from nnunet_sunetpp.errors import SunetppError, summarize_error
from nnunet_sunetpp.inference.engine.onnx_runtime import (
    OnnxNetwork,
    make_session_options,
    onnxruntime,
)
from nnunet_sunetpp.inference.packing.layers import MainHead, prepare_for_export
from nnunet_sunetpp.storage.model import StoredModel

# The lowest opset that torch's exporter writes without version conversion.
_OPSET = 18
# As a fraction of the largest logit
_MAX_LOGIT_ERROR = 1e-3


def export_graph(
    network: nn.Module, model: StoredModel, path: Path, template: onnx.ModelProto | None = None
) -> onnx.ModelProto:
    """Write the graph of ``network`` to ``path``, and check its logits. See ``write_graph``."""
    processing = model.processing
    shape = (len(model.channel_names) * processing.slices, *processing.patch_size)
    try:
        return write_verified_graph(network, shape, path, template)
    except ValueError as error:
        raise SunetppError(
            f"The network of {model.folder} cannot be packed as an ONNX graph ({error}). No file "
            f"was written. Predict with the model's folder instead."
        ) from error


@torch.no_grad()
def write_verified_graph(
    network: nn.Module,
    tile_shape: Sequence[int],
    path: Path,
    template: onnx.ModelProto | None = None,
) -> onnx.ModelProto:
    """Raises ``ValueError`` if the export fails or changes the logits. ``network`` is modified."""
    tiles = np.random.default_rng(0).standard_normal((2, 1, *tile_shape), np.float32)
    traced_tile, test_tile = torch.from_numpy(tiles)
    expected = MainHead(network)(test_tile).numpy()
    try:
        template = write_graph(prepare_for_export(network), traced_tile, path, template)
        actual = OnnxNetwork(path.read_bytes())(test_tile.numpy())
    except OSError:
        raise
    except Exception as error:  # The errors of torch and ONNX Runtime share no other base.
        raise ValueError(summarize_error(error)) from error
    tolerance = _MAX_LOGIT_ERROR * np.abs(expected).max()
    if actual.shape != expected.shape or not np.abs(actual - expected).max() <= tolerance:
        raise ValueError("the graph gives other logits")
    return template


def write_graph(
    network: nn.Module, tile: torch.Tensor, path: Path, template: onnx.ModelProto | None = None
) -> onnx.ModelProto:
    """Write the optimised graph to ``path``, and return the unoptimised one.

    With that result as ``template``, another fold's network only supplies its weights, which
    saves the seconds that tracing takes.
    """
    if template is None:
        template = _trace_network(network, tile)
    tensors: dict[str, torch.Tensor] = dict(network.named_parameters(remove_duplicate=False))
    tensors.update(network.named_buffers(remove_duplicate=False))
    for initializer in template.graph.initializer:
        if initializer.name in tensors:
            array = tensors[initializer.name].detach().numpy()
            initializer.CopyFrom(onnx.numpy_helper.from_array(array, initializer.name))
    # This level folds constants and batch norms, and uses only standard operators.
    options = make_session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    path.write_bytes(template.SerializeToString())
    for _ in range(2):  # A convolution's zero bias is constant only after CastLike is inlined.
        onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    save_graph(onnx.load(path).graph, path)
    return template


def _trace_network(network: nn.Module, tile: torch.Tensor) -> onnx.ModelProto:
    """Without optimisation, each initializer keeps the name and the value of its parameter."""
    names: Any = {"input_names": ["tile"], "output_names": ["logits"]}
    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(network, (tile,))
        program: Any = torch.onnx.export(
            exported, opset_version=_OPSET, optimize=False, verbose=False, **names
        )
    return program.model_proto


def save_graph(graph: onnx.GraphProto, path: Path) -> None:
    """Save ``graph`` without doc strings and metadata, which can contain paths."""
    nodes = []
    for node in graph.node:
        nodes.append(onnx.helper.make_node(node.op_type, node.input, node.output))
        nodes[-1].attribute.extend(sorted(node.attribute, key=lambda item: item.name))
    weights = sorted(graph.initializer, key=lambda item: item.name)
    stripped_graph = onnx.helper.make_graph(nodes, "network", graph.input, graph.output, weights)
    for entry in (*stripped_graph.input, *stripped_graph.output, *stripped_graph.initializer):
        entry.ClearField("metadata_props")
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    serialized = onnx.helper.make_model_gen_version(
        stripped_graph, opset_imports=opsets
    ).SerializeToString()
    onnx.checker.check_model(serialized)
    path.write_bytes(serialized)
