"""nnU-Net's rotation and scaling of a 2D patch, with parameters sampled before reading.

nnU-Net reads a window of up to 2.8 times the patch area, and only crops its centre in two of three
samples. With the parameters known in advance, only the required pixels are read.
"""

import copy

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from torch.nn.functional import grid_sample

from nnunet_sunetpp.training.sampling.cases import StackWindow

_SUPPORTED_OPTIONS: dict[str, list[object]] = {
    "random_crop": [False],
    "p_elastic_deform": [0],
    "align_corners": [False],
    "mode_image": ["bilinear"],
    "padding_mode_image": ["zeros"],
    "mode_seg": ["bilinear"],
    "border_mode_seg": ["zeros", "constant"],
    "seg_tiebreak": ["nearest"],
}


class AffineReader:
    """Reproduces the output of ``transform`` on the full windows, for the same random state."""

    def __init__(self, transform: SpatialTransform) -> None:
        self.patch = np.array(transform.patch_size)
        self.outside_label = (
            transform.padding_value_seg if transform.border_mode_seg == "constant" else 0
        )
        # get_parameters builds a grid of patch_size, which is much faster to build here.
        self.parameter_sampler = copy.copy(transform)
        self.parameter_sampler.patch_size = (1, 1)

    @staticmethod
    def can_replace(transform: BasicTransform) -> bool:
        return type(transform) is SpatialTransform and all(
            getattr(transform, name) in values for name, values in _SUPPORTED_OPTIONS.items()
        )

    def __call__(self, image: StackWindow, labels: StackWindow) -> tuple[np.ndarray, np.ndarray]:
        affine = self.parameter_sampler.get_parameters(image=torch.empty(0, *image.shape))["affine"]
        if affine is None:
            start = image.shape // 2 - self.patch // 2
            return image.read(start, start + self.patch), labels.read(start, start + self.patch)

        centre = (image.shape - 1) / 2
        half_extent = np.abs(affine) @ (self.patch - 1) / 2
        start = np.maximum(np.floor(centre - half_extent).astype(int), 0)
        stop = np.minimum(np.ceil(centre + half_extent).astype(int) + 1, image.shape)
        if labels.padding == self.outside_label:  # Then sampling pads as the window would.
            first, end = image.get_volume_bounds()
            start, stop = start.clip(first, end - 1), stop.clip(first + 1, end)
        grid = _build_sampling_grid(affine, self.patch, centre - start, stop - start)
        return (
            _sample_planes(image.read(start, stop), grid, "bilinear"),
            _sample_labels(labels.read(start, stop), grid, self.outside_label),
        )


def _build_sampling_grid(
    affine: np.ndarray, patch: np.ndarray, centre: np.ndarray, source: np.ndarray
) -> np.ndarray:
    """Each patch pixel's column and row in the source, which spans −1 to 1: ``(2, *patch)``."""
    rows, columns = (np.arange(edge) - (edge - 1) / 2 for edge in patch)
    row_terms = (np.outer(rows, affine[:, 0]) + centre + 0.5) * 2 / source - 1
    column_terms = np.outer(columns, affine[:, 1]) * 2 / source
    row_terms, column_terms = (
        np.ascontiguousarray(part.T[::-1], np.float32) for part in (row_terms, column_terms)
    )
    return row_terms[:, :, None] + column_terms[:, None, :]


def _sample_planes(planes: np.ndarray, grid: np.ndarray, mode: str) -> np.ndarray:
    points = torch.from_numpy(grid).permute(1, 2, 0)
    sampled = grid_sample(torch.from_numpy(planes)[None], points[None], mode, align_corners=False)
    return sampled[0].numpy()


def _sample_labels(labels: np.ndarray, grid: np.ndarray, outside_label: int) -> np.ndarray:
    """Return the label with the largest bilinear weight at each point of ``grid``.

    That is the nearest pixel's label, except at label boundaries. Weights are computed only there,
    whereas nnU-Net interpolates a full map for every label.
    """
    channels, height, width = labels.shape
    padded = np.full((channels, height + 2, width + 2), outside_label, labels.dtype)
    padded[:, 1:-1, 1:-1] = labels
    # grid_sample pads with zeros, so outside_label is temporarily shifted to zero.
    marked = np.subtract(labels, outside_label, dtype=np.float32)
    marked[_find_boundary_pixels(padded)] = np.nan
    nearest = _sample_planes(marked, grid, "nearest")
    boundary_indices = np.flatnonzero(np.isnan(nearest))
    nearest.flat[boundary_indices] = 0
    result = nearest.astype(labels.dtype) + outside_label

    channel, point = np.divmod(boundary_indices, grid[0].size)
    column, row = (grid.reshape(2, -1)[:, point] + 1) * [[width / 2], [height / 2]] + 0.5
    result.flat[boundary_indices] = _select_max_weight_label(padded, channel, row, column)
    return result


def _find_boundary_pixels(padded: np.ndarray) -> np.ndarray:
    """For each pixel inside the one-pixel frame, whether its 3×3 neighbourhood is mixed."""
    middle = padded[:, :, 1:-1]
    mixed_row = (middle != padded[:, :, :-2]) | (middle != padded[:, :, 2:])
    mixed_column = (middle[:, 1:-1] != middle[:, :-2]) | (middle[:, 1:-1] != middle[:, 2:])
    return mixed_column | mixed_row[:, :-2] | mixed_row[:, 1:-1] | mixed_row[:, 2:]


def _select_max_weight_label(
    labels: np.ndarray, channel: np.ndarray, row: np.ndarray, column: np.ndarray
) -> np.ndarray:
    (rows, row_weights), (columns, column_weights) = (
        _find_two_nearest(row),
        _find_two_nearest(column),
    )
    corners = labels[channel, rows[:, None], columns].reshape(4, -1)
    weights = (row_weights[:, None] * column_weights).reshape(4, -1)
    scores = ((corners[:, None] == corners) * weights).sum(axis=1)
    # The nearest pixel comes first, and so wins a tie.
    return corners[scores.argmax(axis=0), np.arange(len(channel))]


def _find_two_nearest(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    nearest = position.round()
    offset = position - nearest
    pixels = np.array([nearest, nearest + np.sign(offset)], int)
    return pixels, np.array([1 - abs(offset), abs(offset)])
