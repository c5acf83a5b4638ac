"""A training step of each network."""

import statistics
import time

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import nn

from benchmarks.speed.environment import BenchmarkEnvironment
from nnunet_sunetpp.networks import MFPNet, SUNetPP
from nnunet_sunetpp.networks.memory import estimate_peak_elements
from nnunet_sunetpp.networks.precision import autocast_to, get_compute_types
from nnunet_sunetpp.utils.allocator import reuse_freed_memory

from .timing import Cost, Table

PATCH = (512, 512)


def build_networks() -> dict[str, nn.Module]:
    # What nnU-Net plans for 512×512 slices.
    nnunet_network = PlainConvUNet(
        *(1, 8, [32, 64, 128, 256, 512, 512, 512, 512], nn.Conv2d, 3, [1] + [2] * 7, 2, 2, 2),
        *(True, nn.InstanceNorm2d, {"affine": True}, None, None, nn.LeakyReLU),
        nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    )
    unfused, fused, checkpointed = (SUNetPP(1, 2, deep_supervision=True) for _ in range(3))
    unfused.fast, unfused.compute_types = False, {"cpu": torch.float32}
    checkpointed.activation_checkpointing = True
    return {
        "SUNet++ as defined": unfused,
        "SUNet++": fused,
        "SUNet++, checkpointed": checkpointed,
        "nnU-Net 2D": nnunet_network,
        "MFP-Net": MFPNet(1, 2, deep_supervision=True),
    }


def measure_step_seconds(network: nn.Module, batch: torch.Tensor) -> float:
    started = time.perf_counter()
    with autocast_to(get_compute_types("auto"), batch.device):
        loss = sum(output.float().mean() for output in network(batch))
    loss.backward()
    if batch.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def measure_training_step(environment: BenchmarkEnvironment) -> None:
    """On a CPU, memory is that of the activations in float32, traced and not measured."""
    on_gpu = environment.device == "cuda"
    batch_size = 12 if on_gpu else 1
    table = Table(f"A training step on {batch_size} × 512×512")
    for name, network in build_networks().items():
        channels = getattr(network, "slices", 1)
        traced = estimate_peak_elements(network, channels, PATCH) * 4
        batch = torch.randn(batch_size, channels, *PATCH, device=environment.device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        _, *seconds = (
            measure_step_seconds(network.to(environment.device), batch) for _ in range(4)
        )
        memory = torch.cuda.max_memory_allocated() if on_gpu else traced
        table.add(name, Cost(statistics.median(seconds), memory / 2**30))
        network.cpu()
        reuse_freed_memory(
            include_large_blocks=True
        )  # As our trainers do, so not for the reference
