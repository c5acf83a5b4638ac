"""Behaviour that depends on nnU-Net's release. ``make test`` runs this file on 2.8.1 and 2.9."""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
import yaml
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_sunetpp import SunetppError, crossval, predict
from nnunet_sunetpp.experiments.compare.comparison import build_comparison
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.nnunet_compat import CHECKPOINT_SUFFIX, IS_NNUNET_2_8, NNUNET_VERSION
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.snapshot import Snapshot, get_sources_path
from nnunet_sunetpp.training.provenance import find_weights_file
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running

requires_2_9 = pytest.mark.skipif(IS_NNUNET_2_8, reason="needs nnU-Net 2.9")
SMALL_NETWORK = {"depth": 2, "slices": 3, "precision": "float32"}


def list_images(dataset, case="case_0"):
    return sorted(datasets.get_raw_directory(dataset).glob(f"imagesTr/{case}_*"))


def predict_mask(model_directory, dataset, output_directory):
    options = Options(device="cpu", precision="float32")
    (result,) = predict(model_directory, list_images(dataset), output_directory, options)
    return datasets.read_array(result.files[0])


def use_fused_sgd(trainer):
    """Use on the CPU the optimiser that nnU-Net 2.9 builds for a GPU."""
    for group in trainer.optimizer.param_groups:
        group["fused"] = True
        for parameter in group["params"]:
            trainer.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


class HostReadCounter(TorchDispatchMode):
    """Counts the reads of a scalar tensor. On a GPU, each one waits for the device."""

    read_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.read_count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("is_fused", [False, True])
def test_baseline_trainer_with_same_batches_gives_nnunets_weights(organs, results, is_fused):
    trainer = running.build_trainer(
        organs, "BaselineTrainer", epochs=2, iterations=3, precision="float32"
    )
    reference = get_trainer_from_args(organs, "2d", 0, device=torch.device("cpu"))
    reference.num_epochs, reference.num_iterations_per_epoch = 2, 3
    reference.num_val_iterations_per_epoch = 1
    reference.initialize()
    reference.logger.plot_progress_png = lambda directory: None
    reference.network.load_state_dict(trainer.network.state_dict())
    reference.get_dataloaders = lambda batches=trainer.get_dataloaders(): batches  # noqa: B008
    for each_trainer in (trainer, reference):
        if is_fused:
            use_fused_sgd(each_trainer)
        each_trainer.run_training()
    running.assert_same_weights(
        running.load_checkpoint(trainer), running.load_checkpoint(reference)
    )
    actual, expected = (
        Checkpoint.load(running.get_checkpoint_path(each_trainer)).nnunet_version
        for each_trainer in (trainer, reference)
    )
    assert actual == expected == ("before 2.9" if IS_NNUNET_2_8 else NNUNET_VERSION)


def test_train_step_with_fused_optimizer_skips_overflow_without_host_read(organs, results):
    trainer = running.build_trainer(organs, "MFPNetTrainer", depth=2, precision="float32")
    use_fused_sgd(trainer)
    batch = next(trainer.get_dataloaders()[0])
    expected = {name: value.clone() for name, value in trainer.network.state_dict().items()}
    with HostReadCounter() as counter:
        trainer.train_step(batch | {"data": batch["data"].sign() * 3e38})
    assert (counter.read_count, trainer.guard.skipped_step_count) == (0, 1)
    for name, value in trainer.network.state_dict().items():
        assert "num_batches" in name or torch.equal(value, expected[name]), name
    trainer.train_step(batch)
    assert trainer.guard.skipped_step_count == 0
    name, weight = next(trainer.network.named_parameters())
    assert not torch.equal(weight, expected[name])


def test_run_training_with_sync_interval_reports_nan_input_at_next_sync(organs, results):
    trainer = running.build_trainer(organs, iterations=12, **SMALL_NETWORK)
    trainer.sync_interval, train_step, cases = 5, trainer.train_step, []

    def corrupt_second_batch(batch):
        if len(trainer.progress.losses) == 1:
            batch["data"][0, 0, 0, 0] = torch.nan
            cases.append(batch["keys"][0])
        return train_step(batch)

    trainer.train_step = corrupt_second_batch
    with pytest.raises(SunetppError, match="hold NaN") as error:
        trainer.run_training()
    assert f"images of {cases[0]} hold" in str(error.value)
    assert [torch.is_tensor(loss) for loss in trainer.progress.losses] == [True] * 5


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")
def test_run_training_on_sigusr1_exits_and_resumes_within_epoch(organs, results):
    settings = {"epochs": 2, "iterations": 3, **SMALL_NETWORK}
    expected = running.load_checkpoint(running.train_model(organs, **settings))
    trainer = running.build_trainer(organs, **settings)
    train_step = trainer.train_step

    def signal_fifth_step(batch):
        if trainer.record.iterations == 4:
            signal.raise_signal(signal.SIGUSR1)
        return train_step(batch)

    trainer.train_step = signal_fifth_step
    with pytest.raises(SystemExit, match="0"):
        trainer.run_training()
    resumed = running.build_trainer(organs, resume=True, **settings)
    assert (resumed.current_epoch, len(resumed.progress.losses)) == (1, 2)
    resumed.run_training()
    running.assert_same_weights(running.load_checkpoint(resumed), expected)
    assert resumed.record.nnunet_versions == [NNUNET_VERSION]
    assert running.get_checkpoint_path(resumed).suffix == CHECKPOINT_SUFFIX


def test_checkpoint_load_with_corrupt_weights_raises(organs, results):
    trainer = running.train_model(organs, **SMALL_NETWORK)
    path = running.get_checkpoint_path(trainer)
    weight = next(iter(Checkpoint.load(path).weights.values())).clone()
    content = path.read_bytes()
    stored = weight.numpy().tobytes("A")[:4]
    path.write_bytes(content.replace(stored, bytes(4)))
    with pytest.raises(SunetppError, match="truncated or damaged"):
        Checkpoint.load(path)
    os.truncate(path, len(content) // 2)
    assert trainer.fold_files.load_newest_checkpoint().path.stem == "checkpoint_best"


def test_find_weights_file_with_command_line_returns_its_file(tmp_path):
    network, path = torch.nn.Linear(1, 1), tmp_path / "weights.pth"
    arguments = ["3", "2d", "0", "-p", "nnUNetPlans"]
    assert find_weights_file(network, arguments, tmp_path) is None
    arguments += ["-pretrained_weights", str(path)]
    assert find_weights_file(network, arguments, tmp_path) == path


def test_changes_since_training_after_reader_change_follows_stored_plans(results):
    name = datasets.prepare_dataset(datasets.write_organs("Dataset894_Reader"), configurations=())
    dataset = Dataset.find(name)
    fingerprint_path = dataset.preprocessed / "dataset_fingerprint.json"
    fingerprint = datasets.read_json(fingerprint_path)
    fingerprint.pop("image_reader_writer", None)  # As 2.8.1 wrote it
    write_json(fingerprint_path, fingerprint)
    fold = running.train_model(datasets.prepare_dataset(name), **SMALL_NETWORK).fold_files
    checkpoint = fold.load_newest_checkpoint()
    assert checkpoint.plans["image_reader_writer"] == "SimpleITKIO"
    plans = datasets.read_json(path := dataset.get_plans_path("nnUNetPlans"))
    write_json(path, plans | {"image_reader_writer": "SimpleITKIOWithReorient"})
    assert Snapshot(dataset).find_changes_since_training(fold, checkpoint) == []
    shutil.copyfile(list_images(name, "case_5")[0], list_images(name)[0])
    changes = Snapshot(dataset).find_changes_since_training(fold, checkpoint)
    assert changes == ["the image of case_0 changed"]


@requires_2_9
def test_changes_since_preprocessing_with_earlier_tie_break_reports_only_edits():
    from nnunetv2.utilities.serialization import load_properties, save_properties

    name = datasets.prepare_dataset(datasets.write_organs("Dataset873_TieBreak"), configurations=())
    dataset = Dataset.find(name)
    plans = PlansManager(str(dataset.get_plans_path("nnUNetPlans")))
    plans.plans["configurations"]["2d"]["spacing"] = [2.0, 2.0]  # Every boundary voxel is a tie.
    earlier = plans.get_configuration("2d")
    earlier.configuration["resampling_fn_seg_kwargs"]["seg_tiebreak"] = "highest"
    (directory := dataset.preprocessed / earlier.data_identifier).mkdir()
    for case, files in dataset.list_training_files().items():
        stem, sources = str(directory / case), (list(map(str, files.images)), str(files.mask))
        earlier.preprocessor_class().run_case_save(
            stem, *sources, plans, earlier, dataset.dataset_json
        )
        save_properties(load_properties(stem) | {"class_locations": {}}, stem)
    plans = PlansManager(plans.plans)
    assert "seg_tiebreak" not in str(plans.plans)
    assert Snapshot(dataset).list_changes_since_preprocessing(plans, "2d") == []
    get_sources_path(directory).unlink()
    for masks in (dataset.raw / "labelsTr", dataset.mask_copies_directory):
        mask = sitk.ReadImage(masks / "case_0.nii.gz")
        sitk.WriteImage(mask * 0, masks / "case_0.nii.gz")
    changes = Snapshot(dataset).list_changes_since_preprocessing(plans, "2d")
    assert changes == ["the mask of case_0 changed"]


@requires_2_9
def test_crossval_and_compare_with_stock_trainer_succeed(results, quick_preparation):
    name = datasets.write_organs("Dataset895_Crossval")
    models = ["nnUNetTrainer__nnUNetPlans__2d", "sunetpp-paper:depth=2:width=4"]
    settings = {"epochs": 1, "iterations": 2, "batch_size": 4}
    options = {"folds": [0], "settings": settings, "device": "cpu"}
    assert not crossval(name, models, **options).failures
    assert [len(run.folds) for run in build_comparison(name).runs] == [1, 1]
    assert len(list(results.glob("*/*/fold_0/validation/*_properties.json"))) == 4


@requires_2_9
def test_streaming_predictor_and_hub_package_give_our_mask(organs, results, tmp_path):
    from nnunetv2.hub.package import package
    from nnunetv2.hub.weights import half_precision_keys, to_half_precision
    from nnunetv2.utilities.checkpoints import save_checkpoint_file

    trainer = running.train_model(
        organs, fold="all", iterations=40, learning_rate=0.03, **SMALL_NETWORK
    )
    expected = predict_mask(trainer.output_folder_base, organs, tmp_path / "ours")
    assert expected.any()

    (inputs := tmp_path / "inputs").mkdir()
    for path in list_images(organs):
        shutil.copy(path, inputs)
    arguments = ["-i", inputs, "-o", tmp_path / "streamed", "-d", organs, "-c", "2d", "-f", "all"]
    arguments += ["-tr", "SUNetPPTrainer", "-device", "cpu", "-npp", 0, "-nps", 0]
    datasets.run_in_process("nnUNetv2_predict_streaming", arguments, {})
    assert np.mean(datasets.read_array(tmp_path / "streamed/case_0.nii.gz") == expected) > 0.995

    hub = tmp_path / "hub"
    options = {"fold_all_only": True, "device": torch.device("cpu")}
    assert package(organs, str(hub), **options) is None  # It writes the two templates.
    answers = {
        "description": "Synthetic boxes",
        "source": {"name": "Synthetic", "url": "https://example.org"},
        "license": "CC-BY-4.0",
        "data_changes": "None",
        "imaging_modality": {"0": "MRI", "1": "MRI"},
    }
    hub_answers = {"weights_license": "CC-BY-4.0"}
    for path, values in ((hub / "dataset.yaml", answers), (hub / "hub.yaml", hub_answers)):
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | values))
    assert package(organs, str(hub), **options)
    packaged = hub / organs / Path(trainer.output_folder_base).name
    np.testing.assert_array_equal(predict_mask(packaged, organs, tmp_path / "packaged"), expected)
    path = StoredModel.find(packaged).first_checkpoint.path
    assert b"case_0" in running.get_checkpoint_path(trainer).read_bytes()
    assert b"case_0" not in path.read_bytes()

    # With a GPU, the packager also rounds the weights to float16.
    content = running.read_checkpoint(path)
    keys = half_precision_keys(trainer.network, content["network_weights"])
    content["network_weights"] = to_half_precision(content["network_weights"], keys)
    save_checkpoint_file(content, str(path))
    assert np.mean(predict_mask(packaged, organs, tmp_path / "rounded") == expected) > 0.995
