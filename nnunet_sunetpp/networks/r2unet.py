"""R2U-Net (Alom et al., 2018), a comparator: a U-Net of recurrent residual units."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.base import Decoder, SliceNetwork, check_slices, compute_level_widths
from nnunet_sunetpp.networks.blocks import crop_features
from nnunet_sunetpp.networks.recomputation import run_unit

_RECURRENT_STEPS = 2


class RecurrentLayer(nn.Module):
    """h₀ = ReLU(BN₀(F x)), then hₜ = ReLU(BNₜ(F x + R hₜ₋₁)), for 3×3 convolutions F and R.

    Each step has its own batch norm. A shared one would normalise each step by its own statistics
    in training, but by their average in prediction.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.feed_forward = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.recurrent = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(_RECURRENT_STEPS + 1))

    def forward(self, features: Tensor) -> Tensor:
        state = input_term = self.feed_forward(features)
        for step, norm in enumerate(self.norms):
            total = input_term + self.recurrent(state) if step else input_term
            state = functional.relu(norm(total), inplace=True)
        return state


class RecurrentResidualUnit(nn.Module):
    """Projects the concatenation of its inputs, and adds the output of two recurrent layers."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(in_channels, channels, 1)
        self.layers = nn.Sequential(RecurrentLayer(channels), RecurrentLayer(channels))

    def forward(self, *parts: Tensor) -> Tensor:
        projected = self.projection(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])
        return projected + self.layers(projected)


class RecurrentEncoder(nn.Module):
    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.units = nn.ModuleList(
            RecurrentResidualUnit(*pair) for pair in pairwise([in_channels, *widths])
        )

    def forward(self, features: Tensor, recompute: bool) -> list[Tensor]:
        levels: list[Tensor] = []
        for unit in self.units:
            if levels:
                features = functional.max_pool2d(levels[-1], 2, ceil_mode=True)
            levels.append(run_unit(unit, features, recompute=recompute))
        return levels


class RecurrentDecoder(Decoder):
    def __init__(
        self,
        widths: Sequence[int],
        num_classes: int,
        deep_supervision: bool,
        zero_background_logit: bool,
    ) -> None:
        super().__init__(widths, num_classes, deep_supervision, zero_background_logit)
        self.upsamples = nn.ModuleList(
            nn.ConvTranspose2d(below, width, 2, stride=2) for width, below in pairwise(widths)
        )
        self.units = nn.ModuleList(RecurrentResidualUnit(2 * width, width) for width in widths[:-1])

    def forward(self, levels: Sequence[Tensor], recompute: bool) -> Tensor | list[Tensor]:
        outputs = list(levels)
        for level in reversed(range(len(self.units))):
            skip = levels[level]
            upsampled = crop_features(self.upsamples[level](outputs[level + 1]), skip.shape[2:])
            outputs[level] = run_unit(self.units[level], skip, upsampled, recompute=recompute)
        return self.compute_logits(outputs)


class R2UNet(SliceNetwork):
    """R2U-Net with two recurrent steps, as wide as the other comparators.

    >>> R2UNet(input_channels=1, num_classes=3, width=8)(torch.zeros(1, 1, 25, 18)).shape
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
        encoder = RecurrentEncoder(input_channels * slices, widths)
        decoder = RecurrentDecoder(widths, num_classes, deep_supervision, zero_background_logit)
        super().__init__(encoder, decoder, input_channels, slices)
