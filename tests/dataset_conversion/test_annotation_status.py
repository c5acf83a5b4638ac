"""Partial cases, nested structures, and this package's own unreviewed contours."""

import numpy as np
import pytest
from pydicom import dcmread

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom_export import Structure, write_dicom
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.inference.series_choice import choose_series
from tests.dataset_conversion.sources import (
    make_box_contours,
    make_box_mask,
    make_dicom_item,
    make_dicom_slices,
    make_random_scan,
    read_lps_voxels,
    save_dicom,
    write_dicom_patient,
)
from tests.dataset_conversion.test_add import (
    BLADDER,
    CORRECTED,
    LABELS,
    RECTUM,
    add,
    list_statuses,
    read_json,
    write_contours,
    write_patient,
)

LIVER, TUMOUR = np.s_[1:7, 1:11, 2:20], np.s_[3:5, 4:7, 6:9]


def write_regions(directory, seed, **regions):
    rois = {name: make_box_contours(region) for name, region in regions.items()}
    return write_dicom_patient(directory, rois, make_random_scan(seed))


def read_annotated(directory):
    return read_json(directory / "dataset.json")["sunetpp"].get("annotated_labels")


def test_convert_partial_ignores_unannotated_but_not_absent_organs(source, converted, refusal):
    series = write_regions(source / "A", 1, Blase=BLADDER)
    write_patient(source / "B", 2)
    assert "add --partial" in refusal("organs", labels=LABELS)
    result = converted("organs", labels=LABELS, partial=True)
    directory = result.conversion.folder
    assert np.array_equal(read_lps_voxels(result.labels), np.where(make_box_mask(BLADDER), 1, 3))
    assert read_annotated(directory) == {"organs_001": ["bladder"]} and not result.warnings
    assert read_json(directory / "dataset.json")["labels"]["ignore"] == 3
    absent = converted("organs", labels=LABELS, partial=True, allow_missing=["rectum"])
    assert np.array_equal(read_lps_voxels(absent.labels), make_box_mask(BLADDER))
    assert read_annotated(absent.conversion.folder) is None

    (source / "A/RS000").touch()
    assert not add(source).outcomes
    write_contours(source / "A", series, "more", Rektum=RECTUM)
    assert list_statuses(add(source)) == [("A", "organs_001", "corrected")]
    expected = make_box_mask(BLADDER) + make_box_mask(RECTUM, 2)
    assert np.array_equal(read_lps_voxels(result.labels), expected)
    assert read_annotated(directory) is None


def test_convert_with_nested_rois_records_nesting_and_types(source, converted, refusal):
    write_regions(source / "A", 1, liver=LIVER, tumour=TUMOUR)
    contours = dcmread(source / "A/RS000")
    observation = make_dicom_item(ReferencedROINumber=13, RTROIInterpretedType="GTV")
    contours.RTROIObservationsSequence = [observation]
    contours.save_as(source / "A/RS000")
    labels = {"liver": ["liver"], "tumour": ["tumour"]}
    result = converted("organs", labels=labels)
    expected = {"liver": {"contains": ["tumour"]}, "tumour": {"type": "GTV"}}
    assert read_json(result.conversion.folder / "dataset.json")["structures"] == expected
    assert not result.warnings
    write_regions(source / "B", 2, liver=LIVER)
    assert "B: It lacks tumour, which leaves no" in refusal("organs", labels=labels, partial=True)


def test_convert_with_crossing_rois_reports_the_overlap(patient, converted):
    write_regions(patient, 1, Blase=BLADDER, Rektum=np.s_[3:5, 7:12, 9:15])
    assert "overlap in 12 voxels" in converted("organs", labels=LABELS).warnings


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_convert_with_unreviewed_export_needs_option_or_correction(
    patient, converted, refusal, kind
):
    slices = make_dicom_slices(make_random_scan(), PatientID="A")
    save_dicom(slices, patient / "series")
    (series,) = choose_series(patient, patterns=[])
    mask = Volume(make_box_mask(BLADDER), series.compute_grid(warnings=[]))
    write_dicom(
        kind, mask, [Structure("Cyst", (1,), (255, 0, 0))], series, patient / "automatic.dcm"
    )
    assert "--accept-unreviewed" in refusal()
    accepted = converted(accept_unreviewed=True)
    assert np.array_equal(read_lps_voxels(accepted.labels), make_box_mask(BLADDER, 3))
    (patient / "automatic.dcm").touch()
    with pytest.raises(SunetppError, match="nobody has edited"):
        add(patient.parent, "sehpi")
    write_contours(patient, slices, "corrected", Cyst=CORRECTED)
    for result in (converted(), converted(accept_unreviewed=True)):
        assert np.array_equal(read_lps_voxels(result.labels), make_box_mask(CORRECTED, 3))


def test_convert_with_one_edited_roi_names_the_unedited_ones(patient, converted):
    save_dicom(make_dicom_slices(make_random_scan(), PatientID="A"), patient / "series")
    (series,) = choose_series(patient, patterns=[])
    mask = Volume(make_box_mask(BLADDER) + make_box_mask(RECTUM, 2), series.compute_grid([]))
    structures = [Structure("Blase", (1,), (9, 9, 9)), Structure("Rektum", (2,), (9, 9, 9))]
    write_dicom("rtstruct", mask, structures, series, path := patient / "automatic.dcm")
    contours = dcmread(path)
    del contours.ROIContourSequence[0].ContourSequence[0]
    contours.save_as(path)
    choices = converted("organs", labels=LABELS).conversion.outcomes[0].choices
    assert 'automatic and unedited: "Rektum"' in choices
