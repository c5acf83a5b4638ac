"""Accumulates the agreement between folds and mirrors during the prediction of one scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

# It must be odd, so that every size has a sample that mirroring maps onto itself.
_STEP = 3
# Lower probabilities count as zero. Otherwise a large background would dominate the sums.
_MIN_PROBABILITY = 0.05


def get_sample_index(size: Sequence[int]) -> tuple[EllipsisType | slice, ...]:
    """Every third voxel along the last axes. A mirrored tile gives the mirrored sample."""
    return (..., *(slice((length - 1) * (_STEP + 1) // 2 % _STEP, None, _STEP) for length in size))


@dataclass
class EnsembleVotes:
    """``heads`` maps the values of each label or region to its output channel index."""

    heads: Mapping[frozenset[int], int]
    has_regions: bool

    def __post_init__(self) -> None:
        # For each head, the numerator and the denominator of a Dice score.
        self._votes = np.zeros((2, len(self.heads)))
        self._probabilities = np.zeros((2, len(self.heads)))

    def add_votes(self, votes: np.ndarray, voters: int) -> None:
        """``votes`` is ``(tiles, heads, ...)``: how many of the ``voters`` chose each head.

        A voter is one fold on one mirror image. It chooses the head with the highest logit, or
        with regions, every head whose logit is positive.
        """
        for index, head in enumerate(self.heads.values()):
            head_votes = votes[:, head]
            vote_counts = head_votes[head_votes > 0].astype(float)
            self._votes[:, index] += (
                (vote_counts * (vote_counts - 1)).sum(),
                vote_counts.sum() * (voters - 1),
            )

    def add_probabilities(self, probabilities: np.ndarray) -> None:
        """``probabilities`` is ``(heads, z, y, x)``, for any part of the scan."""
        sample = probabilities[
            (slice(None), *(_get_subsampling_slice(n) for n in probabilities.shape[1:]))
        ]
        for index, head in enumerate(self.heads.values()):
            values = sample[head][sample[head] > _MIN_PROBABILITY].astype(float)
            self._probabilities[:, index] += np.square(values).sum(), values.sum()

    def compute_pairwise_dice(self) -> dict[frozenset[int], float]:
        """The Dice score between two voters, pooled over all pairs. One voter alone has none."""
        return self._compute_ratios(self._votes)

    def compute_expected_dice(self) -> dict[frozenset[int], float]:
        """The Dice score to expect between two masks that are drawn from the probabilities."""
        return self._compute_ratios(self._probabilities)

    def _compute_ratios(self, sums: np.ndarray) -> dict[frozenset[int], float]:
        """Labels with a zero denominator are omitted."""
        pairs = zip(self.heads, *sums.tolist(), strict=True)
        return {
            values: numerator / denominator
            for values, numerator, denominator in pairs
            if denominator
        }


def _get_subsampling_slice(length: int) -> slice:
    """A short axis is not subsampled, since its length depends on the chunk boundaries."""
    return slice(None, None, _STEP if length > 64 else 1)
