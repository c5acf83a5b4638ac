"""Faster implementations of nnU-Net's slowest transforms.

Each inherits its parameter sampling, and gives the same result up to float rounding.
"""

import math
from typing import Any

import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform, _build_kernel
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTransform

_KERNEL_WIDTH_IN_SIGMAS = 6
_MIN_DIVISOR = 1e-7
# The logarithm of zero takes a slow path, and air or padding can make half of an image zero.
_MIN_LOG_ARGUMENT = 1e-20


class FastBlur(GaussianBlurTransform):
    """Sums shifted images, which is faster than a one-channel convolution for short kernels.

    nnU-Net also selects its algorithm by timing it, so its rounding is not reproducible.
    """

    def _apply_to_image(self, img: torch.Tensor, **parameters: Any) -> torch.Tensor:
        for index, channel in enumerate(
            parameters["apply_to_channel"].nonzero().flatten().tolist()
        ):
            sigmas = (
                parameters["sigmas"] if self.synchronize_channels else parameters["sigmas"][index]
            )
            for axis, sigma in enumerate(sigmas):
                _blur_along_axis(img[channel], axis, sigma)
        return img


def _blur_along_axis(image: torch.Tensor, axis: int, sigma: float) -> None:
    first, *others = _build_kernel(sigma, _KERNEL_WIDTH_IN_SIGMAS).tolist()
    radius, length = len(others) // 2, image.shape[axis]
    before, after = (
        image.narrow(axis, start, radius).flip(axis) for start in (1, length - 1 - radius)
    )
    reflected = torch.cat([before, image, after], axis)
    torch.mul(reflected.narrow(axis, 0, length), first, out=image)
    for shift, weight in enumerate(others, start=1):
        image.add_(reflected.narrow(axis, shift, length), alpha=weight)


class FastGamma(GammaTransform):
    """Avoids ``torch.pow`` and ``torch.std``, which are several times slower."""

    def _apply_to_image(self, img: torch.Tensor, **parameters: Any) -> torch.Tensor:
        for index, channel in enumerate(parameters["apply_to_channel"].tolist()):
            options = (
                parameters[n][index].item() for n in ("gamma", "invert_image", "retain_stats")
            )
            _apply_gamma(img[channel], *options)
        return img


def _apply_gamma(image: torch.Tensor, gamma: float, invert: bool, retain_stats: bool) -> None:
    mean, deviation = _subtract_mean(image)
    low, high = (extreme.item() for extreme in image.aminmax())
    span, sign, origin = (high - low, -1, high) if invert else (high - low, 1, low)
    image.sub_(origin).mul_(sign / max(span, _MIN_DIVISOR))
    image.clamp_(min=_MIN_LOG_ARGUMENT).log2_().mul_(gamma).exp2_()
    if retain_stats:
        new_deviation = span * _subtract_mean(image)[1]
        image.mul_(sign * span * deviation / max(new_deviation, _MIN_DIVISOR)).add_(mean)
    else:
        image.mul_(sign * span).add_(origin + mean)


def _subtract_mean(image: torch.Tensor) -> tuple[float, float]:
    """Subtract the mean from ``image`` in place, and return it and the standard deviation."""
    mean = image.mean().item()
    # Sum by row, since one long float32 sum loses precision.
    squares = torch.linalg.vector_norm(image.sub_(mean), dim=-1).square().sum().item()
    return mean, math.sqrt(squares / (image.numel() - 1))


class FastRemoveLabel(RemoveLabelTransform):
    """Assigns through a boolean mask, without building an index array."""

    def _apply_to_segmentation(self, segmentation: torch.Tensor, **_: Any) -> torch.Tensor:
        channels = self.segmentation_channels
        for channel in range(len(segmentation)) if channels is None else channels:
            labels = segmentation[channel].numpy()
            labels[labels == self.label_value] = self.set_to
        return segmentation


_OPTIMIZED_CLASSES = {fast.__base__: fast for fast in (FastBlur, FastGamma, FastRemoveLabel)}


def optimize_transform(transform: BasicTransform) -> BasicTransform:
    """Return the faster equivalent with the same options, or ``transform`` if there is none."""
    if (optimized_class := _OPTIMIZED_CLASSES.get(type(transform))) is None:
        return transform
    equivalent = optimized_class.__new__(optimized_class)
    vars(equivalent).update(vars(transform))
    return equivalent
