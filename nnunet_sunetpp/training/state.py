"""The objects that training changes, which are what a checkpoint holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn


def unwrap_module(module: Any) -> Any:
    """Return the network or loss inside ``DistributedDataParallel`` and ``torch.compile``."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    return getattr(module, "_orig_mod", module)


def map_tensors(function: Callable[[Tensor], Tensor], tensors: Any) -> Any:
    """Apply ``function`` to one tensor, or to each tensor of a deep supervision list."""
    return function(tensors) if isinstance(tensors, Tensor) else list(map(function, tensors))


@dataclass
class EpochProgress:
    """The finished steps of the current epoch, and the seconds that they took.

    ``losses`` has one entry for each step. The newest may still be tensors on the device.
    """

    losses: list[Any] = field(default_factory=list)
    seconds: float = 0.0

    def read_losses(self) -> list[float]:
        """Move the pending losses to the host, in one transfer."""
        if pending := [i for i, loss in enumerate(self.losses) if not isinstance(loss, float)]:
            tensors = [torch.as_tensor(self.losses[index]).reshape(()) for index in pending]
            for index, loss in zip(pending, torch.stack(tensors).tolist(), strict=True):
                self.losses[index] = float(loss)
        return self.losses

    def to_json(self) -> dict[str, Any]:
        return {"losses": list(self.read_losses()), "seconds": self.seconds}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(losses=list(stored["losses"]), seconds=stored["seconds"])


@dataclass(frozen=True)
class TrainingState:
    """``grad_scaler`` is ``None`` unless the network computes in float16."""

    network: nn.Module
    optimizer: torch.optim.Optimizer
    grad_scaler: torch.GradScaler | None = None

    def get_checkpoint_entries(self) -> dict[str, Any]:
        """Return the state dictionaries under nnU-Net's keys. Tensors are not copied."""
        return {
            "network_weights": unwrap_module(self.network).state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler and self.grad_scaler.state_dict(),
        }
