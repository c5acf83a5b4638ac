"""Submits jobs to Slurm with submitit."""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from nnunet_sunetpp.errors import SunetppError, install_exception_hook
from nnunet_sunetpp.experiments.crossval.job_steps import run_job
from nnunet_sunetpp.experiments.crossval.jobs import Job
from nnunet_sunetpp.experiments.crossval.local_jobs import allocate_threads
from nnunet_sunetpp.utils.atomic import write_text

# Maps each default (option, value) to the prefixes of the user's options that replace it.
_DEFAULT_SBATCH_OPTIONS = {
    ("time", "1440"): (),
    ("cpus_per_task", "12"): ("cpus_per",),
    ("mem", "64G"): ("mem",),
    ("gres", "gpu:1"): ("gres", "gpus"),
}
_MAX_REQUEUE_COUNT = 20
# These variables configure the Slurm client, and do not describe an allocation.
_CLIENT_VARIABLE_PREFIXES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass
class _Task:
    job: Job

    def __call__(self) -> None:
        install_exception_hook()
        run_job(self.job)
        # Python resets signal handlers at exit, when Slurm's timeout signal would fail the job.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    def checkpoint(self) -> Any:
        """submitit calls this on preemption or timeout, to requeue the job."""
        return submitit.helpers.DelayedSubmission(self)


def check_slurm(options: Mapping[str, str]) -> None:
    if not shutil.which("sbatch"):
        raise SunetppError("--slurm needs sbatch, which is not on the PATH. Use a login node.")
    for name, value in options.items():
        # Each becomes a line of a shell script.
        if not name.isidentifier() or not value.isprintable():
            raise SunetppError(f"{name}={value!r} is not a valid option of sbatch.")
        if name.startswith("cpus_per") and not value.isdecimal():
            raise SunetppError(f"--slurm {name} must be an integer, not {value!r}.")


def submit_jobs(
    jobs: Sequence[Job], options: Mapping[str, str], log_directory: Path
) -> dict[str, str]:
    """Return each job's Slurm ID. A model's test set waits for the model's folds."""
    submitted: dict[str, str] = {}
    queued_ids = subprocess.check_output(["squeue", "--noheader", "--format=%A"], text=True).split()
    for job in jobs:
        job_id_path = job.folder / ".slurm_job"
        if job_id_path.exists() and job_id_path.read_text() in queued_ids:
            submitted[str(job)] = job_id_path.read_text()
            continue
        sbatch_options = _add_default_options(options, job.device)
        fold_jobs = (
            fold_job
            for fold_job in jobs
            if fold_job.model_name == job.model_name and not fold_job.is_test
        )
        if job.is_test and (dependency_ids := [submitted[str(fold_job)] for fold_job in fold_jobs]):
            sbatch_options |= {
                "dependency": f"afterok:{':'.join(dependency_ids)}",
                "kill_on_invalid_dep": "yes",
            }
        core_count = sbatch_options.get("cpus_per_task") or sbatch_options["cpus_per_gpu"]
        thread_variables = allocate_threads(job.device, int(core_count))
        exports = [
            f"export {n}={shlex.quote(v)}" for n, v in (job.environment | thread_variables).items()
        ]
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=_MAX_REQUEUE_COUNT)
        # Since Slurm 22.05, srun does not take the cores from sbatch.
        srun_options = (
            [f"--cpus-per-task={core_count}"] if "cpus_per_task" in sbatch_options else []
        )
        executor.update_parameters(
            job_name="sunetpp",
            additional_parameters=sbatch_options,
            srun_args=["--export=ALL", *srun_options],
            setup=exports,
        )
        try:
            with _mask_allocation_variables():
                task = _Task(replace(job, waits_for_others=True))
                submitted[str(job)] = executor.submit(task).job_id
        except FailedJobError as error:
            raise SunetppError(
                f"Slurm refused {job}: {str(error).strip()}. Give sbatch's options after --slurm, "
                f"as in --slurm partition=gpu mem=32G."
            ) from error
        job.folder.mkdir(parents=True, exist_ok=True)
        write_text(job_id_path, submitted[str(job)])
    return submitted


@contextmanager
def _mask_allocation_variables() -> Iterator[None]:
    """A job that inherits SLURM_CPU_BIND or SLURM_MEM_PER_CPU from an allocation fails in srun."""
    client_variables = {
        n: v for n, v in os.environ.items() if n.startswith(_CLIENT_VARIABLE_PREFIXES)
    }
    with submitit.helpers.clean_env():
        os.environ.update(client_variables)
        yield


def _add_default_options(options: Mapping[str, str], device: str) -> dict[str, Any]:
    defaults = {
        name: value
        for (name, value), overriding_prefixes in _DEFAULT_SBATCH_OPTIONS.items()
        if not any(option.startswith(overriding_prefixes) for option in options)
        and (name != "gres" or device == "cuda")
    }
    return defaults | {name: True if value == "true" else value for name, value in options.items()}
