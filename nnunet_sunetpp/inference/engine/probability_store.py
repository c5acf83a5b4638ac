"""Stores a scan's probabilities in a binary stream, to bound memory use."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from nnunet_sunetpp.imaging.geometry import find_bounding_box
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.runner import ProbabilityChunk
from nnunet_sunetpp.inference.engine.tiling import split_into_blocks

# Differences from pure background up to this value may be rounded to zero.
_TOLERANCE = 1e-5
_DTYPE = np.dtype(np.float32)


class ProbabilityStore:
    """The mean probabilities of ``model_count`` models, on an array of ``shape``.

    For each chunk and class, ``stream`` stores the difference from pure background, within the box
    where it exceeds ``_TOLERANCE``. Voxels outside all chunks are background.
    """

    def __init__(
        self, stream: IO[bytes], shape: Sequence[int], labels: Labels, model_count: int = 1
    ) -> None:
        self.shape, self._stream, self._model_count = tuple(shape), stream, model_count
        self._background = np.zeros(labels.num_segmentation_heads, _DTYPE)
        self._background[0] = not labels.has_regions
        # For each class, the first corner, the shape and the stream offset of each box
        self._boxes: list[list[tuple[np.ndarray, tuple[int, ...], int]]] = [
            [] for _ in self._background
        ]
        self._slice_axis: int | None = None

    def add_chunk(self, chunk: ProbabilityChunk) -> ProbabilityChunk:
        """Store ``chunk`` and return it, for use in ``map``."""
        if self._slice_axis is None:
            self._slice_axis = int(np.divide(chunk.probabilities.shape[1:], self.shape).argmin())
        for head, probabilities in enumerate(chunk.probabilities):
            difference = probabilities - self._background[head]
            if box := find_bounding_box(np.abs(difference) > _TOLERANCE):
                corner = np.array(
                    [a.start + b.start for a, b in zip(chunk.window, box, strict=True)]
                )
                values = np.ascontiguousarray(difference[box], _DTYPE)
                self._boxes[head].append((corner, values.shape, self._stream.seek(0, io.SEEK_END)))
                self._stream.write(values.data)
        return chunk

    def read_slab(self, head: int, axis: int, span: slice) -> np.ndarray:
        """Return the probabilities of class ``head`` in the slices ``span`` along ``axis``."""
        shape = [span.stop - span.start if k == axis else n for k, n in enumerate(self.shape)]
        slab = np.zeros(shape, _DTYPE)
        for corner, size, offset in self._boxes[head]:
            start, stop = max(corner[axis], span.start), min(corner[axis] + size[axis], span.stop)
            if start < stop:
                self._stream.seek(offset)
                content = self._stream.read(math.prod(size) * _DTYPE.itemsize)
                target, source = list(map(slice, corner, corner + size)), [slice(None)] * 3
                target[axis] = slice(start - span.start, stop - span.start)
                source[axis] = slice(start - corner[axis], stop - corner[axis])
                slab[tuple(target)] += np.frombuffer(content, _DTYPE).reshape(size)[tuple(source)]
        slab /= self._model_count
        slab += self._background[head]
        return slab

    def close(self) -> None:
        self._stream.close()

    def generate_chunks(self) -> Iterator[ProbabilityChunk]:
        """Cover the array, in blocks along the axis on which the first model ran."""
        axis, heads = self._slice_axis or 0, range(len(self._background))
        values_per_slice = len(heads) * math.prod(self.shape) // self.shape[axis]
        for span in split_into_blocks(0, self.shape[axis], values_per_slice):
            window = tuple(span if k == axis else slice(0, n) for k, n in enumerate(self.shape))
            yield ProbabilityChunk(
                window, np.stack([self.read_slab(head, axis, span) for head in heads])
            )


@dataclass(frozen=True)
class ProbabilityMap:
    """One class of ``store``. Iterating gives its slices, and ``np.asarray`` the whole array."""

    store: ProbabilityStore
    head: int
    dtype = _DTYPE

    def __iter__(self) -> Iterator[np.ndarray]:
        depth, *plane = self.store.shape
        for span in split_into_blocks(0, depth, math.prod(plane)):
            yield from self.store.read_slab(self.head, 0, span)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        return self.store.read_slab(self.head, 0, slice(0, self.store.shape[0]))
