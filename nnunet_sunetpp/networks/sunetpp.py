"""SUNet++ (Zhang, Zhang and Pan): UNet++ with residual, channel-attending encoder units."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunet_sunetpp.networks.backbones import NO_BACKBONE, BackboneEncoder
from nnunet_sunetpp.networks.base import Decoder, SliceNetwork, check_options, compute_level_widths
from nnunet_sunetpp.networks.blocks import DecoderNode, Encoder, Skips, Upsampling
from nnunet_sunetpp.networks.recomputation import run_unit


class NestedDecoder(Decoder):
    """Node (i, j), stored as ``nodes["i_j"]``, takes all of row i so far and node (i+1, j−1).

    Without nesting, only the last node of each row exists, which leaves a U-Net.
    """

    def __init__(
        self,
        widths: Sequence[int],
        num_classes: int,
        nested: bool,
        upsampling: Upsampling,
        skips: Skips,
        deep_supervision: bool,
        zero_background_logit: bool,
    ) -> None:
        super().__init__(widths, num_classes, deep_supervision, zero_background_logit)
        bottom = len(widths) - 1
        self.positions = [
            (row, column)
            for column in range(1, bottom + 1)
            for row in range(bottom - column + 1)
            if nested or row + column == bottom
        ]
        self.nodes = nn.ModuleDict()
        for row, column in self.positions:
            skip_channels = [widths[row]] * (column if nested else 1)
            self.nodes[f"{row}_{column}"] = DecoderNode(
                widths[row + 1], skip_channels, widths[row], upsampling, skips
            )

    def forward(self, levels: Sequence[Tensor], recompute: bool) -> Tensor | list[Tensor]:
        rows = [[features] for features in levels]
        for row, column in self.positions:
            node = self.nodes[f"{row}_{column}"]
            rows[row].append(run_unit(node, rows[row + 1][-1], *rows[row], recompute=recompute))
        return self.compute_logits([row[-1] for row in rows])


class SUNetPP(SliceNetwork):
    """SUNet++, with the paper's choices as defaults. docs/networks.md explains each option.

    ``input_channels`` counts modalities, and each brings ``slices`` channels:

    >>> import torch
    >>> SUNetPP(input_channels=2, num_classes=3)(torch.zeros(1, 10, 56, 40)).shape
    torch.Size([1, 3, 56, 40])
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        slices: int = 5,
        encoder: str = NO_BACKBONE,
        width: int = 32,
        depth: int = 5,
        residual: bool = True,
        squeeze_excitation: bool = True,
        se_ratio: int = 16,
        upsampling: Upsampling = "learned",
        skips: Skips = "concat",
        nested: bool = True,
        deep_supervision: bool = False,
        zero_background_logit: bool = False,
    ) -> None:
        check_options(slices, se_ratio, upsampling, skips)
        widths = compute_level_widths(width, depth)
        ratio = se_ratio if squeeze_excitation else None
        encoder_module: Encoder | BackboneEncoder
        if encoder.lower() == NO_BACKBONE:
            encoder_module = Encoder(input_channels * slices, widths, residual, ratio)
        else:
            encoder_module = BackboneEncoder(encoder, input_channels, slices, widths, ratio)
            widths = encoder_module.widths
        decoder = NestedDecoder(
            widths, num_classes, nested, upsampling, skips, deep_supervision, zero_background_logit
        )
        super().__init__(encoder_module, decoder, input_channels, slices)
