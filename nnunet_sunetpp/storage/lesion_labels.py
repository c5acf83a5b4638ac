"""Decides which label values are surely lesions, and which label values host each of them.

A label is not a lesion if it is sided, is often cut by the image border, or has a fixed position.
Any other label is one if its name says so. If its name says nothing, its volume must vary between
cases by more than an organ's does.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import cc3d
import numpy as np

from nnunet_sunetpp.imaging.sides import find_lateral_labels, split_words

LESION_WORDS = frozenset(
    """abscess adenoma cancer carcinoma cyst edema fibroid glioma gtv gtvn gtvp haematoma
    haemorrhage hcc hematoma hemorrhage infarct infarction lesion lymphoma mass masses melanoma
    meningioma met metastases metastasis microbleed neoplasm nodule oedema polyp sarcoma stroke
    tumor tumour wmh""".split()  # noqa: SIM905
)
ANATOMY_WORDS = frozenset(
    """adrenal airway aorta artery atrium bladder body bone bowel brain cervix colon cord ctv duct
    duodenum esophagus fat femoral femur gallbladder gland heart hip hippocampus intestine kidney
    liver lung muscle myocardium nerve oesophagus organ ovary pancreas prostate ptv rectum rib
    sigmoid spleen stomach thyroid trachea urethra uterus vagina vein ventricle vertebra vertebrae
    vesicle vessel""".split()  # noqa: SIM905
)
# As in "tumour bed" and "non-tumour liver".
NEGATING_WORDS = frozenset({"bed", "free", "healthy", "minus", "no", "non", "normal", "without"})
_MIN_CASE_COUNT = 8
_MAX_BORDER_CASE_FRACTION = 0.4
# Upper over lower quartile of the volume. A bladder has about 3.
_MIN_VOLUME_RATIO = 4
# See _compute_position_spread. The first applies to a label with a lesion's name.
_MIN_NAMED_SPREAD, _MIN_UNNAMED_SPREAD = 0.2, 0.75
_MIN_FOREGROUND_CONTACT_FRACTION = 1 / 3
_MIN_HOST_CASE_FRACTION = 0.1


@dataclass(frozen=True)
class _Occurrence:
    """One label in one case. All but ``volume`` and ``contacts`` describe its largest component.

    ``centroid`` is relative to the image centre. ``contacts`` counts the voxel faces that the
    label shares with each other value.
    """

    volume: float
    centroid: np.ndarray
    diameter: float
    touches_border: bool
    contacts: Counter[int]


_Case = dict[int, _Occurrence]


def find_lesion_hosts(
    masks: Iterable[np.ndarray],
    labels: Mapping[str, Any],
    spacings: Iterable[Sequence[float]] | None = None,
) -> dict[int, frozenset[int]]:
    """Map each label value that is surely a lesion to the label values that it lies in.

    ``masks`` yields a 2D or 3D integer array for each case, with the same axis order. Negative
    values are padding. Only one mask is in memory at a time, and none is read if the names rule
    out every label. ``labels`` is that of dataset.json, so it can have regions and ``ignore``.
    ``spacings`` yields the voxel size along each mask's axes, and defaults to 1.

    The host is 0 for a lesion in unlabelled tissue. It is never the ignore label or a lesion.
    """
    has_lesion_name = _classify_names(labels)
    if not has_lesion_name:
        return {}
    ignore_label = labels.get("ignore")
    cases = list(map(_measure_case, masks, repeat(()) if spacings is None else spacings))
    named = {value for value, is_named in has_lesion_name.items() if is_named}
    lesions = {value for value in has_lesion_name if _is_lesion(value, named, cases, ignore_label)}
    lesions -= {value for value in lesions if _has_contralateral_label(value, lesions, cases)}
    hosts = {value: _find_hosts(value, lesions, cases, ignore_label) for value in sorted(lesions)}
    return {value: host_values for value, host_values in hosts.items() if host_values}


def _classify_names(labels: Mapping[str, Any]) -> dict[int, bool]:
    """For each value that is neither sided nor anatomy by name, whether it has a lesion's name.

    A value takes the name of the smallest region that contains it.
    """
    regions = {
        name: set(map(int, np.atleast_1d(values)))
        for name, values in labels.items()
        if name != "ignore"
    }
    sided_names, has_lesion_name = find_lateral_labels(regions), {}
    for value in set().union(*regions.values()) - {0}:
        name = min((n for n in regions if value in regions[n]), key=lambda n: len(regions[n]))
        words = {word.rstrip("0123456789") for word in split_words(name)}
        words |= {word.removesuffix("s") for word in words}
        is_anatomy = bool(words & ANATOMY_WORDS)
        # In a region such as "liver and tumour", the value without a smaller region is the organ.
        is_named = bool(words & LESION_WORDS) and not (is_anatomy and len(regions[name]) > 1)
        if name not in sided_names and not words & NEGATING_WORDS and (is_named or not is_anatomy):
            has_lesion_name[value] = is_named
    return has_lesion_name


def _measure_case(mask: np.ndarray, spacing: Sequence[float]) -> _Case:
    # cc3d skips the value 0, so padding becomes 1 and the background 2.
    shifted = np.atleast_3d(mask).astype(np.int32, order="C").clip(-1) + 2
    shape = np.array(shifted.shape)
    is_spatial = shape > 1
    voxel_size = np.where(is_spatial, [*spacing, 1, 1, 1][:3], 1)
    contacts: dict[int, Counter[int]] = {}
    for pair, face_count in cc3d.contacts(shifted, connectivity=6, surface_area=False).items():
        for value, neighbour in (pair, pair[::-1]):
            contacts.setdefault(value - 2, Counter())[neighbour - 2] = int(face_count)
    is_foreground = shifted > 2
    components, count = cc3d.connected_components(shifted * is_foreground, return_N=True)
    component_values = np.zeros(count + 1, int)
    component_values[components[is_foreground]] = shifted[is_foreground] - 2
    statistics, case = cc3d.statistics(components), {}
    volumes = statistics["voxel_counts"] * voxel_size.prod()
    for value in np.unique(component_values[1:]).tolist():
        largest = np.argmax(volumes * (component_values == value))
        bounds = np.array([(s.start, s.stop) for s in statistics["bounding_boxes"][largest]])
        case[value] = _Occurrence(
            volume=volumes[component_values == value].sum(),
            centroid=(statistics["centroids"][largest] - (shape - 1) / 2) * voxel_size,
            diameter=volumes[largest] ** (1 / max(1, is_spatial.sum())),
            touches_border=((bounds[:, 0] == 0) | (bounds[:, 1] == shape))[is_spatial].any(),
            contacts=contacts.get(value, Counter()),
        )
    return case


def _is_lesion(value: int, named: set[int], cases: list[_Case], ignore_label: int | None) -> bool:
    cases = [case for case in cases if value in case]
    occurrences = [case[value] for case in cases]
    if not cases or np.mean([o.touches_border for o in occurrences]) > _MAX_BORDER_CASE_FRACTION:
        return False
    if value in named:
        has_few_cases = len(cases) < _MIN_CASE_COUNT
        return has_few_cases or _compute_position_spread(value, named, cases) > _MIN_NAMED_SPREAD
    # The border and sparse annotation make an organ's volume vary too.
    volumes = [
        o.volume for o in occurrences if not (o.touches_border or ignore_label in o.contacts)
    ]
    return bool(
        len(volumes) >= _MIN_CASE_COUNT
        and np.percentile(volumes, 75) > _MIN_VOLUME_RATIO * np.percentile(volumes, 25)
        and _compute_position_spread(value, named, cases) > _MIN_UNNAMED_SPREAD
    )


def _compute_position_spread(value: int, named: set[int], cases: list[_Case]) -> float:
    """The interquartile range of the centroid over ``cases``, in median diameters.

    It is the median over the three axes, since an organ also varies along one axis if it is
    bilateral or if the scan range varies. It is the minimum over the reference points, which are
    the image centre and each label that occurs in most of ``cases`` and is not a ``named`` lesion.
    """
    offset_lists = [[case[value].centroid for case in cases]]
    for other, case_count in Counter(other for case in cases for other in case).items():
        if other not in {value, *named} and case_count > 0.8 * len(cases):
            offset_lists.append(
                [c[value].centroid - c[other].centroid for c in cases if other in c]
            )
    ranges = (np.subtract(*np.percentile(offsets, (75, 25), axis=0)) for offsets in offset_lists)
    diameter = np.median([case[value].diameter for case in cases])
    return float(min(map(np.median, ranges)) / diameter)


def _has_contralateral_label(value: int, lesions: set[int], cases: list[_Case]) -> bool:
    """Whether ``value`` and another of ``lesions`` stay on opposite sides of the image centre."""

    def get_sides(label: int) -> np.ndarray:
        signs = [np.sign(case[label].centroid) for case in cases if label in case]
        mean_signs = np.mean(signs, axis=0) * (len(signs) >= _MIN_CASE_COUNT)
        return np.sign(mean_signs) * (np.abs(mean_signs) > 0.9)

    return any((get_sides(value) * get_sides(other) < 0).any() for other in lesions)


def _find_hosts(
    value: int, lesions: set[int], cases: list[_Case], ignore_label: int | None
) -> frozenset[int]:
    """The foreground labels that surround ``value``, or else the background.

    A tumour at the surface of an organ touches the background too, which is not its host.
    """
    foreground_fractions, main_neighbours = [], Counter[int]()
    for case in (case for case in cases if value in case):
        # A lesion inside another lesion, such as a necrotic core, has the host of the outer one.
        parts = {value} | (lesions & case[value].contacts.keys())
        contacts = sum((case[part].contacts for part in parts), Counter[int]())
        contacts = Counter(
            {v: n for v, n in contacts.items() if v not in {-1, ignore_label, *lesions}}
        )
        if face_count := contacts.total():
            foreground_fractions.append(1 - contacts.pop(0, 0) / face_count)
            main_neighbours.update(neighbour for neighbour, _ in contacts.most_common(1))
    if not foreground_fractions:
        return frozenset()
    if np.mean(foreground_fractions) < _MIN_FOREGROUND_CONTACT_FRACTION:
        return frozenset({0})
    min_case_count = _MIN_HOST_CASE_FRACTION * len(foreground_fractions)
    return frozenset(v for v, count in main_neighbours.items() if count >= min_case_count)
