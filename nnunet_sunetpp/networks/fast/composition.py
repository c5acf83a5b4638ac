"""Exact merges of consecutive layers, shared by training, prediction and the ONNX export.

A 4×4 transposed convolution and the 3×3 convolution after it equal one 6×6 transposed one. That
needs about half the arithmetic, and the wide up-sampled tensor never exists. In the names here,
``up`` and ``up_bias`` belong to the first layer and ``weight`` to the second.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights

from nnunet_sunetpp.networks.blocks import DecoderNode, crop_features


def fold_batch_norm(conv: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias of ``conv`` followed by ``norm`` in eval mode."""
    statistics = norm.running_mean, norm.running_var, norm.eps
    return fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)


def build_conv(weight: Tensor, bias: Tensor | None, padding: Any, stride: Any = 1) -> nn.Conv2d:
    out_channels, in_channels, kernel_size, _ = weight.shape
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, device="meta")
    conv.weight = nn.Parameter(weight.clone())
    conv.bias = None if bias is None else nn.Parameter(bias)
    return conv


def is_composable(node: DecoderNode) -> bool:
    return node.upsample.mode == "learned" and not node.adds_skips


def get_layer_pair(node: DecoderNode, first_weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``up``, ``up_bias``, and the part of ``first_weight`` that reads the up-sampled channels."""
    up = cast(Any, node.upsample.conv)
    return up.weight, up.bias, first_weight[:, sum(node.skip_channels) :]


def compose_layers(up: Tensor, up_bias: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The kernel and bias of the composed layer, whose stride and padding are 2."""
    return functional.conv2d(up, weight, padding=2), weight.sum((2, 3)) @ up_bias


def convolve_composed(
    below: Tensor, size: Sequence[int], pair: Sequence[Tensor], kernel: Tensor, bias: Tensor
) -> Tensor:
    """The output of ``pair`` on ``below``, cropped to ``size``, given ``compose_layers(*pair)``."""
    if below.is_cuda:  # cuDNN's transposed convolution is slower than the sub-pixel one.
        doubled = interleave_phases(functional.conv2d(below, to_subpixel_kernel(kernel), padding=1))
        # The bias comes last, since autograd copies a view that is then changed in place.
        doubled = doubled + bias.to(doubled.dtype)[:, None, None]
    else:
        doubled = functional.conv_transpose2d(below, kernel, bias, stride=2, padding=2)
    return correct_border(crop_features(doubled, size), below, *pair)


def correct_border(
    total: Tensor, below: Tensor, up: Tensor, up_bias: Tensor, weight: Tensor
) -> Tensor:
    """Turn ``total``, the composed layer's cropped output, into the pair's, in place.

    The pair pads its up-sampled features with zeros. The composed layer instead reads the
    transposed convolution's output there: a one-pixel ring, from the outermost pixels of ``below``.
    """
    for axis in (2, 3):
        edge, length = total.shape[axis], total.shape[5 - axis]
        outermost, excess = _get_border_lines(below, axis), []
        # Index in ``below``, tap of ``up`` and tap of ``weight``, before and after this axis.
        for index, up_tap, tap in ((0, 0, 0), (-1, 3 - edge % 2, 2)):
            ring = functional.conv_transpose2d(
                outermost.narrow(axis, index, 1),
                up.narrow(axis, up_tap, 1),
                up_bias,
                stride=(1, 2) if axis == 2 else (2, 1),
            )
            # The ring's rows include its corners, so its columns leave them out.
            ring = ring[..., : length + 2] if axis == 2 else ring[:, :, 1 : length + 1]
            excess.append(
                functional.conv2d(ring, weight.narrow(axis, tap, 1), padding=(axis - 2, 0))
            )
        # Unlike a subtraction from slices, this copies nothing in the backward pass.
        ends = torch.arange(2, device=total.device) * (edge - 1)
        total.index_add_(axis, ends, torch.cat(excess, axis).to(total.dtype), alpha=-1)
    return total


def _get_border_lines(features: Tensor, axis: int) -> Tensor:
    """One slice, taken channels-last: its gradient is as large as ``features``, and laid out so."""
    step = slice(None, None, max(1, features.shape[axis] - 1))
    pixels = features.permute(0, 2, 3, 1)
    return (pixels[:, step] if axis == 2 else pixels[:, :, step]).permute(0, 3, 1, 2)


def to_subpixel_kernel(kernel: Tensor) -> Tensor:
    """A transposed ``kernel`` of stride 2 as a convolution to the four phases of its output."""
    by_phase = kernel.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).flip(2, 4)
    return by_phase.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)


def interleave_phases(phases: Tensor, margin: int = 0) -> Tensor:
    """Turn ``(B, 4 × C, H, W)`` into ``(B, C, 2 × H, 2 × W)``, less ``margin`` on each side.

    It works channels-last, as cuDNN and int8 layers store their data, so whole pixels are moved.
    """
    batch_size, _, height, width = phases.shape
    rows = phases.permute(0, 2, 3, 1).reshape(batch_size * height, width, 2, -1).transpose(1, 2)
    pixels = rows.reshape(batch_size, 2 * height, 2 * width, -1)
    if margin:
        pixels = pixels[:, margin:-margin, margin:-margin]
    return pixels.permute(0, 3, 1, 2)
