"""The structures that an exported object holds, and names that DICOM can store."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnunet_sunetpp.imaging.dicom.terminology import (
    ABNORMAL_STRUCTURE,
    ANATOMICAL_STRUCTURE,
    TISSUE,
    Code,
    Terminology,
)
from nnunet_sunetpp.imaging.nesting import add_nested_components, select_values

# DICOM's limit is in characters, but many readers count bytes.
_MAX_NAME_BYTES = 64
_CATEGORY_BY_ROI_TYPE = {
    **dict.fromkeys(("ORGAN", "OAR", "EXTERNAL"), ANATOMICAL_STRUCTURE),
    "GTV": ABNORMAL_STRUCTURE,
}


@dataclass(frozen=True)
class Structure:
    """The voxels that hold any of ``values``. Structures may share values, as regions do.

    Components of ``nested_values`` that touch those voxels are part of the structure too.
    ``clinical_name`` replaces ``name`` in DICOM files.
    """

    name: str
    values: tuple[int, ...]
    colour: tuple[int, int, int]
    nested_values: tuple[int, ...] = ()
    clinical_name: str = ""
    terminology: Terminology = field(default_factory=Terminology)

    @property
    def category(self) -> Code:
        terminology = self.terminology
        default = _CATEGORY_BY_ROI_TYPE.get(terminology.roi_type) if terminology.code else None
        return terminology.category or default or TISSUE

    def mask(self, labels: np.ndarray) -> np.ndarray:
        """``labels`` must be a whole 3D label map if there are ``nested_values``."""
        mask = select_values(labels, self.values)
        if self.nested_values:
            return add_nested_components(mask, select_values(labels, self.nested_values))
        return mask


def sanitize_name(name: str) -> str:
    """Replace backslashes and control characters, and truncate to ``_MAX_NAME_BYTES``.

    The middle is removed, since the end of ``name`` often gives the laterality.
    """
    name = "".join(c if c.isprintable() else " " for c in name).replace("\\", "/").strip()
    if len(encoded := name.encode()) <= _MAX_NAME_BYTES:
        return name
    half = (_MAX_NAME_BYTES - len("...")) // 2
    return (encoded[:half] + b"..." + encoded[-half:]).decode(errors="ignore")


def sanitize_structure_names(
    structures: Sequence[Structure], warnings: list[str]
) -> list[Structure]:
    """Make the names valid and case-insensitively unique, as planning systems require."""
    renamed: dict[str, Structure] = {}
    for number, structure in enumerate(structures, 1):
        requested_name = structure.clinical_name or structure.name
        name, suffix = sanitize_name(requested_name) or f"Structure {number}", 1
        while name.casefold() in renamed:
            name = sanitize_name(f"{requested_name} {(suffix := suffix + 1)}")
        if name != requested_name:
            warnings.append(
                f'Structure {number} is named "{name}" in the export, because DICOM needs '
                "short, unique names without special characters."
            )
        renamed[name.casefold()] = replace(structure, name=name)
    return list(renamed.values())
