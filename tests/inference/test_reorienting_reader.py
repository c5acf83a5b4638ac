"""Sided labels in mixed orientations, read in RAS order, against nnU-Net's own predictor."""

import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation as keep_largest,
)

from nnunet_sunetpp import Predictor, SunetppError, pack, predict
from nnunet_sunetpp.inference.explain import explain
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.series_choice import choose_series
from nnunet_sunetpp.nnunet_compat import IS_NNUNET_2_8, PROPERTIES_SUFFIX
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running
from tests.dataset_conversion import sources
from tests.dataset_conversion.sources import read_lps_voxels
from tests.imaging.readers import read_exported_masks
from tests.inference.phantom import LABELS, compute_dice, make_phantom
from tests.markers import mark_slow

NAME, READER = "Dataset844_MixedOrientations", "SimpleITKIOWithReorient"
ORIENTATIONS = ("LPS", "RAS", "PIR", "LAI", "SLA", "ARS")
FLOAT32 = {"precision": "float32"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    reader = {"overwrite_image_reader_writer": READER} if IS_NNUNET_2_8 else {}
    empty = np.zeros((1, 1, 1))
    datasets.write_dataset(NAME, [([empty], empty)] * 6, ["T2"], LABELS, **reader)
    for index, code in enumerate(ORIENTATIONS):
        files = (f"imagesTr/case_{index}_0000.nii.gz", f"labelsTr/case_{index}.nii.gz")
        for volume, file in zip(make_phantom(index), files, strict=True):
            sitk.WriteImage(sitk.DICOMOrient(volume, code), datasets.get_raw_directory(NAME) / file)
    with patch.dict(os.environ, nnUNet_results=str(tmp_path_factory.mktemp("mixed"))):
        network = {"width": 8, "depth": 3, "slices": 3, "batch_size": 8}
        trained = running.train_model(
            datasets.prepare_dataset(NAME), epochs=3, iterations=50, **network
        )
    assert trained.plans_manager.plans["image_reader_writer"] == READER
    return trained


def predict_with_nnunet(predictor, scan, mask_path):
    reader = predictor.plans_manager.image_reader_writer_class()
    image, properties = reader.read_images([str(scan)])
    mask = predictor.predict_single_npy_array(image, properties)
    reader.write_seg(mask, str(mask_path), properties)
    return mask_path


def test_predict_and_pack_give_nnunets_masks_in_every_orientation(run, tmp_path):
    (image, truth), reference, model = (
        make_phantom(),
        running.load_predictor(run),
        run.output_folder_base,
    )
    image.SetSpacing((0.95, 1.05, 3))
    truth.CopyInformation(image)
    for code in ORIENTATIONS:
        sources.save_itk_image(sitk.DICOMOrient(image, code), tmp_path / "in" / f"{code}.nii.gz")
    for index, source in enumerate([model, pack(model, tmp_path / "a.sunetpp").path]):
        for result in predict(source, tmp_path / "in", tmp_path / f"{index}", Options(**FLOAT32)):
            scan, actual = (
                tmp_path / "in" / f"{result.case}.nii.gz",
                read_lps_voxels(result.files[0]),
            )
            expected = predict_with_nnunet(reference, scan, tmp_path / "expected.nii.gz")
            assert np.count_nonzero(actual != read_lps_voxels(expected)) <= 1
            assert min(compute_dice(actual == k, read_lps_voxels(truth) == k) for k in (1, 2)) > 0.8


def test_final_validation_writes_nnunets_masks_and_probabilities(run, tmp_path):
    run.perform_actual_validation(save_probabilities=True)
    reference, directory = running.load_predictor(run), Path(run.output_folder, "validation")
    cases = run.do_split()[1]
    assert cases
    for case in cases:
        scan = datasets.get_raw_directory(NAME) / f"imagesTr/{case}_0000.nii.gz"
        expected = predict_with_nnunet(reference, scan, tmp_path / "expected.nii.gz")
        assert (
            np.mean(read_lps_voxels(directory / f"{case}.nii.gz") != read_lps_voxels(expected))
            < 0.002
        )
        in_ras = read_lps_voxels(directory / f"{case}.nii.gz")[:, ::-1, ::-1]
        assert np.array_equal(np.load(directory / f"{case}.npz")["probabilities"].argmax(0), in_ras)
        assert (directory / (case + PROPERTIES_SUFFIX)).exists()


@pytest.mark.parametrize("code", [*mark_slow("LPS"), "PIR"])
def test_dicom_export_and_explain_keep_left_on_the_left(run, tmp_path, code):
    image, truth = (sitk.DICOMOrient(volume, code) for volume in make_phantom(depth=12, first=7))
    series, model = tmp_path / "P1", run.output_folder_base
    sources.save_dicom(sources.make_dicom_slices(image), series)
    options = Options(formats=["nifti", "seg"])
    (result,) = predict(model, series, tmp_path / "out", options)
    mask = read_lps_voxels(result.files[0])
    assert compute_dice(mask == 1, read_lps_voxels(truth) == 1) > 0.8
    exported = read_exported_masks(result.files[1], choose_series(series, [])[0])["kidney_left"]
    assert np.array_equal(exported, datasets.read_array(result.files[0]) == 1)
    slice_index = explain(model, series, tmp_path / "explained", label="kidney_left")["slice"]
    assert sitk.GetArrayFromImage(truth).take(slice_index, axis=0 if code == "LPS" else 1).any()


@pytest.mark.skipif(IS_NNUNET_2_8, reason="The reorienting reader of 2.8 cannot read 2D files.")
def test_predict_leaves_a_2d_file_as_it_is_stored_like_the_reader(run, tmp_path):
    plane = sitk.GetImageFromArray(read_lps_voxels(make_phantom()[0])[3, ::-1, ::-1].copy())
    scan = sources.save_itk_image(plane, tmp_path / "in" / "a.nii.gz")
    mask_path = predict_with_nnunet(running.load_predictor(run), scan, tmp_path / "expected.nii.gz")
    expected = datasets.read_array(mask_path)
    assert set(np.unique(expected)) == {0, 1, 2}
    predictor = Predictor(run.output_folder_base, **FLOAT32)
    for source in (scan, plane):
        assert np.count_nonzero(sitk.GetArrayFromImage(predictor.predict(source)) != expected) <= 1


def test_predictor_applies_postprocessing_json_and_rejects_other_functions(run, tmp_path):
    image, path = make_phantom()[0], tmp_path / "postprocessing.json"
    image[3:9, 8:, 5:6] = 100  # So that one of the two organs is the smaller
    rules = {"postprocessing_kwargs": [{"labels_or_regions": [[1, 2], 2]}]}
    write_json(path, rules | {"postprocessing_fns": [keep_largest.__name__]})
    plain = read_lps_voxels(Predictor(run.output_folder_base).predict(image))
    actual = read_lps_voxels(Predictor(run.output_folder_base, postprocessing=path).predict(image))
    assert np.array_equal(actual, keep_largest(plain, [1, 2]))
    assert 0 < np.count_nonzero(actual) < np.count_nonzero(plain)
    write_json(path, rules | {"postprocessing_fns": ["fill_holes"]})
    with pytest.raises(SunetppError, match="nnUNetv2_find_best_configuration"):
        Predictor(run.output_folder_base, postprocessing=path)
