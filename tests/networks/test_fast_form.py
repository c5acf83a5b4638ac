import pickle
from copy import deepcopy
from functools import partial

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from nnunet_sunetpp.networks import MFPNet, SUNetPP
from nnunet_sunetpp.networks.fast import fast_form
from nnunet_sunetpp.networks.fast.composition import (
    compose_layers,
    correct_border,
    interleave_phases,
    to_subpixel_kernel,
)
from nnunet_sunetpp.networks.precision import get_compute_types
from tests.networks.test_networks import NETWORKS, compute_gradients

assert_exact = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-10)
random_float64 = partial(torch.randn, dtype=torch.float64)


def build_randomized_network(build, **options):
    """Randomise the batch-norm statistics, so that incorrect folding changes the output."""
    torch.manual_seed(0)
    network = build(2, 3, **{"width": 4, "depth": 3} | options).double()
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5)))
    return network.eval()


def copy_unfused(network):
    """Return a copy of ``network`` without layer fusion."""
    unfused = deepcopy(network)
    unfused.fast = False
    return unfused


def count_flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@given(rows=st.integers(1, 9), columns=st.integers(1, 9))
def test_correct_border_makes_composed_layer_equal_layer_pair(rows, columns):
    below = random_float64(2, 3, -(-rows // 2), -(-columns // 2))
    up, up_bias, weight = pair = (
        random_float64(3, 4, 4, 4),
        random_float64(4),
        random_float64(2, 4, 3, 3),
    )
    doubled = functional.conv_transpose2d(below, up, up_bias, 2, 1)[..., :rows, :columns]
    total = functional.conv_transpose2d(below, *compose_layers(*pair), 2, 2)[..., :rows, :columns]
    assert_exact(correct_border(total, below, *pair), functional.conv2d(doubled, weight, padding=1))


def test_subpixel_convolution_equals_the_transposed_one_for_a_batch():
    below, kernel = random_float64(2, 3, 4, 5), random_float64(3, 2, 6, 6)
    phases = functional.conv2d(below, to_subpixel_kernel(kernel), padding=1)
    assert_exact(interleave_phases(phases), functional.conv_transpose2d(below, kernel, None, 2, 2))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    ("width", "shapes"),
    [(4, [(1, 1, 1), (2, 1, 6), (3, 7, 2), (2, 32, 35), (1, 33, 32)]), (32, [(2, 32, 33)])],
)
def test_fast_form_equals_unfused_network_for_any_shape(name, width, shapes):
    network = build_randomized_network(NETWORKS[name], width=width, depth=3 if width == 4 else 2)
    reference = copy_unfused(network).requires_grad_(False)
    exact, single = (fast_form(network, dtype) for dtype in (torch.float64, torch.float32))
    for batch, rows, columns in shapes:
        stack = random_float64(batch, 2 * network.slices, rows, columns)
        expected = reference(stack)
        assert_exact(exact(stack), expected)
        torch.testing.assert_close(single(stack.float()), expected.float(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["SUNet++", "MFP-Net2", "UNet 3+", "R2U-Net", "MedT"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fast_form_in_half_precision_returns_close_float32_logits(name, dtype):
    network = build_randomized_network(NETWORKS[name]).float()
    stack = torch.randn(1, 2 * network.slices, 17, 16)
    logits, expected = fast_form(network, dtype)(stack), network(stack)
    torch.testing.assert_close(logits, expected, atol=0.03, rtol=0)
    assert (logits - expected).abs().max() > 1e-5


def test_fast_form_reduces_sunetpp_flop_count_by_20_percent():
    network, stack = (
        build_randomized_network(SUNetPP, width=32, depth=2),
        random_float64(2, 10, 48, 48),
    )
    fast = fast_form(network, torch.float64)
    fast(stack)
    assert count_flops(fast, stack) < 0.8 * count_flops(network, stack)


def build_nnunet_network(network_class, dimensions, *_, **__):
    conv, norm = (getattr(nn, f"{name}{dimensions}d") for name in ("Conv", "InstanceNorm"))
    return network_class(
        *(2, 3, [4, 40, 40] if dimensions == 2 else [4] * 3, conv, 3, [1, 2, 2], 2, 3, 2),
        *(True, norm, {"affine": True}, None, None, nn.LeakyReLU, {"inplace": True}),
        deep_supervision=True,
    )


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (partial(build_nnunet_network, PlainConvUNet, 2), (2, 2, 32, 36)),
        (partial(build_nnunet_network, ResidualEncoderUNet, 2), (2, 2, 32, 36)),
        (partial(build_nnunet_network, PlainConvUNet, 3), (1, 2, 8, 8, 8)),
        (partial(SUNetPP, deep_supervision=True, zero_background_logit=True), (1, 10, 16, 18)),
    ],
)
def test_fast_form_returns_main_head_and_copies_weights_of_any_network(build, shape):
    network, batch = build_randomized_network(build), torch.randn(shape)
    expected = network(batch.double())[0]
    weights = deepcopy(network.float().state_dict())
    tolerances = {torch.float64: 1e-5, torch.float32: 1e-4, torch.bfloat16: 0.3}
    fused_networks = {dtype: fast_form(network, dtype) for dtype in tolerances}
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)
    assert isinstance(network(batch), list)
    network.load_state_dict({name: tensor * 0 for name, tensor in weights.items()})
    for dtype, fused_network in fused_networks.items():
        wide = expected.to(torch.promote_types(dtype, torch.float32))
        torch.testing.assert_close(fused_network(batch), wide, atol=tolerances[dtype], rtol=0)


@pytest.mark.parametrize(
    ("name", "width", "shape", "checkpointing"),
    [
        ("SUNet++", 4, (2, 33, 32), False),
        ("SUNet++", 4, (1, 32, 35), True),
        ("MFP-Net, all on", 16, (2, 32, 35), False),
        ("SUNet++", 32, (1, 63, 66), True),
        ("UNet 3+", 32, (2, 17, 18), False),
    ],
)
def test_layer_fusion_in_training_preserves_gradients(name, width, shape, checkpointing):
    depth = 2 if width == 32 else 3
    network = build_randomized_network(
        NETWORKS[name], width=width, depth=depth, deep_supervision=True
    ).train()
    reference, stack = (
        copy_unfused(network),
        random_float64(shape[0], 2 * network.slices, *shape[1:]),
    )
    if name != "UNet 3+":  # It has no transposed convolution to compose.
        assert count_flops(network, stack) < count_flops(reference, stack)
    network.activation_checkpointing = checkpointing
    assert_exact(compute_gradients(network, stack), compute_gradients(reference, stack))
    assert_exact(network.state_dict(), reference.state_dict())


def test_composed_node_under_autocast_gives_close_gradients():
    network = build_randomized_network(SUNetPP, depth=2, deep_supervision=True).float().train()
    stack = torch.randn(1, 10, 23, 24)
    expected = compute_gradients(copy_unfused(network), stack)
    network.compute_types = get_compute_types("bfloat16")
    torch.testing.assert_close(compute_gradients(network, stack), expected, atol=0.02, rtol=0)


@pytest.fixture
def network():
    return build_randomized_network(MFPNet).float()


def predict_fixed_input(network):
    with torch.inference_mode():
        return network(torch.arange(2 * 12 * 9.0).cos().view(1, 2, 12, 9))


def get_first_norm(network):
    return network.encoder.units[0].convs.first.norm


def run_a_training_pass(network):
    network.train()(torch.randn(2, 2, 8, 8))
    network.eval()


@pytest.mark.parametrize("inference_tensors", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.load_state_dict(MFPNet(2, 3, width=4, depth=3).state_dict()),
        lambda network: get_first_norm(network).running_mean.neg_(),
        lambda network: get_first_norm(network).weight.data.mul_(2),
        lambda network: setattr(get_first_norm(network), "bias", nn.Parameter(torch.ones(4))),
        lambda network: setattr(network, "compute_types", get_compute_types("bfloat16")),
        lambda network: network.half().float(),
        lambda network: get_first_norm(network).train(),
        run_a_training_pass,
    ],
)
def test_fused_cache_is_invalidated_when_network_changes(network, change, inference_tensors):
    with torch.inference_mode(inference_tensors), torch.no_grad():
        network = deepcopy(network)
        before = predict_fixed_input(network)
        change(network)
        fresh = deepcopy(network)
    assert not torch.equal(predict_fixed_input(fresh), before)
    assert torch.equal(predict_fixed_input(network), predict_fixed_input(fresh))


def test_fused_cache_is_reused_and_not_serialized(network):
    keys, size = list(network.state_dict()), len(pickle.dumps(network))
    logits = predict_fixed_input(network)
    entry = network._fused_cache
    predict_fixed_input(network.eval())
    assert network._fused_cache is entry is not None
    assert list(network.state_dict()) == keys
    assert len(pickle.dumps(network)) == pytest.approx(size, rel=0.02)
    assert torch.equal(predict_fixed_input(pickle.loads(pickle.dumps(network))), logits)


@pytest.mark.parametrize("compiled", [False, True])
def test_forward_uses_the_fused_form_only_in_inference_mode(network, compiled):
    runner = torch.compile(network, backend="eager") if compiled else network
    with torch.no_grad():
        network(torch.zeros(1, 2, 4, 4))
    assert network._fused_cache is None
    logits = predict_fixed_input(runner)
    assert network._fused_cache is not None
    torch.testing.assert_close(predict_fixed_input(copy_unfused(network)), logits)
