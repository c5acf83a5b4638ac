"""Runs a 2D network on a 3D patch, along each of the three axes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnunet_sunetpp.slice_stacking import PLANE_ORDERS, compute_neighbour_indices, get_plane_size


def average_over_planes(network: Callable[[Tensor], Tensor], slices: int, patch: Tensor) -> Tensor:
    """Map ``(B, modalities, D, H, W)`` to the mean logits of the three planes.

    All slices are padded to the size on which ``network`` trains, and form one batch.
    """
    height, width = get_plane_size(patch.shape[2:])
    permutations = [(0, 1, *(axis + 2 for axis in order)) for order in PLANE_ORDERS]
    stacks, windows = [], []
    for view in map(patch.permute, permutations):
        depth, rows, columns = view.shape[2:]
        indices = compute_neighbour_indices(np.arange(depth), depth, slices)
        stack = view[:, :, torch.tensor(indices, device=patch.device)].transpose(1, 2)
        top, left = (height - rows) // 2, (width - columns) // 2
        padding = (left, width - columns - left, top, height - rows - top)
        stacks.append(functional.pad(stack.flatten(2, 3).flatten(0, 1), padding))
        windows.append((..., slice(top, top + rows), slice(left, left + columns)))
    outputs = network(torch.cat(stacks)).split([len(stack) for stack in stacks])
    first, second, third = (
        logits[window].unflatten(0, (len(patch), -1)).transpose(1, 2).permute(permutation)
        for logits, window, permutation in zip(outputs, windows, permutations, strict=True)
    )
    return ((first + second + third) / 3).contiguous()
