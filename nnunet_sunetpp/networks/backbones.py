"""An image classifier from timm as the encoder, with a full-resolution path beside it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.blocks import ConvBlock, SqueezeExcitation
from nnunet_sunetpp.networks.recomputation import run_unit
from nnunet_sunetpp.networks.resnet import BLOCKS_PER_STAGE, ResNet
from nnunet_sunetpp.networks.timm_backbone import TimmBackbone

NO_BACKBONE = "none"


def normalize_timm_name(encoder: str) -> str:
    """timm's own spelling of a name, which the hub writes with timm/ before it."""
    return encoder.lower().removeprefix("timm/")


class BackboneUnit(nn.Module):
    """One convolution to the decoder's width, then squeeze-and-excitation if there is a ratio."""

    def __init__(self, in_channels: int, channels: int, kernel: int, se_ratio: int | None) -> None:
        super().__init__()
        self.conv = ConvBlock(in_channels, channels, kernel=kernel)
        self.attention = SqueezeExcitation(channels, se_ratio) if se_ratio else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.attention(self.conv(features))


class BackboneEncoder(nn.Module):
    """Returns each level's features, finest first. Its weights are random until some are loaded.

    A classifier starts at half or a quarter of the resolution, where a small lesion is one pixel.
    The finer levels therefore get a 3×3 convolution of their own. They see the middle slice only,
    since its neighbours blur the outline, and the classifier supplies the context.
    """

    def __init__(
        self, encoder: str, modalities: int, slices: int, widths: list[int], se_ratio: int | None
    ) -> None:
        super().__init__()
        self.slices = slices
        architecture, levels = normalize_timm_name(encoder).partition(".")[0], len(widths) - 1
        backbone_class = ResNet if architecture in BLOCKS_PER_STAGE else TimmBackbone
        self.backbone = backbone_class(architecture, modalities * slices, levels)
        channels_by_stride = self.backbone.channels
        self.stem_level_count = len(widths) - len(channels_by_stride)
        if list(channels_by_stride) != [
            2**level for level in range(self.stem_level_count, len(widths))
        ]:
            raise ValueError(
                f"depth {len(widths)} does not suit the encoder {architecture}, which has "
                f"features at the strides {', '.join(map(str, channels_by_stride))}."
            )
        # A decoder that is wider than half of the encoder only costs time.
        self.widths = [
            min(width, max(4 * widths[0], channels_by_stride.get(2**level, 0) // 2))
            for level, width in enumerate(widths)
        ]
        stem_inputs = (
            (channels, 3) for channels in [modalities, *self.widths][: self.stem_level_count]
        )
        inputs = [*stem_inputs, *((channels, 1) for channels in channels_by_stride.values())]
        self.units = nn.ModuleList(
            BackboneUnit(channels, width, kernel, se_ratio)
            for (channels, kernel), width in zip(inputs, self.widths, strict=True)
        )

    def forward(self, stack: Tensor, recompute: bool) -> list[Tensor]:
        backbone_features: Any = run_unit(self.backbone, stack, recompute=recompute)
        levels: list[Tensor] = []
        for level, unit in enumerate(self.units):
            if level >= self.stem_level_count:
                features = backbone_features[level - self.stem_level_count]
            elif level:
                features = functional.max_pool2d(levels[-1], 2, ceil_mode=True)
            else:
                middle = stack[:, self.slices // 2 :: self.slices]
                features = middle.clone(memory_format=torch.channels_last)
            levels.append(run_unit(unit, features, recompute=recompute))
        return levels
