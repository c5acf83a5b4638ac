"""Computes the distances between two masks' surfaces once, for all distance metrics."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from nnunet_sunetpp.evaluation.compaction import CompactPair


@dataclass(frozen=True)
class SurfaceDistances:
    """From each surface voxel of one mask to the nearest of the other, in both directions."""

    from_reference_mm: np.ndarray
    from_prediction_mm: np.ndarray

    @property
    def pooled_mm(self) -> np.ndarray:
        return np.concatenate([self.from_reference_mm, self.from_prediction_mm])

    def compute_hd95_mm(self) -> float:
        directions = (self.from_reference_mm, self.from_prediction_mm)
        return max(float(np.percentile(distances, 95)) for distances in directions)

    def compute_msd_mm(self) -> float:
        return float(self.pooled_mm.mean())

    def compute_nsd(self, tolerance_mm: float) -> float:
        # Headers round the spacing, so a distance equal to tolerance_mm needs a relative margin.
        return float(np.mean(self.pooled_mm <= tolerance_mm * (1 + 1e-6)))


def find_surface_voxels(
    pair: CompactPair, shape: Sequence[int], ignored: np.ndarray | None
) -> list[np.ndarray]:
    """For the reference and the prediction, the flat indices in ``pair`` of the surface voxels.

    A surface voxel has a face on annotated background or on the image border. The border does not
    count along an axis of length 1 in ``shape``, or along a line that crosses ``ignored`` voxels.
    ``shape`` and ``ignored`` are those of the image before compaction.
    """
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    surfaces = []
    for mask in (pair.reference, pair.prediction):
        voxels = np.flatnonzero(_find_boundary(mask, axes))
        if ignored is not None:
            voxels = voxels[_has_annotated_face(mask, voxels, pair.plane_indices, axes, ignored)]
        surfaces.append(voxels)
    return surfaces


def compute_surface_distances(
    pair: CompactPair, voxels: Sequence[np.ndarray], spacing_mm: Sequence[float]
) -> SurfaceDistances:
    """``voxels`` comes from ``find_surface_voxels``. Neither surface may be empty."""
    points_mm = []
    for flat_indices in voxels:
        indices = zip(
            pair.plane_indices, np.unravel_index(flat_indices, pair.reference.shape), strict=True
        )
        points_mm.append(np.column_stack([planes[index] for planes, index in indices]) * spacing_mm)
    distances_mm = []
    for source, target in ((0, 1), (1, 0)):
        is_unshared = ~np.isin(voxels[source], voxels[target], assume_unique=True)
        distances_mm.append(np.zeros(len(is_unshared)))
        tree = KDTree(points_mm[target], leafsize=32, balanced_tree=False, compact_nodes=False)
        distances_mm[source][is_unshared] = tree.query(points_mm[source][is_unshared], workers=-1)[
            0
        ]
    return SurfaceDistances(*distances_mm)


def compute_added_path_length_mm(
    pair: CompactPair, pixel_mm: Mapping[int, float], ignored: np.ndarray | None
) -> float:
    """The length of the reference's outline that the prediction's outline lacks, in all slices.

    ``pixel_mm`` maps the two in-plane axes to their spacing. An outline follows the pixel edges,
    and an edge is shared if both masks lie on its same side. An edge to an ignored voxel is none.
    """
    length_mm = 0.0
    for axis, edge_axis in itertools.permutations(pixel_mm):
        reference_steps, prediction_steps = (
            np.diff(mask.view(np.int8), axis=axis, prepend=np.int8(0), append=np.int8(0))
            for mask in (pair.reference, pair.prediction)
        )
        is_added = (reference_steps != prediction_steps) & (reference_steps != 0)
        edge_count = np.count_nonzero(is_added)
        if ignored is not None:
            inside_index, steps = list(np.nonzero(is_added)), reference_steps[is_added]
            inside_index[axis] = inside_index[axis] - (steps < 0)
            index = [planes[i] for planes, i in zip(pair.plane_indices, inside_index, strict=True)]
            index[axis] = (index[axis] - steps).clip(0, ignored.shape[axis] - 1)
            edge_count -= np.count_nonzero(ignored[tuple(index)])
        length_mm += float(edge_count * pixel_mm[edge_axis])
    return length_mm


def _find_boundary(mask: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The voxels of ``mask`` with a face on the background or the array's edge, along ``axes``."""
    inner = mask.copy()
    for axis in axes:
        along, source = np.moveaxis(inner, axis, 0), np.moveaxis(mask, axis, 0)
        along[1:] &= source[:-1]
        along[:-1] &= source[1:]
        along[0] = along[-1] = False
    inner ^= mask
    return inner


def _has_annotated_face(
    mask: np.ndarray,
    voxels: np.ndarray,
    plane_indices: Sequence[np.ndarray],
    axes: Sequence[int],
    ignored: np.ndarray,
) -> np.ndarray:
    """For each index in ``voxels``, whether a face is on annotated background or the border."""
    compact_index = list(np.unravel_index(voxels, mask.shape))
    image_index = [
        planes[index] for planes, index in zip(plane_indices, compact_index, strict=True)
    ]
    has_face = np.zeros(len(voxels), bool)
    for axis, step in itertools.product(axes, (-1, 1)):
        in_mask, in_image = list(compact_index), list(image_index)
        in_mask[axis] = (compact_index[axis] + step).clip(0, mask.shape[axis] - 1)
        in_image[axis] = (image_index[axis] + step).clip(0, ignored.shape[axis] - 1)
        # A neighbour in a plane that compaction dropped is outside the mask.
        is_in_mask = mask[tuple(in_mask)] & (plane_indices[axis][in_mask[axis]] == in_image[axis])
        has_face |= ~is_in_mask & ~ignored[tuple(in_image)]
        if (is_on_border := in_image[axis] == image_index[axis]).any():
            line_index = tuple(image_index[:axis] + image_index[axis + 1 :])
            has_face |= is_on_border & ~np.asarray(ignored.any(axis))[line_index]
    return has_face
