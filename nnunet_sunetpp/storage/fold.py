"""A fold's directory: its training progress, checkpoints, validation results and lock."""

import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import find_checkpoint, find_properties, list_checkpoints
from nnunet_sunetpp.storage.checkpoint import (
    FINAL_CHECKPOINT,
    LATEST_CHECKPOINT,
    Checkpoint,
    is_complete_checkpoint,
)
from nnunet_sunetpp.storage.documents import read_json_or_empty
from nnunet_sunetpp.storage.records import DataState, ValidationRecord
from nnunet_sunetpp.storage.run_logs import read_logged_progress
from nnunet_sunetpp.utils.atomic import PARTIAL_PREFIX, remove_stale_temporary_files, write_json

_PROGRESS_FILE = "sunetpp_progress.json"
_MTIME_TOLERANCE_SECONDS = 60
# The loader workers of a killed run can keep its lock for five seconds.
_LOCK_TIMEOUT_SECONDS = 10


class FoldLockedError(SunetppError):
    """Another process holds the fold's lock."""


@dataclass(frozen=True)
class Fold:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name.removeprefix("fold_")

    @property
    def final_checkpoint(self) -> Path:
        return find_checkpoint(self.folder / FINAL_CHECKPOINT)

    @property
    def latest_checkpoint(self) -> Path:
        return find_checkpoint(self.folder / LATEST_CHECKPOINT)

    @property
    def validation(self) -> Path:
        return self.folder / "validation"

    @property
    def summary_file(self) -> Path:
        """Written last, so its existence marks a complete validation."""
        return self.validation / "summary.json"

    @property
    def data_file(self) -> Path:
        """The training data's ``DataState``, for checkpoints that do not include it."""
        return self.folder / "sunetpp_data.json"

    def save_progress(self, finished_epochs: int, epoch_seconds: float) -> None:
        progress = {"finished_epochs": finished_epochs, "epoch_seconds": epoch_seconds}
        write_json(self.folder / _PROGRESS_FILE, progress)

    def read_progress(self) -> tuple[int, float | None]:
        """Return the number of finished epochs, and the duration of the last one in seconds."""
        if stored := read_json_or_empty(self.folder / _PROGRESS_FILE):
            return stored["finished_epochs"], stored["epoch_seconds"]
        return read_logged_progress(self.folder)

    def list_checkpoints(self) -> list[Path]:
        return list_checkpoints(self.folder)

    def load_newest_checkpoint(self) -> Checkpoint | None:
        """Load the checkpoint that --c uses. Files truncated by an in-place write are skipped."""
        best = find_checkpoint(self.folder / "checkpoint_best")
        paths = filter(
            is_complete_checkpoint, (self.final_checkpoint, self.latest_checkpoint, best)
        )
        return next(map(Checkpoint.load, paths), None)

    def get_training_data_state(self, checkpoint: Checkpoint) -> DataState | None:
        if checkpoint.record and checkpoint.record.data:
            return checkpoint.record.data
        return DataState.load(self.data_file)

    def read_reference_voxel_counts(self, file_extension: str) -> dict[str, dict[str, int]]:
        """Return the reference voxel count by case and label. Empty if the fold is unfinished."""
        if not is_complete_checkpoint(self.final_checkpoint):
            return {}
        counts = {
            Path(case["prediction_file"].replace("\\", "/")).name: case["metrics"]
            for case in read_json_or_empty(self.summary_file).get("metric_per_case", ())
        }
        if not all((self.validation / name).exists() for name in counts):
            return {}
        return {
            name.removesuffix(file_extension): {
                label: metrics["n_ref"] for label, metrics in labels.items()
            }
            for name, labels in counts.items()
        }

    def has_probabilities(self, cases: Collection[str]) -> bool:
        files = [self.validation / f"{case}.npz" for case in cases]
        if not all(zipfile.is_zipfile(f) and find_properties(f.parent, f.stem) for f in files):
            return False
        if record := ValidationRecord.load(self.validation):
            return record.has_probabilities
        # Other trainers do not delete an earlier run's files. Copying can shift mtimes slightly.
        checkpoint_mtime = self.final_checkpoint.stat().st_mtime
        return all(
            file.stat().st_mtime > checkpoint_mtime - _MTIME_TOLERANCE_SECONDS for file in files
        )

    def is_complete(self, file_extension: str, with_probabilities: bool) -> bool:
        cases, record = (
            self.read_reference_voxel_counts(file_extension),
            ValidationRecord.load(self.validation),
        )
        return (
            bool(cases)
            and (record is None or record.checkpoint == FINAL_CHECKPOINT)
            and (not with_probabilities or self.has_probabilities(cases))
        )

    def acquire_lock(self, timeout_seconds: float | None = None) -> BaseFileLock:
        """Lock the fold until the lock is released or this process exits. It is reentrant."""
        lock = FileLock(self.folder / ".training.lock", is_singleton=True)
        try:
            lock.acquire(
                timeout=_LOCK_TIMEOUT_SECONDS if timeout_seconds is None else timeout_seconds
            )
        except Timeout:
            raise FoldLockedError(
                f"Another process is training {self.folder}. Wait for it, or stop it and add --c."
            ) from None
        for directory in {path.parent for path in self.folder.rglob(f"{PARTIAL_PREFIX}*")}:
            remove_stale_temporary_files(directory, is_locked=True)
        return lock


def list_folds(model_directory: Path) -> list[Fold]:
    return [Fold(path) for path in sorted(model_directory.glob("fold_*")) if path.is_dir()]


def archive_files(directory: Path, patterns: Collection[str]) -> Path | None:
    """Move the files that match ``patterns`` to a new subdirectory, and return it, if any match."""
    outdated = [path for pattern in patterns for path in directory.glob(pattern)]
    if not outdated:
        return None
    archive = create_archive_directory(directory)
    for path in outdated:
        path.rename(archive / path.name)
    return archive


def create_archive_directory(directory: Path) -> Path:
    archive = directory / f"replaced_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
    archive.mkdir()
    return archive
