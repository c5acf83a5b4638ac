"""Makes a binary DICOM Segmentation, through highdicom."""

from collections.abc import Sequence

import highdicom
import numpy as np
from highdicom.seg import Segmentation, SegmentDescription
from highdicom.sr import CodedConcept
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.valuerep import format_number_as_ds

from nnunet_sunetpp import __version__
from nnunet_sunetpp.imaging.dicom.review_status import format_voxel_checksum
from nnunet_sunetpp.imaging.dicom.terminology import TISSUE
from nnunet_sunetpp.imaging.dicom_export.header import (
    Generation,
    Source,
    generate_uid,
    make_item,
)
from nnunet_sunetpp.imaging.dicom_export.structures import Structure
from nnunet_sunetpp.imaging.nesting import select_values

_HIGHDICOM_REQUIRED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


def make_seg(
    labels: np.ndarray, structures: Sequence[Structure], source: Source, generation: Generation
) -> Dataset:
    """``labels`` is on the source's grid. Empty frames are left out, as far as DICOM allows."""
    header = source.header
    values = list({value for s in structures for value in (*s.values, *s.nested_values)})
    nonempty_indices = [z for z, plane in enumerate(labels) if select_values(plane, values).any()]
    slice_indices = nonempty_indices or [0]
    placeholder_images = _make_placeholder_images(source, slice_indices)
    pixel_array, descriptions = _build_segments(labels, slice_indices, structures, generation)
    dataset = Segmentation(
        source_images=placeholder_images,
        pixel_array=pixel_array,
        segmentation_type="BINARY",
        segment_descriptions=descriptions,
        series_instance_uid=header.SeriesInstanceUID,
        series_number=header.SeriesNumber,
        sop_instance_uid=header.SOPInstanceUID,
        instance_number=header.InstanceNumber,
        manufacturer=header.Manufacturer,
        manufacturer_model_name=header.ManufacturerModelName,
        software_versions=header.SoftwareVersions,
        device_serial_number="0",
        content_label=generation.label,
        content_description=generation.description,
        omit_empty_frames=bool(nonempty_indices),
    )
    dataset.update(header)
    placeholder_uids = (image.SOPInstanceUID for image in placeholder_images)
    _set_source_references(dataset, source, dict(zip(placeholder_uids, slice_indices, strict=True)))
    return dataset


def _build_segments(
    labels: np.ndarray,
    slice_indices: list[int],
    structures: Sequence[Structure],
    generation: Generation,
) -> tuple[np.ndarray, list[SegmentDescription]]:
    """The array has segment numbers if no structures can overlap, or else one channel for each."""
    values = [value for s in structures for value in {*s.values, *s.nested_values}]
    can_overlap, shape = len(set(values)) < len(values), (len(slice_indices), *labels.shape[1:])
    channel_count = len(structures) if can_overlap else 1
    channels = np.zeros((channel_count, *shape), np.min_scalar_type(len(structures)))
    descriptions = []
    for number, structure in enumerate(structures, 1):
        mask = structure.mask(labels)
        if can_overlap:
            channels[number - 1] = mask[slice_indices]
        else:
            channels[0, mask[slice_indices]] = number
        descriptions.append(_describe_segment(number, structure, generation))
        if generation.is_automatic:
            descriptions[-1].SegmentDescription = format_voxel_checksum(mask)
    return np.moveaxis(channels, 0, -1) if can_overlap else channels[0], descriptions


def _describe_segment(
    number: int, structure: Structure, generation: Generation
) -> SegmentDescription:
    algorithm = highdicom.AlgorithmIdentificationSequence(
        name=generation.algorithm,
        family=codes.DCM.ArtificialIntelligence,
        version=generation.model_version or __version__,
    )
    description = SegmentDescription(
        segment_number=number,
        segment_label=structure.name,
        segmented_property_category=CodedConcept(*structure.category),
        segmented_property_type=CodedConcept(*structure.terminology.code or TISSUE),
        algorithm_type=generation.algorithm_type,
        algorithm_identification=None if generation.algorithm_type == "MANUAL" else algorithm,
        display_color=highdicom.color.CIELabColor.from_rgb(*structure.colour),
    )
    if modifier := structure.terminology.modifier:
        code_item = description.SegmentedPropertyTypeCodeSequence[0]
        code_item.SegmentedPropertyTypeModifierCodeSequence = [CodedConcept(*modifier)]
    return description


def _make_placeholder_images(source: Source, slice_indices: list[int]) -> list[Dataset]:
    """A valid single-frame image for each of ``slice_indices``.

    highdicom rejects many real images: anonymised, with rounded orientations, or spread over
    several multi-frame files.
    """
    plane = source.frames[0].plane
    spacing_mm = np.linalg.norm(plane.steps_mm, axis=1)
    shared = make_item(
        **dict.fromkeys(_HIGHDICOM_REQUIRED_KEYWORDS),
        SOPClassUID=uid.MRImageStorage,
        StudyInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        FrameOfReferenceUID=generate_uid(),
        Rows=plane.shape[0],
        Columns=plane.shape[1],
        ImageOrientationPatient=_format_decimal_strings(plane.steps_mm / spacing_mm[:, None]),
        PixelSpacing=_format_decimal_strings(spacing_mm[::-1]),
        SliceThickness=_format_decimal_strings(source.thickness_mm),
        SpacingBetweenSlices=_format_decimal_strings(source.spacing_mm),
        LossyImageCompression="01" if source.is_lossy else "00",
    )
    images = [
        make_item(
            SOPInstanceUID=generate_uid(),
            ImagePositionPatient=_format_decimal_strings(source.frames[z].plane.origin_mm),
        )
        for z in slice_indices
    ]
    for image in images:
        image.update(shared)
    return images


def _format_decimal_strings(values: np.ndarray | float) -> list[str]:
    return [format_number_as_ds(value) for value in np.ravel(values).round(10).tolist()]


def _set_source_references(
    dataset: Dataset, source: Source, slice_index_by_uid: dict[str, int]
) -> None:
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        image = groups.DerivationImageSequence[0].SourceImageSequence[0]
        # The frames of one slice share this item, so it may be updated already.
        if (z := slice_index_by_uid.get(image.ReferencedSOPInstanceUID)) is not None:
            image.update(source.make_reference(z))
    one_slice_per_file = {sop_uid: z for z, sop_uid in enumerate(source.sop_uids)}
    file_references = [
        source.make_reference(z, include_frame_number=False) for z in one_slice_per_file.values()
    ]
    dataset.SourceImageSequence = file_references
    dataset.ReferencedSeriesSequence = [
        make_item(SeriesInstanceUID=source.series_uid, ReferencedInstanceSequence=file_references)
    ]
