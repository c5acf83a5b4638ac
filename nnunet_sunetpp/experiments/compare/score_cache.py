"""Caches each mask's scores between runs of compare, keyed by a checksum of all their inputs."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_sunetpp import __version__
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.candidates import Detections
from nnunet_sunetpp.evaluation.lesions import Lesions
from nnunet_sunetpp.evaluation.scores import Scores
from nnunet_sunetpp.storage.documents import read_json_or_empty
from nnunet_sunetpp.storage.label_sets import Region
from nnunet_sunetpp.utils.atomic import write_text

CACHE_DIRECTORY = "sunetpp_scores"
# Increment this when a score's definition or the cache format changes.
_REVISION = 4

CaseScores = dict[Region, Scores]


class ScoreCache:
    """The cache file of one run or ensemble on one set of cases. It may be deleted at any time."""

    def __init__(self, results_directory: Path, cache_key: Sequence[str]) -> None:
        self._path = results_directory / CACHE_DIRECTORY / f"{_compute_checksum(cache_key)}.json"
        self._cases, self._has_changed = read_json_or_empty(self._path), False

    def get(
        self, case: str, inputs: object, compute_scores: Callable[[], CaseScores]
    ) -> CaseScores:
        """Return the cached scores of ``case`` for ``inputs``, or else ``compute_scores()``."""
        key = _compute_checksum([__version__, _REVISION, inputs])
        with suppress(KeyError, TypeError, ValueError):
            if self._cases[case]["key"] == key:
                return {
                    tuple(region): _deserialize_scores(entry)
                    for region, entry in self._cases[case]["scores"]
                }
        scores = compute_scores()
        stored = [(region, _serialize_scores(entry)) for region, entry in scores.items()]
        self._cases[case], self._has_changed = {"key": key, "scores": stored}, True
        return scores

    def save(self) -> None:
        if self._has_changed:
            with suppress(OSError, SunetppError):  # The results may be read-only.
                self._path.parent.mkdir(exist_ok=True)
                write_text(self._path, _as_json(self._cases))


def _serialize_scores(scores: Scores) -> dict[str, Any]:
    detections = scores.detections
    return {
        "voxel_mm3": scores.voxel_mm3,
        "pixel_mm2": scores.pixel_mm2,
        "shared_voxels": scores.shared_voxels,
        "hd95_mm": scores.hd95_mm,
        "msd_mm": scores.msd_mm,
        "nsd": scores.nsd,
        "apl_mm": scores.apl_mm,
        "is_annotated": scores.is_annotated,
        "lesions": [(s.voxels, s.best_iou) for s in (scores.reference, scores.prediction)],
        "detections": detections
        and (detections.diameter_mm, detections.found_at, detections.false_at),
    }


def _deserialize_scores(stored: Mapping[str, Any]) -> Scores:
    reference, prediction = (
        Lesions(np.array(voxels, int), np.array(iou, float)) for voxels, iou in stored["lesions"]
    )
    detections = None
    if stored["detections"]:
        diameter_mm, found_at, false_at = (np.array(v, float) for v in stored["detections"])
        detections = Detections(diameter_mm, found_at, false_at, stored["is_annotated"])
    return Scores(
        voxel_mm3=stored["voxel_mm3"],
        pixel_mm2=stored["pixel_mm2"],
        shared_voxels=stored["shared_voxels"],
        hd95_mm=stored["hd95_mm"],
        msd_mm=stored["msd_mm"],
        nsd=stored["nsd"],
        apl_mm=stored["apl_mm"],
        is_annotated=stored["is_annotated"],
        reference=reference,
        prediction=prediction,
        detections=detections,
    )


def _as_json(content: object) -> str:
    return json.dumps(content, default=lambda array: array.tolist())


def _compute_checksum(content: object) -> str:
    return hashlib.sha256(_as_json(content).encode()).hexdigest()[:24]
