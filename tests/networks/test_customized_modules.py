"""Layer fusion must never discard a subclass's forward, a replaced layer or a hook."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from nnunet_sunetpp.inference.packing.layers import prepare_for_export
from nnunet_sunetpp.networks import SUNetPP
from nnunet_sunetpp.networks.fast import fast_form
from tests.networks.test_fast_form import assert_exact, build_randomized_network, random_float64


def override_forward(module):
    class Scaled(type(module)):
        def forward(self, *inputs):
            return scale_output(self, inputs, super().forward(*inputs))

    module.__class__ = Scaled


def scale_output(module, inputs, output):
    return [2 * level for level in output] if isinstance(output, list) else 2 * output


def add_hook(module):
    module.register_forward_hook(scale_output)


def add_pre_hook(module):
    module.register_forward_pre_hook(lambda _, inputs: tuple(2 * tensor for tensor in inputs))


NODE = "decoder.nodes.0_1"
PATHS = [
    *(("none", path) for path in ("", "encoder.units.1", "encoder.units.1.convs.first.norm")),
    *(("none", NODE + path) for path in ("", ".upsample", ".upsample.conv", ".convs")),
    *(("none", f"{NODE}.convs.{path}") for path in ("first", "first.conv", "second.norm")),
    *(("resnet18", f"encoder.backbone{path}") for path in ("", ".bn1", ".layer1.0")),
]


@pytest.mark.parametrize("customize", [override_forward, add_hook, add_pre_hook])
@pytest.mark.parametrize(("encoder", "path"), PATHS)
def test_layer_fusion_preserves_a_customized_module(encoder, path, customize, monkeypatch):
    monkeypatch.setattr("nnunet_sunetpp.inference.packing.layers._MIN_COMPOSED_SIZE", 8)
    network = build_randomized_network(
        SUNetPP, encoder=encoder, slices=1, depth=2 if encoder == "none" else 3
    )
    stack = random_float64(1, 2, 24, 24)
    with torch.inference_mode():
        original = network(stack)  # Fills the cache of the fused form.
    reference = deepcopy(network)
    reference.fast = False
    for target in (network, reference):
        customize(target.get_submodule(path))
    with torch.no_grad():
        expected = reference(stack)
        assert not torch.allclose(expected, original)
        assert_exact(fast_form(network, torch.float64)(stack), expected)
        assert_exact(prepare_for_export(deepcopy(network))(stack), expected)
    with torch.inference_mode():
        assert_exact(network(stack), expected)
    with torch.no_grad():
        assert_exact(network.train()(stack), reference.train()(stack))


@pytest.mark.parametrize("norm", [nn.Identity(), nn.InstanceNorm2d(4)])
def test_fast_form_preserves_a_replaced_normalization(norm):
    network, stack = (
        build_randomized_network(SUNetPP, slices=1, depth=2),
        random_float64(1, 2, 16, 16),
    )
    network.get_submodule(NODE).convs.first.norm = norm
    assert_exact(fast_form(network, torch.float64)(stack), network(stack))


def test_fast_form_preserves_a_hook_in_a_third_party_network():
    network, batch = (
        nn.Sequential(nn.Conv2d(2, 2, 3, padding=1)).double(),
        random_float64(1, 2, 5, 5),
    )
    add_hook(network[0])
    assert_exact(fast_form(network, torch.float64)(batch), network(batch))
