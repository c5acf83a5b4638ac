"""Keeps the engine's arrays in torch, so that a GPU also mirrors, blends and resizes them."""

import math
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnunet_sunetpp.inference.engine.runtime import Runtime

# Only torch's GPU allocator raises OutOfMemoryError. The CPU allocator, cuBLAS and cuDNN raise
# RuntimeError with these messages. cuDNN finds no algorithm if no workspace fits.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|not enough memory|allocate|ALLOC(ATION)?_FAILED|STATUS_NOT_INITIALIZED"
    r"|unable to find (an engine|a valid cuDNN algorithm)",
    re.IGNORECASE,
)


class _AutotuningDisabler:
    """Disables ``cudnn.benchmark``, which would re-time the kernels for each new batch shape.

    The flag is global, so the last thread to exit restores it.
    """

    def __init__(self) -> None:
        self._lock, self._reference_count, self._previous_value = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._previous_value = torch.backends.cudnn.benchmark
                torch.backends.cudnn.benchmark = False
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                torch.backends.cudnn.benchmark = self._previous_value


_AUTOTUNING_DISABLER = _AutotuningDisabler()


class TorchRuntime(Runtime):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type != "cpu":
            # Use larger batches, and preprocess eagerly so that the GPU is never idle.
            self.batch_voxels, self.preprocessed_voxels = 16 * self.batch_voxels, math.inf

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        with torch.inference_mode(), _AUTOTUNING_DISABLER:
            yield

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def resize_bilinear(self, planes: Tensor, size: Sequence[int]) -> Tensor:
        return functional.interpolate(planes, tuple(size), mode="bilinear")

    def is_out_of_memory(self, error: Exception) -> bool:
        message_matches = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
        return isinstance(error, torch.OutOfMemoryError) or bool(message_matches)

    def free_memory(self) -> None:
        torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot allocate from torch's cache.
