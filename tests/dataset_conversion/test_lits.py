import json

import numpy as np
import pytest
import SimpleITK as sitk

from tests.dataset_conversion.sources import (
    assert_same_volume,
    make_box_mask,
    make_image_like,
    make_random_scan,
    read_lps_voxels,
    save_itk_image,
)

LAYOUTS = {
    "challenge": (
        "Training Batch {batch}/volume-{n}.nii",
        "Training Batch {batch}/segmentation-{n}.nii",
        "LITS-Challenge-Test-Data/test-volume-{n}.nii",
    ),
    "kaggle": (
        "volume_pt{batch}/volume-{n}.nii",
        "segmentations/segmentation-{n}.nii",
        "test/test-volume-{n}.nii",
    ),
    "decathlon": tuple(
        f"{part}/liver_{{n}}.nii.gz" for part in ("imagesTr", "labelsTr", "imagesTs")
    ),
}
LIVER = make_box_mask(np.s_[1:7, 2:18, 2:20])


def make_tumour_mask(number):
    return make_box_mask(np.s_[2:4, 3 : 5 + number % 7, 5:9])


def write_lits_source(source, layout="challenge", numbers=(2, 10), masks=None, **geometry):
    volumes, segmentations, tests = LAYOUTS[layout]
    for n in numbers:
        save_itk_image(
            make_random_scan(n, **geometry), source / volumes.format(n=n, batch=1 + n // 10)
        )
    for n in numbers if masks is None else masks:
        mask = make_image_like(LIVER + make_tumour_mask(n), make_random_scan(**geometry))
        save_itk_image(mask, source / segmentations.format(n=n, batch=1 + n // 10))
    save_itk_image(make_random_scan(99), source / tests.format(n=2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_convert_lits_pairs_files_by_number_and_reports_unpaired(source, converted, layout):
    write_lits_source(source, layout, masks=(1, 2, 10, 100))
    conversion = converted("lits").conversion
    for n in (2, 10):
        assert_same_volume(
            conversion.folder / f"imagesTr/lits_{n:03}_0000.nii.gz", make_random_scan(n)
        )
        assert np.array_equal(
            read_lps_voxels(conversion.folder / f"labelsTr/lits_{n:03}.nii.gz"), make_tumour_mask(n)
        )
    assert_same_volume(
        conversion.folder / "imagesTs/lits_test_002_0000.nii.gz", make_random_scan(99)
    )
    assert [message.endswith("has no volume.") for message in conversion.skip_messages] == [
        True,
        True,
    ]
    dataset_json = json.loads((conversion.folder / "dataset.json").read_text())
    assert dataset_json["labels"] == {"background": 0, "tumour": 1}
    assert (dataset_json["channel_names"], dataset_json["numTraining"]) == ({"0": "CT"}, 2)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"liver": ["1"], "tumour": ["2"]}, LIVER + make_tumour_mask(2)),
        ({"liver": ["liver"], "tumour": ["tumor"]}, LIVER + make_tumour_mask(2)),
        ({"whole liver": ["1+2"]}, LIVER),
    ],
)
def test_convert_lits_with_liver_label_includes_the_liver(source, converted, labels, expected):
    write_lits_source(source)
    assert np.array_equal(read_lps_voxels(converted("lits", labels=labels).labels), expected)


def test_convert_lits_without_tumour_writes_empty_labels(source, converted):
    write_lits_source(source)
    save_itk_image(
        make_image_like(LIVER, make_random_scan()), source / "Training Batch 1/segmentation-2.nii"
    )
    assert not read_lps_voxels(converted("lits").labels).any()


def test_convert_lits_with_unit_spacing_flags_case_unless_overridden(source, converted):
    write_lits_source(source, numbers=(3,), spacing=(1, 1, 1))
    write_lits_source(source, numbers=(30,))

    def read_unknown_spacing_cases(result):
        dataset_json = json.loads((result.conversion.folder / "dataset.json").read_text())
        return dataset_json["sunetpp"]["unknown_spacing"]

    assert read_unknown_spacing_cases(converted("lits")) == ["lits_003"]
    supplied = converted("lits", spacings_mm={"3": (0.7, 0.6, 2.5)})
    assert read_unknown_spacing_cases(supplied) == []
    assert_same_volume(supplied.image, make_random_scan(3, spacing=(0.7, 0.6, 2.5)))
    assert np.array_equal(read_lps_voxels(supplied.labels), make_tumour_mask(3))


def test_convert_lits_with_unit_spacing_imputes_median_and_flags_case(source, converted):
    write_lits_source(source, numbers=(3,), spacing=(1, 1, 1))
    assert sitk.ReadImage(converted("lits").image).GetSpacing() == (1, 1, 1)
    for number, spacing in ((10, (0.6, 0.6, 5)), (11, (0.75, 0.75, 1)), (12, (0.9, 0.9, 2))):
        write_lits_source(source, numbers=(number,), spacing=spacing)
    save_itk_image(make_random_scan(spacing=(1, 1, 1)), source / "test-volume-99.nii")
    result = converted("lits")
    dataset_directory = result.conversion.folder
    for path in (
        result.image,
        result.labels,
        dataset_directory / "imagesTs/lits_test_099_0000.nii.gz",
    ):
        assert sitk.ReadImage(path).GetSpacing() == (0.75, 0.75, 2)
    assert np.array_equal(read_lps_voxels(result.image), read_lps_voxels(make_random_scan(3)))
    assert np.array_equal(read_lps_voxels(result.labels), make_tumour_mask(3))
    assert sitk.ReadImage(dataset_directory / "labelsTr/lits_010.nii.gz").GetSpacing()[2] == 5
    unknown_spacing_cases = json.loads((dataset_directory / "dataset.json").read_text())["sunetpp"][
        "unknown_spacing"
    ]
    assert {"lits_003", "lits_test_099"} <= set(unknown_spacing_cases)
    assert "0.75 × 0.75 × 2 mm" in " ".join(result.conversion.warnings)


def test_convert_lits_with_duplicate_file_raises_only_if_content_differs(
    source, converted, refusal
):
    write_lits_source(source)
    save_itk_image(make_random_scan(2), source / "again/volume-2.nii")
    assert len(converted("lits").conversion.outcomes) == 3
    save_itk_image(make_random_scan(5), source / "again/volume-2.nii")
    assert "same case number but different content" in refusal("lits")
