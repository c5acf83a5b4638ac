"""Ambiguous sources that could be converted to a plausible but incorrect data set."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import (
    ORGANS,
    assert_same_volume,
    make_box_contours,
    make_box_mask,
    make_dicom_slices,
    make_image_like,
    make_random_scan,
    make_rtstruct,
    read_lps_voxels,
    save_dicom,
    save_itk_image,
    write_dicom_patient,
    write_volume_patient,
)

SMALL_REGION = np.s_[6:7, 1:3, 1:3]
TWO_CHANNELS = {"channels": {"ADC": ["adc"], "T2": ["t2"]}}


def make_mask_image(array=None):
    return make_image_like(make_box_mask() if array is None else array, make_random_scan())


def test_convert_does_not_treat_numeric_roi_name_as_label_value(patient, converted, refusal):
    write_dicom_patient(
        patient,
        {
            name: make_box_contours(region)
            for name, region in (ORGANS | {"2": SMALL_REGION}).items()
        },
    )
    assert np.array_equal(read_lps_voxels(converted("pelvic").labels), sources.make_organ_map())
    write_dicom_patient(patient, {"1": make_box_contours(SMALL_REGION)})
    assert 'No label takes "1"' in refusal()


def test_convert_with_two_channels_keeps_grid_of_annotated_one(patient, converted):
    save_itk_image(sitk.Shrink(make_random_scan(), (2, 2, 1)), patient / "adc.nii.gz")
    save_itk_image(make_random_scan(), patient / "t2.nii.gz")
    save_itk_image(make_mask_image(), patient / "mask.nii.gz")
    assert_same_volume(converted(**TWO_CHANNELS).labels, make_mask_image())


def test_convert_with_placeholder_mask_matching_two_grids_raises(patient, refusal):
    save_itk_image(sitk.DICOMOrient(make_random_scan(), "RAS"), patient / "adc.nii.gz")
    save_itk_image(make_random_scan(), patient / "t2.nii.gz")
    save_itk_image(sitk.GetImageFromArray(make_box_mask()), patient / "mask.nii.gz")
    assert "fits several channels" in refusal(**TWO_CHANNELS)


def test_convert_with_annotation_of_other_series_raises_or_warns(patient, converted, refusal):
    write_dicom_patient(
        patient / "a", {"HCC": make_box_contours(SMALL_REGION)}, SeriesDescription="ADC"
    )
    write_dicom_patient(
        patient / "b", {"Cyst": make_box_contours(SMALL_REGION)}, SeriesDescription="T2"
    )
    assert "drawn on different channels" in refusal(**TWO_CHANNELS)
    result = converted(series=["adc"])
    assert "other scans were not used" in result.warnings
    assert "b/RS000" in result.choices


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("P1/liver", "P1/liver_mask"),
        ("cyst_02/cyst_02", "cyst_02/cyst_02_mask"),
        ("images/cyst_01", "labels/cyst_01"),
    ],
)
def test_convert_with_mask_name_contradicting_values_raises(
    source, converted, refusal, image, labels
):
    save_itk_image(make_random_scan(), source / f"{image}.nii.gz")
    save_itk_image(make_mask_image(), source / f"{labels}.nii.gz")
    assert "mean something else" in refusal()
    assert np.array_equal(read_lps_voxels(converted(labels={"it": ["1"]}).labels), make_box_mask())


def test_convert_prefers_mask_file_name_to_class_directory_name(patient, refusal):
    save_itk_image(make_random_scan(), patient / "hbp.nii.gz")
    save_itk_image(make_mask_image(), patient / "HCC/mask.nii.gz")
    save_itk_image(
        make_mask_image(make_box_mask(SMALL_REGION)), patient / "HCC/portal_vein_mask.nii.gz"
    )
    assert 'No label takes "portal vein"' in refusal()


def test_convert_with_channel_pattern_matches_only_whole_words(patient, refusal):
    write_dicom_patient(patient, SeriesDescription="t1_vibe_post_20min")
    assert "No scan fits" in refusal("pelvic", channels={"T2": ["t2"]})


def test_convert_with_patient_pattern_missing_a_case_raises(source, converted, refusal):
    for seed, name in enumerate(("x_P1_pre", "x_P1_post", "x_Q1")):
        write_volume_patient(source / name, volume=make_random_scan(seed))
    assert "finds no patient" in refusal(patient_pattern=r"^P\d+")
    assert len(set(converted(patient_pattern=r"(P|Q)\d+").conversion.patients.values())) == 2


def test_convert_with_patient_id_only_in_annotation_groups_visits(source, converted):
    for seed, visit in enumerate(("first", "second")):
        save_itk_image(make_random_scan(seed), source / visit / "image.nii.gz")
        structures = make_rtstruct(
            make_random_scan(),
            make_dicom_slices(make_random_scan()),
            {"cyst": make_box_contours(SMALL_REGION)},
            PatientID="77",
        )
        save_dicom([structures], source / visit)
    assert set(converted().conversion.patients.values()) == {"patient_001"}


def test_convert_with_contours_of_other_patient_raises(patient, refusal):
    structures = make_rtstruct(
        make_random_scan(),
        make_dicom_slices(make_random_scan()),
        {"cyst": make_box_contours(SMALL_REGION)},
        PatientID="B",
    )
    save_dicom([*make_dicom_slices(make_random_scan(), PatientID="A"), structures], patient)
    assert "another patient ID" in refusal()


def test_convert_with_ignored_roi_omits_it_even_if_label_matches(patient, converted):
    write_dicom_patient(
        patient,
        {
            "Cyst": make_box_contours(SMALL_REGION),
            "Cyst 2": make_box_contours(np.s_[1:2, 5:9, 5:9]),
        },
    )
    assert np.array_equal(
        read_lps_voxels(converted(ignore_rois=["Cyst 2"]).labels), make_box_mask(SMALL_REGION, 3)
    )


def test_convert_lits_with_label_without_mask_value_raises(source, refusal):
    save_itk_image(make_random_scan(), source / "volume-1.nii")
    save_itk_image(make_mask_image(), source / "segmentation-1.nii")
    assert "names no mask value" in refusal("lits", labels={"lesion": ["lesion"]})


def test_convert_with_misleading_file_names_classifies_by_content(patient, converted):
    save_itk_image(make_random_scan(), patient / "Segmentation/hbp.nii.gz")
    save_itk_image(make_mask_image(), patient / "Segmentation/cyst volume.nii.gz")
    result = converted(labels={"cyst": ["cyst"]})
    assert_same_volume(result.image, make_random_scan())
    assert np.array_equal(read_lps_voxels(result.labels), make_box_mask())


def test_convert_with_label_lost_by_resampling_raises(patient, refusal):
    fine = sitk.Expand(make_mask_image(), (1, 1, 3), sitk.sitkNearestNeighbor)
    fine[2, 2, 0] = 3
    write_volume_patient(patient, fine)
    assert "would vanish" in refusal()


def test_convert_with_unit_spacing_mask_uses_image_geometry(patient, converted):
    write_volume_patient(patient, sources.make_itk_image(make_box_mask(), spacing=(1, 1, 1)))
    assert_same_volume(converted().labels, make_mask_image())


def test_convert_with_duplicate_structure_set_reads_it_once(patient, converted):
    write_dicom_patient(patient)
    shutil.copy(patient / "RS000", patient / "RS000 copy")
    assert np.array_equal(read_lps_voxels(converted("pelvic").labels), sources.make_organ_map())


@pytest.mark.parametrize("layout", ["labels/P1_cyst.nii.gz", "labels/cyst/P1.nii.gz"])
def test_convert_flat_layout_with_class_masks_maps_them_by_name(source, converted, layout):
    save_itk_image(make_random_scan(), source / "images/P1.nii.gz")
    save_itk_image(make_mask_image(), source / layout)
    assert np.array_equal(read_lps_voxels(converted().labels), make_box_mask(value=3))


def test_convert_flat_layout_with_several_sequences_makes_channels(source, converted):
    for seed, sequence in enumerate(("ADC", "T2")):
        save_itk_image(make_random_scan(seed), source / f"images/P1_{sequence}.nii.gz")
    save_itk_image(make_mask_image(), source / "labels/P1.nii.gz")
    assert_same_volume(converted(**TWO_CHANNELS).image, make_random_scan(0))


def test_convert_with_annotations_directory_of_notes_keeps_patient_layout(source, converted):
    for name in ("P1", "P2"):
        write_volume_patient(source / name)
    (source / "annotations").mkdir()
    (source / "annotations/notes.txt").write_text("notes")
    assert len(converted().conversion.outcomes) == 2
