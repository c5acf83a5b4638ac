"""Partial cases, in which only some of the data set's labels are annotated.

dataset.json lists the annotated labels of each partial case, training or test, by name:
``"sunetpp": {"annotated_labels": {"case_007": ["bladder"]}}``. Other cases have all labels.

In a partial case's label file, a voxel that is background or an unannotated label holds nnU-Net's
ignore label. A trainer that does not read the list therefore learns no background there. This
package reads such a voxel as "none of the annotated labels". In all other cases, the ignore label
keeps nnU-Net's meaning.

To write a partial case, call ``select_annotated_labels``, then ``mask_unannotated`` for its label
file, and ``record_annotations`` for dataset.json. The last declares the ignore label, which
changes nnU-Net's preprocessed sampling locations but not the network's outputs. Compare the labels
of two models with ``get_output_labels``.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.holes import fill_holes

ANNOTATIONS_KEY = "annotated_labels"


def get_output_labels(labels: Mapping[str, Any]) -> dict[str, Any]:
    """Return dataset.json's ``labels`` without the ignore label, which no network predicts."""
    return {name: value for name, value in labels.items() if name != "ignore"}


def get_ignore_label(labels: Mapping[str, Any]) -> int:
    """Return the value that nnU-Net requires, whether or not ``labels`` declares it."""
    return max(max(values) for values in _get_foreground_values(labels).values()) + 1


def get_annotated_labels(dataset_json: Mapping[str, Any]) -> dict[str, list[str]]:
    """Map each partial case to the names of its annotated labels."""
    annotated = dataset_json.get("sunetpp", {}).get(ANNOTATIONS_KEY, {})
    if not annotated:
        return {}
    names = [*_get_foreground_values(dataset_json["labels"])]
    if not (
        isinstance(annotated, dict)
        and all(isinstance(v, list) and all(n in names for n in v) for v in annotated.values())
        and "ignore" in dataset_json["labels"]
    ):
        raise SunetppError(
            f'"{ANNOTATIONS_KEY}" in dataset.json must map each partial case to a list of names '
            f'from {", ".join(names)}, and "labels" must declare "ignore".'
        )
    return annotated


def get_unannotated_regions(
    dataset_json: Mapping[str, Any],
) -> dict[str, frozenset[tuple[int, ...]]]:
    """Map each partial case to its unannotated labels, each as a sorted tuple of values."""
    if not (annotated := get_annotated_labels(dataset_json)):
        return {}
    values = _get_foreground_values(dataset_json["labels"])
    return {
        case: frozenset(tuple(sorted(values[name])) for name in values if name not in names)
        for case, names in annotated.items()
    }


def select_annotated_labels(
    labels: Mapping[str, Any],
    missing: Collection[str],
    nested: Mapping[str, Collection[str]] | None = None,
) -> list[str]:
    """Return the names that count as annotated in a case that lacks the contours of ``missing``.

    A label that can contain a missing one does not count, since its voxels would teach that the
    missing label is absent. Those are the overlapping regions, and the keys of ``nested``, which
    maps a label to the labels inside it. The result can be empty.

    >>> labels = {"background": 0, "liver": [1, 2], "tumour": 2, "spleen": 3}
    >>> select_annotated_labels(labels, ["liver"]), select_annotated_labels(labels, ["tumour"])
    (['tumour', 'spleen'], ['spleen'])
    """
    values = _get_foreground_values(labels)
    containers = {
        name
        for name in values.keys() - {*missing}
        for other in missing
        if other in (nested or {}).get(name, ())
        or (values[name] & values[other] and not values[name] < values[other])
    }
    if containers:
        return select_annotated_labels(labels, {*missing, *containers}, nested)
    return [name for name in values if name not in missing]


def mask_unannotated(
    mask: np.ndarray,
    images: Iterable[np.ndarray],
    labels: Mapping[str, Any],
    annotated: Collection[str],
) -> np.ndarray:
    """Return the label array of a case with the ``annotated`` names. A full case keeps ``mask``.

    ``images`` are the case's channels, each with the shape of ``mask``. The border region in which
    all are 0 stays background, because nnU-Net derives its normalisation mask from it.
    """
    values, ignore_label = _get_foreground_values(labels), get_ignore_label(labels)
    if values.keys() <= {*annotated}:
        return mask
    is_nonzero = np.logical_or.reduce([image != 0 for image in images])
    is_inside = fill_holes(is_nonzero.squeeze()).reshape(mask.shape)
    is_annotated = np.isin(mask, [value for name in annotated for value in values[name]])
    result = mask.astype(np.promote_types(mask.dtype, np.min_scalar_type(ignore_label)))
    result[~is_annotated & (is_inside | (mask != 0))] = ignore_label
    return result


def record_annotations(
    dataset_json: Mapping[str, Any], annotated: Mapping[str, Collection[str]]
) -> dict[str, Any]:
    """Return ``dataset_json`` with the ``annotated`` names of new or corrected cases.

    A case with all names is removed from the list. The ignore label is declared once a case is
    partial, and then stays.
    """
    labels = dataset_json["labels"]
    names = _get_foreground_values(labels)
    partial_cases = {
        case: [name for name in names if name in case_names]
        for case, case_names in sorted({**get_annotated_labels(dataset_json), **annotated}.items())
        if not names.keys() <= {*case_names}
    }
    entry = {k: v for k, v in dataset_json.get("sunetpp", {}).items() if k != ANNOTATIONS_KEY}
    if partial_cases:
        labels = {**labels, "ignore": get_ignore_label(labels)}
        entry[ANNOTATIONS_KEY] = partial_cases
    return {**dataset_json, "labels": labels, "sunetpp": entry}


def _get_foreground_values(labels: Mapping[str, Any]) -> dict[str, set[int]]:
    values = {n: set(map(int, np.atleast_1d(v))) for n, v in get_output_labels(labels).items()}
    return {name: region for name, region in values.items() if region != {0}}
