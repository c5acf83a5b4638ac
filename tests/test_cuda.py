"""Run these with ``make test-cuda`` wherever there is a GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch

from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from nnunet_sunetpp.networks import MFPNet, SUNetPP
from nnunet_sunetpp.networks.fast import fast_form
from nnunet_sunetpp.networks.precision import get_compute_types
from nnunet_sunetpp.training.memory_budget import estimate_max_batch_size
from tests import datasets, running

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("trainer", "compiled"),
    [
        *((trainer, False) for trainer in (*running.TRAINERS, "UNet3PlusTrainer")),
        ("SUNetPPTrainer", True),
        ("SUNetPPTunedTrainer", False),
        ("SUNetPPTunedTrainer", True),
    ],
)
def test_trains_in_mixed_precision_and_predicts_as_on_the_cpu(
    organs, results, tmp_path, monkeypatch, trainer, compiled
):
    monkeypatch.setenv("nnUNet_compile", str(compiled))
    budget = {"epochs": 2, "iterations": 50, "activation_checkpointing": compiled}
    run = running.train_model(organs, trainer, device="cuda", **budget)
    monkeypatch.setenv("nnUNet_compile", "false")
    first, second = run.logger.get_value("train_losses", None)
    assert run.grad_scaler.is_enabled()
    assert second < first
    images = sorted(datasets.get_raw_directory(organs).glob("imagesTr/case_0_*"))
    masks = [
        running.predict_mask(running.load_predictor(run, device=d), images) for d in ("cuda", "cpu")
    ]
    assert np.mean(masks[0] == masks[1]) > 0.99
    (ours,) = predict(run.output_folder_base, images, tmp_path / "masks", Options(device="cuda"))
    # The reader reorients the image, so it must read the mask too.
    mask = run.plans_manager.image_reader_writer_class().read_seg(str(ours.files[0]))[0][0]
    assert np.mean(mask == masks[1]) > 0.99


@pytest.mark.parametrize("network_class", [SUNetPP, MFPNet])
def test_the_fast_form_is_the_same_function_at_a_size_that_is_composed(network_class):
    network = network_class(1, 3).double().cuda().eval()
    batch = torch.randn(4, network.slices, 515, 512, dtype=torch.float64, device="cuda")
    with torch.no_grad():
        torch.testing.assert_close(fast_form(network, torch.float64)(batch), network(batch))


def test_the_short_cuts_of_training_give_the_same_gradients():
    network = SUNetPP(1, 2, width=8).double().cuda()
    batch = torch.randn(2, 5, 131, 128, dtype=torch.float64, device="cuda")
    weights = [weight for name, weight in network.named_parameters() if "seg_layers" not in name]
    fast = torch.autograd.grad(network(batch).square().mean(), weights)
    network.fast = False
    torch.testing.assert_close(fast, torch.autograd.grad(network(batch).square().mean(), weights))


@pytest.mark.parametrize(
    ("network_class", "checkpointing"), [(SUNetPP, False), (SUNetPP, True), (MFPNet, False)]
)
def test_a_planned_batch_fits_its_memory_target(network_class, checkpointing):
    network = network_class(1, 2, deep_supervision=True).cuda()
    network.compute_types = get_compute_types("auto")
    network.activation_checkpointing = checkpointing
    batch_size = estimate_max_batch_size(network, [512, 512], 6, checkpointing)
    torch.cuda.reset_peak_memory_stats()
    outputs = network(torch.randn(batch_size, network.slices, 512, 512, device="cuda"))
    sum(output.softmax(1).square().mean() for output in outputs).backward()
    assert torch.cuda.max_memory_allocated() < 6 * 2**30


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus(organs, results):
    arguments = [organs, "2d", 0, "-tr", "SUNetPPTrainer", "-num_gpus", 2]
    variables = running.make_tiny_environment(activation_checkpointing=True)
    running.run_command("nnUNetv2_train", *arguments, **variables)
    assert len(list(results.glob("*/*/fold_0/validation/summary.json"))) == 1


def read_log(run):
    return "".join(path.read_text() for path in Path(run.output_folder).glob("training_log_*"))


@pytest.mark.parametrize("dataset", ["organs", "regions", "lateral"])
def test_resident_graph_trains_as_the_eager_step(dataset, request, results, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    name, losses = request.getfixturevalue(dataset), []
    budget = {"epochs": 2, "iterations": 10, "pool_gb": 3e-5, "strong_augmentation": True}
    for has_graph in (True, False):
        run = running.build_trainer(name, "SUNetPPTunedTrainer", device="cuda", **budget)
        if not has_graph:
            run._capture_graphs = lambda sampler, step: None
        run.run_training()
        assert not has_graph or "Training with a CUDA graph" in read_log(run)
        assert running.load_checkpoint(run, "best")["_best_ema"] == run._best_ema
        losses.append(run.logger.get_value("train_losses", None))
    assert losses[0] == pytest.approx(losses[1], abs=0.03)
    assert losses[0][1] < losses[0][0]


def test_resident_step_trains_eagerly_if_the_capture_fails(organs, results, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    run = running.build_trainer(
        organs, "SUNetPPTunedTrainer", device="cuda", epochs=2, iterations=20
    )
    run.loss.register_forward_hook(lambda module, inputs, loss: loss + 0 * loss.item())
    run.run_training()
    first, second = run.logger.get_value("train_losses", None)
    assert "Training without a CUDA graph" in read_log(run)
    assert second < first
