"""evaluate on PNG, BMP and TIFF masks, whose distances are in pixels."""

import json

import numpy as np
import pytest
import tifffile
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from PIL import Image

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.evaluate import evaluate
from tests.evaluation.test_evaluation import read_csv_rows
from tests.evaluation.test_partial_surfaces import compute_contour_scores, make_disk


@pytest.fixture
def directories(tmp_path):
    for name in ("references", "predictions"):
        (tmp_path / name).mkdir()
    return [tmp_path / name for name in ("references", "predictions", "scores")]


@pytest.mark.parametrize("extension", [".png", ".bmp", ".tif"])
def test_evaluate_2d_masks_reports_pixels(directories, capsys, extension):
    references, predictions, scores = directories
    Image.fromarray(make_disk() * 255).save(references / f"case{extension}")
    NaturalImage2DIO().write_seg(make_disk(6)[None], str(predictions / f"case{extension}"), {})
    np.savez(predictions / "case.npz", probabilities=[[1.0 - make_disk(6)], [make_disk(6)]])
    assert main(["evaluate", str(references), str(predictions), "-o", str(scores)]) == 0
    (row,) = read_csv_rows(scores / "cases.csv")
    actual = [float(row[name]) for name in ("hd95_px", "msd_px", "nsd")]
    assert actual == pytest.approx(compute_contour_scores(make_disk(), make_disk(6)))
    assert {row["size"] for row in read_csv_rows(scores / "tables/froc.csv")} == {"all sizes"}
    texts = [capsys.readouterr().out.partition("\n")[0]]
    texts += [(scores / name).read_text() for name in ("lesions.csv", "summary.json")]
    assert not any("_mm" in text for text in texts)


@pytest.mark.parametrize(("spacing", "expected"), [(None, 2), ([3, 0.5, 0.5], 12)])
def test_evaluate_3d_tiff_measures_slice_distance_in_pixels(directories, spacing, expected):
    for index, directory in enumerate(directories[:2]):
        mask = np.zeros((6, 8, 9), np.uint8)
        mask[1 + 2 * index, 2:5, 2:5] = 1
        tifffile.imwrite(directory / "case.tif", mask)
    if spacing:
        (directories[0] / "case.json").write_text(json.dumps({"spacing": spacing}))
    label = evaluate(*directories)["labels"]["1"]
    assert (label["hd95_px"]["mean"], label["volumes"]["n"]) == (expected, 0)


def test_evaluate_masks_of_different_shapes_names_the_case(directories):
    for directory, mask in zip(directories, (make_disk(), make_disk().T), strict=False):
        Image.fromarray(mask).save(directory / "case.png")
    with pytest.raises(SunetppError, match="masks of case differ in shape"):
        evaluate(*directories)
