"""sunetpp predict and sunetpp explain, on synthetic scans in typical directory layouts."""

import csv
import json
import pickle
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation,
)
from PIL import Image

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.engine import runner
from nnunet_sunetpp.inference.explain import explain
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from nnunet_sunetpp.networks.fast.folding import FoldedNetwork
from tests import datasets, running
from tests.dataset_conversion import sources
from tests.inference.phantom import compute_dice, make_phantom


@pytest.fixture
def scans(tmp_path):
    sources.save_itk_image(make_phantom()[0], tmp_path / "scans" / "a.nii.gz")
    return tmp_path / "scans"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def get_statuses(results):
    return {result.case: result.status for result in results}


def test_predict_gives_same_mask_and_laterality_for_all_orientations_and_dicom(model, scans, out):
    image, labels = make_phantom()
    for code in ("RAS", "LAI", "PIR", "SLA"):
        sources.save_itk_image(sitk.DICOMOrient(image, code), scans / f"{code}.nrrd")
    sources.save_itk_image(image, scans / "pair.hdr")
    sources.save_dicom(sources.make_dicom_slices(image), scans / "axial")
    sources.save_dicom(
        sources.make_dicom_slices(sitk.DICOMOrient(image, "PIR"))[::-1], scans / "sagittal"
    )
    assert set(get_statuses(predict(model, scans, out)).values()) == {"predicted"}
    expected = sources.read_lps_voxels(out / "a.nii.gz")
    for value in (1, 2):
        assert compute_dice(expected == value, sources.read_lps_voxels(labels) == value) > 0.8
    masks = list(out.glob("*.nii.gz"))
    assert len(masks) == 8
    for mask in masks:
        sources.assert_same_volume(mask, sources.make_image_like(expected, image))
    stored, result = (sitk.ReadImage(path) for path in (scans / "PIR.nrrd", out / "PIR.nii.gz"))
    assert (result.GetSize(), result.GetDirection()) == (stored.GetSize(), stored.GetDirection())


def test_predict_gives_network_identical_input_for_all_orientations(model, scans, out, monkeypatch):
    image = sitk.Cast(make_phantom()[0], sitk.sitkFloat32) * 1.37
    for code in ("RAS", "PIR", "SLA"):
        sources.save_itk_image(sitk.DICOMOrient(image, code), scans / "turned" / f"{code}.nrrd")
    inputs, chunks = [], runner.ModelRunner.generate_chunks

    def record_input(self, scan, *others):
        inputs.append(scan.image.tobytes())
        return chunks(self, scan, *others)

    monkeypatch.setattr(runner.ModelRunner, "generate_chunks", record_input)
    predict(model, scans / "turned", out)
    assert (len(inputs), len(set(inputs))) == (3, 1)


def test_predict_on_dicom_series_writes_contours_findings_and_overlay(model, tmp_path, out):
    image = make_phantom()[0]
    series = sources.make_dicom_slices(image, PatientName="Doe^J", PatientID="77")
    sources.save_dicom(series, tmp_path / "P1")
    formats = ["--format", "nifti", "rtstruct", "seg", "--findings", "--overlay"]
    assert (
        main(["predict", "-m", str(model), "-i", str(tmp_path / "P1"), "-o", str(out), *formats])
        == 0
    )
    mask = sources.read_lps_voxels(out / "P1.nii.gz")
    contours = pydicom.dcmread(out / "P1.rtstruct.dcm")
    names = [roi.ROIName for roi in contours.StructureSetROISequence]
    assert names == ["kidney_left", "kidney_right"]
    left, right = (roi.ContourSequence[0].ContourData[0] for roi in contours.ROIContourSequence)
    assert left > right
    assert pydicom.dcmread(out / "P1.seg.dcm").pixel_array.sum() == np.count_nonzero(mask)
    assert Image.open(out / "P1.overlay.jpg").size == (320, 320)
    with (out / "P1.findings.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["label"] == "kidney_left"]
    assert sum(float(row["volume_ml"]) for row in rows) == pytest.approx(np.sum(mask == 1) * 0.003)
    assert 0.5 < float(rows[0]["confidence"]) <= 1
    assert int(rows[0]["instance_number"]) == int(rows[0]["slice"]) + 1
    for path in out.rglob("*"):
        assert path.is_dir() or path.suffix == ".dcm" or b"Doe" not in path.read_bytes()


def test_predict_fails_cases_with_wrong_modality_or_channel_count(model, scans, out):
    image = make_phantom()[0]
    sources.save_dicom(sources.make_dicom_slices(image, Modality="CT"), scans / "series")
    air = np.where(sources.read_lps_voxels(image) < 150, -1000, 40).astype(np.int16)
    sources.save_itk_image(sources.make_image_like(air, image), scans / "ct.nii")
    for channel in (0, 1):
        sources.save_itk_image(image, scans / f"two_000{channel}.nii.gz")
    reasons = {r.case: r.remarks[0] for r in predict(model, scans, out) if r.status == "failed"}
    assert set(reasons) == {"series", "ct", "two"}
    assert "the series is CT" in reasons["series"]
    assert "air near" in reasons["ct"]
    assert "one file for each of T2" in reasons["two"]
    again = get_statuses(predict(model, scans, out, Options(trust_modality=True)))
    assert again == {"a": "skipped", "ct": "predicted", "series": "predicted", "two": "failed"}


def test_predict_continues_after_corrupt_scan_and_retries_only_unfinished_cases(
    model, scans, out, capsys
):
    content = (scans / "a.nii.gz").read_bytes()
    (scans / "b.nii.gz").write_bytes(content[:500])
    (scans / "c.nii.gz").write_bytes(content)
    assert main(["predict", "-m", str(model), "-i", str(scans), "-o", str(out)]) == 1
    assert "b.nii.gz is truncated" in capsys.readouterr().err
    (scans / "b.nii.gz").write_bytes(content)
    (out / "c.nii.gz").unlink()
    (scans / "a.nii.gz").touch()
    actual = get_statuses(predict(model, scans, out))
    assert actual == {"a": "skipped", "b": "predicted", "c": "predicted"}


@pytest.mark.parametrize("change", ["options", "folds", "scan", "edited", "foreign"])
def test_predict_requires_overwrite_for_outdated_or_edited_result(model, scans, out, change):
    predict(model, scans, out, Options(findings=True))
    options = {"options": {"fast": True}, "folds": {"folds": [1]}}.get(change, {})
    if change == "scan":
        sources.save_itk_image(make_phantom(3)[0], scans / "a.nii.gz")
    elif change == "edited":
        sources.save_itk_image(make_phantom(3)[1], out / "a.nii.gz")
    elif change == "foreign":
        shutil.rmtree(out / ".sunetpp")
    before = (out / "a.nii.gz").read_bytes()
    if options:
        with pytest.raises(SunetppError, match="--overwrite"):
            predict(model, scans, out, Options(**options))
    else:
        assert "--overwrite" in predict(model, scans, out)[0].remarks[0]
    assert (out / "a.nii.gz").read_bytes() == before
    assert get_statuses(predict(model, scans, out, Options(overwrite=True, **options))) == {
        "a": "predicted"
    }
    assert (out / "a.findings.csv").exists() == (change in ("edited", "foreign"))


def test_predict_with_overwrite_preserves_approved_contours(model, tmp_path, out):
    sources.save_dicom(sources.make_dicom_slices(make_phantom()[0]), tmp_path / "P1")
    predict(model, tmp_path / "P1", out, Options(formats=["rtstruct"]))
    contours = pydicom.dcmread(out / "P1.rtstruct.dcm")
    contours.ApprovalStatus = "APPROVED"
    contours.save_as(out / "P1.rtstruct.dcm")
    for formats, status in ((["nifti", "rtstruct"], "failed"), (["nifti"], "predicted")):
        options = Options(folds=[1], formats=formats, overwrite=True)
        assert get_statuses(predict(model, tmp_path / "P1", out, options)) == {"P1": status}
        assert (out / "P1.nii.gz").exists() == (status == "predicted")
        assert pydicom.dcmread(out / "P1.rtstruct.dcm").ApprovalStatus == "APPROVED"


def test_predict_rejects_output_directory_with_other_labels(model, scans, out):
    out.mkdir()
    (out / "dataset.json").write_text('{"labels": {"background": 0, "liver": 1}}')
    with pytest.raises(SunetppError, match="other labels"):
        predict(model, scans, out, Options(overwrite=True))


def test_predict_rejects_input_directory_as_output(model, scans):
    for source in (scans, scans / "a.nii.gz"):
        with pytest.raises(SunetppError, match="among the scans"):
            predict(model, source, scans, Options(overwrite=True))


def test_predict_in_fast_mode_runs_ensemble_only_near_candidate_slices(
    model, tmp_path, monkeypatch
):
    # After so short a training, some pixel of every slice reaches the usual bound.
    monkeypatch.setattr(runner, "SCREENING_THRESHOLD", 0.5)
    scan = sources.save_itk_image(make_phantom(depth=16, first=6)[0], tmp_path / "long.nii")
    tiles = []

    def count(module, inputs):
        tiles.extend(inputs[0] if isinstance(module, FoldedNetwork) else ())

    predict(model, scan, tmp_path / "full")
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        predict(model, scan, tmp_path / "fast", Options(fast=True))
    full, fast = (
        sources.read_lps_voxels(tmp_path / name / "long.nii.gz") for name in ("full", "fast")
    )
    assert full.any()
    assert np.array_equal(full, fast)
    assert len(tiles) == 16 + 2 * (4 + 2)


def test_predict_with_postprocessing_options_removes_small_components(model, tmp_path):
    arrays = [sources.read_lps_voxels(make_phantom(depth=depth)[0]) for depth in (8, 4)]
    scan = sources.save_itk_image(
        sources.make_itk_image(np.concatenate(arrays), (1, 1, 3)), tmp_path / "s.nii"
    )
    rules = tmp_path / "postprocessing.pkl"
    largest = remove_all_but_largest_component_from_segmentation
    rules.write_bytes(pickle.dumps(([largest], [{"labels_or_regions": 2}])))
    expected = {
        "none": (Options(), {1, 2}),
        "largest": (Options(keep_largest=["Kidney_Left"]), {2}),
        "volume": (Options(min_volume_ml=0.3), set()),
        "rules": (Options(postprocessing=rules), {1}),
    }
    for name, (options, small_pair_labels) in expected.items():
        predict(model, scan, tmp_path / name, options)
        mask = sources.read_lps_voxels(tmp_path / name / "s.nii.gz")
        assert set(np.unique(mask[:8])) == {0, 1, 2}
        assert set(np.unique(mask[9:])) - {0} == small_pair_labels, name


def test_predict_without_checkpoint_record_infers_orientation_from_dataset(
    model, scans, tmp_path, monkeypatch
):
    old = shutil.copytree(model, tmp_path / "old")
    for path in old.glob("fold_*/checkpoint_final.pth"):
        stored = torch.load(path, weights_only=False)
        stored["sunetpp"] = {"format": 1, "progress": stored["sunetpp"]["progress"]}
        torch.save(stored, path)
    sources.save_dicom(sources.make_dicom_slices(make_phantom()[0]), tmp_path / "series")
    predict(model, scans, tmp_path / "new")
    predict(old, scans, tmp_path / "found")
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.delenv(name)
    assert "--orientation" in predict(old, tmp_path / "series", tmp_path / "lost")[0].remarks[0]
    predict(old, scans, tmp_path / "stated", Options(orientation="ars"))
    masks = [
        sources.read_lps_voxels(tmp_path / name / "a.nii.gz") for name in ("new", "found", "stated")
    ]
    assert np.array_equal(masks[0], masks[1])
    assert np.array_equal(masks[0], masks[2])


def test_predict_matches_channels_by_name_and_averages_model_probabilities(
    organs, results, tmp_path, out
):
    runs = [
        running.train_model(organs, t, iterations=30, depth=3)
        for t in ("SUNetPPTrainer", "MFPNetTrainer")
    ]
    files = sorted(datasets.get_raw_directory(organs).glob("imagesTr/case_0_*"))
    first, second = map(sitk.ReadImage, files)
    sources.save_itk_image(first, tmp_path / "in" / "x_T1.nii")
    sources.save_itk_image(sitk.DICOMOrient(second, "RAS"), tmp_path / "in" / "x_t2.nii")
    study = tmp_path / "in" / "study"
    for number, (image, name) in enumerate(((second, "t2_tse"), (first, "t1_vibe"))):
        stored = sitk.Cast(image * 100, sitk.sitkInt16)
        series = sources.make_dicom_slices(stored, SeriesDescription=name, SeriesNumber=number)
        sources.save_dicom(series, study / str(number))
    predict([run.output_folder_base for run in runs], tmp_path / "in", out)
    scan = runs[0].plans_manager.image_reader_writer_class().read_images(list(map(str, files)))
    parts = [
        running.load_predictor(r).predict_single_npy_array(*scan, None, None, True)[1] for r in runs
    ]
    expected = np.mean(parts, 0).argmax(0)
    assert expected.any()
    for name in ("x", "study"):
        assert np.mean(datasets.read_array(out / f"{name}.nii.gz") == expected) > 0.999


def test_explain_reports_contributions_by_source_slice_index(model, tmp_path, out):
    image = make_phantom(depth=10)[0]
    scan = sources.save_itk_image(sitk.DICOMOrient(image, "LPI"), tmp_path / "downward.nii")
    assert main(["explain", "-m", str(model), "-i", str(scan), "-o", str(out)]) == 0
    record = json.loads((out / "explanation.json").read_text())
    assert record["slice"] in (4, 5, 6, 7)
    assert [len(weights) for weights in record["attention_by_level"].values()] == [8, 16, 32]
    assert record["features"] == ["0_0", "0_1", "0_2"]
    assert {path.name for path in out.glob("*.png")} == {
        "slices.png",
        "attention.png",
        "features.png",
    }

    # A slice that equals the mean of the other two has zero contribution.
    array = sitk.GetArrayFromImage(sitk.ReadImage(scan)).astype(np.float32)
    array[5] = (array[3] + array[4]) / 2
    sources.save_itk_image(sources.make_image_like(array, sitk.ReadImage(scan)), scan)
    record = explain(model, scan, out, slice_index=4, label="kidney_left", nodes=["1,1"])
    changes = dict(zip(record["stack"], record["change_without_each_slice"], strict=True))
    assert changes[5] < 1e-4
    assert min(changes[3], changes[4]) > 1e-3
    with pytest.raises(SunetppError, match="slices 0 to 9"):
        explain(model, scan, out, slice_index=10)


def test_explain_with_mfpnet_plots_reuse_branches(organs, results, out):
    run = running.train_model(organs, "MFPNetTrainer")
    files = list(datasets.get_raw_directory(organs).glob("imagesTr/case_0_*"))
    record = explain(run.output_folder_base, files, out)
    assert record["features"] == ["0_3", "1_3", "2_3", "3_3"]
    assert {path.name for path in out.glob("*.png")} == {"slices.png", "features.png"}
