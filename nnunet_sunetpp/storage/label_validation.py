"""Validates ``labels`` and ``regions_class_order`` of a dataset.json before training."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError

Regions = Mapping[str, set[int]]


def validate_labels(dataset_json: Mapping[str, Any], path: Path) -> set[int]:
    """Return the values that masks may contain. ``path`` is the source of ``dataset_json``."""
    try:
        labels = {
            name: set(map(int, value if isinstance(value, list | tuple) else [value]))
            for name, value in dataset_json["labels"].items()
        }
    except (TypeError, ValueError, OverflowError):
        labels = {}
    if labels.get("background") != {0} or not all(labels.values()):
        raise SunetppError(
            f'"labels" in {path} must map each name to its integer value and include the '
            f'background, as in {{"background": 0, "lesion": 1}}.'
        )
    ignored = labels.pop("ignore", set())
    values = set().union(*labels.values())
    if ignored - {max(values) + 1}:
        raise SunetppError(
            f'The label "ignore" in {path} must have the value {max(values) + 1}, which follows '
            f"the highest other value."
        )
    if any(len(region) > 1 for region in labels.values()):
        regions = {name: region for name, region in labels.items() if region != {0}}
        _validate_region_order(regions, dataset_json.get("regions_class_order"), path)
    elif missing := set(range(len(values))) - values:
        raise SunetppError(
            f'The values of "labels" in {path} must be consecutive, but {min(missing)} is missing. '
            f"Renumber the labels in that file and in the masks."
        )
    return values | ignored


def _validate_region_order(regions: Regions, order: Any, path: Path) -> None:
    if not isinstance(order, list) or len(order) != len(regions):
        problem = f"must list one label value for each of the {len(regions)} regions"
    elif unreachable := _find_unreachable_regions(regions, order):
        problem = (
            f"is {order}. With this order, even perfect probabilities give a wrong mask for "
            f"{', '.join(unreachable)}, because each region overwrites the earlier ones"
        )
    else:
        return
    raise SunetppError(f"regions_class_order in {path} {problem}. {_suggest_region_order(regions)}")


def _find_unreachable_regions(regions: Regions, order: Sequence[int]) -> list[str]:
    """The regions that differ from the reference after nnU-Net decodes perfect probabilities."""
    decoded = {
        value: label
        for region, label in zip(regions.values(), order, strict=True)
        for value in region
    }
    return [
        name
        for name, region in regions.items()
        if any((value in region) != (label in [*region]) for value, label in decoded.items())
    ]


def _suggest_region_order(regions: Regions) -> str:
    for candidate in (regions, dict(sorted(regions.items(), key=lambda item: -len(item[1])))):
        values = list(candidate.values())
        order = [
            min(region.difference(*values[k + 1 :]) or region) for k, region in enumerate(values)
        ]
        if not _find_unreachable_regions(candidate, order):
            names = f'List the regions in "labels" in the order {", ".join(candidate)}. '
            return f'{names * (candidate is not regions)}Set "regions_class_order": {order}.'
    return "Add a region for each overlap of two regions, and list larger regions first."
