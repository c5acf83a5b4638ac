import csv
import json
import math

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import metrics
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from scipy import ndimage

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.scores import score_masks
from nnunet_sunetpp.evaluation.summary import summarise_label
from nnunet_sunetpp.experiments.evaluate import evaluate
from tests.dataset_conversion.sources import (
    make_box_mask,
    make_image_like,
    make_itk_image,
    save_itk_image,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SPACING_MM = (3.0, 1.0, 0.5)


def make_mask(*boxes):
    return sum((make_box_mask(index) for index in boxes), make_box_mask(value=0)) > 0


def compute_monai_scores(reference, prediction, spacing_mm):
    masks = [torch.from_numpy(array)[None, None] for array in (prediction, reference)]
    options = {"include_background": True, "spacing": list(spacing_mm)}
    return [
        metrics.compute_hausdorff_distance(*masks, percentile=95, **options).item(),
        metrics.compute_average_surface_distance(*masks, symmetric=True, **options).item(),
        metrics.compute_surface_dice(*masks, [2.0], **options).item(),
    ]


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def folders(tmp_path):
    def write_cases(**cases):
        for case, masks in cases.items():
            for directory, array in zip(("references", "predictions"), masks, strict=False):
                save_itk_image(make_itk_image(array), tmp_path / directory / f"{case}.nii.gz")
        return tmp_path / "references", tmp_path / "predictions", tmp_path / "scores"

    return write_cases


def test_score_masks_parallel_planes_gives_their_distance():
    scores = score_masks(make_mask(np.s_[1, 2:8, 2:8]), make_mask(np.s_[5, 2:8, 2:8]), SPACING_MM)
    assert (scores.dice, scores.hd95_mm, scores.msd_mm, scores.nsd) == (0, 12, 12, 0)


def test_score_masks_half_of_line_matches_analytic_scores():
    # The ten unmatched voxels lie 0.5, 1, … 5 mm from the prediction, and the other twenty at 0.
    scores = score_masks(make_mask(np.s_[1, 1, 0:20]), make_mask(np.s_[1, 1, 0:10]), SPACING_MM)
    assert (scores.dice, scores.ppv, scores.sensitivity) == pytest.approx((2 / 3, 1, 0.5))
    assert (scores.hd95_mm, scores.msd_mm, scores.nsd) == pytest.approx((4.525, 27.5 / 30, 24 / 30))


def test_score_masks_empty_prediction_gets_worst_scores():
    scores = score_masks(make_mask(np.s_[1, 1, 1]), make_mask(), SPACING_MM)
    assert (scores.dice, scores.ppv, scores.sensitivity, scores.nsd) == (0, 0, 0, 0)
    assert scores.hd95_mm == scores.msd_mm == pytest.approx(math.hypot(24, 20, 12))


@given(seed=st.integers(0, 2**32 - 1), density=st.sampled_from([0.004, 0.05, 0.9]))
def test_score_masks_on_random_masks_matches_monai_and_scipy(seed, density):
    rng = np.random.default_rng(seed)
    reference, prediction = rng.random((2, 7, 15, 12)) < density
    reference[0, 3, 3] = prediction[6, 14, 11] = True
    spacing_mm = rng.uniform(0.4, 4, 3).tolist()
    scores = score_masks(reference, prediction, spacing_mm)
    expected = compute_monai_scores(reference, prediction, spacing_mm)
    assert [scores.hd95_mm, scores.msd_mm, scores.nsd] == pytest.approx(expected, rel=1e-4)
    sizes = np.bincount(ndimage.label(reference)[0].ravel())[1:]
    assert sorted(scores.reference.voxels) == sorted(sizes)


def test_summarise_label_counts_split_merged_and_false_lesions():
    reference = make_mask(
        np.s_[0, 0, 0:10], np.s_[2, 0, 0:3], np.s_[2, 0, 4:7], np.s_[4:8, 5:20, 0:10]
    )
    prediction = make_mask(np.s_[0, 0, 0:6], np.s_[0, 0, 7:10], np.s_[2, 0, 0:7], np.s_[0, 19, 23])
    lesions = summarise_label([score_masks(reference, prediction, SPACING_MM)])["lesions"]
    names = ("recall", "precision", "f1", "false_positives_per_case")
    assert [lesions["any_overlap"][name] for name in names] == [0.75, 0.75, 0.75, 1]
    assert [lesions["iou_over_half"][name] for name in names] == [0.25, 0.25, 0.25, 3]
    assert list(lesions["any_overlap"]["recall_by_size"].values()) == [
        {"n": 3, "recall": 1},
        {"n": 1, "recall": 0},
        {"n": 0, "recall": None},
    ]


def test_evaluate_with_empty_cases_reports_four_dice_conventions(folders):
    line, half, empty = (
        make_box_mask(np.s_[1, 1, 0:20]),
        make_box_mask(np.s_[1, 1, 0:10]),
        make_box_mask(value=0),
    )
    paths = folders(
        hit=(line, half), missed=(half, empty), false=(empty, half), clear=(empty, empty)
    )
    label = evaluate(*paths)["labels"]["1"]
    assert (label["dice"]["n"], label["dice"]["mean"]) == (2, pytest.approx(1 / 3))
    assert label["nnunet_mean_dice"] == pytest.approx(2 / 9)
    assert label["lits_dice_per_case"] == pytest.approx(5 / 12)
    assert label["global_dice"] == pytest.approx(0.4)
    assert label["missed_cases"] == 1
    assert label["cases_without_reference"] == pytest.approx(
        {
            "n": 2,
            "with_false_positives": 1,
            "false_positive_lesions": 1,
            "false_positive_ml": 0.0264,
        }
    )
    dice = {row["case"]: row["dice"] for row in read_csv_rows(paths[2] / "cases.csv")}
    assert dice == {"clear": "", "false": "", "hit": "0.666666667", "missed": "0"}
    assert len(read_csv_rows(paths[2] / "lesions.csv")) == 4


def test_evaluate_applies_regions_ignore_label_and_unknown_spacing(folders, tmp_path, capsys):
    reference = make_box_mask() + make_box_mask(np.s_[3, 5:7, 7:9]) + make_box_mask(np.s_[7], 3)
    paths = folders(
        **{name: (reference, make_box_mask() + make_box_mask(np.s_[7])) for name in ("=a", "b")}
    )
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    dataset_json = {"labels": labels, "sunetpp": {"unknown_spacing": ["b"]}}
    (tmp_path / "dataset.json").write_text(json.dumps(dataset_json))
    assert main(["evaluate", str(paths[0]), str(paths[1]), "-o", str(paths[2])]) == 0
    actual = [
        (r["case"], r["label"], r["dice"], r["hd95_mm"][:2])
        for r in read_csv_rows(paths[2] / "cases.csv")
    ]
    assert actual == [
        ("'=a", "1+2", "1", "0"),
        ("'=a", "2", "0", "37"),
        ("b", "1+2", "1", ""),
        ("b", "2", "0", ""),
    ]
    assert "whole  2  1.000" in capsys.readouterr().out
    assert list(evaluate(*paths, labels=["2+1"])["labels"]) == ["1+2"]


def test_evaluate_missing_or_misaligned_prediction_error_names_case(folders):
    paths = folders(first=(make_box_mask(), make_box_mask()), second=(make_box_mask(),))
    with pytest.raises(SunetppError, match="no prediction for second"):
        evaluate(*paths)
    assert evaluate(*paths, predicted_only=True)["cases"] == 1
    save_itk_image(make_itk_image(make_box_mask(), origin=(0, 0, 0)), paths[1] / "second.nrrd")
    with pytest.raises(SunetppError, match="second is not on its reference's grid"):
        evaluate(*paths)


def test_evaluate_raises_if_output_has_nnunet_summary(folders):
    references, predictions, _ = folders(case=(make_box_mask(), make_box_mask()))
    (predictions / "summary.json").write_text('{"foreground_mean": {}}')
    with pytest.raises(SunetppError, match="not a known result"):
        evaluate(references, predictions, predictions)


@pytest.mark.real_data
def test_evaluate_on_real_masks_matches_monai_and_nnunet(real_data, tmp_path):
    references = real_data / "raw/Dataset010_HIE/labelsTr"
    for path in sorted(references.iterdir())[:10]:
        volume = sitk.ReadImage(path)
        shifted = np.roll(sitk.GetArrayFromImage(volume), (1, -2), axis=(1, 2))
        save_itk_image(make_image_like(shifted, volume), tmp_path / path.name)
    evaluate(references, tmp_path, tmp_path / "scores", predicted_only=True)
    scored = [row for row in read_csv_rows(tmp_path / "scores/cases.csv") if row["dice"]]
    assert len(scored) >= 7
    for row in scored:
        files = [str(directory / f"{row['case']}.nii.gz") for directory in (references, tmp_path)]
        volumes = [sitk.ReadImage(file) for file in files]
        masks = [sitk.GetArrayFromImage(volume) > 0 for volume in volumes]
        expected = compute_monai_scores(*masks, volumes[0].GetSpacing()[::-1])[:2]
        expected.append(compute_metrics(*files, SimpleITKIO(), [1])["metrics"][1]["Dice"])
        actual = [float(row[name]) for name in ("hd95_mm", "msd_mm", "dice")]
        assert actual == pytest.approx(expected, rel=1e-4)
