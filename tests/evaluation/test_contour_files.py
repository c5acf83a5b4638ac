"""sunetpp evaluate on RTSTRUCT and SEG files, and the added path length."""

import json
import math

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.scores import score_masks
from nnunet_sunetpp.experiments.evaluate import evaluate
from nnunet_sunetpp.imaging.dicom_export import Structure, write_dicom
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.inference.export import export
from nnunet_sunetpp.inference.series_choice import choose_series
from nnunet_sunetpp.storage.predictions import PredictionDirectory
from tests.dataset_conversion.sources import (
    make_box_contours,
    make_box_mask,
    make_image_like,
    make_random_scan,
    save_itk_image,
    write_dicom_patient,
    write_slicer_file,
)

# The voxels measure 3 mm between slices, 1.1 mm between rows and 0.8 mm between columns.
SPACING_MM = (3.0, 1.1, 0.8)
LIVER, LESION = np.s_[1:5, 2:12, 2:14], np.s_[2:4, 4:7, 5:9]
PERIMETERS_MM = 4 * 2 * (10 * 1.1 + 12 * 0.8)
# The automatic liver lacks its last two columns.
AUTOMATIC = make_box_mask(np.s_[1:5, 2:12, 2:12]) + make_box_mask(LESION)
EDIT_MM = 4 * (10 * 1.1 + 2 * 2 * 0.8)
DATASET_JSON = {
    "labels": {"background": 0, "organ": 1, "lesion": 2},
    "structures": {"organ": {"name": "Liver", "contains": ["lesion"]}},
}


@pytest.mark.parametrize(
    ("prediction", "expected_mm"),
    [
        (LIVER, 0),
        (np.s_[1:5, 2:12, 2:12], EDIT_MM),
        (np.s_[1:5, 2:12, 2:16], 4 * 10 * 1.1),
        (np.s_[0:8, 2:12, 2:14], 0),
        (np.s_[1:4, 2:12, 2:14], PERIMETERS_MM / 4),
        (np.s_[1:5, 2:12, 14:20], PERIMETERS_MM),
        (np.s_[0:0], PERIMETERS_MM),
    ],
    ids=["equal", "short", "long", "extra slices", "missing slice", "adjacent", "empty"],
)
def test_score_masks_with_boxes_returns_geometric_added_path_length(prediction, expected_mm):
    masks = make_box_mask(LIVER), make_box_mask(prediction)
    assert score_masks(*masks, SPACING_MM).apl_mm == pytest.approx(expected_mm)
    transposed = score_masks(masks[0].T, masks[1].T, SPACING_MM[::-1], slice_axis=2)
    assert transposed.apl_mm == pytest.approx(expected_mm)


def test_score_masks_with_hole_or_ignored_voxels_adds_only_drawn_edges():
    liver, lesion = make_box_mask(LIVER), make_box_mask(LESION)
    hole_mm = 2 * 2 * (3 * 1.1 + 4 * 0.8)
    assert score_masks(liver - lesion, liver, SPACING_MM).apl_mm == pytest.approx(hole_mm)
    ignored = make_box_mask(np.s_[:, :, :2]) + make_box_mask(np.s_[:, :, 14:]) > 0
    scores = score_masks(liver, 0 * liver, SPACING_MM, ignored=ignored)
    assert scores.apl_mm == pytest.approx(4 * 2 * 12 * 0.8)
    assert math.isnan(score_masks(0 * liver, liver, SPACING_MM).apl_mm)
    assert math.isnan(score_masks(liver, lesion, None).apl_mm)


@pytest.fixture
def corrected(tmp_path):
    """A patient's directory with a scan and an RTSTRUCT that another program wrote."""
    rois = {"LIVER": LIVER, "Lesion 1": LESION, "Couch": np.s_[0:2, 17:19, 2:20]}
    write_dicom_patient(
        tmp_path / "corrected/P1", {name: make_box_contours(box) for name, box in rois.items()}
    )
    return tmp_path / "corrected"


def write_automatic(kind, path, corrected):
    if kind == "nifti":
        mask = sitk.DICOMOrient(make_image_like(AUTOMATIC, make_random_scan()), "SAR")
        return save_itk_image(mask, path)
    (series,) = choose_series(corrected / "P1", [])
    structures = [Structure("Liver", (1, 2), (9, 9, 9)), Structure("Lesion", (2,), (9, 9, 9))]
    write_dicom(kind, Volume(AUTOMATIC, series.compute_grid([])), structures, series, path)
    return path


def assert_liver_scores(summary, expected_apl_mm=EDIT_MM):
    liver, lesion = summary["labels"].values()
    assert liver["dice"]["mean"] == pytest.approx(2 * 10 / 22)
    assert liver["apl_mm"]["mean"] == pytest.approx(expected_apl_mm)
    assert (lesion["dice"]["mean"], lesion["apl_mm"]["mean"]) == (1, 0)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("rtstruct", "P1.rtstruct.dcm"), ("seg", "other name"), ("nifti", "P1.nii.gz")],
)
def test_evaluate_with_contours_on_either_side_scores_whole_structures(
    tmp_path, corrected, kind, name, caplog
):
    automatic = write_automatic(kind, tmp_path / "automatic" / name, corrected).parent
    if kind == "nifti":
        (automatic / "dataset.json").write_text(json.dumps(DATASET_JSON))
    assert_liver_scores(evaluate(corrected, automatic, tmp_path / "scores"))
    assert "not scored: Couch" in caplog.text
    (automatic / "dataset.json").write_text(json.dumps(DATASET_JSON))
    assert_liver_scores(evaluate(automatic, corrected, tmp_path / "scores"), 4 * 10 * 1.1)
    assert ("only unreviewed" in caplog.text) == (kind != "nifti")


def test_evaluate_with_automatic_file_beside_corrected_one_uses_corrected(tmp_path, corrected):
    automatic = write_automatic("rtstruct", tmp_path / "automatic/P1.dcm", corrected)
    (corrected / "P1/auto.dcm").write_bytes(automatic.read_bytes())
    assert_liver_scores(evaluate(corrected, automatic.parent, tmp_path / "scores"))
    (corrected / "P1/second.dcm").write_bytes((corrected / "P1/RS000").read_bytes() + bytes(8))
    with pytest.raises(SunetppError, match='both hold "LIVER"'):
        evaluate(corrected, automatic.parent, tmp_path / "scores")


def test_evaluate_without_scans_beside_contours_requires_scans_or_label_map(tmp_path, corrected):
    automatic = write_automatic("rtstruct", tmp_path / "automatic/P1.dcm", corrected)
    reference, scores = corrected / "P1/RS000", tmp_path / "scores"
    with pytest.raises(SunetppError, match="--scans"):
        evaluate(reference, automatic, scores)
    assert_liver_scores(evaluate(reference, automatic, scores, scans=corrected))
    label_map = write_automatic("nifti", tmp_path / "masks/P1.nii.gz", corrected)
    with pytest.raises(SunetppError, match="--dataset-json"):
        evaluate(reference, label_map, scores)
    (tmp_path / "masks/dataset.json").write_text(json.dumps(DATASET_JSON))
    assert_liver_scores(evaluate(reference, label_map, scores))


def test_evaluate_and_export_with_slicer_file_accept_clinical_names(tmp_path, corrected):
    automatic = write_automatic("nifti", tmp_path / "automatic/P1.nii.gz", corrected).parent
    (automatic / "dataset.json").write_text(json.dumps(DATASET_JSON))
    segments = {"Liver": (0, 1), "lesion": (0, 2)}
    path = write_slicer_file(tmp_path / "s/P1.seg.nrrd", make_random_scan(), [AUTOMATIC], segments)
    assert evaluate(path.parent, automatic, tmp_path / "scores")["labels"]["1"]["global_dice"] == 1
    export(path, corrected / "P1", "seg", tmp_path / "out/P1.dcm", names=automatic)
    assert_liver_scores(evaluate(corrected, tmp_path / "out", tmp_path / "scores"))


def test_evaluate_with_rois_assigns_other_names_to_labels(tmp_path, corrected):
    automatic = write_automatic("nifti", tmp_path / "automatic/P1.nii.gz", corrected).parent
    arguments = (corrected, automatic, tmp_path / "scores")
    assert evaluate(*arguments, rois={"2": ["les*"]})["labels"]["2"]["global_dice"] == 1
    structures = {"organ": {"contains": ["lesion"]}}
    (automatic / "dataset.json").write_text(json.dumps(DATASET_JSON | {"structures": structures}))
    assert_liver_scores(evaluate(*arguments, rois={"organ": ["Leber", "Liver"]}))
    with pytest.raises(SunetppError, match="names none of the labels"):
        evaluate(*arguments, rois={"spleen": ["Liver"]})


def test_evaluate_with_contours_of_another_scan_raises(tmp_path, corrected):
    rois = {"Liver": make_box_contours(LIVER)}
    write_dicom_patient(tmp_path / "other/P1", rois, FrameOfReferenceUID="1.2.9")
    with pytest.raises(SunetppError, match="different frames of reference"):
        evaluate(corrected, tmp_path / "other", tmp_path / "scores")


def test_export_marks_only_unchanged_prediction_as_automatic(tmp_path, corrected):
    staged = write_automatic("nifti", tmp_path / "staged.nii.gz", corrected)
    (predictions := tmp_path / "predictions/.sunetpp").mkdir(parents=True)
    mask = predictions.parent / "P1.nii.gz"
    PredictionDirectory(mask.parent, "recipe", False).commit("P1", "scan", {mask.name: staged})
    arguments = (mask, corrected / "P1", "rtstruct", output := tmp_path / "out.dcm")
    assert export(*arguments).algorithm_type == "AUTOMATIC"
    assert b"AUTO_UNAPPROVED" in output.read_bytes()
    save_itk_image(make_image_like(make_box_mask(LIVER), make_random_scan()), mask)
    assert export(*arguments).algorithm_type == "SEMIAUTOMATIC"
    assert b"AUTO_UNAPPROVED" not in output.read_bytes()
    assert export(*arguments, algorithm_type="MANUAL").algorithm_type == "MANUAL"
