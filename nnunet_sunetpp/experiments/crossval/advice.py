"""Builds the crossval commands that repeat or continue stored runs, from their stored settings."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import (
    BUDGET_OPTIONS,
    Model,
    get_versioned_name,
    parse_model,
)
from nnunet_sunetpp.experiments.crossval.fine_tuning import find_pretrained_directory
from nnunet_sunetpp.experiments.crossval.requests import drop_overridden_budget, resolve_request
from nnunet_sunetpp.settings import (
    MACHINE_SETTINGS,
    Settings,
    drop_none_values,
    read_environment_overrides,
    resolve_planned_settings,
)
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.cohorts import read_registered_cohorts
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.fold import Fold, list_folds
from nnunet_sunetpp.storage.plans import read_plans
from nnunet_sunetpp.storage.records import ValidationRecord
from nnunet_sunetpp.storage.run_logs import read_logged_budget
from nnunet_sunetpp.utils.shell_commands import format_command

_PRETRAINED_PLACEHOLDER = "PRETRAINED_MODEL"


@dataclass
class CrossvalArguments:
    """The arguments of a `sunetpp crossval` command, other than its data set and models."""

    folds: Sequence[int] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    options: Sequence[str] = ()

    def format(self, dataset: Dataset, model_names: Sequence[str]) -> str:
        command: list[object] = ["sunetpp", "crossval", dataset.number]
        command += ["--models", *model_names] if model_names else []
        command += ["--folds", *self.folds] if self.folds else []
        # An empty value unsets a variable that the user's shell has exported.
        variables = dict.fromkeys(
            sorted(read_environment_overrides().keys() - MACHINE_SETTINGS), ""
        )
        for name, value in self.settings.items():
            if name in BUDGET_OPTIONS:
                command += [f"--{name.replace('_', '-')}", value]
                variables.pop(name, None)
            else:
                variables[name] = value
        return format_command([*command, *self.options], variables)


def find_started_folds(model_directory: Path) -> list[Fold]:
    """The numbered folds that have a checkpoint."""
    folds = (fold for fold in list_folds(model_directory) if fold.name.isdecimal())
    return [fold for fold in folds if fold.load_newest_checkpoint()]


def format_retraining_advice(
    dataset: Dataset,
    model_directories: Iterable[Path],
    user_arguments: CrossvalArguments | None = None,
) -> str:
    """Format the commands that retrain stale models. `user_arguments` override the stored ones."""
    user_arguments = user_arguments or CrossvalArguments()
    user_arguments = replace(user_arguments, options=[*user_arguments.options, "--replace"])
    return (
        "To preprocess the data again where needed, move the outdated folds aside and train them "
        f"again, type:{format_stored_commands(dataset, model_directories, user_arguments)}"
    )


def format_training_commands(
    dataset: Dataset,
    directory_names: Sequence[str],
    folds: Sequence[int] | None,
    seeds: Sequence[int] | None,
) -> str:
    """Format the commands that train `folds` and `seeds`. Without names, use the default models."""
    user_arguments = CrossvalArguments(
        folds or (), options=["--seeds", *map(str, seeds)] if seeds else []
    )
    directories = [dataset.results / name for name in directory_names]
    directories = list(filter(find_started_folds, directories)) or directories
    return (
        format_stored_commands(dataset, directories, user_arguments)
        or f"\n  {user_arguments.format(dataset, [])}"
    )


def format_stored_commands(
    dataset: Dataset,
    model_directories: Iterable[Path],
    user_arguments: CrossvalArguments | None = None,
) -> str:
    """One indented line for each group of models with equal arguments, each after a line break."""
    user_arguments = user_arguments or CrossvalArguments()
    groups: list[tuple[CrossvalArguments, list[str]]] = []
    for directory in model_directories:
        model = _parse_directory_name(get_versioned_name(directory, dataset.version))
        stored = _read_arguments(dataset, model, directory)
        settings = drop_overridden_budget(stored.settings, user_arguments.settings) | dict(
            user_arguments.settings
        )
        if "--seeds" in user_arguments.options:
            settings.pop("seed", None)
        options = [
            *(word for word in stored.options if word not in user_arguments.options),
            *user_arguments.options,
        ]
        arguments = CrossvalArguments(user_arguments.folds or stored.folds, settings, options)
        if names := next((names for other, names in groups if other == arguments), None):
            names.append(model.name)
        else:
            groups.append((arguments, [model.name]))
    # A fine-tuned model may start from one of the others.
    groups.sort(key=lambda group: "--pretrained" in group[0].options)
    lines = [f"\n  {arguments.format(dataset, names)}" for arguments, names in groups]
    if any(_PRETRAINED_PLACEHOLDER in arguments.options for arguments, _ in groups):
        lines.append(
            f"\nReplace {_PRETRAINED_PLACEHOLDER} with the directory of the model that the "
            f"training started from. It is no longer in {dataset.results.parent}."
        )
    return "".join(lines)


def _parse_directory_name(name: str) -> Model:
    try:
        return parse_model(name)
    except SunetppError:  # A custom configuration name whose suffix is not a valid setting
        trainer, plans_name, configuration = name.split("__")
        return Model(trainer, plans_name, configuration)


def _read_arguments(dataset: Dataset, model: Model, directory: Path) -> CrossvalArguments:
    folds = find_started_folds(directory)
    if not folds or not (checkpoint := folds[0].load_newest_checkpoint()):
        return CrossvalArguments()
    options = []
    if "pretrained" in model.settings or (checkpoint.record and checkpoint.record.pretrained):
        source = find_pretrained_directory(dataset, checkpoint)
        options += ["--pretrained", str(source or _PRETRAINED_PLACEHOLDER)]
    for name, cohort_directory in read_registered_cohorts(dataset).items():
        if any(directory.glob(f"test_set_{name}_folds_*")) and Path(cohort_directory).is_dir():
            options += [f"--test-set={name}={cohort_directory}"]
    validation = ValidationRecord.load(folds[0].validation)
    options += ["--no-ensembles"] if validation and not validation.has_probabilities else []
    fold_numbers = sorted(int(fold.name) for fold in folds)
    has_all_folds = fold_numbers == list(range(len(dataset.splits)))
    settings = _read_settings(dataset, model, checkpoint)
    return CrossvalArguments(() if has_all_folds else fold_numbers, settings, options)


def _read_settings(dataset: Dataset, model: Model, checkpoint: Checkpoint) -> dict[str, Any]:
    """The budget, and each stored setting that neither the model's name nor a default gives."""
    if not checkpoint.is_ours:
        return dict(read_logged_budget(checkpoint.path.parent))
    configuration = checkpoint.plans["configurations"][checkpoint.configuration_name]
    stored = drop_none_values(Settings.from_configuration(configuration).to_json())
    if "iterations" not in stored and checkpoint.record and checkpoint.finished_epochs:
        # The epochs were passes over the slices, but crossval takes a number of iterations.
        stored["iterations"] = checkpoint.record.iterations // checkpoint.finished_epochs
    budget_names = ("minutes" if "minutes" in stored else "epochs", "iterations")
    budget = {name: stored[name] for name in budget_names if name in stored}
    defaults: dict[str, Any] = {}
    with suppress(SunetppError, KeyError):  # Without the plans or the trainer, all are stated.
        plans = read_plans(dataset.get_plans_path(model.plans))
        parent = Model(model.trainer, model.plans, model.parent)
        resolved = resolve_request(dataset, parent, plans, budget | model.settings).settings
        # Planning again discards the settings in the plans.
        planned = resolve_planned_settings(plans, model.parent)
        defaults = {name: value for name, value in resolved.items() if name not in planned}
    non_default_settings = {
        n: v for n, v in stored.items() if v != defaults.get(n) and n != "epochs"
    }
    return {
        name: value
        for name, value in (budget | non_default_settings).items()
        if name not in model.settings
    }
