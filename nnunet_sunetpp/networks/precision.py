"""Which floating-point type a device computes in."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

from nnunet_sunetpp.settings import Precision


def has_native_bfloat16() -> bool:
    """True only for native instructions: emulated bfloat16 is slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def get_compute_types(precision: Precision) -> dict[str, torch.dtype]:
    """Return the dtype for each device type. ``auto`` is nnU-Net's float16 on CUDA."""
    if precision == "auto":
        cpu_type = torch.bfloat16 if has_native_bfloat16() else torch.float32
        return {"cuda": torch.float16, "cpu": cpu_type}
    return dict.fromkeys(("cuda", "cpu"), getattr(torch, precision))


def autocast_to(types: Mapping[str, torch.dtype], device: torch.device) -> AbstractContextManager:
    """Autocast to the device's entry in ``types``. Without an entry, autocast is unchanged."""
    if device.type not in types:
        return nullcontext()
    if types[device.type] == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, types[device.type])
