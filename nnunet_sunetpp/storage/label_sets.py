"""Which labels or regions to score, from a dataset.json or from the user."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.annotations import get_unannotated_regions
from nnunet_sunetpp.storage.dataset_json import get_patient_ids, read_dataset_json

Region = tuple[int, ...]


@dataclass(frozen=True)
class LabelSet:
    """``names`` maps each label or region to its name. If it is empty, every value is scored.

    ``unannotated`` maps each partial case to the labels that it cannot be scored on.
    """

    names: dict[Region, str] = field(default_factory=dict)
    declared: frozenset[int] = frozenset()
    ignore: int | None = None
    unknown_spacing: frozenset[str] = frozenset()
    source: Path | None = None
    patients: dict[str, str] = field(default_factory=dict)
    unannotated: dict[str, frozenset[Region]] = field(default_factory=dict)
    declared_regions: frozenset[Region] = frozenset()

    def get_ignore_label(self, case: str, values: Container[int]) -> int | None:
        """Return the one of a reference's ``values`` that is not scored, if there is one.

        A partial case has none, since its ignored voxels are outside every annotated label.
        """
        return self.ignore if self.ignore in values and case not in self.unannotated else None

    def is_annotated(self, case: str, values: Container[int], region: Region) -> bool:
        """``region`` may be a union of labels. A reference without ignored voxels is complete."""
        if case not in self.unannotated or self.ignore not in values:
            return True
        annotated = self.declared_regions - self.unannotated[case]
        return {*region} == {v for part in annotated if {*part} <= {*region} for v in part}


def format_region_key(region: Region) -> str:
    return "+".join(map(str, region))


def parse_regions(arguments: Sequence[str | int]) -> dict[Region, str]:
    parts = [str(text).split("+") for text in arguments]
    if not all(part.isdecimal() and int(part) for region in parts for part in region):
        raise SunetppError("--labels takes values above 0, and regions such as 1+2.")
    regions = (tuple(sorted(set(map(int, region)))) for region in parts)
    return {region: format_region_key(region) for region in regions}


def find_dataset_json(references: Path, predictions: Path) -> Path | None:
    """Return the dataset.json in ``references``, its parent or ``predictions``, if one exists."""
    directories = (references, references.parent, predictions)
    return next((path for f in directories if (path := f / "dataset.json").is_file()), None)


def read_label_set(path: Path) -> LabelSet:
    return parse_label_set(read_dataset_json(path), path)


def parse_label_set(dataset_json: Mapping[str, Any], path: Path) -> LabelSet:
    """``dataset_json`` is the content of the file ``path``."""
    try:
        labels = dict(dataset_json["labels"])
        if all(name.isdecimal() for name in labels):  # The Medical Segmentation Decathlon's format
            labels = {name: value for value, name in labels.items()}
        ignore = labels.pop("ignore", None)
        regions = {
            tuple(sorted(map(int, value if isinstance(value, list) else [value]))): name
            for name, value in labels.items()
        }
        return LabelSet(
            names={region: name for region, name in regions.items() if any(region)},
            declared=frozenset(value for region in regions for value in region),
            ignore=None if ignore is None else int(ignore),
            unknown_spacing=frozenset(dataset_json.get("sunetpp", {}).get("unknown_spacing", ())),
            source=path,
            patients=get_patient_ids(dataset_json),
            unannotated=get_unannotated_regions(dataset_json),
            declared_regions=frozenset(regions),
        )
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise SunetppError(
            f"Cannot read the labels in {path} ({error!r}). Name another file with --dataset-json."
        ) from error
