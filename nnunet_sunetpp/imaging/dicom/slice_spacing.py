"""Distinguishes a change of slice spacing from a missing or an extra slice."""

from collections.abc import Sequence

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.frames import Frame
from nnunet_sunetpp.imaging.geometry import find_even_runs

HEIGHT_TOLERANCE_MM = 0.02
# Maximum deviation of a slice from an evenly spaced grid, in slices
_MAX_DRIFT = 0.2
# A gap above this multiple of the expected spacing indicates a missing slice.
_MISSING_SLICE_GAP_RATIO = 1.45


def is_evenly_spaced(heights_mm: np.ndarray) -> bool:
    even_mm = np.linspace(heights_mm[0], heights_mm[-1], len(heights_mm))
    min_gap_mm = np.diff(heights_mm).min(initial=np.inf)
    return bool(np.abs(heights_mm - even_mm).max() <= _MAX_DRIFT * min_gap_mm)


def is_at_missing_position(slices_mm: np.ndarray, candidates_mm: np.ndarray) -> np.ndarray:
    """For each of ``candidates_mm``, whether it continues ``slices_mm`` at an end or in a gap.

    Both arrays hold one position in each row. ``slices_mm`` is sorted in slice order.
    """
    if len(slices_mm) < 2:
        return np.zeros(len(candidates_mm), bool)
    steps_mm = np.diff(slices_mm, axis=0)
    next_mm = np.concatenate([slices_mm[1:] + steps_mm, slices_mm[:-1] - steps_mm])
    tolerance_mm = np.tile(np.linalg.norm(steps_mm, axis=1) / 4, 2)
    direction = slices_mm[-1] - slices_mm[0]
    to_next_mm, nearest = _find_nearest_points(next_mm, candidates_mm, direction)
    to_slice_mm, _ = _find_nearest_points(slices_mm, candidates_mm, direction)
    return (to_next_mm < tolerance_mm[nearest]) & (
        to_slice_mm > 2 * to_next_mm + HEIGHT_TOLERANCE_MM
    )


def _find_nearest_points(
    points: np.ndarray, queries: np.ndarray, direction: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Distance to, and index of, the nearest of the collinear ``points`` for each query."""
    order = np.argsort(points @ direction)
    insertion_index = np.searchsorted(points[order] @ direction, queries @ direction)
    neighbours = order[np.clip([insertion_index - 1, insertion_index], 0, len(points) - 1)]
    distances = np.linalg.norm(points[neighbours] - queries, axis=-1)
    return distances.min(0), np.choose(distances.argmin(0), neighbours)


def check_spacing(heights_mm: np.ndarray, frames: Sequence[Frame], source: str) -> None:
    """``frames`` are in ascending order of their heights along the slice normal."""
    gaps_mm = np.diff(heights_mm)
    if gaps_mm[min_gap_index := int(gaps_mm.argmin())] < HEIGHT_TOLERANCE_MM:
        raise SunetppError(
            f"{source} has two different images at one position, {frames[min_gap_index].path.name} "
            f"and {frames[min_gap_index + 1].path.name}, and no tag tells them apart. Export each "
            "volume as a series of its own, or remove the image that does not belong."
        )
    if is_evenly_spaced(heights_mm):
        return
    instance_steps = np.abs(np.diff([frame.instance for frame in frames]))
    expected_mm = _estimate_expected_gaps_mm(gaps_mm, instance_steps, frames)
    padded_mm = np.pad(gaps_mm, 1, mode="edge")
    adjacent_mm = np.minimum(padded_mm[:-2], padded_mm[2:])
    # Where the spacing doubles, only InstanceNumber reveals a missing slice.
    is_skipped = (
        (instance_steps > 1)
        & (np.median(instance_steps) == 1)
        & (abs(gaps_mm / adjacent_mm - instance_steps) < 0.1)
    )
    if (is_missing := is_skipped | (gaps_mm > _MISSING_SLICE_GAP_RATIO * expected_mm)).any():
        k = int((gaps_mm * is_missing).argmax())
        raise SunetppError(
            f"{source} has a gap of {gaps_mm[k]:.4g} mm between {frames[k].path.name} (at "
            f"{heights_mm[k]:.1f} mm) and {frames[k + 1].path.name} (at {heights_mm[k + 1]:.1f} "
            f"mm), where slices are {min(expected_mm[k], adjacent_mm[k]):.4g} mm apart. A slice is "
            f"missing. Export the whole series again."
        )
    for k in range(1, len(gaps_mm)):
        pair_mm = gaps_mm[k - 1 : k + 1]
        is_extra_slice = (pair_mm < 0.99 * expected_mm[k - 1 : k + 1]).all()
        if is_extra_slice and abs(pair_mm.sum() / expected_mm[k] - 1) < 0.01:
            raise SunetppError(
                f"{frames[k].path.name} lies between two regular slices of {source}, and no tag "
                f"shows that it belongs to another volume. Export each volume as a series of its "
                f"own, or remove the image that does not belong."
            )


def _estimate_expected_gaps_mm(
    gaps_mm: np.ndarray, instance_steps: np.ndarray, frames: Sequence[Frame]
) -> np.ndarray:
    """For each gap, the spacing of the run that contains it, or of the wider adjacent run."""
    in_run = np.zeros(len(gaps_mm), bool)
    for run in find_even_runs(gaps_mm):
        count = run.stop - run.start
        in_run[run] = count > 2 or (count == 2 and (instance_steps[run] == 1).all())
    if not len(regular := np.flatnonzero(in_run)):
        return np.full_like(gaps_mm, gaps_mm.min())
    declared_mm = np.array([frame.plane.spacing_hint_mm or np.nan for frame in frames])
    declared_mm = (declared_mm[1:] + declared_mm[:-1]) / 2
    expected_mm = gaps_mm.copy()
    for k in np.flatnonzero(~in_run):
        insertion_index = int(np.searchsorted(regular, k))
        nearest = regular[max(insertion_index - 1, 0) : insertion_index + 1]
        # Slices with a larger declared thickness than their neighbours may be further apart.
        thickness_ratios = np.fmax(declared_mm[k] / declared_mm[nearest], 1)
        expected_mm[k] = (gaps_mm[nearest] * thickness_ratios).max()
    return expected_mm
