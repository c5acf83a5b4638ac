"""Reads patches from the pool at fractional coordinates."""

from itertools import product

import torch
from torch import Tensor

from nnunet_sunetpp.training.resident.pool import PoolBuffers
from nnunet_sunetpp.training.sampling import OUTSIDE_LABEL


def read_patches(
    buffers: PoolBuffers, stack_indices: Tensor, is_reversed: Tensor, rows: Tensor, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """Interpolate stacks bilinearly. Outside a slice, pixels are 0 and labels ``OUTSIDE_LABEL``.

    Args:
        buffers: The pool.
        stack_indices: The stack of each patch.
        is_reversed: Shape ``(batch, 1)``. Whether a patch gets its slices in reverse order.
        rows: Source coordinates, with shape ``(batch, height, width)``.
        columns: As ``rows``.

    Returns:
        The images as ``(batch, channels, slices, height, width)``, and the labels as ``(batch,
        slices, height, width)``. A pixel gets the label with the largest interpolation weight.
    """
    offsets = buffers.stack_offsets[stack_indices]
    offsets = torch.where(is_reversed, offsets.flip(1), offsets)[:, :, None, None]
    height, width = buffers.stack_shapes[stack_indices][:, :, None, None, None].unbind(1)
    rows, columns = rows[:, None], columns[:, None]
    terms, votes = [], []
    for row, column in product(*((axis.floor(), axis.floor() + 1) for axis in (rows, columns))):
        weight = (1 - (rows - row).abs()) * (1 - (columns - column).abs())
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        indices = offsets + (row.long() * width + column.long()) * is_inside
        terms.append(buffers.image[:, indices] * (weight * is_inside))
        votes.append((torch.where(is_inside, buffers.labels[indices], OUTSIDE_LABEL), weight))
    # The last corner can win only if its weight alone exceeds the others' scores.
    labels, best_score = votes.pop()
    last_vote = labels, best_score
    for candidate, _ in votes:
        scores = [(other == candidate) * weight for other, weight in (*votes, last_vote)]
        score = sum(scores[1:], scores[0])
        labels = torch.where(score > best_score, candidate, labels)
        best_score = torch.maximum(score, best_score)
    return sum(terms[1:], terms[0]).transpose(0, 1), labels
