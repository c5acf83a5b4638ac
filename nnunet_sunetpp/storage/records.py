"""The records of a fold's data, training and validation, which the fairness check reads."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from nibabel import aff2axcodes

from nnunet_sunetpp.errors import format_truncated_list
from nnunet_sunetpp.imaging.geometry import get_orientation_code
from nnunet_sunetpp.nnunet_compat import CHECKPOINT_SUFFIX
from nnunet_sunetpp.storage.documents import (
    check_format,
    compute_file_digest,
    make_corrupt_file_error,
    read_json,
)
from nnunet_sunetpp.storage.pickles import read_properties
from nnunet_sunetpp.utils.atomic import write_json

_VALIDATION_FILE = "sunetpp.json"
_STATE_FORMAT = _VALIDATION_FORMAT = 1
_ORIENTATION_SAMPLE_SIZE = 200


@dataclass
class DataState:
    """The state of a data set at one time. Unknown checksums are omitted.

    ``meaning`` is the label schema. ``cases`` maps each case to the checksums of its ``image`` and
    ``mask``, and the ``signatures`` of its channels. ``known_changes`` were detected before the
    files that they were detected in were overwritten.
    """

    meaning: dict[str, Any]
    cases: dict[str, dict[str, Any]]
    known_changes: list[str] = field(default_factory=list)

    def list_changes(self, current: Self, is_partial: bool = False) -> list[str]:
        """Describe each difference from ``current``. With ``is_partial``, ignore added cases."""
        changed_keys = [key for key, value in self.meaning.items() if current.meaning[key] != value]
        changes = [f"the {key} in dataset.json changed" for key in changed_keys]
        added = () if is_partial else current.cases.keys() - self.cases.keys()
        for verb, cases in (
            ("removed", self.cases.keys() - current.cases.keys()),
            ("added", added),
        ):
            if cases:
                names = format_truncated_list(sorted(cases))
                changes.append(f"{names} {'was' if len(cases) == 1 else 'were'} {verb}")
        changed_files = [
            (case, kind)
            for case, digests in self.cases.items()
            for kind in ("image", "mask")
            if digests.get(kind)
            and current.cases.get(case, {}).get(kind) not in (digests[kind], None)
        ]
        return self.known_changes + changes + describe_changed_files(changed_files)

    def to_json(self) -> dict[str, Any]:
        return {"meaning": self.meaning, "cases": self.cases, "known_changes": self.known_changes}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["meaning"], stored["cases"], stored.get("known_changes", []))

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"format": _STATE_FORMAT} | self.to_json())

    @classmethod
    def load(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        stored = read_json(path)
        check_format(stored.pop("format", None), _STATE_FORMAT, path)
        try:
            return cls.from_json(stored)
        except KeyError as error:
            raise make_corrupt_file_error(path, f"it has no entry {error}") from error


def describe_changed_files(changed_files: Sequence[tuple[str, str | None]]) -> list[str]:
    """``changed_files`` pairs a case with "image" or "mask"."""
    return [
        f"the {kind}{'s' * (len(cases) > 1)} of {format_truncated_list(cases)} changed"
        for kind in ("image", "mask")
        if (cases := [case for case, changed_kind in changed_files if changed_kind == kind])
    ]


@dataclass
class Origin:
    """A source of pretrained weights. ``cases`` has its training cases' signatures, if known."""

    name: str
    dataset: str = ""
    cases: dict[str, list[str]] | None = None

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "dataset": self.dataset, "cases": self.cases}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(name=stored["name"], dataset=stored["dataset"], cases=stored["cases"])


@dataclass
class TrainingRecord:
    """Values accumulate over all processes that have trained the fold.

    ``label_digests`` has an entry for each case that was ever trained on. ``pretrained`` is
    ``None`` if unknown. ``traits`` is the run metadata, such as the network's class.
    """

    label_digests: dict[str, str] = field(default_factory=dict)
    orientations: list[str] = field(default_factory=list)
    iterations: int = 0
    pretrained: bool | None = False
    peak_memory_bytes: int = 0
    data: DataState | None = None
    origins: list[Origin] = field(default_factory=list)
    traits: dict[str, str] = field(default_factory=dict)
    nnunet_versions: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "label_digests": self.label_digests,
            "orientations": self.orientations,
            "iterations": self.iterations,
            "pretrained": self.pretrained,
            "peak_memory_bytes": self.peak_memory_bytes,
            "data": self.data and self.data.to_json(),
            "origins": [origin.to_json() for origin in self.origins],
            "traits": self.traits,
            "nnunet_versions": self.nnunet_versions,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Checkpoint format 2 lacks ``data``, ``origins`` and ``traits``. Up to 3, only 2.8 ran."""
        return cls(
            label_digests=dict(stored["label_digests"]),
            orientations=stored["orientations"],
            iterations=stored["iterations"],
            pretrained=stored["pretrained"],
            peak_memory_bytes=stored["peak_memory_bytes"],
            data=DataState.from_json(stored["data"]) if stored.get("data") else None,
            origins=list(map(Origin.from_json, stored.get("origins", ()))),
            traits=stored.get("traits", {}),
            nnunet_versions=stored.get("nnunet_versions", ["2.8"]),
        )

    @property
    def all_origins(self) -> list[Origin]:
        unrecorded = [Origin("weights that were not recorded")] if self.pretrained else []
        return self.origins or unrecorded

    def add_cases(self, cases: Iterable[str], references: Path, file_extension: str) -> None:
        for case in map(str, cases):
            self.label_digests.setdefault(
                case, compute_file_digest(references / f"{case}{file_extension}")
            )

    def record_orientations(self, preprocessed: Path) -> None:
        """Record the images' orientations, most frequent first. Mask headers may be invalid."""
        counts: Counter[str] = Counter()
        for case in list(self.label_digests)[:_ORIENTATION_SAMPLE_SIZE]:
            counts.update(_get_orientation_codes(read_properties(preprocessed, case)))
        self.orientations = [code for code, _ in counts.most_common()]

    def record_peak_memory(self, device: torch.device) -> None:
        self.peak_memory_bytes = max(self.peak_memory_bytes, get_peak_memory_bytes(device))


@dataclass
class ValidationRecord:
    """The checkpoint that produced the validation masks, and each case's prediction time."""

    checkpoint: str | None
    has_probabilities: bool
    seconds: list[float] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "checkpoint": self.checkpoint,
            "has_probabilities": self.has_probabilities,
            "seconds": self.seconds,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        # The stem identifies a checkpoint, since nnU-Net converts between the file formats.
        name = stored["checkpoint"] and Path(stored["checkpoint"]).stem + CHECKPOINT_SUFFIX
        return cls(name, stored["has_probabilities"], stored["seconds"])

    def save(self, directory: Path) -> None:
        write_json(directory / _VALIDATION_FILE, {"format": _VALIDATION_FORMAT} | self.to_json())

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        if not (directory / _VALIDATION_FILE).exists():
            return None
        stored = read_json(directory / _VALIDATION_FILE)
        check_format(stored.get("format"), _VALIDATION_FORMAT, directory / _VALIDATION_FILE)
        return cls.from_json(stored)


def _get_orientation_codes(properties: dict[str, Any]) -> list[str]:
    if len(direction := properties.get("sitk_stuff", {}).get("direction", ())) == 9:
        return [get_orientation_code(direction)]
    affine = properties.get("nibabel_stuff", {}).get("original_affine")
    return [] if affine is None else ["".join(aff2axcodes(affine))]


def get_peak_memory_bytes(device: torch.device) -> int:
    """Return the peak of CUDA allocations, or else the process's peak RSS (0 on Windows)."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
