"""Holds preprocessed slices in device memory, in buffers whose size and address never change."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nnunet_sunetpp.slice_stacking import PLANE_ORDERS, compute_neighbour_indices
from nnunet_sunetpp.training.step import raise_invalid_image_error

RANDOM_ANCHORS, FOREGROUND_ANCHORS = range(2)
ANCHORS_PER_CASE = 1024
# A streamed stack yields about this many patches before the next refill replaces it.
_PATCHES_PER_STACK = 8
_MIN_STACKS_PER_CASE = 3
_LABEL_TYPE = torch.int16


@dataclass(frozen=True)
class Case:
    """A preprocessed case. The arrays may be memory maps, and are read slice by slice.

    Attributes:
        image: Shape ``(channels, depth, height, width)``.
        labels: Shape ``(1, depth, height, width)``, with -1 outside the non-zero mask.
        foreground: For each class in the case, voxel indices of shape ``(count, 3)``.
        annotated: Voxel indices outside the ignore label, or None without that label.
    """

    image: Any
    labels: Any
    foreground: Sequence[np.ndarray]
    annotated: np.ndarray | None = None

    def select_plane(self, plane_index: int) -> Self:
        """Return a view whose slices lie in that plane of ``PLANE_ORDERS``."""
        order = list(PLANE_ORDERS[plane_index])
        return replace(
            self,
            image=_PermutedVolume(self.image, order),
            labels=_PermutedVolume(self.labels, order),
            foreground=[voxels[:, order] for voxels in self.foreground],
            annotated=None if self.annotated is None else self.annotated[:, order],
        )


@dataclass(frozen=True)
class _PermutedVolume:
    """Reads ``volume[channels, slices]`` as if the spatial axes were in ``order``."""

    volume: Any
    order: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.volume.shape[0], *(self.volume.shape[axis + 1] for axis in self.order)

    def __getitem__(self, key: tuple[slice, slice]) -> np.ndarray:
        slab = self.volume[(key[0], *[slice(None)] * self.order[0], key[1])]
        return np.transpose(slab, (0, *(axis + 1 for axis in self.order)))


class PoolBuffers(NamedTuple):
    """Slices of different sizes, concatenated, with the tables that address them.

    Attributes:
        image: Shape ``(channels, pixels)``.
        labels: Shape ``(pixels,)``.
        stack_offsets: For each stack, the index of the first pixel of each of its slices.
        stack_shapes: For each stack, its height and width.
        anchors: Shape ``(cases, 2, ANCHORS_PER_CASE, 3)``. Each anchor is a stack index, a row and
            a column. Axis 1 is ``RANDOM_ANCHORS`` or ``FOREGROUND_ANCHORS``.
        case_indices: For each case of ``anchors``, its index in ``SlicePool.identifiers``.
    """

    image: Tensor
    labels: Tensor
    stack_offsets: Tensor
    stack_shapes: Tensor
    anchors: Tensor
    case_indices: Tensor


@dataclass(frozen=True)
class PoolSpec:
    """``max_bytes`` limits the pixel buffers. ``batch_size`` sets the interval between refills.

    The pool holds each case once for each of the first ``plane_count`` planes.
    """

    patch_size: tuple[int, int]
    slice_count: int
    batch_size: int
    max_bytes: int
    seed: Sequence[int]
    image_type: torch.dtype = torch.float16
    max_overhang: float = 0.0
    plane_count: int = 1


class SlicePool:
    """All slices if they fit in ``spec.max_bytes``, and otherwise a sample that is refilled.

    Each fill of a streamed pool has equally many stacks from each of its cases, and the cases
    rotate in a fixed order. A fill depends only on its index, so a resumed run gets the same one.
    """

    def __init__(
        self,
        case_shapes: Mapping[str, Sequence[int]],
        open_case: Callable[[str], Case],
        spec: PoolSpec,
        device: torch.device,
    ) -> None:
        self._open_case, self.spec, self._device = open_case, spec, device
        identifiers = np.random.default_rng(spec.seed).permutation(sorted(case_shapes))
        self.identifiers = identifiers.repeat(spec.plane_count)
        views = product(case_shapes.values(), PLANE_ORDERS[: spec.plane_count])
        shapes = np.array([[s[0], *np.take(s[1:], order)] for s, order in views], np.int64)
        self._channel_count, self._case_count = int(shapes[0, 0]), len(shapes)
        pixel_bytes = self._channel_count * spec.image_type.itemsize + _LABEL_TYPE.itemsize
        self._pixel_count, self._stack_count = shapes[:, 1:].prod(1).sum(), shapes[:, 1].sum()
        self.is_streamed = bool(self._pixel_count * pixel_bytes > spec.max_bytes)
        if self.is_streamed:
            stack_pixels = spec.slice_count * shapes[:, 2:].prod(1).max()
            capacity = max(spec.max_bytes // (stack_pixels * pixel_bytes), _MIN_STACKS_PER_CASE)
            self._case_count = min(self._case_count, capacity // _MIN_STACKS_PER_CASE)
            self._stack_count = capacity - capacity % self._case_count
            self._pixel_count = self._stack_count * stack_pixels
        self.steps_per_fill = int(-(-self._stack_count * _PATCHES_PER_STACK // spec.batch_size))
        self._executor = ThreadPoolExecutor(1)
        self._next_fill: tuple[int, Future[PoolBuffers]] | None = None
        self._fill_index: int | None = None
        self.buffers = self._allocate_buffers(device=device)

    def prepare_step(self, step: int) -> None:
        """Make ``buffers`` hold the fill of ``step``, and start reading the following fill."""
        fill_index = step // self.steps_per_fill if self.is_streamed else 0
        if fill_index == self._fill_index:
            return
        if self._next_fill and self._next_fill[0] == fill_index:
            host_buffers = self._next_fill[1].result()
        else:
            host_buffers = self._executor.submit(self._read_fill, fill_index).result()
        for target, source in zip(self.buffers, host_buffers, strict=True):
            target.copy_(source, non_blocking=True)
        self._fill_index = fill_index
        if self.is_streamed:
            self._next_fill = fill_index + 1, self._executor.submit(self._read_fill, fill_index + 1)

    def _allocate_buffers(self, **options: Any) -> PoolBuffers:
        spec, pixel_count, stack_count = self.spec, int(self._pixel_count), int(self._stack_count)
        return PoolBuffers(
            torch.empty(self._channel_count, pixel_count, dtype=spec.image_type, **options),
            torch.empty(pixel_count, dtype=_LABEL_TYPE, **options),
            torch.zeros(stack_count, spec.slice_count, dtype=torch.int64, **options),
            torch.zeros(stack_count, 2, dtype=torch.int64, **options),
            torch.zeros(self._case_count, 2, ANCHORS_PER_CASE, 3, dtype=torch.int32, **options),
            torch.zeros(self._case_count, dtype=torch.int64, **options),
        )

    def _read_fill(self, fill_index: int) -> PoolBuffers:
        buffers = self._allocate_buffers(
            pin_memory=self.is_streamed and self._device.type == "cuda"
        )
        generator = np.random.default_rng([*self.spec.seed, fill_index])
        positions = fill_index * self._case_count + np.arange(self._case_count)
        buffers.case_indices[:] = torch.from_numpy(positions % len(self.identifiers))
        first_pixel = first_stack = 0
        for slot, identifier in enumerate(self.identifiers.take(positions, mode="wrap")):
            plane_index = positions[slot] % self.spec.plane_count
            case = self._open_case(str(identifier)).select_plane(plane_index)
            depth, height, width = case.image.shape[1:]
            anchors = self._draw_anchors(case, generator)
            centres, stack_indices = np.unique(anchors[..., 0], return_inverse=True)
            anchors[..., 0] = first_stack + stack_indices.reshape(anchors.shape[:2])
            neighbours = compute_neighbour_indices(centres, depth, self.spec.slice_count)
            slice_indices, slice_positions = np.unique(neighbours, return_inverse=True)
            offsets = first_pixel + slice_positions.reshape(neighbours.shape) * height * width
            stacks = slice(first_stack, first_stack + len(centres))
            buffers.stack_offsets[stacks] = torch.from_numpy(offsets)
            buffers.stack_shapes[stacks] = torch.tensor([height, width])
            buffers.anchors[slot] = torch.from_numpy(anchors)
            first_stack = stacks.stop
            first_pixel = _copy_slices(str(identifier), case, slice_indices, buffers, first_pixel)
        return buffers

    def _draw_anchors(self, case: Case, generator: np.random.Generator) -> np.ndarray:
        """Return patch centres as voxel indices, with shape ``(2, ANCHORS_PER_CASE, 3)``."""
        depth, *plane = case.image.shape[1:]
        patch_size = np.array(self.spec.patch_size)
        overhang = (self.spec.max_overhang * patch_size).astype(np.int64)
        low = np.minimum(patch_size, plane) // 2 - overhang
        high = low + np.maximum(plane - patch_size, 0) + 2 * overhang
        if case.annotated is not None and len(case.annotated):
            random_anchors = generator.choice(case.annotated, ANCHORS_PER_CASE)
        else:
            pixels = generator.integers(low, high, (ANCHORS_PER_CASE, 2), endpoint=True)
            slices = np.resize(generator.permutation(depth), ANCHORS_PER_CASE)
            random_anchors = np.column_stack([slices, pixels])
        count = -(-ANCHORS_PER_CASE // max(len(case.foreground), 1))
        by_class = [generator.choice(voxels, count) for voxels in case.foreground]
        foreground_anchors = generator.permutation(np.concatenate(by_class or [random_anchors]))
        anchors = [random_anchors, foreground_anchors[:ANCHORS_PER_CASE]]
        if self.is_streamed:
            stack_count = self._stack_count // self._case_count
            counts = stack_count - stack_count // 3, stack_count // 3
            anchors = list(map(_restrict_to_slices, anchors, counts))
        stacked = np.stack(anchors).astype(np.int32)
        # A patch that is moved back into the image still contains its voxel, and has less padding.
        stacked[..., 1:] = stacked[..., 1:].clip(low, high)
        return stacked


def _restrict_to_slices(anchors: np.ndarray, max_slice_count: int) -> np.ndarray:
    """Keep the slices of the first ``max_slice_count`` anchors, each with an equal weight."""
    selected = anchors[:max_slice_count, 0]
    count = -(-len(anchors) // len(selected))
    groups = [np.resize(anchors[anchors[:, 0] == index], (count, 3)) for index in selected]
    return np.stack(groups, axis=1).reshape(-1, 3)[: len(anchors)]


def _copy_slices(
    identifier: str, case: Case, slice_indices: np.ndarray, buffers: PoolBuffers, first_pixel: int
) -> int:
    """Copy each run of consecutive slices with one read, and return the next free pixel index."""
    for run in np.split(slice_indices, np.flatnonzero(np.diff(slice_indices) > 1) + 1):
        slices = slice(int(run[0]), int(run[-1]) + 1)
        image = torch.from_numpy(np.array(case.image[:, slices])).flatten(1)
        pixels = slice(first_pixel, first_pixel + image.shape[1])
        buffers.image[:, pixels] = image
        buffers.labels[pixels] = torch.from_numpy(np.array(case.labels[:, slices])).flatten()
        if not buffers.image[:, pixels].isfinite().all():
            raise_invalid_image_error([identifier])
        first_pixel = pixels.stop
    return first_pixel
