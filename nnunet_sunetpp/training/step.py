"""One optimisation step, and the guard that keeps non-finite values out of the weights.

Neither reads a value from the device, except in ``DivergenceGuard.check_steps``.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.training.distributed import ProcessGroup
from nnunet_sunetpp.training.marginal import UNANNOTATED_KEY
from nnunet_sunetpp.training.objectives import Objective
from nnunet_sunetpp.training.sampling import Batch
from nnunet_sunetpp.training.state import TrainingState, map_tensors

# float16's loss scale starts at 2¹⁶ and halves with each skipped step, so overflows end sooner.
MAX_SKIPPED_STEPS = 25


class DivergenceGuard:
    """Restores the network's buffers after a skipped step, and counts such steps on the device.

    Attributes:
        skipped_step_count: The number of consecutive steps that were skipped, up to the latest.
    """

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._buffers = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
        sizes = [buffer.numel() for buffer in self._buffers]
        dtype = reduce(torch.promote_types, (b.dtype for b in self._buffers), torch.float32)
        # Flat copies, so that the number of kernels does not depend on the number of buffers.
        self._before, self._after = torch.zeros(2, sum(sizes), dtype=dtype, device=device)
        self._before_views, self._after_views = (
            [part.view(b.shape) for part, b in zip(flat.split(sizes), self._buffers, strict=True)]
            if sizes
            else []
            for flat in (self._before, self._after)
        )
        self.skipped_step_count = torch.zeros((), dtype=torch.int64, device=device)
        self._unchecked_inputs: list[tuple[Sequence[Any], Tensor]] = []

    def record_input(self, batch: Batch) -> None:
        """Remember which cases of ``batch`` have a finite image, for ``check_steps``."""
        if "keys" in batch:  # A device-resident pool checks its images when it reads them.
            is_finite = batch["data"].isfinite().flatten(1).all(1)
            self._unchecked_inputs.append((batch["keys"], is_finite))

    def save_buffers(self) -> None:
        if self._buffers:
            torch._foreach_copy_(self._before_views, self._buffers)

    def finish_step(self, is_finite: Tensor) -> None:
        self.skipped_step_count.add_(1).mul_(~is_finite)
        if self._buffers:
            torch._foreach_copy_(self._after_views, self._buffers)
            torch.where(is_finite, self._after, self._before, out=self._after)
            torch._foreach_copy_(self._buffers, self._after_views)

    def check_steps(self) -> None:
        """Raise ``SunetppError`` after a non-finite image, or ``MAX_SKIPPED_STEPS`` skipped steps.

        Skipping such images would silently exclude their cases from training.
        """
        inputs, self._unchecked_inputs = self._unchecked_inputs, []
        cases = [case for keys, _ in inputs for case in keys]
        flags = torch.cat([flags for _, flags in inputs]).tolist() if inputs else []
        if invalid := {str(c) for c, is_finite in zip(cases, flags, strict=True) if not is_finite}:
            raise_invalid_image_error(invalid)
        if (count := int(self.skipped_step_count)) >= MAX_SKIPPED_STEPS:
            raise_divergence_error(f"The loss or a gradient was not finite in {count} steps")


def raise_invalid_image_error(cases: Iterable[str]) -> NoReturn:
    raise SunetppError(
        f"Training stopped: the preprocessed images of {', '.join(sorted(cases))} hold NaN or "
        f"infinite values. The last good checkpoint is kept. Repair the scans, run "
        f"nnUNetv2_plan_and_preprocess again, and train again."
    )


def raise_divergence_error(cause: str) -> NoReturn:
    raise SunetppError(
        f"Training stopped. {cause}, although the images are finite: the network has diverged "
        f"or overflowed. The last good checkpoint is kept. Continue from it with "
        f"SUNETPP_PRECISION=float32 and --c, or start again with a lower SUNETPP_LEARNING_RATE."
    )


def list_tensor_keys(batch: Batch) -> list[str]:
    return [key for key in ("data", "target", UNANNOTATED_KEY) if key in batch]


def move_batch(batch: Batch, device: torch.device) -> Batch:
    def move_tensor(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    return batch | {key: map_tensors(move_tensor, batch[key]) for key in list_tensor_keys(batch)}


@dataclass(frozen=True)
class TrainingStep:
    """Forward pass, backward pass, gradient clipping and optimiser step.

    A step whose loss or gradients are not finite on any rank leaves the network unchanged.
    """

    state: TrainingState
    objective: Objective
    guard: DivergenceGuard
    process_group: ProcessGroup
    max_gradient_norm: float

    def train_on_batch(self, batch: Batch) -> Tensor:
        """As ``update_weights``, for a batch on any device, whose images are also checked."""
        batch = move_batch(batch, self.process_group.device)
        self.guard.record_input(batch)
        return self.update_weights(batch)

    def update_weights(self, batch: Batch) -> Tensor:
        """Return the loss as a tensor on the device, averaged over the ranks.

        With a fused optimiser this only launches kernels, so a CUDA graph can capture it.
        """
        network, optimizer = self.state.network, self.state.optimizer
        scaler = self.state.grad_scaler or torch.GradScaler(enabled=False)
        self.guard.save_buffers()
        optimizer.zero_grad(set_to_none=True)
        loss = self.objective.compute_loss(network, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(network.parameters(), self.max_gradient_norm)
        means = self.process_group.compute_mean(torch.stack([loss.detach().float(), norm.float()]))
        is_finite = means.isfinite().all()
        _step_if_finite(optimizer, is_finite)
        scaler.update()
        self.guard.finish_step(is_finite)
        return means[0]


def _step_if_finite(optimizer: Any, is_finite: Tensor) -> None:
    """A fused optimiser skips the step on the device, by the protocol that ``GradScaler`` uses."""
    if all(group.get("fused") for group in optimizer.param_groups):
        optimizer.grad_scale, optimizer.found_inf = None, (~is_finite).float()
        optimizer.step()
        del optimizer.grad_scale, optimizer.found_inf
    elif is_finite:
        optimizer.step()
