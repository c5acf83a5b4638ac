"""Assembles a label map from the probability chunks of one or several models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnunet_sunetpp.imaging.geometry import Grid
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.probability_store import ProbabilityMap
from nnunet_sunetpp.inference.engine.runner import ProbabilityChunk
from nnunet_sunetpp.inference.review.agreement import EnsembleVotes


@dataclass
class Segmentation:
    """A label map, with optional probabilities.

    ``confidence`` is the probability of each labelled voxel's label. ``probabilities`` has a map
    for each foreground label or region.
    """

    labels: np.ndarray
    confidence: np.ndarray | None = None
    probabilities: dict[frozenset[int], ProbabilityMap] = field(default_factory=dict)
    ensemble_votes: EnsembleVotes | None = None


def assemble_segmentation(
    chunks: Iterable[ProbabilityChunk],
    shape: Sequence[int],
    labels: Labels,
    confidence: bool = False,
    threshold: float | None = None,
    ensemble_votes: EnsembleVotes | None = None,
) -> Segmentation:
    values = [*labels.all_labels, *(labels.regions_class_order or ())]
    result = Segmentation(
        np.zeros(shape, np.min_scalar_type(max(values))),
        np.zeros(shape, np.float16) if confidence else None,
    )
    for chunk in chunks:
        if ensemble_votes:
            ensemble_votes.add_probabilities(chunk.probabilities)
        _insert_chunk(result, chunk, labels, threshold)
        del chunk  # Free it before the next chunk is computed.
    return result


def _insert_chunk(
    result: Segmentation, chunk: ProbabilityChunk, labels: Labels, threshold: float | None
) -> None:
    chunk_labels = _select_labels(chunk.probabilities, labels, threshold)
    if not chunk_labels.any():  # Zeros that are never written take no memory.
        return
    result.labels[chunk.window] = chunk_labels
    if result.confidence is None:
        return
    order = labels.regions_class_order if labels.has_regions else labels.all_labels
    for head, value in enumerate(order):
        if value and (label_mask := chunk_labels == value).any():
            result.confidence[chunk.window][label_mask] = chunk.probabilities[head][label_mask]


def _select_labels(
    probabilities: np.ndarray, labels: Labels, threshold: float | None
) -> np.ndarray:
    if threshold is None:
        return labels.convert_probabilities_to_segmentation(probabilities)
    if labels.has_regions:  # Regions overlap, so later ones overwrite earlier ones.
        above_threshold = (probabilities >= threshold).astype(np.float32)
        return labels.convert_probabilities_to_segmentation(above_threshold)
    foreground = probabilities[1:]
    return np.where(foreground.max(0) >= threshold, foreground.argmax(0) + 1, 0)


def get_foreground_heads(labels: Labels) -> dict[frozenset[int], int]:
    """Map the values of each foreground label or region to its output channel index."""
    if not labels.has_regions:
        return {frozenset([value]): value for value in labels.foreground_labels}
    regions = (frozenset(np.ravel(region).tolist()) - {0} for region in labels.foreground_regions)
    return {values: head for head, values in enumerate(regions)}


def reorient_chunk(chunk: ProbabilityChunk, grid: Grid, orientation: str) -> ProbabilityChunk:
    """Return a view of ``chunk``, which is on ``grid``, reoriented to ``orientation``."""
    xyz_order, signs = grid.compute_reorientation(orientation)
    order = [2 - axis for axis in reversed(xyz_order)]
    flipped_axes = np.flatnonzero(signs[::-1] < 0).tolist()
    window = [
        slice(length - span.stop, length - span.start) if axis in flipped_axes else span
        for axis, (span, length) in enumerate(zip(chunk.window, grid.shape, strict=True))
    ]
    probabilities = np.flip(chunk.probabilities, tuple(axis + 1 for axis in flipped_axes))
    return ProbabilityChunk(
        tuple(window[axis] for axis in order),
        probabilities.transpose(0, *(axis + 1 for axis in order)),
    )


def split_into_slice_chunks(probabilities: np.ndarray) -> Iterable[ProbabilityChunk]:
    """Yield one chunk per slice, since argmax of a volume allocates eight bytes per voxel."""
    for z in range(probabilities.shape[1]):
        yield ProbabilityChunk((slice(z, z + 1),), probabilities[:, z : z + 1])
