"""Conversion of the DICOM variants that scanners and anonymisers produce."""

import random
import shutil

import gdcm
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation

from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import (
    assert_same_volume,
    make_box_mask,
    make_dicom_item,
    make_dicom_slices,
    make_image_like,
    make_random_scan,
    read_lps_voxels,
    save_dicom,
    save_itk_image,
    write_dicom_patient,
)


def add_mask(patient, volume=None):
    save_itk_image(
        make_image_like(make_box_mask(), make_random_scan() if volume is None else volume),
        patient / "mask.nii.gz",
    )


def test_convert_ignores_file_names_instance_numbers_and_copies(patient, converted):
    series = make_dicom_slices(make_random_scan())
    for number, dataset in enumerate(reversed(series), 1):
        dataset.InstanceNumber = number
    random.Random(0).shuffle(series)
    save_dicom(series[:3], patient / "a/b")
    paths = save_dicom(series[3:], patient / "c")
    shutil.copy(paths[0], patient / "a/Copy of slice.dcm")
    add_mask(patient)
    assert_same_volume(converted().image, make_random_scan())


def test_convert_with_dicomdir_reads_the_series(patient, converted):
    required = {"PatientID": "7", "PatientName": "", "StudyID": "1", "SeriesNumber": 1}
    required |= {"StudyDate": "20200101", "StudyTime": "1200", "AccessionNumber": ""}
    file_set = FileSet()
    for dataset in make_dicom_slices(make_random_scan(), **required):
        file_set.add(dataset)
    file_set.write(patient)
    add_mask(patient)
    assert_same_volume(converted().image, make_random_scan())


def test_convert_without_dicom_preamble_reads_the_series(patient, converted):
    patient.mkdir(parents=True)
    for z, dataset in enumerate(make_dicom_slices(make_random_scan())):
        del dataset.file_meta
        dataset.save_as(patient / str(z), implicit_vr=True, little_endian=True)
    add_mask(patient)
    assert_same_volume(converted().image, make_random_scan())


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"]
)
def test_convert_with_lossless_compression_preserves_values(patient, converted, syntax):
    for path in save_dicom(make_dicom_slices(make_random_scan()), patient):
        reader, change, writer = (
            gdcm.ImageReader(),
            gdcm.ImageChangeTransferSyntax(),
            gdcm.ImageWriter(),
        )
        reader.SetFileName(str(path))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
    add_mask(patient)
    assert_same_volume(converted().image, make_random_scan())


def test_convert_with_multi_frame_file_sorts_and_rescales_frames(patient, converted):
    series, order = make_dicom_slices(make_random_scan()), [3, 1, 0, 2, 7, 6, 5, 4]
    frames = [
        make_dicom_item(
            PlanePositionSequence=[
                make_dicom_item(ImagePositionPatient=series[z].ImagePositionPatient)
            ],
            PixelValueTransformationSequence=[make_dicom_item(RescaleSlope=1, RescaleIntercept=-z)],
        )
        for z in order
    ]
    multi_frame = series[0]
    multi_frame.SOPClassUID = uid.EnhancedMRImageStorage
    multi_frame.PerFrameFunctionalGroupsSequence = frames
    multi_frame.SharedFunctionalGroupsSequence = [
        make_dicom_item(
            PlaneOrientationSequence=[
                make_dicom_item(ImageOrientationPatient=multi_frame.ImageOrientationPatient)
            ],
            PixelMeasuresSequence=[make_dicom_item(PixelSpacing=multi_frame.PixelSpacing)],
        )
    ]
    del (
        multi_frame.ImagePositionPatient,
        multi_frame.ImageOrientationPatient,
        multi_frame.PixelSpacing,
    )
    multi_frame.set_pixel_data(
        np.stack([read_lps_voxels(make_random_scan())[z] + z for z in order]), "MONOCHROME2", 16
    )
    save_dicom([multi_frame], patient)
    add_mask(patient)
    assert_same_volume(converted().image, make_random_scan())


def test_convert_with_oblique_planes_applies_per_slice_slope(patient, converted):
    oblique = make_random_scan(
        direction=Rotation.from_euler("xyz", (20, -12, 7), degrees=True).as_matrix()
    )
    series, slopes = make_dicom_slices(oblique), 0.25 + np.arange(8) / 8
    for dataset, slope in zip(series, slopes, strict=True):
        dataset.RescaleSlope, dataset.RescaleIntercept = slope, -100
    save_dicom(series, patient)
    add_mask(patient, oblique)
    expected = sitk.GetArrayFromImage(oblique) * slopes[:, None, None] - 100
    assert_same_volume(converted().image, make_image_like(expected, oblique))


def test_convert_with_missing_slice_names_the_gap(patient, refusal):
    write_dicom_patient(patient)
    (patient / "series/IM003").unlink()
    assert "gap of 6 mm between IM002 (at 106.0 mm) and IM004" in refusal("pelvic")


@pytest.mark.parametrize("kept_bytes", [140, 400, 600, -100])
def test_convert_with_truncated_end_slice_names_the_file(patient, refusal, kept_bytes):
    write_dicom_patient(patient)
    last = patient / "series/IM007"
    last.write_bytes(last.read_bytes()[:kept_bytes])
    assert "IM007" in refusal("pelvic")


def test_convert_with_several_series_selects_the_referenced_one(patient, converted):
    write_dicom_patient(patient, SeriesNumber=5)
    save_dicom(make_dicom_slices(make_random_scan(1), SeriesNumber=4), patient / "series", "T1_")
    assert_same_volume(converted("pelvic").image, make_random_scan())


def test_convert_with_unreferenced_series_requires_series_option(patient, converted, refusal):
    save_dicom(
        make_dicom_slices(make_random_scan(1), SeriesNumber=4, SeriesDescription="T2 cor"),
        patient,
        "A",
    )
    save_dicom(
        make_dicom_slices(make_random_scan(2), SeriesNumber=14, SeriesDescription="HBP 20min"),
        patient,
        "B",
    )
    add_mask(patient)
    message = refusal()
    for fragment in ('series 4 "T2 cor"', 'series 14 "HBP 20min"', "--series P01=4"):
        assert fragment in message
    for patterns, seed in ((["hbp"], 2), (["4"], 1), (["hbp", "P01=4"], 1), (["none", "14"], 2)):
        assert_same_volume(converted(series=patterns).image, make_random_scan(seed))
    assert "No scan fits" in refusal(series=["dwi"])


def test_convert_with_localiser_selects_the_other_series(patient, converted):
    series = make_dicom_slices(make_random_scan())
    scout = make_random_scan(1, direction=[[0, 0, -1], [1, 0, 0], [0, -1, 0]])
    save_dicom(
        series + make_dicom_slices(scout, SeriesInstanceUID=series[0].SeriesInstanceUID)[:1],
        patient,
    )
    save_dicom(
        make_dicom_slices(scout, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), patient, "L"
    )
    add_mask(patient)
    assert_same_volume(converted().image, make_random_scan())


@pytest.mark.parametrize("tag", ["EchoNumbers", "TemporalPositionIdentifier"])
def test_convert_with_two_volumes_in_one_series_uid_separates_them(
    patient, converted, refusal, tag
):
    shared = {"SeriesInstanceUID": "1.2.9", "SeriesNumber": 3}
    for n in (1, 2):
        series = make_dicom_slices(make_random_scan(n), **shared, **{tag: n})
        for dataset in series:
            dataset.InstanceNumber = 2 * dataset.InstanceNumber + n
        save_dicom(series, patient, f"E{n}_")
    add_mask(patient)
    assert "series 3.2" in refusal()
    assert_same_volume(converted(series=["3.2"]).image, make_random_scan(2))


def test_convert_with_several_echoes_selects_the_referenced_one(patient, converted):
    echoes = [
        make_dicom_slices(make_random_scan(n), SeriesInstanceUID="1.2.9", EchoNumbers=n)
        for n in (1, 2)
    ]
    structures = sources.make_rtstruct(
        make_random_scan(), echoes[1], {"cyst": sources.make_box_contours(np.s_[2:3, 4:9, 6:9])}
    )
    reference = make_dicom_item(ReferencedSOPInstanceUID=echoes[1][2].SOPInstanceUID)
    structures.ROIContourSequence[0].ContourSequence[0].ContourImageSequence = [reference]
    save_dicom([*echoes[0], *echoes[1], structures], patient)
    assert_same_volume(converted().image, make_random_scan(2))


def test_convert_with_channels_aligns_sequences_by_position(patient, converted, refusal):
    write_dicom_patient(patient, SeriesDescription="T2 tra")
    # A ramp in space has one right value at each position, whatever grid samples it.
    coarse = make_random_scan(
        shape=(12, 18, 16), spacing=(2, 2, 3), origin=(-8, 5, 97), direction=np.diag([-1, 1, 1])
    )
    ramps = [
        sitk.GetArrayFromImage(
            sitk.PhysicalPointSource(
                sitk.sitkVectorFloat64, v.GetSize(), v.GetOrigin(), v.GetSpacing(), v.GetDirection()
            )
        )
        @ (3, 5, 2)
        for v in (coarse, make_random_scan())
    ]
    series = make_dicom_slices(
        make_image_like(ramps[0].astype(np.int16), coarse), SeriesDescription="ADC map"
    )
    save_dicom(series, patient / "adc")
    channels = {"ADC": ["adc"], "T2": ["t2"]}
    result = converted("pelvic", channels=channels)
    assert_same_volume(result.image, make_image_like(ramps[1], make_random_scan()), atol=1e-2)
    assert_same_volume(result.image.with_name("pelvic_001_0001.nii.gz"), make_random_scan())
    assert np.array_equal(read_lps_voxels(result.labels), sources.make_organ_map())
    assert result.conversion.channel_names == ["ADC", "T2"]

    for dataset in series:
        dataset.FrameOfReferenceUID = "1.2.77"
    save_dicom(series, patient / "adc")
    assert "--trust-positions" in refusal("pelvic", channels=channels)
    assert converted("pelvic", channels=channels, trust_positions=True).image.exists()


def test_convert_with_two_patient_ids_in_one_directory_raises(patient, refusal):
    write_dicom_patient(patient, PatientID="A")
    save_dicom(make_dicom_slices(make_random_scan(1), PatientID="B"), patient / "other")
    assert "2 different patient IDs" in refusal("pelvic")
