"""Each trainer's recipe, and the options that every nnU-Net trainer has."""

from itertools import product

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.settings import SMALL_LESION_RECIPE
from tests import datasets, running
from tests.markers import mark_slow, mark_slow_except


def list_images(dataset, case=0):
    return sorted(datasets.get_raw_directory(dataset).glob(f"imagesTr/case_{case}_*"))


@pytest.fixture
def stock(organs, results):
    trainer = get_trainer_from_args(organs, "2d", 0, device=torch.device("cpu"))
    trainer.initialize()
    return trainer


@pytest.mark.parametrize(
    ("dataset", "trainer"),
    mark_slow_except(
        product(["organs", "regions"], running.TRAINERS), ("regions", "SUNetPPTrainer")
    ),
)
def test_training_on_synthetic_data_exceeds_dice_threshold(request, results, trainer, dataset):
    dataset = request.getfixturevalue(dataset)
    faster = {"learning_rate": 0.03} if "Paper" in trainer else {}
    small = {} if trainer == "BaselineTrainer" else {"depth": 3, "width": 8}
    run = running.train_model(dataset, trainer, epochs=2, iterations=50, **faster, **small)
    reference = datasets.read_array(datasets.get_raw_directory(dataset) / "labelsTr/case_0.nii.gz")
    prediction = running.predict_mask(running.load_predictor(run), list_images(dataset))
    actual, expected = prediction[reference != 3] > 0, reference[reference != 3] > 0
    assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > 0.6


@pytest.mark.parametrize("trainer", ["BaselineTrainer", "SUNetPPTrainer", "MFPNetTrainer"])
def test_trainer_with_default_settings_matches_nnunet_recipe(organs, stock, trainer):
    run = running.build_trainer(organs, trainer, epochs=None, iterations=None, batch_size=None)
    for name in (
        *("num_epochs", "num_iterations_per_epoch", "num_val_iterations_per_epoch", "batch_size"),
        "oversample_foreground_percent",
    ):
        assert getattr(run, name) == getattr(stock, name), name
    assert run.optimizer.defaults == stock.optimizer.defaults
    assert type(run.lr_scheduler) is type(stock.lr_scheduler)
    assert type(run.loss.loss) is type(stock.loss.loss)
    assert run.do_split() == stock.do_split()


@pytest.mark.parametrize("trainer", ["BaselineTrainer", "MFPNetTrainer"])
def test_build_loss_with_small_lesion_settings_is_network_independent(organs, results, trainer):
    recipe = running.build_trainer(organs, "SUNetPPSmallLesionTrainer").loss.loss
    control = running.build_trainer(organs, trainer, **SMALL_LESION_RECIPE).loss.loss
    plain = running.build_trainer(organs, trainer).loss.loss
    logits, target = torch.randn(2, 3, 8, 8), torch.zeros(2, 1, 8, 8)
    target[0, 0, :4], target[1, 0, 0, 0] = 1, 1
    assert recipe(logits, target) == control(logits, target) != plain(logits, target)


@pytest.mark.parametrize(
    ("trainer", "settings", "reason"),
    [
        ("SUNetPPPaperTrainer", {"patch_dice": 0.5}, "no use for the setting patch_dice"),
        ("SUNetPPTrainer", {"empty_patch_weight": 1}, "does nothing without patch_dice"),
        ("SUNetPPTrainer", {"patch_dice": 50}, "a share from 0 to 1"),
    ],
)
def test_trainer_with_invalid_loss_setting_raises(organs, results, trainer, settings, reason):
    with pytest.raises(SunetppError, match=reason):
        running.build_trainer(organs, trainer, **settings)


def test_baseline_train_step_matches_nnunet_step(organs, stock):
    run = running.build_trainer(organs, "BaselineTrainer", precision="float32")
    stock.network.load_state_dict(run.network.state_dict())
    batch = next(run.get_dataloaders()[0])
    assert run.train_step(batch)["loss"] == pytest.approx(stock.train_step(batch)["loss"])
    torch.testing.assert_close(run.network.state_dict(), stock.network.state_dict())


def test_deep_supervision_targets_match_output_sizes(organs, results):
    run = running.build_trainer(organs, depth=6)
    batch = next(run.get_dataloaders()[0])
    sizes = [output.shape[2:] for output in run.network(batch["data"])]
    assert sizes == [target.shape[2:] for target in batch["target"]]
    assert run.loss.weight_factors == pytest.approx(np.array([8, 4, 2, 1]) / 15)


def test_sunetpp_paper_trainer_uses_published_hyperparameters(organs, results):
    run = running.build_trainer(organs, "SUNetPPPaperTrainer", iterations=None, batch_size=None)
    training, _ = run.get_dataloaders()
    cases = run.do_split()[0]
    labelled = sum(depth - depth // 3 for depth in (datasets.DEPTHS[int(c[-1])] for c in cases))
    assert (run.batch_size, run.settings.patience) == (10, 20)
    assert run.num_iterations_per_epoch == -(-labelled // 10)
    assert (run.optimizer.defaults["lr"], run.optimizer.defaults["betas"][0]) == (3e-4, 0.9)
    assert all(batch["target"].flatten(1).any(1).all() for batch in training)


def test_mfpnet_paper_trainer_uses_published_hyperparameters(organs, results):
    run = running.build_trainer(organs, "MFPNetPaperTrainer", epochs=None, batch_size=None)
    rates = []
    for epoch in (0, 199, 200, 299, 300, 399):
        run.lr_scheduler.step(epoch)
        rates.append(run.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([1e-2, 1e-2, 1e-3, 1e-3, 1e-4, 1e-4])
    assert (run.num_epochs, run.batch_size) == (400, 32)
    options = [run.optimizer.defaults[name] for name in ("momentum", "weight_decay", "nesterov")]
    assert options == [0.9, 1e-3, False]


def test_training_on_dice_plateau_stops_early_also_after_resume(organs, results):
    options = {"epochs": 40, "patience": 2, "learning_rate": 1e-9}
    run = running.train_model(organs, "SUNetPPPaperTrainer", **options)
    dice = running.load_checkpoint(run)["logging"]["mean_fg_dice"]
    assert len(dice) == np.argmax(dice) + 3 < 40
    resumed = running.train_model(organs, "SUNetPPPaperTrainer", resume=True, **options)
    assert resumed.current_epoch == len(dice)


def test_training_with_same_seed_is_independent_of_worker_count(organs, results, monkeypatch):
    first = running.load_checkpoint(running.train_model(organs, seed=1))
    other = running.load_checkpoint(running.train_model(organs, seed=2))
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    running.assert_same_weights(first, running.load_checkpoint(running.train_model(organs, seed=1)))
    assert first["logging"]["train_losses"] != other["logging"]["train_losses"]


def test_pretrained_weights_load_into_all_layers_except_heads(organs, regions, results):
    source = running.train_model(organs)
    weights = running.load_checkpoint(source)["network_weights"]
    run = running.build_trainer(regions, pretrained=f"{source.output_folder}/checkpoint_final.pth")
    changed = [k for k, v in run.network.state_dict().items() if not torch.equal(v, weights[k])]
    assert changed
    assert all(".seg_layers." in key for key in changed)


def test_baseline_trainer_accepts_slice_stack_or_3d_configuration(organs, results):
    stacked = running.load_predictor(running.train_model(organs, "BaselineTrainer", slices=5))
    assert stacked.network.encoder.stages[0][0].convs[0].conv.in_channels == 10
    datasets.prepare_dataset(organs, configurations=["3d_fullres"])
    volumetric = running.train_model(organs, "BaselineTrainer", configuration="3d_fullres")
    for predictor in (stacked, running.load_predictor(volumetric)):
        assert running.predict_mask(predictor, list_images(organs)).shape == (6, 36, 30)


@pytest.mark.parametrize("trainer", ["BaselineTrainer", *mark_slow("SUNetPPPaperTrainer")])
def test_training_in_bfloat16_on_cpu_approximates_float32_loss(organs, results, trainer):
    losses = [
        running.train_model(organs, trainer, precision=precision).logger.get_value(
            "train_losses", 0
        )
        for precision in ("float32", "bfloat16")
    ]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], abs=0.03)


def test_initialize_with_small_memory_budget_enables_activation_checkpointing(organs, results):
    large_budget, small_budget = (
        running.build_trainer(organs, gpu_memory_gb=size) for size in (8, 0.001)
    )
    assert not large_budget.network.activation_checkpointing
    assert small_budget.network.activation_checkpointing
    assert small_budget.batch_size == large_budget.batch_size


def test_initialize_without_preprocessed_data_suggests_command(lateral, results):
    with pytest.raises(SunetppError, match="nnUNetv2_preprocess -d 803 -c 3d_fullres"):
        running.build_trainer(lateral, "BaselineTrainer", configuration="3d_fullres")
