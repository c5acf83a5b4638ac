"""Computes the scores of one label in one case, in 2D for a single slice and otherwise in 3D."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnunet_sunetpp.evaluation.candidates import Detections
from nnunet_sunetpp.evaluation.compaction import compact_masks
from nnunet_sunetpp.evaluation.lesions import Lesions, compute_equivalent_diameter_mm, match_lesions
from nnunet_sunetpp.evaluation.surface import (
    compute_added_path_length_mm,
    compute_surface_distances,
    find_surface_voxels,
)
from nnunet_sunetpp.imaging.dummy_spacing import is_dummy_spacing


def select_measurable_spacing(
    shape: Sequence[int], spacing_mm: Sequence[float] | None
) -> dict[int, float]:
    """Map each axis that has an extent to its spacing: two axes for one slice, otherwise three.

    The result is empty if ``spacing_mm`` is ``None``, or has a dummy value between slices.

    >>> select_measurable_spacing((1, 20, 20), (999, 0.5, 0.5))
    {1: 0.5, 2: 0.5}
    """
    if spacing_mm is None:
        return {}
    is_2d = list(shape).count(1) == 1
    spacing = {axis: mm for axis, mm in enumerate(spacing_mm) if not is_2d or shape[axis] > 1}
    return {} if is_dummy_spacing(max(spacing.values()), min(spacing.values())) else spacing


DEFAULT_TOLERANCE_MM = 2.0
SCORE_NAMES = ("dice", "ppv", "sensitivity", "hd95_mm", "msd_mm", "nsd")


def _create_empty_lesions() -> Lesions:
    return Lesions(np.zeros(0, int), np.zeros(0))


@dataclass(frozen=True)
class Scores:
    """A score is NaN where the reference is empty, and one in mm where the spacing is unknown.

    An empty prediction gets the worst value of each, so missing more never improves a mean.
    There are ``detections`` only where the predicted lesions have confidences.
    A 2D image has ``pixel_mm2``, and its ``voxel_mm3`` is NaN.
    Without ``is_annotated``, the reference has no contour of the label, and nothing is measured.
    """

    voxel_mm3: float
    reference: Lesions = field(default_factory=_create_empty_lesions)
    prediction: Lesions = field(default_factory=_create_empty_lesions)
    shared_voxels: int = 0
    hd95_mm: float = math.nan
    msd_mm: float = math.nan
    nsd: float = math.nan
    detections: Detections | None = None
    pixel_mm2: float = math.nan
    is_annotated: bool = True
    apl_mm: float = math.nan

    def compute_diameters_mm(self, lesions: Lesions) -> np.ndarray:
        is_2d = not math.isnan(self.pixel_mm2)
        element_size = self.pixel_mm2 if is_2d else self.voxel_mm3
        return compute_equivalent_diameter_mm(lesions.voxels * element_size, is_2d)

    @property
    def reference_voxels(self) -> int:
        return int(self.reference.voxels.sum())

    @property
    def prediction_voxels(self) -> int:
        return int(self.prediction.voxels.sum())

    @property
    def dice(self) -> float:
        return self._divide_overlap_by((self.reference_voxels + self.prediction_voxels) / 2)

    @property
    def ppv(self) -> float:
        return self._divide_overlap_by(max(self.prediction_voxels, 1))

    @property
    def sensitivity(self) -> float:
        return self._divide_overlap_by(self.reference_voxels)

    def _divide_overlap_by(self, denominator: float) -> float:
        return self.shared_voxels / denominator if self.reference_voxels else math.nan


def score_masks(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing_mm: Sequence[float] | None,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
    ignored: np.ndarray | None = None,
    slice_axis: int = 0,
) -> Scores:
    """Score two 3D masks of one shape. ``spacing_mm`` is in the arrays' order, or unknown.

    A single slice is scored in its plane. Voxels where ``ignored`` is true belong to neither mask,
    and the border with them is no surface. A reference without a surface has no distances.
    The added path length, ``apl_mm``, is measured in the slices along ``slice_axis``.

    >>> reference, prediction = np.zeros((2, 9, 9, 9), bool)
    >>> reference[4, 4, 2], prediction[4, 4, 6] = True, True
    >>> scores = score_masks(reference, prediction, (3, 1, 0.5))
    >>> scores.dice, scores.hd95_mm
    (0.0, 2.0)
    """
    if reference.ndim != 3 or reference.shape != prediction.shape:
        raise ValueError(
            "Both masks must be 3D arrays of the same shape, but their shapes are "
            f"{reference.shape} and {prediction.shape}."
        )
    spacing = select_measurable_spacing(reference.shape, spacing_mm)
    element_size = math.prod(spacing.values())
    scores = Scores(
        voxel_mm3=element_size if len(spacing) == 3 else math.nan,
        pixel_mm2=element_size if len(spacing) == 2 else math.nan,
    )
    masks = [mask.astype(bool, copy=False) for mask in (reference, prediction)]
    pair = compact_masks(*(masks if ignored is None else [mask & ~ignored for mask in masks]))
    if not pair.reference.size:
        return scores
    expected, predicted = match_lesions(pair.reference, pair.prediction)
    shared_voxels = int(np.count_nonzero(pair.reference & pair.prediction))
    scores = replace(scores, reference=expected, prediction=predicted, shared_voxels=shared_voxels)
    if not spacing or not len(expected.voxels):
        return scores
    surfaces = find_surface_voxels(pair, reference.shape, ignored)
    if not len(surfaces[0]):
        return scores
    pixel_mm = {axis: mm for axis, mm in spacing.items() if len(spacing) == 2 or axis != slice_axis}
    scores = replace(scores, apl_mm=compute_added_path_length_mm(pair, pixel_mm, ignored))
    step_mm = [spacing.get(axis, 0.0) for axis in range(3)]
    if not len(surfaces[1]):
        diagonal_mm = float(np.linalg.norm(np.multiply(reference.shape, step_mm)))
        return replace(scores, hd95_mm=diagonal_mm, msd_mm=diagonal_mm, nsd=0.0)
    distances = compute_surface_distances(pair, surfaces, step_mm)
    nsd = distances.compute_nsd(tolerance_mm)
    return replace(
        scores, hd95_mm=distances.compute_hd95_mm(), msd_mm=distances.compute_msd_mm(), nsd=nsd
    )
