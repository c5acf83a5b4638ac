"""Finds lesions as 6-connected components, and matches those of two masks by IoU."""

import math
from dataclasses import dataclass
from typing import Literal

import cc3d
import numpy as np

SIZE_CLASSES = ("under 10 mm", "10 to 20 mm", "20 mm and over")
_SIZE_BOUNDS_MM = (10, 20)


@dataclass(frozen=True)
class Lesions:
    """One entry for each lesion. ``best_iou`` is with any one lesion of the other mask."""

    voxels: np.ndarray
    best_iou: np.ndarray


def find_lesions(
    mask: np.ndarray, connectivity: Literal[6, 26] = 6
) -> tuple[np.ndarray, np.ndarray]:
    """Return the component map of ``mask``, numbered from 1, and each component's voxel count."""
    component_map = cc3d.connected_components(np.ascontiguousarray(mask), connectivity=connectivity)
    return component_map, np.bincount(component_map[mask])[1:]


def match_lesions(reference: np.ndarray, prediction: np.ndarray) -> tuple[Lesions, Lesions]:
    (reference_map, reference_sizes), (prediction_map, prediction_sizes) = map(
        find_lesions, (reference, prediction)
    )
    intersection = reference & prediction
    pair_codes = (
        reference_map[intersection].astype(np.int64) * (len(prediction_sizes) + 1)
        + prediction_map[intersection]
    )
    pairs, overlap = np.unique(pair_codes, return_counts=True)
    reference_indices, prediction_indices = (
        np.array(np.divmod(pairs, len(prediction_sizes) + 1)) - 1
    )
    iou = overlap / (
        reference_sizes[reference_indices] + prediction_sizes[prediction_indices] - overlap
    )
    return _build_lesions(reference_sizes, reference_indices, iou), _build_lesions(
        prediction_sizes, prediction_indices, iou
    )


def _build_lesions(voxels: np.ndarray, indices: np.ndarray, iou: np.ndarray) -> Lesions:
    best_iou = np.zeros(len(voxels))
    np.maximum.at(best_iou, indices, iou)
    return Lesions(voxels, best_iou)


def compute_equivalent_diameter_mm(size: np.ndarray, is_2d: bool = False) -> np.ndarray:
    """The diameter of a ball of ``size`` mm³, or with ``is_2d`` of a disk of ``size`` mm²."""
    return np.sqrt(4 / math.pi * size) if is_2d else np.cbrt(6 / math.pi * size)


def classify_size(diameter_mm: np.ndarray) -> np.ndarray:
    """Return the index into ``SIZE_CLASSES`` of each value of ``diameter_mm``."""
    return np.digitize(diameter_mm, _SIZE_BOUNDS_MM)
