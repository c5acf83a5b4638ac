from itertools import product

import pytest
import torch
from torch import nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.explain import find_attention_gates
from nnunet_sunetpp.networks import MedT, R2UNet
from nnunet_sunetpp.networks.axial_attention import AxialAttention
from nnunet_sunetpp.networks.medt import merge_tiles, split_into_tiles
from nnunet_sunetpp.networks.r2unet import RecurrentLayer
from tests import running
from tests.networks.test_networks import count_parameters


def test_comparator_parameter_counts_match_the_manual():
    with torch.device("meta"):
        assert count_parameters(R2UNet(1, 1, width=16, depth=4)) == 1_046_162
        assert count_parameters(R2UNet(3, 1, width=64)) == 67_034_051
        assert count_parameters(MedT(3, 2)) == 1_388_210


def test_recurrent_layer_adds_its_input_at_every_step():
    layer, features = RecurrentLayer(3), torch.randn(2, 3, 5, 6)
    state = torch.zeros_like(features)
    for norm in layer.norms:
        state = norm(layer.feed_forward(features) + layer.recurrent(state)).relu()
    torch.testing.assert_close(layer(features), state)


def test_recurrent_layer_output_matches_in_eval_and_training_mode():
    layer, features = RecurrentLayer(4), torch.randn(8, 4, 32, 32)
    for norm in layer.norms:
        norm.momentum = 1.0
    in_training = layer(features)
    torch.testing.assert_close(layer.eval()(features), in_training, atol=2e-3, rtol=0)


@pytest.mark.parametrize("longest_row", [None, 7])
@torch.no_grad()
def test_axial_attention_matches_its_equation(longest_row):
    attention, features = AxialAttention(32, longest_row), torch.randn(1, 32, 2, 5)
    attention.norm = nn.Identity()
    gates, encodings = torch.tensor([0.0, 0, 1, 0]), torch.zeros(8, 13)
    if longest_row:
        gates, encodings = attention.gates.uniform_(0.5, 2), attention.encodings
    projected, expected = attention.projection(features).view(8, 8, 2, 5), torch.empty(8, 4, 2, 5)
    for head, row, i in product(range(8), range(2), range(5)):
        q, k, v = projected[head, :, row].split([2, 2, 4])
        r_q, r_k, r_v = encodings[:, 6 - i : 11 - i].split([2, 2, 4])
        affinity = q[:, i] @ k + gates[0] * q[:, i] @ r_q + gates[1] * (k * r_k).sum(0)
        expected[head, :, row, i] = (gates[2] * v + gates[3] * r_v) @ affinity.softmax(0)
    torch.testing.assert_close(attention(features), expected.view(1, 32, 2, 5))


def test_merge_tiles_inverts_split_into_tiles():
    images = torch.randn(2, 3, 8, 12)
    assert torch.equal(split_into_tiles(images)[16 + 4 + 2], images[1, :, 2:4, 6:9])
    assert torch.equal(merge_tiles(split_into_tiles(images)), images)


def test_medt_downsamples_large_input_and_returns_full_size_logits():
    network, input_shapes = MedT(1, 2, width=4, depth=2).eval(), []
    for branch in (network.encoder.whole, network.encoder.tiles):
        branch.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape))
    assert network(torch.zeros(1, 1, 256, 385)).shape == (1, 2, 256, 385)
    assert input_shapes == [(1, 1, 128, 128), (16, 1, 32, 32)]


@pytest.mark.parametrize("network_class", [R2UNet, MedT])
def test_comparator_estimates_memory_and_has_no_channel_attention(network_class):
    network = network_class(1, 2, width=6, depth=2)
    size_without_checkpointing = network.compute_conv_feature_map_size([200, 136])
    network.activation_checkpointing = True
    assert 0 < network.compute_conv_feature_map_size([200, 136]) < size_without_checkpointing
    assert find_attention_gates(network) == {}


def test_medt_trainer_raises_with_deep_supervision(organs, results):
    with pytest.raises(SunetppError, match="no deep supervision"):
        running.build_trainer(organs, "MedTTrainer", deep_supervision=True)
