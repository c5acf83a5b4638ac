"""Adapts nnU-Net's 2D augmentation so that all slices of a stack get the same parameters.

Spatial transforms already apply to all channels equally. Intensity transforms sample parameters for
each channel, and masking uses only the middle slice's labels, so those are replaced.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform, ImageOnlyTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform

from nnunet_sunetpp.training.sampling.fast_transforms import optimize_transform

_FILTERS = (GaussianBlurTransform, SimulateLowResolutionTransform)


class PerModalityTransform(BasicTransform):
    """Applies an intensity transform with the same parameters to all slices of a modality."""

    def __init__(self, transform: ImageOnlyTransform, slices: int) -> None:
        super().__init__()
        self.transform = transform
        self.slices = slices

    def apply(self, data_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
        image = data_dict["image"]
        stacks = image.unflatten(0, (-1, self.slices))
        if isinstance(self.transform, _FILTERS):
            # Filter each slice separately, so that the kernel does not mix slices.
            parameters = self.transform.get_parameters(image=stacks[:, 0])
            for planes in stacks.unbind(1):
                planes.copy_(self.transform.apply({"image": planes}, **parameters)["image"])
        else:
            # Concatenate the slices, so that they also share their mean and range.
            stacks = self.transform(image=stacks.flatten(1, 2))["image"]
        return data_dict | {"image": stacks.reshape(image.shape)}


class PerSliceMaskTransform(BasicTransform):
    """Zeroes each slice outside its own foreground, where its label is negative.

    It takes one label channel for each slice, and passes on the middle one.
    """

    def __init__(self, modalities: Sequence[int], slices: int) -> None:
        super().__init__()
        self.modalities = modalities
        self.slices = slices

    def apply(self, data_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
        labels = data_dict["segmentation"]
        stacks = data_dict["image"].unflatten(0, (-1, self.slices))
        outside = labels.numpy() < 0
        for modality in self.modalities:
            # NumPy fills whole runs of pixels, and torch one pixel at a time.
            np.copyto(stacks[modality].numpy(), 0, where=outside)
        middle = self.slices // 2
        return data_dict | {"segmentation": labels[middle : middle + 1]}


def adapt_transforms_to_stacks(pipeline: ComposeTransforms, slices: int) -> ComposeTransforms:
    """Adapt ``pipeline`` to stacks of ``slices``. With one slice, its output is unchanged."""
    return ComposeTransforms(
        [_adapt_transform(transform, slices) for transform in pipeline.transforms]
    )


def has_per_slice_masking(pipeline: ComposeTransforms) -> bool:
    return any(isinstance(transform, PerSliceMaskTransform) for transform in pipeline.transforms)


def _adapt_transform(transform: BasicTransform, slices: int) -> BasicTransform:
    if isinstance(transform, RandomTransform):
        return RandomTransform(
            _adapt_transform(transform.transform, slices), transform.apply_probability
        )
    transform = optimize_transform(transform)
    if slices == 1:
        return transform
    if isinstance(transform, MaskImageTransform):
        return PerSliceMaskTransform(transform.apply_to_channels, slices)
    if isinstance(transform, ImageOnlyTransform):
        return PerModalityTransform(transform, slices)
    return transform
