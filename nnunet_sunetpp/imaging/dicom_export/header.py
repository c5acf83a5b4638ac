"""The attributes common to RTSTRUCT and SEG: patient, study, series and image references."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, Literal

from pydicom import DataElement, Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import DA, TM

from nnunet_sunetpp import __version__
from nnunet_sunetpp.imaging.dicom.files import (
    get_frame_value,
    parse_optional_number,
    read_dataset,
    wrap_read_errors,
)
from nnunet_sunetpp.imaging.dicom.frames import Frame
from nnunet_sunetpp.imaging.dicom.review_status import (
    AUTOMATIC_DESCRIPTION,
    AUTOMATIC_LABEL,
    MANUFACTURER,
)
from nnunet_sunetpp.imaging.dicom.series import Series

AlgorithmType = Literal["AUTOMATIC", "SEMIAUTOMATIC", "MANUAL"]

# Archives match on these, so they are copied even where they are too long. They may be empty.
_IDENTITY_KEYWORDS = (
    *("PatientName", "PatientID", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
    "PositionReferenceIndicator",
)
_OPTIONAL_KEYWORDS = (
    *("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved"),
    *("DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
_VALIDATORS: dict[str, Callable[[str], object]] = {
    "PatientBirthDate": DA,
    "StudyDate": DA,
    "StudyTime": TM,
    "PatientSex": ("M", "F", "O").index,
}
_SERIES_NUMBER_OFFSET = 1000


@dataclass(frozen=True)
class Generation:
    """How the structures were made. ``algorithm`` ends with ``model_version``, if there is one."""

    algorithm_type: AlgorithmType
    algorithm: str
    model_version: str

    @property
    def is_automatic(self) -> bool:
        return self.algorithm_type == "AUTOMATIC"

    @property
    def label(self) -> str:
        return AUTOMATIC_LABEL if self.is_automatic else "UNAPPROVED"

    @property
    def description(self) -> str:
        return AUTOMATIC_DESCRIPTION.replace("Automatic", self.algorithm_type.capitalize())


@dataclass(frozen=True, eq=False)
class Source:
    """The series that an export references. ``header`` holds the export's common attributes."""

    header: Dataset
    series_uid: str
    sop_class_uid: str
    frames: list[Frame]
    sop_uids: list[str]
    is_multiframe: bool
    is_lossy: bool
    spacing_mm: float
    thickness_mm: float

    def make_reference(self, z: int, include_frame_number: bool = True) -> Dataset:
        """A reference to slice ``z``, or to its file if ``include_frame_number`` is false."""
        reference = make_item(
            ReferencedSOPClassUID=self.sop_class_uid, ReferencedSOPInstanceUID=self.sop_uids[z]
        )
        if self.is_multiframe and include_frame_number:
            reference.ReferencedFrameNumber = self.frames[z].number + 1
        return reference


def make_item(**attributes: Any) -> Dataset:
    elements = (
        DataElement(*_lookup_tag_and_vr(keyword), value) for keyword, value in attributes.items()
    )
    return Dataset({element.tag: element for element in elements})


@cache
def _lookup_tag_and_vr(keyword: str) -> tuple[BaseTag, str]:
    return Tag(keyword), dictionary_VR(keyword)


def generate_uid() -> str:
    """A UID derived from a random UUID, which needs no registered root."""
    return uid.generate_uid(prefix=None)


def read_source(series: Series, spacing_mm: float, warnings: list[str]) -> Source:
    frames = series.sort_frames()
    generated_uids: dict[str, str] = defaultdict(generate_uid)
    # read_frames substitutes the file's path for a missing SOPInstanceUID.
    sop_uids = [
        generated_uids[f.sop_uid] if f.sop_uid == str(f.path) else f.sop_uid for f in frames
    ]
    with wrap_read_errors(frames[0].path):
        image = read_dataset(frames[0].path)
        header = _copy_patient_and_study(image, warnings)
        header.update(_make_series_attributes(series))
        header.StudyInstanceUID = image.get("StudyInstanceUID") or generated_uids["study"]
        header.FrameOfReferenceUID = (
            series.frame_of_reference or generated_uids["frame of reference"]
        )
        thickness = get_frame_value(
            image, frames[0].number, "PixelMeasuresSequence", "SliceThickness"
        )
        source = Source(
            header=header,
            series_uid=series.uid or generated_uids["series"],
            sop_class_uid=image.get("SOPClassUID")
            or image.file_meta.get("MediaStorageSOPClassUID")
            or (uid.CTImageStorage if series.modality == "CT" else uid.MRImageStorage),
            frames=frames,
            sop_uids=sop_uids,
            is_multiframe="PerFrameFunctionalGroupsSequence" in image,
            is_lossy=image.get("LossyImageCompression") == "01",
            spacing_mm=spacing_mm,
            thickness_mm=abs(parse_optional_number(thickness, 0)) or spacing_mm,
        )
    if generated_uids:
        warnings.append(
            "The scan lacks UIDs for its study, series, slices or frame of reference, so new "
            "UIDs were made. A viewer may not link this file to the scan. If so, export the scan "
            "again with its UIDs."
        )
    return source


def _copy_patient_and_study(image: Dataset, warnings: list[str]) -> Dataset:
    copied_keywords = (*_IDENTITY_KEYWORDS, *filter(image.get, _OPTIONAL_KEYWORDS))
    header = make_item(**{keyword: image.get(keyword) or "" for keyword in copied_keywords})
    for keyword, validate in _VALIDATORS.items():
        value = str(image.get(keyword) or "")
        try:
            if value:
                validate(value)
        except ValueError:
            warnings.append(f"The scan's {keyword} is not valid, and was left empty.")
            value = ""
        setattr(header, keyword, value)
    return header


def _make_series_attributes(series: Series) -> Dataset:
    date, time = datetime.now().strftime("%Y%m%d %H%M%S").split()
    return make_item(
        SOPInstanceUID=generate_uid(),
        InstanceNumber=1,
        InstanceCreationDate=date,
        InstanceCreationTime=time,
        SeriesInstanceUID=generate_uid(),
        # After the scanner's own series, and still within the range of an integer string.
        SeriesNumber=_SERIES_NUMBER_OFFSET + abs(int(series.key.partition(".")[0])) % 10**9,
        SeriesDate=date,
        SeriesTime=time,
        Manufacturer=MANUFACTURER,
        ManufacturerModelName="sunetpp",
        SoftwareVersions=__version__,
    )


def choose_character_set(header: Dataset, names: list[str]) -> str:
    """Latin-1 if it can encode all text, since older planning systems do not read UTF-8."""
    text = "".join([*names, *(str(element.value) for element in header.iterall())])
    return "ISO_IR 100" if max(text) <= "\xff" else "ISO_IR 192"
