"""Conversion of volume files and masks with varied formats, headers and names."""

import gzip
import tracemalloc

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import (
    assert_same_volume,
    make_box_mask,
    make_image_like,
    make_random_scan,
    read_lps_voxels,
    save_itk_image,
    write_volume_patient,
)


def edit_nifti(path, change):
    image = nibabel.load(path)
    nibabel.save(change(np.asarray(image.dataobj).copy(), image.affine.copy()), path)


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("letter_case", [str.lower, str.upper, str.title])
def test_convert_accepts_any_format_letter_case_and_auxiliary_files(
    source, converted, ending, letter_case
):
    directory = source / "Patiënt é 1"
    write_volume_patient(directory, file_extension=ending)
    for path in list(directory.iterdir()):
        path.rename(directory / letter_case(path.name))
    for auxiliary_name in (f"._image{ending}", ".DS_Store", "Thumbs.db", "notes.txt"):
        (directory / auxiliary_name).write_bytes(b"\0\5\26\7 clutter")
    result = converted()
    assert_same_volume(result.image, make_random_scan())
    assert_same_volume(result.labels, make_image_like(make_box_mask(), make_random_scan()))
    assert read_lps_voxels(result.image).dtype == np.int16
    assert not result.warnings


def test_convert_with_headers_differing_by_rounding_writes_one_affine(patient, converted):
    write_volume_patient(
        patient,
        sources.make_itk_image(make_box_mask(), (0.80002, 1.1, 3.0), (-31.502, 12.25, 100.0)),
    )
    result = converted()
    affines = [nibabel.load(path).affine for path in (result.image, result.labels)]
    assert np.array_equal(*affines)
    assert np.array_equal(read_lps_voxels(result.labels), make_box_mask())


@pytest.mark.parametrize("writer", ["itk", "nibabel", "no codes", "spacing only"])
def test_convert_with_placeholder_mask_header_uses_image_header(patient, converted, writer):
    flipped = make_random_scan(direction=np.diag([1, -1, -1]))
    spacing = flipped.GetSpacing() if writer == "spacing only" else (1, 1, 1)
    write_volume_patient(
        patient, sources.make_itk_image(make_box_mask(), spacing, (0, 0, 0)), flipped
    )
    if writer in ("nibabel", "no codes"):
        affine = np.eye(4) if writer == "nibabel" else None
        nibabel.save(nibabel.Nifti1Image(make_box_mask().T, affine), patient / "mask.nii.gz")
    result = converted()
    assert_same_volume(result.labels, make_image_like(make_box_mask(), flipped))
    assert "placeholder" in result.warnings


def test_convert_with_placeholder_image_header_uses_mask_header(patient, converted):
    write_volume_patient(
        patient,
        make_image_like(make_box_mask(), make_random_scan()),
        sitk.GetImageFromArray(read_lps_voxels(make_random_scan())),
    )
    assert_same_volume(converted().image, make_random_scan())


def test_convert_with_placeholder_mask_of_other_size_raises(patient, refusal):
    write_volume_patient(patient, sitk.GetImageFromArray(make_box_mask()[1:]))
    assert "its position is unknown" in refusal()


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "PSL"])
@pytest.mark.parametrize("cropped", [False, True])
def test_convert_with_valid_mask_header_aligns_by_position(
    patient, converted, orientation, cropped
):
    mask = make_image_like(make_box_mask(), make_random_scan())
    write_volume_patient(
        patient, sitk.DICOMOrient(mask[3:20, 2:15, 1:7] if cropped else mask, orientation)
    )
    assert_same_volume(converted().labels, mask)


def test_convert_with_finer_mask_resamples_it(patient, converted):
    write_volume_patient(
        patient,
        sitk.Expand(
            make_image_like(make_box_mask(), make_random_scan()),
            (3, 3, 1),
            sitk.sitkNearestNeighbor,
        ),
    )
    result = converted()
    assert np.array_equal(read_lps_voxels(result.labels), make_box_mask())
    assert "resampled" in result.warnings


def test_convert_with_labels_outside_image_raises(patient, refusal):
    write_volume_patient(
        patient, make_image_like(make_box_mask(), make_random_scan()), make_random_scan()[:, :, :4]
    )
    message = refusal()
    assert "P01: 35 labelled voxels of" in message
    assert "mask.nii.gz" in message


def test_convert_with_slight_skew_orthonormalises_direction(patient, converted):
    def add_skew(array, affine):
        affine[1, 2] += 0.006
        return nibabel.Nifti1Image(array, affine)

    write_volume_patient(patient)
    for path in patient.iterdir():
        edit_nifti(path, add_skew)
    result = converted()
    assert np.array_equal(read_lps_voxels(result.image), read_lps_voxels(make_random_scan()))
    assert np.array_equal(read_lps_voxels(result.labels), make_box_mask())
    assert "orthonormal" in result.warnings


def test_convert_with_float_labels_rounds_them_unless_fractional(patient, converted, refusal):
    write_volume_patient(patient, make_box_mask(value=3).astype(np.float32) * np.float32(0.99999))
    assert np.array_equal(read_lps_voxels(converted().labels), make_box_mask(value=3))
    write_volume_patient(patient, make_box_mask().astype(np.float32) * 0.4)
    assert "fractions, such as 0.4" in refusal()


def test_convert_with_mask_value_255_requires_single_label(patient, converted, refusal):
    write_volume_patient(patient, make_box_mask(value=255))
    assert np.array_equal(
        read_lps_voxels(converted(labels={"lesion": ["1"]}).labels), make_box_mask()
    )
    assert "--label NAME=255" in refusal()


@pytest.mark.parametrize("pattern", ["{}.nii.gz", "masks/{}.nrrd", "P01_{}_mask.nii.gz"])
def test_convert_with_binary_file_per_structure_merges_them(patient, converted, pattern):
    save_itk_image(make_random_scan(), patient / "t2.nii.gz")
    for name, region in (sources.ORGANS | {"Bladder_PRV": np.s_[2:8, 1:9, 8:16]}).items():
        save_itk_image(
            make_image_like(make_box_mask(region, 255), make_random_scan()),
            patient / pattern.format(name),
        )
    assert np.array_equal(read_lps_voxels(converted("pelvic").labels), sources.make_organ_map())


def test_convert_with_single_class_mask_uses_its_file_name(patient, converted, refusal):
    save_itk_image(make_random_scan(), patient / "hbp.nii.gz")
    mask = save_itk_image(
        make_image_like(make_box_mask(), make_random_scan()), patient / "Hemangioma.nii.gz"
    )
    assert np.array_equal(read_lps_voxels(converted().labels), make_box_mask(value=4))
    mask.rename(patient / "abscess.nii.gz")
    assert "--ignore-roi abscess" in refusal()


def test_convert_with_mask_in_class_directory_uses_directory_name(patient, converted):
    save_itk_image(make_random_scan(), patient / "hbp.nii.gz")
    save_itk_image(
        make_image_like(make_box_mask(), make_random_scan()), patient / "cyst/mask.nii.gz"
    )
    assert np.array_equal(read_lps_voxels(converted().labels), make_box_mask(value=3))


def test_convert_with_several_values_in_class_mask_raises(patient, converted, refusal):
    labels = make_box_mask() + make_box_mask(np.s_[6:7, 1:3, 1:3], 2)
    save_itk_image(make_random_scan(), patient / "hbp.nii.gz")
    mask = save_itk_image(make_image_like(labels, make_random_scan()), patient / "cyst.nii.gz")
    assert "should mark one structure" in refusal()
    mask.rename(patient / "lesions.nii.gz")
    assert np.array_equal(read_lps_voxels(converted().labels), labels)


def test_convert_with_slicer_segmentation_uses_segment_names(patient, converted):
    mask = make_image_like(
        make_box_mask() + make_box_mask(np.s_[6:7, 1:3, 1:3], 2), make_random_scan()
    )
    for index, name in enumerate(["Haemangioma", "HCC"]):
        mask.SetMetaData(f"Segment{index}_Name", name)
        mask.SetMetaData(f"Segment{index}_LabelValue", str(index + 1))
    save_itk_image(make_random_scan(), patient / "hbp.nrrd")
    save_itk_image(mask, patient / "Segmentation.seg.nrrd")
    assert np.array_equal(
        read_lps_voxels(converted().labels), np.array([0, 4, 1])[read_lps_voxels(mask)]
    )


def test_convert_with_valid_identity_header_preserves_geometry(patient, converted):
    volume = make_random_scan(spacing=(1, 1, 1), origin=(0, 0, 0))
    write_volume_patient(
        patient, sitk.DICOMOrient(make_image_like(make_box_mask(), volume), "RAS"), volume
    )
    result = converted()
    assert_same_volume(result.image, volume)
    assert_same_volume(result.labels, make_image_like(make_box_mask(), volume))


def test_convert_requires_annotation_option_for_two_label_maps(patient, converted, refusal):
    write_volume_patient(patient)
    save_itk_image(
        make_image_like(make_box_mask(value=2), make_random_scan()), patient / "segmentation.nrrd"
    )
    assert "--annotation" in refusal()
    assert read_lps_voxels(converted(annotations=["segmentation"]).labels).max() == 2


def test_convert_with_undeclared_values_reports_their_voxel_counts(patient, converted, refusal):
    write_volume_patient(
        patient,
        make_box_mask() + make_box_mask(np.s_[0, 0, :3], 7) + make_box_mask(np.s_[7, 0, :2], 9),
    )
    assert "7 (3 voxels), 9 (2 voxels)" in refusal()
    assert np.array_equal(
        read_lps_voxels(converted(ignore_rois=["7", "9"]).labels), make_box_mask()
    )


@pytest.mark.parametrize("ending", [".nii.gz", ".mha"])
def test_convert_with_nan_voxel_raises(patient, refusal, ending):
    array = read_lps_voxels(make_random_scan()).astype(np.float32)
    array[1, 2, 3] = np.nan
    write_volume_patient(patient, volume=sources.make_itk_image(array), file_extension=ending)
    assert "1 NaN" in refusal()


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept", [0, 0.02, 0.9])
def test_convert_with_truncated_volume_file_raises(patient, refusal, ending, compressed, kept):
    write_volume_patient(patient, file_extension=ending)
    path = patient / f"image{ending}"
    sitk.WriteImage(make_random_scan(), path, compressed)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert f"image{ending} is truncated" in refusal()


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_convert_with_4d_volume_raises_unless_one_time_point(patient, converted, refusal, ending):
    write_volume_patient(patient, file_extension=ending)
    save_itk_image(sitk.JoinSeries([make_random_scan()]), patient / f"image{ending}")
    assert_same_volume(converted().image, make_random_scan())
    save_itk_image(
        sitk.JoinSeries([make_random_scan(), make_random_scan()]), patient / f"image{ending}"
    )
    assert "is 4D" in refusal()


def test_convert_with_scaled_big_endian_nifti2_preserves_values(patient, converted):
    def make_scaled_nifti2(array, affine):
        image = nibabel.Nifti2Image(array, affine, nibabel.Nifti2Header(endianness=">"), dtype="i2")
        image.header.set_slope_inter(2, -1024)
        return image

    write_volume_patient(patient)
    edit_nifti(patient / "image.nii.gz", make_scaled_nifti2)
    assert_same_volume(converted().image, make_random_scan() * 2 - 1024)


@pytest.mark.parametrize("edge", [1200, 30000])
def test_convert_with_oversized_header_raises_before_allocating(patient, refusal, edge):
    write_volume_patient(patient)
    header = nibabel.load(patient / "image.nii.gz").header
    header.set_data_shape((edge,) * 3)
    (patient / "image.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    tracemalloc.start()
    message = refusal()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ("the limit is" if edge == 30000 else "shorter than its header") in message
    assert peak < 20e6


def test_convert_with_mixed_orientations_writes_ras(source, converted):
    for orientation in ("LPS", "RAI", "ASL"):
        mask, volume = (
            sitk.DICOMOrient(v, orientation)
            for v in (make_image_like(make_box_mask(), make_random_scan()), make_random_scan())
        )
        write_volume_patient(source / orientation, mask, volume)
    dataset_directory = converted().conversion.folder
    for subdirectory, expected in (
        ("imagesTr", make_random_scan()),
        ("labelsTr", make_image_like(make_box_mask(), make_random_scan())),
    ):
        paths = list((dataset_directory / subdirectory).iterdir())
        assert [nibabel.aff2axcodes(nibabel.load(p).affine) for p in paths] == [("R", "A", "S")] * 3
        for path in paths:
            assert_same_volume(path, expected)


def test_convert_accepts_empty_mask_but_rejects_missing_mask(patient, converted, refusal):
    write_volume_patient(patient, make_box_mask(value=0))
    assert not read_lps_voxels(converted().labels).any()
    (patient / "mask.nii.gz").unlink()
    assert "no mask, RTSTRUCT or SEG" in refusal()


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [("{}", "{}"), ("{}_0000", "{}"), ("{}_image", "{}-seg"), ("Case {}", "case_{}_mask")],
)
def test_convert_flat_layout_pairs_images_and_masks_by_name(
    source, converted, image_name, mask_name
):
    for number in (10, 2):
        save_itk_image(
            make_random_scan(number), source / "images" / f"{image_name.format(number)}.nii.gz"
        )
    for number, value in ((1, 1), (2, 2), (10, 3)):
        save_itk_image(
            make_image_like(make_box_mask(value=value), make_random_scan()),
            source / "labels" / f"{mask_name.format(number)}.nrrd",
        )
    result = converted()
    assert_same_volume(result.image, make_random_scan(2))
    assert read_lps_voxels(result.labels).max() == 2
    assert len(result.conversion.outcomes) == 2
    assert "has no image" in result.conversion.skip_messages[0]
