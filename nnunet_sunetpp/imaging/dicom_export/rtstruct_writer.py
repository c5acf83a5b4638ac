"""Makes an RT Structure Set whose contours follow the voxels' edges."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from nnunet_sunetpp.imaging.dicom.review_status import format_voxel_checksum
from nnunet_sunetpp.imaging.dicom.terminology import Code
from nnunet_sunetpp.imaging.dicom_export.header import Generation, Source, make_item
from nnunet_sunetpp.imaging.dicom_export.structures import Structure
from nnunet_sunetpp.imaging.dicom_export.tracing import trace_contours

# Retired, but still the class by which planning systems expect a study to be named.
_DETACHED_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def make_rtstruct(
    labels: np.ndarray, structures: Sequence[Structure], source: Source, generation: Generation
) -> Dataset:
    """``labels`` is on the source's grid. A structure without voxels is an ROI without contours."""
    header = source.header
    references = [source.make_reference(z) for z in range(len(labels))]
    series = make_item(SeriesInstanceUID=source.series_uid, ContourImageSequence=references)
    study = make_item(
        ReferencedSOPClassUID=_DETACHED_STUDY_CLASS,
        ReferencedSOPInstanceUID=header.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    dataset = make_item(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        OperatorsName="",
        StructureSetLabel=generation.label,
        StructureSetName=generation.algorithm,
        StructureSetDescription=f"{generation.description}. {generation.model_version}".strip(". "),
        StructureSetDate=header.SeriesDate,
        StructureSetTime=header.SeriesTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            make_item(
                FrameOfReferenceUID=header.FrameOfReferenceUID, RTReferencedStudySequence=[study]
            )
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    for number, structure in enumerate(structures, 1):
        mask = structure.mask(labels)
        dataset.StructureSetROISequence.append(
            make_item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=header.FrameOfReferenceUID,
                ROIName=structure.name,
                ROIGenerationAlgorithm=generation.algorithm_type,
                ROIGenerationDescription=generation.algorithm,
            )
        )
        if generation.is_automatic:
            dataset.StructureSetROISequence[-1].ROIDescription = format_voxel_checksum(mask)
        roi = make_item(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour))
        if contours := list(_iter_contour_items(mask, source, references)):
            roi.ContourSequence = contours
        dataset.ROIContourSequence.append(roi)
        dataset.RTROIObservationsSequence.append(_make_observation(number, structure))
    dataset.update(header)
    dataset.file_meta = FileMetaDataset()
    # With explicit VR a contour's text could not exceed 64 KB.
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return dataset


def _make_observation(number: int, structure: Structure) -> Dataset:
    terminology = structure.terminology
    observation = make_item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType=terminology.roi_type,
        ROIInterpreter="",
    )
    if terminology.code:
        code_item = _make_code_item(terminology.code)
        if modifier := terminology.modifier:
            code_item.SegmentedPropertyTypeModifierCodeSequence = [_make_code_item(modifier)]
        observation.RTROIIdentificationCodeSequence = [code_item]
        observation.SegmentedPropertyCategoryCodeSequence = [_make_code_item(structure.category)]
    return observation


def _make_code_item(code: Code) -> Dataset:
    return make_item(
        CodeValue=code.value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning
    )


def _iter_contour_items(
    mask: np.ndarray, source: Source, references: list[Dataset]
) -> Iterator[Dataset]:
    for pixels, frame, reference in zip(mask, source.frames, references, strict=True):
        for polygon in trace_contours(pixels):
            contour = make_item(
                ContourImageSequence=[reference],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(polygon),
            )
            # Use each slice's exact position, since planning systems drop off-plane contours.
            points_mm = frame.plane.origin_mm + polygon @ frame.plane.steps_mm
            # Implicit VR stores no type, so raw bytes avoid one pydicom object per number.
            contour.add_new("ContourData", "OB", _encode_decimal_strings(points_mm))
            yield contour


def _encode_decimal_strings(values: np.ndarray) -> bytes:
    """Encode ``values`` as DS: at most 16 characters each, padded to an even total length."""
    text = (b"%.10g\\" * values.size % tuple(values.round(5).ravel().tolist()))[:-1]
    return text + b" " * (len(text) % 2)
