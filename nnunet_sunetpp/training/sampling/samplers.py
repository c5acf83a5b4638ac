"""Samplers on nnU-Net's CPU loader: random patches, and shuffled passes over the slices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset

from nnunet_sunetpp.training.sampling import Batch


@dataclass
class RandomSampler:
    """nnU-Net's random sampling, with a seed for each rank and step."""

    loader: nnUNetDataLoader
    seed: Sequence[int]
    global_rank: int = 0

    def sample_batch(self, step: int) -> Batch:
        # nnU-Net's sampling and augmentation draw from the global generators.
        entropy = np.random.SeedSequence([*self.seed, self.global_rank, step])
        numpy_seed, torch_seed = entropy.generate_state(2)
        np.random.seed(numpy_seed)
        torch.default_generator.manual_seed(int(torch_seed))
        with torch.no_grad():
            return self._load_batch(step)

    def _load_batch(self, step: int) -> Batch:
        return self.loader.generate_train_batch()


@dataclass(kw_only=True)
class SlicePassSampler(RandomSampler):
    """Shuffled passes over ``slices``, which is what both papers call epochs.

    The ``world_size`` ranks split each batch of ``batch_size``. The last batch of a pass is filled
    from its start. With ``period``, the same batches repeat after that many steps.
    """

    slices: Sequence[tuple[str, int]]
    batch_size: int
    world_size: int = 1
    period: int | None = None

    @property
    def batches_per_pass(self) -> int:
        return -(-len(self.slices) // self.batch_size)

    def sample_batch(self, step: int) -> Batch:
        return super().sample_batch(step % self.period if self.period else step)

    def _load_batch(self, step: int) -> Batch:
        pass_index, batch_index = divmod(step, self.batches_per_pass)
        order = _draw_permutation(len(self.slices), (*self.seed, pass_index))
        rank_shard = np.arange(self.global_rank, self.batch_size, self.world_size)
        indices = order.take(batch_index * self.batch_size + rank_shard, mode="wrap")
        return self.loader.load_batch([self.slices[index] for index in indices])


@lru_cache(maxsize=2)
def _draw_permutation(count: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def list_slices(
    dataset: nnUNetBaseDataset, get_weight: Callable[[np.ndarray], int] = lambda mask: 1
) -> list[tuple[str, int]]:
    """Return each (case, slice index) as many times as ``get_weight`` returns for its mask."""
    slices = []
    for case in dataset.identifiers:
        labels = dataset.load_case(case)[1]
        for index in range(labels.shape[1]):
            # nnU-Net marks the outside of the body with −1.
            slices += [(case, index)] * int(get_weight(np.maximum(labels[0, index], 0)))
    return slices
