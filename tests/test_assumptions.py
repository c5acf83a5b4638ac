"""Where our code must agree with nnU-Net's, torch's or the system's, checked without a GPU."""

import sys

import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch.overrides import TorchFunctionMode

from nnunet_sunetpp.experiments.crossval.nnunet_commands import merge_environment
from nnunet_sunetpp.inference.engine.tiling import SlidingWindow
from nnunet_sunetpp.inference.engine.torch_runtime import TorchRuntime
from nnunet_sunetpp.networks import UNet3Plus, unet3plus
from nnunet_sunetpp.networks.fast import convolution, fast_form, folding
from tests import running

HOOKS = [name for name in vars(nnUNetTrainer) if name.startswith("on_") or name.endswith("_step")]


class TensorRecorder(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.append((function.__name__, result.device.type, result.numel()))
        return result


def record_hook_calls(run):
    calls = []
    for name in HOOKS:
        hook = getattr(run, name)
        setattr(run, name, lambda *a, name=name, hook=hook: calls.append(name) or hook(*a))
    run.run_training()
    return calls


def test_run_training_calls_hooks_in_nnunets_order(organs, results):
    nnunet_trainer = running.build_trainer(organs, "nnUNetTrainer")
    nnunet_trainer.num_epochs, nnunet_trainer.batch_size, nnunet_trainer.disable_checkpointing = (
        2,
        2,
        True,
    )
    expected = record_hook_calls(nnunet_trainer)
    assert set(expected) == set(HOOKS)
    assert record_hook_calls(running.build_trainer(organs, "MFPNetTrainer", epochs=2)) == expected


@pytest.mark.parametrize(
    ("precision", "dtype"), [("float32", torch.float32), ("bfloat16", torch.bfloat16)]
)
def test_baseline_validation_step_under_autocast_uses_configured_precision(
    organs, results, precision, dtype
):
    run, dtypes = running.build_trainer(organs, "BaselineTrainer", precision=precision), []
    run.network.decoder.seg_layers[-1].register_forward_hook(lambda *a: dtypes.append(a[2].dtype))
    batch = next(run.get_dataloaders()[1])
    # As nnU-Net's step does on CUDA
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        run.validation_step(batch)
    assert dtypes == [dtype]


def test_unet3plus_with_large_batch_keeps_tensors_within_int32_indexing():
    with torch.device("meta"):
        network, batch = UNet3Plus(1, 2), torch.empty(17, 1, 512, 512)
    with TensorRecorder() as results:
        network(batch)
    assert 2**30 < max(size for _, _, size in results.seen) < 2**31 - 1


def test_unet3plus_with_chunked_batch_gives_equal_output(monkeypatch):
    network, batch = UNet3Plus(1, 2, width=4).double().eval(), torch.randn(2, 1, 30, 20).double()
    expected = network(batch)
    for module in (unet3plus, folding):
        monkeypatch.setattr(module, "MAX_TENSOR_ELEMENTS", 10_000)
    torch.testing.assert_close(network(batch), expected)
    torch.testing.assert_close(fast_form(network, torch.float64)(batch), expected)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        "GET was unable to find an engine to execute this computation",
        "CUDA error: out of memory",
    ],
)
def test_sliding_window_halves_the_batch_on_each_out_of_memory_error(message):
    def run_network(batch):
        if len(batch) > 2:
            raise RuntimeError(message)
        return batch.clone()

    samples = torch.randn(3, 1, 8, 8)
    window = SlidingWindow([run_network], (8, 8), (0, 1), TorchRuntime(torch.device("cpu")))
    torch.testing.assert_close(window(samples), samples)


def test_sliding_window_mirrors_volumes_on_the_networks_device():
    window = SlidingWindow([torch.clone], (8, 8, 8), (0, 1, 2), TorchRuntime(torch.device("meta")))
    # The result is copied to the input's device last, which a meta tensor cannot do.
    with TensorRecorder() as results, pytest.raises(NotImplementedError, match="meta tensor"):
        window._average_over_mirrors(torch.zeros(1, 1, 8, 8, 8), None)
    assert sum(name == "flip" for name, *_ in results.seen) >= 2 * len(window.flips)
    assert {device for name, device, _ in results.seen if name == "flip"} == {"meta"}


def test_cudnn_fusion_is_disabled_on_rocm(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    features = torch.zeros(1, dtype=torch.float16)
    assert convolution._can_fuse_with_cudnn(features)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert not convolution._can_fuse_with_cudnn(features)


def test_merge_environment_on_windows_replaces_upper_case_name(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert merge_environment({"NNUNET_RAW": "old"}, {"nnUNet_raw": "new"}) == {"NNUNET_RAW": "new"}
