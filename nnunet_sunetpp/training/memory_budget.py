"""Decides whether a batch needs activation checkpointing to fit."""

from collections.abc import Callable

import torch

from nnunet_sunetpp.networks.base import SliceNetwork
from nnunet_sunetpp.networks.memory import FEATURE_MAP_VALUES_PER_GB
from nnunet_sunetpp.networks.precision import get_compute_types
from nnunet_sunetpp.settings import Settings
from nnunet_sunetpp.training.distributed import ProcessGroup

DEFAULT_GPU_MEMORY_GB = 8.0


def should_checkpoint_activations(
    build_network: Callable[[], SliceNetwork],
    batch_size: int,
    patch_size: list[int],
    settings: Settings,
    group: ProcessGroup,
) -> bool:
    """Return the setting, or else whether the batch would not fit on some rank."""
    if (is_needed := settings.activation_checkpointing) is None:
        # Synchronised batch norm cannot be traced off the GPU, so another network is built.
        with torch.device("meta"):
            network = build_network()
        dtype = get_compute_types(settings.precision).get(group.device.type)
        memory_gb = get_memory_budget_gb(settings.gpu_memory_gb, group.device, dtype)
        is_needed = batch_size > estimate_max_batch_size(network, patch_size, memory_gb)
    # Recomputation repeats batch norm's collectives, so all ranks must agree.
    return group.is_set_on_any_rank(is_needed)


def estimate_max_batch_size(
    network: SliceNetwork, patch_size: list[int], memory_gb: float, checkpointing: bool = False
) -> int:
    """Use the memory model of nnU-Net's planner, which assumes half precision."""
    original, network.activation_checkpointing = network.activation_checkpointing, checkpointing
    values_per_sample = network.compute_conv_feature_map_size(patch_size)
    network.activation_checkpointing = original
    return int(FEATURE_MAP_VALUES_PER_GB * memory_gb // values_per_sample)


def get_memory_budget_gb(
    planned_gb: float | None, device: torch.device, dtype: torch.dtype | None
) -> float:
    """Return ``planned_gb``, but at most the free GPU memory. Stock plans record no target."""
    if device.type != "cuda":
        return planned_gb or DEFAULT_GPU_MEMORY_GB
    # The planner's estimate includes CUDA's overhead and the weights, which are already allocated.
    free_gb = torch.cuda.mem_get_info(device)[0] / 2**30 + 0.75
    return min(free_gb, planned_gb or free_gb) / (2 if dtype == torch.float32 else 1)
