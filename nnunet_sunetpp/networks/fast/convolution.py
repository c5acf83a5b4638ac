"""A convolution with fixed weights, by the fastest method for its device and type."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional


class Convolution:
    """Convolves the concatenation of channels-last parts, which are ``widths`` channels wide.

    ``step`` is both the stride and the dilation, and ``stride`` is a stride alone. The padding
    keeps the size at step 1.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        widths: Sequence[int] | None = None,
        step: int = 1,
        stride: int = 1,
    ) -> None:
        self.weights = [
            part.clone(memory_format=torch.channels_last)
            for part in weight.split(list(widths or [weight.shape[1]]), dim=1)
        ]
        self.bias = bias
        self.strides, self.dilations = [step * stride] * 2, [step] * 2
        self.padding = [step * (weight.shape[2] // 2)] * 2

    def __call__(self, *parts: Tensor, addend: Tensor | None = None, relu: bool = False) -> Tensor:
        """Convolve ``parts``, add ``addend``, which may be overwritten, and apply ``relu``."""
        *leading_pairs, last_pair = zip(parts, self.weights, strict=True)
        for part, weight in leading_pairs:
            addend = self._convolve_part(part, weight, None, addend, relu=False)
        return self._convolve_part(*last_pair, self.bias, addend, relu)

    def _convolve_part(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
        relu: bool,
    ) -> Tensor:
        if features.is_cpu and _can_use_onednn(features.dtype):
            # No packed weights: their layout suits one input size, and is very slow for others.
            arguments = (features, weight, bias, self.padding, self.strides, self.dilations, 1)
            if addend is None:
                activation = "relu" if relu else "none"
                return torch.ops.mkldnn._convolution_pointwise(*arguments, activation, [], "")
            return torch.ops.mkldnn._convolution_pointwise_.binary(
                addend, *arguments, "add", None, "relu" if relu else None, [], None
            )
        geometry = (self.strides, self.padding, self.dilations, 1)
        if relu and _can_fuse_with_cudnn(features):
            if addend is None:
                return torch.cudnn_convolution_relu(features, weight, bias, *geometry)
            return torch.cudnn_convolution_add_relu(features, weight, addend, 1, bias, *geometry)
        result = functional.conv2d(features, weight, bias, *geometry)
        if addend is not None:
            result = addend.add_(result)
        return result.relu_() if relu else result


def _can_fuse_with_cudnn(features: Tensor) -> bool:
    # A ROCm build reports the device type cuda and passes is_acceptable, but lacks these kernels.
    is_nvidia = torch.version.hip is None
    return (
        is_nvidia
        and features.dtype == torch.float16
        and torch.backends.cudnn.is_acceptable(features)
    )


@cache
def _can_use_onednn(dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32
