"""Executes a job, with the functions that nnUNetv2_train calls."""

import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import Model
from nnunet_sunetpp.experiments.crossval.jobs import (
    FOLD_LOCKED_EXIT_STATUS,
    Job,
    compute_plans_checksum,
)
from nnunet_sunetpp.experiments.crossval.requests import TrainingRequest
from nnunet_sunetpp.experiments.held_out import is_predicted, predict_test_set
from nnunet_sunetpp.inference.loading import find_trainer
from nnunet_sunetpp.storage.checkpoint import is_complete_checkpoint
from nnunet_sunetpp.storage.cohorts import Cohort
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.documents import read_json
from nnunet_sunetpp.storage.fold import Fold, FoldLockedError, archive_files
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.plans import read_plans
from nnunet_sunetpp.storage.run_logs import TRAINER_ATTRIBUTES
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.versions import get_version_name, get_version_number
from nnunet_sunetpp.trainers.base import Trainer
from nnunet_sunetpp.training.spec import RUN_SPEC_KEY


def is_job_done(job: Job, snapshot: Snapshot) -> bool:
    if job.is_test:
        return is_predicted(snapshot, Path(job.model_folder), job.folds, job.save_probabilities)
    return Fold(job.folder).is_complete(snapshot.dataset.file_extension, job.save_probabilities)


def main() -> None:
    run_job(Job.from_json(read_json(Path(sys.argv[1]))))


def run_job(job: Job) -> None:
    job.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = Fold(job.folder).acquire_lock(timeout_seconds=-1 if job.waits_for_others else 0)
    except FoldLockedError:
        sys.exit(FOLD_LOCKED_EXIT_STATUS)
    device = torch.device(job.device)
    torch.backends.cudnn.benchmark = True
    try:
        dataset = Dataset.find(Path(job.model_folder).parent.name)
        cohort = Cohort.read(job.cohort, job.cohort_folder, dataset) if job.cohort else None
        snapshot = Snapshot(dataset, cohort)
        request = None if job.is_test else get_validated_request(job, snapshot)
        if is_job_done(job, snapshot):
            return
        if request is None:
            model = StoredModel.find(job.model_folder, job.folds)
            predict_test_set(snapshot, model, device, job.save_probabilities)
        else:
            _train_fold(job, request, snapshot)
    finally:
        lock.release()


def get_validated_request(job: Job, snapshot: Snapshot) -> TrainingRequest:
    """Raise ``SunetppError`` if the plans or the fold changed while ``job`` was queued."""
    trainer, plans_name, configuration = Path(job.model_folder).name.split("__")
    model = Model(trainer, plans_name, configuration)
    if job.spec is None or job.plans_checksum != compute_plans_checksum(snapshot.dataset, model):
        raise SunetppError(
            f"{plans_name} or nnunet-sunetpp changed while this job waited. Run the command again."
        )
    request = TrainingRequest(model, job.spec)
    if conflict := request.describe_conflict(snapshot, fold_number=job.folds[0]):
        raise SunetppError(f"{job.folder} now holds another run: {conflict}.")
    return request


def build_trainer(
    job: Job, request: TrainingRequest, dataset: Dataset, is_resuming: bool
) -> nnUNetTrainer:
    model, spec = request.model, request.spec
    plans = read_plans(dataset.get_plans_path(model.plans)) | {"continue_training": is_resuming}
    trainer = find_trainer(model.trainer)(
        plans=plans | ({RUN_SPEC_KEY: spec.to_json()} if request.plans else {}),
        configuration=model.configuration,
        fold=job.folds[0],
        dataset_json=spec.dataset_json,
        device=torch.device(job.device),
    )
    if not request.plans:
        _apply_budget(trainer, spec.overrides)
    return trainer


def _train_fold(job: Job, request: TrainingRequest, snapshot: Snapshot) -> None:
    fold = Fold(job.folder)
    # Other trainers write their checkpoints in place, so a killed process can truncate one.
    archive_files(
        fold.folder, [p.name for p in fold.list_checkpoints() if not is_complete_checkpoint(p)]
    )
    is_trained = fold.final_checkpoint.exists()
    is_resuming = not is_trained and bool(fold.list_checkpoints())
    plans, configuration = request.model.plans, request.model.configuration
    trainer = build_trainer(job, request, snapshot.dataset, is_resuming)
    if not isinstance(trainer, Trainer):
        if (version := get_version_number(trainer.dataset_json)) < snapshot.version:
            raise SunetppError(
                f"{request.model.trainer} is not one of this package's trainers, so it cannot "
                f"train or validate the earlier version {get_version_name(version)}."
            )
        if not fold.list_checkpoints():
            if changes := snapshot.find_preprocessing_changes([(plans, configuration)]):
                raise SunetppError(f"The data changed while this job waited: {'; '.join(changes)}.")
            reader = trainer.plans_manager.plans["image_reader_writer"]
            snapshot.get_reader_view(reader).state.save(fold.data_file)
    maybe_load_checkpoint(trainer, is_resuming, is_trained)
    if job.pretrained_checkpoint and not (is_resuming or is_trained):
        trainer.start_from(Path(job.pretrained_checkpoint))
    fold.summary_file.unlink(missing_ok=True)
    if not is_trained:
        try:
            trainer.run_training()
        except (
            SystemExit
        ) as exit_error:  # Its status 0 would mark the unfinished job as successful.
            raise SunetppError(
                "Training was stopped by a signal. Run the same command again to continue it."
            ) from exit_error
    trainer.perform_actual_validation(job.save_probabilities)


def _apply_budget(trainer: nnUNetTrainer, budget: Mapping[str, int]) -> None:
    for setting, value in budget.items():
        setattr(trainer, TRAINER_ATTRIBUTES[setting], value)
    if "batch_size" in budget:
        # The trainer reads batch_size from its configuration, and saves two copies of the plans.
        saved_plans = (trainer.plans_manager.plans, trainer.my_init_kwargs["plans"])
        copies = [plans["configurations"][trainer.configuration_name] for plans in saved_plans]
        for configuration in (trainer.configuration_manager.configuration, *copies):
            configuration["batch_size"] = budget["batch_size"]
