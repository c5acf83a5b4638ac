"""The networks' layers, and the encoder that is built from them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.recomputation import run_unit
from nnunet_sunetpp.settings import Skips, Upsampling

# CUDA's interpolation indexes a tensor's elements with 32-bit integers.
MAX_TENSOR_ELEMENTS = 2**31 - 2


def interpolate_features(features: Tensor, ratio: int, mode: str = "bilinear") -> Tensor:
    # CUDA's autocast would widen the result to float32.
    with torch.autocast("cuda", enabled=False):
        return functional.interpolate(features, scale_factor=float(ratio), mode=mode)


def crop_features(features: Tensor, size: Sequence[int]) -> Tensor:
    """Crop to ``size``. Pooling rounds an odd size up, so up-sampling adds a row or column."""
    if tuple(features.shape[2:]) == tuple(size):
        return features
    return features[:, :, : size[0], : size[1]].contiguous(memory_format=torch.channels_last)


# It takes a block and its inputs, and returns the block's output, or None if it does not apply.
FusedForward = Callable[..., Tensor | None]


class ConvBlock(nn.Module):
    """Convolution, batch norm and ReLU. ``step`` is both the stride and the dilation."""

    def __init__(self, in_channels: int, out_channels: int, step: int = 1, kernel: int = 3) -> None:
        super().__init__()
        padding = step * (kernel // 2)
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, step, padding, step, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.fused_forward: FusedForward | None = None

    def forward(self, *parts: Tensor) -> Tensor:
        """The input is the concatenation of ``parts``."""
        if self.fused_forward and (output := self.fused_forward(self, *parts)) is not None:
            return output
        features = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return functional.relu(self.norm(self.conv(features)), inplace=True)


class DoubleConv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = ConvBlock(in_channels, out_channels)
        self.second = ConvBlock(out_channels, out_channels)

    def forward(self, *parts: Tensor) -> Tensor:
        return self.second(self.first(*parts))


class SqueezeExcitation(nn.Module):
    """Scales each feature channel by sigmoid(W₂ ReLU(W₁ z)), where z holds the channels' means."""

    def __init__(self, channels: int, ratio: int) -> None:
        super().__init__()
        hidden = max(1, channels // ratio)
        self.gate = nn.Sequential(
            nn.Linear(channels, hidden, bias=False),
            nn.ReLU(),
            nn.Linear(hidden, channels, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gate(features.mean(dim=(2, 3)))[:, :, None, None]


class Upsample(nn.Module):
    """Doubles the resolution, by a 4×4 transposed convolution or by interpolation."""

    def __init__(self, in_channels: int, out_channels: int, mode: Upsampling) -> None:
        super().__init__()
        self.mode = mode
        self.conv: nn.Module = nn.Identity()
        if mode == "learned":
            self.conv = nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1)
        elif in_channels != out_channels:
            self.conv = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, features: Tensor, size: Sequence[int]) -> Tensor:
        doubled = self.conv(features)
        if self.mode != "learned":
            doubled = interpolate_features(doubled, 2, self.mode)
        return crop_features(doubled, size)


class DecoderNode(nn.Module):
    """Up-samples the features from below, joins them to its skips, and convolves twice."""

    def __init__(
        self,
        below_channels: int,
        skip_channels: Sequence[int],
        out_channels: int,
        upsampling: Upsampling,
        skips: Skips,
    ) -> None:
        super().__init__()
        self.adds_skips = skips == "add"
        self.skip_channels = list(skip_channels)
        upsampled = skip_channels[0] if self.adds_skips else below_channels
        self.in_channels = upsampled if self.adds_skips else upsampled + sum(skip_channels)
        self.upsample = Upsample(below_channels, upsampled, upsampling)
        self.convs = DoubleConv(self.in_channels, out_channels)
        self.fused_forward: FusedForward | None = None

    def forward(self, below: Tensor, *skips: Tensor) -> Tensor:
        if self.fused_forward and (output := self.fused_forward(self, below, *skips)) is not None:
            return output
        upsampled = self.upsample(below, skips[0].shape[2:])
        return (
            self.convs(sum(skips, upsampled)) if self.adds_skips else self.convs(*skips, upsampled)
        )


class EncoderUnit(nn.Module):
    """Two convolutions, then squeeze-and-excitation unless ``se_ratio`` is ``None``.

    A residual unit first computes x₁ = BN(1×1 convolution), and adds x₁ to the output of the two
    convolutions on x₁.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int,
        downsamples: bool,
        residual: bool,
        se_ratio: int | None,
    ) -> None:
        super().__init__()
        self.downsamples = downsamples
        self.projection = (
            nn.Sequential(nn.Conv2d(in_channels, channels, 1, bias=False), nn.BatchNorm2d(channels))
            if residual
            else None
        )
        self.convs = DoubleConv(channels if residual else in_channels, channels)
        self.attention = SqueezeExcitation(channels, se_ratio) if se_ratio else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        if self.downsamples:
            # ceil_mode supports any slice size without padding.
            features = functional.max_pool2d(features, 2, ceil_mode=True)
        if self.projection is None:
            return self.attention(self.convs(features))
        projected = self.projection(features)
        return self.attention(projected + self.convs(projected))


class Encoder(nn.Module):
    """Returns each level's features, finest first."""

    def __init__(
        self, in_channels: int, widths: Sequence[int], residual: bool, se_ratio: int | None
    ) -> None:
        super().__init__()
        inputs = [in_channels, *widths]
        self.units = nn.ModuleList(
            EncoderUnit(inputs[level], width, level > 0, residual, se_ratio)
            for level, width in enumerate(widths)
        )

    def forward(self, features: Tensor, recompute: bool) -> list[Tensor]:
        levels = []
        for unit in self.units:
            features = run_unit(unit, features, recompute=recompute)
            levels.append(features)
        return levels
