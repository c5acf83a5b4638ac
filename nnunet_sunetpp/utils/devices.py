"""Chooses the device to compute on."""

import torch

from nnunet_sunetpp.errors import SunetppError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Validate ``name``. ``None`` selects CUDA if it is available, and otherwise the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise SunetppError(f"--device takes cpu, cuda, cuda:N or mps, not {name!r}.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SunetppError(
            f"PyTorch cannot find the device {device}. Add --device cpu to use the CPU, or run "
            "sunetpp doctor to learn why."
        )
    return device
