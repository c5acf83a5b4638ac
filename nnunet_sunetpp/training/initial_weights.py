"""Initialises a network from a pretrained encoder or a trained model, adapting its layers."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_sunetpp.errors import SunetppError, summarize_error
from nnunet_sunetpp.networks.backbones import NO_BACKBONE, normalize_timm_name
from nnunet_sunetpp.networks.timm_backbone import TimmBackbone
from nnunet_sunetpp.settings import Settings, get_variable_name
from nnunet_sunetpp.storage.dataset_json import get_channel_names
from nnunet_sunetpp.storage.snapshot import Snapshot


def has_backbone(settings: Settings) -> bool:
    return (settings.encoder or NO_BACKBONE).lower() != NO_BACKBONE


def should_load_encoder_weights(settings: Settings) -> bool:
    return has_backbone(settings) and settings.encoder_pretrained is not False


def describe_encoder(settings: Settings) -> dict[str, str]:
    """Return the name and the licence of the pretrained weights, for reports and model cards."""
    import timm

    name = normalize_timm_name(str(settings.encoder))
    if settings.encoder_weights:
        return {"name": f"{name} from a file", "licence": "that of the file, which is not known"}
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # timm has the architecture, but not this tag.
        config = None
    if config is None or not config.has_weights:
        raise SunetppError(
            f"timm has no pretrained weights named {name}. Set the encoder to a name such as "
            f"resnet50.a1_in1k, or give a file of weights in "
            f"{get_variable_name('encoder_weights')}."
        )
    full_name = f"{config.architecture}.{config.tag}" if config.tag else name
    return {"name": full_name, "licence": config.license or "not stated"}


@cache
def read_encoder_weights(encoder: str, file: str | None) -> dict[str, Tensor]:
    """Return the RGB feature extractor's weights, from ``file`` or else from the hub."""
    import timm

    name, variable = normalize_timm_name(encoder), get_variable_name("encoder_weights")
    if file:
        if not (path := Path(file).expanduser()).is_file():
            raise SunetppError(f"{variable} names {path}, which is not a file.")
        try:
            with torch.random.fork_rng([]):
                expected = timm.create_model(name, features_only=True).state_dict()
            return _match_weights(timm.models.load_state_dict(str(path)), expected)
        except Exception as error:  # safetensors, pickle and torch raise different types.
            reason = summarize_error(error)
            raise SunetppError(f"{path} does not hold weights of {name}: {reason}") from error
    try:
        cached_path = _find_cached_weights(name)
        source: Any = {"file": cached_path, "custom_load": False} if cached_path else None
        with torch.random.fork_rng([]):
            return timm.create_model(name, True, None, source, features_only=True).state_dict()
    except Exception as error:  # The hub and its HTTP client raise many exception types.
        raise SunetppError(
            f"The pretrained weights {name} could not be downloaded: {summarize_error(error)} On a "
            f"computer with internet, download model.safetensors from "
            f"https://huggingface.co/timm/{name}, and set {variable} to that file. To train from "
            f"random weights instead, set {get_variable_name('encoder_pretrained')}=false."
        ) from error


def _match_weights(stored: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensor of ``stored`` for each key of ``expected``, or a ``ValueError`` naming a key.

    The keys of ``stored`` may share a prefix. Keys outside the feature layers, such as those of a
    classifier, are ignored.
    """

    def normalize_key(key: str) -> str:
        # timm's feature extractors rename stages.0 to stages_0, or wrap the model in an attribute.
        return key.removeprefix("body.").removeprefix("model.").replace(".", "_")

    stored_keys = {key.replace(".", "_"): key for key in stored}
    names = {key: normalize_key(key) for key in expected if not key.endswith("num_batches_tracked")}
    first_name = next(iter(names.values()))
    match_counts = {
        prefix: sum(prefix + name in stored_keys for name in names.values())
        for prefix in (
            "",
            *(k.removesuffix(first_name) for k in stored_keys if k.endswith(first_name)),
        )
    }
    prefix = max(match_counts, key=match_counts.__getitem__)
    weights = dict(expected)
    for key, name in names.items():
        if prefix + name not in stored_keys:
            raise ValueError(f"it lacks {key}. Its first key is {next(iter(stored), None)}.")
        weights[key] = stored[stored_keys[prefix + name]]
        if (shape := [*weights[key].shape]) != (expected_shape := [*expected[key].shape]):
            raise ValueError(f"{key} has the shape {shape}, expected {expected_shape}.")
    complete = [p for p, count in match_counts.items() if count == len(names)]
    if len(complete) > 1:
        listed = ", ".join(stored_keys[p + first_name][: len(p)] or "(none)" for p in complete)
        raise ValueError(f"it has one encoder under each of the prefixes {listed}")
    # A deeper model of the same family has every expected key, and more in the same stages.
    stages = tuple({f"{prefix}{normalize_key(key.partition('.')[0])}_" for key in expected})
    known_keys = {prefix + normalize_key(key) for key in expected}
    if surplus := [k for k in stored_keys if k.startswith(stages) and k not in known_keys]:
        raise ValueError(f"it has the unexpected key {stored_keys[min(surplus)]}.")
    return weights


def _find_cached_weights(name: str) -> str | None:
    """Return the cached file, if any. timm's check for updates can hang behind a firewall."""
    import timm
    from huggingface_hub import try_to_load_from_cache

    repository = getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None)
    path = repository and try_to_load_from_cache(repository, "model.safetensors")
    return path if isinstance(path, str) else None


def find_rgb_channels(snapshot: Snapshot) -> list[int]:
    """The indices of the red, green and blue channels. Empty unless the data set is in colour."""
    names = [name.lower() for name in get_channel_names(snapshot.dataset_json)]
    for colours in (("r", "g", "b"), ("red", "green", "blue")):
        if set(colours) <= set(names):
            return [names.index(colour) for colour in colours]
    # nnU-Net reads the channels of a colour image from one file, in the order RGB or RGBA.
    is_one_file = any(len(files.images) == 1 for files in snapshot.cases.values())
    is_colour = is_one_file or all(name.startswith("rgb") for name in names)
    return [0, 1, 2] if is_colour and len(names) in (3, 4) else []


def load_encoder(network: Any, settings: Settings, rgb_channels: Sequence[int] = ()) -> None:
    """Copy the pretrained weights. Without ``rgb_channels``, every modality is read as grey."""
    backbone = network.encoder.backbone
    layers = backbone.model if isinstance(backbone, TimmBackbone) else backbone
    source = read_encoder_weights(settings.encoder, settings.encoder_weights)
    for name, target in layers.state_dict().items():
        weight = source[name]
        # With three slices, the input layer has the RGB shape but must still be adapted.
        if (
            weight.shape != target.shape
            or target.data_ptr() == _get_first_conv_weight(layers).data_ptr()
        ):
            weight = adapt_input_weights(
                weight, network.input_channels, network.slices, rgb_channels
            )
        if weight.shape != target.shape:
            raise SunetppError(
                f"The pretrained layer {name} of {settings.encoder} cannot be adapted to "
                f"{network.input_channels * network.slices} input channels. Choose another encoder."
            )
        target.copy_(weight)


def adapt_input_weights(
    weight: Tensor, modalities: int, slices: int, rgb_channels: Sequence[int] = ()
) -> Tensor:
    """Adapt an input layer's ``weight``, so that it treats the middle slices as a grey image.

    With ``rgb_channels``, those three modalities keep the kernels of their colours instead.

    >>> adapt_input_weights(torch.ones(1, 3, 1, 1), modalities=2, slices=3).flatten().tolist()
    [0.0, 1.5, 0.0, 0.0, 1.5, 0.0]
    """
    adapted = weight.new_zeros(len(weight), modalities * slices, *weight.shape[2:])
    middle = adapted[:, slices // 2 :: slices]
    if rgb_channels and weight.shape[1] == len(rgb_channels):
        middle[:, list(rgb_channels)] = weight
    else:
        middle[:] = weight.sum(1, keepdim=True) / modalities
    return adapted


@torch.no_grad()
def zero_neighbour_slice_weights(network: nn.Module, slices: int) -> None:
    """Zero the input weights of all but the middle slice, and preserve the output variance."""
    encoder = network.get_submodule("encoder")
    by_slice = _get_first_conv_weight(getattr(encoder, "backbone", encoder)).unflatten(
        1, (-1, slices)
    )
    middle = by_slice[:, :, slices // 2] * slices**0.5
    by_slice.zero_()[:, :, slices // 2] = middle


def _get_first_conv_weight(layers: nn.Module) -> Tensor:
    return next(weight for weight in layers.parameters() if weight.ndim > 3)


_HEAD_KEY = "seg_layers."


def find_incompatible_layer(
    source: Mapping[str, Tensor],
    target: Mapping[str, Tensor],
    input_channel_counts: Collection[int],
) -> str:
    """Return the first key of ``target`` that ``source`` cannot fill, or an empty string.

    A layer whose channel count is in ``input_channel_counts`` may be an input layer, which can be
    adapted.
    """
    for name, tensor in target.items():
        if _HEAD_KEY not in name and not (
            name in source and _is_compatible(source[name], tensor, input_channel_counts)
        ):
            return name
    return ""


def transfer_weights(
    source: Mapping[str, Tensor],
    target: Mapping[str, Tensor],
    modalities: int,
    same_labels: bool,
) -> dict[str, Tensor]:
    """Return ``target`` with the weights of ``source``. Copy the heads only if ``same_labels``."""
    first_layer = next(tensor for tensor in target.values() if tensor.ndim > 3)
    if layer := find_incompatible_layer(source, target, (modalities, first_layer.shape[1])):
        raise SunetppError(f"The pretrained weights lack {layer}, or it has another shape.")
    state = dict(target)
    for name, tensor in target.items():
        is_same = name in source and source[name].shape == tensor.shape
        if _HEAD_KEY not in name:
            state[name] = source[name]
            if not is_same:  # An input layer for the full stack, or for the middle slices
                state[name] = adapt_input_weights(
                    source[name], modalities, tensor.shape[1] // modalities
                )
        elif is_same and same_labels:
            state[name] = source[name]
    return state


def _is_compatible(source: Tensor, target: Tensor, input_channel_counts: Collection[int]) -> bool:
    if source.shape == target.shape:
        return True
    is_input_layer = source.ndim == target.ndim > 3 and target.shape[1] in input_channel_counts
    return is_input_layer and source[:, 0].shape == target[:, 0].shape
