"""Selects the labels that get lesion statistics. Unlike pasting, it includes ambiguous labels."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nnunet_sunetpp.evaluation.scores import Scores
from nnunet_sunetpp.imaging.sides import LEFT_WORDS, RIGHT_WORDS, split_words
from nnunet_sunetpp.storage.label_sets import Region
from nnunet_sunetpp.storage.lesion_labels import ANATOMY_WORDS, LESION_WORDS, NEGATING_WORDS

# A data set with more labels is assumed to be anatomical, and gets no per-label panels.
MAX_DETAILED_LABEL_COUNT = 12
_FINDING_WORDS = LESION_WORDS | {
    *("aneurysm", "bleed", "calcification", "effusion", "embolism", "fracture", "lacune"),
    *("node", "opacity", "plaque", "stone", "thrombus"),
}
_MIN_CASE_COUNT = 8
_MIN_PRESENT_FRACTION = 0.9
# Upper over lower quartile of the volume
_MAX_VOLUME_RATIO = 2
# Of the volume, in the two largest components of the median case
_MIN_MAIN_COMPONENT_FRACTION = 0.95


def select_lesion_labels(
    names: Mapping[Region, str], cases: Iterable[Mapping[Region, Scores]]
) -> dict[Region, str]:
    """The entries of ``names`` that may be lesions, by name or by the references in ``cases``."""
    cases, lesions = list(cases), {}
    for region, name in names.items():
        is_lesion = _classify_name(name)
        if is_lesion is None and len(names) <= MAX_DETAILED_LABEL_COUNT:
            is_lesion = not _has_organ_statistics(
                [case[region] for case in cases if case[region].is_annotated]
            )
        if is_lesion:
            lesions[region] = name
    return lesions


def _classify_name(name: str) -> bool | None:
    """Whether ``name`` is a lesion's. ``None`` if it has an unknown word, as "lung haze" has."""
    words = {word.rstrip("0123456789") for word in split_words(name)} - LEFT_WORDS - RIGHT_WORDS
    spellings = [{word, word.removesuffix("s")} for word in words]
    if any(forms & _FINDING_WORDS for forms in spellings):
        return None if words & NEGATING_WORDS else True
    return False if words and all(forms & ANATOMY_WORDS for forms in spellings) else None


def _has_organ_statistics(cases: Sequence[Scores]) -> bool:
    """Whether nearly every reference has the label, at a similar size and in one or two parts."""
    present = [case for case in cases if case.reference_voxels]
    if len(present) < max(_MIN_CASE_COUNT, _MIN_PRESENT_FRACTION * len(cases)):
        return False
    voxel_counts = np.array([case.reference_voxels for case in present])
    volumes = voxel_counts * [case.voxel_mm3 for case in present]
    lower, upper = np.percentile(voxel_counts if np.isnan(volumes).any() else volumes, (25, 75))
    main_counts = [np.sort(case.reference.voxels)[-2:].sum() for case in present]
    is_compact = np.median(main_counts / voxel_counts) >= _MIN_MAIN_COMPONENT_FRACTION
    return bool(is_compact and upper < _MAX_VOLUME_RATIO * lower)
