"""Batches as a function of the step index.

A seed therefore fixes a run, a resumed run continues it, and the number of workers has no effect.
"""

from collections.abc import Iterator
from typing import Any, Protocol

from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader

# nnU-Net's keys: "data", "target" (a list with deep supervision) and "keys" (the case names).
Batch = dict[str, Any]
# nnU-Net's label for padding, and for voxels outside the non-zero mask.
OUTSIDE_LABEL = -1


class Sampler(Protocol):
    def sample_batch(self, step: int) -> Batch:
        """Return the batch for ``step``, which counts from 0 across all epochs."""


def stream_batches(
    sampler: Sampler, steps: range, worker_count: int, pin_memory: bool
) -> Iterator[Batch]:
    """Return the batches of ``steps`` in order. The workers exit when the iterator is deleted."""
    indices: Any = steps
    loader: DataLoader[Any] = DataLoader(
        indices,
        batch_size=None,
        collate_fn=sampler.sample_batch,  # type: ignore[arg-type]
        num_workers=worker_count,
        pin_memory=pin_memory,
        prefetch_factor=1 if worker_count else None,
        worker_init_fn=_limit_threads,
    )
    return iter(loader)


def _limit_threads(worker_index: int) -> None:
    threadpool_limits(1)
