"""Distances and sizes of 2D images and of sparse annotations, against an in-plane oracle."""

import json
import math

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from nnunet_sunetpp.evaluation.scores import score_masks
from nnunet_sunetpp.experiments.evaluate import evaluate
from tests.evaluation.test_evaluation import read_csv_rows

DISTANCE_COLUMNS = ("hd95_mm", "msd_mm", "nsd")


def make_disk(column_offset=0):
    row, column = np.ogrid[:60, :80]
    return (np.hypot(row - 30, column - 35 - column_offset) <= 15).astype(np.uint8)


def compute_contour_scores(reference, prediction):
    contours = [(mask > 0) & ~ndimage.binary_erosion(mask) for mask in (reference, prediction)]
    directed = [ndimage.distance_transform_edt(~b)[a] for a, b in (contours, contours[::-1])]
    pooled = np.concatenate(directed)
    return [max(np.percentile(d, 95) for d in directed), pooled.mean(), np.mean(pooled <= 2)]


def evaluate_pair(directory, reference, prediction, spacing_xyz, probability=None):
    files = {"references/case": reference, "predictions/case": prediction}
    files |= {} if probability is None else {"predictions/case.probability-1": probability}
    for name, array in files.items():
        image = sitk.GetImageFromArray(array)
        image.SetSpacing(spacing_xyz)
        name = name.replace("/case.", "/probabilities/case.")
        (directory / name).parent.mkdir(exist_ok=True)
        sitk.WriteImage(image, directory / f"{name}.nii.gz")
    labels = {"background": 0, "lesion": 1, "ignore": 2}
    (directory / "dataset.json").write_text(json.dumps({"labels": labels}))
    summary = evaluate(directory / "references", directory / "predictions", directory / "scores")
    return summary, read_csv_rows(directory / "scores/cases.csv")[0]


@pytest.mark.parametrize(("axis", "thickness"), [(0, 999), (0, 3), (1, 999), (2, 999), (None, 0)])
def test_evaluate_single_slice_scores_in_plane_contour(tmp_path, axis, thickness):
    masks, spacing = [make_disk(), make_disk(6)], [1.0, 1.0]
    expected = compute_contour_scores(*masks)
    if axis is not None:
        masks = [np.expand_dims(mask, axis) for mask in masks]
        spacing.insert(2 - axis, thickness)
    summary, row = evaluate_pair(tmp_path, *masks, spacing, masks[1].astype(np.float32))
    assert [float(row[name]) for name in DISTANCE_COLUMNS] == pytest.approx(expected)
    lesion = read_csv_rows(tmp_path / "scores/lesions.csv")[0]
    assert (float(lesion["diameter_mm"]), lesion["volume_ml"]) == (pytest.approx(30, 0.01), "")
    assert summary["labels"]["1"]["volumes"]["n"] == 0


def test_evaluate_small_2d_lesion_is_sized_without_dummy_spacing(tmp_path):
    disk = make_disk()[None]
    summary, row = evaluate_pair(tmp_path, disk, 0 * disk, (0.2, 0.2, 999), np.float32(0.3) * disk)
    assert float(row["hd95_mm"]) == pytest.approx(20)
    by_size = summary["labels"]["1"]["lesions"]["any_overlap"]["recall_by_size"]
    assert by_size["under 10 mm"]["n"] == 1
    assert {point["size"] for point in summary["froc"]} == {"all sizes", "under 10 mm"}


def test_evaluate_false_positive_in_2d_has_no_volume(tmp_path):
    summary, _ = evaluate_pair(tmp_path, 0 * make_disk()[None], make_disk()[None], (1, 1, 999))
    assert summary["labels"]["1"]["cases_without_reference"]["false_positive_ml"] is None


def test_score_masks_stack_with_dummy_spacing_has_no_distance_or_volume():
    scores = score_masks(np.stack([make_disk()] * 2), np.stack([make_disk(6)] * 2), (999, 1, 1))
    assert np.isnan([scores.hd95_mm, scores.voxel_mm3]).all()


@pytest.mark.parametrize("first_slice", [0, 2, 4])
def test_evaluate_sparse_slices_excludes_border_with_ignore_label(tmp_path, first_slice):
    reference, prediction = (np.stack([make_disk(offset)] * 15) for offset in (0, 6))
    reference[np.arange(15) % 5 != first_slice] = 2
    _, row = evaluate_pair(tmp_path, reference, prediction, (1, 1, 3))
    expected = compute_contour_scores(make_disk(), make_disk(6))
    assert [float(row[name]) for name in DISTANCE_COLUMNS] == pytest.approx(expected)


@pytest.mark.parametrize("predicted_value", [0, 1])
def test_evaluate_scribble_without_surface_has_no_distances(tmp_path, predicted_value):
    reference = np.full((5, 9, 9), 2, np.uint8)
    reference[2, 4, 2:7], reference[2, 0] = 1, 0
    prediction = np.full_like(reference, predicted_value)
    _, row = evaluate_pair(tmp_path, reference, prediction, (1, 1, 1))
    assert [row[name] for name in DISTANCE_COLUMNS] == [""] * 3


def test_evaluate_prediction_without_surface_gets_worst_distances(tmp_path):
    reference = np.pad(make_disk()[None, 1:-1, 1:-1], 1, constant_values=2)
    _, row = evaluate_pair(tmp_path, reference, np.ones_like(reference), (1, 1, 1))
    assert (float(row["hd95_mm"]), row["nsd"]) == (pytest.approx(math.hypot(3, 60, 80)), "0")
