"""One model, taken through nnU-Net's commands as a user would type them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from nnunetv2.ensembling.ensemble import ensemble_folders
from nnunetv2.evaluation.find_best_configuration import find_best_configuration
from nnunetv2.model_sharing.model_export import export_pretrained_model
from nnunetv2.model_sharing.model_import import install_model_from_zip_file

from tests import datasets, running

DATASET = "Dataset821_Commands"
MODEL = ["-tr", "SUNetPPTrainer", "-p", "SUNetPPPlans", "-device", "cpu"]
FEW_WORKERS = ["-npp", 1, "-nps", 1]


@pytest.fixture(scope="module")
def fold(nnunet_folders, tmp_path_factory):
    datasets.write_organs(DATASET)
    planning = ["-d", 821, "-c", "2d", "-pl", "SUNetPPPlanner", "-np", 1, "-npfp", 1]
    datasets.run_in_process("nnUNetv2_plan_and_preprocess", planning, {"nnUNet_n_proc_DA": "1"})
    variables = running.make_tiny_environment(iterations=80, width=8, depth=3, slices=3)
    log = tmp_path_factory.mktemp("commands") / "train.log"
    arguments = (821, "2d", 0, *MODEL, "--npz")
    status, printed = running.run_forked_command("nnUNetv2_train", *arguments, log=log, **variables)
    assert status == 0, printed
    return nnunet_folders / "nnUNet_results" / DATASET / "SUNetPPTrainer__SUNetPPPlans__2d/fold_0"


def read_masks(directory):
    return {path.name: datasets.read_array(path) for path in directory.glob("*.nii.gz")}


def test_nnunet_predict_with_exported_model_gives_validation_masks(fold, tmp_path, monkeypatch):
    archive = str(tmp_path / "model.zip")
    export_pretrained_model(821, archive, ["2d"], "SUNetPPTrainer", "SUNetPPPlans", [0])
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "elsewhere"))
    install_model_from_zip_file(archive)
    files = ["-i", datasets.get_raw_directory(DATASET) / "imagesTr", "-o", tmp_path / "out"]
    running.run_command(
        "nnUNetv2_predict", "-d", 821, "-c", "2d", "-f", 0, *MODEL, *files, *FEW_WORKERS
    )
    predicted, validated = read_masks(tmp_path / "out"), read_masks(fold / "validation")
    assert len(predicted) == len(datasets.DEPTHS)
    assert len(validated) == 2
    for name, mask in validated.items():
        assert mask.any()
        # nnU-Net adds up its logits in float16, which can turn a near tie.
        saved = np.load(fold / "validation" / name.replace(".nii.gz", ".npz"))["probabilities"]
        *_, second, first = np.sort(saved, axis=0)
        is_confident = first - second > 0.02
        assert is_confident.mean() > 0.9
        assert np.array_equal(predicted[name][is_confident], mask[is_confident])


def test_nnunet_train_val_without_variables_gives_same_masks(fold, tmp_path):
    before = read_masks(fold / "validation")
    shutil.rmtree(fold / "validation")
    arguments = (821, "2d", 0, *MODEL, "--val", "--npz")
    status, printed = running.run_forked_command("nnUNetv2_train", *arguments, log=tmp_path / "log")
    assert status == 0, printed
    np.testing.assert_equal(read_masks(fold / "validation"), before)


def test_nnunet_ensembling_and_model_selection_accept_two_trainers(fold, tmp_path):
    datasets.prepare_dataset(DATASET, "MFPNetPlanner", configurations=())
    other = running.train_model(DATASET, "MFPNetPaperTrainer", plans="MFPNetPlans")
    other.perform_actual_validation(save_probabilities=True)
    directories = [fold / "validation", Path(other.output_folder, "validation")]
    for directory in directories:
        for name in ("dataset.json", "plans.json"):
            shutil.copy(directory.parent.parent / name, directory)
    with datasets.use_fast_preprocessing():
        ensemble_folders(list(map(str, directories)), str(tmp_path), num_processes=1)
    for name, mask in read_masks(tmp_path).items():
        probabilities = [
            np.load(f / name.replace(".nii.gz", ".npz"))["probabilities"] for f in directories
        ]
        assert np.array_equal(mask, np.mean(probabilities, axis=0).argmax(0))
    assert len(read_masks(tmp_path)) == 2

    models = [
        {"trainer": "SUNetPPTrainer", "plans": "SUNetPPPlans", "configuration": "2d"},
        {"trainer": "MFPNetPaperTrainer", "plans": "MFPNetPlans", "configuration": "2d"},
    ]
    with datasets.use_fast_preprocessing():
        best = find_best_configuration(821, models, False, 1, folds=(0,))["best_model_or_ensemble"]
    assert best["selected_model_or_models"][0]["trainer"] == "SUNetPPTrainer"
    assert best["result_on_crossval_post_pp"] >= best["result_on_crossval_pre_pp"] > 0.3
    assert Path(best["postprocessing_file"]).exists()


@pytest.mark.slow
def test_nnunet_train_with_invalid_setting_prints_no_traceback(fold):
    process = running.run_command(
        "nnUNetv2_train", 821, "2d", 1, *MODEL, check=False, SUNETPP_SLICES="4"
    )
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("The slice count must be odd")
    assert "Traceback" not in process.stderr


@pytest.mark.real_data
@pytest.mark.slow
def test_nnunet_predictor_on_real_scans_matches_validation(real_data, results):
    source, name = real_data / "raw/Dataset010_HIE", "Dataset822_HIE"
    cases = sorted(path.name.removesuffix(".nii.gz") for path in source.glob("labelsTr/*"))[:6]
    for path in (p for case in cases for p in source.glob(f"*Tr/{case}[._]*")):
        (datasets.get_raw_directory(name) / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, datasets.get_raw_directory(name) / path.parent.name / path.name)
    dataset_json = datasets.read_json(source / "dataset.json") | {"numTraining": len(cases)}
    (datasets.get_raw_directory(name) / "dataset.json").write_text(json.dumps(dataset_json))
    run = running.train_model(datasets.prepare_dataset(name), depth=3, mirroring=False)
    run.perform_actual_validation(save_probabilities=True)
    predictor = running.load_predictor(run)
    for case in run.do_split()[1]:
        images = sorted(map(str, datasets.get_raw_directory(name).glob(f"imagesTr/{case}_*")))
        scan = predictor.plans_manager.image_reader_writer_class().read_images(images)
        _, predicted = predictor.predict_single_npy_array(*scan, save_or_return_probabilities=True)
        validated = np.load(Path(run.output_folder, "validation", f"{case}.npz"))["probabilities"]
        # nnU-Net adds up its logits in float16.
        np.testing.assert_allclose(predicted, validated, atol=5e-3)
