"""Translates settings into the ``architecture`` entry of nnU-Net's plans."""

import inspect
from collections.abc import Mapping
from typing import Any

from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.networks.base import SliceNetwork
from nnunet_sunetpp.networks.precision import get_compute_types
from nnunet_sunetpp.settings import Settings, drop_none_values

# Stored plans hold the import path of a network, so it is permanent.
NETWORK_PACKAGE = "nnunet_sunetpp.networks"
# An entry with this key does not describe the network, since the trainer builds its own.
BUILT_BY_TRAINER = "built_by_trainer"
# The configuration key for the name and the licence of the pretrained encoder weights.
PRETRAINED_ENCODER = "pretrained_encoder"


def get_import_path(network: type[SliceNetwork]) -> str:
    return f"{NETWORK_PACKAGE}.{network.__name__}"


def get_network_defaults(network: type[SliceNetwork]) -> dict[str, Any]:
    """Return the architecture settings of ``network``, with their default values."""
    recipe_options = {"deep_supervision", "zero_background_logit"}
    return {
        name: parameter.default
        for name, parameter in inspect.signature(network).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in recipe_options
    }


def build_architecture_entry(
    network: type[SliceNetwork], settings: Settings, **recipe_options: bool
) -> dict[str, Any]:
    setting_values = {name: getattr(settings, name) for name in get_network_defaults(network)}
    arguments = get_network_defaults(network) | drop_none_values(setting_values)
    return {
        "network_class_name": get_import_path(network),
        "arch_kwargs": arguments | recipe_options,
        "_kw_requires_import": [],
    }


def build_planned_network(
    architecture: Mapping[str, Any],
    modalities: int,
    slices: int,
    heads: int,
    deep_supervision: bool = False,
    initialize_weights: bool = False,
) -> nn.Module:
    """Build the network that the plans entry ``architecture`` describes."""
    name = architecture["network_class_name"]
    channels = modalities if name.startswith(NETWORK_PACKAGE) else modalities * slices
    arguments = (architecture["arch_kwargs"], architecture["_kw_requires_import"], channels, heads)
    try:
        return get_network_from_plans(name, *arguments, initialize_weights, deep_supervision)
    except ValueError as error:
        raise SunetppError(
            f"Cannot build {name.rpartition('.')[2]}: {error} Change the SUNETPP_ variable of that "
            f'name, or the entry under "sunetpp" in the plans.'
        ) from error


def build_training_network(
    configuration: ConfigurationManager, modalities: int, heads: int, deep_supervision: bool
) -> nn.Module:
    entry = configuration.configuration
    settings = Settings.from_configuration(entry)
    sizes = (modalities, settings.slices, heads)
    network: Any = build_planned_network(entry["architecture"], *sizes, deep_supervision, True)
    if is_slice_network := isinstance(network, SliceNetwork):
        network.compute_types = get_compute_types(settings.precision)
    if not settings.deep_supervision:
        # Distributed training rejects parameters that get no gradient.
        layers = network.decoder.seg_layers
        (layers[1:] if is_slice_network else layers[:-1]).requires_grad_(False)
    return network
