"""Extracts lesion candidates with confidences, and matches them to the reference's lesions.

The candidates are the mask's lesions and the subthreshold components of the probability map.
Without the latter, a conservative model's FROC curve would end early, and over-segmentation would
be rewarded.
"""

from dataclasses import dataclass

import numpy as np

from nnunet_sunetpp.evaluation.compaction import CompactPair, compact_masks
from nnunet_sunetpp.evaluation.lesions import compute_equivalent_diameter_mm, find_lesions
from nnunet_sunetpp.storage.peaks import Peaks

MIN_PROBABILITY = 0.1
MAX_SUBTHRESHOLD_CANDIDATE_COUNT = 200
MISSED = -1.0


@dataclass(frozen=True)
class Detections:
    """The matches of one label in one case.

    ``diameter_mm`` and ``found_at`` have an entry for each reference lesion. ``found_at`` is the
    highest confidence of its matching candidates, or ``MISSED``. ``false_at`` has the confidence of
    each false positive. A case without ``is_annotated`` has no entries, and counts in no rate.
    """

    diameter_mm: np.ndarray
    found_at: np.ndarray
    false_at: np.ndarray
    is_annotated: bool = True


def find_peaks(probability: np.ndarray, mask: np.ndarray) -> Peaks:
    """Return the peak of each lesion in ``mask``, and of each separate subthreshold component."""
    pair = compact_masks(probability >= MIN_PROBABILITY, mask)
    if not pair.reference.size:
        return Peaks(np.zeros((0, 3), int), np.zeros(0))
    values = np.where(pair.reference, probability[np.ix_(*pair.plane_indices)], 0).ravel()
    lesions, _ = find_lesions(pair.prediction)
    components, voxel_counts = find_lesions(pair.reference | pair.prediction)
    is_subthreshold = np.arange(len(voxel_counts) + 1) > 0
    is_subthreshold[components[pair.prediction]] = False
    subthreshold_peaks = _find_component_maxima(values, components * is_subthreshold[components])
    subthreshold_peaks = subthreshold_peaks[
        np.argsort(-values[subthreshold_peaks], kind="stable")[:MAX_SUBTHRESHOLD_CANDIDATE_COUNT]
    ]
    peak_indices = np.concatenate([_find_component_maxima(values, lesions), subthreshold_peaks])
    indices = zip(pair.plane_indices, np.unravel_index(peak_indices, lesions.shape), strict=True)
    return Peaks(
        np.column_stack([planes[i] for planes, i in indices]), values[peak_indices].astype(float)
    )


def _find_component_maxima(values: np.ndarray, component_map: np.ndarray) -> np.ndarray:
    """Return the flat index of the maximum of ``values`` in each connected component."""
    indices = np.flatnonzero(component_map)
    component_ids, component_values = component_map.ravel()[indices], values[indices]
    maxima = np.zeros(int(component_ids.max(initial=0)) + 1, component_values.dtype)
    np.maximum.at(maxima, component_ids, component_values)
    is_maximum = component_values == maxima[component_ids]
    return indices[is_maximum][np.unique(component_ids[is_maximum], return_index=True)[1]]


def match_candidates(
    reference: np.ndarray,
    prediction: np.ndarray,
    peaks: Peaks,
    voxel_mm3: float | np.ndarray,
    ignored: np.ndarray | None = None,
    is_2d: bool = False,
) -> Detections:
    """Match predicted lesions by overlap, and subthreshold candidates by their peak voxel.

    ``voxel_mm3`` may differ from slice to slice, and with ``is_2d`` it is a pixel's area in mm².
    Candidates within ``ignored`` are excluded.
    """
    is_counted = np.ones(len(peaks.confidence), bool)
    if ignored is not None:
        reference, is_counted = reference & ~ignored, ~ignored[tuple(peaks.voxels.T)]
    pair = compact_masks(reference, prediction)
    if not pair.reference.size:
        return Detections(np.zeros(0), np.zeros(0), peaks.confidence[is_counted])
    (reference_map, reference_sizes), (prediction_map, prediction_sizes) = map(
        find_lesions, (pair.reference, pair.prediction)
    )
    reference_ids, prediction_ids = (
        _get_component_ids(peaks, pair, component_map)
        for component_map in (reference_map, prediction_map)
    )
    confidence, found_at = (
        np.zeros(len(prediction_sizes) + 1),
        np.full(len(reference_sizes) + 1, MISSED),
    )
    np.maximum.at(confidence, prediction_ids, peaks.confidence)
    overlap, is_subthreshold = pair.reference & pair.prediction, is_counted & (prediction_ids == 0)
    np.maximum.at(found_at, reference_map[overlap], confidence[prediction_map[overlap]])
    np.maximum.at(found_at, reference_ids[is_subthreshold], peaks.confidence[is_subthreshold])

    is_false_positive = np.arange(len(confidence)) > 0
    if ignored is not None:
        annotated_ids = prediction_map[pair.prediction & ~ignored[np.ix_(*pair.plane_indices)]]
        is_false_positive &= np.bincount(annotated_ids, minlength=len(is_false_positive)) > 0
    is_false_positive[prediction_map[overlap]] = False
    false_at = np.concatenate(
        [confidence[is_false_positive], peaks.confidence[is_subthreshold & (reference_ids == 0)]]
    )
    slice_mm3 = np.broadcast_to(voxel_mm3, len(reference))[pair.plane_indices[0]]
    weights = np.repeat(slice_mm3, np.count_nonzero(pair.reference, axis=(1, 2)))
    volume_mm3 = np.bincount(reference_map[pair.reference], weights)[1:]
    return Detections(compute_equivalent_diameter_mm(volume_mm3, is_2d), found_at[1:], false_at)


def _get_component_ids(peaks: Peaks, pair: CompactPair, component_map: np.ndarray) -> np.ndarray:
    """Return the component ID at each peak, or 0 in a plane that compaction removed."""
    axes = list(zip(pair.plane_indices, peaks.voxels.T, strict=True))
    indices = tuple(
        np.searchsorted(planes, coordinates).clip(max=len(planes) - 1)
        for planes, coordinates in axes
    )
    return np.where(
        np.all([np.isin(coordinates, planes) for planes, coordinates in axes], axis=0),
        component_map[indices],
        0,
    )
