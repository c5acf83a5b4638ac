"""Determines which modules layer fusion may replace without discarding a user's code."""

from torch import nn

_LAYER_TYPES = frozenset(
    {nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.Sequential}
    | {nn.Linear, nn.ReLU, nn.Sigmoid}
)
_OPTIONAL_LAYERS = ("attention", "upsample.conv")


def has_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` runs a hook, or a ``forward`` assigned to the instance."""
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    backward_hooks = module._backward_hooks or module._backward_pre_hooks
    return bool(forward_hooks or backward_hooks) or "forward" in module.__dict__


def is_builtin(module: nn.Module) -> bool:
    """Whether torch or this package defines the exact type of ``module``."""
    return type(module).__module__.startswith(("torch.nn.modules.", "nnunet_sunetpp.networks."))


def is_unmodified(block: nn.Module) -> bool:
    """Whether ``block`` consists of the exact types that this package builds, without hooks."""
    return all(_is_standard(name, layer) for name, layer in block.named_modules())


def _is_standard(name: str, layer: nn.Module) -> bool:
    if type(layer) is nn.Identity:
        is_known = name.endswith(_OPTIONAL_LAYERS)
    else:
        is_package_type = type(layer).__module__.startswith("nnunet_sunetpp.networks.")
        is_known = is_package_type or type(layer) in _LAYER_TYPES
    return is_known and not has_hooks(layer)
