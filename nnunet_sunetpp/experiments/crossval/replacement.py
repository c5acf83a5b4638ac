"""Decides which stored folds `--replace` archives: the stale ones, and never any other."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import Model
from nnunet_sunetpp.experiments.crossval.advice import (
    CrossvalArguments,
    find_started_folds,
    format_retraining_advice,
    format_stored_commands,
)
from nnunet_sunetpp.experiments.crossval.requests import TrainingRequest
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.fold import Fold, archive_files
from nnunet_sunetpp.storage.model_versions import read_model_version, split_version
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.utils.reporting import log


def format_advice(
    dataset: Dataset,
    models: Sequence[Model],
    user_arguments: CrossvalArguments,
    options: Sequence[str],
) -> str:
    """Format the fix for data changed since preprocessing. `options` extend `user_arguments`."""
    snapshot = Snapshot(dataset)
    models = [model.resolve_version(dataset.results, dataset.version) for model in models]
    # A seed, a sweep or pretrained weights add to a model's directory name.
    directories = [
        directory
        for directory in sorted(dataset.results.glob("*__*__*"))
        for model in models
        if directory.name == model.directory_name or (options and _is_variant(directory, model))
    ]
    stale = [
        directory
        for directory in dict.fromkeys(directories)
        if any(_is_possibly_stale(snapshot, fold) for fold in find_started_folds(directory))
    ]
    if stale and "--prepare-only" not in options:
        advice = format_retraining_advice(dataset, stale, user_arguments)
        has_more = options or any(dataset.results / m.directory_name not in stale for m in models)
        return advice + ("\nThen repeat your command for the other runs." if has_more else "")
    arguments = replace(user_arguments, options=[*user_arguments.options, *options, "--replace"])
    command = arguments.format(dataset, [model.name for model in models])
    return f"To preprocess it again and continue, type:\n  {command}"


def resolve_conflicts(
    snapshot: Snapshot,
    requests: Sequence[TrainingRequest],
    user_arguments: CrossvalArguments,
    may_archive: bool,
) -> None:
    """Archive the stale folds of `requests`. If any conflict cannot be resolved, none is moved."""
    dataset, stale = snapshot.dataset, {}
    for request in requests:
        directory = dataset.results / request.model.directory_name
        conflicts = list(request.find_conflicts(snapshot))
        if current := next((conflict for conflict in conflicts if not conflict.is_stale), None):
            commands = format_stored_commands(
                dataset, [directory], replace(user_arguments, settings={})
            )
            raise SunetppError(
                f"{directory} holds another run of {request.model.name}: {current.reason}. Its "
                f"data is up to date, so --replace does not move it. To train with the new "
                f"settings, add one to the model's name, as in sunetpp:epochs=300, or move that "
                f"directory away. To continue the stored run, type:{commands}"
            )
        if conflicts:
            stale[directory] = conflicts
    if stale and not may_archive:
        reasons = (
            f"{path} is outdated: {conflicts[0].reason}." for path, conflicts in stale.items()
        )
        raise SunetppError(
            f"{' '.join(reasons)} {format_retraining_advice(dataset, stale, user_arguments)}"
        )
    for directory, conflicts in stale.items():
        _archive_folds(directory, [conflict.fold for conflict in conflicts])


def check_pretrained_not_needed(
    snapshot: Snapshot, requests: Sequence[TrainingRequest], fold_numbers: Sequence[int]
) -> None:
    """Without --pretrained, a fine-tuned model can only continue its up-to-date folds."""
    for request in (request for request in requests if request.settings.get("pretrained")):
        directory = snapshot.dataset.results / request.model.directory_name
        usable = {fold.name for fold in find_started_folds(directory)}
        usable -= {c.fold.name for c in request.find_conflicts(snapshot) if c.is_stale}
        if missing := [number for number in fold_numbers if str(number) not in usable]:
            raise SunetppError(
                f"Fold {missing[0]} of {request.model.name} has to start from pretrained weights. "
                f"Add --pretrained with the directory of the model that has them."
            )


def archive_earlier_fine_tunings(
    snapshot: Snapshot, named_models: Sequence[Model], marked_models: Sequence[Model]
) -> None:
    """A fine-tuned model's name changes with its source, so no request covers its stale folds."""
    for named, marked in zip(named_models, marked_models, strict=True):
        if named != marked:
            results = snapshot.dataset.results
            directory = results / named.resolve_version(results, snapshot.version).directory_name
            folds = [f for f in find_started_folds(directory) if _is_stale_fine_tuning(snapshot, f)]
            if folds:
                _archive_folds(directory, folds)


def _is_variant(directory: Path, model: Model) -> bool:
    base_name, *changes = split_version(model.directory_name)[0].split("+")
    stored_name, *stored_changes = split_version(directory.name)[0].split("+")
    is_same_version = model.version in (0, read_model_version(directory))
    return is_same_version and stored_name == base_name and {*changes} <= {*stored_changes}


def _is_possibly_stale(snapshot: Snapshot, fold: Fold) -> bool:
    """A fold without a record of its data is as stale as the preprocessed files."""
    if (checkpoint := fold.load_newest_checkpoint()) is None:
        return False
    return not fold.get_training_data_state(checkpoint) or bool(
        snapshot.find_changes_since_training(fold, checkpoint)
    )


def _is_stale_fine_tuning(snapshot: Snapshot, fold: Fold) -> bool:
    checkpoint = fold.load_newest_checkpoint()
    if not (checkpoint and checkpoint.record and checkpoint.record.pretrained):
        return False
    return bool(snapshot.find_changes_since_training(fold, checkpoint))


def _archive_folds(model_directory: Path, folds: Sequence[Fold]) -> None:
    for fold in folds:
        fold.acquire_lock().release()
    names = [fold.folder.name for fold in folds]
    archive = archive_files(model_directory, [*names, "test_*"])
    log.info("Moved the outdated %s to %s", ", ".join(names), archive)
