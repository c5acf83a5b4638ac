"""Predicts the held-out test cases with the ensemble of a model's folds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch

from nnunet_sunetpp.experiments.catalogue import get_held_out_directory
from nnunet_sunetpp.imaging.volumes.reader_views import read_reader_view
from nnunet_sunetpp.inference.loading import load_runner
from nnunet_sunetpp.inference.nnunet_outputs import predict_cases
from nnunet_sunetpp.inference.orientation import AS_STORED, get_training_orientations
from nnunet_sunetpp.inference.reorienting_runner import ReorientingRunner
from nnunet_sunetpp.storage.dataset import CaseFiles
from nnunet_sunetpp.storage.dataset_json import should_keep_orientations
from nnunet_sunetpp.storage.documents import read_json_or_empty
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.utils.atomic import write_json
from nnunet_sunetpp.utils.devices import choose_device

_RECORD_FILE_NAME = "sources.json"


def get_predictions_directory(
    snapshot: Snapshot, model_directory: Path, folds: Sequence[int | str]
) -> Path:
    return get_held_out_directory(
        model_directory, folds, snapshot.cohort.name if snapshot.cohort else ""
    )


def get_test_case_files(snapshot: Snapshot) -> dict[str, CaseFiles]:
    """Return the test cases, keyed by their file names without the cohort's prefix."""
    return snapshot.cohort.cases if snapshot.cohort else snapshot.test_cases


def is_predicted(
    snapshot: Snapshot, model_directory: Path, folds: Sequence[int], with_probabilities: bool
) -> bool:
    """Whether the stored predictions come from the current checkpoints and images."""
    directory = get_predictions_directory(snapshot, model_directory, folds)
    record = read_json_or_empty(directory / _RECORD_FILE_NAME)
    required_paths = [Fold(model_directory / f"fold_{fold}").final_checkpoint for fold in folds]
    required_paths += [directory / files.mask.name for files in snapshot.test_cases.values()]
    if not record or not all(map(Path.exists, required_paths)):
        return False
    probabilities = (directory / f"{case}.npz" for case in get_test_case_files(snapshot))
    has_probabilities = record.pop("has_probabilities") and all(map(is_zipfile, probabilities))
    is_current = record == _build_sources_record(snapshot, StoredModel.find(model_directory, folds))
    return is_current and (has_probabilities or not with_probabilities)


def has_saved_probabilities(directory: Path) -> bool:
    return bool(read_json_or_empty(directory / _RECORD_FILE_NAME).get("has_probabilities"))


def predict_test_set(
    snapshot: Snapshot, model: StoredModel, device: torch.device, save_probabilities: bool
) -> None:
    directory = get_predictions_directory(snapshot, model.folder, model.folds)
    (directory / _RECORD_FILE_NAME).unlink(missing_ok=True)
    record = _build_sources_record(snapshot, model) | {"has_probabilities": save_probabilities}
    runner: Any = ReorientingRunner(
        load_runner(model, device), model, _get_orientations(snapshot, model)
    )
    scans = (
        (case, runner.read(files.images)) for case, files in get_test_case_files(snapshot).items()
    )
    predict_cases(runner, scans, directory, save_probabilities)
    write_json(directory / _RECORD_FILE_NAME, record)


def predict_in_process(snapshot: Snapshot, model: StoredModel, save_probabilities: bool) -> None:
    """Predict in this process on the default device, after waiting for the directory's lock."""
    directory = get_predictions_directory(snapshot, model.folder, model.folds)
    directory.mkdir(exist_ok=True)
    lock = Fold(directory).acquire_lock(timeout_seconds=-1)
    try:
        predict_test_set(snapshot, model, choose_device(None), save_probabilities)
    finally:
        lock.release()


def _build_sources_record(snapshot: Snapshot, model: StoredModel) -> dict[str, Any]:
    images = [path for files in snapshot.test_cases.values() for path in files.images]
    digests = {path.name: snapshot.contents[path].file for path in images}
    sources: dict[str, Any] = {"weights": model.compute_fingerprint(), "images": digests}
    reader = model.processing.reader
    if snapshot.cohort or reader.endswith("WithReorient"):
        return sources
    # A record without "orientation" comes from a prediction of the arrays as they are stored.
    stored_orientations = {
        view.orientation for path in images if (view := read_reader_view(path, reader))
    }
    target = _get_orientations(snapshot, model)[:1]
    if target not in ([], [AS_STORED]) and stored_orientations - set(target):
        sources["orientation"] = target[0]
    return sources


def _get_orientations(snapshot: Snapshot, model: StoredModel) -> list[str]:
    is_as_stored = should_keep_orientations(snapshot.dataset_json) and not snapshot.cohort
    return get_training_orientations(model, AS_STORED if is_as_stored else None)
