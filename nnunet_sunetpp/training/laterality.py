"""Detects labels that distinguish left from right, for which mirroring must be disabled."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from nnunet_sunetpp.imaging.sides import find_lateral_labels
from nnunet_sunetpp.storage.snapshot import Snapshot

# The distance between two centres, in mean widths. The two halves of a ball have 0.75.
_MIN_SEPARATION = 0.6
_MAX_VOLUME_RATIO = 2.5
_MIN_SAME_SIDE_FRACTION = 0.8


def find_sided_labels(snapshot: Snapshot) -> list[str]:
    """Return the names of the sided labels, detected by name or by position in the masks."""
    labels = {n: v for n, v in snapshot.dataset_json["labels"].items() if n != "ignore"}
    values = {name: set(map(int, np.atleast_1d(value))) - {0} for name, value in labels.items()}
    all_values = set().union(*values.values())
    paired = _find_mirrored_values(snapshot, all_values) if len(all_values) > 1 else set()
    by_name = find_lateral_labels(labels)
    return [name for name in labels if name in by_name or values[name] & paired]


@dataclass(frozen=True)
class _LabelGeometry:
    """A label's median position from the body's centre, and its size. Left-right is axis 0."""

    side: int
    position_mm: np.ndarray
    extent_mm: np.ndarray
    volume_mm3: float

    def is_mirror_of(self, other: "_LabelGeometry") -> bool:
        distance_mm = np.abs(self.position_mm - other.position_mm)
        mean_extent_mm = (self.extent_mm + other.extent_mm) / 2
        smaller, larger = sorted([self.volume_mm3, other.volume_mm3])
        return bool(
            self.side * other.side < 0
            and distance_mm[0] > _MIN_SEPARATION * mean_extent_mm[0]
            and (distance_mm[1:] <= np.maximum(mean_extent_mm[1:] / 2, distance_mm[0] / 3)).all()
            and larger < _MAX_VOLUME_RATIO * smaller
        )


def _find_mirrored_values(snapshot: Snapshot, values: set[int]) -> set[int]:
    """Pool the geometry over the cases, since a patient may have only one label of a pair."""
    rows: dict[int, list[np.ndarray]] = defaultdict(list)
    for files in snapshot.cases.values():
        # Mask headers are often placeholders, so the image's geometry is used if it exists.
        mask, scan = (
            snapshot.contents[path] for path in (files.mask, [*files.images, files.mask][0])
        )
        axes = sorted(range(3), key=lambda axis: axis != scan.left_right_axis)
        spacing_mm = np.array(scan.spacing_mm)
        for value, shape in mask.labels.items():
            position_mm = np.subtract(shape["centre"], scan.centre) * spacing_mm
            sizes = [*(shape["extent"] * spacing_mm)[axes], shape["voxels"] * spacing_mm.prod()]
            rows[int(value)].append(
                np.array([scan.left_sign * position_mm[axes[0]], *position_mm[axes[1:]], *sizes])
            )
    geometries = {
        value: _summarize_geometry(np.array(rows[value])) for value in values & rows.keys()
    }
    pairs = (
        pair
        for pair in combinations(geometries, 2)
        if geometries[pair[0]].is_mirror_of(geometries[pair[1]])
    )
    return {value for pair in pairs for value in pair}


def _summarize_geometry(rows: np.ndarray) -> _LabelGeometry:
    median, side = np.median(rows, axis=0), int(np.sign(np.median(rows[:, 0])))
    has_constant_side = np.mean(np.sign(rows[:, 0]) == side) >= _MIN_SAME_SIDE_FRACTION
    return _LabelGeometry(side if has_constant_side else 0, median[:3], median[3:6], median[6])
