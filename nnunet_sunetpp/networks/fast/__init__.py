"""Inference optimisations that leave a network's function unchanged."""

from copy import deepcopy
from itertools import filterfalse

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.fast.convolution import Convolution
from nnunet_sunetpp.networks.fast.folding import FoldedNetwork
from nnunet_sunetpp.networks.fast.fusion import FusedLayersMixin
from nnunet_sunetpp.networks.fast.matching import has_hooks


def fast_form(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """An inference-only copy of ``network`` in eval mode, which computes in ``dtype``.

    It maps a batch to the main head's logits, in float32 unless ``dtype`` is float64. It has its
    own weights, so ``network`` can go on to load another fold. It cannot move to another device.

    >>> from nnunet_sunetpp.networks import MFPNet
    >>> fast_form(MFPNet(1, 6).eval(), torch.float32)(torch.zeros(2, 1, 50, 35)).shape
    torch.Size([2, 6, 50, 35])
    """
    if (
        isinstance(network, FusedLayersMixin)
        and network.forward == network.standard_forward
        and not has_hooks(network)
    ):
        return FoldedNetwork(network.encoder, network.decoder, dtype)
    return _AutocastNetwork(network, dtype)


class _AutocastNetwork(nn.Module):
    """Any network under autocast. On the CPU, a 2D one also gets faster channels-last layers."""

    @torch.no_grad()
    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.output_dtype = torch.promote_types(dtype, torch.float32)
        replacements: dict[int, nn.Module] = {}
        is_cpu = all(parameter.is_cpu for parameter in network.parameters())
        if is_cpu and not isinstance(network, FusedLayersMixin):
            for layer in filterfalse(has_hooks, network.modules()):
                if type(layer) is nn.Conv2d and _is_plain_3x3_conv(layer):
                    replacements[id(layer)] = _Conv(layer, dtype)
                elif type(layer) is nn.InstanceNorm2d and not layer.track_running_stats:
                    replacements[id(layer)] = _InstanceNorm(layer)
        self.network = deepcopy(network, replacements).to(self.output_dtype).eval()

    @torch.no_grad()
    def forward(self, batch: Tensor) -> Tensor:
        with torch.autocast(batch.device.type, self.dtype, enabled=self.dtype != self.output_dtype):
            outputs = self.network(batch.to(self.output_dtype))
        logits = outputs if isinstance(outputs, Tensor) else outputs[0]
        return logits.to(self.output_dtype).contiguous()


def _is_plain_3x3_conv(conv: nn.Conv2d) -> bool:
    shape = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    return shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.padding_mode == "zeros"


class _Conv(nn.Module):
    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__()
        bias = conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias
        self.conv = Convolution(conv.weight.to(dtype), bias.to(dtype, copy=True))

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(features.to(self.conv.bias.dtype, memory_format=torch.channels_last))


class _InstanceNorm(nn.Module):
    """As a group norm with one channel a group, which has a channels-last kernel."""

    def __init__(self, norm: nn.InstanceNorm2d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = deepcopy(norm.weight), deepcopy(norm.bias), norm.eps

    def forward(self, features: Tensor) -> Tensor:
        if features.dtype == torch.float32:
            # That kernel takes mean(x²) − mean(x)², which loses precision unless x is centred.
            features = features - features.mean((2, 3), keepdim=True)
        return functional.group_norm(features, features.shape[1], self.weight, self.bias, self.eps)
