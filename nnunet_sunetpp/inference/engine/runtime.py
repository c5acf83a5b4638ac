"""The engine's interface to an array library, with NumPy as the default implementation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from nnunet_sunetpp.inference.engine.resampling import resize_axis

# A NumPy array or a torch tensor. The engine uses only their common API.
Array = Any
# Maps a batch of tiles to their logits, in float32.
Network = Callable[[Array], Array]


class Runtime:
    xp: Any = np
    device: Any = "cpu"
    # Small enough for one layer's activations to fit in the CPU cache.
    batch_voxels = 512 * 512
    # A larger image is preprocessed a few slices at a time, between the network's batches.
    preprocessed_voxels: float = 2**25

    def enter_inference_mode(self) -> AbstractContextManager:
        return nullcontext()

    def to_numpy(self, array: Array) -> np.ndarray:
        return array

    def resize_bilinear(self, planes: Array, size: Sequence[int]) -> Array:
        return resize_axis(resize_axis(planes, -2, size[0], 1), -1, size[1], 1)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def free_memory(self) -> None:
        """Called after running out of memory, before a smaller batch is tried."""
