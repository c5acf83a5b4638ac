"""Activation checkpointing that updates batch norm's running statistics only once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Observed in torch 2.6 and not in 2.14. Assumed for the releases between them.
_COMPILER_UPDATES_TWICE = torch.__version__ < "2.14"


def run_unit(unit: nn.Module, *inputs: Tensor, recompute: bool) -> Tensor:
    """Call ``unit``. With ``recompute``, the backward pass rebuilds its inner activations."""
    if not (recompute and torch.is_grad_enabled()):
        return unit(*inputs)
    if not torch.compiler.is_compiling():
        return _run_eagerly(unit, *inputs)
    if _COMPILER_UPDATES_TWICE or any(isinstance(m, nn.SyncBatchNorm) for m in unit.modules()):
        # The compiler cannot trace SyncBatchNorm, and its fallback would update twice too.
        return torch.compiler.disable(_run_eagerly)(unit, *inputs)
    # A compiled graph applies its buffer updates once, and takes no custom context.
    return checkpoint(unit, *inputs, use_reentrant=False)


def _run_eagerly(unit: nn.Module, *inputs: Tensor) -> Tensor:
    return checkpoint(
        unit,
        *inputs,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), _freeze_running_statistics(unit)),
    )


@contextmanager
def _freeze_running_statistics(unit: nn.Module) -> Iterator[None]:
    norms = [m for m in unit.modules() if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm)]
    originals = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm, (_, count) in zip(norms, originals, strict=True):
        norm.momentum = 0.0
        norm.num_batches_tracked = None if count is None else count.clone()
    try:
        yield
    finally:
        for norm, (momentum, count) in zip(norms, originals, strict=True):
            norm.momentum, norm.num_batches_tracked = momentum, count
