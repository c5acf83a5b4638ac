"""Reads the per-frame attributes of a DICOM image's header."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pydicom.multival import MultiValue

from nnunet_sunetpp.imaging.dicom.files import (
    Plane,
    count_frames,
    get_frame_value,
    parse_numbers,
    parse_optional_number,
    read_frame_plane,
)

# Attributes that are constant within a volume, in priority order, with their functional groups
SETTINGS = {
    "EffectiveEchoTime": "MREchoSequence",
    "EchoNumbers": "",
    "EchoTime": "",
    "DiffusionBValue": "MRDiffusionSequence",
    "DiffusionGradientOrientation": "",
    "DiffusionDirectionality": "MRDiffusionSequence",
    "FrameType": "MRImageFrameTypeSequence",
    "ImageType": "",
    "ComplexImageComponent": "MRImageFrameTypeSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "StackID": "FrameContentSequence",
    "TemporalPositionIdentifier": "",
    "InversionTime": "",
    "InversionTimes": "MRModifierSequence",
    "FlipAngle": "MRTimingAndRelatedParametersSequence",
    "ASLContext": "MRArterialSpinLabelingSequence",
    "NominalPercentageOfCardiacPhase": "CardiacSynchronizationSequence",
    "NominalPercentageOfRespiratoryPhase": "RespiratorySynchronizationSequence",
    "MonoenergeticEnergyEquivalent": "MultienergyCTCharacteristicsSequence",
    "KVP": "CTXRayDetailsSequence",
    "ConvolutionKernel": "CTReconstructionSequence",
    "ContrastBolusAgent": "",
    "SequenceName": "",
    "ScanningSequence": "",
    "ScanOptions": "",
    "SeriesDescription": "",
}
# The same in vendors' private tags: group, creator and element
PRIVATE_SETTINGS = {
    "Siemens b-value": (0x0019, "SIEMENS MR HEADER", 0x0C),
    "Siemens direction": (0x0019, "SIEMENS MR HEADER", 0x0E),
    "Siemens b-matrix": (0x0019, "SIEMENS MR HEADER", 0x27),
    "GE b-value": (0x0043, "GEMS_PARM_01", 0x39),
    "GE direction x": (0x0019, "GEMS_ACQU_01", 0xBB),
    "GE direction y": (0x0019, "GEMS_ACQU_01", 0xBC),
    "GE direction z": (0x0019, "GEMS_ACQU_01", 0xBD),
    "GE image type": (0x0043, "GEMS_PARM_01", 0x2F),
    "Philips b-value": (0x2001, "PHILIPS IMAGING DD 001", 0x03),
    "Philips direction": (0x2001, "PHILIPS IMAGING DD 001", 0x04),
    "Philips phase": (0x2001, "PHILIPS IMAGING DD 001", 0x08),
    "Philips direction RL": (0x2005, "PHILIPS MR IMAGING DD 001", 0xB0),
    "Philips direction AP": (0x2005, "PHILIPS MR IMAGING DD 001", 0xB1),
    "Philips direction FH": (0x2005, "PHILIPS MR IMAGING DD 001", 0xB2),
    "Philips b-value number": (0x2005, "PHILIPS MR IMAGING DD 005", 0x12),
    "Philips direction number": (0x2005, "PHILIPS MR IMAGING DD 005", 0x13),
    "UIH b-value": (0x0065, "IMAGE PRIVATE HEADER", 0x09),
    "UIH direction": (0x0065, "IMAGE PRIVATE HEADER", 0x37),
}
# Settings that may also change within a volume, as in a gated scan. Canon writes its diffusion
# directions into the comments.
VARIABLE_SETTINGS = {
    "RepetitionTime": "MRTimingAndRelatedParametersSequence",
    "EchoTrainLength": "MRTimingAndRelatedParametersSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "ImageComments": "",
}
# Attributes that give the time or order of acquisition
TIMING_TAGS = {
    "AcquisitionNumber": "",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "TriggerTime": "",
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
    "FrameReferenceTime": "",
    "FrameAcquisitionDateTime": "FrameContentSequence",
    "AcquisitionDateTime": "",
    "AcquisitionTime": "",
    "ContentTime": "",
}
_MOSAIC_TYPES = {"MOSAIC", "VFRAME"}


@dataclass(frozen=True, eq=False)
class Frame:
    """``tags`` maps each setting and timing tag that is in the header to its value as text."""

    path: Path
    number: int
    sop_uid: str
    instance: int
    plane: Plane
    slope: float
    intercept: float
    is_localiser: bool
    is_mosaic: bool
    tags: dict[str, str]

    def can_stack_with(self, other: "Frame") -> bool:
        return self.is_localiser == other.is_localiser and self.plane.is_parallel_copy_of(
            other.plane
        )


def parse_image_type(header: Dataset) -> set[str]:
    return set(_normalize_tag_value(header.get("ImageType") or "").upper().split("/"))


def read_frames(path: Path, header: Dataset) -> Iterator[Frame]:
    """The grey-scale frames that have a position."""
    if header.get("SamplesPerPixel") != 1 or "Rows" not in header or "Columns" not in header:
        return
    if header.get("Modality") == "RTDOSE":
        return
    image_types, private_tags = parse_image_type(header), _read_private_settings(header)
    for frame_index in range(count_frames(header, path)):
        if plane := read_frame_plane(header, frame_index):
            slope, intercept = (
                get_frame_value(header, frame_index, "PixelValueTransformationSequence", keyword)
                for keyword in ("RescaleSlope", "RescaleIntercept")
            )
            yield Frame(
                path=path,
                number=frame_index,
                sop_uid=str(header.get("SOPInstanceUID") or path),
                instance=int(parse_optional_number(header.get("InstanceNumber"), 0)),
                plane=plane,
                slope=parse_numbers(slope or 1).item() or 1.0,
                intercept=parse_numbers(intercept or 0).item(),
                is_localiser="LOCALIZER" in image_types,
                is_mosaic=bool(image_types & _MOSAIC_TYPES),
                tags=_read_public_tags(header, frame_index) | private_tags,
            )


def _read_public_tags(header: Dataset, frame_index: int) -> dict[str, str]:
    values = {
        keyword: get_frame_value(header, frame_index, group, keyword)
        for keyword, group in (SETTINGS | VARIABLE_SETTINGS | TIMING_TAGS).items()
    }
    direction_sequence = get_frame_value(
        header, frame_index, "MRDiffusionSequence", "DiffusionGradientDirectionSequence"
    )
    if direction_sequence:
        values["DiffusionGradientOrientation"] = direction_sequence[0].get(
            "DiffusionGradientOrientation"
        )
    return {
        keyword: _normalize_tag_value(value)
        for keyword, value in values.items()
        if value is not None
    }


def _read_private_settings(header: Dataset) -> dict[str, str]:
    blocks = {
        (tag >> 16, str(header[tag].value).strip().upper()): tag & 0xFF
        for tag in list(header.keys())
        if tag & 0x1FF00 == 0x10000
    }
    tags = {
        name: group << 16 | blocks[group, creator] << 8 | element
        for name, (group, creator, element) in PRIVATE_SETTINGS.items()
        if (group, creator) in blocks
    }
    return {
        name: _normalize_tag_value(header[tag].value) for name, tag in tags.items() if tag in header
    }


def _normalize_tag_value(value: Any) -> str:
    """A string that is equal for values that differ only by rounding or formatting."""
    if isinstance(value, list | MultiValue):
        return "/".join(map(_normalize_tag_value, value))
    if isinstance(value, int | float):
        return f"{round(float(value), 3) + 0.0:.12g}"
    return value.hex() if isinstance(value, bytes) else str(value).strip()
