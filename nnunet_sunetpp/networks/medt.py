"""The Medical Transformer (Valanarasu et al., 2021), a comparator built on axial attention."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.axial_attention import AxialLayer
from nnunet_sunetpp.networks.base import Decoder, SliceNetwork, check_slices, compute_level_widths
from nnunet_sunetpp.networks.blocks import ConvBlock, crop_features, interpolate_features
from nnunet_sunetpp.networks.recomputation import run_unit

# Longer edges are shrunk to this, since attention's memory grows with the cube of the edge.
MAX_EDGE_LENGTH = 128
_TILES_PER_EDGE = 4
_LAYERS_PER_STAGE = (1, 2, 4, 1, 1, 1, 1)


class EncoderOutput(NamedTuple):
    """The input's size, the size it was resized to, and each branch's stages, finest first."""

    size: Sequence[int]
    working_size: Sequence[int]
    global_stages: list[Tensor]
    local_stages: list[Tensor]


class BranchEncoder(nn.Module):
    """Three convolutions to half size, then stages of attention. Later stages halve the size."""

    def __init__(self, in_channels: int, widths: Sequence[int], max_row_length: int | None) -> None:
        super().__init__()
        stem_width = widths[0]
        self.stem = nn.Sequential(
            nn.Conv2d(in_channels, stem_width, 7, stride=2, padding=3, bias=False),
            nn.BatchNorm2d(stem_width),
            nn.ReLU(inplace=True),
            ConvBlock(stem_width, stem_width),
            ConvBlock(stem_width, stem_width),
        )
        self.stages = nn.ModuleList()
        for stage, (previous_width, width) in enumerate(pairwise([stem_width, *widths])):
            layers = [AxialLayer(previous_width, width, stage > 0, max_row_length)]
            if max_row_length and stage > 0:
                max_row_length //= 2
            for _ in range(_LAYERS_PER_STAGE[stage] - 1):
                layers.append(AxialLayer(width, width, False, max_row_length))
            self.stages.append(nn.Sequential(*layers))

    def forward(self, images: Tensor, recompute: bool) -> list[Tensor]:
        outputs = [run_unit(self.stem, images, recompute=recompute)]
        for stage in self.stages:
            outputs.append(run_unit(stage, outputs[-1], recompute=recompute))
        return outputs[1:]


class BranchDecoder(nn.Module):
    """Each block convolves, doubles the size, applies ReLU, and adds the encoder's stage there."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(below, width, 3, padding=1) for width, below in pairwise(widths)
        )

    def forward(self, stages: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        features = stages[-1]
        for level in reversed(range(len(self.convs))):
            features = functional.relu(interpolate_features(self.convs[level](features), 2))
            if level:
                features = crop_features(features, stages[level - 1].shape[2:]) + stages[level - 1]
        return crop_features(features, size)


class LocalGlobalEncoder(nn.Module):
    """A shallow gated branch sees the whole slice, and a deep plain one sees each of 16 tiles."""

    def __init__(
        self, in_channels: int, global_widths: Sequence[int], local_widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.whole = BranchEncoder(in_channels, global_widths[1:], MAX_EDGE_LENGTH // 2)
        self.tiles = BranchEncoder(in_channels, local_widths[1:], max_row_length=None)

    def forward(self, stack: Tensor, recompute: bool) -> EncoderOutput:
        size = stack.shape[2:]
        working_size = [min(MAX_EDGE_LENGTH, edge + -edge % _TILES_PER_EDGE) for edge in size]
        stack = _resize_features(stack, working_size, antialias=True)
        global_stages = self.whole(stack, recompute)
        return EncoderOutput(
            size, working_size, global_stages, self.tiles(split_into_tiles(stack), recompute)
        )


class LocalGlobalDecoder(Decoder):
    """Adds the two branches' features, and has one head only."""

    def __init__(
        self,
        global_widths: Sequence[int],
        local_widths: Sequence[int],
        num_classes: int,
        deep_supervision: bool,
        zero_background_logit: bool,
    ) -> None:
        super().__init__(global_widths[:1], num_classes, deep_supervision, zero_background_logit)
        self.whole = BranchDecoder(global_widths)
        self.bottom = nn.Conv2d(local_widths[-1], local_widths[-1], 3, padding=1)
        self.tiles = BranchDecoder(local_widths)

    def forward(self, encoded: EncoderOutput, recompute: bool) -> Tensor | list[Tensor]:
        *finer, deepest = encoded.local_stages
        deepest = deepest + functional.relu(self.bottom(deepest))
        tile_size = [edge // _TILES_PER_EDGE for edge in encoded.working_size]
        local = merge_tiles(self.tiles([*finer, deepest], tile_size))
        features = self.whole(encoded.global_stages, encoded.working_size) + local
        return self.compute_logits([_resize_features(features, encoded.size)])


class MedT(SliceNetwork):
    """MedT at no more than 128×128 pixels. The logits are interpolated back to the input's size.

    ``depth`` counts the local branch's levels. With ``deep_supervision``, the list has one entry.

    >>> MedT(input_channels=1, num_classes=3)(torch.zeros(1, 1, 150, 18)).shape
    torch.Size([1, 3, 150, 18])
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        slices: int = 1,
        width: int = 16,
        depth: int = 5,
        deep_supervision: bool = False,
        zero_background_logit: bool = False,
    ) -> None:
        check_slices(slices)
        widths = compute_level_widths(width, 3), compute_level_widths(width, depth)
        encoder = LocalGlobalEncoder(input_channels * slices, *widths)
        decoder = LocalGlobalDecoder(*widths, num_classes, deep_supervision, zero_background_logit)
        super().__init__(encoder, decoder, input_channels, slices)


def split_into_tiles(images: Tensor) -> Tensor:
    """The tiles of all images, as one batch."""
    grid = images.unflatten(3, (_TILES_PER_EDGE, -1)).unflatten(2, (_TILES_PER_EDGE, -1))
    return grid.permute(0, 2, 4, 3, 5, 1).flatten(0, 2).permute(0, 3, 1, 2)


def merge_tiles(tiles: Tensor) -> Tensor:
    grid = tiles.unflatten(0, (-1, _TILES_PER_EDGE, _TILES_PER_EDGE))
    return grid.permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _resize_features(features: Tensor, size: Sequence[int], antialias: bool = False) -> Tensor:
    if tuple(features.shape[2:]) == tuple(size):
        return features
    # The CPU cannot antialias in half precision.
    promoted = features.to(torch.promote_types(features.dtype, torch.float32))
    resized = functional.interpolate(promoted, list(size), mode="bilinear", antialias=antialias)
    return resized.to(features.dtype)
