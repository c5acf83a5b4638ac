"""The optimisers and learning-rate schedules of the papers and of the tuned recipe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

_WARM_UP_FRACTION = 0.05
# Checkpoints store this key in the optimiser's parameter groups.
_LR_MULTIPLIER_KEY = "share"


class Schedule(Protocol):
    """nnU-Net saves no scheduler state, and passes the epoch instead."""

    def step(self, epoch: float, /) -> None: ...


@dataclass
class StepSchedule:
    """Divides the learning rate by 10 at each of the epochs ``milestones``."""

    optimizer: Optimizer
    initial_lr: float
    milestones: Sequence[float]

    def step(self, epoch: float) -> None:
        drop_count = sum(epoch >= milestone for milestone in self.milestones)
        for group in self.optimizer.param_groups:
            group["lr"] = self.initial_lr / 10**drop_count


@dataclass
class WarmUpSchedule:
    """nnU-Net's polynomial decay after a linear warm-up, for an optimiser from ``build_adamw``."""

    optimizer: Optimizer
    initial_lr: float
    epoch_count: int

    def step(self, epoch: float) -> None:
        elapsed = min(epoch / self.epoch_count, 1)
        lr = self.initial_lr * min(1, 0.01 + elapsed / _WARM_UP_FRACTION) * (1 - elapsed) ** 0.9
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group[_LR_MULTIPLIER_KEY]


def restore_state_layout(optimizer: Optimizer) -> None:
    """Give each state tensor the strides of its parameter, which a fused optimiser assumes.

    A safetensors checkpoint holds contiguous tensors, but our convolutions are channels-last.
    """
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.ndim and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def build_adamw(
    network: nn.Module, lr: float, weight_decay: float, get_lr_multiplier: Callable[[str], float]
) -> AdamW:
    """Return a fused AdamW. ``get_lr_multiplier`` is called with each parameter's name."""
    by_multiplier: dict[float, list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        by_multiplier.setdefault(get_lr_multiplier(name), []).append(parameter)
    groups = [
        {"params": by_multiplier[multiplier], _LR_MULTIPLIER_KEY: multiplier}
        for multiplier in sorted(by_multiplier, reverse=True)
    ]
    return AdamW(groups, lr, weight_decay=weight_decay, fused=True)
