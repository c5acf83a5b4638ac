"""Estimates the memory of a training step by tracing it on the meta device."""

import math
import weakref
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# nnU-Net's planner allows 8 GB for a batch of 12 at 85 million feature-map values a sample.
FEATURE_MAP_VALUES_PER_GB = 12 * 85_000_000 / 8

# Its 512×512 U-Net, which that rule was made for, holds this many values at the peak of a step
# for each value that the planner counts. tests/networks/test_memory.py checks the ratio.
PEAK_PER_FEATURE_MAP_VALUE = 2.47

# The losses keep a few float32 copies of the logits, each worth two half-precision values.
_LOSS_VALUES_PER_LOGIT = 8

# Large enough that weights and their gradients are negligible relative to the activations.
_TRACED_BATCH_SIZE = 4096


class _PeakMemoryTracker(TorchDispatchMode):
    """Tracks the total size of all live tensors, in float32 elements."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes() // 4
                    weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def estimate_peak_elements(network: nn.Module, channels: int, patch_size: Sequence[int]) -> int:
    """Return the peak element count per sample, over a forward and a backward pass."""
    traced = deepcopy(network).to("meta").train()
    with torch.enable_grad(), _PeakMemoryTracker() as tracker:
        outputs = tree_leaves(
            traced(torch.empty(_TRACED_BATCH_SIZE, channels, *patch_size, device="meta"))
        )
        torch.stack([output.mean() for output in outputs]).sum().backward()
    loss_values = _LOSS_VALUES_PER_LOGIT * sum(output.numel() for output in outputs)
    return math.ceil((tracker.peak + loss_values) / _TRACED_BATCH_SIZE)
