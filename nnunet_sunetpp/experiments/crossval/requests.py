"""Resolves the requested models and budget into training requests, before any job starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import Model
from nnunet_sunetpp.experiments.crossval.preparation import Preparation
from nnunet_sunetpp.inference.loading import find_trainer
from nnunet_sunetpp.settings import PLANNING_SETTINGS, PLANS_KEY, Settings
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.fold import Fold, list_folds
from nnunet_sunetpp.storage.fold_consistency import (
    describe_signature_differences,
    get_model_signature,
)
from nnunet_sunetpp.storage.model_versions import get_version_dataset_json
from nnunet_sunetpp.storage.run_logs import TRAINER_ATTRIBUTES, read_logged_budget
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.versions import get_version_number, list_cases_since
from nnunet_sunetpp.trainers.base import Trainer
from nnunet_sunetpp.trainers.sunetpp import BaselineTunedTrainer
from nnunet_sunetpp.training.laterality import find_sided_labels
from nnunet_sunetpp.training.spec import (
    NNUNET_DEFAULT_ITERATIONS,
    PlannedConfiguration,
    RunSpec,
    UnusedSettingError,
    resolve_plans,
)

_SETTING_NAMES = [setting.name for setting in fields(Settings)]


@dataclass
class FoldConflict:
    """A stored fold that differs from a request. Stale means other data, split or plans."""

    fold: Fold
    reason: str
    is_stale: bool = True


@dataclass
class TrainingRequest:
    """For another package's trainer, ``spec`` has the plans as they are stored."""

    model: Model
    spec: RunSpec

    @property
    def plans(self) -> dict[str, Any] | None:
        """The plans as the run will save them, or ``None`` for another package's trainer."""
        return self.spec.plans if self._is_ours else None

    @cached_property
    def _is_ours(self) -> bool:
        return issubclass(find_trainer(self.model.trainer), Trainer)

    @property
    def settings(self) -> dict[str, Any]:
        if self.plans is None:
            return dict(self.spec.overrides)
        return self.plans["configurations"][self.model.configuration][PLANS_KEY]

    def describe_conflict(self, snapshot: Snapshot, fold_number: int | None = None) -> str:
        """Return the first conflict with a stored fold, or with ``fold_number`` only, or ""."""
        conflicts = (
            c
            for c in self.find_conflicts(snapshot)
            if fold_number is None or c.fold.name == str(fold_number)
        )
        return next((conflict.reason for conflict in conflicts), "")

    def find_conflicts(self, snapshot: Snapshot) -> Iterator[FoldConflict]:
        dataset = snapshot.dataset
        splits = {str(number): split for number, split in enumerate(dataset.splits)}
        for fold in list_folds(dataset.results / self.model.directory_name):
            if (checkpoint := fold.load_newest_checkpoint()) is None:
                continue
            label_digests = checkpoint.record.label_digests if checkpoint.record else {}
            used = {
                "train": {*label_digests},
                "val": {*fold.read_reference_voxel_counts(dataset.file_extension)},
            }
            split, version = splits.get(fold.name, {}), get_version_number(checkpoint.dataset_json)
            later_cases = list_cases_since(snapshot.dataset_json, version)
            if changes := snapshot.find_changes_since_training(fold, checkpoint):
                yield FoldConflict(
                    fold, f"since fold {fold.name} was trained, {'; '.join(changes)}"
                )
            elif any(
                used[partition] and (used[partition] ^ {*split[partition]}) - later_cases
                for partition in used.keys() & split
            ):
                reason = f"fold {fold.name} had other cases than the splits give it now"
                yield FoldConflict(fold, reason)
            else:
                stored, requested = self._describe_runs(checkpoint)
                if differences := describe_signature_differences(stored, requested):
                    # With equal settings, the difference comes from the plans.
                    is_stale = all(stored.get(n) == requested.get(n) for n in _SETTING_NAMES)
                    yield FoldConflict(fold, f"in fold {fold.name}, {differences}", is_stale)

    def _describe_runs(self, checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the signatures of the stored run and of the requested run, for comparison."""
        if self.plans is None:
            logged = read_logged_budget(checkpoint.path.parent)
            return {name: logged.get(name, v) for name, v in self.settings.items()}, self.settings
        name = self.model.configuration
        stored = get_model_signature(checkpoint.plans, name, checkpoint.dataset_json)
        return stored, self.spec.model_signature


def resolve_requests(
    preparation: Preparation,
    models: Sequence[Model],
    common_settings: Mapping[str, Any],
    sweeps: Mapping[str, Sequence[Any]],
    seeds: Sequence[int] = (),
) -> list[TrainingRequest]:
    """Vary one setting of ``sweeps`` at a time, in each of ``models`` that supports it."""
    requests, swept = {}, set()
    for model in models:
        base = _build_request(preparation, model, common_settings)
        variants = list(_expand_sweeps(preparation, base, common_settings, sweeps))
        swept |= {name for name, _ in variants}
        for variant in [variant for _, variant in variants] or [base]:
            for request in _expand_seeds(preparation, variant, common_settings, seeds):
                requests[request.model.directory_name] = request
    if unused := set(sweeps) - swept:
        raise SunetppError(f"None of these models has a use for {', '.join(sorted(unused))}.")
    unbudgeted = [
        request.model.trainer
        for request in requests.values()
        if "epochs" not in request.settings and request.model.trainer != "nnUNetTrainer"
    ]
    if unbudgeted and len(requests) > 1:
        raise SunetppError(
            f"{unbudgeted[0]} may train for another number of epochs than the other models. Give "
            "all models the same budget with --epochs."
        )
    return list(requests.values())


def drop_overridden_budget(
    settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return ``settings`` without epochs and minutes if ``overrides`` sets either of them."""
    budget_names = {"epochs", "minutes"}
    overridden_names = (
        budget_names if any(overrides.get(budget_name) for budget_name in budget_names) else set()
    )
    return {name: value for name, value in settings.items() if name not in overridden_names}


def _expand_seeds(
    preparation: Preparation,
    request: TrainingRequest,
    common_settings: Mapping[str, Any],
    seeds: Sequence[int],
) -> Iterator[TrainingRequest]:
    """Yield a request per seed. The directory without a seed suffix keeps its stored seed, or 0."""
    model, results = request.model, preparation.dataset.results
    version = preparation.dataset.version
    if not seeds or "seed" in model.settings:
        yield request
        return
    checkpoints = (
        fold.load_newest_checkpoint() for fold in list_folds(results / model.directory_name)
    )
    base_seed = next(
        (checkpoint.settings.get("seed") for checkpoint in checkpoints if checkpoint), 0
    )
    for seed in seeds:
        seeded_model = model.copy_with_changes({"seed": seed}).resolve_version(results, version)
        is_base_seed = seed == base_seed and request.plans is not None
        if is_base_seed and not list_folds(results / seeded_model.directory_name):
            yield _build_request(preparation, model, {**common_settings, "seed": seed})
        else:
            yield _build_request(preparation, seeded_model, common_settings)


def _expand_sweeps(
    preparation: Preparation,
    base: TrainingRequest,
    common_settings: Mapping[str, Any],
    sweeps: Mapping[str, Sequence[Any]],
) -> Iterator[tuple[str, TrainingRequest]]:
    for name, values in sweeps.items():
        for value in values if _is_setting_supported(base, name) else ():
            try:
                variant = _build_request(
                    preparation, base.model.copy_with_changes({name: value}), common_settings
                )
            except UnusedSettingError:
                break
            yield name, base if variant.settings == base.settings else variant


def _is_setting_supported(request: TrainingRequest, setting: str) -> bool:
    if setting == "se_ratio":
        return bool(request.settings.get("squeeze_excitation"))
    # A sweep of slices skips the baseline. Its stacked variant is the model nnunet-2d-5slices.
    is_baseline_stack = (request.model.trainer, setting) == ("BaselineTrainer", "slices")
    return request.plans is not None and not is_baseline_stack


def _build_request(
    preparation: Preparation, model: Model, common_settings: Mapping[str, Any]
) -> TrainingRequest:
    trainer, dataset = find_trainer(model.trainer), preparation.dataset
    model = model.resolve_version(dataset.results, dataset.version)
    if model.settings.get("minutes") and "epochs" in model.settings:
        raise SunetppError(f"{model.name} has two budgets. Give it either epochs or minutes.")
    if planned := set(model.changes) & PLANNING_SETTINGS:
        raise SunetppError(
            f"{planned.pop()} changes the preprocessed data, so it cannot differ between the "
            f"models of one planner. Set it as a SUNETPP_ variable before those plans are made."
        )
    plans = preparation.plan(model)
    configuration = PlansManager(plans).get_configuration(model.configuration)
    if configuration.previous_stage_name:
        raise SunetppError(
            f"{model.name} is a cascade, whose stages depend on each other. Train it with "
            f"nnUNetv2_train. sunetpp compare will find it."
        )
    overrides = {
        name: value for name, value in common_settings.items() if name not in model.settings
    }
    overrides = drop_overridden_budget(overrides, model.settings)
    # Ignore the batch_size override for 3D networks: it counts 2D patches.
    if len(configuration.patch_size) == 3 and not getattr(trainer, "network_class", None):
        overrides.pop("batch_size", None)
    if "resize" not in configuration.configuration.get(PLANS_KEY, {}):
        overrides = {n: value for n, value in overrides.items() if n not in PLANNING_SETTINGS}
    if issubclass(trainer, Trainer):
        # Set the budget explicitly, since the paper recipes have different defaults.
        budget = {"iterations": NNUNET_DEFAULT_ITERATIONS}
        if not issubclass(trainer, BaselineTunedTrainer):  # It chooses its own number of epochs.
            budget["epochs"] = Settings().epochs
        budget = drop_overridden_budget(budget, overrides | model.settings)
        overrides = {n: value for n, value in budget.items() if n not in model.settings} | overrides
    elif unknown := [*model.settings, *overrides.keys() & {"minutes"}]:
        raise SunetppError(
            f"{model.trainer} is not one of this package's trainers, so it has no setting "
            f"{unknown[0]}. The model nnunet-2d is nnU-Net's own network and recipe, with settings."
        )
    else:
        overrides = {name: value for name, value in overrides.items() if name in TRAINER_ATTRIBUTES}
    return resolve_request(dataset, model, plans, overrides)


def resolve_request(
    dataset: Dataset, model: Model, plans: dict[str, Any], overrides: dict[str, Any]
) -> TrainingRequest:
    trainer = find_trainer(model.trainer)
    directory = dataset.results / model.directory_name
    dataset_json = get_version_dataset_json(directory, dataset.dataset_json)
    if issubclass(trainer, Trainer):
        planned = PlannedConfiguration(plans, model.configuration, dataset_json)
        recipe = trainer.build_recipe(planned)
        plans = resolve_plans(
            recipe, planned, overrides, lambda: bool(find_sided_labels(Snapshot(dataset)))
        )
    return TrainingRequest(model, RunSpec(plans, model.configuration, dataset_json, overrides))
