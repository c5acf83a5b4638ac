"""Computes the statistics and overlay that stay in memory after a case is written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_sunetpp.dataset_conversion.case_loading import LoadedCase
from nnunet_sunetpp.evaluation.lesions import find_lesions
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.duplicates import compute_scan_signature
from nnunet_sunetpp.imaging.scans.names import split_words
from nnunet_sunetpp.imaging.sides import LEFT_WORDS, RIGHT_WORDS
from nnunet_sunetpp.report.overlay import render_overlay_jpeg
from nnunet_sunetpp.storage.structures import StructureEvidence


@dataclass(frozen=True)
class CaseSummary:
    """``components`` gives, for each label, the voxel counts of its 6-connected components."""

    size: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    spacing_is_known: bool
    modality: str
    channel_modalities: list[str]
    pet_units: list[str]
    patient_id: str
    signatures: list[str]
    components: list[np.ndarray]
    overlay: bytes
    unannotated: list[str]
    evidence: StructureEvidence
    annotation_usage: dict[str, bool]

    @property
    def label_voxels(self) -> np.ndarray:
        return np.array([component_sizes.sum() for component_sizes in self.components])

    @property
    def voxel_mm3(self) -> float:
        return math.prod(self.spacing_mm)


def summarise_case(
    case: LoadedCase, label_names: Sequence[str], warnings: list[str]
) -> CaseSummary:
    grid = case.channels[0].grid
    components = [np.zeros(0, int) for _ in label_names]
    if case.labels is not None:
        cropped_labels = case.labels.crop_to_nonzero()
        centres_mm = {}
        for index, name in enumerate(label_names):
            label_mask = Volume(
                cropped_labels.array == index + 1, cropped_labels.grid
            ).crop_to_nonzero()
            if label_mask.array.any():
                _, components[index] = find_lesions(label_mask.array)
                centres_mm[name] = label_mask.grid.compute_corners_mm().mean(axis=0)
        warnings.extend(_detect_swapped_sides(centres_mm))
    return CaseSummary(
        size=grid.size,
        spacing_mm=tuple(grid.spacing_mm.tolist()),
        spacing_is_known=case.spacing_is_known,
        modality=case.modality,
        channel_modalities=case.channel_modalities,
        pet_units=case.pet_units,
        patient_id=case.patient_id,
        signatures=[compute_scan_signature(channel.array) for channel in case.channels],
        components=components,
        overlay=render_overlay_jpeg(case.channels[0], case.labels, is_ct=case.modality == "CT"),
        unannotated=case.unannotated,
        evidence=case.evidence,
        annotation_usage=case.annotation_usage,
    )


def _detect_swapped_sides(centres_mm: dict[str, np.ndarray]) -> list[str]:
    """Return a warning per swapped pair. In ``centres_mm`` (LPS), x increases to the left."""

    def index_labels_by_organ(side_words: frozenset[str]) -> dict[frozenset[str], str]:
        return {
            frozenset(split_words(name)) - side_words: name
            for name in centres_mm
            if side_words & set(split_words(name))
        }

    right_labels = index_labels_by_organ(RIGHT_WORDS)
    return [
        f"Left and right look swapped: {left_label} lies to the patient's right of "
        f"{right_labels[organ]}. Nothing was changed, so check the source."
        for organ, left_label in index_labels_by_organ(LEFT_WORDS).items()
        if organ in right_labels and centres_mm[left_label][0] < centres_mm[right_labels[organ]][0]
    ]
