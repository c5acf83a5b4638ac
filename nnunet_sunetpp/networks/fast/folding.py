"""Inference-only copies of the blocks, with batch norm folded into the convolutions."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.blocks import MAX_TENSOR_ELEMENTS, ConvBlock, DecoderNode, EncoderUnit
from nnunet_sunetpp.networks.fast.composition import (
    build_conv,
    compose_layers,
    convolve_composed,
    fold_batch_norm,
    get_layer_pair,
    is_composable,
)
from nnunet_sunetpp.networks.fast.convolution import Convolution
from nnunet_sunetpp.networks.fast.matching import is_builtin, is_unmodified
from nnunet_sunetpp.networks.resnet import ResidualBlock, ResNet

# On smaller features, correcting the border costs more than composing saves.
_MIN_COMPOSED_SIZE = 8

# Pixels × channels², each worth 32 FLOP: the minimum that offsets correct_border's GPU kernels.
_MIN_GPU_WORKLOAD = 2**30


class FoldedNetwork(nn.Module):
    """The main head of a slice network in eval mode, on copies of its weights in ``dtype``."""

    @torch.no_grad()
    def __init__(self, encoder: nn.Module, decoder: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        unfused = nn.ModuleList([encoder, decoder])
        with torch.autocast(next(unfused.parameters()).device.type, enabled=False):
            # As deepcopy's memo, each fused module replaces its block in the copied module tree.
            self.encoder, self.decoder = deepcopy(unfused, _build_fused_modules(unfused, dtype))
        cast(Any, self.decoder).deep_supervision = False
        self.to(dtype).eval()

    @torch.no_grad()
    def forward(self, stack: Tensor) -> Tensor:
        with torch.autocast(stack.device.type, enabled=False):
            stack = stack.to(self.dtype, memory_format=torch.channels_last)
            return self.decoder(self.encoder(stack, False), False)


def _build_fused_modules(module: nn.Module, dtype: torch.dtype) -> dict[int, nn.Module]:
    """The fused replacement of each block in ``module``, by the ``id`` of that block."""
    fused_type = _FUSED_TYPES.get(type(module))
    if fused_type and is_unmodified(module):
        return {id(module): fused_type(module, dtype)}
    if not is_builtin(module) or "forward" in vars(module):  # It may read its children's weights.
        return {}
    fused_modules = {
        key: fused_module
        for child in module.children()
        for key, fused_module in _build_fused_modules(child, dtype).items()
    }
    if type(module) is ResNet and is_unmodified(module):
        weights = fold_batch_norm(module.conv1, module.bn1)
        stem = build_conv(*weights, module.conv1.padding, module.conv1.stride)
        fused_modules |= {id(module.conv1): stem, id(module.bn1): nn.Identity()}
    return fused_modules


class _FoldedBlock(nn.Module):
    def __init__(self, block: ConvBlock, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = fold_batch_norm(block.conv, block.norm)
        self.conv = Convolution(weight.to(dtype), bias.to(dtype), step=block.conv.stride[0])

    def forward(self, *parts: Tensor) -> Tensor:
        if len(parts) > 1 and sum(part.numel() for part in parts) > MAX_TENSOR_ELEMENTS:
            widths = [part.shape[1] for part in parts]
            return Convolution(self.conv.weights[0], self.conv.bias, widths)(*parts, relu=True)
        return self.conv(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0], relu=True)


class _FoldedResidual(nn.Module):
    def __init__(self, block: ResidualBlock, dtype: torch.dtype) -> None:
        super().__init__()

        def fold_conv(conv: Any, norm: nn.Module) -> Convolution:
            weight, bias = fold_batch_norm(conv, norm)
            return Convolution(weight.to(dtype), bias.to(dtype), stride=conv.stride[0])

        self.first = fold_conv(block.conv1, block.bn1)
        self.second = fold_conv(block.conv2, block.bn2)
        self.shortcut = fold_conv(*block.downsample) if block.downsample else torch.clone

    def forward(self, features: Tensor) -> Tensor:
        return self.second(
            self.first(features, relu=True), addend=self.shortcut(features), relu=True
        )


class _FoldedUnit(nn.Module):
    """The first convolution of a residual unit reads the narrow input, not its projection."""

    def __init__(self, unit: EncoderUnit, dtype: torch.dtype) -> None:
        super().__init__()
        self.downsamples = unit.downsamples
        self.projection, self.ones_channel_count = None, 0
        weight, bias = fold_batch_norm(unit.convs.first.conv, unit.convs.first.norm)
        if unit.projection is not None:
            projection, shift = fold_batch_norm(*unit.projection)
            self.projection = Convolution(projection.to(dtype), shift.to(dtype))
            # The shift must not apply to the zero padding, so it is the weight of a channel of
            # ones. Further channels round the channel count up to the vector width of 8.
            self.ones_channel_count = 8 - projection.shape[1] % 8
            matrix = torch.cat([projection.flatten(1), shift[:, None]], dim=1)
            weight = torch.einsum(
                "omyx,mi->oiyx", weight, functional.pad(matrix, (0, self.ones_channel_count - 1))
            )
        self.first = Convolution(weight.to(dtype), bias.to(dtype))
        self.second = _FoldedBlock(unit.convs.second, dtype)
        self.attention = deepcopy(unit.attention)

    def forward(self, features: Tensor) -> Tensor:
        if self.downsamples:
            features = _apply_max_pool(features)
        if self.projection is None:
            return self.attention(self.second(self.first(features, relu=True)))
        extended = functional.pad(
            features.permute(0, 2, 3, 1), (0, self.ones_channel_count), value=1
        )
        convolved = self.second(self.first(extended.permute(0, 3, 1, 2), relu=True))
        return self.attention(self.projection(features, addend=convolved))


def _apply_max_pool(features: Tensor) -> Tensor:
    if not features.is_cpu or features.shape[2] % 2 or features.shape[3] % 2:
        return functional.max_pool2d(features, 2, ceil_mode=True)
    # Torch's pooling also computes the index of each maximum, which takes most of its time.
    rows = torch.maximum(features[:, :, ::2], features[:, :, 1::2])
    return torch.maximum(rows[..., ::2], rows[..., 1::2])


class _FoldedNode(nn.Module):
    """Adds the first convolution of each skip, in place, to that of the up-sampled features."""

    def __init__(self, node: DecoderNode, dtype: torch.dtype) -> None:
        super().__init__()
        self.adds_skips, self.is_composable = node.adds_skips, is_composable(node)
        self.upsample = deepcopy(node.upsample)
        weight, bias = fold_batch_norm(node.convs.first.conv, node.convs.first.norm)
        weight, bias = weight.to(dtype), bias.to(dtype)
        widths = node.skip_channels[:1] if self.adds_skips else node.skip_channels
        self.first = Convolution(weight[:, : sum(widths)], bias, widths)
        if not self.adds_skips:
            self.from_below = Convolution(weight[:, sum(widths) :], torch.zeros_like(bias))
        if self.is_composable:
            self._pair = [tensor.to(dtype, copy=True) for tensor in get_layer_pair(node, weight)]
        self.second = _FoldedBlock(node.convs.second, dtype)

    def forward(self, below: Tensor, *skips: Tensor) -> Tensor:
        size = skips[0].shape[2:]
        if self.adds_skips:
            total = self.upsample(below, size)
            for skip in skips:
                total += skip
            return self.second(self.first(total, relu=True))
        if self._should_compose(below):
            total = convolve_composed(below, size, self._pair, *self._composition)
        else:
            total = self.from_below(self.upsample(below, size))
        return self.second(self.first(*skips, addend=total, relu=True))

    def _should_compose(self, below: Tensor) -> bool:
        batch_size, channels, height, width = below.shape
        if not self.is_composable or min(height, width) < _MIN_COMPOSED_SIZE:
            return False
        pixel_count = batch_size * height * width
        # The weights are composed once, which breaks even at 4.5 pixels per channel.
        return pixel_count >= 2 * channels and (
            below.is_cpu or pixel_count * channels**2 >= _MIN_GPU_WORKLOAD
        )

    @cached_property
    def _composition(self) -> tuple[Tensor, Tensor]:
        return compose_layers(*self._pair)


_FUSED_TYPES: dict[type, Callable[[Any, torch.dtype], nn.Module]] = {
    ConvBlock: _FoldedBlock,
    DecoderNode: _FoldedNode,
    EncoderUnit: _FoldedUnit,
    ResidualBlock: _FoldedResidual,
}
