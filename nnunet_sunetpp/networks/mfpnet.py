"""MFP-Net (Xiao, Yang, Huang and Guo): a light U-Net that reuses fine features at coarse levels."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from nnunet_sunetpp.networks.base import Decoder, SliceNetwork, check_options, compute_level_widths
from nnunet_sunetpp.networks.blocks import (
    ConvBlock,
    DecoderNode,
    DoubleConv,
    Encoder,
    Skips,
    Upsampling,
)
from nnunet_sunetpp.networks.recomputation import run_unit


def compute_branch_widths(widths: Sequence[int], wide: bool) -> list[int]:
    """The channels that each of these levels sends to the last one.

    Wide branches are the paper's: each has half the channels of its source. Narrow ones add up to
    half of the last level, where each finer level supplies half as much as the one before.

    >>> widths = [16, 32, 64, 128]
    >>> compute_branch_widths(widths, wide=True), compute_branch_widths(widths, wide=False)
    ([8, 16, 32, 64], [4, 8, 16, 36])
    """
    if wide:
        return [width // 2 for width in widths]
    total = widths[-1] // 2
    finer = [max(1, total >> (len(widths) - level)) for level in range(len(widths) - 1)]
    return [*finer, total - sum(finer)]


class ReuseBranches(nn.Module):
    """Brings the given encoder levels to the scale of the last one, and concatenates them."""

    def __init__(self, widths: Sequence[int], wide: bool) -> None:
        super().__init__()
        target_level, output_widths = len(widths) - 1, compute_branch_widths(widths, wide)
        self.branches = nn.ModuleList(
            ConvBlock(width, output_width, step=2 ** (target_level - level))
            for level, (width, output_width) in enumerate(zip(widths, output_widths, strict=True))
        )

    def forward(self, *levels: Tensor) -> Tensor:
        pairs = zip(self.branches, levels, strict=True)
        return torch.cat([branch(features) for branch, features in pairs], dim=1)


class PyramidDecoder(Decoder):
    """At each level: convolve twice to the next skip's width, up-sample, and join that skip."""

    def __init__(
        self,
        widths: Sequence[int],
        num_classes: int,
        variant: int,
        wide_branches: bool,
        upsampling: Upsampling,
        skips: Skips,
        deep_supervision: bool,
        zero_background_logit: bool,
    ) -> None:
        bottom = len(widths) - 1
        reused = range(len(widths)) if variant == 2 else [bottom]
        inputs = [
            sum(compute_branch_widths(widths[: level + 1], wide_branches))
            if level in reused
            else width
            for level, width in enumerate(widths)
        ]
        outputs = [inputs[0], *inputs[:-1]]
        super().__init__(outputs, num_classes, deep_supervision, zero_background_logit)
        self.reuse = nn.ModuleDict(
            {str(level): ReuseBranches(widths[: level + 1], wide_branches) for level in reused}
        )
        self.bottom = DoubleConv(inputs[bottom], outputs[bottom])
        self.nodes = nn.ModuleList(
            DecoderNode(outputs[level + 1], [inputs[level]], outputs[level], upsampling, skips)
            for level in range(bottom)
        )

    def forward(self, levels: Sequence[Tensor], recompute: bool) -> Tensor | list[Tensor]:
        skips = list(levels)
        for name, branches in self.reuse.items():
            skips[int(name)] = run_unit(branches, *levels[: int(name) + 1], recompute=recompute)
        decoded = [run_unit(self.bottom, skips[-1], recompute=recompute)]
        for level in reversed(range(len(self.nodes))):
            decoded.append(
                run_unit(self.nodes[level], decoded[-1], skips[level], recompute=recompute)
            )
        return self.compute_logits(decoded[::-1])


class MFPNet(SliceNetwork):
    """MFP-Net, by default the paper's MFP-Net2. docs/networks.md explains each option.

    Variant 1 feeds the reuse branches to the bottom of the decoder. Variant 2 also replaces every
    skip by its level's branches.

    >>> MFPNet(input_channels=1, num_classes=6)(torch.zeros(1, 1, 50, 35)).shape
    torch.Size([1, 6, 50, 35])
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        variant: Literal[1, 2] = 2,
        wide_branches: bool = False,
        slices: int = 1,
        width: int = 16,
        depth: int = 4,
        residual: bool = False,
        squeeze_excitation: bool = False,
        se_ratio: int = 16,
        upsampling: Upsampling = "bilinear",
        skips: Skips = "add",
        deep_supervision: bool = False,
        zero_background_logit: bool = False,
    ) -> None:
        check_options(slices, se_ratio, upsampling, skips)
        if variant not in (1, 2):
            raise ValueError(f"variant must be 1 or 2, not {variant!r}.")
        widths = compute_level_widths(width, depth)
        encoder = Encoder(
            input_channels * slices, widths, residual, se_ratio if squeeze_excitation else None
        )
        options = (upsampling, skips, deep_supervision, zero_background_logit)
        decoder = PyramidDecoder(widths, num_classes, variant, wide_branches, *options)
        super().__init__(encoder, decoder, input_channels, slices)
