"""Random spatial and intensity transforms of a whole batch, with shapes that never change.

A transform that is not drawn for a sample runs with its identity parameter. Nothing here reads a
tensor's value on the host, so a CUDA graph can capture all of it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_CONTROL_POINT_COUNT = 5
_BLUR_RADIUS = 2
_STACK_AXES = (2, 3, 4)


@dataclass(frozen=True)
class Augmentation:
    """Unless stated otherwise, a field is the probability of a transform.

    Attributes:
        full_rotation: A rotation by any angle.
        small_rotation: A rotation by up to 30 degrees.
        scaling: A scale factor from 0.7 to 1.4.
        deformation: A smooth displacement of about 3% of the patch.
        bias_field: A smooth variation of the brightness.
        intensity_factor: Multiplies nnU-Net's probabilities of the other intensity transforms.
        mirroring: Whether each in-plane axis is reversed half of the time.
        slice_reversal: The reversal of a stack's slice order.
        max_overhang: The fraction of a patch by which it may overhang the image.
        intensity_channels: For each channel, whether it gets the intensity transforms. With
            ``None``, all channels do.
    """

    full_rotation: float = 0.0
    small_rotation: float = 0.0
    scaling: float = 0.0
    deformation: float = 0.0
    bias_field: float = 0.0
    intensity_factor: float = 0.0
    mirroring: bool = False
    slice_reversal: float = 0.0
    max_overhang: float = 0.0
    intensity_channels: tuple[bool, ...] | None = None


@dataclass(frozen=True)
class RandomValues:
    """Draws tensors of one shape from the device's default generator."""

    shape: tuple[int, ...]
    device: torch.device

    def draw_uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self.shape, device=self.device)

    def draw_flag(self, probability: float) -> Tensor:
        return torch.rand(self.shape, device=self.device) < probability

    def draw_sign(self, probability: float) -> Tensor:
        """Return -1 with ``probability``, and otherwise 1."""
        return 1.0 - 2.0 * self.draw_flag(probability)

    def draw_factor(self, low: float, high: float, probability: float) -> Tensor:
        """Return a log-uniform factor with ``probability``, and otherwise 1."""
        return (
            self.draw_uniform(math.log(low), math.log(high)) * self.draw_flag(probability)
        ).exp()


def draw_smooth_field(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return Gaussian noise of unit variance that varies slowly along the last two axes."""
    knots = torch.linspace(0, 1, _CONTROL_POINT_COUNT, device=device)
    distances = (torch.linspace(0, 1, n, device=device)[:, None] - knots for n in shape[-2:])
    rows, columns = (
        functional.normalize((-((d * _CONTROL_POINT_COUNT) ** 2)).exp(), dim=1) for d in distances
    )
    return rows @ torch.randn(*shape[:-2], len(knots), len(knots), device=device) @ columns.T


def draw_offsets(
    augmentation: Augmentation, batch_size: int, patch_size: tuple[int, int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return each patch pixel's row and column in the source, relative to the patch's centre."""
    random = RandomValues((batch_size, 1, 1), device)
    angle = random.draw_uniform(-math.pi, math.pi) * random.draw_flag(augmentation.full_rotation)
    angle += random.draw_uniform(-0.52, 0.52) * random.draw_flag(augmentation.small_rotation)
    scale = random.draw_factor(0.7, 1.4, augmentation.scaling)
    rows, columns = (torch.arange(n, device=device) - n // 2 for n in patch_size)
    rows = rows[:, None] * scale * random.draw_sign(0.5 * augmentation.mirroring)
    columns = columns * scale * random.draw_sign(0.5 * augmentation.mirroring)
    cosine, sine = angle.cos(), angle.sin()
    rows, columns = rows * cosine - columns * sine, rows * sine + columns * cosine
    if augmentation.deformation:
        magnitude = 0.03 * min(patch_size) * random.draw_flag(augmentation.deformation)
        displacement = draw_smooth_field((2, batch_size, *patch_size), device) * magnitude
        rows, columns = rows + displacement[0], columns + displacement[1]
    return rows, columns


def augment_intensities(augmentation: Augmentation, stacks: Tensor) -> Tensor:
    """Transform ``(batch, channels, slices, height, width)``, with one draw for each stack."""
    flags = augmentation.intensity_channels or (True,) * stacks.shape[1]
    if not (augmentation.intensity_factor and any(flags)):
        return stacks
    augmented = _transform_intensities(augmentation, stacks)
    if all(flags):
        return augmented
    return torch.stack([(augmented if flag else stacks)[:, k] for k, flag in enumerate(flags)], 1)


def _transform_intensities(augmentation: Augmentation, stacks: Tensor) -> Tensor:
    factor = augmentation.intensity_factor
    random = RandomValues((*stacks.shape[:2], 1, 1, 1), stacks.device)
    noise_level = random.draw_uniform(0, 0.1 * factor) * random.draw_flag(0.1 * factor)
    stacks = stacks + noise_level * torch.randn_like(stacks)
    # The blur also stands in for nnU-Net's simulation of a low resolution.
    stacks = blur_stacks(stacks, random.draw_uniform(0.4, 1) * random.draw_flag(0.2))
    deviation, mean = torch.std_mean(stacks, _STACK_AXES, keepdim=True)
    low, high = stacks.amin(_STACK_AXES, keepdim=True), stacks.amax(_STACK_AXES, keepdim=True)
    unit = (stacks - low) / (high - low).clamp_min(1e-6)
    gamma, is_inverted = random.draw_factor(0.7, 1.5, 0.37 * factor), random.draw_flag(0.25)
    unit = torch.where(is_inverted, 1 - unit, unit).clamp_min(0) ** gamma
    unit = torch.where(is_inverted, 1 - unit, unit)
    if augmentation.bias_field:
        field = draw_smooth_field((*stacks.shape[:2], 1, *stacks.shape[3:]), stacks.device)
        unit = unit * (0.12 * random.draw_flag(augmentation.bias_field) * field).exp()
    unit_deviation, unit_mean = torch.std_mean(unit, _STACK_AXES, keepdim=True)
    contrast, brightness = (random.draw_factor(0.75, 1.25, 0.15 * factor) for _ in range(2))
    gain = contrast * deviation / unit_deviation.clamp_min(1e-6)
    return brightness * ((unit - unit_mean) * gain + mean)


def blur_stacks(stacks: Tensor, sigma: Tensor) -> Tensor:
    """Apply an in-plane Gaussian filter, which is the identity where ``sigma`` is 0."""
    distances = range(-_BLUR_RADIUS, _BLUR_RADIUS + 1)
    weights = [(-0.5 * (distance / sigma.clamp_min(1e-3)) ** 2).exp() for distance in distances]
    total = torch.stack(weights).sum(0)
    padding = (_BLUR_RADIUS,) * 4
    blurred = functional.pad(stacks.flatten(1, 2), padding, "replicate").unflatten(
        1, stacks.shape[1:3]
    )
    for axis in (3, 4):
        terms = (
            blurred.narrow(axis, start, stacks.shape[axis]) * (weight / total)
            for start, weight in enumerate(weights)
        )
        blurred = sum(terms, next(terms))
    return blurred
