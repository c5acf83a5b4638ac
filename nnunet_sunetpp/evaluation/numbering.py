"""Matches the labels of two dataset.json files by name, since their numbers may differ."""

import re
from dataclasses import replace
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.label_sets import LabelSet, Region, format_region_key, read_label_set


def find_label_set(mask_directory: Path) -> LabelSet | None:
    """Read the dataset.json in ``mask_directory``, in its parent, or above its fold directory."""
    directories = [mask_directory, mask_directory.parent]
    directories += (
        [mask_directory.parent.parent] if mask_directory.parent.name.startswith("fold_") else []
    )
    files = filter(Path.is_file, (directory / "dataset.json" for directory in directories))
    return next(map(read_label_set, files), None)


def has_conflicting_numbers(first: LabelSet, second: LabelSet) -> bool:
    """Whether a label name has different numbers in ``first`` and ``second``."""
    return any(
        (matches := _find_regions_by_name(second, name)) and region not in matches
        for region, name in first.names.items()
    )


def match_prediction_labels(
    scored_regions: list[Region], reference: LabelSet, prediction: LabelSet, is_explicit: bool
) -> LabelSet | None:
    """Return the labels of ``prediction`` in the order of ``scored_regions``.

    Return ``None`` if the numbers need no mapping. ``is_explicit`` means that --dataset-json was
    given: labels with unmatched names are then paired by number, unless the numbers conflict.
    """
    if prediction.names == reference.names:
        return None
    matches = [_match_region(region, reference, prediction) for region in scored_regions]
    if all(matches) and len(set(matches)) == len(matches):
        return replace(
            prediction,
            names=dict(zip(matches, map(format_region_key, scored_regions), strict=True)),
        )
    if is_explicit and not has_conflicting_numbers(reference, prediction):
        return None
    raise SunetppError(
        f"The labels cannot be matched by name. {reference.source} has "
        f"{_format_labels(reference)}, and {prediction.source} has {_format_labels(prediction)}. "
        f"Give each structure the same name in both files, or pick the shared ones with "
        f"--labels. If the numbers do mean the same, name the first file with "
        f"--dataset-json."
    )


def _match_region(region: Region, reference: LabelSet, prediction: LabelSet) -> Region:
    """Return ``()`` unless the match is unique. An unnamed ``region`` is matched value by value."""
    parts = [region] if region in reference.names else [(value,) for value in region]
    candidates = [
        _find_regions_by_name(prediction, reference.names.get(part, "")) for part in parts
    ]
    if any(len(regions) != 1 for regions in candidates):
        return ()
    return tuple(sorted({value for (match,) in candidates for value in match}))


def _find_regions_by_name(labels: LabelSet, name: str) -> list[Region]:
    exact = [region for region, region_name in labels.names.items() if region_name == name]
    return exact or [
        region
        for region, region_name in labels.names.items()
        if _normalize_label_name(region_name) == _normalize_label_name(name)
    ]


def _normalize_label_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _format_labels(labels: LabelSet) -> str:
    return ", ".join(
        f"{name} = {format_region_key(region)}" for region, name in labels.names.items()
    )
