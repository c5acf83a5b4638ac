"""Which exported structures count as unreviewed, after other programs have saved the file."""

import numpy as np
import pydicom
import pytest
from pydicom import uid

from nnunet_sunetpp.imaging.dicom.rtstruct import read_rtstruct
from nnunet_sunetpp.imaging.dicom.seg import read_seg
from nnunet_sunetpp.imaging.dicom_export import Structure, write_dicom
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.inference.series_choice import choose_series
from tests.dataset_conversion.sources import (
    format_decimals,
    make_box_mask,
    make_dicom_slices,
    make_random_scan,
    save_dicom,
)
from tests.imaging.readers import get_validation_errors

STRUCTURES = [Structure(name, (value,), (9, 9, 9)) for value, name in enumerate("ABC", 1)]


@pytest.fixture
def series(tmp_path):
    save_dicom(make_dicom_slices(make_random_scan()), tmp_path / "series")
    return choose_series(tmp_path / "series", [])[0]


@pytest.fixture
def write_export(tmp_path, series):
    def write(kind, **options):
        labels = make_box_mask() + make_box_mask(np.s_[1:3, 12:16, 2:8], 2)
        volume = Volume(labels, series.compute_grid([]))
        write_dicom(kind, volume, STRUCTURES, series, tmp_path / "out.dcm", **options)
        return pydicom.dcmread(tmp_path / "out.dcm")

    return write


@pytest.fixture
def list_unreviewed(tmp_path, series):
    def save_and_read(dataset):
        dataset.preamble = bytes(128)
        dataset.save_as(path := tmp_path / "saved.dcm")
        read = read_seg if dataset.Modality == "SEG" else read_rtstruct
        rois = read(path, pydicom.dcmread(path), [series]).structures
        return "".join(roi.name for roi in rois if roi.is_unreviewed())

    return save_and_read


def remove_checksums(dataset):
    for item in dataset.get("StructureSetROISequence") or dataset.SegmentSequence:
        del item["ROIDescription" if "ROIName" in item else "SegmentDescription"]


def test_is_unreviewed_with_or_without_checksums_is_true(kind, write_export, list_unreviewed):
    dataset = write_export(kind)
    assert list_unreviewed(dataset) == "ABC"
    remove_checksums(dataset)
    assert list_unreviewed(dataset) == "ABC"
    dataset.Manufacturer = dataset.SeriesDescription = "Vendor"
    dataset.StructureSetLabel = dataset.ContentLabel = "OTHER"
    assert list_unreviewed(dataset) == ""


def test_is_unreviewed_after_resaving_with_smoothed_contours_is_true(write_export, list_unreviewed):
    dataset = write_export("rtstruct")
    dataset.Manufacturer = dataset.SeriesDescription = dataset.StructureSetLabel = "Vendor"
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.StructureSetROISequence[0].ROIGenerationAlgorithm = ""
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        points = np.reshape(contour.ContourData, (-1, 3))[::-1]
        contour.ContourData = format_decimals((0.97 * points + 0.03 * points.mean(0)).round(2))
    assert list_unreviewed(dataset) == "ABC"
    dataset.ApprovalStatus = "APPROVED"
    assert list_unreviewed(dataset) == ""


@pytest.mark.parametrize("edit", ["delete slice", "delete all", "move vertex", "earlier release"])
def test_is_unreviewed_with_one_edited_roi_is_false_for_it(write_export, list_unreviewed, edit):
    dataset = write_export("rtstruct")
    contours = dataset.ROIContourSequence[0].ContourSequence
    if edit.startswith("delete"):
        del contours[: 1 if edit == "delete slice" else None]
    else:
        contours[0].ContourData[0] += 2.0
    if edit == "earlier release":
        remove_checksums(dataset)
    assert list_unreviewed(dataset) == "BC"


def test_is_unreviewed_with_one_edited_seg_voxel_is_false(write_export, list_unreviewed):
    dataset = write_export("seg")
    dataset.PixelData = b"\1" + dataset.PixelData[1:]
    assert list_unreviewed(dataset) == "BC"


@pytest.mark.parametrize("algorithm_type", ["SEMIAUTOMATIC", "MANUAL"])
def test_write_dicom_with_other_algorithm_type_is_not_marked_automatic(
    tmp_path, kind, write_export, list_unreviewed, algorithm_type
):
    dataset = write_export(kind, algorithm_type=algorithm_type)
    assert list_unreviewed(dataset) == ""
    values = [str(element.value) for element in dataset.iterall() if element.VR != "SQ"]
    assert algorithm_type in values
    assert not [value for value in values if value.upper().startswith("AUTO")]
    assert not get_validation_errors(tmp_path / "out.dcm")


def test_write_dicom_with_model_version_stores_it_with_each_structure(kind, write_export):
    dataset = write_export(kind, algorithm="Trainer" * 12, model_version="v2")
    for item in dataset.get("StructureSetROISequence") or dataset.SegmentSequence:
        assert (item.get("ROIGenerationDescription") or item.SegmentAlgorithmName).endswith(" v2")
