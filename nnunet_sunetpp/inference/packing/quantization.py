"""Quantises a graph's inner layers to int8, with ONNX's QuantizeLinear and DequantizeLinear.

The first and the last convolution stay in float32, to preserve input and logit precision.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper, numpy_helper

from nnunet_sunetpp.inference.engine.onnx_runtime import make_session_options, onnxruntime
from nnunet_sunetpp.inference.packing.graphs import save_graph

# A CPU without VNNI adds two products in 16 bits. Weights up to this magnitude cannot overflow that
# sum, so results are identical on all CPUs.
_MAX_WEIGHT = 63
_MAX_BIAS = 2**30
# Quantile of the per-tile extremes. Covering outliers too would reduce the resolution.
_RANGE_QUANTILE = 0.9
_MERGE_OPS = ("Add", "Mul", "Concat")
_RESAMPLING_OPS = ("MaxPool", "Resize")
_LAYOUT_OPS = ("Reshape", "Transpose", "Slice")


def quantize(path: Path, tiles: Iterable[np.ndarray]) -> None:
    """Quantise the graph at ``path`` in place, calibrating the ranges on ``tiles``."""
    graph = onnx.load(path).graph
    weights = {
        initializer.name: numpy_helper.to_array(initializer) for initializer in graph.initializer
    }
    graph = _rebuild_graph(graph, _insert_identity_convolutions(graph, weights), weights)
    range_sources, convolutions = _select_quantized_tensors(graph, weights)
    _merge_concatenation_ranges(graph, range_sources)
    save_graph(graph, path)
    conv_inputs = {node.input[0] for node in graph.node if node.output[0] in convolutions}
    statistics = _collect_statistics(path, sorted(range_sources), conv_inputs, tiles)
    nodes: list[NodeProto] = []

    def add_dequantize_node(name: str, integers: str, scale: np.ndarray, zero: np.ndarray) -> str:
        weights[f"{name}.scale"], weights[f"{name}.zero"] = scale, zero
        inputs = [integers, f"{name}.scale", f"{name}.zero"]
        nodes.append(helper.make_node("DequantizeLinear", inputs, [f"{name}.real"], axis=0))
        return f"{name}.real"

    for node in graph.node:
        if node.output[0] in convolutions:
            first, *parameter_names = node.input
            input_scale, _ = _compute_scale_and_zero_point(statistics[range_sources[first]])
            quantized = _quantize_weights(
                input_scale, statistics[first].means, *(weights[n] for n in parameter_names)
            )
            del node.input[1:]
            for index, (integers, scale) in enumerate(quantized, 1):
                weights[name := f"{node.output[0]}.{index}"] = integers
                zero = np.zeros_like(scale, integers.dtype)
                node.input.append(add_dequantize_node(name, name, scale, zero))
        node.input[:] = [f"{name}.real" if name in range_sources else name for name in node.input]
        nodes.append(node)
        for name in (name for name in node.output if name in range_sources):
            inputs = [name, f"{name}.scale", f"{name}.zero"]
            nodes.append(helper.make_node("QuantizeLinear", inputs, [f"{name}.int"]))
            add_dequantize_node(
                name, f"{name}.int", *_compute_scale_and_zero_point(statistics[range_sources[name]])
            )
    save_graph(_rebuild_graph(graph, nodes, weights), path)


def _rebuild_graph(
    graph: GraphProto, nodes: list[NodeProto], weights: dict[str, np.ndarray]
) -> GraphProto:
    used = {name for node in nodes for name in node.input}
    initializers = [
        numpy_helper.from_array(array, name) for name, array in weights.items() if name in used
    ]
    return helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers)


def _find_consumers(graph: GraphProto) -> dict[str, list[NodeProto]]:
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)
    return consumers


def _skip_relu(name: str, consumers: dict[str, list[NodeProto]]) -> str:
    return (
        consumers[name][0].output[0] if [n.op_type for n in consumers[name]] == ["Relu"] else name
    )


def _insert_identity_convolutions(
    graph: GraphProto, weights: dict[str, np.ndarray]
) -> list[NodeProto]:
    """Insert an identity convolution where the first convolution feeds an Add or a MaxPool.

    ONNX Runtime switches to its fast integer layout only at a convolution.
    """
    consumers, weight_shapes, nodes = _find_consumers(graph), {}, []
    after = _find_tensors_after_convolutions(graph)
    for node in (candidate for candidate in graph.node if after.isdisjoint(candidate.input)):
        name = _skip_relu(node.output[0], consumers)
        if node.op_type == "Conv" and {n.op_type for n in consumers[name]} & {"Add", "MaxPool"}:
            weight_shapes[name] = weights[node.input[1]].shape
    for node in graph.node:
        nodes.append(node)
        if shape := weight_shapes.get(name := node.output[0]):
            node.output[0] = f"{name}.float"
            weights[f"{name}.ones"] = np.ones((shape[0], *[1] * len(shape[1:])), np.float32)
            inputs = [f"{name}.float", f"{name}.ones"]
            nodes.append(helper.make_node("Conv", inputs, [name], group=shape[0]))
    return nodes


def _select_quantized_tensors(
    graph: GraphProto, weights: dict[str, np.ndarray]
) -> tuple[dict[str, str], set[str]]:
    """Return each quantised tensor's range source, and the outputs of the int8 convolutions."""
    consumers = _find_consumers(graph)
    range_sources: dict[str, str] = {}
    convolutions = set()
    for node in _find_nodes_between_convolutions(graph):
        first, output, inputs = node.input[0], node.output[0], list(node.input)
        if node.op_type in _RESAMPLING_OPS or (
            node.op_type in _LAYOUT_OPS and first in range_sources
        ):
            range_sources[output] = range_sources.setdefault(first, first)
            continue
        if node.op_type == "Conv" and weights.keys() >= {*inputs[1:]}:
            convolutions.add(output)
            inputs = [first]
        elif node.op_type not in _MERGE_OPS or weights.keys() & inputs:
            continue
        # Quantising to a range that starts at zero is equivalent to a ReLU.
        for name in (*inputs, _skip_relu(output, consumers)):
            range_sources.setdefault(name, name)
    return range_sources, convolutions


def _merge_concatenation_ranges(graph: GraphProto, range_sources: dict[str, str]) -> None:
    """Give an input without other consumers the output's range, so that it is rounded only once."""
    consumers = _find_consumers(graph)
    rectified = {node.output[0] for node in graph.node if node.op_type == "Relu"}
    for node in reversed(graph.node):
        if node.op_type != "Concat" or (output := node.output[0]) not in range_sources:
            continue
        for source in sorted({range_sources[name] for name in node.input} - rectified):
            group = {name for name, range_source in range_sources.items() if range_source == source}
            if {n.output[0] for name in group for n in consumers[name]} <= group | {output}:
                range_sources.update(dict.fromkeys(group, range_sources[output]))


def _find_tensors_after_convolutions(graph: GraphProto) -> set[str]:
    after: set[str] = set()
    for node in graph.node:
        if node.op_type == "Conv" or after.intersection(node.input):
            after.update(node.output)
    return after


def _find_nodes_between_convolutions(graph: GraphProto) -> list[NodeProto]:
    after, before = _find_tensors_after_convolutions(graph), set[str]()
    for node in reversed(graph.node):
        if node.op_type == "Conv" or before.intersection(node.output):
            before.update(node.input)
    return [n for n in graph.node if after.intersection(n.input) and before.intersection(n.output)]


class _TensorStatistics(NamedTuple):
    """A tensor's calibration statistics. ``means`` has one value per channel."""

    minimum: float
    maximum: float
    means: np.ndarray


def _collect_statistics(
    path: Path, names: list[str], conv_inputs: set[str], tiles: Iterable[np.ndarray]
) -> dict[str, _TensorStatistics]:
    model = onnx.load(path)
    # With three planes, the graph's input is 3D and its convolutions are 2D.
    kernels = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    rank = max((len(w.dims) for w in model.graph.initializer if w.name in kernels), default=2)
    axes = numpy_helper.from_array(np.array([0, *range(2, rank)], np.int64), "calibration.axes")
    model.graph.initializer.append(axes)
    reductions = [(kind, [name]) for name in names for kind in ("ReduceMin", "ReduceMax")]
    reductions += [("ReduceMean", [name, axes.name]) for name in sorted(conv_inputs)]
    outputs = [f"{inputs[0]}.{kind}" for kind, inputs in reductions]
    for output, (kind, inputs) in zip(outputs, reductions, strict=True):
        model.graph.node.append(helper.make_node(kind, inputs, [output], keepdims=0))
        model.graph.output.add(name=output)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), make_session_options(), ["CPUExecutionProvider"]
    )
    runs = [session.run(outputs, {"tile": tile.copy()}) for tile in tiles]
    statistics = dict(zip(outputs, zip(*runs, strict=True), strict=True))
    return {
        name: _TensorStatistics(
            float(np.quantile(statistics[f"{name}.ReduceMin"], 1 - _RANGE_QUANTILE)),
            float(np.quantile(statistics[f"{name}.ReduceMax"], _RANGE_QUANTILE)),
            np.mean(statistics.get(f"{name}.ReduceMean", [0]), axis=0),
        )
        for name in names
    }


def _compute_scale_and_zero_point(statistics: _TensorStatistics) -> tuple[np.ndarray, np.ndarray]:
    """For uint8. Zero is exactly representable, since convolutions pad with it."""
    minimum, maximum = min(statistics.minimum, 0), max(statistics.maximum, 0)
    scale = max(maximum - minimum, 1e-6) / 255
    return np.array(scale, np.float32), np.array(round(-minimum / scale), np.uint8)


def _quantize_weights(
    input_scale: np.ndarray, means: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The weight and the bias as integers, each with a scale for every output channel."""
    kernels = weight.reshape(*weight.shape[:2], -1)
    bias = np.zeros(len(weight), np.float32) if bias is None else bias
    scale = np.abs(kernels).max((1, 2)).clip(1e-12) / _MAX_WEIGHT
    scale = np.maximum(scale, np.abs(bias) / input_scale / _MAX_BIAS)
    exact = kernels / scale[:, None, None]
    rounded = _round_preserving_sums(exact)
    # Correct the bias for the mean rounding error.
    by_group = means.reshape(-1, weight.shape[1])
    inputs = by_group.repeat(len(weight) // len(by_group), axis=0)
    offset = (bias / scale - ((rounded - exact).sum(2) * inputs).sum(1)) / input_scale
    return [
        (rounded.reshape(weight.shape).astype(np.int8), scale),
        (offset.round().astype(np.int32), scale * input_scale),
    ]


def _round_preserving_sums(kernels: np.ndarray) -> np.ndarray:
    """Preserve each kernel's sum, so that rounding errors cancel on correlated adjacent pixels."""
    lower = np.floor(kernels)
    round_up_counts = (kernels - lower).sum(-1, keepdims=True).round()
    ranks = (lower - kernels).argsort(-1).argsort(-1)
    return (lower + (ranks < round_up_counts)).clip(-_MAX_WEIGHT, _MAX_WEIGHT)
