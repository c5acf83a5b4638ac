"""sunetpp compare, on runs that were started by hand."""

import csv
import io
import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import Image

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.probabilities import convert_to_file_order
from nnunet_sunetpp.experiments.compare import compare
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.compare.detection import DetectionComparison
from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.nnunet_compat import (
    CHECKPOINT_SUFFIX,
    IS_NNUNET_2_8,
    PROPERTIES_SUFFIX,
    read_safetensors_checkpoint,
    write_checkpoint,
    write_properties,
)
from nnunet_sunetpp.report.overlay import render_overlay_jpeg
from nnunet_sunetpp.storage.pickles import read_properties
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running

NAME = "Dataset841_Compared"
SPECIAL_CHARACTERS = r"=<b>$x^2$ & 5%|\_"
SUNETPP, MFPNET = (f"{name}Trainer__nnUNetPlans__2d" for name in ("SUNetPP", "MFPNet"))


def train_and_validate(trainer="MFPNetTrainer", fold=0, probabilities=True, **settings):
    run = running.train_model(NAME, trainer, fold=fold, **{"iterations": 25, "depth": 3} | settings)
    run.perform_actual_validation(probabilities)
    return run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    datasets.prepare_dataset(
        datasets.write_organs(
            NAME, {"background": 0, SPECIAL_CHARACTERS: 1, "spleen": 2, "rare": 3}
        )
    )
    directory = tmp_path_factory.mktemp("compared")
    with patch.dict(os.environ, nnUNet_results=str(directory)):
        for fold in (0, 1):
            train_and_validate("SUNetPPTrainer", fold)
            train_and_validate("MFPNetTrainer", fold)
    return directory


@pytest.fixture
def runs(trained, results, tmp_path, monkeypatch):
    """A copy that a test may modify."""
    datasets.use_dataset_copy(NAME, tmp_path, monkeypatch)
    return shutil.copytree(trained, results) / NAME


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_compare_writes_escaped_report_tables_and_figures(runs, tmp_path, capsys):
    output_directory = tmp_path / "out"
    assert (
        main(
            [
                "compare",
                "841",
                "-o",
                str(output_directory),
                "--name",
                f"mfpnet={SPECIAL_CHARACTERS}net",
            ]
        )
        == 0
    )
    assert f"sunetpp predict -m {runs}" in capsys.readouterr().out
    page = (output_directory / "report.html").read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == 9
    assert not any(
        text in page for text in ("<script", "http:", "https:", SPECIAL_CHARACTERS, str(tmp_path))
    )
    assert page.index("<h1>") < page.index("<table>")
    assert r"=\textless{}b\textgreater{}\$x\textasciicircum{}2\$ \& 5\%" in (
        output_directory / "tables/scores.tex"
    ).read_text(encoding="utf-8")
    assert r"5%\|\\\_ |" in (output_directory / "tables/scores.md").read_text(encoding="utf-8")
    table = read_csv_rows(output_directory / "tables/scores.csv")
    assert table[0]["label"] == f"'{SPECIAL_CHARACTERS}"
    for name in ("scores", "froc", "volumes", "cost"):
        assert f"'{SPECIAL_CHARACTERS}net" in {
            row["model"] for row in read_csv_rows(output_directory / f"tables/{name}.csv")
        }
    for name in ("froc", "boxplots", "bland_altman", "surfaces", "slices"):
        assert (output_directory / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Image.open(output_directory / f"figures/{name}.png").width >= 1050

    summaries = [datasets.read_json(path) for path in runs.glob(f"{SUNETPP}/*/*/summary.json")]
    dice = [
        case["metrics"]["2"]["Dice"] for summary in summaries for case in summary["metric_per_case"]
    ]
    (row,) = (row for row in table if (row["label"], row["model"]) == ("spleen", "sunetpp"))
    assert (float(row["dice_mean"]), row["dice_n"]) == (pytest.approx(np.mean(dice)), "4")
    cost = read_csv_rows(output_directory / "tables/cost.csv")[0]
    assert all(float(value) > 0 for name, value in cost.items() if name != "model")
    assert cost["iterations"] == "25"

    edited_files = {
        output_directory / "tables/scores.md": "edited",
        output_directory / "tables/differences.md": "edited too",
    }
    for path, text in edited_files.items():
        path.write_text(text)
    with pytest.raises(SunetppError, match=r"scores\.md was edited"):
        compare(841, output_directory, models=["mfpnet"], pictures=False)
    compare(841, output_directory, models=["mfpnet"], pictures=False, overwrite=True)
    assert [path.read_text() == text for path, text in edited_files.items()] == [False, True]
    assert "image/jpeg" not in (output_directory / "report.html").read_text(encoding="utf-8")
    assert [path.name for path in output_directory.glob("scores/validation/*")] == ["mfpnet"]
    assert not (output_directory / "tables/differences.csv").exists()
    assert not [
        *output_directory.glob("figures/surfaces.*"),
        *output_directory.glob("figures/slices.*"),
    ]


def test_detection_from_peak_records_equals_detection_from_probabilities(runs):
    def compute_detection():
        comparison = build_comparison(841, ensembles=False)
        return DetectionComparison(comparison.validation, comparison.labels)

    def remove_files(pattern):
        for path in list(runs.glob(pattern)):
            path.unlink()

    recorded = {path: path.read_text() for path in runs.glob("*/*/validation/*.peaks.json")}
    assert len(recorded) == 8
    first = compute_detection().build_tables()[0].format_cells()
    remove_files("*/*/validation/*.peaks.json")
    assert compute_detection().build_tables()[0].format_cells() == first
    for path, text in recorded.items():
        assert datasets.read_json(path)["labels"] == json.loads(text)["labels"]
    remove_files("*/*/validation/*.npz")
    assert compute_detection().build_tables()[0].format_cells() == first
    remove_files(f"{MFPNET}/fold_1/validation/*.peaks.json")
    assert compute_detection().models_without_curves == ["mfpnet"]


def test_assess_ensembles_only_folds_not_trained_on_the_case(runs):
    def assert_ensemble_masks():
        (ensemble,) = build_comparison(841).validation.ensembles
        for fold in (0, 1):
            split = datasets.read_json(
                datasets.get_preprocessed_directory(NAME) / "splits_final.json"
            )[fold]
            for case in split["val"]:
                files = (runs / m / f"fold_{fold}/validation/{case}.npz" for m in (SUNETPP, MFPNET))
                expected = sum(np.load(file)["probabilities"] for file in files).argmax(0)
                validation = runs / SUNETPP / f"fold_{fold}/validation"
                expected = convert_to_file_order(expected, read_properties(validation, case))
                assert np.array_equal(
                    datasets.read_array(ensemble.repeats[0].masks[case]), expected
                )

    assert_ensemble_masks()
    shutil.rmtree(runs / MFPNET)
    for fold in (0, 1):
        train_and_validate(fold=fold, seed=1)
    assert_ensemble_masks()


def test_ensemble_of_models_with_different_readers_aligns_their_axes(runs):
    def read_ensemble():
        (ensemble,) = build_comparison(841, folds=[0]).validation.ensembles
        return [datasets.read_array(mask) for mask in ensemble.repeats[0].masks.values()]

    expected = read_ensemble()
    for path in runs.glob(f"{MFPNET}/fold_0/validation/*.npz"):
        properties = read_properties(path.parent, path.stem)
        assert properties["sitk_stuff"].get("original_orientation") in ("LPS", None)
        # A reader that reorients LPS to RAS flips two axes, and records the orientation.
        is_reoriented = properties["sitk_stuff"].pop("original_orientation", None)
        properties["sitk_stuff"] |= {} if is_reoriented else {"original_orientation": "LPS"}
        write_properties(properties, path.with_name(path.stem + PROPERTIES_SUFFIX))
        np.savez(path, probabilities=np.load(path)["probabilities"][..., ::-1, ::-1])
    assert all(map(np.array_equal, read_ensemble(), expected))


def test_assess_with_identical_models_finds_no_clear_difference(runs):
    shutil.copytree(runs / SUNETPP, runs / f"{SUNETPP}_copy")
    comparison = build_comparison(841, ["sunetpp", f"{SUNETPP}_copy"])
    assert summarize_comparison(comparison).headline.startswith("There is no clear difference")
    assert comparison.best.name == "sunetpp"


def retrain_with_other_budget(runs):
    shutil.rmtree(runs / MFPNET)
    for fold in (0, 1):
        train_and_validate(fold=fold, iterations=3)


def retrain_with_other_cases(runs):
    path = datasets.get_preprocessed_directory(NAME) / "splits_final.json"
    splits = datasets.read_json(path)
    splits[0]["train"].pop()
    write_json(path, splits)
    train_and_validate()


def validate_best_checkpoint(runs):
    run = running.build_trainer(NAME, "MFPNetTrainer", resume=True, iterations=25, depth=3)
    run.load_checkpoint(str(Path(run.output_folder, f"checkpoint_best{CHECKPOINT_SUFFIX}")))
    run.perform_actual_validation()


def assign_cases_to_one_patient(runs):
    path = datasets.get_raw_directory(NAME) / "dataset.json"
    patients = {f"case_{index}": "same" for index in range(10)}
    write_json(path, datasets.read_json(path) | {"sunetpp": {"patients": patients}})


def retrain_from_other_fold(runs):
    train_and_validate(pretrained=str(runs / MFPNET / "fold_1/checkpoint_final.pth"))


@pytest.mark.parametrize(
    ("modify_runs", "problem"),
    [
        (lambda runs: shutil.rmtree(runs / MFPNET / "fold_1"), "0, 1 for sunetpp; 0 for mfpnet"),
        (retrain_with_other_budget, "25 for sunetpp; 3 for mfpnet"),
        (retrain_with_other_cases, "different training cases in fold 0"),
        (validate_best_checkpoint, "validated at checkpoint_best"),
        (assign_cases_to_one_patient, "trained on the patient of its validation case"),
        (retrain_from_other_fold, "random for sunetpp; pretrained for mfpnet"),
    ],
)
def test_assess_with_unequal_runs_raises_and_names_the_problem(runs, modify_runs, problem):
    modify_runs(runs)
    with pytest.raises(SunetppError, match=problem):
        build_comparison(841)


def test_compare_with_allow_unequal_marks_report_and_tables(runs, tmp_path):
    shutil.rmtree(runs / MFPNET / "fold_1")
    comparison, page = compare(841, tmp_path / "out", allow_unequal=True, pictures=False)
    text = page.read_text(encoding="utf-8")
    assert text.index("The finished folds differ") < text.index("<h1>")
    assert len(comparison.validation.patients) == 2
    for table in page.parent.glob("tables/*"):
        assert "Not a fair comparison" in table.read_text(encoding="utf-8")
    assert not build_comparison(841, folds=[0]).problems


def test_assess_with_early_stopping_or_missing_records_adds_caveats(runs):
    train_and_validate("SUNetPPPaperTrainer", probabilities=False)
    path = runs / MFPNET / f"fold_0/checkpoint_final{CHECKPOINT_SUFFIX}"
    stored = (
        torch.load(path, weights_only=False) if IS_NNUNET_2_8 else read_safetensors_checkpoint(path)
    )
    stored["sunetpp"] = {"format": 1, "progress": stored["sunetpp"]["progress"]}
    write_checkpoint(stored, path.with_stem("earlier"))
    path.with_stem("earlier").replace(path)
    resumed = running.build_trainer(NAME, "MFPNetTrainer", resume=True, iterations=25, depth=3)
    assert (resumed.current_epoch, resumed.record) == (1, None)
    caveats = " ".join(build_comparison(841, folds=[0]).caveats)
    assert "SUNetPPPaperTrainer__nnUNetPlans__2d is optimistic" in caveats
    assert "mfpnet did not record its training cases" in caveats
    assert "1 of 5 folds, with 2 of 10 cases" in caveats
    assert "mfpnet is not what its name says: it has width=4, depth=3" in caveats
    assert "No ensemble has SUNetPPPaperTrainer" in caveats
    assert len(list(runs.glob("SUNetPPPaperTrainer*/fold_0/validation/*.peaks.json"))) == 2


def test_assess_with_placeholder_mask_headers_gives_equal_scores(runs):
    before = build_comparison(841, ensembles=False).best.values("hd95_mm")
    for path in datasets.get_raw_directory(NAME).glob("labelsTr/*"):
        sitk.WriteImage(sitk.GetImageFromArray(datasets.read_array(path)), path)
    assert np.array_equal(build_comparison(841, ensembles=False).best.values("hd95_mm"), before)


def test_compare_with_unknown_report_file_raises(runs, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(SunetppError, match="not a known result"):
        compare(841, tmp_path)


def test_compare_with_names_only_manifest_replaces_only_listed_files(runs, tmp_path):
    output_directory = tmp_path / "out"
    (output_directory / "tables").mkdir(parents=True)
    for name in ("report.html", "tables/old.csv", "tables/mine.csv"):
        (output_directory / name).write_text("earlier")
    write_json(output_directory / ".sunetpp-comparison.json", {"files": ["tables/old.csv"]})
    compare(841, output_directory, models=["mfpnet"], pictures=False)
    assert "<h1>" in (output_directory / "report.html").read_text(encoding="utf-8")
    assert [(output_directory / f"tables/{name}.csv").exists() for name in ("old", "mine")] == [
        False,
        True,
    ]


def test_overlay_crops_blank_margins_and_keeps_false_positives():
    grid = Grid((40, 40, 1), np.zeros(3), np.eye(3))
    image, reference, false_positive = np.zeros((3, 1, 40, 40), np.int16)
    image[0, 10:30, 10:20], reference[0, 15, 15], false_positive[0, 15, 29] = 100, 1, 1
    scan, reference_volume = Volume(image, grid), Volume(reference, grid)
    jpegs = [
        render_overlay_jpeg(scan, Volume(mask, grid), False, reference_volume)
        for mask in (reference, false_positive)
    ]
    assert [Image.open(io.BytesIO(jpeg)).size for jpeg in jpegs] == [(160, 320), (320, 320)]
