"""Several volumes under one series UID, and slices that are duplicated, missing or corrupt."""

import random
from copy import deepcopy

import numpy as np
import pytest
from pydicom import uid

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.series_choice import choose_series, find_series
from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import (
    make_dicom_item,
    make_dicom_slices,
    make_random_scan,
    read_lps_voxels,
    save_dicom,
)

SERIES_ATTRIBUTES = {"SeriesInstanceUID": "1.2.9", "SeriesNumber": 3, "SliceThickness": 3}


def make_phase(seed, start_mm=0.0, slice_count=8, **attributes):
    return make_dicom_slices(
        make_random_scan(seed, (slice_count, 20, 24), origin=(5, 5, start_mm)),
        **SERIES_ATTRIBUTES | attributes,
    )


def stack_pixel_arrays(series):
    return np.stack([dataset.pixel_array for dataset in series])


def shuffle_slices(*volumes):
    datasets = [dataset for volume in volumes for dataset in volume]
    random.Random(1).shuffle(datasets)
    for number, dataset in enumerate(datasets, 1):
        dataset.InstanceNumber = number
    return datasets


def assert_series_equal(directory, *volumes):
    actual = [series.read([]).array.tobytes() for series in find_series(directory)]
    assert sorted(actual) == sorted(stack_pixel_arrays(volume).tobytes() for volume in volumes)


def get_read_error(directory):
    with pytest.raises(SunetppError) as error_info:
        choose_series(directory, [])[0].read([])
    return str(error_info.value)


@pytest.mark.parametrize(
    ("start_mm", "count"), [(0, 8), (1.5, 8), (0.4, 8), (6, 3), (10, 9), (20.7, 2)]
)
@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("AcquisitionNumber", (2, 1)),
        ("AcquisitionTime", ("120030", "120110")),
        ("RepetitionTime", (500, 2000)),
        ("FlipAngle", (2, 15)),
        ("InversionTime", (None, 900)),
        ("DiffusionGradientOrientation", ([1.0, 0, 0], [0, 1.0, 0])),
    ],
)
def test_find_series_separates_volumes_by_tag_at_any_offset(
    tmp_path, keyword, values, start_mm, count
):
    volumes = (
        make_phase(1, **{keyword: values[0]}),
        make_phase(2, start_mm, count, **{keyword: values[1]}),
    )
    save_dicom(shuffle_slices(*volumes), tmp_path)
    assert_series_equal(tmp_path, *volumes)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("group", "creator", "element", "vr"),
    [
        (0x19, "SIEMENS MR HEADER", 0x0E, "FD"),
        (0x19, "GEMS_ACQU_01", 0xBC, "DS"),
        (0x2005, "Philips MR Imaging DD 001", 0xB1, "FL"),
        (0x65, "Image Private Header", 0x37, "FD"),
    ],
)
def test_find_series_separates_diffusion_directions_in_private_tags(
    tmp_path, group, creator, element, vr, syntax
):
    volumes = [make_phase(seed) for seed in range(3)]
    for value, volume in zip((0.5, -0.5, 0.25), volumes, strict=True):
        for dataset in volume:
            dataset.file_meta.TransferSyntaxUID = syntax
            dataset.private_block(group, "Another block", create=True)
            dataset.private_block(group, creator, create=True).add_new(element, vr, value)
    save_dicom(shuffle_slices(*volumes), tmp_path)
    assert_series_equal(tmp_path, *volumes)


def test_find_series_separates_diffusion_directions_in_multi_frame_file(tmp_path):
    volumes = [make_phase(1), make_phase(2)]
    frames = shuffle_slices(*volumes)
    multi_frame = deepcopy(frames[0])
    multi_frame.PerFrameFunctionalGroupsSequence = []
    for frame in frames:
        direction = make_dicom_item(
            DiffusionGradientOrientation=[1.0, float(frame in volumes[0]), 0.0]
        )
        multi_frame.PerFrameFunctionalGroupsSequence.append(
            make_dicom_item(
                PlanePositionSequence=[
                    make_dicom_item(ImagePositionPatient=frame.ImagePositionPatient)
                ],
                MRDiffusionSequence=[
                    make_dicom_item(DiffusionGradientDirectionSequence=[direction])
                ],
            )
        )
    multi_frame.set_pixel_data(stack_pixel_arrays(frames), "MONOCHROME2", 16)
    save_dicom([multi_frame], tmp_path)
    assert_series_equal(tmp_path, *volumes)


@pytest.mark.parametrize(("start_mm", "count", "pause_s"), [(0, 8, 4), (1.5, 8, 30), (6, 5, 30)])
def test_find_series_separates_phases_with_per_slice_times(tmp_path, start_mm, count, pause_s):
    volumes = make_phase(1), make_phase(2, start_mm, count)
    for start_s, volume in zip((0, pause_s), volumes, strict=True):
        for z, dataset in enumerate(volume):
            dataset.AcquisitionTime = f"1200{start_s + z / 2:04.1f}"
    save_dicom(shuffle_slices(*volumes), tmp_path)
    assert_series_equal(tmp_path, *volumes)


def test_find_series_separates_phases_with_per_rotation_acquisition_numbers(tmp_path):
    volumes = make_phase(1), make_phase(2, 1.5)
    for number, dataset in enumerate(volumes[0] + volumes[1]):
        dataset.AcquisitionNumber = number // 4
    save_dicom(shuffle_slices(*volumes), tmp_path)
    assert_series_equal(tmp_path, *volumes)


@pytest.mark.parametrize("passes", [np.arange(8) % 2, np.arange(8) // 3, np.arange(8)])
def test_find_series_with_several_passes_returns_one_volume(tmp_path, passes):
    volume = make_phase(1)
    for number, dataset in zip(passes.tolist(), volume, strict=True):
        dataset.AcquisitionNumber, dataset.AcquisitionTime = number, f"120{number}00"
        dataset.RepetitionTime = 3000 + number
    save_dicom(shuffle_slices(volume), tmp_path)
    assert_series_equal(tmp_path, volume)


def test_find_series_with_passes_sharing_a_slice_returns_one_volume(tmp_path):
    chest, abdomen = make_phase(1, AcquisitionNumber=1), make_phase(2, 21, AcquisitionNumber=2)
    for dataset in abdomen:
        dataset.InstanceNumber += 8
    save_dicom(chest + abdomen, tmp_path)
    assert_series_equal(tmp_path, chest + abdomen[1:])


def test_find_series_with_mixed_slice_thickness_returns_one_volume(tmp_path):
    thin = make_dicom_slices(
        make_random_scan(2, spacing=(0.8, 1.1, 1), origin=(5, 5, 11)),
        **SERIES_ATTRIBUTES | {"KVP": 100},
    )
    for dataset in thin:
        dataset.SliceThickness = 1
    volume = make_phase(1, slice_count=4) + thin + make_phase(3, 20, 4)
    save_dicom(shuffle_slices(volume), tmp_path)
    (series,) = find_series(tmp_path)
    assert np.array_equal(series.read_slices([]).array, stack_pixel_arrays(volume))


def test_find_series_skips_bolus_tracking_image(tmp_path):
    volume = make_phase(1, AcquisitionNumber=2)
    save_dicom(make_phase(2, 9, 1, AcquisitionNumber=1) + volume, tmp_path)
    assert_series_equal(tmp_path, volume)


@pytest.mark.parametrize(
    ("start_mm", "count", "cause"), [(0, 8, "no tag"), (1, 8, "gap"), (7, 1, "no tag")]
)
def test_series_read_with_volumes_differing_only_in_instance_number_raises(
    tmp_path, start_mm, count, cause
):
    datasets = make_phase(1) + make_phase(2, start_mm, count)
    for number, dataset in enumerate(datasets, 1):
        dataset.InstanceNumber = number
    save_dicom(datasets, tmp_path)
    assert cause in get_read_error(tmp_path)


def test_find_series_with_duplicate_slice_skips_and_records_it(tmp_path):
    volume = make_phase(1)
    duplicate = deepcopy(volume[2])
    duplicate.InstanceNumber, duplicate.ContentTime = 99, "235959"
    duplicate.compress(uid.RLELossless, generate_instance_uid=True)
    save_dicom([*volume, duplicate], tmp_path)
    assert_series_equal(tmp_path, volume)
    assert [frame.sop_uid for frame in find_series(tmp_path)[0].repeats] == [
        duplicate.SOPInstanceUID
    ]


def test_find_series_skips_localiser_without_position(tmp_path):
    volume, (localiser,) = (
        make_phase(1),
        make_phase(2, slice_count=1, ImageType=["DERIVED", "PRIMARY", "LOCALIZER"]),
    )
    del localiser.ImagePositionPatient, localiser.ImageOrientationPatient
    save_dicom([*volume, localiser], tmp_path)
    assert_series_equal(tmp_path, volume)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("PixelSpacing", [2, 2]), ("SeriesInstanceUID", "1.2.8"), ("ImagePositionPatient", None)],
)
def test_series_read_with_corrupt_end_slice_names_the_file(tmp_path, keyword, value):
    volume = make_phase(1)
    setattr(volume[-1], keyword, value)
    save_dicom(volume, tmp_path)
    assert "IM007" in get_read_error(tmp_path)


def test_series_read_with_corrupt_phase_tag_names_the_file(tmp_path):
    volumes = make_phase(1, EchoTime=2), make_phase(2, 4.5, 4, EchoTime=4)
    volumes[0][-1].EchoTime = 99
    save_dicom(volumes[0] + volumes[1], tmp_path)
    with pytest.raises(SunetppError, match="IM007"):
        choose_series(tmp_path, ["3.1"])[0].read([])


@pytest.mark.parametrize(("keyword", "value"), [("FlipAngle", 0), ("SeriesInstanceUID", "1.2.8")])
def test_series_read_with_corrupt_slice_at_spacing_change_names_the_file(tmp_path, keyword, value):
    thin = make_dicom_slices(
        make_random_scan(2, (4, 20, 24), spacing=(0.8, 1.1, 1.5), origin=(5, 5, 12)),
        **SERIES_ATTRIBUTES,
    )
    volume = make_phase(1, slice_count=4) + thin
    setattr(volume[5], keyword, value)
    save_dicom(volume, tmp_path)
    assert "IM005" in get_read_error(tmp_path)


def test_series_read_with_corrupt_acquisition_number_raises_for_both_phases(tmp_path):
    long, short = make_phase(1, AcquisitionNumber=2), make_phase(2, 3, 4, AcquisitionNumber=1)
    long[0].AcquisitionNumber = 0
    save_dicom(long + short, tmp_path)
    all_series = find_series(tmp_path)
    assert [len(series.frames) for series in all_series] == [4, 7]
    for series in all_series:
        with pytest.raises(SunetppError, match="IM000"):
            series.read([])


@pytest.mark.parametrize("content", [b"", bytes(2000)], ids=["empty", "zeros"])
@pytest.mark.parametrize("name", ["IM{}", "{}.dcm", "MR.1.2.840.{}", "{}.IMA", "f3a{}-9c0b"])
@pytest.mark.parametrize("lost", [0, 3, 7])
def test_convert_with_empty_slice_file_names_the_file(patient, refusal, name, content, lost):
    for z, path in enumerate(save_dicom(make_phase(1), patient)):
        path.rename(patient / name.format(z))
    sources.save_itk_image(
        sources.make_image_like(sources.make_box_mask(), make_random_scan()),
        patient / "mask.nii.gz",
    )
    (patient / name.format(lost)).write_bytes(content)
    for message in (refusal(), get_read_error(patient)):
        assert f"{name.format(lost)} is empty or damaged" in message


def test_find_series_ignores_unrelated_empty_files(tmp_path):
    save_dicom(make_dicom_slices(make_random_scan()), tmp_path)
    for name in ("LOCKFILE", "notes 2.txt", "VERSION"):
        (tmp_path / name).touch()
    assert np.array_equal(
        find_series(tmp_path)[0].read([]).array, read_lps_voxels(make_random_scan())
    )


@pytest.mark.parametrize(
    ("keyword", "text", "key"),
    [
        *(("SeriesNumber", text, "2") for text in ("2.0", "+2", "2e0", "2,0", "2\\7")),
        ("SeriesNumber", "none", "0"),
        ("InstanceNumber", "1.5.7", "3"),
        ("SliceThickness", "3 mm", "3"),
        ("AcquisitionNumber", "n/a", "3"),
        ("NumberOfFrames", "1.0", "3"),
        ("PixelSpacing", "1,1\\0,8", "3"),
        ("RescaleSlope", "1,0", "3"),
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_find_series_with_malformed_numbers_reads_the_volume(tmp_path, keyword, text, key):
    volume = make_phase(1)
    expected = stack_pixel_arrays(volume)
    for dataset in volume:
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        dataset.add_new(keyword, "LO", text)
    save_dicom(volume, tmp_path)
    (series,) = find_series(tmp_path)
    assert series.key == key
    assert np.array_equal(series.read([]).array, expected)
    assert series.compute_grid([]).spacing_mm == pytest.approx((0.8, 1.1, 3))
