"""The CPU loaders, which read and augment stacks of slices from nnU-Net's preprocessed files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch.utils.data import default_collate, get_worker_info

from nnunet_sunetpp.nnunet_compat import sample_patch_origin
from nnunet_sunetpp.slice_stacking import compute_neighbour_indices
from nnunet_sunetpp.training.pasting import LesionPaster
from nnunet_sunetpp.training.sampling import OUTSIDE_LABEL, Batch
from nnunet_sunetpp.training.sampling.augmentation import (
    adapt_transforms_to_stacks,
    has_per_slice_masking,
)
from nnunet_sunetpp.training.sampling.cases import CaseCache, StackWindow
from nnunet_sunetpp.training.sampling.spatial import AffineReader


class SlabLoader(nnUNetDataLoader):
    """nnU-Net's 2D sampling, with each chosen slice's neighbours as further channels."""

    has_ignore: bool

    def __init__(self, *args: Any, slices: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.slices = slices
        self.samples_annotated = self.has_ignore
        self.masks_each_slice = has_per_slice_masking(self.transforms)
        self.cases = CaseCache(self._data)
        self.paster: LesionPaster | None = None
        first, *others = self.transforms.transforms
        self.reader = AffineReader(first) if AffineReader.can_replace(first) else None
        self.remaining_transforms = ComposeTransforms(others) if self.reader else self.transforms

    def generate_train_batch(self) -> Batch:
        return self.load_batch([(case, None) for case in self.get_indices()])

    def load_batch(self, choices: Sequence[tuple[str, int | None]]) -> Batch:
        """Load one sample for each (case, slice index). For ``None``, nnU-Net samples the slice."""
        data, targets = None, []
        for sample_index, (case, slice_index) in enumerate(choices):
            sample = self._read_augmented_sample(
                *self._choose_windows(sample_index, case, slice_index)
            )
            if data is None:
                data = _allocate_batch((len(choices), *sample["image"].shape))
            # Copy immediately, so that the next sample reuses this one's memory.
            data[sample_index] = sample["image"]
            targets.append(sample["segmentation"])
        keys = [case for case, _ in choices]
        return {"data": data, "target": default_collate(targets), "keys": keys}

    def _choose_windows(
        self, sample_index: int, case: str, slice_index: int | None
    ) -> tuple[StackWindow, StackWindow]:
        image, labels, locations = self.cases.open(case)
        # nnU-Net would centre the window on a voxel of some other slice, and cut this one.
        self.has_ignore = self.samples_annotated and slice_index is None
        on_foreground = slice_index is None and self.get_do_oversample(sample_index)
        lower = sample_patch_origin(self, case, image.shape[1:], on_foreground, locations)
        centre = int(lower[0]) if slice_index is None else slice_index
        indices = compute_neighbour_indices(centre, image.shape[1], self.slices).tolist()
        label_indices = indices if self.masks_each_slice or self.paster else [centre]
        window = np.array(lower[1:], int), np.array(self.patch_size[1:], int)
        return (
            StackWindow(image, indices, *window, 0, np.float32),
            StackWindow(labels, label_indices, *window, OUTSIDE_LABEL, np.int16),
        )

    def _read_augmented_sample(self, image: StackWindow, labels: StackWindow) -> dict[str, Any]:
        arrays = (
            self.reader(image, labels) if self.reader else (image.read_all(), labels.read_all())
        )
        if self.paster:
            self.paster(*arrays)
            if not self.masks_each_slice:
                arrays = arrays[0], arrays[1][[self.slices // 2]]
        pixels, segmentation = map(torch.from_numpy, arrays)
        return self.remaining_transforms(image=pixels, segmentation=segmentation)


def _allocate_batch(shape: tuple[int, ...]) -> torch.Tensor:
    if get_worker_info() is None:
        # NumPy requests huge pages, which avoids most page faults.
        return torch.from_numpy(np.empty(shape, np.float32))
    # Allocate in shared memory, to avoid a copy when the worker sends the batch.
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * torch.float32.itemsize)
    return torch.empty(0, dtype=torch.float32).set_(storage).view(shape)


@dataclass(frozen=True)
class LoaderFactory:
    """``batch_size`` and ``foreground_fraction`` are those of this rank."""

    patch_size: Sequence[int]
    slice_count: int
    batch_size: int
    label_manager: LabelManager
    foreground_fraction: float
    probabilistic_oversampling: bool
    has_partial_cases: bool = False

    def build_loader(
        self,
        dataset: nnUNetBaseDataset,
        transforms: ComposeTransforms,
        read_size: Sequence[int] | None = None,
        pad_sides: Sequence[int] | None = None,
    ) -> nnUNetDataLoader:
        """``read_size`` is the size before the spatial transform, by default ``patch_size``."""
        sizes = (self.patch_size if read_size is None else read_size, self.patch_size)
        arguments = (dataset, self.batch_size, *sizes, self.label_manager)
        options = {
            "oversample_foreground_percent": self.foreground_fraction,
            "probabilistic_oversampling": self.probabilistic_oversampling,
            "pad_sides": pad_sides,
            "transforms": adapt_transforms_to_stacks(transforms, self.slice_count),
        }
        loader = (
            nnUNetDataLoader(*arguments, **options)
            if len(self.patch_size) == 3
            else SlabLoader(*arguments, slices=self.slice_count, **options)
        )
        if self.has_partial_cases:  # The marginal loss also learns from their ignored voxels.
            loader.has_ignore = loader.samples_annotated = False
        return loader
