"""Reads mask files: one label map, or one binary file for each structure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import adopt_image_header, align_labels
from nnunet_sunetpp.imaging.dicom.annotations import Roi
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.scans.names import IMAGE_WORDS, MASK_WORDS, split_words
from nnunet_sunetpp.imaging.volumes.label_files import (
    Segment,
    format_value_counts,
    read_segmentation,
)


@dataclass(frozen=True)
class MaskFile:
    """``counts`` maps each nonzero value to its voxel count."""

    path: Path
    volume: Volume
    counts: dict[int, int]

    def map_to_grid(
        self, image_grid: Grid, value_mapping: dict[int, int], warnings: list[str]
    ) -> np.ndarray:
        """Return the mask on ``image_grid``. Values that are not in ``value_mapping`` become 0."""
        labels = np.zeros(self.volume.array.shape, np.uint8)
        present = {old: new for old, new in value_mapping.items() if old in self.counts}
        for z, plane in enumerate(self.volume.array):
            if plane.any():
                for old, new in present.items():
                    labels[z][plane == old] = new
        volume = adopt_image_header(
            Volume(labels, self.volume.grid), image_grid, self.path, warnings
        )
        return align_labels(volume, image_grid, self.path, warnings)


def extract_structure_name(name: str, case_names: Sequence[str]) -> str:
    """Return ``name`` without ``case_names`` and without generic words such as "mask".

    >>> extract_structure_name("P07_Femur_Head_L_mask", ["P07"])
    'femur head l'
    """
    text = f" {' '.join(split_words(name))} "
    for case_name in case_names:
        case_words = [
            word for word in split_words(case_name) if word not in MASK_WORDS | IMAGE_WORDS
        ]
        text = text.replace(f" {' '.join(case_words)} ", " ", 1)
    return " ".join(word for word in text.split() if word not in MASK_WORDS | IMAGE_WORDS)


def make_mask_roi(path: Path, name: str, read_mask: Callable[[Path], MaskFile]) -> Roi:
    def draw_mask(image_grid: Grid, warnings: list[str]) -> np.ndarray:
        mask = read_mask(path)
        if len(mask.counts) > 1:
            raise SunetppError(
                f"{path} should mark one structure, but it holds "
                f"{format_value_counts(mask.counts)}. If it is a label map of all structures, pick "
                "it alone with --annotation."
            )
        return mask.map_to_grid(image_grid, dict.fromkeys(mask.counts, 1), warnings)

    return Roi(name, path, draw_mask)


def read_segment_rois(path: Path, warnings: list[str]) -> list[Roi]:
    """The segments of a 3D Slicer file."""
    segmentation = read_segmentation(path, warnings)
    mask = MaskFile(path, segmentation.volume, segmentation.counts)

    def make_segment_roi(segment: Segment) -> Roi:
        values = dict.fromkeys(mask.counts.keys() & segment.values, 1)
        draw = (
            (lambda image_grid, warnings: mask.map_to_grid(image_grid, values, warnings))
            if values
            else None
        )
        return Roi(segment.name, path, draw, "no voxels")

    return list(map(make_segment_roi, segmentation.segments))
