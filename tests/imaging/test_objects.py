"""The content and image references of exported RTSTRUCT and SEG objects."""

import json

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from scipy.spatial.transform import Rotation

from nnunet_sunetpp.errors import SunetppError
from tests.dataset_conversion.sources import (
    SHAPE,
    make_box_mask,
    make_dicom_item,
    make_dicom_slices,
    make_image_like,
    make_itk_image,
    make_random_scan,
)
from tests.imaging.readers import (
    assert_export_equals,
    get_validation_errors,
    make_edge_case_labels,
    read_contours,
    read_exported_masks,
)

DIRECTIONS = {
    "axial": np.eye(3),
    "prone": np.diag([-1.0, -1, 1]),
    "sagittal": np.array([[0.0, 0, -1], [1, 0, 0], [0, -1, 0]]),
    "oblique": Rotation.from_euler("xyz", (20, -35, 10), degrees=True).as_matrix(),
    "diagonal": Rotation.from_euler("z", 45, degrees=True).as_matrix(),
}


def write_dataset_json(tmp_path, labels):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **labels}}))


def read_slice_references(path):
    """Pairs of an image reference and the position of the contour or frame that holds it."""
    dataset = pydicom.dcmread(path)
    if dataset.Modality == "RTSTRUCT":
        return [(c.ContourImageSequence[0], c.ContourData[:3]) for c in read_contours(path)]
    return [
        (
            groups.DerivationImageSequence[0].SourceImageSequence[0],
            groups.PlanePositionSequence[0].ImagePositionPatient,
        )
        for groups in dataset.PerFrameFunctionalGroupsSequence
    ]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_export_with_edge_case_shapes_round_trips_exactly(exported, kind, direction):
    volume, labels = make_random_scan(direction=DIRECTIONS[direction]), make_edge_case_labels()
    reoriented = sitk.PermuteAxes(
        sitk.Flip(make_image_like(labels, volume), (True, False, False)), (2, 0, 1)
    )
    path = exported(kind, reoriented, volume)
    assert_export_equals(path, labels)
    numbers = [e for e in pydicom.dcmread(path).iterall() if e.VR == "DS"]
    assert max(len(str(n)) for e in numbers for n in (e.value if e.VM > 1 else [e.value])) <= 16
    assert not get_validation_errors(path)


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "SAL", "PIR"])
@pytest.mark.parametrize("z_step", [1, -1])
def test_export_with_reoriented_mask_preserves_physical_position(exported, orientation, z_step):
    volume = make_random_scan(direction=np.diag([1.0, 1, z_step]))
    mask = sitk.DICOMOrient(make_image_like(make_box_mask(np.s_[2, 3, 20]), volume), orientation)
    (contour,) = read_contours(exported("rtstruct", mask, volume))
    centre_mm = np.reshape(contour.ContourData, (4, 3)).mean(axis=0)
    np.testing.assert_allclose(centre_mm, volume.TransformIndexToPhysicalPoint((20, 3, 2)))


def test_export_as_seg_round_trips_through_highdicom(exported):
    # Frames of 399 bits start within a byte.
    labels = make_edge_case_labels((8, 19, 21))
    volume = make_random_scan(shape=labels.shape, direction=np.diag([1.0, 1, -1]))
    series = make_dicom_slices(volume)
    seg = highdicom.seg.segread(exported("seg", labels, volume, series))
    actual = seg.get_pixels_by_source_instance(
        [s.SOPInstanceUID for s in series], combine_segments=True
    )
    np.testing.assert_array_equal(actual, labels)


def test_export_references_source_images_and_generates_new_uids(exported, kind):
    series = make_dicom_slices(
        make_random_scan(), PatientID="P7", PatientName="Doe^Jo", StudyDate="20240229"
    )
    # Scanners round each slice's header by itself.
    series[3].ImagePositionPatient[2] += 0.2
    series[4].ImageOrientationPatient[1] = 1e-6
    earlier = pydicom.dcmread(exported(kind, make_box_mask(), make_random_scan(), series))
    path = exported(kind, make_box_mask(), make_random_scan(), series)
    dataset = pydicom.dcmread(path)
    for keyword in ("PatientID", "PatientName", "StudyDate", "StudyInstanceUID"):
        assert dataset[keyword].value == series[0][keyword].value
    for keyword in ("SOPInstanceUID", "SeriesInstanceUID"):
        assert len({d[keyword].value for d in (dataset, earlier, series[0])}) == 3
    assert dataset.file_meta.MediaStorageSOPInstanceUID == dataset.SOPInstanceUID
    heights = {s.SOPInstanceUID: s.ImagePositionPatient[2] for s in series}
    actual = {
        image.ReferencedSOPInstanceUID: point[2] for image, point in read_slice_references(path)
    }
    assert actual == pytest.approx(dict(list(heights.items())[2:5]))

    def collect_values(keyword):
        return {element.value for element in dataset.iterall() if element.keyword == keyword}

    assert collect_values("FrameOfReferenceUID") == {"1.2.3.4"}
    assert collect_values("SeriesInstanceUID") == {
        dataset.SeriesInstanceUID,
        series[0].SeriesInstanceUID,
    }
    assert collect_values("ReferencedSOPInstanceUID") - {"1.2.3"} == set(heights)
    assert collect_values("ROIGenerationAlgorithm") | collect_values("SegmentAlgorithmType") == {
        "SEMIAUTOMATIC"
    }
    assert collect_values("ApprovalStatus") | collect_values("ContentLabel") in (
        {"UNAPPROVED"},
        {"UNAPPROVED"},
    )


@pytest.mark.parametrize("files", [[[3, 1, 0, 2, 7, 6, 5, 4]], [[7, 6, 5, 4], [0, 1, 2, 3]]])
def test_export_with_multi_frame_source_references_frame_numbers(exported, kind, files):
    series, heights, enhanced = make_dicom_slices(make_random_scan()), {}, []
    positions = [s.ImagePositionPatient for s in series]
    for order, dataset in zip(files, series, strict=False):
        dataset.set_pixel_data(sitk.GetArrayFromImage(make_random_scan())[order], "MONOCHROME2", 16)
        dataset.SOPClassUID = uid.EnhancedMRImageStorage
        dataset.PerFrameFunctionalGroupsSequence = [
            make_dicom_item(
                PlanePositionSequence=[make_dicom_item(ImagePositionPatient=positions[z])]
            )
            for z in order
        ]
        heights |= {(dataset.SOPInstanceUID, n): positions[z][2] for n, z in enumerate(order, 1)}
        enhanced.append(dataset)
    path = exported(kind, make_edge_case_labels(), make_random_scan(), enhanced)
    assert_export_equals(path, make_edge_case_labels())
    for reference, point in read_slice_references(path):
        assert reference.ReferencedSOPClassUID == uid.EnhancedMRImageStorage
        assert (
            heights[reference.ReferencedSOPInstanceUID, reference.ReferencedFrameNumber] == point[2]
        )
    assert not get_validation_errors(path)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_export_with_invalid_anonymised_attributes_warns_and_is_valid(exported, kind):
    invalid_attributes = {
        "PatientBirthDate": "00000000",
        "StudyDate": "ANON",
        "StudyTime": "99",
        "PatientSex": "U",
    }
    series = make_dicom_slices(
        make_random_scan(),
        **invalid_attributes,
        FrameOfReferenceUID="",
        SliceThickness=None,
        PatientName="anon",
    )
    for dataset in series:
        del dataset.StudyInstanceUID, dataset.SeriesInstanceUID
    path = exported(kind, make_box_mask(), make_random_scan(), series)
    assert_export_equals(path, make_box_mask())
    warnings = " ".join(exported.result.remarks)
    assert all(word in warnings for word in [*invalid_attributes, "lacks UIDs"])
    assert not get_validation_errors(path)


@pytest.mark.filterwarnings("ignore:Invalid value", "ignore:The value length")
def test_export_with_invalid_identifiers_copies_them_unchanged(exported, kind):
    invalid = {"StudyInstanceUID": "1.02.abc", "FrameOfReferenceUID": "9f3e", "PatientID": "7" * 70}
    path = exported(
        kind,
        make_box_mask(),
        make_random_scan(),
        make_dicom_slices(make_random_scan(), **invalid, SeriesInstanceUID="1.002"),
    )
    dataset = pydicom.dcmread(path)
    assert {keyword: dataset[keyword].value for keyword in invalid} == invalid
    assert_export_equals(path, make_box_mask())


def test_export_with_rounded_direction_cosines_round_trips(exported, kind):
    volume = make_random_scan(direction=DIRECTIONS["oblique"])
    cosines = DIRECTIONS["oblique"].T[:2].round(3).ravel().tolist()
    path = exported(
        kind,
        make_edge_case_labels(),
        volume,
        make_dicom_slices(volume, ImageOrientationPatient=cosines),
    )
    assert_export_equals(path, make_edge_case_labels())


def test_export_with_single_slice_series_round_trips(exported, kind):
    labels = make_edge_case_labels()[1:2]
    path = exported(kind, labels)
    assert_export_equals(path, labels)
    assert not get_validation_errors(path)


def test_export_with_missing_sop_uids_contains_no_file_path(exported, kind, tmp_path):
    exported(kind, make_box_mask())
    for path in (tmp_path / "series").iterdir():
        dataset = pydicom.dcmread(path)
        del dataset.SOPInstanceUID, dataset.SOPClassUID
        dataset.save_as(path)
    path = exported(kind, make_box_mask(), datasets=[], overwrite=True)
    assert b"series/IM" not in path.read_bytes()
    assert len({image.ReferencedSOPInstanceUID for image, _ in read_slice_references(path)}) == 3
    assert not get_validation_errors(path)


@pytest.mark.parametrize("filled", [0, 2])
def test_export_with_empty_structures_lists_them_and_warns(exported, kind, tmp_path, filled):
    write_dataset_json(tmp_path, {"liver": 1, "tumour": 2})
    path = exported(kind, make_box_mask(value=filled))
    voxels = {name: mask.sum() for name, mask in read_exported_masks(path).items()}
    assert voxels == {"liver": 0, "tumour": make_box_mask().sum() if filled else 0}
    assert "without any voxel: liver" in exported.result.remarks[-1]
    assert not get_validation_errors(path)


def test_export_with_overlapping_regions_preserves_each_mask(exported, kind, tmp_path):
    write_dataset_json(tmp_path, {"whole": [1, 2, 3], "core": [2, 3], "centre": 3})
    labels = make_edge_case_labels()
    path = exported(kind, labels)
    masks = read_exported_masks(path)
    for name, lowest in (("whole", 1), ("core", 2), ("centre", 3)):
        np.testing.assert_array_equal(masks[name], labels >= lowest)
    assert kind == "rtstruct" or pydicom.dcmread(path).SegmentsOverlap == "YES"
    assert not get_validation_errors(path)


@pytest.mark.parametrize(
    ("encoding", "patient", "organ", "written"),
    [
        ("ISO_IR 192", "Müller^Jörg", "Hüftkopf", "ISO_IR 100"),
        ("ISO_IR 100", "Müller^Jörg", "肝脏", "ISO_IR 192"),
        ("GB18030", "王^小东", "liver", "ISO_IR 192"),
    ],
)
def test_export_with_non_ascii_names_selects_character_set(
    exported, kind, tmp_path, encoding, patient, organ, written
):
    write_dataset_json(tmp_path, {organ: 1})
    method = [make_dicom_item(CodeValue="1", CodingSchemeDesignator="99X", CodeMeaning=patient)]
    series = make_dicom_slices(
        make_random_scan(),
        SpecificCharacterSet=encoding,
        PatientName=patient,
        DeidentificationMethodCodeSequence=method,
    )
    path = exported(kind, make_box_mask(), make_random_scan(), series)
    dataset = pydicom.dcmread(path)
    assert (dataset.SpecificCharacterSet, dataset.PatientName) == (written, patient)
    assert dataset.DeidentificationMethodCodeSequence[0].CodeMeaning == patient
    assert list(read_exported_masks(path)) == [organ]


def test_export_with_long_or_invalid_names_stores_unique_names(exported, kind, tmp_path):
    long_name = "肝" * 40
    names = [
        f"{long_name} left",
        f"{long_name} right",
        f"{long_name}a{long_name}",
        f"{long_name}b{long_name}",
        "a\\b\n",
        "A/B",
    ]
    write_dataset_json(tmp_path, {name: value for value, name in enumerate(names, 1)})
    path = exported(kind, make_box_mask())
    stored = list(read_exported_masks(path))
    assert stored[0].endswith("肝 left") and stored[1].endswith("肝 right")
    assert stored[4:] == ["a/b", "A/B 2"]
    assert len(stored) == 6 and all(len(name.encode()) <= 64 for name in stored)
    assert not get_validation_errors(path)


@pytest.mark.parametrize(
    "mask",
    [
        make_itk_image(make_box_mask(), origin=(-31.5, 12.25, 103.0)),
        make_itk_image(make_box_mask()[:-1]),
        make_itk_image(make_box_mask(), spacing=(1, 1, 1), origin=(0, 0, 0)),
    ],
    ids=["shifted", "cropped", "placeholder"],
)
def test_export_with_mask_on_different_grid_raises(exported, tmp_path, mask):
    with pytest.raises(SunetppError, match="not on the grid of series"):
        exported("rtstruct", mask, make_random_scan(shape=SHAPE))
    assert not (tmp_path / "out.dcm").exists()
