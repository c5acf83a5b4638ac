"""What a structure is, in DICOM's terms: its RTROIInterpretedType and its codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# The defined terms of RTROIInterpretedType, in DICOM PS3.3 C.8.8.8.1
ROI_TYPES = (
    *("ORGAN", "OAR", "GTV", "CTV", "PTV", "EXTERNAL", "AVOIDANCE", "TREATED_VOLUME"),
    *("IRRAD_VOLUME", "BOLUS", "MARKER", "REGISTRATION", "ISOCENTER", "CONTRAST_AGENT", "CAVITY"),
    *("BRACHY_CHANNEL", "BRACHY_ACCESSORY", "BRACHY_SRC_APP", "BRACHY_CHNL_SHLD", "SUPPORT"),
    *("FIXATION", "DOSE_REGION", "CONTROL", "DOSE_MEASUREMENT", "DEVICE"),
)


class Code(NamedTuple):
    value: str
    scheme: str
    meaning: str

    @property
    def is_valid(self) -> bool:
        """Whether each field is printable text within the length limit of its DICOM attribute."""
        return all(
            isinstance(text, str)
            and 0 < len(text.strip().encode()) <= max_bytes
            and text.isprintable()
            and "\\" not in text
            for text, max_bytes in zip(self, (16, 16, 64), strict=True)
        )


TISSUE = Code("85756007", "SCT", "Tissue")
ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")


@dataclass(frozen=True)
class Terminology:
    """``code``, ``modifier`` and ``category`` are those of a SEG's segmented property."""

    roi_type: str = ""
    code: Code | None = None
    modifier: Code | None = None
    category: Code | None = None


def read_terminology(item: Any, code_keyword: str) -> Terminology:
    """Read an RT ROI observation or a segment, whose code sequence is ``code_keyword``.

    Invalid values, private codes and the generic code for tissue are omitted.
    """
    roi_type = str(item.get("RTROIInterpretedType") or "").upper()
    roi_type = roi_type if roi_type in ROI_TYPES else ""
    code = _read_code(item.get(code_keyword))
    if not code or code.meaning == TISSUE.meaning:
        return Terminology(roi_type)
    modifier = _read_code(
        item.get(code_keyword)[0].get("SegmentedPropertyTypeModifierCodeSequence")
    )
    category = _read_code(item.get("SegmentedPropertyCategoryCodeSequence"))
    return Terminology(roi_type, code, modifier, category)


def _read_code(items: Sequence[Any] | None) -> Code | None:
    if not items:
        return None
    code = Code(*map(items[0].get, ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")))
    return code if code.is_valid and not code.scheme.startswith("99") else None
