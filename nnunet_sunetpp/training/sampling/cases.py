"""Reads parts of preprocessed cases. Opening a case costs as much as a read, so it is cached."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset, nnUNetDatasetBlosc2

from nnunet_sunetpp.nnunet_compat import open_case

Case = tuple[Any, Any, Mapping[Any, Any]]
_MEMORY_BUDGET = 128 * 2**20
# About what blosc2 holds for a case's two arrays once it has read from them.
_BUFFER_BYTES = 2**18


class CaseCache:
    """Caches the first cases that are opened, within the memory budget and the open file limit.

    Cases are sampled uniformly, so eviction would not raise the hit rate.
    """

    def __init__(self, dataset: nnUNetBaseDataset) -> None:
        self.dataset = dataset
        self.cached_cases: dict[str, Case] = {}
        self.remaining_bytes = _MEMORY_BUDGET
        # A case holds two files, and one process may run both the training and validation loader.
        self.capacity = os.sysconf("SC_OPEN_MAX") // 8 if hasattr(os, "sysconf") else 0
        if not isinstance(dataset, nnUNetDatasetBlosc2):  # The others may load whole volumes.
            self.capacity = 0

    def open(self, identifier: str) -> Case:
        """Return the case's image, labels and foreground locations."""
        if identifier in self.cached_cases:
            return self.cached_cases[identifier]
        image, labels, locations, size = open_case(self.dataset, identifier)
        size += _BUFFER_BYTES
        if len(self.cached_cases) < self.capacity and size <= self.remaining_bytes:
            self.cached_cases[identifier] = image, labels, locations
            self.remaining_bytes -= size
        return image, labels, locations


@dataclass
class StackWindow:
    """The slices ``indices`` of ``volume``, from the pixel ``origin`` on, over ``shape`` pixels.

    Where the window reaches past the volume it holds ``padding``.
    """

    volume: Any
    indices: list[int]
    origin: np.ndarray
    shape: np.ndarray
    padding: int
    dtype: type

    def read(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """``(channels × slices, *(stop − start))``, with both counted from the origin."""
        first, last = min(self.indices), max(self.indices)
        box = [[first, last + 1], *np.stack([self.origin + start, self.origin + stop], 1).tolist()]
        slab = crop_and_pad_nd(self.volume, box, self.padding, cast_cropped_to=self.dtype)
        if self.indices != list(range(first, last + 1)):
            slab = np.take(slab, np.subtract(self.indices, first), axis=1)
        # Transforms work in place, and an unpacked case gives a read-only view of its file.
        return np.require(slab, requirements=["C", "W", "E"]).reshape(-1, *slab.shape[2:])

    def read_all(self) -> np.ndarray:
        return self.read(np.zeros_like(self.shape), self.shape)

    def get_volume_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return -self.origin, self.volume.shape[2:] - self.origin
