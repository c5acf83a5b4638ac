"""Reads a reference and its prediction onto one grid, and maps voxel values to labels."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import align_labels, map_to_source_slices, reorient_to_grid
from nnunet_sunetpp.imaging.geometry import BODY_AXES, Grid, Volume, check_size
from nnunet_sunetpp.imaging.nesting import add_nested_components, select_values
from nnunet_sunetpp.imaging.regularization import resample_labels_to_regular_grid
from nnunet_sunetpp.imaging.scans.names import normalize_name
from nnunet_sunetpp.imaging.scans.segment_labels import (
    is_default_name,
    map_values_to_labels,
    select_region_values,
)
from nnunet_sunetpp.imaging.volumes.files import is_image_file
from nnunet_sunetpp.imaging.volumes.label_files import (
    format_value_counts,
    read_labels,
    read_segment_headers,
    read_segmentation,
)
from nnunet_sunetpp.imaging.volumes.raster_files import find_spacing_file, is_raster_file
from nnunet_sunetpp.storage.label_sets import LabelSet, Region, read_label_set

WHITE = 255


@dataclass(frozen=True)
class Mask:
    """``labels`` maps each nonzero voxel value to its labels: several where segments overlap.

    ``nested`` maps a label to the values whose components are part of it where they touch it.
    """

    path: Path
    volume: Volume
    counts: dict[int, int]
    labels: dict[int, list[Region]]
    has_segments: bool
    file_grid: Grid
    nested: Mapping[Region, Region] = field(default_factory=dict)

    def count_label_voxels(self) -> dict[int, int]:
        counts: dict[int, int] = {}
        for value, regions in self.labels.items():
            for label in {label for region in regions for label in region}:
                counts[label] = counts.get(label, 0) + self.counts[value]
        return counts

    def resample_to_regular_grid(self) -> "Mask":
        """Distance metrics require a regular grid."""
        return replace(self, volume=resample_labels_to_regular_grid(self.volume))

    def select_region(self, region: Region) -> np.ndarray:
        mask = self._select_values(region)
        if nested_values := self.nested.get(region):
            return add_nested_components(mask, self._select_values(nested_values))
        return mask

    def _select_values(self, region: Region) -> np.ndarray:
        values = [*select_region_values(region, self.labels), *[0] * (0 in region)]
        array = self.volume.array
        return select_values(array, values) if values else np.zeros(array.shape, bool)


def choose_slice_axis(grid: Grid) -> int:
    """The array axis whose slices have square pixels, or else are thickest, or else are axial."""
    spacing_mm, orientation = grid.spacing_mm[::-1].round(3), grid.orientation[::-1]
    is_square = spacing_mm[[1, 0, 0]] == spacing_mm[[2, 2, 1]]
    return max(
        range(3), key=lambda k: (is_square[k], spacing_mm[k], BODY_AXES[orientation[k]] == "SI")
    )


def assign_segment_numbers(
    pairs: Collection[Sequence[Path]], labels: LabelSet
) -> dict[Region, str]:
    """Assign one number to each segment name. 3D Slicer numbers each file independently."""
    if labels.source:
        ignored = {(labels.ignore,): "ignore"} if labels.ignore else {}
        return read_label_set(labels.source).names | ignored
    numbers: dict[str, int] = {}
    names: dict[Region, str] = {}
    names_by_side: list[set[str]] = [set(), set()]
    renumbered, unnamed_files = [], []
    for side, path in ((side, pair[side]) for side in (0, 1) for pair in pairs):
        if not is_image_file(path):
            continue
        headers = read_segment_headers(path)
        if all(is_default_name(h.name) and h.name.endswith(str(h.number)) for h in headers) and (
            not any(h.layer for h in headers)
        ):
            unnamed_files.append(path)
            continue
        for header in headers:
            names_by_side[side].add(key := normalize_name(header.name))
            if key not in numbers:
                unused_numbers = (n for n in itertools.count(header.number) if (n,) not in names)
                numbers[key] = next(unused_numbers)
                names[numbers[key],] = header.name
            if numbers[key] != header.number:
                renumbered.append(path)
    if renumbered and unnamed_files:
        raise SunetppError(
            f"The values of {unnamed_files[0]} cannot be matched to the segments of "
            f"{renumbered[0]}, because the 3D Slicer files use one value for different "
            f"names, or the reverse. Say which value each name has with --dataset-json."
        )
    if all(names_by_side) and names_by_side[0].isdisjoint(names_by_side[1]):
        raise SunetppError(
            f"The references and the predictions have no segment name in common: "
            f"{', '.join(names.values())}. Give each structure the same name on both sides."
        )
    return names


def read_mask(
    path: Path, names: Mapping[Region, str], aliases: Mapping[str, Region] | None = None
) -> Mask:
    """``names`` and ``aliases`` give the labels of the segments in a 3D Slicer file."""
    segmentation = read_segmentation(path, [])
    if not segmentation.segments:
        return _build_mask(path, segmentation.volume, segmentation.counts)
    labels = map_values_to_labels(segmentation, names, path, aliases)
    volume = segmentation.volume
    return Mask(path, volume, segmentation.counts, labels, True, volume.grid)


def align_mask_pair(
    case: str, reference: Mask, prediction: Mask, labels: LabelSet
) -> tuple[Mask, Mask]:
    """Return both masks on a common grid."""
    files = (reference.path, prediction.path)
    reference, prediction = (
        _normalize_binary_value(reference, prediction, labels),
        _normalize_binary_value(prediction, reference, labels),
    )
    align = _pair_raster_masks if all(map(is_raster_file, files)) else _align_to_common_grid
    return align(case, reference, prediction)


def read_nnunet_pair(case: str, files: Sequence[Path]) -> tuple[Mask, Mask]:
    """nnU-Net pairs image and mask by their arrays, and predicts with the image's header."""
    reference, prediction = map(read_nnunet_mask, files)
    if all(map(is_raster_file, files)):
        return _pair_raster_masks(case, reference, prediction)
    if reference.volume.grid.size != prediction.volume.grid.size:
        return _align_to_common_grid(case, reference, prediction)
    on_grid = Volume(reference.volume.array, prediction.volume.grid)
    return replace(reference, volume=on_grid), prediction


def read_nnunet_mask(path: Path) -> Mask:
    return _build_mask(path, *read_labels(path, []))


def _build_mask(path: Path, volume: Volume, counts: dict[int, int]) -> Mask:
    return Mask(path, volume, counts, {value: [(value,)] for value in counts}, False, volume.grid)


def _normalize_binary_value(mask: Mask, other: Mask, labels: LabelSet) -> Mask:
    """Map the value of a binary ``mask``, 1 or 255, to that of ``labels`` or ``other``."""
    mask_values, other_values = set(mask.count_label_voxels()), set(other.count_label_voxels())
    requested_values = (set(labels.declared) or {v for region in labels.names for v in region}) - {
        0
    }
    if requested_values == {WHITE} and mask_values == {1} and other_values <= {1, WHITE}:
        target_values = {WHITE}
    elif mask_values != {WHITE} or WHITE in requested_values | {labels.ignore}:
        return mask
    elif labels.source:
        target_values = requested_values if len(requested_values) == 1 else mask_values
    elif other_values - {1} and WHITE not in other_values:
        raise SunetppError(
            f"{mask.path} holds only the value 255, and {other.path} holds "
            f"{format_value_counts(other.count_label_voxels())}. Give each structure the same "
            f"value in both."
        )
    else:
        target_values = (
            {1}
            if other_values == {1} or (1 in requested_values and other_values <= {WHITE})
            else mask_values
        )
    return replace(mask, labels={value: [tuple(target_values)] for value in mask.labels})


def _pair_raster_masks(case: str, reference: Mask, prediction: Mask) -> tuple[Mask, Mask]:
    """Pair the arrays by index, on a grid whose unit is the shortest edge of a voxel."""
    shapes = [mask.volume.array.shape for mask in (reference, prediction)]
    if shapes[0] != shapes[1]:
        raise SunetppError(
            f"The masks of {case} differ in shape: {reference.path} has {shapes[0]}, and "
            f"{prediction.path} has {shapes[1]}. Save the prediction at the reference's size."
        )
    source = (reference if find_spacing_file(reference.path) else prediction).volume.grid
    grid = Grid(source.size, source.origin_mm, source.axes_mm / source.spacing_mm.min())
    reference, prediction = (
        replace(mask, volume=Volume(mask.volume.array, grid), file_grid=grid)
        for mask in (reference, prediction)
    )
    return reference, prediction


def _align_to_common_grid(case: str, reference: Mask, prediction: Mask) -> tuple[Mask, Mask]:
    grid, prediction_grid = reference.volume.grid, prediction.volume.grid
    # A tool such as ITK-SNAP gives a tilted scan's mask a header without the tilt.
    if (
        not prediction_grid.is_regular
        and (array := map_to_source_slices(reference.volume, prediction_grid)) is not None
    ):
        return replace(reference, volume=Volume(array, prediction_grid)), prediction
    if grid.matches(prediction.volume.grid):
        return reference, prediction
    if (reoriented := reorient_to_grid(prediction.volume, grid)) is not None:
        return reference, replace(prediction, volume=Volume(reoriented, grid))
    # 3D Slicer may save only the box around the segments.
    if not (reference.has_segments or prediction.has_segments):
        raise _make_grid_mismatch_error(case, reference, prediction)
    steps = np.linalg.solve(grid.axes_mm, prediction.volume.grid.axes_mm)
    corners = grid.to_indices(
        np.vstack([grid.compute_corners_mm(), prediction.volume.grid.compute_corners_mm()])
    )
    is_aligned = np.allclose(np.sort(np.abs(steps), 0), [[0], [0], [1]], atol=1e-3)
    if not (is_aligned and np.allclose(corners, corners.round(), rtol=0, atol=0.05)):
        raise _make_grid_mismatch_error(case, reference, prediction)
    first, last = corners.round().min(0), corners.round().max(0)
    size = tuple(map(int, last - first + 1))
    check_size(size, f"The box around both masks of {case}")
    grid = Grid(size, grid.to_positions_mm(first), grid.axes_mm)
    reference, prediction = (
        replace(mask, volume=Volume(align_labels(mask.volume, grid, mask.path, []), grid))
        for mask in (reference, prediction)
    )
    return reference, prediction


def _make_grid_mismatch_error(case: str, reference: Mask, prediction: Mask) -> SunetppError:
    return SunetppError(
        f"The prediction for {case} is not on its reference's grid. {reference.path} has "
        f"{reference.volume.grid}, and {prediction.path} has {prediction.volume.grid}. Resample "
        "the prediction to the reference with nearest-neighbour interpolation."
    )
