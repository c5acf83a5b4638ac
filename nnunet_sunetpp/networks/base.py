"""What the networks have in common: input, heads, and nnU-Net's interface."""

import math
from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.blocks import Skips, Upsampling
from nnunet_sunetpp.networks.fast.fusion import FusedLayersMixin
from nnunet_sunetpp.networks.memory import PEAK_PER_FEATURE_MAP_VALUE, estimate_peak_elements
from nnunet_sunetpp.networks.planes import average_over_planes
from nnunet_sunetpp.networks.precision import autocast_to

_FOREGROUND_PRIOR_LOGIT = -4.0


@torch.no_grad()
def initialize_background_prior(heads: nn.Module, first_map_is_background: bool) -> None:
    """Set the heads' biases so that each foreground class starts at about 2%.

    With a uniform prior, the first steps fit every feature of the last node to the background.
    All features are then zero in the foreground, and cannot separate its classes.
    """
    for head in heads.children():
        bias = head.get_parameter("bias").fill_(_FOREGROUND_PRIOR_LOGIT)
        if first_map_is_background:
            bias[0] = 0


class Decoder(nn.Module):
    """The heads of a decoder. nnU-Net relies on the names of both attributes.

    ``level_widths`` runs from finest to coarsest. As in nnU-Net, the two coarsest levels go
    unsupervised.
    """

    def __init__(
        self,
        level_widths: Sequence[int],
        num_classes: int,
        deep_supervision: bool,
        zero_background_logit: bool,
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        self.zero_background_logit = zero_background_logit
        supervised = level_widths[: max(1, len(level_widths) - 2)]
        self.seg_layers = nn.ModuleList(
            nn.Conv2d(width, num_classes - zero_background_logit, 1) for width in supervised
        )
        initialize_background_prior(
            self.seg_layers, first_map_is_background=not zero_background_logit
        )

    def compute_logits(self, levels: Sequence[Tensor]) -> Tensor | list[Tensor]:
        outputs = []
        for index in range(len(self.seg_layers) if self.deep_supervision else 1):
            logits = self.seg_layers[index](levels[index])
            # Losses and the sum over mirrored inputs need more than half precision.
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            if self.zero_background_logit:
                logits = functional.pad(logits, (0, 0, 0, 0, 1, 0))
            outputs.append(logits.contiguous())
        return outputs if self.deep_supervision else outputs[0]


class SliceNetwork(FusedLayersMixin):
    """Maps ``(B, input_channels × slices, H, W)`` to logits ``(B, num_classes, H, W)``.

    With deep supervision it returns a list, finest first, each half the size of the one before
    (rounded up). Without it, a 3D patch ``(B, input_channels, D, H, W)`` gives the mean logits
    of its three planes. Three attributes change how it computes, not what:

    - ``activation_checkpointing``: keep only each unit's output for the backward pass.
    - ``compute_types``: an autocast type for each device type, such as ``{"cpu": bfloat16}``.
    - ``fast``: fuse layers exactly in training, and use a cached fused copy in eval mode under
      ``torch.inference_mode``. Neither applies to a module with a hook or a subclass.
    """

    def __init__(self, encoder: nn.Module, decoder: Decoder, input_channels: int, slices: int):
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.input_channels = input_channels
        self.slices = slices
        self.activation_checkpointing = False
        self.compute_types: dict[str, torch.dtype] = {}
        self.fast = True
        self.to(memory_format=torch.channels_last)

    def forward(self, stack: Tensor) -> Tensor | list[Tensor]:
        if stack.ndim == 5 and not self.decoder.deep_supervision:
            average = average_over_planes
            if torch.compiler.is_dynamo_compiling():  # Its guards fail on the NumPy indices.
                average = torch.compiler.disable(average)
            return average(self, self.slices, stack)
        if stack.ndim != 4 or stack.shape[1] != self.input_channels * self.slices:
            raise ValueError(
                f"Expected a batch of shape (B, {self.input_channels * self.slices}, H, W), for "
                f"{self.input_channels} modalities × {self.slices} slices, but got "
                f"{tuple(stack.shape)}. nnunet_sunetpp.slice_stacking.stack_slices builds it."
            )
        if self.can_use_fused_network():
            is_compiling = torch.compiler.is_compiling()
            return (torch.compiler.disable(self._predict) if is_compiling else self._predict)(stack)
        with autocast_to(self.compute_types, stack.device):
            stack = stack.contiguous(memory_format=torch.channels_last)
            levels = self.encoder(stack, self.activation_checkpointing)
            return self.decoder(levels, self.activation_checkpointing)

    standard_forward = forward

    def _predict(self, stack: Tensor) -> Tensor:
        with autocast_to(self.compute_types, stack.device):
            return self.predict_fused(stack)

    def compute_conv_feature_map_size(self, input_size: Sequence[int]) -> int:
        """One sample's training memory, in the unit of nnU-Net's planner.

        Counting convolution outputs, as nnU-Net's networks do, would miss the nested skips.
        """
        channels = self.input_channels * self.slices
        peak = estimate_peak_elements(self, channels, [int(edge) for edge in input_size])
        return math.ceil(peak / PEAK_PER_FEATURE_MAP_VALUE)


def compute_level_widths(width: int, depth: int) -> list[int]:
    if width < 4 or not 2 <= depth <= 8:
        raise ValueError(f"width must be 4 or more and depth 2 to 8, not {width} and {depth}.")
    return [width * 2**level for level in range(depth)]


def check_slices(slices: int) -> None:
    if slices < 1 or slices % 2 == 0:
        raise ValueError(f"slices must be odd and positive, such as 3 or 5, not {slices}.")


def check_options(slices: int, se_ratio: int, upsampling: Upsampling, skips: Skips) -> None:
    check_slices(slices)
    if se_ratio < 1:
        raise ValueError(f"se_ratio must be 1 or more, not {se_ratio}.")
    for name, value, choices in (("upsampling", upsampling, Upsampling), ("skips", skips, Skips)):
        if value not in get_args(choices):
            raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}.")
