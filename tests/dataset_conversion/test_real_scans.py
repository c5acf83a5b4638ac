"""Public scans from The Cancer Imaging Archive, compared with independent readers."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.imaging.dicom.index import index_dicom
from nnunet_sunetpp.imaging.volumes.nifti import write_nifti
from tests.dataset_conversion.sources import assert_same_volume, make_image_like, read_lps_voxels

pytestmark = pytest.mark.real_data


@pytest.fixture
def link(real_data, patient):
    def create_symlink(relative):
        patient.parent.mkdir()
        patient.symlink_to(real_data / "dicom" / relative)

    return create_symlink


def read_with_itk(directory):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))


def compute_dice(first, second):
    return 2 * np.sum((first > 0) & (second > 0)) / (np.sum(first > 0) + np.sum(second > 0))


@pytest.mark.parametrize("case", ["STS_001/MR_T1", "STS_002/CT", "STS_002/MR_T1"])
def test_convert_sarcoma_case_matches_reference_image_and_mask(real_data, link, converted, case):
    link(f"sarcoma/{case}/dicom")
    result, reference = (
        converted(labels={"mass": ["GTV_Mass*"]}),
        real_data / "dicom/sarcoma" / case,
    )
    assert_same_volume(result.image, sitk.ReadImage(reference / "nifti/image/image.nii.gz"))
    assert (
        compute_dice(
            read_lps_voxels(result.labels), read_lps_voxels(reference / "nifti/mask/mask.nii.gz")
        )
        >= 0.999
    )
    assert result.conversion.channel_names == ["CT" if "CT" in case else "MRI"]


def test_convert_oblique_series_matches_itk_and_plastimatch(link, patient, converted, tmp_path):
    link("sarcoma-oblique")
    result = converted(labels={"mass": ["GTV_Mass"], "oedema": ["GTV_Edema"]})
    assert_same_volume(result.image, read_with_itk(patient / "image"))
    if not shutil.which("plastimatch"):
        pytest.skip("the contours are checked against plastimatch, which is not installed")
    # plastimatch fills only axial contours, so they are first rotated to the image's axes.
    image, structures = read_with_itk(patient / "image"), pydicom.dcmread(patient / "mask/1-1.dcm")
    rotation = np.reshape(image.GetDirection(), (3, 3))
    for contour in (c for roi in structures.ROIContourSequence for c in roi.ContourSequence):
        points = (np.reshape(contour.ContourData, (-1, 3)) - image.GetOrigin()) @ rotation
        contour.ContourData = points.round(4).ravel().tolist()
    structures.save_as(tmp_path / "axial.dcm")
    image.SetOrigin((0, 0, 0))
    image.SetDirection(np.eye(3).ravel().tolist())
    sitk.WriteImage(image, tmp_path / "axial.mha")
    command = ["plastimatch", "convert", "--input", "axial.dcm", "--fixed", "axial.mha"]
    subprocess.run(
        [*command, "--output-prefix", "rois", "--xor-contours"], cwd=tmp_path, check=True
    )
    mass, oedema = (
        read_lps_voxels(tmp_path / f"rois/GTV_{name}.mha") for name in ("Mass", "Edema")
    )
    assert compute_dice(read_lps_voxels(result.labels) == 1, mass) >= 0.999
    assert compute_dice(read_lps_voxels(result.labels), mass | oedema) >= 0.999


def test_index_dicom_with_liver_study_reads_both_series_like_itk(real_data, tmp_path):
    study = real_data / "dicom/liver-mri"
    adc, t2 = index_dicom(sorted(study.rglob("*.dcm"))).series
    for series, directory in ((adc, "adc_image"), (t2, "t2_image")):
        write_nifti(series.read([]), tmp_path / "read.nii.gz")
        assert_same_volume(tmp_path / "read.nii.gz", read_with_itk(study / directory))


def test_convert_fractional_breast_seg_matches_thresholded_frames(link, patient, converted):
    link("breast-seg")
    result, image = (
        converted(labels={"breast": ["Breast"]}),
        read_with_itk(patient / "image_dce_pe1"),
    )
    assert_same_volume(result.image, image)
    seg, expected = pydicom.dcmread(patient / "mask/1-1.dcm"), np.zeros(image.GetSize()[::-1], "u1")
    for groups, frame in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        position = list(map(float, groups.PlanePositionSequence[0].ImagePositionPatient))
        expected[image.TransformPhysicalPointToIndex(position)[2]] = frame > 127
    assert expected.sum() == 82527
    assert_same_volume(result.labels, make_image_like(expected, image))
