"""Matches the segments of a 3D Slicer file to a data set's labels, by name."""

import re
from collections.abc import Mapping
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.scans.names import normalize_name
from nnunet_sunetpp.imaging.volumes.label_files import Segmentation

Values = tuple[int, ...]


def is_default_name(name: str) -> bool:
    """Whether ``name`` is one that 3D Slicer generates, as for an imported label map."""
    return bool(re.fullmatch(r"(segment|label)?\d*", normalize_name(name)))


def map_values_to_labels(
    mask: Segmentation,
    names: Mapping[Values, str],
    path: Path,
    aliases: Mapping[str, Values] | None = None,
) -> dict[int, list[Values]]:
    """For each value in the mask, the labels or regions of the segments that hold it.

    ``aliases`` has further names of the labels, such as their clinical names.
    """
    region_by_name = {normalize_name(name): region for name, region in (aliases or {}).items()}
    region_by_name |= {normalize_name(name): region for region, name in names.items()}
    nonempty_segments = [
        segment for segment in mask.segments if mask.counts.keys() & segment.values
    ]
    labels: dict[int, list[Values]] = {value: [] for value in mask.counts}
    for segment in nonempty_segments:
        name = normalize_name(segment.name)
        # Lesions are often numbered: "Cyst 1", "Cyst 2".
        region = region_by_name.get(name) or region_by_name.get(name.rstrip("0123456789"))
        is_only_choice = len(nonempty_segments) == 1 and list(names) == [(segment.number,)]
        if not region and not mask.is_layered and (is_default_name(name) or is_only_choice):
            region = (segment.number,)
        if not region:
            raise SunetppError(
                f'The segment "{segment.name}" of {path} is not one of the labels: '
                f"{', '.join(names.values())}. Rename it in 3D Slicer, or export a plain label map "
                f"with the labels' values."
            )
        for value in labels.keys() & segment.values:
            labels[value].append(region)
    return labels


def select_region_values(region: Values, labels: Mapping[int, list[Values]]) -> Values:
    """The mask's values that belong to this label or region."""
    return tuple(
        v
        for v, value_regions in labels.items()
        if any(set(value_region) <= set(region) for value_region in value_regions)
    )
