"""Exact layer fusion in training, and a fused network that is cached until the weights change."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.blocks import ConvBlock, DecoderNode
from nnunet_sunetpp.networks.fast.composition import (
    compose_layers,
    convolve_composed,
    get_layer_pair,
    is_composable,
)
from nnunet_sunetpp.networks.fast.folding import FoldedNetwork
from nnunet_sunetpp.networks.fast.matching import has_hooks, is_unmodified

# Each training step composes the weights, which breaks even at 4.5 pixels per channel. The
# threshold ignores the batch size and the device, so that a traced step matches the real one.
_MIN_COMPOSED_PIXELS_PER_CHANNEL = 16


def _sum_convolutions(block: ConvBlock, parts: Sequence[Tensor], total: Tensor | None) -> Tensor:
    """``total`` is the term of any further input channels."""
    conv, widths = block.conv, [part.shape[1] for part in parts]
    for part, weight in zip(parts, conv.weight[:, : sum(widths)].split(widths, 1), strict=True):
        term = functional.conv2d(part, weight, None, conv.stride, conv.padding, conv.dilation)
        total = term if total is None else total.add_(term)
    return functional.relu(block.norm(total), inplace=True)


def _run_summed_block(block: ConvBlock, *parts: Tensor) -> Tensor | None:
    """Sum convolutions over the parts, so that autograd saves no concatenated copy of them."""
    if len(parts) == 1 or not is_unmodified(block):
        return None
    return _sum_convolutions(block, parts, None)


def _run_composed_node(node: DecoderNode, below: Tensor, *skips: Tensor) -> Tensor | None:
    _, channels, height, width = below.shape
    is_large = height * width >= _MIN_COMPOSED_PIXELS_PER_CHANNEL * channels
    if not (node.training and is_large and is_composable(node) and is_unmodified(node)):
        return None
    pair = get_layer_pair(node, node.convs.first.conv.weight)
    total = convolve_composed(below, skips[0].shape[2:], pair, *compose_layers(*pair))
    return node.convs.second(_sum_convolutions(node.convs.first, skips, total))


def set_layer_fusion(network: nn.Module, enabled: bool) -> None:
    """A subclass of a block keeps its ``forward``, so only the exact types are fused."""
    for module in network.modules():
        if type(module) is ConvBlock:
            module.fused_forward = _run_summed_block if enabled else None
        elif type(module) is DecoderNode:
            module.fused_forward = _run_composed_node if enabled else None


class FusedLayersMixin(nn.Module):
    """For a module with an ``encoder`` and a ``decoder``. ``fast = False`` turns this off."""

    encoder: Any
    decoder: Any
    # The forward that FoldedNetwork reproduces, to detect a subclass that overrides it.
    standard_forward: Any
    _fused_cache: tuple[object, FoldedNetwork] | None = None

    @property
    def fast(self) -> bool:
        return self._fast

    @fast.setter
    def fast(self, fast: bool) -> None:
        self._fast = fast
        set_layer_fusion(self, fast)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles exclude the cached fused network."""
        return super().__getstate__() | {"_fused_cache": None}

    def train(self, mode: bool = True) -> Self:
        self._fused_cache = None if mode else self._fused_cache
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._fused_cache = None  # Moving the network off a GPU must free that GPU's memory.
        return super()._apply(*args, **kwargs)

    def can_use_fused_network(self) -> bool:
        if not self.fast or self.decoder.deep_supervision or torch.is_grad_enabled():
            return False
        if any(has_hooks(module) for module in self.modules() if module is not self):
            return False
        # Inference mode is checked last, since that call causes a graph break in torch.compile.
        return not any(m.training for m in self.modules()) and torch.is_inference_mode_enabled()

    def predict_fused(self, stack: Tensor) -> Tensor:
        """Run the cached fused network on ``stack``, in the dtype that autocast selects."""
        tensors = [t for t in (*self.parameters(), *self.buffers()) if t.is_floating_point()]
        dtype = tensors[0].dtype
        if torch.is_autocast_enabled(stack.device.type) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(stack.device.type)
        structure = [(id(module), type(module)) for module in self.modules()]
        key, cache_entry = (dtype, structure, _compute_fingerprint(tensors)), self._fused_cache
        if cache_entry is None or cache_entry[0] != key:
            cache_entry = self._fused_cache = None  # Free the old weights before allocating.
            fused = FoldedNetwork(self.encoder, self.decoder, dtype)
            cache_entry = self._fused_cache = key, fused
        return cache_entry[1](stack)


def _compute_fingerprint(tensors: list[Tensor]) -> object:
    """Return a cache key that changes when any of ``tensors`` changes.

    ``_version`` misses edits of inference tensors and through ``.data``, so a checksum is added:
    sums on the CPU, and on a GPU norms, which ``_foreach_norm`` computes in a few kernels.
    """
    versions = [(t.data_ptr(), None if t.is_inference() else t._version) for t in tensors]
    checksums = [t.sum() for t in tensors] if tensors[0].is_cpu else torch._foreach_norm(tensors)
    return versions, torch.stack(checksums).tolist()
