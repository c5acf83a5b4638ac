from copy import deepcopy
from functools import cache, partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nnunet_sunetpp.networks import MedT, MFPNet, R2UNet, SUNetPP, UNet3Plus
from nnunet_sunetpp.networks.blocks import ConvBlock, EncoderUnit
from nnunet_sunetpp.networks.precision import get_compute_types
from tests.markers import mark_slow

PLAIN = {"slices": 1, "residual": False, "squeeze_excitation": False, "upsampling": "bilinear"}
NETWORKS = {
    "SUNet++": SUNetPP,
    "UNet++": partial(SUNetPP, **PLAIN),
    "U-Net": partial(SUNetPP, **PLAIN, nested=False),
    "U-Net-Add": partial(SUNetPP, **PLAIN, nested=False, skips="add"),
    "nested sums": partial(SUNetPP, skips="add"),
    "UNet 3+": UNet3Plus,
    "R2U-Net": R2UNet,
    "MedT": MedT,
    "MFP-Net2": MFPNet,
    "MFP-Net1": partial(MFPNet, variant=1),
    "MFP-Net, all on": partial(
        MFPNet,
        slices=3,
        residual=True,
        squeeze_excitation=True,
        upsampling="learned",
        skips="concat",
    ),
}


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def compute_gradients(network, stack):
    sum(output.square().mean() for output in network(stack)).backward()
    return {name: parameter.grad for name, parameter in network.named_parameters()}


@pytest.fixture(params=NETWORKS)
def network(request):
    torch.manual_seed(0)
    return NETWORKS[request.param](2, 3, width=4, deep_supervision=True).double()


@pytest.fixture
def stack(network):
    return torch.randn(2, 2 * network.slices, 21, 34, dtype=torch.float64)


def test_sunetpp_node_widths_match_table_1():
    network, captured = SUNetPP(1, 4), {}
    for name, node in network.decoder.nodes.items():
        node.convs.register_forward_hook(
            lambda _, parts, output, name=name: captured.update(
                {name: (sum(part.shape[1] for part in parts), *output.shape[1:3])}
            )
        )
    network(torch.zeros(1, 5, 32, 32))
    rows = [(96, 128, 160, 192), (192, 256, 320), (384, 512), (768,)]
    assert captured == {
        f"{row}_{column}": (inputs, 32 << row, 32 >> row)
        for row, widths in enumerate(rows)
        for column, inputs in enumerate(widths, 1)
    }


def test_sunetpp_parameter_size_is_within_one_percent_of_paper():
    assert count_parameters(SUNetPP(1, 4)) * 4 / 2**20 == pytest.approx(69.39, rel=0.01)


@pytest.mark.parametrize("depth", [4, 5])
def test_mfpnet_variants_have_fewer_parameters_than_unet16(depth):
    unet16 = NETWORKS["U-Net"](1, 6, width=16, depth=depth)
    second, first = (MFPNet(1, 6, variant=variant, depth=depth) for variant in (2, 1))
    assert count_parameters(second) < count_parameters(first) < count_parameters(unet16)


def test_unet3plus_parameter_count_matches_paper_at_width_64():
    with torch.device("meta"):
        assert count_parameters(UNet3Plus(3, 1, width=64)) == pytest.approx(26.97e6, rel=0.001)


def test_reuse_branch_widths_and_strides_follow_the_scale_ratio():
    reuse = MFPNet(1, 6).decoder.reuse
    convs = {level: [b.conv for b in branches.branches] for level, branches in reuse.items()}
    widths = {level: [conv.out_channels for conv in row] for level, row in convs.items()}
    assert widths == {"0": [8], "1": [4, 12], "2": [4, 8, 20], "3": [4, 8, 16, 36]}
    assert [(c.stride[0], c.dilation[0]) for c in convs["3"]] == [(8, 8), (4, 4), (2, 2), (1, 1)]
    assert list(MFPNet(1, 6, variant=1).decoder.reuse) == ["3"]


def test_encoder_unit_matches_equations_1_to_10():
    unit, features = EncoderUnit(3, 8, False, residual=True, se_ratio=4), torch.randn(2, 3, 6, 6)
    x1 = unit.projection[1](unit.projection[0](features))
    x3 = x1
    for block in (unit.convs.first, unit.convs.second):
        x3 = block.norm(block.conv(x3)).relu()
    w1, w2 = unit.attention.gate[0].weight, unit.attention.gate[2].weight
    weights = (((x1 + x3).mean((2, 3)) @ w1.T).relu() @ w2.T).sigmoid()
    assert w1.shape == (2, 8)
    torch.testing.assert_close(unit(features), (x1 + x3) * weights[..., None, None])


def test_convolving_parts_equals_convolving_their_concatenation():
    block, concatenated = ConvBlock(9, 4).double(), torch.randn(2, 9, 7, 5, dtype=torch.float64)
    torch.testing.assert_close(block(*concatenated.split([2, 3, 4], 1)), block(concatenated))


@cache
def get_untrained_network(name):
    return NETWORKS[name](1, 2, width=4).eval().requires_grad_(False)


@pytest.mark.parametrize("name", NETWORKS)
@given(rows=st.integers(1, 40), columns=st.integers(1, 40))
def test_forward_preserves_any_slice_size(name, rows, columns):
    network = get_untrained_network(name)
    assert network(torch.zeros(1, network.slices, rows, columns)).shape == (1, 2, rows, columns)


def test_deep_supervision_halves_each_output_and_can_be_switched_off(network, stack):
    outputs = network.eval()(stack)
    assert [o.shape[2:] for o in outputs] == [(21, 34), (11, 17), (6, 9)][: len(outputs)]
    assert (len(outputs) == 1) == isinstance(network, MedT)
    network.decoder.deep_supervision = False
    torch.testing.assert_close(network(stack), outputs[0])


def test_backward_gives_every_parameter_a_gradient(network, stack):
    assert [name for name, grad in compute_gradients(network, stack).items() if grad is None] == []


def test_activation_checkpointing_changes_neither_gradients_nor_statistics(network, stack):
    recomputing = deepcopy(network)
    recomputing.activation_checkpointing = True
    torch.testing.assert_close(
        compute_gradients(recomputing, stack), compute_gradients(network, stack)
    )
    torch.testing.assert_close(recomputing.state_dict(), network.state_dict())


@pytest.mark.parametrize("network_class", [MFPNet, *mark_slow(SUNetPP, UNet3Plus, R2UNet, MedT)])
def test_compile_with_checkpointing_gives_one_graph_and_updates_statistics_once(network_class):
    network = network_class(
        1, 2, width=4, depth=2 if network_class in (R2UNet, MedT) else 3, deep_supervision=True
    )
    network.compute_types = get_compute_types("float32")
    checkpointed, stack = deepcopy(network), torch.randn(2, network.slices, 14, 12)
    checkpointed.activation_checkpointing = True
    torch.compiler.reset()  # After another network, torch would compile with dynamic shapes.
    compute_gradients(torch.compile(checkpointed, backend="aot_eager", fullgraph=True), stack)
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in checkpointed.named_parameters()},
        compute_gradients(network, stack),
    )
    torch.testing.assert_close(checkpointed.state_dict(), network.state_dict())


def test_argmax_with_zero_background_logit_equals_sigmoid_threshold():
    logits = SUNetPP(1, 2, width=4, zero_background_logit=True)(torch.randn(2, 5, 32, 32))
    assert logits.shape[1] == 2
    assert not logits[:, 0].any()
    assert torch.equal(logits.argmax(1) == 1, logits[:, 1].sigmoid() > 0.5)


def test_untrained_network_predicts_high_background_probability(network, stack):
    background = network(stack)[0].softmax(1)[:, 0].mean()
    assert 0.9 < background < 0.99


def test_forward_in_bfloat16_returns_float32_logits():
    network, stack, captured = SUNetPP(1, 2, width=4).eval(), torch.randn(1, 5, 16, 16), []
    exact = network(stack)
    network.compute_types = get_compute_types("bfloat16")
    network.encoder.register_forward_hook(lambda _, inputs, levels: captured.extend(levels))
    torch.testing.assert_close(network(stack), exact, atol=0.02, rtol=0)
    assert captured[0].dtype == torch.bfloat16
    assert captured[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("network_class", "expected"),
    [
        (SUNetPP, [0.80378435219, 0.18610813668]),
        (MFPNet, [0.74789679451, 0.19622416740]),
        (R2UNet, [0.15033629390, 0.66816780608]),
        (MedT, [0.24591803021, 1.45888204205]),
    ],
)
def test_forward_with_fixed_weights_matches_pinned_logits(network_class, expected):
    """If this fails, users' checkpoints have stopped loading, or predict something else."""
    network = network_class(1, 2, width=4).double().eval()
    for name, tensor in network.state_dict().items():
        phase = sum(name.encode()) + torch.arange(tensor.numel(), dtype=torch.float64)
        wave = phase.sin().reshape(tensor.shape)
        tensor.copy_(wave / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 1 + wave / 2)
    stack = torch.arange(network.slices * 21 * 18.0).double().cos().reshape(1, -1, 21, 18)
    logits = network(stack)
    assert [logits.mean().item(), logits.std().item()] == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"slices": 4}, "odd"), ({"skips": "cat"}, "concat"), ({"depth": 1}, "depth")],
)
def test_sunetpp_raises_value_error_for_invalid_option(options, message):
    with pytest.raises(ValueError, match=message):
        SUNetPP(1, 2, **options)


def test_forward_raises_value_error_for_unstacked_input():
    with pytest.raises(ValueError, match="1 modalities × 5 slices"):
        SUNetPP(1, 2, width=4)(torch.zeros(1, 1, 16, 16))


def test_ablation_options_remove_their_layer_types():
    def collect_layer_types(**options):
        return {type(module) for module in SUNetPP(1, 2, width=4, **options).modules()}

    assert collect_layer_types() - collect_layer_types(upsampling="bilinear") == {
        nn.ConvTranspose2d
    }
    assert nn.Linear in collect_layer_types() - collect_layer_types(squeeze_excitation=False)
