"""Runs jobs on this machine, each with a dedicated GPU or a fraction of the CPU cores."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import torch

from nnunet_sunetpp.experiments.crossval import job_steps
from nnunet_sunetpp.experiments.crossval.jobs import FOLD_LOCKED_EXIT_STATUS, Job
from nnunet_sunetpp.experiments.crossval.nnunet_commands import read_failure_reason, run_function
from nnunet_sunetpp.experiments.crossval.progress import TrainingProgress
from nnunet_sunetpp.utils.atomic import write_json
from nnunet_sunetpp.utils.fork_server import reuse_fork_servers
from nnunet_sunetpp.utils.reporting import Progress, log

_UPDATE_INTERVAL_SECONDS = 2
_MAX_LOADER_COUNT = 12
_CORES_PER_CPU_LOADER = 8


def list_visible_gpus() -> list[str]:
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpu_count = torch.cuda.device_count()
    return (
        [gpu.strip() for gpu in gpu_ids[:gpu_count]]
        if any(gpu_ids)
        else list(map(str, range(gpu_count)))
    )


def allocate_threads(device_type: str, core_count: int) -> dict[str, str]:
    """Divide ``core_count`` between data loaders and torch. Variables already set are kept."""
    on_gpu = device_type == "cuda"
    loader_count = (
        min(core_count - 1, _MAX_LOADER_COUNT) if on_gpu else core_count // _CORES_PER_CPU_LOADER
    )
    thread_counts = {
        "OMP_NUM_THREADS": 1 if on_gpu else core_count - loader_count,
        "nnUNet_n_proc_DA": loader_count,
        "nnUNet_def_n_proc": min(core_count, 8),
    }
    return {name: os.environ.get(name, str(value)) for name, value in thread_counts.items()}


def allocate_worker_slots(
    device: torch.device, gpus: Sequence[str], max_parallel_jobs: int | None
) -> list[dict[str, str]]:
    """Return the environment variables of each parallel job. The default is one job per GPU."""
    if device.type != "cuda":
        gpus = []
    elif device.index is not None:
        gpus = [gpus[device.index]]
    slot_count = max_parallel_jobs or len(gpus) or 1
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    thread_variables = allocate_threads(device.type, max(1, (core_count or 1) // slot_count))
    return [
        thread_variables | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {})
        for index in range(slot_count)
    ]


def run_job_process(
    module: str, job: Job, worker_slot: Mapping[str, str], stop_event: threading.Event
) -> int:
    """Pass ``job`` to ``module.main`` in a file, since it can exceed an argument's length limit."""
    with TemporaryDirectory() as directory:
        write_json(path := Path(directory, "job.json"), job.to_json())
        call = (module, "main", [path], job.environment | dict(worker_slot))
        return run_function(*call, job.log_path, stop_event, uses_gpu=job.device != "cpu")


def run_jobs_locally(
    jobs: Sequence[Job],
    worker_slots: Sequence[Mapping[str, str]],
    epochs: Mapping[str, int],
    progress: Progress | None = None,
) -> list[tuple[Job, str]]:
    """Return each failed job with its reason. Jobs whose fold is locked are requeued last."""
    free_slots: SimpleQueue[Mapping[str, str]] = SimpleQueue()
    stop_event = threading.Event()
    for worker_slot in worker_slots:
        free_slots.put(worker_slot)

    def execute_job(job: Job) -> int:
        worker_slot = free_slots.get()
        try:
            job.folder.mkdir(parents=True, exist_ok=True)
            return run_job_process(job_steps.__name__, job, worker_slot, stop_event)
        finally:
            free_slots.put(worker_slot)

    training_progress = TrainingProgress(jobs, epochs, len(worker_slots), progress)
    pool = ThreadPoolExecutor(len(worker_slots))
    with reuse_fork_servers():
        try:
            return _monitor_jobs(pool, execute_job, jobs, training_progress)
        finally:
            stop_event.set()
            pool.shutdown(cancel_futures=True)


def _monitor_jobs(
    pool: ThreadPoolExecutor,
    execute_job: Callable[[Job], int],
    jobs: Sequence[Job],
    training_progress: TrainingProgress,
) -> list[tuple[Job, str]]:
    pending, failed = {pool.submit(execute_job, job): job for job in jobs}, []
    while pending:
        ended, _ = wait(pending, _UPDATE_INTERVAL_SECONDS, FIRST_COMPLETED)
        started = [job for f, job in pending.items() if f.running() or f.done()]
        training_progress.update(
            started, [pending[f] for f in ended if f.result() != FOLD_LOCKED_EXIT_STATUS]
        )
        for future in ended:
            job, status = pending.pop(future), future.result()
            if status == FOLD_LOCKED_EXIT_STATUS:
                log.info("%s: locked by another process. Waiting for the lock.", job)
                pending[pool.submit(execute_job, replace(job, waits_for_others=True))] = job
            elif status:
                failed.append((job, read_failure_reason(status, job.log_path)))
                log.error("%s: FAILED. %s", *failed[-1])
            else:
                log.info("%s: done.", job)
    return failed
