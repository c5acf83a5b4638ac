"""The collective operations of distributed training. In a single process they do nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class ProcessGroup:
    """This process's position in the job. All ranks must call each method in the same order."""

    device: torch.device
    global_rank: int = 0
    world_size: int = 1

    def compute_mean(self, values: Tensor) -> Tensor:
        """Average ``values`` over the ranks, without a transfer to the host."""
        if self.world_size > 1:
            distributed.all_reduce(values := values / self.world_size)
        return values

    def is_set_on_any_rank(self, flag: bool) -> bool:
        if self.world_size == 1:
            return flag
        return bool(self.compute_mean(torch.tensor(float(flag), device=self.device)))

    def broadcast_value(self, value: float) -> float:
        """Return the ``value`` of rank 0."""
        if self.world_size == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64, device=self.device)
        distributed.broadcast(shared, 0)
        return shared.item()

    def wait_for_all_ranks(self) -> None:
        if self.world_size > 1:
            distributed.barrier()
