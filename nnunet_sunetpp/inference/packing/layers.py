"""Exact rewrites of layers, into forms that ONNX Runtime computes quickly in float32 and int8."""

from typing import Any

import torch
from torch import Tensor, nn

from nnunet_sunetpp.networks.blocks import DecoderNode
from nnunet_sunetpp.networks.fast.composition import (
    build_conv,
    compose_layers,
    fold_batch_norm,
    get_layer_pair,
    interleave_phases,
    is_composable,
    to_subpixel_kernel,
)
from nnunet_sunetpp.networks.fast.fusion import FusedLayersMixin
from nnunet_sunetpp.networks.fast.matching import is_unmodified

# On smaller feature maps, the border layers cost about as much as composition saves.
_MIN_COMPOSED_SIZE = 128


class MainHead(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, tile: Tensor) -> Tensor:
        outputs = self.network(tile)
        return outputs if isinstance(outputs, Tensor) else outputs[0]


def prepare_for_export(network: nn.Module) -> nn.Module:
    """Rewrite the layers of ``network`` in place, and return it wrapped in ``MainHead``."""
    if isinstance(network, FusedLayersMixin):
        network.fast = False
    for parent in list(network.modules()):
        for name, node in parent.named_children():
            if type(node) is DecoderNode and is_composable(node) and is_unmodified(node):
                setattr(parent, name, _ComposedNode(node))
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if (
                type(layer) is nn.ConvTranspose2d
                and _SubpixelConv.is_supported(layer)
                and is_unmodified(layer)
            ):
                setattr(parent, name, _SubpixelConv(layer))
    return MainHead(network)


class _SubpixelConv(nn.Module):
    """A stride-2 transposed convolution, as an ordinary convolution with four output phases."""

    @staticmethod
    def is_supported(layer: nn.ConvTranspose2d) -> bool:
        rest = (layer.stride, layer.dilation, layer.output_padding, layer.groups)
        sizes = (((2, 2), (0, 0)), ((4, 4), (1, 1)))
        return (layer.kernel_size, layer.padding) in sizes and rest == ((2, 2), (1, 1), (0, 0), 1)

    def __init__(self, layer: Any) -> None:
        super().__init__()
        kernel, self.margin = to_subpixel_kernel(layer.weight), layer.padding[0]
        bias = None if layer.bias is None else layer.bias.repeat(4)
        self.conv = build_conv(kernel, bias, padding=kernel.shape[2] - 1)

    def forward(self, features: Tensor) -> Tensor:
        return interleave_phases(self.conv(features), self.margin)


class _ComposedNode(nn.Module):
    """Up-samples and convolves in one layer, which is exact except on the border.

    The original layers recompute the border from thin strips, since ``correct_border`` needs a
    scatter operation, which has no int8 kernel.
    """

    def __init__(self, node: DecoderNode) -> None:
        super().__init__()
        self.plain = node
        weight, bias = fold_batch_norm(node.convs.first.conv, node.convs.first.norm)
        pair = get_layer_pair(node, weight)
        kernel, composed_bias = compose_layers(*pair)
        self.composed = build_conv(to_subpixel_kernel(kernel), composed_bias.repeat(4), padding=1)
        self.from_skips = build_conv(weight[:, : sum(node.skip_channels)], bias, padding=1)
        self.from_below = build_conv(pair[2], None, padding=1)

    def forward(self, below: Tensor, *skips: Tensor) -> Tensor:
        size = below.shape[2:]
        if min(size) < _MIN_COMPOSED_SIZE or [2 * n for n in size] != [*skips[0].shape[2:]]:
            return self.plain(below, *skips)
        rows = self._apply_layer_pair(torch.cat([below[:, :, :2], below[:, :, -2:]], 2))
        columns = self._apply_layer_pair(torch.cat([below[..., :2], below[..., -2:]], 3))
        inner = interleave_phases(self.composed(below), margin=1)
        middle = torch.cat([columns[:, :, 1:-1, :1], inner, columns[:, :, 1:-1, -1:]], 3)
        upsampled = torch.cat([rows[:, :, :1], middle, rows[:, :, -1:]], 2)
        concatenated = torch.cat(skips, 1) if len(skips) > 1 else skips[0]
        return self.plain.convs.second((upsampled + self.from_skips(concatenated)).relu())

    def _apply_layer_pair(self, strip: Tensor) -> Tensor:
        return self.from_below(self.plain.upsample.conv(strip))
