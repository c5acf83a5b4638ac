"""A sidecar file of a predicted mask, with a confidence for each lesion.

It holds one voxel for each lesion, so a FROC curve needs no stored probabilities. It is independent
of the reference mask, which may be corrected later.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_sunetpp.storage.documents import (
    check_format,
    compute_file_digest,
    make_corrupt_file_error,
    read_json_or_empty,
)
from nnunet_sunetpp.storage.label_sets import Region, format_region_key
from nnunet_sunetpp.utils.atomic import write_text

PEAKS_FORMAT = 1


@dataclass(frozen=True)
class Peaks:
    """Each candidate's most probable voxel, as a row of (z, y, x), and its probability."""

    voxels: np.ndarray
    confidence: np.ndarray


@dataclass(frozen=True)
class PeakRecord:
    mask: Path
    case: str

    @property
    def path(self) -> Path:
        return self.mask.with_name(f"{self.case}.peaks.json")

    @property
    def probabilities(self) -> Path:
        return self.mask.with_name(f"{self.case}.npz")

    def save(self, peaks: Mapping[Region, Peaks], from_file: bool = False) -> None:
        """``from_file`` means that ``peaks`` were computed from the saved probabilities."""
        labels = {
            format_region_key(region): {
                "zyx": region_peaks.voxels.tolist(),
                "confidence": region_peaks.confidence.tolist(),
            }
            for region, region_peaks in peaks.items()
        }
        content = {
            "format": PEAKS_FORMAT,
            "mask": compute_file_digest(self.mask),
            "npz_bytes": self.probabilities.stat().st_size if from_file else None,
            "labels": labels,
        }
        write_text(self.path, json.dumps(content) + "\n")

    def load(self) -> dict[Region, Peaks] | None:
        """``None`` if there is no record, or if it belongs to an earlier prediction."""
        if not (stored := read_json_or_empty(self.path)):
            return None
        check_format(stored.get("format"), PEAKS_FORMAT, self.path)
        if stored.get("mask") != compute_file_digest(self.mask):
            return None
        # Two trainings can give the same mask, such as an empty one, from other probabilities.
        size = stored.get("npz_bytes")
        if size and self.probabilities.exists() and self.probabilities.stat().st_size != size:
            return None
        try:
            return {
                tuple(map(int, key.split("+"))): Peaks(
                    np.array(entry["zyx"], int).reshape(len(entry["confidence"]), 3),
                    np.array(entry["confidence"], float),
                )
                for key, entry in stored["labels"].items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise make_corrupt_file_error(self.path, repr(error)) from error
