"""Tracks the folds' progress, and estimates the remaining time."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from nnunet_sunetpp.experiments.crossval.jobs import Job
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.utils.reporting import Progress, log

_TASK = "Epochs"


@dataclass
class FoldProgress:
    job: Job
    epochs: int
    finished_epochs: int = 0
    epoch_seconds: list[float] = field(default_factory=list)

    def read(self) -> None:
        finished, seconds = Fold(self.job.folder).read_progress()
        if seconds and min(finished, self.epochs) != self.finished_epochs:
            self.epoch_seconds.append(seconds)
        self.finished_epochs = min(finished, self.epochs)


def estimate_remaining_seconds(
    folds: Sequence[FoldProgress], max_parallel_jobs: int
) -> float | None:
    """Use each model's median epoch time, or the mean of those for a model without timings."""
    durations_by_model: dict[str, list[float]] = {}
    for fold in folds:
        durations_by_model.setdefault(fold.job.model_name, []).extend(fold.epoch_seconds)
    median_seconds = {
        model: statistics.median(seconds)
        for model, seconds in durations_by_model.items()
        if seconds
    }
    if not median_seconds:
        return None
    default_seconds = statistics.mean(median_seconds.values())
    remaining_seconds = [
        (f.epochs - f.finished_epochs) * median_seconds.get(f.job.model_name, default_seconds)
        for f in folds
    ]
    return max(sum(remaining_seconds) / max_parallel_jobs, *remaining_seconds)


class TrainingProgress:
    """Counts the epochs of all folds as one task."""

    def __init__(
        self,
        jobs: Sequence[Job],
        epochs: Mapping[str, int],
        max_parallel_jobs: int,
        progress: Progress | None,
    ) -> None:
        self.folds = [FoldProgress(job, epochs[job.model_name]) for job in jobs if not job.is_test]
        self.max_parallel_jobs, self.progress = max_parallel_jobs, progress
        self.reported_counts = (0, 0)
        self.update(jobs)

    def update(self, running: Sequence[Job], ended: Sequence[Job] = ()) -> None:
        """A job in ``ended`` has no remaining epochs, even if it failed or stopped early."""
        for fold in self.folds:
            if fold.job in running:
                fold.read()
            if fold.job in ended:
                fold.epochs = fold.finished_epochs
        counts = sum(f.finished_epochs for f in self.folds), sum(f.epochs for f in self.folds)
        if counts == self.reported_counts:
            return
        self.reported_counts = counts
        if (
            remaining_seconds := estimate_remaining_seconds(self.folds, self.max_parallel_jobs)
        ) is not None:
            remaining_time = timedelta(seconds=round(remaining_seconds))
            log.debug("about %s of training left", remaining_time, extra={"time_left_of": _TASK})
        if self.progress:
            self.progress(_TASK, *counts)
