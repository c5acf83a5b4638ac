"""Draws training batches from the pool, without leaving the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor
from torch.nn import functional

from nnunet_sunetpp.training.marginal import UNANNOTATED_KEY
from nnunet_sunetpp.training.resident.augmentation import (
    Augmentation,
    RandomValues,
    augment_intensities,
    draw_offsets,
)
from nnunet_sunetpp.training.resident.lesion_bank import LesionBank
from nnunet_sunetpp.training.resident.patches import read_patches
from nnunet_sunetpp.training.resident.pool import ANCHORS_PER_CASE, SlicePool
from nnunet_sunetpp.training.sampling import OUTSIDE_LABEL, Batch


@dataclass(frozen=True)
class TargetSpec:
    """The form of nnU-Net's targets.

    Attributes:
        regions: The label values of each map, with the ignore label last. None gives label values.
        scales: With deep supervision, the scale of each target along both axes.
    """

    regions: Sequence[Sequence[int]] | None = None
    scales: Sequence[Sequence[float]] | None = None

    @classmethod
    def from_labels(cls, labels: LabelManager, scales: Sequence[Sequence[float]] | None) -> Self:
        if not labels.has_regions:
            return cls(None, scales)
        ignored = [labels.ignore_label] if labels.has_ignore_label else []
        return cls([np.ravel(r).tolist() for r in (*labels.foreground_regions, *ignored)], scales)


@dataclass
class ResidentSampler:
    """Batches in the form of nnU-Net's loader, as a function of the seed and the step.

    Attributes:
        foreground_count: The number of patches in a batch that are centred on a foreground voxel.
        masked_channels: For each channel, whether it is 0 outside the case's non-zero mask.
        unannotated: With partial cases, the flags of ``PartialCases`` for ``pool.identifiers``.
        replay_graph: If set, it replaces ``draw_batch``, and each batch overwrites the last.
    """

    pool: SlicePool
    batch_size: int
    foreground_count: int
    masked_channels: Sequence[bool]
    augmentation: Augmentation = Augmentation()
    target_spec: TargetSpec = TargetSpec()
    lesion_bank: LesionBank | None = None
    unannotated: Tensor | None = None
    replay_graph: Callable[[], Batch] | None = None

    def sample_batch(self, step: int) -> Batch:
        self.prepare_step(step)
        return (self.replay_graph or self.draw_batch)()

    def prepare_step(self, step: int) -> None:
        """Do the host's part of a step: refill the pool if that is due, and seed the generator."""
        self.pool.prepare_step(step)
        seed = int(np.random.SeedSequence([*self.pool.spec.seed, step]).generate_state(1)[0])
        device = self.pool.buffers.image.device
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    @torch.no_grad()
    def draw_batch(self) -> Batch:
        """Do the device's part of a step. A CUDA graph can capture it."""
        buffers, augmentation, batch_size = self.pool.buffers, self.augmentation, self.batch_size
        device = buffers.image.device
        cases = torch.randint(len(buffers.anchors), (batch_size,), device=device)
        kinds = (torch.arange(batch_size, device=device) < self.foreground_count).long()
        indices = torch.randint(ANCHORS_PER_CASE, (batch_size,), device=device)
        stack_indices, *centres = buffers.anchors[cases, kinds, indices].unbind(1)
        offsets = draw_offsets(augmentation, batch_size, self.pool.spec.patch_size, device)
        rows, columns = (c[:, None, None] + o for c, o in zip(centres, offsets, strict=True))
        is_reversed = RandomValues((batch_size, 1), device).draw_flag(augmentation.slice_reversal)
        stacks, labels = read_patches(buffers, stack_indices, is_reversed, rows, columns)
        if self.lesion_bank:
            stacks, labels = self.lesion_bank.paste_lesions(stacks, labels)
        channels = zip(
            augment_intensities(augmentation, stacks).unbind(1), self.masked_channels, strict=True
        )
        data = torch.cat([x * (labels != OUTSIDE_LABEL) if mask else x for x, mask in channels], 1)
        middle = labels[:, labels.shape[1] // 2, None].clamp_min(0)
        batch = {"data": data, "target": self._build_target(middle)}
        if self.unannotated is not None:
            batch[UNANNOTATED_KEY] = self.unannotated[buffers.case_indices[cases]]
        return batch

    def _build_target(self, labels: Tensor) -> Tensor | list[Tensor]:
        if self.target_spec.scales is None:
            return self._encode_regions(labels)
        height, width = labels.shape[2:]
        sizes = [(round(height * y), round(width * x)) for y, x in self.target_spec.scales]
        resized = (
            functional.interpolate(labels.float(), size, mode="nearest-exact").to(labels.dtype)
            for size in sizes
        )
        return list(map(self._encode_regions, resized))

    def _encode_regions(self, labels: Tensor) -> Tensor:
        if (regions := self.target_spec.regions) is None:
            return labels
        maps = (torch.stack([labels == value for value in region]).any(0) for region in regions)
        return torch.cat(list(maps), 1)
