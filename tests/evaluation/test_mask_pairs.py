"""Two masks with the same foreground voxels score 1, in every file format and orientation."""

import json

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.evaluate import evaluate
from tests.dataset_conversion.sources import (
    make_box_mask,
    make_image_like,
    make_random_scan,
    save_itk_image,
    write_slicer_file,
)

OTHER = np.s_[6:8, 12:15, 2:5]
LIVER = np.s_[1:8, 2:18, 1:20]


@pytest.fixture
def dice(tmp_path):
    def run_evaluate(names=None, **options):
        if names:
            (tmp_path / "dataset.json").write_text(json.dumps({"labels": names}))
        summary = evaluate(tmp_path / "r", tmp_path / "p", tmp_path / "scores", **options)
        return {label["name"]: label["global_dice"] for label in summary["labels"].values()}

    return run_evaluate


def write_lesion_segments(path, cyst, metastasis):
    segments = {"cyst": (0, cyst), "Metastasis": (0, metastasis)}
    write_slicer_file(
        path,
        make_random_scan(),
        [make_box_mask(value=cyst) + make_box_mask(OTHER, metastasis)],
        segments,
    )


def test_evaluate_matches_slicer_segments_by_name_across_files(tmp_path, dice):
    write_lesion_segments(tmp_path / "r/a.seg.nrrd", 1, 2)
    write_lesion_segments(tmp_path / "p/a.seg.nrrd", 2, 1)
    write_lesion_segments(tmp_path / "r/b.seg.nrrd", 2, 1)
    write_slicer_file(
        tmp_path / "p/b.seg.nrrd", make_random_scan(), [make_box_mask()], {"Cyst": (0, 1)}
    )
    assert dice() == {"cyst": 1, "Metastasis": pytest.approx(2 / 3)}
    assert dice({"metastasis": 4, "cyst": 7}, labels=["7"]) == {"cyst": 1}
    with pytest.raises(SunetppError, match=r'"Metastasis" .* is not one of the labels'):
        dice({"tumour": 2, "cyst": 1})


def test_evaluate_layered_segments_against_label_map_requires_dataset_json(tmp_path, dice):
    segments = {"liver": (0, 1), "cyst": (1, 1)}
    write_slicer_file(
        tmp_path / "r/a.seg.nrrd",
        make_random_scan(),
        [make_box_mask(LIVER), make_box_mask()],
        segments,
    )
    save_itk_image(
        make_image_like(make_box_mask(LIVER) + make_box_mask(), make_random_scan()),
        tmp_path / "p/a.nii.gz",
    )
    with pytest.raises(SunetppError, match="--dataset-json"):
        dice()
    assert dice({"liver": [1, 2], "cyst": 2}) == {"liver": 1, "cyst": 1}


def test_evaluate_cropped_slicer_file_scores_on_common_grid(tmp_path, dice):
    cropped = make_image_like(make_box_mask(), make_random_scan())[6:13, 4:9, 2:5]
    write_slicer_file(
        tmp_path / "r/a.nrrd", cropped, [sitk.GetArrayFromImage(cropped)], {"c": (0, 1)}
    )
    save_itk_image(
        sitk.DICOMOrient(
            make_image_like(make_box_mask() + make_box_mask(OTHER), make_random_scan()), "RAI"
        ),
        tmp_path / "p/a.nii.gz",
    )
    assert dice() == {"c": pytest.approx(2 * 105 / (2 * 105 + 18))}


@pytest.mark.parametrize(("white", "other"), ["rp", "pr"])
def test_evaluate_binary_masks_treats_255_and_1_as_one_label(tmp_path, dice, white, other):
    for case, value in (("a", 1), ("b", 0)):
        save_itk_image(
            make_image_like(make_box_mask(value=255), make_random_scan()),
            tmp_path / f"{white}/{case}.nii.gz",
        )
        save_itk_image(
            make_image_like(make_box_mask(value=value), make_random_scan()),
            tmp_path / f"{other}/{case}.nii.gz",
        )
    expected = pytest.approx(2 / 3)
    assert dice() == dice(labels=["1"]) == {"1": expected}
    assert dice(labels=["255"]) == {"255": expected}
    assert dice({"background": 0, "cyst": 1}) == {"cyst": expected}
    (tmp_path / "dataset.json").unlink()
    save_itk_image(
        make_image_like(make_box_mask() + make_box_mask(OTHER, 2), make_random_scan()),
        tmp_path / f"{other}/b.nii.gz",
    )
    with pytest.raises(SunetppError, match="holds only the value 255"):
        dice()


@pytest.mark.parametrize("orientation", ["RAS", "SLA"])
def test_evaluate_accepts_reoriented_mask_and_rejects_shifted_origin(tmp_path, dice, orientation):
    mask = make_image_like(make_box_mask(), make_random_scan())
    save_itk_image(mask, tmp_path / "r/a.nii.gz")
    save_itk_image(sitk.DICOMOrient(mask, orientation), tmp_path / "p/a.hdr")
    assert dice() == {"1": 1}
    save_itk_image(
        make_image_like(make_box_mask(), make_random_scan(origin=(0, 0, 0))), tmp_path / "p/a.hdr"
    )
    with pytest.raises(SunetppError, match="not on its reference's grid"):
        dice()
