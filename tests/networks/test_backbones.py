"""Encoders from timm, with random weights."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.networks import SUNetPP
from nnunet_sunetpp.networks.fast import fast_form
from nnunet_sunetpp.settings import Settings
from nnunet_sunetpp.training import initial_weights
from nnunet_sunetpp.training.initial_weights import transfer_weights
from tests import running


def build_network(encoder, **options):
    defaults = {"slices": 1, "width": 4, "depth": 4, "nested": False, "upsampling": "nearest"}
    return SUNetPP(2, 3, encoder=encoder, **defaults | options)


@pytest.mark.parametrize("encoder", ["test_efficientnet", "resnetblur18", "regnetx_002"])
def test_timm_encoder_trains_converts_to_sync_batch_norm_and_loads_on_meta(encoder):
    network, stack = build_network(encoder), torch.randn(2, 2, 21, 34)
    network(stack).square().mean().backward()
    assert all(weight.grad is not None for weight in network.encoder.parameters())
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(deepcopy(network.eval()))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in converted.modules())
    with torch.device("meta"):
        loaded = build_network(encoder)
    loaded.load_state_dict(converted.state_dict(), assign=True)
    with torch.no_grad():
        expected = network(stack)
        torch.testing.assert_close(converted(stack), expected)
        torch.testing.assert_close(fast_form(loaded.eval(), torch.float32)(stack), expected)


@pytest.mark.parametrize("encoder", ["maxvit_pico_rw_256", "inception_v3"])
def test_timm_encoder_with_input_size_constraint_raises_value_error(encoder, organs, results):
    options = {"encoder": encoder, "encoder_pretrained": False, "depth": 4}
    assert build_network(encoder).encoder.backbone.size_error
    with pytest.raises(SunetppError, match=f"encoder {encoder} does not take every input size"):
        running.build_trainer(organs, "SUNetPPTunedTrainer", **options)


def test_checkpoint_with_the_unused_efficientnet_stages_loads_with_its_optimizer_state():
    stored, network = build_network("test_efficientnet"), build_network("test_efficientnet")
    stored.encoder.backbone.model = timm.create_model(
        "test_efficientnet", features_only=True, in_chans=2, out_indices=(0, 1, 2)
    )
    assert len(stored.state_dict()) > len(network.state_dict())
    stored_optimizer, optimizer = (torch.optim.AdamW(n.parameters()) for n in (stored, network))
    stored(stack := torch.randn(2, 2, 16, 16)).square().mean().backward()
    stored_optimizer.step()
    network.load_state_dict(stored.state_dict())
    network.encoder.backbone.accept_unpruned_state(optimizer)
    optimizer.load_state_dict(stored_optimizer.state_dict())
    torch.testing.assert_close(network.eval()(stack), stored.eval()(stack))
    for name, weight in network.named_parameters():
        stored_name = name.replace(".norm.", ".") if "backbone" in name else name
        expected = stored_optimizer.state[stored.get_parameter(stored_name)]
        torch.testing.assert_close(optimizer.state[weight], expected)


@pytest.mark.parametrize(
    ("encoder", "prefix", "features_only"),
    [
        ("resnet18", "backbone.", False),
        ("test_convnext", "", True),
        ("test_convnext", "module.encoder.", False),
        ("test_efficientnet", "model.", False),
    ],
)
def test_load_encoder_loads_every_tensor_of_a_file(tmp_path, encoder, prefix, features_only):
    source = timm.create_model(encoder, features_only=features_only).state_dict()
    source = {prefix + name: torch.full_like(tensor, 7) for name, tensor in source.items()}
    save_file(source, path := tmp_path / "weights.safetensors")
    network = build_network(encoder)
    initial_weights.load_encoder(network, Settings(encoder=encoder, encoder_weights=str(path)))
    assert all((weight >= 7).all() for weight in network.encoder.backbone.parameters())


@pytest.mark.parametrize(
    ("architecture", "edit", "message"),
    [
        ("test_convnext", dict, "lacks conv1.weight"),
        ("resnet34", dict, "layer1.2.bn1.bias"),
        ("resnet18", lambda s: {k: s[k] for k in s if k != "bn1.bias"}, "lacks bn1.bias"),
        ("resnet18", lambda s: s | {"conv1.weight": torch.ones(64, 1, 7, 7)}, "conv1.weight has"),
        ("resnet18", lambda s: {p + k: s[k] for k in s for p in ("a.", "b.")}, "prefixes a., b."),
    ],
)
def test_encoder_weights_error_names_the_mismatched_key(tmp_path, architecture, edit, message):
    torch.save(edit(timm.create_model(architecture).state_dict()), path := tmp_path / "weights.pth")
    with pytest.raises(SunetppError, match=message):
        initial_weights.read_encoder_weights("resnet18", str(path))


@pytest.mark.parametrize(
    ("names", "file_count", "expected"),
    [
        (["B", "G", "R"], 3, [2, 1, 0]),
        (["rgb_to_0_1"] * 3, 3, [0, 1, 2]),
        (["a", "b", "c", "alpha"], 1, [0, 1, 2]),
        (["T1", "T2", "FLAIR"], 3, []),
        (["CT"], 1, []),
    ],
)
def test_find_rgb_channels_reads_the_names_and_the_file_count(names, file_count, expected):
    cases = {"case": SimpleNamespace(images=["image"] * file_count)}
    snapshot = SimpleNamespace(dataset_json={"channel_names": dict(enumerate(names))}, cases=cases)
    assert initial_weights.find_rgb_channels(snapshot) == expected


@pytest.mark.parametrize("slices", [1, 3])
def test_load_encoder_gives_rgb_channels_the_features_of_the_colour_image(tmp_path, slices):
    original = timm.create_model("resnet18", features_only=True).eval()
    save_file(original.state_dict(), path := tmp_path / "weights.safetensors")
    network = SUNetPP(3, 2, encoder="resnet18", slices=slices, width=4, depth=3).eval()
    settings = Settings(encoder="resnet18", encoder_weights=str(path))
    initial_weights.load_encoder(network, settings, rgb_channels=[2, 1, 0])
    stack = torch.randn(1, 3, slices, 16, 16)
    expected = original(stack[:, [2, 1, 0], slices // 2])[:2]
    actual = network.encoder.backbone(stack.flatten(1, 2))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_transfer_weights_raises_when_source_lacks_a_target_layer():
    target = build_network("none").state_dict()
    source = {f"module.{name}": tensor for name, tensor in target.items()}
    with pytest.raises(SunetppError, match=r"encoder\.units\.0"):
        transfer_weights(source, target, modalities=2, same_labels=True)
