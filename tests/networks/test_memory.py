import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import nn

from nnunet_sunetpp.networks import SUNetPP
from nnunet_sunetpp.networks.fast import fusion
from nnunet_sunetpp.networks.memory import PEAK_PER_FEATURE_MAP_VALUE, estimate_peak_elements

PATCH = (512, 512)


@pytest.fixture(scope="module")
def stock():
    """What nnU-Net plans for 512×512 slices."""
    with torch.device("meta"):
        return PlainConvUNet(
            *(1, 8, [32, 64, 128, 256, 512, 512, 512, 512], nn.Conv2d, 3, [1] + [2] * 7, 2, 2, 2),
            *(True, nn.InstanceNorm2d, {"affine": True}, None, None, nn.LeakyReLU),
            nonlin_kwargs={"inplace": True},
            deep_supervision=True,
        )


def test_peak_per_feature_map_value_matches_nnunet_network(stock):
    ratio = estimate_peak_elements(stock, 1, PATCH) / stock.compute_conv_feature_map_size(PATCH)
    assert ratio == pytest.approx(PEAK_PER_FEATURE_MAP_VALUE, rel=0.05)


def test_checkpointing_reduces_sunetpp_peak_memory_below_nnunet(stock):
    with torch.device("meta"):
        network = SUNetPP(1, 2, deep_supervision=True)
    peak_without_checkpointing = estimate_peak_elements(network, 5, PATCH)
    network.activation_checkpointing = True
    assert (
        estimate_peak_elements(network, 5, PATCH)
        < estimate_peak_elements(stock, 1, PATCH)
        < peak_without_checkpointing
    )


def test_composed_upsampling_reduces_peak_memory_by_20_percent(monkeypatch):
    with torch.device("meta"):
        network = SUNetPP(1, 2)
    composed = estimate_peak_elements(network, 5, PATCH)
    monkeypatch.setattr(fusion, "is_composable", lambda node: False)
    assert composed / estimate_peak_elements(network, 5, PATCH) == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("fast", [False, True])
def test_estimate_peak_elements_matches_saved_tensors_of_real_step(fast):
    network, saved_sizes = SUNetPP(1, 2, width=8), {}
    network.fast = fast

    def record_tensor(tensor):
        if tensor.ndim == 4 and len(tensor) == 3:
            saved_sizes[tensor.data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        network(torch.randn(3, 5, 32, 32))
    assert 1 < estimate_peak_elements(network, 5, (32, 32)) / (sum(saved_sizes.values()) / 3) < 1.25
