"""Device-resident training through the real trainers."""

import copy
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import parse_model
from nnunet_sunetpp.experiments.crossval.preparation import Preparation
from nnunet_sunetpp.experiments.crossval.requests import resolve_requests
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.trainers import sunetpp as recipes
from nnunet_sunetpp.training import checkpoints
from nnunet_sunetpp.training.objectives import MaskedDiceCrossEntropy
from nnunet_sunetpp.training.pasting import Lesion
from nnunet_sunetpp.training.resident.graph import (
    ReplayMismatch,
    StaticStep,
    _CompiledObjective,
    verify_replay,
)
from nnunet_sunetpp.training.resident.lesion_bank import LesionBank
from nnunet_sunetpp.training.spec import choose_budget
from tests import running
from tests.markers import mark_slow

TUNED = "MFPNetTunedTrainer"


def make_lesion_bank(channel_count, host=0, probability=1.0):
    labels = np.zeros((10, 10), np.int16)
    labels[3:7, 3:7] = 2
    contrast = np.repeat(5.0 * (labels[None] > 0), channel_count, 0)
    lesion = Lesion(contrast, labels, host, np.zeros(channel_count))
    return LesionBank([lesion], probability, torch.device("cpu"))


def make_static_replay(step, batch):
    static_step = StaticStep(step, batch)

    def replay_step(batch):
        static_step.write_inputs(batch)
        return static_step.update_weights()

    return static_step, replay_step


def test_tuned_trainer_is_device_resident_by_default_and_learns(organs, results):
    run = running.train_model(organs, TUNED, epochs=3, iterations=10, width=8)
    first, _, last = run.logger.get_value("train_losses", None)
    assert run.settings.device_resident
    assert last < first - 0.3


@pytest.mark.parametrize("pool_gb", [*mark_slow(None), 3e-5])
def test_resumed_run_gives_the_same_weights(organs, results, pool_gb):
    settings = {"epochs": 2, "iterations": 9, "pool_gb": pool_gb, "checkpoint_minutes": 0}
    expected = running.load_checkpoint(running.train_model(organs, TUNED, **settings))
    run = running.build_trainer(organs, TUNED, **settings)
    assert run.build_samplers()[0].pool.is_streamed == bool(pool_gb)
    train_step = run.train_step

    def interrupt_step(batch):
        if (run.current_epoch, len(run.progress.losses)) == (1, 4):
            raise KeyboardInterrupt
        return train_step(batch)

    run.train_step = interrupt_step
    with pytest.raises(KeyboardInterrupt):
        run.run_training()
    resumed = running.train_model(organs, TUNED, resume=True, **settings)
    running.assert_same_weights(running.load_checkpoint(resumed), expected)


@pytest.mark.parametrize("dataset", ["organs", "regions", "lateral"])
def test_resident_batch_has_the_form_of_the_cpu_loaders_batch(dataset, request, results):
    name, forms = request.getfixturevalue(dataset), []
    for device_resident in (False, True):
        run = running.build_trainer(name, "SUNetPPTrainer", device_resident=device_resident)
        batch = run.build_samplers()[0].sample_batch(0)
        forms.append([(x.shape, x.dtype) for x in (batch["data"], *batch["target"])])
    assert forms[0] == forms[1]
    assert run.train_step(batch)["loss"].isfinite()


@pytest.mark.parametrize(
    "dataset", [*mark_slow("organs", "regions", "partial_regions"), "lateral", "partial"]
)
def test_step_reads_no_tensor_value_on_the_host(dataset, request, results):
    """Fake tensors have no values, so a read such as ``item`` or ``nonzero`` raises an error."""
    run = running.build_trainer(request.getfixturevalue(dataset), TUNED, strong_augmentation=True)
    sampler = run.build_samplers()[0]
    sampler.lesion_bank = make_lesion_bank(run.num_input_channels * run.settings.slices)
    step = run.build_training_step()
    static_step = StaticStep(step, sampler.sample_batch(0))
    with FakeTensorMode(allow_non_fake_inputs=True):
        static_step.write_inputs(sampler.draw_batch())
        loss = static_step.update_weights()
        assert len(step.state.optimizer.state) > 10
        with pytest.raises(DataDependentOutputException):
            loss.item()


def test_verify_replay_accepts_an_equal_step_and_keeps_the_state(organs, results):
    run = running.build_trainer(organs, TUNED)
    batch, step = run.build_samplers()[0].sample_batch(0), run.build_training_step()
    step.update_weights(batch)
    expected = copy.deepcopy(step.state.get_checkpoint_entries())
    verify_replay(step, make_static_replay(step, batch)[1], batch)
    actual = step.state.get_checkpoint_entries()
    running.assert_same_weights(actual, expected)
    actual, expected = actual["optimizer_state"], expected["optimizer_state"]
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], rtol=0, atol=0)


@pytest.mark.parametrize("constant", ["batch", "learning rate"])
def test_verify_replay_refuses_a_step_with_a_constant_input(organs, results, constant):
    run = running.build_trainer(organs, TUNED)
    first_batch, step = run.build_samplers()[0].sample_batch(0), run.build_training_step()
    static_step, _ = make_static_replay(step, first_batch)

    def replay_step(batch):
        static_step.write_inputs(first_batch if constant == "batch" else batch)
        if constant == "learning rate":
            static_step.learning_rates[0].fill_(1e-5)
        return static_step.update_weights()

    with pytest.raises(ReplayMismatch):
        verify_replay(step, replay_step, first_batch)


def test_masked_loss_equals_nnunets_loss_with_an_ignore_label():
    expected = DC_and_CE_loss(
        {"batch_dice": True, "do_bg": False, "ddp": False}, {}, ignore_label=3
    )
    logits = torch.randn(2, 3, 8, 8, generator=torch.manual_seed(0))
    for target in (torch.randint(4, (2, 1, 8, 8)), torch.full((2, 1, 8, 8), 3)):
        actual = MaskedDiceCrossEntropy(expected.dc, 3)(logits, target)
        torch.testing.assert_close(actual, expected(logits, target))


def test_lesion_bank_changes_only_host_pixels_of_each_slice():
    labels = torch.zeros(64, 3, 32, 32, dtype=torch.int16)
    labels[:, :, 4:28, 4:28], labels[:, 0, :, 16:], labels[:, :, :8] = 1, 3, -1
    torch.manual_seed(0)
    stacks, pasted = make_lesion_bank(3, host=1).paste_lesions(
        torch.zeros(64, 1, 3, 32, 32), labels
    )
    assert (pasted[:, 1] == 2).flatten(1).any(1).sum() > 40
    assert stacks[:, 0, 1][pasted[:, 1] == 2].mean() > 2
    assert not stacks[:, 0][labels != 1].any()
    assert torch.equal(pasted[labels != 1], labels[labels != 1])


def test_lesion_bank_skips_tissue_of_another_intensity():
    labels, stacks = torch.zeros(16, 1, 32, 32, dtype=torch.int16), torch.ones(16, 1, 1, 32, 32)
    assert not make_lesion_bank(1).paste_lesions(3 * stacks, labels)[1].any()
    assert make_lesion_bank(1).paste_lesions(0.5 * stacks, labels)[1].any()


def test_baseline_refuses_device_resident(organs, results):
    with pytest.raises(SunetppError, match="no use for the setting device_resident"):
        running.build_trainer(organs, "BaselineTrainer", device_resident=True)


def test_subclass_with_custom_augmentations_keeps_the_cpu_loader(organs, results):
    class CustomTrainer(recipes.MFPNetTunedTrainer):
        def augmentations(self):
            return []

    planned = running.build_trainer(organs, TUNED)._planned
    assert "device_resident" not in CustomTrainer.build_recipe(planned).defaults


def test_further_fold_of_a_model_from_an_earlier_release_keeps_the_cpu_loader(organs, results):
    run = running.train_model(organs, TUNED, device_resident=False)
    path = Path(run.output_folder_base, "plans.json")
    plans = json.loads(path.read_text())
    del plans["configurations"]["2d"]["sunetpp"]["device_resident"]
    path.write_text(json.dumps(plans))
    assert running.train_model(organs, TUNED, fold=1).settings == run.settings


def test_further_seed_of_a_variant_keeps_the_cpu_loader(organs, results):
    variant = "mfpnet-tuned:depth=2"
    settings = {"epochs": 1, "iterations": 2, "batch_size": 4, "width": 4}
    running.train_model(organs, TUNED, device_resident=False)
    (directory,) = results.glob("*/*__2d")
    plans = json.loads((directory / "plans.json").read_text())
    plans["configurations"]["2d+depth=2+seed=1"] = plans["configurations"]["2d"]
    (directory / "plans.json").write_text(json.dumps(plans))
    directory.rename(f"{directory}+depth=2+seed=1")
    models = [parse_model(f"{variant}:seed=2"), parse_model("mfpnet-tuned:depth=3:seed=2")]
    requests = resolve_requests(Preparation(Dataset.find(organs)), models, settings, {})
    assert [request.settings["device_resident"] for request in requests] == [False, True]


def test_tuned_trainer_without_a_budget_chooses_one_from_the_data_set_size(organs, results):
    run = running.build_trainer(organs, TUNED, epochs=None, batch_size=None)
    assert run.num_epochs == 10
    assert (
        running.build_trainer(organs, TUNED, epochs=None, device_resident=False).num_epochs == 1000
    )
    planned = run._planned
    planned.plans["original_median_shape_after_transp"][0] = 400
    planned.configuration.update(median_image_size_in_voxels=[500, 500], patch_size=[512, 512])
    planned.configuration["batch_size"] = 12
    assert choose_budget(planned, 100) == {
        "epochs": 400,
        "batch_size": 8,
    }


def test_sampler_and_objective_each_compile_to_one_graph(partial, results):
    run = running.build_trainer(partial, TUNED, depth=2, strong_augmentation=True)
    sampler, step, graphs = run.build_samplers()[0], run.build_training_step(), []
    sampler.lesion_bank = make_lesion_bank(run.num_input_channels * run.settings.slices)
    batch = sampler.sample_batch(0)
    objective = _CompiledObjective(step.objective.loss, step.objective.compute_types)

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=record_graph):
        sampler.prepare_step(0)
        torch.testing.assert_close(torch.compile(sampler.draw_batch)(), batch)
        loss = objective.compute_loss(run.network, batch)
    torch.testing.assert_close(loss, step.objective.compute_loss(run.network, batch))
    assert len(graphs) == 2


@pytest.mark.parametrize("trainer", ["BaselineTunedTrainer", "MFPNetTunedTrainer"])
def test_background_save_writes_the_state_at_the_time_of_the_call(
    organs, results, monkeypatch, trainer
):
    width = {"width": None} if trainer.startswith("Baseline") else {}
    run = running.train_model(organs, trainer, epochs=1, iterations=2, **width)
    # A captured step selects the background save.
    run._replay_step = run.build_training_step().train_on_batch
    directory, release = Path(run.output_folder), threading.Event()
    run.save_checkpoint(str(directory / "expected.pth"))
    write_checkpoint = checkpoints._write_checkpoint
    monkeypatch.setattr(
        checkpoints, "_write_checkpoint", lambda *a: release.wait(60) and write_checkpoint(*a)
    )
    run.save_checkpoint(str(directory / "checkpoint_best.pth"))
    run.train_step(run.build_samplers()[0].sample_batch(0))
    run.record.iterations += 1
    release.set()
    run.checkpoints.wait_for_save()
    paths = [next(directory.glob(f"{stem}.*")) for stem in ("checkpoint_best", "expected")]
    actual, expected = map(Checkpoint.load, paths)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    torch.testing.assert_close(
        *(running.read_checkpoint(path)["optimizer_state"]["state"] for path in paths)
    )
    assert (actual.finished_epochs, actual.record.iterations) == (2, 2)
    assert paths[0].stat().st_size == pytest.approx(paths[1].stat().st_size, rel=0.02)
