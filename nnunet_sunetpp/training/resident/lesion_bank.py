"""Lesion pasting as batched operations, from cut-outs that stay in device memory."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnunet_sunetpp.training.pasting import (
    CONTRAST_RANGE,
    MAX_TISSUE_DIFFERENCE,
    MIN_FRACTION_ON_HOST,
    SCALE_RANGE,
    Lesion,
)
from nnunet_sunetpp.training.resident.augmentation import RandomValues, blur_stacks

_MAX_LESIONS_PER_PATCH = 3
_BLEND_SIGMA = 0.7


class LesionBank:
    """With ``probability``, offers one to three of ``lesions`` to a patch."""

    def __init__(self, lesions: Sequence[Lesion], probability: float, device: torch.device) -> None:
        self._probability = probability
        self._size = max(max(lesion.labels.shape) for lesion in lesions)
        self._contrasts, self._labels = (
            torch.tensor(np.stack([self._pad(array) for array in arrays]), device=device)
            for arrays in zip(*((x.contrast, x.labels[None]) for x in lesions), strict=True)
        )
        self._hosts = torch.tensor([lesion.host for lesion in lesions], device=device)
        tissues = np.stack([lesion.tissue for lesion in lesions])
        self._tissues = torch.tensor(tissues, dtype=torch.float32, device=device)

    def _pad(self, planes: np.ndarray) -> np.ndarray:
        margins = self._size - np.array(planes.shape[1:])
        return np.pad(planes, [(0, 0), *((m // 2, m - m // 2) for m in margins)]).astype(np.float16)

    def paste_lesions(self, stacks: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Take and return the arrays of ``read_patches``. Only the middle slice gets new labels."""
        random = RandomValues((len(stacks),), stacks.device)
        count = random.draw_uniform(0, _MAX_LESIONS_PER_PATCH).ceil()
        count = count * random.draw_flag(self._probability)
        for index in range(_MAX_LESIONS_PER_PATCH):
            stacks, labels = self._paste_lesion(stacks, labels, index < count)
        return stacks, labels

    def _paste_lesion(self, stacks: Tensor, labels: Tensor, is_on: Tensor) -> tuple[Tensor, Tensor]:
        batch_size, _, slice_count, _, _ = stacks.shape
        middle, random = slice_count // 2, RandomValues((batch_size, 1, 1, 1, 1), stacks.device)
        indices = torch.randint(len(self._hosts), (batch_size,), device=stacks.device)
        is_host = labels == self._hosts[indices][:, None, None, None]
        grid = self._draw_grid(is_host[:, middle])
        contrast, lesion_labels = (
            functional.grid_sample(planes[indices].float(), grid, mode, align_corners=False)
            for planes, mode in ((self._contrasts, "bilinear"), (self._labels, "nearest"))
        )
        is_lesion = lesion_labels > 0
        is_covered = is_lesion & is_host[:, middle, None]
        dilated = functional.max_pool2d(is_lesion.float(), 3, 1, 1)
        blend = blur_stacks(dilated[:, None], dilated.new_full((), _BLEND_SIGMA)) * is_host[:, None]
        weight = blend.sum((3, 4), keepdim=True)
        tissue = (stacks * blend).sum((3, 4), keepdim=True) / weight.clamp_min(1e-6)
        difference = (tissue - self._tissues[indices].view_as(tissue)).abs() * (weight > 0)
        is_on = is_on & (difference.flatten(1).mean(1) <= MAX_TISSUE_DIFFERENCE)
        is_on &= is_covered.sum((1, 2, 3)) > MIN_FRACTION_ON_HOST * is_lesion.sum((1, 2, 3))
        pasted = tissue + contrast.view_as(stacks) * random.draw_uniform(*CONTRAST_RANGE)
        is_middle = torch.arange(slice_count, device=stacks.device)[:, None, None] == middle
        is_relabelled = is_covered & is_middle & is_on[:, None, None, None]
        return (
            torch.lerp(stacks, pasted, blend * is_on[:, None, None, None, None]),
            torch.where(is_relabelled, lesion_labels.to(labels.dtype), labels),
        )

    def _draw_grid(self, is_host: Tensor) -> Tensor:
        """Map each patch to a rotated and scaled cut-out that is centred on a random host pixel."""
        (batch_size, height, width), device = is_host.shape, is_host.device
        random = RandomValues((batch_size, 1, 1), device)
        scores = torch.rand(is_host.shape, device=device) * is_host
        centre = scores.flatten(1).argmax(1)[:, None, None]
        step = 2 / (self._size * random.draw_uniform(*SCALE_RANGE))
        rows = (torch.arange(height, device=device)[:, None] - centre // width) * step
        columns = (torch.arange(width, device=device) - centre % width) * step
        angle = random.draw_uniform(-math.pi, math.pi)
        cosine, sine = angle.cos(), angle.sin()
        return torch.stack([rows * sine + columns * cosine, rows * cosine - columns * sine], -1)
