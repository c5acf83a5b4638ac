"""nnU-Net's sliding window, with its tiles, mirrors and folds run in batches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.engine.runtime import Array, Network, Runtime
from nnunet_sunetpp.inference.review.agreement import EnsembleVotes, get_sample_index

# Logits pass through the engine in blocks of at most this many values, or else of one slice.
MAX_BLOCK_VALUES = 2**24
_TILE_STEP = 0.5
_SIGMA_SCALE = 1 / 8

# An Ellipsis, and then a slice for each spatial axis
Window = tuple[Any, ...]


def count_block_slices(values_per_slice: int) -> int:
    """``values_per_slice`` is the number of voxels in a slice times the number of classes."""
    return max(1, MAX_BLOCK_VALUES // values_per_slice)


def split_into_blocks(start: int, stop: int, values_per_slice: int) -> Iterator[slice]:
    step = count_block_slices(values_per_slice)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def split_into_tiles(
    samples: Array, patch_size: Sequence[int], xp: Any
) -> tuple[Array, Window, list[Window]]:
    """Return ``samples`` padded to ``patch_size``, the unpadded window, and the tile windows."""
    sample_size = tuple(samples.shape[2:])
    size = tuple(map(max, sample_size, patch_size))
    starts = ((padded - length) // 2 for padded, length in zip(size, sample_size, strict=True))
    inner: Window = (..., *(slice(a, a + n) for a, n in zip(starts, sample_size, strict=True)))
    padded = samples
    if size != sample_size:
        padded = xp.zeros((*samples.shape[:2], *size), dtype=samples.dtype, device=samples.device)
        padded[inner] = samples
    tiles = itertools.product(*map(_compute_tile_spans, size, patch_size))
    return padded, inner, [(..., *tile) for tile in tiles]


def _compute_tile_spans(length: int, tile_length: int) -> list[slice]:
    steps = math.ceil((length - tile_length) / (tile_length * _TILE_STEP))
    starts = (round((length - tile_length) / (steps or 1) * k) for k in range(steps + 1))
    return [slice(start, start + tile_length) for start in starts]


def _shift_rows(accumulator: Array, offset: int) -> None:
    """Drop the first ``offset`` rows and append zeros, in place and without overlapping copies."""
    for start in range(offset, len(accumulator), offset):
        rows = accumulator[start : start + offset]
        accumulator[start - offset : start - offset + len(rows)] = rows
    accumulator[-offset:] = 0


@dataclass
class SlidingWindow:
    """The mean logits of ``networks`` over all mirrors, blended over overlapping tiles."""

    networks: Sequence[Network]
    patch_size: Sequence[int]
    mirror_axes: Sequence[int]
    runtime: Runtime

    def __post_init__(self) -> None:
        self.batch_size = max(1, self.runtime.batch_voxels // math.prod(self.patch_size))
        axes = [axis + 2 for axis in self.mirror_axes]
        self.flips = [f for n in range(len(axes) + 1) for f in itertools.combinations(axes, n)]

    @property
    def samples_per_batch(self) -> int:
        return max(1, self.batch_size // len(self.flips))

    def __call__(self, samples: Array, ensemble_votes: EnsembleVotes | None = None) -> Array:
        """Map ``(N, channels, *size)`` to ``(N, classes, *size)``, on the samples' own device."""
        blocks = list(self.generate_blocks(samples, ensemble_votes))
        return blocks[0] if len(blocks) == 1 else self.runtime.xp.concatenate(blocks, 2)

    def generate_blocks(
        self, samples: Array, ensemble_votes: EnsembleVotes | None = None
    ) -> Iterator[Array]:
        """Yield the logits in consecutive blocks along the first spatial axis.

        Only one row of tiles is accumulated at a time. No context stays open across a ``yield``.
        """
        xp, device = self.runtime.xp, samples.device
        padded, (_, rows, *columns), tiles = split_into_tiles(samples, self.patch_size, xp)
        if len(tiles) == 1:
            with self.runtime.enter_inference_mode():
                logits = self._average_over_mirrors(padded, ensemble_votes)
            yield logits[(..., rows, *columns)]
            return
        depth, weight = self.patch_size[0], xp.asarray(self._tile_weight, device=device)
        size = (depth, *padded.shape[3:])
        weights = xp.zeros(size, dtype=weight.dtype, device=device)
        total: Array = None
        starts = sorted({tile[1].start for tile in tiles})
        for start, stop in itertools.pairwise([*starts, padded.shape[2]]):
            with self.runtime.enter_inference_mode():
                for tile in (tile for tile in tiles if tile[1].start == start):
                    logits = self._average_over_mirrors(padded[tile], ensemble_votes)
                    if total is None:  # The first output gives the class count.
                        shape = (*logits.shape[:2], *size)
                        total = xp.zeros(shape, dtype=logits.dtype, device=device)
                    logits *= weight
                    total[(..., *tile[2:])] += logits
                    weights[(..., *tile[2:])] += weight
            first, last = max(rows.start, start) - start, min(rows.stop, stop) - start
            for block in split_into_blocks(first, last, math.prod(total.shape) // depth):
                yield total[(..., block, *columns)] / weights[(block, *columns)]
            with self.runtime.enter_inference_mode():
                for accumulator in (xp.moveaxis(total, 2, 0), weights):
                    _shift_rows(accumulator, stop - start)

    @cached_property
    def _tile_weight(self) -> np.ndarray:
        """A Gaussian around the tile's centre."""
        offsets = ((np.arange(n) - n // 2) / (n * _SIGMA_SCALE) for n in self.patch_size)
        gaussians = [np.exp(-0.5 * offset**2) for offset in offsets]
        return reduce(np.multiply.outer, gaussians).astype(np.float32)

    def _average_over_mirrors(self, tiles: Array, ensemble_votes: EnsembleVotes | None) -> Array:
        """Return the mean logits on the device of ``tiles``, one batch of flips at a time."""
        xp, tile_count, device = self.runtime.xp, len(tiles), tiles.device
        tiles = xp.asarray(tiles, device=self.runtime.device)
        flips_per_batch = max(1, self.batch_size // tile_count)
        has_regions = bool(ensemble_votes and ensemble_votes.has_regions)
        total: Array = None
        votes: Array = 0
        for first in range(0, len(self.flips), flips_per_batch):
            flips = self.flips[first : first + flips_per_batch]
            batch = xp.concatenate([xp.flip(tiles, axes) for axes in flips])
            logits, batch_votes = self._run_in_batches(batch, has_regions)
            for k, axes in enumerate(flips):
                span = slice(k * tile_count, (k + 1) * tile_count)
                votes = votes + xp.flip(batch_votes[span], axes)
                if total is None:
                    total = logits[span]
                else:
                    total += xp.flip(logits[span], axes)
            del logits
        voter_count = len(self.flips) * len(self.networks)
        if ensemble_votes:
            ensemble_votes.add_votes(self.runtime.to_numpy(votes), voter_count)
        total /= voter_count
        return xp.asarray(total, device=device)

    def _run_in_batches(self, tiles: Array, has_regions: bool) -> tuple[Array, Array]:
        while True:
            try:
                size = self.batch_size
                batches = (tiles[k : k + size] for k in range(0, len(tiles), size))
                logits, votes = zip(
                    *(self._sum_over_networks(b, has_regions) for b in batches), strict=True
                )
                if len(logits) == 1:
                    return logits[0], votes[0]
                return self.runtime.xp.concatenate(logits), self.runtime.xp.concatenate(votes)
            except (MemoryError, RuntimeError) as error:
                if not self.runtime.is_out_of_memory(error):
                    raise
                if min(self.batch_size, len(tiles)) == 1:
                    raise SunetppError(
                        f"Even one tile of {list(self.patch_size)} does not fit in the memory of "
                        f"{self.runtime.device}. Free some memory, or choose another --device."
                    ) from error
                self.batch_size = min(self.batch_size, len(tiles)) // 2
            self.runtime.free_memory()

    def _sum_over_networks(self, batch: Array, has_regions: bool) -> tuple[Array, Array]:
        """Return the summed logits, and each head's vote count on a subsample of the voxels."""
        total = self.networks[0](batch)
        votes = self._compute_votes(total, has_regions)
        for network in self.networks[1:]:
            total += (logits := network(batch))
            votes += self._compute_votes(logits, has_regions)
        return total, votes

    def _compute_votes(self, logits: Array, has_regions: bool) -> Array:
        xp = self.runtime.xp
        # Multiplying by 1 copies the strided view, which speeds up the next operations.
        sample = logits[get_sample_index(logits.shape[2:])] * 1
        votes = sample > 0 if has_regions else sample == xp.amax(sample, 1)[:, None]
        return xp.asarray(votes, dtype=xp.int16)
