"""Computes one model's probabilities for a scan, and buffers its logits block by block."""

import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.preprocessing import (
    LazyImage,
    Preprocessed,
    get_spacings,
    preprocess,
)
from nnunet_sunetpp.inference.engine.resampling import ResamplingReader, find_separate_axis
from nnunet_sunetpp.inference.engine.runtime import Array, Network, Runtime
from nnunet_sunetpp.inference.engine.tiling import (
    SlidingWindow,
    count_block_slices,
    split_into_blocks,
)
from nnunet_sunetpp.inference.options import Mode
from nnunet_sunetpp.inference.review.agreement import EnsembleVotes
from nnunet_sunetpp.slice_stacking import compute_neighbour_indices
from nnunet_sunetpp.storage.processing import Processing
from nnunet_sunetpp.utils.reporting import Progress

_SATURATED_LOGIT = 20.0


class LogitBuffer:
    """A volume of ``size`` that holds only the slices from the last requested start on.

    ``blocks`` yields, in ascending order, a first slice index and ``(classes, z, y, x)`` logits.
    A slice that it omits is background. The ``start`` of successive reads must not decrease.
    """

    def __init__(
        self, blocks: Iterator[tuple[int, np.ndarray]], size: Sequence[int], labels: Labels
    ) -> None:
        self.size, self.class_count = tuple(size), labels.num_segmentation_heads
        self._blocks, self._next_index = blocks, 0
        self._slices: dict[int, np.ndarray] = {}
        background = np.full((self.class_count, 1, 1), -_SATURATED_LOGIT, np.float32)
        if not labels.has_regions:
            background[0] = 0
        self._background = np.broadcast_to(background, (self.class_count, *size[1:]))

    def read(self, head: int, start: int, stop: int) -> np.ndarray:
        self._slices = {z: logits for z, logits in self._slices.items() if z >= start}
        while self._next_index < stop and (block := next(self._blocks, None)):
            first, logits = block
            self._slices.update(enumerate(logits.swapaxes(0, 1), first))
            self._next_index = first + logits.shape[1]
        return np.stack([self._slices.get(z, self._background)[head] for z in range(start, stop)])


# In fast mode, a slice with at least this foreground probability gets the full pass.
SCREENING_THRESHOLD = 0.1

# The index of a first slice, and the logits from that slice on
Block = tuple[int, Array]


@dataclass
class ProbabilityChunk:
    """``(classes, z, y, x)`` probabilities for the ``window`` of the scan's array."""

    window: tuple[slice, ...]
    probabilities: np.ndarray


class ModelRunner:
    """``networks`` are a model's folds, whose logits are averaged as nnU-Net does."""

    def __init__(
        self,
        processing: Processing,
        labels: Labels,
        networks: Sequence[Network],
        mirror_axes: Sequence[int],
        runtime: Runtime,
    ) -> None:
        self.processing, self.labels, self.runtime = processing, labels, runtime
        self._full_pass = SlidingWindow(networks, processing.patch_size, mirror_axes, runtime)
        self._screening_pass = SlidingWindow(networks[:1], processing.patch_size, (), runtime)
        self._is_3d = len(processing.patch_size) == 3
        # Serialises threads, since the networks have caches and one batch may fill the device.
        self._lock = threading.Lock()

    def preprocess(
        self, image: Iterable[np.ndarray], properties: Mapping[str, Any]
    ) -> Preprocessed:
        """``image`` has each channel as ``(z, y, x)``. ``properties`` must give the spacing."""
        max_eager_voxels = np.inf if self._is_3d else self.runtime.preprocessed_voxels
        return preprocess(list(image), properties, self.processing, max_eager_voxels)

    def generate_chunks(
        self,
        scan: Preprocessed,
        mode: Mode = "full",
        progress: Progress | None = None,
        ensemble_votes: EnsembleVotes | None = None,
    ) -> Iterator[ProbabilityChunk]:
        """Voxels outside all chunks are background. ``ensemble_votes`` accumulates the votes."""
        box = scan.properties["bbox_used_for_cropping"]
        shape = tuple(scan.properties["shape_after_cropping_and_before_resampling"])
        source_spacing, target_spacing = get_spacings(scan.properties, self.processing)
        if self._can_resize_slicewise(scan, shape, target_spacing, source_spacing):
            blocks = self._resize_slices(
                self._generate_slice_logits(scan, mode, progress, ensemble_votes), shape
            )
        else:
            source = self._generate_logits(scan, mode, progress, ensemble_votes)
            buffer = LogitBuffer(source, scan.image.shape[1:], self.labels)
            blocks = self._resample_logits(buffer, shape, target_spacing, source_spacing)
        # Unlike a loop variable, map holds no block while the next one is computed.
        return map(partial(self._make_chunk, box), blocks)

    def compute_probabilities(self, logits: Array) -> Array:
        """Apply softmax along axis 0, or the sigmoid for regions."""
        xp = self.runtime.xp
        if self.labels.has_regions:
            return 0.5 + 0.5 * xp.tanh(0.5 * logits)  # The sigmoid, in a form that cannot overflow
        odds = logits - xp.amax(logits, 0)
        xp.exp(odds, out=odds)
        odds /= odds.sum(0)
        return odds

    def compute_foreground_probability(self, probabilities: Array) -> Array:
        if self.labels.has_regions:
            return self.runtime.xp.amax(probabilities, 0)
        return 1 - probabilities[0]

    def generate_screening_probabilities(self, image: np.ndarray | LazyImage) -> Iterator[Array]:
        """Yield the probabilities of each slice, from the first fold without mirroring."""
        slice_mask = np.ones(image.shape[1], bool)
        for _, logits in self._predict_slices(self._screening_pass, image, slice_mask):
            yield from map(self.compute_probabilities, logits)

    def build_stacks(self, image: np.ndarray | LazyImage, centres: np.ndarray) -> Array:
        """Return the network's input for the slice indices ``centres`` of ``image``."""
        indices = compute_neighbour_indices(centres, image.shape[1], self.processing.slices)
        stacks = image[:, indices]
        on_device = self.runtime.xp.asarray(stacks, device=self.runtime.device)
        return on_device.swapaxes(0, 1).reshape(len(centres), -1, *image.shape[2:])

    def _can_resize_slicewise(
        self, scan: Preprocessed, shape: Sequence[int], *spacings: Sequence[float]
    ) -> bool:
        resampling = self.processing.logit_resampling
        is_bilinear = resampling.order == 1 and not self.processing.has_custom_logit_resampling
        keeps_slices = not self._is_3d and scan.image.shape[1] == shape[0]
        return (
            is_bilinear and keeps_slices and find_separate_axis(resampling, *spacings) in (None, 0)
        )

    def _resize_slices(self, blocks: Iterator[Block], shape: Sequence[int]) -> Iterator[Block]:
        """Resize ``(z, classes, y, x)`` blocks to the scan's plane, and put the classes first."""
        size = tuple(shape[1:])
        for first, logits in blocks:
            for span in split_into_blocks(0, len(logits), logits.shape[1] * math.prod(size)):
                yield first + span.start, self._resize_in_plane(logits[span], size).swapaxes(0, 1)
            del logits

    def _resize_in_plane(self, logits: Array, size: Sequence[int]) -> Array:
        return logits if logits.shape[2:] == size else self.runtime.resize_bilinear(logits, size)

    def _resample_logits(
        self, buffer: LogitBuffer, shape: Sequence[int], *spacings: Sequence[float]
    ) -> Iterator[Block]:
        """Yield the logits of ``buffer`` on the scan's grid of ``shape``."""
        resampling = self.processing.logit_resampling
        separate_axis = find_separate_axis(resampling, *spacings)
        heads = [
            ResamplingReader(partial(buffer.read, k), buffer.size, shape, resampling, separate_axis)
            for k in range(buffer.class_count)
        ]
        voxels_per_slice = max(math.prod(shape), math.prod(buffer.size)) // shape[0]
        for block in split_into_blocks(0, shape[0], len(heads) * voxels_per_slice):
            logits = np.empty((len(heads), block.stop - block.start, *shape[1:]), np.float32)
            for index, head in enumerate(heads):
                logits[index] = head(block.start, block.stop)
            yield block.start, self.runtime.xp.asarray(logits)

    def _make_chunk(self, crop_box: Sequence[Sequence[int]], block: Block) -> ProbabilityChunk:
        first, logits = block
        start = crop_box[0][0] + first
        box = [(start, start + logits.shape[1]), *crop_box[1:]]
        if not self.runtime.xp.isfinite(logits).all():
            raise SunetppError(
                "The network's output is not finite. Check that the scan's intensities are like "
                "those of the training scans. If they are, half precision has overflowed, so "
                "choose the precision float32."
            )
        backward = self.processing.transpose_backward
        probabilities = self.runtime.to_numpy(self.compute_probabilities(logits))
        return ProbabilityChunk(
            tuple(slice(*box[axis]) for axis in backward),
            probabilities.transpose(0, *(axis + 1 for axis in backward)),
        )

    def _generate_logits(
        self,
        scan: Preprocessed,
        mode: Mode,
        progress: Progress | None,
        ensemble_votes: EnsembleVotes | None,
    ) -> Iterator[Block]:
        """Yield NumPy blocks of ``(classes, z, y, x)`` on the network's grid."""
        if not self._is_3d:
            for first, logits in self._generate_slice_logits(scan, mode, progress, ensemble_votes):
                yield first, self.runtime.to_numpy(logits).swapaxes(0, 1)
            return
        # The volume stays on the CPU, and only its tiles go to a GPU.
        blocks = self._full_pass.generate_blocks(
            self.runtime.xp.asarray(scan.image)[None], ensemble_votes
        )
        first = 0
        while first < scan.image.shape[1]:
            with self._lock:
                logits = next(blocks)[0]
            yield first, self.runtime.to_numpy(logits)
            first += logits.shape[1]

    def _generate_slice_logits(
        self,
        scan: Preprocessed,
        mode: Mode,
        progress: Progress | None,
        ensemble_votes: EnsembleVotes | None,
    ) -> Iterator[Block]:
        image, slice_mask = scan.image, np.ones(scan.image.shape[1], bool)
        if mode == "fast" and len(self._full_pass.flips) * len(self._full_pass.networks) > 1:
            screened = self._predict_slices(self._screening_pass, image, slice_mask)
            is_candidate = np.concatenate([self._find_candidate_slices(x) for _, x in screened])
            slice_mask = np.convolve(is_candidate, np.ones(3))[1:-1] > 0  # Adds the neighbours.
        yield from self._predict_slices(
            self._full_pass, image, slice_mask, progress, ensemble_votes
        )

    def _find_candidate_slices(self, logits: Array) -> np.ndarray:
        peaks = [
            self.compute_foreground_probability(self.compute_probabilities(slice_logits)).max()
            for slice_logits in logits
        ]
        # The negated comparison also selects NaN, so that the full pass reports it.
        return ~(self.runtime.to_numpy(self.runtime.xp.stack(peaks)) < SCREENING_THRESHOLD)

    def _predict_slices(
        self,
        window: SlidingWindow,
        image: np.ndarray | LazyImage,
        slice_mask: np.ndarray,
        progress: Progress | None = None,
        ensemble_votes: EnsembleVotes | None = None,
    ) -> Iterator[Block]:
        runs = np.flatnonzero(np.diff(slice_mask, prepend=0, append=0)).reshape(-1, 2)
        values_per_slice = self.labels.num_segmentation_heads * math.prod(image.shape[2:])
        for start, stop in runs:
            while start < stop:
                count = min(window.samples_per_batch, count_block_slices(values_per_slice))
                centres = np.arange(start, min(start + count, stop))
                with self._lock:
                    logits = window(self.build_stacks(image, centres), ensemble_votes)
                start += len(centres)
                if progress:
                    progress("Slices", int(slice_mask[:start].sum()), int(slice_mask.sum()))
                yield int(centres[0]), logits
                del logits
