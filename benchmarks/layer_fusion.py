"""Times SUNet++ with each layer fusion disabled in turn, on one core.

    python benchmarks/layer_fusion.py [float32|bfloat16]

To limit a newer processor to AVX2, set ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2
MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from unittest.mock import patch

import torch

from nnunet_sunetpp.networks import SUNetPP
from nnunet_sunetpp.networks.fast import convolution, fast_form, folding, fusion
from nnunet_sunetpp.networks.precision import get_compute_types
from nnunet_sunetpp.utils.allocator import reuse_freed_memory

EDGE = 256


def is_never_supported(*_: object) -> bool:
    return False


def measure_min_seconds(function: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times[1:])


def measure_prediction(network: SUNetPP, dtype: torch.dtype) -> float:
    model, stack = network.eval(), torch.randn(1, 5, EDGE, EDGE)
    if network.fast:
        model = fast_form(network, dtype)
    with torch.inference_mode():
        return measure_min_seconds(lambda: model(stack), 4)


def measure_training_step(network: SUNetPP, dtype: torch.dtype) -> float:
    stack = torch.randn(1, 5, EDGE, EDGE)
    return measure_min_seconds(lambda: network.train()(stack).mean().backward(), 2)


def main() -> None:
    precision = sys.argv[1] if sys.argv[1:] else "float32"
    torch.set_num_threads(1)
    reuse_freed_memory(include_large_blocks=True)
    network, dtype = SUNetPP(1, 2), getattr(torch, precision)
    network.compute_types = get_compute_types(precision)
    rows = {
        measure_prediction: {
            "nothing": nullcontext(),
            "composed up-sampling": patch.object(folding, "is_composable", is_never_supported),
            "sums and ReLU inside the convolution": patch.object(
                convolution, "_can_use_onednn", is_never_supported
            ),
            "all": nullcontext(),
        },
        measure_training_step: {
            "nothing": nullcontext(),
            "composed up-sampling": patch.object(fusion, "is_composable", is_never_supported),
            "all": nullcontext(),
        },
    }
    print(f"{torch.backends.cpu.get_cpu_capability()}, {precision}, one {EDGE}×{EDGE} slice")
    for task, changes in rows.items():
        for name, patch_context in changes.items():
            network.fast = name != "all"
            with patch_context:
                print(f"{task.__name__}, without {name}: {task(network, dtype):.3f} s", flush=True)


if __name__ == "__main__":
    main()
