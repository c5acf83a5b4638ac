"""The private record of a conversion, which ``--add`` reads: the options, and each case's source.

It identifies patients, so it is stored beside the data set and not in it.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nnunet_sunetpp.dataset_conversion.outcome import CaseOutcome
from nnunet_sunetpp.dataset_conversion.request import CaseSource, Options
from nnunet_sunetpp.storage.documents import (
    DIGEST_LENGTH,
    check_format,
    make_corrupt_file_error,
    read_json,
)
from nnunet_sunetpp.utils.atomic import atomic_path

_FORMAT = 1
_STORED_OPTIONS = (
    *("labels", "ignore_rois", "allow_missing", "series", "annotations", "channels", "seed"),
    *("trust_positions", "spacings_mm", "patient_pattern", "test_fraction", "keep_pet_units"),
    "partial",
)


def get_record_path(dataset_directory: Path) -> Path:
    return dataset_directory.with_name(f".{dataset_directory.name}_conversion.json")


def compute_source_stamp(source: CaseSource) -> str:
    """Hash the files' paths, sizes and times. Unlike the mtime, no copy keeps the ctime."""
    paths = (*source.images, *source.masks, *source.unclassified_files, *source.other_files)
    statuses = ((str(path), path.stat()) for path in paths)
    states = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses]
    return hashlib.sha256(ascii([source.name, states]).encode()).hexdigest()[:DIGEST_LENGTH]


@dataclass
class CaseRecord:
    """``patient_id`` is ``None`` if unknown. ``stamps`` are the sources that were compared."""

    source_name: str
    patient_id: str | None
    signatures: list[str]
    stamps: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source_name,
            "patient_id": self.patient_id,
            "signatures": self.signatures,
            "stamps": self.stamps,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["source"], stored["patient_id"], stored["signatures"], stored["stamps"])


@dataclass
class ConversionRecord:
    """``extra_rois`` has the ROI names that later additions gave to each label.

    ``is_recovered`` means that the labels were inferred from an earlier release's source table.
    """

    options: Options
    version: int = 1
    cases: dict[str, CaseRecord] = field(default_factory=dict)
    extra_rois: dict[str, list[str]] = field(default_factory=dict)
    annotation_versions: dict[str, int] = field(default_factory=dict)
    is_recovered: bool = False

    def register_outcomes(self, outcomes: Iterable[CaseOutcome]) -> None:
        for outcome in outcomes:
            if not (summary := outcome.summary):
                continue
            new_record = CaseRecord(outcome.source.name, None, summary.signatures)
            record = self.cases.setdefault(outcome.case, new_record)
            record.source_name = record.source_name or outcome.source.name
            record.patient_id = record.patient_id or summary.patient_id
            record.stamps = list(dict.fromkeys([*record.stamps, outcome.stamp]))
            for digest, is_used in summary.annotation_usage.items():
                if is_used and outcome.status != "unchanged":
                    self.annotation_versions[digest] = self.version
                self.annotation_versions.setdefault(digest, int(is_used))

    def save(self, path: Path) -> None:
        stored = {
            "format": _FORMAT,
            "version": self.version,
            "options": {name: getattr(self.options, name) for name in _STORED_OPTIONS},
            "extra_rois": self.extra_rois,
            "is_recovered": self.is_recovered,
            "annotation_versions": self.annotation_versions,
            "cases": {case: record.to_json() for case, record in self.cases.items()},
        }
        with atomic_path(path) as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_text(json.dumps(stored, default=_to_builtin), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        stored = read_json(path)
        check_format(stored.get("format"), _FORMAT, path)
        try:
            return cls(
                options=Options(**{name: stored["options"][name] for name in _STORED_OPTIONS}),
                version=stored["version"],
                cases={case: CaseRecord.from_json(r) for case, r in stored["cases"].items()},
                extra_rois=stored["extra_rois"],
                annotation_versions=stored["annotation_versions"],
                is_recovered=stored["is_recovered"],
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise make_corrupt_file_error(path, repr(error)) from error


def _to_builtin(value: Any) -> Any:
    """Callers may give options as NumPy values, or as any mapping or collection."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)
