"""UNet 3+ (Huang et al., 2020), a comparator: every decoder node sees every scale."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.base import Decoder, SliceNetwork, check_slices, compute_level_widths
from nnunet_sunetpp.networks.blocks import (
    MAX_TENSOR_ELEMENTS,
    ConvBlock,
    Encoder,
    crop_features,
    interpolate_features,
)
from nnunet_sunetpp.networks.recomputation import run_unit


class FullScaleNode(nn.Module):
    """Brings one source from each level to its own scale and to ``width``, and joins them."""

    def __init__(self, level: int, source_widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.level = level
        self.branches = nn.ModuleList(ConvBlock(channels, width) for channels in source_widths)
        self.fusion = ConvBlock(width * len(source_widths), width * len(source_widths))

    def forward(self, *sources: Tensor) -> Tensor:
        size, parts = sources[self.level].shape[2:], []
        for level, (branch, features) in enumerate(zip(self.branches, sources, strict=True)):
            ratio = 2 ** abs(level - self.level)
            if level < self.level:
                features = functional.max_pool2d(features, ratio, ceil_mode=True)
            groups = [features]
            if level > self.level:
                # The widest level at full size is too large for one tensor, but not in groups.
                max_group_size = max(1, MAX_TENSOR_ELEMENTS // (features[:, 0].numel() * ratio**2))
                groups = [
                    crop_features(interpolate_features(g, ratio), size)
                    for g in features.split(max_group_size, 1)
                ]
            parts.append(branch(*groups))
        return self.fusion(*parts)


class FullScaleDecoder(Decoder):
    """A node takes the encoder's levels down to its own, and the decoder's below it."""

    def __init__(
        self,
        widths: Sequence[int],
        num_classes: int,
        deep_supervision: bool,
        zero_background_logit: bool,
    ) -> None:
        bottom = len(widths) - 1
        outputs = [widths[0] * len(widths)] * bottom + [widths[bottom]]
        super().__init__(outputs, num_classes, deep_supervision, zero_background_logit)
        self.nodes = nn.ModuleList(
            FullScaleNode(level, [*widths[: level + 1], *outputs[level + 1 :]], widths[0])
            for level in range(bottom)
        )

    def forward(self, levels: Sequence[Tensor], recompute: bool) -> Tensor | list[Tensor]:
        sources = list(levels)
        for level in reversed(range(len(self.nodes))):
            sources[level] = run_unit(self.nodes[level], *sources, recompute=recompute)
        return self.compute_logits(sources)


class UNet3Plus(SliceNetwork):
    """UNet 3+ without its classification-guided module, as wide as the other comparators.

    >>> import torch
    >>> UNet3Plus(input_channels=1, num_classes=3)(torch.zeros(1, 1, 25, 18)).shape
    torch.Size([1, 3, 25, 18])
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        slices: int = 1,
        width: int = 32,
        depth: int = 5,
        deep_supervision: bool = False,
        zero_background_logit: bool = False,
    ) -> None:
        check_slices(slices)
        widths = compute_level_widths(width, depth)
        encoder = Encoder(input_channels * slices, widths, residual=False, se_ratio=None)
        decoder = FullScaleDecoder(widths, num_classes, deep_supervision, zero_background_logit)
        super().__init__(encoder, decoder, input_channels, slices)
