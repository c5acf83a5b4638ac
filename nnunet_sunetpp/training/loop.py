"""The steps of an epoch, the time budget and early stopping. An epoch can resume at any step."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from nnunetv2.training.logging.nnunet_logger import LocalLogger, MetaLogger
from torch import Tensor

from nnunet_sunetpp.storage.records import TrainingRecord
from nnunet_sunetpp.training.distributed import ProcessGroup
from nnunet_sunetpp.training.optimization import Schedule
from nnunet_sunetpp.training.sampling import Batch
from nnunet_sunetpp.training.stalls import StallMeter
from nnunet_sunetpp.training.state import EpochProgress
from nnunet_sunetpp.training.step import DivergenceGuard, raise_divergence_error

# Reading from a GPU empties its queue of kernels, so it is done once in this many steps.
GPU_SYNC_INTERVAL = 25
_SECONDS_BETWEEN_PLOTS = 60

StepOutput = dict[str, Any]


@dataclass
class TimeBudget:
    """Maps training time to a fractional epoch: half of ``seconds`` is half of ``epoch_count``.

    ``earlier_seconds`` is the sum of the logged epochs. Every checkpoint holds that log, so a
    resumed run continues the budget. Time that is lost to stalls is added to ``record``.
    """

    seconds: float
    epoch_count: int
    schedule: Schedule
    record: TrainingRecord | None = None
    earlier_seconds: float = 0.0
    elapsed_fraction: float = 0.0

    def __post_init__(self) -> None:
        self._stall_meter = StallMeter(self.seconds)

    @property
    def is_exhausted(self) -> bool:
        return self.elapsed_fraction >= 1

    @property
    def scheduled_epoch(self) -> float:
        return min(self.elapsed_fraction, 1) * self.epoch_count

    def restore(self, logger: MetaLogger, progress: EpochProgress, group: ProcessGroup) -> None:
        """Advance to the end of the epochs that rank 0 has logged, plus ``progress``."""
        keys = ("epoch_start_timestamps", "epoch_end_timestamps")
        seconds = sum_epoch_seconds(*(logger.get_value(key, step=None) for key in keys))
        self.earlier_seconds = group.broadcast_value(seconds)
        self.advance_to(progress.seconds)

    def advance_to(self, epoch_seconds: float) -> None:
        self.elapsed_fraction = (self.earlier_seconds + epoch_seconds) / self.seconds
        if self.record:
            self._stall_meter.update(self.record, self.earlier_seconds + epoch_seconds)
        self.step()

    def step(self, epoch: float = 0) -> None:
        """Set the learning rate by the elapsed time. ``epoch`` is ignored."""
        self.schedule.step(self.scheduled_epoch)


def sum_epoch_seconds(start_times: Sequence[float], end_times: Sequence[float]) -> float:
    """Return the training time of the finished epochs."""
    return sum(end - start for start, end in zip(start_times, end_times, strict=False))


def should_stop_early(dice_by_epoch: Sequence[float], patience: int | None) -> bool:
    dice = np.nan_to_num(dice_by_epoch)
    return bool(patience and len(dice) and len(dice) - 1 - dice.argmax() >= patience)


@dataclass
class EpochLoop:
    """Runs the steps of one epoch, from ``progress`` on.

    Losses and the guard's flags are read every ``sync_interval`` steps and at the end of a phase.
    Checkpoints are saved, and stop requests are served, only directly after such a read.
    ``wait_fraction`` is the fraction of the training phase that was spent waiting for batches.
    """

    progress: EpochProgress
    guard: DivergenceGuard
    process_group: ProcessGroup
    time_budget: TimeBudget | None
    sync_interval: int
    start_time: float = field(init=False)
    wait_fraction: float = 0.0

    def __post_init__(self) -> None:
        self.start_time = time.time() - self.progress.seconds

    def run_training_steps(
        self,
        run_step: Callable[[Batch], Tensor | float],
        batches: Iterator[Batch],
        step_count: int,
        save_checkpoint: Callable[[], None],
        is_checkpoint_due: Callable[[], bool],
        is_stop_requested: Callable[[], bool],
    ) -> list[StepOutput]:
        """Return the finite losses. After a stop request, save and raise ``SystemExit(0)``."""
        losses, phase_start, wait_seconds = self.progress.losses, time.perf_counter(), 0.0
        while len(losses) < step_count and not (self._is_budget_exhausted(len(losses)) and losses):
            wait_start, batch = time.perf_counter(), next(batches)
            wait_seconds += time.perf_counter() - wait_start
            losses.append(run_step(batch))
            if len(losses) % self.sync_interval:
                continue
            self.guard.check_steps()
            is_finite = math.isfinite(self.progress.read_losses()[-1])
            must_stop = self.process_group.is_set_on_any_rank(is_stop_requested())
            if is_finite and (must_stop or is_checkpoint_due()):
                self.progress.seconds = time.time() - self.start_time
                save_checkpoint()
                if must_stop:
                    raise SystemExit(0)
        self.guard.check_steps()
        self.wait_fraction = wait_seconds / (time.perf_counter() - phase_start)
        return _select_finite([{"loss": loss} for loss in self.progress.read_losses()], "training")

    def run_validation_steps(
        self, run_step: Callable[[Batch], StepOutput], batches: Iterator[Batch], step_count: int
    ) -> list[StepOutput]:
        """Return the outputs that have a finite loss, with NumPy arrays in place of tensors."""
        outputs = []
        for _ in range(step_count):
            outputs.append(run_step(next(batches)))
            if self._is_budget_exhausted(len(outputs)):
                break
        self.guard.check_steps()
        return _select_finite(list(map(_move_to_host, outputs)), "validation")

    def _is_budget_exhausted(self, step_index: int) -> bool:
        """All ranks use rank 0's clock. Broadcasting it waits for the device."""
        if not self.time_budget:
            return False
        if self.process_group.world_size == 1 or step_index % self.sync_interval == 0:
            seconds = self.process_group.broadcast_value(time.time() - self.start_time)
            self.time_budget.advance_to(seconds)
        return self.time_budget.is_exhausted


def _move_to_host(output: Mapping[str, Any]) -> StepOutput:
    return {k: v.detach().cpu().numpy() if isinstance(v, Tensor) else v for k, v in output.items()}


def _select_finite(outputs: list[StepOutput], phase: str) -> list[StepOutput]:
    if not (finite := [output for output in outputs if np.isfinite(output["loss"])]):
        raise_divergence_error(f"The {phase} loss was not finite for a whole epoch")
    return finite


class ThrottledPlotLogger(LocalLogger):
    """nnU-Net's local logger. Its plot takes seconds, so it is drawn at most once a minute."""

    def __init__(self) -> None:
        super().__init__()
        self.next_plot_time = time.monotonic() + _SECONDS_BETWEEN_PLOTS

    def plot_progress_png(self, output_folder: str) -> None:
        if time.monotonic() >= self.next_plot_time:
            super().plot_progress_png(output_folder)
            self.next_plot_time = time.monotonic() + _SECONDS_BETWEEN_PLOTS
