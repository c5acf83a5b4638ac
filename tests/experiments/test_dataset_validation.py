"""Hand-made data sets with mistakes or mixed orientations. All data is synthetic."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.crossval import crossval
from nnunet_sunetpp.storage.dataset import Dataset
from tests import datasets, running

NAME = "Dataset871_Manual"
SIDED_LABELS = {"background": 0, "kidney_right": 1, "kidney_left": 2}
NESTED_LABELS = {"background": 0, "whole": [1, 2], "core": 2}


@pytest.fixture
def dataset(tmp_path, monkeypatch, quick_preparation):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    mask = np.zeros((3, 16, 20), np.uint8)
    mask[:, 3:8, 2:6], mask[:, 3:8, 13:17] = 1, 2
    images = np.random.default_rng(0).normal(100 + 80.0 * mask, 2, (5, *mask.shape))
    cases = [([image.astype(np.float32)], mask) for image in images]
    return Dataset.from_name(datasets.write_dataset(NAME, cases, ["T2"], SIDED_LABELS))


def prepare_dataset(**options):
    crossval(NAME, ["nnunet-2d"], device="cpu", prepare_only=True, **options)


def update_dataset_json(dataset, **entries):
    dataset.dataset_json_file.write_text(json.dumps(dataset.dataset_json | entries))


def edit_files(dataset, pattern, edit):
    for path in list(dataset.raw.glob(pattern)):
        sitk.WriteImage(edit(sitk.ReadImage(path)), path)


def rename_files(dataset, pattern, old, new):
    for path in list(dataset.raw.glob(pattern)):
        path.rename(path.with_name(path.name.replace(old, new)))


def reorient_files(dataset, pattern="*Tr/case_[13]*", orientation="RAS"):
    edit_files(dataset, pattern, lambda image: sitk.DICOMOrient(image, orientation))


def change_extension(dataset, extension):
    for path in list(dataset.raw.glob("*Tr/*")):
        image = sitk.ReadImage(path)
        path.unlink()
        sitk.WriteImage(image, path.with_name(path.name.replace(".nii.gz", extension)))
    update_dataset_json(dataset, file_ending=extension)


def flip_header(image):
    image.SetDirection(np.diag([-1.0, -1, 1]).ravel())
    return image


def add_fourth_dimension(image):
    return sitk.JoinSeries([image, image])


def count_distinct_layouts(dataset):
    """Also assert that each preprocessed mask covers the bright voxels of its image."""
    directory, layouts = str(dataset.preprocessed / "nnUNetPlans_2d"), set()
    for case in dataset.list_training_files():
        image, mask, *_ = infer_dataset_class(directory)(directory, [case]).load_case(case)
        assert image[:][mask[:] == 2].min() > image[:][mask[:] != 2].max()
        layouts.add(mask[:].tobytes())
    return len(layouts)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"channel_names": {"T2": 0}}, 'channel_names.*{"0": "CT"'),
        ({"channel_names": ["T2"]}, "channel_names"),
        ({"channel_names": {"1": "T2"}}, "channel_names"),
        ({"channel_names": None}, "channel_names"),
        ({"labels": {"0": "background", "1": "a", "2": "b"}}, 'labels.*{"background": 0'),
        ({"labels": {"a": 1, "b": 2}}, '"background": 0'),
        ({"labels": {"background": 0, "a": 1, "b": 2, "c": 4}}, "consecutive.* 3"),
        ({"labels": {"background": 0, "ignore": 1, "b": 2}}, "ignore.* 3"),
        ({"labels": {"background": 0, "a": 1}, "numTraining": 6}, "case_0.* value 2"),
        ({"labels": NESTED_LABELS}, "regions_class_order"),
        ({"labels": NESTED_LABELS, "regions_class_order": [1]}, "regions_class_order"),
        ({"labels": NESTED_LABELS, "regions_class_order": [2, 1]}, r'order": \[1, 2\]'),
        ({"labels": NESTED_LABELS, "regions_class_order": [1, 3]}, "regions_class_order"),
        (
            {"labels": {"background": 0, "core": 2, "all": [1, 2]}, "regions_class_order": [2, 1]},
            "regions_class_order.* core.*all, core",
        ),
        ({"file_ending": ".nrrd"}, "file_ending"),
        ({"overwrite_image_reader_writer": "SimpleITK"}, "overwrite_image_reader_writer"),
    ],
)
def test_crossval_with_invalid_dataset_json_names_the_entry(dataset, entries, expected):
    update_dataset_json(dataset, **entries)
    with pytest.raises(SunetppError, match=expected):
        prepare_dataset()


@pytest.mark.parametrize(
    ("pattern", "edit", "expected"),
    [
        ("imagesTr/case_2*", add_fourth_dimension, "case_2_0000.* 4D"),
        ("labelsTr/case_2*", lambda mask: mask[1:], "case_2.*shape"),
        ("labelsTr/case_2*", lambda mask: sitk.Cast(mask, sitk.sitkFloat32) / 2, "case_2.* 0.5"),
        ("labelsTr/case_2*", lambda mask: sitk.Cast(mask, sitk.sitkInt8) - 1, "case_2.* -1"),
        ("labelsTr/case_2*", lambda m: m.SetSpacing((1, 1, 1)) or m, "case_2.*spacing"),
        ("labelsTr/*", lambda mask: mask * 0, "No mask"),
    ],
)
def test_crossval_with_wrong_num_training_still_checks_each_case(dataset, pattern, edit, expected):
    update_dataset_json(dataset, numTraining=4)
    edit_files(dataset, pattern, edit)
    with pytest.raises(SunetppError, match=expected):
        prepare_dataset()


@pytest.mark.parametrize(
    ("pattern", "old", "new", "expected"),
    [
        ("imagesTr/*", "_0000", "", "case_0.nii.gz.*_0000"),
        ("imagesTr/case_2*", "_0000", "_000", "case_2_000.nii.gz.*_0000"),
        ("imagesTr/case_2*", "case_2_0000", "case_1_0001", "case_1_0001.*channel_names"),
        ("imagesTr/case_2*", "case_2", "._case_1", r"Delete.*\._case_1"),
        ("*Tr/case_2*", "case_2", "case_1_seg", "case_1_seg.*case_1"),
        ("*Tr/case_2*", "case_2", "other_seg", "other_seg"),
    ],
)
def test_crossval_with_invalid_file_name_names_the_file(dataset, pattern, old, new, expected):
    rename_files(dataset, pattern, old, new)
    with pytest.raises(SunetppError, match=expected):
        prepare_dataset()


@pytest.mark.parametrize(
    ("pattern", "orientation", "extension"),
    [
        ("*Tr/case_[13]*", "RAS", ".nii.gz"),
        ("*Tr/case_[13]*", "PIR", ".nii"),
        ("labelsTr/*", "RAS", ".nii.gz"),
    ],
)
def test_crossval_with_mixed_orientations_reorients_and_keeps_raw_files(
    dataset, pattern, orientation, extension
):
    reorient_files(dataset, pattern, orientation)
    change_extension(dataset, extension)
    update_dataset_json(dataset, numTraining=9)
    before = {path: path.read_bytes() for path in dataset.raw.rglob("*.*")}
    prepare_dataset()
    prepare_dataset()  # Raises if the second call considers the preprocessed data stale.
    assert count_distinct_layouts(dataset) == 1
    assert {path: path.read_bytes() for path in dataset.raw.rglob("*.*")} == before


def test_crossval_with_placeholder_mask_headers_keeps_masks_aligned(dataset):
    edit_files(dataset, "labelsTr/*", flip_header)
    prepare_dataset()
    assert count_distinct_layouts(dataset) == 1


def test_crossval_with_mixed_orientations_and_wrong_mask_header_names_the_mask(dataset):
    reorient_files(dataset)
    edit_files(dataset, "labelsTr/case_2*", flip_header)
    with pytest.raises(SunetppError, match=r"case_2.nii.gz.*header"):
        prepare_dataset()


def test_training_on_mixed_orientations_is_refused_until_preprocessed_again(dataset):
    reorient_files(dataset)
    original = dataset.dataset_json_file.read_text()  # Its default reader depends on the release.
    update_dataset_json(dataset, overwrite_image_reader_writer="SimpleITKIO")
    datasets.prepare_dataset(NAME)
    for directory in (dataset.raw, dataset.preprocessed):
        (directory / "dataset.json").write_text(original)
    with pytest.raises(SunetppError, match=r"LPS.*RAS.*SimpleITKIOWithReorient"):
        running.build_trainer(NAME)
    with pytest.raises(SunetppError, match=r"(?s)LPS.*RAS.*--replace"):
        prepare_dataset()
    prepare_dataset(replace=True)
    assert count_distinct_layouts(dataset) == 1
    running.build_trainer(NAME)


def test_crossval_with_mixed_orientations_and_explicit_reader_names_another_reader(dataset):
    reorient_files(dataset)
    update_dataset_json(dataset, overwrite_image_reader_writer="NibabelIO")
    with pytest.raises(SunetppError, match=r"LPS.*RAS.*NibabelIOWithReorient"):
        prepare_dataset()


def test_crossval_with_nan_voxels_names_the_image(dataset):
    change_extension(dataset, ".nrrd")  # ITK replaces the NaN values of a NIfTI file by 0.
    edit_files(dataset, "imagesTr/case_2*", lambda image: image * float("nan"))
    with pytest.raises(SunetppError, match=r"case_2.*NaN"):
        prepare_dataset()


def test_crossval_with_keep_orientations_preprocesses_arrays_as_stored(dataset):
    reorient_files(dataset)
    update_dataset_json(dataset, sunetpp={"keep_orientations": True})
    prepare_dataset()
    assert count_distinct_layouts(dataset) == 2


def test_trainer_with_unreachable_region_is_refused(dataset):
    update_dataset_json(dataset, labels=NESTED_LABELS, regions_class_order=[2, 1])
    datasets.prepare_dataset(NAME)
    with pytest.raises(SunetppError, match="regions_class_order"):
        running.build_trainer(NAME)
