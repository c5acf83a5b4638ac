"""Reads label maps and 3D Slicer segmentations from volume files."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.volumes.files import read_layers, read_nrrd_fields, read_volume

MAX_MASK_VALUE_COUNT = 32
_INTEGER_TOLERANCE = 1e-3


def has_mask_values(path: Path) -> bool:
    """Whether the volume has few distinct values, and no negative one."""
    values = np.zeros(0)
    for plane in read_volume(path, warnings=[]).array:
        values = np.union1d(values, np.unique(plane))
        if len(values) > MAX_MASK_VALUE_COUNT or values[0] < 0:
            return False
    return True


def read_labels(path: Path, warnings: list[str]) -> tuple[Volume, dict[int, int]]:
    """A volume of integer values, and the voxel count of each nonzero value."""
    volume = read_volume(path, warnings)
    return volume, count_labels(volume.array, path)


def count_labels(labels: np.ndarray, path: Path) -> dict[int, int]:
    """The voxel count of each nonzero value. Floats are rounded in place."""
    counts: Counter[int] = Counter()
    for plane in labels:
        if not plane.any():
            continue
        if plane.dtype.kind == "f":
            if not (error := np.abs(plane - plane.round())).max() <= _INTEGER_TOLERANCE:
                raise SunetppError(
                    f"{path} holds fractions, such as {plane.flat[error.argmax()]:.3g}, but a "
                    "mask must hold whole numbers. It may be an interpolated mask or a "
                    "probability map. Round or threshold it."
                )
            plane.round(out=plane)
        values, voxel_counts = np.unique(plane[plane != 0], return_counts=True)
        counts.update(dict(zip(map(int, values), map(int, voxel_counts), strict=True)))
    return dict(sorted(counts.items()))


def format_value_counts(counts: dict[int, int]) -> str:
    descriptions = [
        f"{value} ({voxel_count:,} voxels)" for value, voxel_count in list(counts.items())[:20]
    ]
    suffix = ", and more" * (len(counts) > 20)
    return f"the value{'s' * (len(counts) > 1)} {', '.join(descriptions)}{suffix}"


_SEGMENT_FIELD_PATTERN = re.compile(r"Segment(\d+)_(Name|Layer|LabelValue|ID)")


@dataclass(frozen=True)
class Segment:
    """``number`` is its value in the file. ``values`` mark its voxels in the volume as read."""

    name: str
    number: int
    values: tuple[int, ...]


@dataclass(frozen=True)
class Segmentation:
    """A label map, and the voxel count of each nonzero value. A plain one has no ``segments``."""

    volume: Volume
    counts: dict[int, int]
    segments: list[Segment] = field(default_factory=list)
    is_layered: bool = False


@dataclass(frozen=True)
class SegmentHeader:
    name: str
    layer: int
    number: int


def read_segment_headers(path: Path) -> list[SegmentHeader]:
    """The segments that a file declares. Any other mask file has none."""
    fields_by_segment: dict[int, dict[str, str]] = {}
    for key, value in read_nrrd_fields(path).items():
        if match := _SEGMENT_FIELD_PATTERN.fullmatch(key):
            fields_by_segment.setdefault(int(match[1]), {})[match[2]] = value.strip()
    # Before version 4.11, each segment had a layer of its own and no value.
    is_legacy_format = not any(
        fields.keys() & {"Layer", "LabelValue"} for fields in fields_by_segment.values()
    )
    try:
        headers = [
            SegmentHeader(
                (fields.get("Name") or fields.get("ID") or f"Segment_{n + 1}")
                .encode(errors="replace")
                .decode(),
                n if is_legacy_format else int(fields.get("Layer", 0)),
                int(fields.get("LabelValue", 1)),
            )
            for n, fields in sorted(fields_by_segment.items())
        ]
    except ValueError as error:
        raise _make_invalid_segmentation_error(
            path, "a segment's layer or value is not a whole number"
        ) from error
    if len({(h.layer, h.number) for h in headers}) < len(headers):
        raise _make_invalid_segmentation_error(
            path, "two of its segments have the same layer and value"
        )
    return headers


def read_segmentation(path: Path, warnings: list[str]) -> Segmentation:
    """Any mask file. Layers are merged, with one value for each set of overlapping segments."""
    if not (headers := read_segment_headers(path)):
        return Segmentation(*read_labels(path, warnings))
    layers = read_layers(path, warnings)
    if not all(0 <= h.layer < len(layers) and h.number > 0 for h in headers):
        raise _make_invalid_segmentation_error(
            path, "a segment has a layer or a value that cannot exist in it"
        )
    for index, layer in enumerate(layers):
        counts = count_labels(layer.array, path)
        declared_values = {h.number for h in headers if h.layer == index}
        if undeclared_counts := {
            value: voxel_count
            for value, voxel_count in counts.items()
            if value not in declared_values
        }:
            raise _make_invalid_segmentation_error(
                path, f"it holds {format_value_counts(undeclared_counts)}, which no segment has"
            )
    if len(layers) == 1:
        return Segmentation(
            layers[0], counts, [Segment(h.name, h.number, (h.number,)) for h in headers]
        )
    masks = (layers[h.layer].array == h.number for h in headers)
    merged, members = merge_masks(masks, layers[0].array.shape)
    segments = [
        Segment(h.name, h.number, tuple(v for v, indices in enumerate(members) if n in indices))
        for n, h in enumerate(headers)
    ]
    return Segmentation(Volume(merged, layers[0].grid), count_labels(merged, path), segments, True)


def merge_masks(
    masks: Iterable[np.ndarray], shape: tuple[int, ...]
) -> tuple[np.ndarray, list[set[int]]]:
    """One array, and for each of its values the indices of the ``masks`` that have those voxels."""
    merged = np.zeros(shape, np.uint8).ravel()
    members: list[set[int]] = [set()]
    for index, inside in enumerate(map(np.flatnonzero, masks)):
        previous_values = merged[inside]
        overlapped_values = np.flatnonzero(np.bincount(previous_values))
        renumbered = np.zeros(
            len(members), np.min_scalar_type(len(members) + len(overlapped_values))
        )
        renumbered[overlapped_values] = len(members) + np.arange(len(overlapped_values))
        members += [members[value] | {index} for value in overlapped_values]
        merged = merged.astype(np.promote_types(merged.dtype, renumbered.dtype), copy=False)
        merged[inside] = renumbered[previous_values]
    return merged.reshape(shape), members


def _make_invalid_segmentation_error(path: Path, cause: str) -> SunetppError:
    return SunetppError(
        f"{path} is not a valid segmentation: {cause}. Save it again from 3D Slicer, or export it "
        f"as a plain label map."
    )
