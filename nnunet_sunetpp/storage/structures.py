"""Each label's clinical name, DICOM type and codes, and the labels that are nested in it.

They are stored in the entry ``structures`` of dataset.json, which nnU-Net copies into each model.
Users may edit it, and every key is optional::

    "structures": {
        "liver": {
            "name": "Liver",
            "type": "ORGAN",
            "code": ["10200004", "SCT", "Liver"],
            "contains": ["tumour"]
        }
    }

``modifier`` and ``category`` are codes like ``code``. A converter collects one
``StructureEvidence`` for each case, and stores the result of ``build_structures_entry``. When a
data set grows, the name and the clinical name of a label must match an ROI, as exports use them.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.terminology import ROI_TYPES, Code, Terminology
from nnunet_sunetpp.utils.reporting import log

STRUCTURES_KEY = "structures"
_CODE_KEYS = ("code", "modifier", "category")


@dataclass(frozen=True)
class StructureRecord:
    """``name`` is the clinical name, if it differs from the label's. ``contains`` names labels."""

    name: str = ""
    terminology: Terminology = field(default_factory=Terminology)
    contains: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        stored = {
            "name": self.name,
            "type": self.terminology.roi_type,
            **{key: list(getattr(self.terminology, key) or ()) for key in _CODE_KEYS},
            "contains": list(self.contains),
        }
        return {key: value for key, value in stored.items() if value}

    @classmethod
    def from_json(cls, stored: object, label_names: Sequence[str]) -> Self:
        """Raise ``ValueError`` with the reason if ``stored`` is invalid."""
        keys = ("name", "type", *_CODE_KEYS, "contains")
        if not isinstance(stored, dict) or stored.keys() - keys:
            raise ValueError(f"must be a JSON object, whose keys can be {', '.join(keys)}")
        name, roi_type = stored.get("name", ""), stored.get("type", "")
        contains = stored.get("contains", [])
        if not isinstance(name, str):
            raise ValueError('has a "name" that is not text')
        if roi_type not in ("", *ROI_TYPES):
            raise ValueError(f'has the unknown "type" {roi_type}. Choose {", ".join(ROI_TYPES)}')
        if not isinstance(contains, list) or any(n not in label_names for n in contains):
            raise ValueError(f'needs a list of labels in "contains": {", ".join(label_names)}')
        codes = (_parse_code(stored[key]) if key in stored else None for key in _CODE_KEYS)
        return cls(name, Terminology(roi_type, *codes), tuple(contains))


def _parse_code(stored: object) -> Code:
    if isinstance(stored, list) and len(stored) == 3 and Code(*stored).is_valid:
        return Code(*stored)
    raise ValueError(
        f"has the invalid code {json.dumps(stored)}. Give its value, scheme and meaning as text, "
        'as in ["10200004", "SCT", "Liver"]'
    )


def parse_structure_records(
    dataset_json: Mapping[str, Any], label_names: Sequence[str], path: Path
) -> dict[str, StructureRecord]:
    """Return a record for each of ``label_names``. ``path`` is the source of ``dataset_json``."""
    entry = dataset_json.get(STRUCTURES_KEY, {})
    if not isinstance(entry, dict) or entry.keys() - label_names:
        raise SunetppError(
            f'"{STRUCTURES_KEY}" in {path} must map label names to JSON objects, and the names '
            f"are: {', '.join(label_names)}."
        )
    records = {}
    for name in label_names:
        try:
            records[name] = StructureRecord.from_json(entry.get(name, {}), label_names)
        except ValueError as error:
            raise SunetppError(f'"{name}" under "{STRUCTURES_KEY}" in {path} {error}.') from error
    for name in records:
        if name in list_nested_labels(name, records):
            raise SunetppError(
                f'"{name}" under "{STRUCTURES_KEY}" in {path} contains itself, directly or through '
                'another label. Correct "contains".'
            )
    return records


def list_nested_labels(name: str, records: Mapping[str, StructureRecord]) -> list[str]:
    """Return the labels that ``name`` contains, directly or through another label."""
    nested = list(records[name].contains)
    for inner in nested:
        nested += [label for label in records[inner].contains if label not in nested]
    return nested


@dataclass
class StructureEvidence:
    """What one case's source says about the labels, by label name. It identifies no patient.

    ``terminologies`` has the ``Roi.terminology`` of an ROI of each label. ``nesting`` is the result
    of ``imaging.nesting.detect_nesting``. An overlap of a nested pair is no repair.
    """

    terminologies: dict[str, Terminology] = field(default_factory=dict)
    nesting: dict[tuple[str, str], bool] = field(default_factory=dict)


def build_structures_entry(
    label_names: Sequence[str],
    cases: Sequence[StructureEvidence],
    defaults: Mapping[str, StructureRecord],
    existing: Mapping[str, Any] | None = None,
) -> dict[str, dict[str, Any]]:
    """Return the value for ``STRUCTURES_KEY``.

    Each key comes from ``existing``, the entry of a data set that grows, or else from
    ``defaults``, a preset's records, or else from the majority of ``cases``.
    """
    entry = {}
    for name in label_names:
        sources = [
            StructureRecord(terminology=case.terminologies[name]).to_json()
            for case in cases
            if name in case.terminologies
        ]
        candidates = [
            (existing or {}).get(name, {}),
            defaults.get(name, StructureRecord()).to_json(),
            *sorted(sources, key=lambda source: -sources.count(source)),
        ]
        # A modifier and a category are valid only with their code.
        codes = next((candidate for candidate in candidates if "code" in candidate), {})
        record = {
            key: next(candidate[key] for candidate in candidates if key in candidate)
            for key in ("name", "type", "contains")
            if any(key in candidate for candidate in candidates)
        }
        entry[name] = record | {k: codes[k] for k in _CODE_KEYS if k in codes} | candidates[0]
    _add_nesting(entry, cases)
    return {name: record for name, record in entry.items() if record}


def _add_nesting(entry: dict[str, dict[str, Any]], cases: Sequence[StructureEvidence]) -> None:
    """Set ``contains`` in each record that lacks it, by the majority of ``cases``."""
    votes = Counter(vote for case in cases for vote in case.nesting.items())
    contains = {name: tuple(record.get("contains", ())) for name, record in entry.items()}
    records = {name: StructureRecord(contains=labels) for name, labels in contains.items()}
    for ((outer, inner), is_nested), count in votes.most_common():
        if (
            is_nested
            and "contains" not in entry[outer]
            and count >= votes[(outer, inner), False] + votes[(inner, outer), False]
            and outer not in list_nested_labels(inner, records)
        ):
            records[outer] = StructureRecord(contains=(*records[outer].contains, inner))
    for ((outer, inner), is_nested), count in votes.items():
        entry[outer].setdefault("contains", list(records[outer].contains))
        if is_nested and inner not in list_nested_labels(outer, records):
            log.warning(
                f"{inner} lies inside {outer} in {count} case(s), but not in the others, so "
                f'exports of {outer} leave it out. To include it, add it to "contains" under '
                f'"{STRUCTURES_KEY}" in dataset.json.'
            )
