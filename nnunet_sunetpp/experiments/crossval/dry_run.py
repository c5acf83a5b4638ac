"""Estimates a run's time from a few real steps of each model, in temporary directories."""

import heapq
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.crossval.job_steps import build_trainer, get_validated_request
from nnunet_sunetpp.experiments.crossval.jobs import Job
from nnunet_sunetpp.experiments.crossval.local_jobs import run_job_process
from nnunet_sunetpp.experiments.crossval.nnunet_commands import read_failure_reason
from nnunet_sunetpp.nnunet_compat import load_case
from nnunet_sunetpp.storage.checkpoint import LATEST_CHECKPOINT
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.documents import read_json
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.splits import Splits
from nnunet_sunetpp.utils.atomic import write_json
from nnunet_sunetpp.utils.fork_server import reuse_fork_servers
from nnunet_sunetpp.utils.reporting import log

_WARM_UP_STEP_COUNT, _MIN_STEP_COUNT, _MEASURED_SECONDS = 3, 4, 10
_PROBE_EPOCH_COUNT = 10**6
_TIMING_FILE, _READY_FILE = "timing.json", "ready"


@dataclass(frozen=True)
class Timing:
    """One model's measured times, in seconds. ``case_seconds`` is the prediction of each case."""

    warm_up_seconds: float
    step_seconds: float
    training_seconds: float
    epoch_count: int
    case_seconds: dict[str, float]

    def to_json(self) -> dict[str, Any]:
        return {
            "warm_up_seconds": self.warm_up_seconds,
            "step_seconds": self.step_seconds,
            "training_seconds": self.training_seconds,
            "epoch_count": self.epoch_count,
            "case_seconds": self.case_seconds,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            warm_up_seconds=stored["warm_up_seconds"],
            step_seconds=stored["step_seconds"],
            training_seconds=stored["training_seconds"],
            epoch_count=stored["epoch_count"],
            case_seconds=stored["case_seconds"],
        )


@dataclass(frozen=True)
class Estimate:
    """The measurements by model, the seconds of each remaining job, and those of the whole run."""

    timings: dict[str, Timing]
    job_seconds: dict[str, float]
    total_seconds: float
    parallel_job_count: int

    def __str__(self) -> str:
        lines = [
            f"{name}: a fold takes {_format_duration(t.warm_up_seconds)} to warm up, and "
            f"{_format_duration(t.training_seconds)} to train at {t.step_seconds:.3g} s a step. "
            f"Predicting a case takes {statistics.fmean(t.case_seconds.values()):.3g} s."
            for name, t in self.timings.items()
        ]
        total = (
            f"Estimated time: {_format_duration(self.total_seconds)}. Jobs to run: "
            f"{len(self.job_seconds)}, {self.parallel_job_count} at a time."
        )
        return "\n".join([*lines, total])


def estimate_run(
    jobs: Sequence[Job],
    fold_jobs: Sequence[Job],
    worker_slots: Sequence[Mapping[str, str]],
    splits: Splits,
    test_sizes: Mapping[str, int],
) -> Estimate:
    """Estimate the unfinished ``jobs``, by measuring each model on one of its ``fold_jobs``.

    ``test_sizes`` gives the case count of each test set, by ``Job.cohort``.
    """
    timings: dict[str, Timing] = {}
    with reuse_fork_servers():
        for name in dict.fromkeys(job.model_name for job in jobs):
            log.info("Measuring %s.", name)
            fold_job = next(job for job in fold_jobs if job.model_name == name)
            timings[name] = _measure_in_parallel(fold_job, worker_slots[: len(jobs)])

    def estimate_job(job: Job) -> float:
        timing, fold = timings[job.model_name], Fold(job.folder)
        mean_seconds = statistics.fmean(timing.case_seconds.values())
        if job.is_test:
            return mean_seconds * len(job.folds) * test_sizes[job.cohort]
        seconds = sum(timing.case_seconds.get(case, 0) for case in splits[job.folds[0]]["val"])
        if fold.final_checkpoint.exists():
            return seconds
        finished_count = fold.read_progress()[0] if fold.list_checkpoints() else 0
        remaining_fraction = max(0, 1 - finished_count / timing.epoch_count)
        return timing.warm_up_seconds + timing.training_seconds * remaining_fraction + seconds

    seconds = {str(job): estimate_job(job) for job in jobs}
    # The test sets are predicted after all folds have ended.
    stages = ([seconds[str(job)] for job in jobs if job.is_test == flag] for flag in (False, True))
    total_seconds = sum(compute_makespan(stage, len(worker_slots)) for stage in stages)
    return Estimate(timings, seconds, total_seconds, len(worker_slots))


def compute_makespan(durations: Sequence[float], slot_count: int) -> float:
    """Return when the last job ends, if each starts in the first free slot.

    >>> compute_makespan([4, 4, 4, 4, 4], 1), compute_makespan([4, 4, 4, 4, 4], 2)
    (20.0, 12.0)
    """
    end_times = [0.0] * slot_count
    for duration in durations:
        heapq.heapreplace(end_times, end_times[0] + duration)
    return max(end_times)


def _measure_in_parallel(job: Job, worker_slots: Sequence[Mapping[str, str]]) -> Timing:
    """Run ``job`` in all slots at once, since they may share a device. Return the slowest."""
    stop_event, failures = threading.Event(), []

    def measure(results: Path, worker_slot: Mapping[str, str]) -> Path:
        probe = replace(
            job,
            model_folder=str(results.joinpath(*Path(job.model_folder).parts[-2:])),
            environment=job.environment | {"nnUNet_results": str(results)},
        )
        probe.folder.mkdir(parents=True)
        # An experiment tracker must not record the measurement as a run.
        variables = {**worker_slot, "nnUNet_wandb_enabled": "0"}
        if status := run_job_process(__name__, probe, variables, stop_event):
            failures.append(read_failure_reason(status, probe.log_path).rpartition(" Its ")[0])
            stop_event.set()
        return results / _TIMING_FILE

    with TemporaryDirectory() as root, ThreadPoolExecutor(len(worker_slots)) as pool:
        directories = [Path(root, str(index)) for index in range(len(worker_slots))]
        for directory in directories:
            directory.mkdir()
        try:
            paths = list(pool.map(measure, directories, worker_slots))
        finally:
            stop_event.set()
        if failures:
            raise SunetppError(f"{job.model_name} failed in the dry run: {failures[0]}")
        timings = [Timing.from_json(read_json(path)) for path in paths]
    return max(timings, key=lambda timing: timing.step_seconds)


def main() -> None:
    job, start_time = Job.from_json(read_json(Path(sys.argv[1]))), time.perf_counter()
    results = Path(job.model_folder).parents[1]
    torch.backends.cudnn.benchmark = True
    dataset = Dataset.find(Path(job.model_folder).parent.name)
    request = get_validated_request(job, Snapshot(dataset))
    trainer = build_trainer(job, request, dataset, is_resuming=False)
    if job.pretrained_checkpoint:
        trainer.start_from(Path(job.pretrained_checkpoint))
    epoch_count = trainer.num_epochs
    trainer.num_epochs = _PROBE_EPOCH_COUNT  # The loaders end with the last epoch.
    trainer.on_train_start()
    trainer.on_epoch_start()
    trainer.on_train_epoch_start()

    def train_step() -> None:
        trainer.train_step(next(trainer.dataloader_train))

    @torch.no_grad()
    def validate_step() -> None:
        trainer.validation_step(next(trainer.dataloader_val))

    _measure_seconds(train_step, _WARM_UP_STEP_COUNT)
    warm_up_seconds = time.perf_counter() - start_time
    (results / _READY_FILE).touch()
    while not all((other / _READY_FILE).exists() for other in results.parent.iterdir()):
        train_step()
    step_count = trainer.num_iterations_per_epoch
    step_seconds = _measure_steady_seconds(train_step, epoch_count * step_count)
    # Warm-up steps are steps of the run too.
    warm_up_seconds = max(0, warm_up_seconds - _WARM_UP_STEP_COUNT * step_seconds)
    trainer.on_validation_epoch_start()
    first_seconds, validation_count = (
        _measure_seconds(validate_step),
        trainer.num_val_iterations_per_epoch,
    )
    validation_seconds = _measure_steady_seconds(validate_step, validation_count)
    warm_up_seconds += max(0, first_seconds - validation_seconds)
    epoch_seconds = step_count * step_seconds + validation_count * validation_seconds
    checkpoint_path = str(job.folder / LATEST_CHECKPOINT)
    if request.plans and not (request.settings["device_resident"] and job.device == "cuda"):
        # Only these runs save a checkpoint after every epoch.
        epoch_seconds += _measure_seconds(lambda: trainer.save_checkpoint(checkpoint_path))
    minutes = request.settings.get("minutes")
    training_seconds = 60 * minutes if minutes else epoch_count * epoch_seconds
    case_seconds = _measure_final_validation(trainer, job.save_probabilities)
    timing = Timing(warm_up_seconds, step_seconds, training_seconds, epoch_count, case_seconds)
    write_json(results / _TIMING_FILE, timing.to_json())


def _measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the mean duration of a call, including the work that it queued on a GPU."""
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / call_count


def _measure_steady_seconds(step: Callable[[], object], run_step_count: int) -> float:
    """Double the steps until they take long enough to use up the prefetched batches."""
    count = _MIN_STEP_COUNT
    while (seconds := _measure_seconds(step, count)) * count < _MEASURED_SECONDS / 2:
        if count >= run_step_count:
            break
        count *= 2
    return seconds


def _measure_final_validation(trainer: nnUNetTrainer, save_probabilities: bool) -> dict[str, float]:
    """Validate on the case of median size, and scale its time by each case's voxel count."""
    training, validation = (list(map(str, cases)) for cases in trainer.do_split())
    dataset = trainer.dataset_class(trainer.preprocessed_dataset_folder, [*training, *validation])
    patch_size = trainer.configuration_manager.patch_size
    padded_shape = [1] * (3 - len(patch_size)) + list(patch_size)
    sizes = {
        case: float(np.maximum(load_case(dataset, case)[0].shape[1:], padded_shape).prod())
        for case in (*training, *validation)
    }
    case = sorted(sizes, key=sizes.__getitem__)[len(sizes) // 2]
    trainer.do_split = lambda: (training, [case])
    # The first call warms up.
    seconds = min(
        _measure_seconds(lambda: trainer.perform_actual_validation(save_probabilities))
        for _ in range(2)
    )
    return {name: seconds * size / sizes[case] for name, size in sizes.items()}


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
