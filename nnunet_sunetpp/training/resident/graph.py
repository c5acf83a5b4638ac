"""Captures the sampler and the training step in CUDA graphs, so that two launches make a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nnunet_sunetpp.training.objectives import Objective
from nnunet_sunetpp.training.resident.sampler import ResidentSampler
from nnunet_sunetpp.training.sampling import Batch
from nnunet_sunetpp.training.state import map_tensors
from nnunet_sunetpp.training.step import TrainingStep, list_tensor_keys

Result = TypeVar("Result")
StepFunction = Callable[[Batch], Tensor]

_WARM_UP_COUNT = 3
# They differ, so that a graph with a constant learning rate fails the check.
_CHECK_LEARNING_RATES = (1e-5, 1e-4)
_MAX_LOSS_DIFFERENCE = 0.01
# Relative to the update. Atomic additions vary between runs, and Adam amplifies tiny gradients.
_MAX_UPDATE_DIFFERENCE = 0.25


class ReplayMismatch(RuntimeError):
    """A replayed graph does not compute what eager execution computes."""


def has_user_methods(trainer_class: type) -> bool:
    """A graph would ignore whatever a user's hook changes in Python between steps."""
    return any(
        callable(value) or isinstance(value, classmethod)
        for base in trainer_class.__mro__[:-1]
        if not base.__module__.startswith(("nnunet_sunetpp.", "nnunetv2."))
        for value in vars(base).values()
    )


def try_capture_graphs(
    sampler: ResidentSampler,
    step_index: int,
    step: TrainingStep,
    should_compile: bool,
    log: Callable[[str], None],
) -> StepFunction | None:
    """Capture ``sampler`` and ``step``. Return ``None``, and log why, if training must be eager."""
    if not all(group.get("fused") for group in step.state.optimizer.param_groups):
        log("Training without a CUDA graph: the optimiser is not fused.")
        return None
    step.state.network.train()
    try:
        capture_sampler(sampler, step_index, should_compile)
        replay_step = capture_step(step, sampler.sample_batch(step_index), should_compile)
    except (RuntimeError, AssertionError) as error:  # torch's optimisers assert in a capture.
        log(f"Training without a CUDA graph: {error}")
        return None
    log("Training with a CUDA graph, which matches the eager step.")
    return replay_step


def capture_graph(function: Callable[[], Result]) -> Callable[[], Result]:
    """Return a function that replays ``function``, and overwrites its previous result."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_COUNT):
                function()
            # The pool's refill thread may allocate pinned memory during the capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = function()
    except RuntimeError:
        _reset_capture_state(pool)
        raise
    finally:
        torch.cuda.current_stream().wait_stream(stream)

    def replay_graph() -> Result:
        graph.replay()
        return result

    return replay_graph


def _reset_capture_state(pool: Any) -> None:
    """A failed capture leaves the allocator and the random generator in capture mode."""
    with suppress(RuntimeError):  # It is raised if the capture never began, or ended properly.
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device="cuda")


def capture_sampler(sampler: ResidentSampler, step: int, should_compile: bool) -> None:
    """Make ``sampler`` replay a graph. If this raises ``RuntimeError``, it is unchanged."""
    draw_batch: Callable[[], Batch] = sampler.draw_batch
    draw_batch = torch.compile(draw_batch, dynamic=False) if should_compile else draw_batch
    sampler.prepare_step(step)
    replay_graph, batches = capture_graph(draw_batch), []
    for function in (draw_batch, replay_graph):
        sampler.prepare_step(step)
        batches.append(tree_leaves(function()))
    if not all(torch.allclose(a, b, atol=1e-3) for a, b in zip(*batches, strict=True)):
        raise ReplayMismatch("the replayed sampler gives another batch")
    sampler.replay_graph = replay_graph


@dataclass(frozen=True)
class _CompiledObjective(Objective):
    """Compiles the network and the loss together, which fuses the head with the loss."""

    @torch.compile(dynamic=False)
    def compute_loss(self, network: torch.nn.Module, batch: Batch) -> Tensor:
        return Objective.compute_loss(self, network, batch)


@dataclass
class StaticStep:
    """A training step whose inputs and learning rates lie at fixed addresses on the device.

    The optimiser keeps floats as its learning rates, since nnU-Net logs and saves them.
    """

    step: TrainingStep
    batch: Batch
    learning_rates: list[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        keys = list_tensor_keys(self.batch)
        self.batch = {key: map_tensors(torch.clone, self.batch[key]) for key in keys}
        groups, device = self.step.state.optimizer.param_groups, self.batch["data"].device
        self.learning_rates = [torch.zeros((), device=device) for _ in groups]

    def write_inputs(self, batch: Batch) -> None:
        torch._foreach_copy_(tree_leaves(self.batch), tree_leaves([batch[k] for k in self.batch]))
        groups = self.step.state.optimizer.param_groups
        for tensor, group in zip(self.learning_rates, groups, strict=True):
            tensor.fill_(group["lr"])

    def update_weights(self) -> Tensor:
        groups = self.step.state.optimizer.param_groups
        originals = [dict(group) for group in groups]
        for group, tensor in zip(groups, self.learning_rates, strict=True):
            group.update(lr=tensor, capturable=tensor.is_cuda)
        try:
            return self.step.update_weights(self.batch)
        finally:
            for group, original in zip(groups, originals, strict=True):
                group.clear()
                group.update(original)


def capture_step(step: TrainingStep, batch: Batch, should_compile: bool) -> StepFunction:
    """Return a replacement for ``step.update_weights``. The training state is left as it was.

    Raises:
        RuntimeError: If the capture fails, or the replay differs from the eager step.
    """
    if should_compile:
        objective = _CompiledObjective(step.objective.loss, step.objective.compute_types)
        step = replace(step, objective=objective)
    static_step = StaticStep(step, batch)
    with _preserve_state(step):
        replay_graph = capture_graph(static_step.update_weights)

    def replay_step(batch: Batch) -> Tensor:
        static_step.write_inputs(batch)
        return replay_graph().clone()

    verify_replay(step, replay_step, batch)
    return replay_step


def verify_replay(step: TrainingStep, replay_step: StepFunction, batch: Batch) -> None:
    """Raise ``ReplayMismatch`` unless ``replay_step`` trains as ``step.update_weights`` does."""
    # The second batch differs from the first, so that a graph with a constant input fails.
    flipped = {key: map_tensors(lambda x: x.flip(-1), batch[key]) for key in ("data", "target")}
    flipped = batch | flipped
    losses, updates, initial = [], [], _flatten_parameters(step)
    for run_step in (step.update_weights, replay_step):
        with _preserve_state(step):
            for learning_rate, inputs in zip(_CHECK_LEARNING_RATES, (batch, flipped), strict=True):
                for group in step.state.optimizer.param_groups:
                    group["lr"] = learning_rate
                losses.append(float(run_step(inputs)))
            updates.append(_flatten_parameters(step) - initial)
    expected, actual = torch.tensor(losses).chunk(2)
    if not torch.allclose(actual, expected, _MAX_LOSS_DIFFERENCE, _MAX_LOSS_DIFFERENCE):
        raise ReplayMismatch(f"the losses are {actual.tolist()}, expected {expected.tolist()}")
    difference = float((updates[1] - updates[0]).norm() / updates[0].norm())
    if not difference <= _MAX_UPDATE_DIFFERENCE:  # It is NaN if both steps were skipped.
        raise ReplayMismatch(f"the weight updates differ by {difference:.0%}")


def _flatten_parameters(step: TrainingStep) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in step.state.network.parameters()])


@contextmanager
def _preserve_state(step: TrainingStep) -> Iterator[None]:
    """Restore what steps change, in place, since a graph holds the tensors' addresses.

    An optimiser's state that does not exist before the block is zeroed, which is its initial value.
    """
    network, optimizer, scaler = step.state.network, step.state.optimizer, step.state.grad_scaler
    device = step.process_group.device
    tensors = [*network.parameters(), *network.buffers(), step.guard.skipped_step_count]
    if scaler:
        scaler.scale(torch.zeros((), device=device))  # This creates its two tensors.
        tensors += tree_leaves([scaler._scale, scaler._growth_tracker])
    tensors += tree_leaves(list(optimizer.state.values()))
    backups = [tensor.detach().clone() for tensor in tensors]
    learning_rates = [group["lr"] for group in optimizer.param_groups]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        with torch.no_grad():
            for tensor in tree_leaves(list(optimizer.state.values())):
                tensor.zero_()
            for tensor, backup in zip(tensors, backups, strict=True):
                tensor.copy_(backup)
        for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate
