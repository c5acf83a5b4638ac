"""Data that changes after training, and scans that leak between training and validation."""

import os
import shlex
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.training.logging.nnunet_logger import MetaLogger

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.experiments.compare.verdict import summarize_comparison
from nnunet_sunetpp.experiments.crossval import crossval, local_jobs
from nnunet_sunetpp.experiments.crossval.job_steps import run_job
from nnunet_sunetpp.storage import contents
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.splits import list_split_cases, update_splits
from nnunet_sunetpp.trainers.sunetpp import BaselineTrainer
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running
from tests.markers import mark_slow

NAME, MODEL_DIRECTORY_NAME = "Dataset861_Changing", "MFPNetTrainer__nnUNetPlans__2d"
TINY = {"epochs": 1, "iterations": 2, "batch_size": 4, "width": 4}
OLD_TIMESTAMPS = (10**9, 10**9)


def train_and_validate(fold=0, name=NAME, **options):
    run = running.train_model(name, "MFPNetTrainer", fold=fold, **options)
    run.perform_actual_validation(True)
    return run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    datasets.prepare_dataset(datasets.write_organs(NAME))
    directory = tmp_path_factory.mktemp("changing")
    with patch.dict(os.environ, nnUNet_results=str(directory)):
        train_and_validate()
    return directory


@pytest.fixture
def data(trained, results, tmp_path, monkeypatch):
    datasets.use_dataset_copy(NAME, tmp_path, monkeypatch)
    shutil.copytree(trained, results)
    return Dataset.find(NAME)


def edit_volume(path, edit):
    """Apply ``edit`` and set an old modification time, as cp -p, rsync and unzip do."""
    sitk.WriteImage(edit(sitk.ReadImage(path)), path)
    os.utime(path, OLD_TIMESTAMPS)


def remove_case(data):
    for path in data.raw.glob("*Tr/case_3[._]*"):
        path.unlink()


def add_case(data):
    for path in list(data.raw.glob("*Tr/case_3[._]*")):
        copy = shutil.copy(path, path.with_name(path.name.replace("case_3", "new")))
        edit_volume(copy, lambda volume: volume[:, :, 1:])


def replace_image(data):
    edit_volume(data.raw / "imagesTr/case_3_0001.nii.gz", lambda image: sitk.Sqrt(image))


def change_spacing(data):
    def set_thicker_spacing(image):
        image.SetSpacing((1, 1, 5))
        return image

    for path in data.raw.glob("*Tr/case_3[._]*"):
        edit_volume(path, set_thicker_spacing)


def correct_mask(data):
    edit_volume(data.raw / "labelsTr" / f"{data.splits[0]['val'][0]}.nii.gz", lambda m: m == 1)


def swap_names(data):
    labels = {"background": 0, "spleen": 1, "liver": 2}
    write_json(data.raw / "dataset.json", data.dataset_json | {"labels": labels})


def downgrade_to_format_2(data, **record):
    """Rewrite the checkpoint in format 2, which has no data record."""
    path = data.results / MODEL_DIRECTORY_NAME / "fold_0/checkpoint_final.pth"
    content = torch.load(path, weights_only=False)
    content["sunetpp"]["format"] = 2
    content["sunetpp"]["record"] |= content["init_args"]["dataset_json"].pop("sunetpp_cases")
    for key in ("data", "origins", "traits"):
        del content["sunetpp"]["record"][key]
    content["sunetpp"]["record"] |= record
    torch.save(content, path)
    for directory in list(data.preprocessed.rglob(".sunetpp")):
        shutil.rmtree(directory)


CHANGES = [
    (remove_case, "case_3 was removed"),
    (add_case, "new was added"),
    (replace_image, "the image of case_3 changed"),
    (change_spacing, "the image of case_3 changed"),
    (correct_mask, r"the mask of case_\d changed"),
    (swap_names, r"the labels in dataset\.json changed"),
]


@pytest.mark.parametrize("is_old", [False, *mark_slow(True)])
@pytest.mark.parametrize(("change", "message"), CHANGES)
def test_commands_with_changed_data_raise_and_name_the_change(data, change, message, is_old):
    if is_old:
        downgrade_to_format_2(data)
    change(data)
    with pytest.raises(SunetppError, match=f"(?s){message}.*--replace"):
        build_comparison(NAME)
    with pytest.raises(SunetppError, match=f"(?s){message}.*--replace"):
        crossval(NAME, ["sunetpp"], device="cpu")
    with pytest.raises(SunetppError, match=f"(?s){message}.*--replace --prepare-only"):
        running.build_trainer(NAME, "MFPNetTrainer", fold=1)


@pytest.mark.parametrize("is_old", [False, True])
def test_commands_accept_rewritten_files_with_equal_voxels(data, is_old):
    if is_old:
        downgrade_to_format_2(data)
    for path in data.raw.glob("*Tr/*"):
        edit_volume(path, lambda volume: sitk.Cast(volume, sitk.sitkFloat64))
    assert not build_comparison(NAME).problems
    assert not crossval(NAME, ["mfpnet"], folds=[0], settings=TINY, device="cpu").failures


def test_commands_after_manual_preprocessing_reject_stale_runs(data):
    replace_image(data)
    datasets.prepare_dataset(NAME)
    with pytest.raises(SunetppError, match="the image of case_3 changed"):
        build_comparison(NAME)
    with pytest.raises(SunetppError, match="since fold 0 was trained, the image of case_3"):
        crossval(NAME, ["mfpnet"], settings=TINY, device="cpu")
    with pytest.raises(SunetppError, match="the image of case_3 changed"):
        running.build_trainer(NAME, "MFPNetTrainer", resume=True, epochs=2)


def test_assess_with_changed_data_prints_a_command_that_retrains(
    data, quick_preparation, monkeypatch
):
    write_json(data.raw / "splits_final.json", before := data.splits)
    downgrade_to_format_2(data)
    other = shutil.copytree(
        data.results / MODEL_DIRECTORY_NAME, data.results / f"{MODEL_DIRECTORY_NAME}_other"
    )
    for change in (add_case, remove_case, correct_mask):
        change(data)
    with pytest.raises(SunetppError) as error:
        build_comparison(NAME, ["mfpnet"])
    variable, command, *arguments = shlex.split(str(error.value).splitlines()[-1])
    assert (variable, command) == ("SUNETPP_WIDTH=4", "sunetpp")
    monkeypatch.setenv(*variable.split("="))
    assert main([*arguments, "--device", "cpu"]) == 0

    comparison = build_comparison(NAME, ["mfpnet"])
    fold = comparison.runs[0].folds[0]
    assert not comparison.problems
    assert {*fold.training.label_digests, *fold.cases} == list_split_cases(before) - {"case_3"} | {
        "new"
    }
    assert {*fold.cases} >= {*before[0]["val"]} - {"case_3"}
    assert not list(data.preprocessed.glob("*/case_3*"))
    assert list(data.results.glob(f"{MODEL_DIRECTORY_NAME}/replaced_*/fold_0/checkpoint_final.pth"))
    with pytest.raises(SunetppError, match="case_3 was removed"):
        build_comparison(NAME, [other.name])


def test_assess_with_allow_unequal_scores_the_corrected_masks(data):
    correct_mask(data)
    comparison = build_comparison(NAME, allow_unequal=True)
    assert "has changed" in comparison.problems[0]
    assert comparison.best.repeats[0].table[data.splits[0]["val"][0]][2,].reference_voxels == 0


def test_snapshot_does_not_hash_unchanged_files_again(data, monkeypatch):
    monkeypatch.setattr(contents, "_TIMESTAMP_RESOLUTION_NS", 0)
    before = Snapshot(data).state
    monkeypatch.setattr(contents, "compute_file_digest", None)
    assert Snapshot(data).state == before


def test_update_splits_adds_new_cases_to_their_patients_fold():
    splits = [{"train": ["b", "c"], "val": ["a"]}, {"train": ["a"], "val": ["b", "c"]}]
    patients = {"a": "1", "b": "2", "c": "3", "b2": "2", "d": "4"}
    assert update_splits(splits, patients, ["b2", "d"], patients) == [
        {"train": ["b", "c", "b2"], "val": ["a", "d"]},
        {"train": ["a", "d"], "val": ["b", "c", "b2"]},
    ]


def copy_scan(data, source, target, partition="Tr", orientation="RAS"):
    for path in list(data.raw.glob(f"*Tr/{source}[._]*")):
        directory = data.raw / path.parent.name.replace("Tr", partition)
        directory.mkdir(exist_ok=True)
        flipped = sitk.DICOMOrient(sitk.ReadImage(path), orientation)
        sitk.WriteImage(flipped, directory / path.name.replace(source, target))


def test_commands_reject_a_reoriented_training_scan_in_the_test_set(data):
    source = data.splits[0]["train"][0]
    copy_scan(data, source, "twin", "Ts")
    with pytest.raises(SunetppError, match=rf"same scan as its test case twin \(as {source}\)"):
        build_comparison(NAME)
    with pytest.raises(SunetppError, match=f"twin and {source} hold the same scan"):
        crossval(NAME, ["sunetpp"], device="cpu")


def test_crossval_keeps_duplicate_scans_in_one_fold(data):
    pair = data.splits[0]["train"][0], data.splits[0]["val"][0]
    copy_scan(data, *pair, orientation="LPS")
    shutil.rmtree(data.mask_copies_directory)
    shutil.copytree(data.raw / "labelsTr", data.mask_copies_directory)
    datasets.prepare_dataset(NAME)
    with pytest.raises(SunetppError, match="hold the same scan"):
        running.train_model(NAME, "BaselineTrainer")
    data.splits_file.unlink()
    crossval(NAME, ["sunetpp"], device="cpu", prepare_only=True)
    assert all((pair[0] in split["val"]) == (pair[1] in split["val"]) for split in data.splits)


def test_assess_rejects_pretrained_weights_from_another_fold(data, tmp_path):
    source = data.results / MODEL_DIRECTORY_NAME / "fold_0/checkpoint_final.pth"
    # Through the same fold first, which is no leak, and under another file name.
    train_and_validate(0, pretrained=str(shutil.copy(source, tmp_path / "weights.pth")))
    comparison = build_comparison(NAME)
    assert "started from pretrained weights: fold 0 of MFPNetTrainer" in " ".join(
        comparison.caveats
    )
    train_and_validate(1, pretrained=str(source))
    train_and_validate(0, pretrained=str(source.parent.with_name("fold_1") / source.name))
    for fold, origin in ((0, 1), (1, 0)):
        with pytest.raises(
            SunetppError, match=f"started from fold {origin} .* its validation case"
        ):
            build_comparison(NAME, folds=[fold])


@pytest.mark.slow
def test_assess_rejects_pretrained_weights_from_a_dataset_copy(data):
    other = datasets.prepare_dataset(datasets.write_organs("Dataset862_SameScans"))
    weights = Path(running.train_model(other, "MFPNetTrainer", fold="all").output_folder)
    train_and_validate(pretrained=str(weights / "checkpoint_final.pth"))
    with pytest.raises(SunetppError, match="on Dataset862_SameScans, which trained on its valid"):
        build_comparison(NAME)


def test_assess_does_not_mark_a_region_based_run_as_pretrained(regions, results):
    train_and_validate(name=regions)
    assert build_comparison(regions).runs[0].folds[0].training.pretrained is False
    path = results / regions / MODEL_DIRECTORY_NAME / "fold_0/checkpoint_final.pth"
    content = torch.load(path, weights_only=False)
    content["sunetpp"]["format"], content["sunetpp"]["record"]["pretrained"] = 2, True
    torch.save(content, path)
    assert build_comparison(regions).runs[0].folds[0].training.pretrained is None


class CustomNetwork(torch.nn.Conv2d):
    pass


class CustomTrainer(BaselineTrainer):
    def initialize(self):
        super().initialize()
        self.network = CustomNetwork(2, 3, 1)
        self.optimizer = self.lr_scheduler.optimizer = torch.optim.Adam(self.network.parameters())
        self.batch_size, self.num_epochs = 3, 2

    def set_deep_supervision_enabled(self, enabled):
        pass


@pytest.mark.parametrize("is_recorded", [True, False])
def test_assess_with_custom_trainer_reports_its_network_and_budget(data, is_recorded):
    plans = datasets.read_json(data.get_plans_path("nnUNetPlans"))
    with patch.dict(
        os.environ, running.make_tiny_environment("BaselineTrainer", deep_supervision=False)
    ):
        run = CustomTrainer(plans, "2d", 0, data.dataset_json, torch.device("cpu"))
    run.initialize()
    run.logger.plot_progress_png = lambda directory: None
    run.run_training()
    run.perform_actual_validation()
    if not is_recorded:
        content = running.load_checkpoint(run)
        del content["sunetpp"]
        torch.save(content, Path(run.output_folder, "checkpoint_final.pth"))
    fold = build_comparison(NAME, [Path(run.output_folder_base).name]).runs[0].folds[0]
    assert (fold.metadata["network"], fold.metadata["batch"], fold.budget) == (
        "CustomNetwork",
        "3",
        4,
    )


def test_summary_with_empty_reference_counts_only_scored_test_cases(data):
    comparison = build_comparison(NAME)
    comparison.test = comparison.validation
    first, second = comparison.best.repeats[0].table
    comparison.best.repeats[0].table[first] = {
        r: type(s)(1.0) for r, s in comparison.best.repeats[0].table[second].items()
    }
    assert (
        "over 1 case. The reference is empty in the other 1."
        in summarize_comparison(comparison).as_text()
    )


def test_assess_with_corrupt_probabilities_names_the_file_or_skips_the_ensemble(data):
    shutil.copytree(
        data.results / MODEL_DIRECTORY_NAME, data.results / f"{MODEL_DIRECTORY_NAME}_copy"
    )
    path = next(data.results.glob(f"{MODEL_DIRECTORY_NAME}/fold_0/validation/*.npz"))
    original_bytes = path.read_bytes()
    path.write_bytes(
        original_bytes[:300] + np.zeros(100, np.uint8).tobytes() + original_bytes[400:]
    )
    with pytest.raises(SunetppError, match=f"{path.name} is truncated or damaged"):
        build_comparison(NAME)
    path.write_bytes(original_bytes[: len(original_bytes) // 2])
    assert "No ensemble has mfpnet" in " ".join(build_comparison(NAME).caveats)


def run_printed_commands(message, monkeypatch):
    """Run each indented line of ``message``, split as a POSIX shell splits it."""
    commands = [shlex.split(line) for line in str(message).splitlines() if line.startswith("  ")]
    assert commands
    for words in commands:
        program_index = words.index("sunetpp")
        with monkeypatch.context() as patcher:
            for assignment in words[:program_index]:
                patcher.setenv(*assignment.split("=", 1))
            assert main([*words[program_index + 1 :], "--device", "cpu"]) == 0


def get_error_message(function, *arguments, **options):
    with pytest.raises(SunetppError) as error:
        function(*arguments, **options)
    return str(error.value)


def read_final_checkpoints(data):
    paths = data.results.glob("*/fold_*/checkpoint_final.pth")
    return {path.parts[-3]: Checkpoint.load(path) for path in paths}


@pytest.fixture
def in_process_jobs(quick_preparation, monkeypatch):
    """Trains in this process. A job with the default of 1000 epochs fails the test at once."""

    def run_jobs(jobs, *_):
        for job in jobs:
            assert job.is_test or job.spec.overrides.get("epochs", 0) < 1000
            with patch.dict(os.environ, job.environment):
                run_job(job)
        return []

    monkeypatch.setattr(local_jobs, "run_jobs_locally", run_jobs)
    monkeypatch.setattr(MetaLogger, "plot_progress_png", lambda *_: None)


@pytest.mark.slow
def test_printed_commands_retrain_only_stale_models_with_their_stored_settings(
    data, in_process_jobs, monkeypatch
):
    options = {"folds": [0], "device": "cpu"}
    settings = TINY | {"epochs": 2, "learning_rate": 0.003, "seed": 3, "mirroring": False}
    crossval(NAME, ["sunetpp:depth=2"], settings=settings, save_probabilities=False, **options)
    crossval(NAME, settings=TINY | {"iterations": 3}, pretrained="mfpnet", **options)
    before = {name: stored.settings for name, stored in read_final_checkpoints(data).items()}
    replace_image(data)
    crossval(NAME, ["unet:depth=2"], settings=TINY, replace=True, **options)
    monkeypatch.setenv("SUNETPP_SLICES", "7")
    run_printed_commands(get_error_message(build_comparison, NAME), monkeypatch)

    after = read_final_checkpoints(data)
    (current,) = (name for name in after if "unet" in name)
    assert not list(data.results.glob(f"{current}/replaced_*"))
    assert len(after) == len(before) + 1
    for name, expected in before.items():
        # The name of a fine-tuned model holds the checksum of its retrained source.
        (actual,) = (c for n, c in after.items() if n[:-8] == name[:-8])
        assert actual.settings | {"pretrained": None} == expected | {"pretrained": None}
        assert actual.record.pretrained is bool(expected["pretrained"])
    assert not list(data.results.glob("SUNetPP*__2d+depth=2/fold_0/validation/*.npz"))
    assert "has changed" not in " ".join(build_comparison(NAME, allow_unequal=True).problems)


def test_crossval_with_replace_keeps_an_up_to_date_model(data, in_process_jobs, monkeypatch):
    message = get_error_message(
        crossval, NAME, ["mfpnet"], folds=[0, 1], replace=True, device="cpu"
    )
    assert "epochs: stored value 1, requested value 1000" in message
    run_printed_commands(message, monkeypatch)
    assert not list(data.results.glob("*/replaced_*"))
    assert [fold.budget for fold in build_comparison(NAME).runs[0].folds.values()] == [2, 2]


def test_crossval_with_replace_keeps_the_up_to_date_folds_of_a_stale_model(data, in_process_jobs):
    replace_image(data)
    crossval(NAME, ["mfpnet"], replace=True, prepare_only=True, device="cpu")
    train_and_validate(1)
    crossval(NAME, ["mfpnet"], folds=[0, 1], settings=TINY, replace=True, device="cpu")
    assert [path.name for path in data.results.glob("*/replaced_*/*")] == ["fold_0"]


def test_crossval_with_changed_data_prints_the_stored_budget(data, in_process_jobs, monkeypatch):
    expected = read_final_checkpoints(data)[MODEL_DIRECTORY_NAME].settings
    replace_image(data)
    assert "--prepare-only" in get_error_message(crossval, NAME, ["mfpnet"], prepare_only=True)
    run_printed_commands(get_error_message(crossval, NAME, ["mfpnet"]), monkeypatch)
    assert read_final_checkpoints(data)[MODEL_DIRECTORY_NAME].settings == expected
    assert not build_comparison(NAME).problems


def test_compare_of_an_unfinished_model_prints_the_command_that_finishes_it(
    data, in_process_jobs, monkeypatch
):
    for models in (None, ["mfpnet"]):
        shutil.rmtree(data.results / MODEL_DIRECTORY_NAME / "fold_0/validation")
        run_printed_commands(get_error_message(build_comparison, NAME, models), monkeypatch)
        assert build_comparison(NAME).runs[0].folds[0].budget == 2


def test_trainer_with_changed_data_prints_a_command_that_keeps_planner_settings(
    data, in_process_jobs, monkeypatch
):
    with patch.dict(os.environ, SUNETPP_DEPTH="2"):
        datasets.prepare_dataset(NAME, "MFPNetPlanner", configurations=())
    replace_image(data)
    message = get_error_message(running.build_trainer, NAME, "MFPNetTrainer", plans="MFPNetPlans")
    run_printed_commands(message, monkeypatch)
    assert running.build_trainer(NAME, "MFPNetTrainer", plans="MFPNetPlans").settings.depth == 2


def test_fine_tuned_model_without_its_source_is_not_archived(data, in_process_jobs):
    outcome = crossval(NAME, folds=[0], settings=TINY, pretrained="mfpnet", device="cpu")
    shutil.rmtree(data.results / MODEL_DIRECTORY_NAME)
    replace_image(data)
    assert "--pretrained PRETRAINED_MODEL" in get_error_message(build_comparison, NAME)
    options = {"folds": [0], "settings": TINY, "device": "cpu"}
    assert "--pretrained" in get_error_message(
        crossval, NAME, outcome.models, replace=True, **options
    )
    assert not list(data.results.glob("*/replaced_*"))
