"""Finds a data set's finished runs, reads their records, and groups the seeds of each model."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import (
    BUDGET_OPTIONS,
    CATALOGUE,
    Model,
    get_held_out_directory,
    get_name_without_seed,
    get_versioned_name,
    parse_model,
)
from nnunet_sunetpp.experiments.compare.run_metadata import describe_training
from nnunet_sunetpp.experiments.crossval.advice import format_training_commands
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.fold import Fold, list_folds
from nnunet_sunetpp.storage.fold_consistency import get_model_signature
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.model_versions import join_version, list_model_versions, split_version
from nnunet_sunetpp.storage.records import Origin, TrainingRecord, ValidationRecord
from nnunet_sunetpp.storage.run_logs import read_logged_budget
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.versions import list_added_cases, read_versions
from nnunet_sunetpp.training.loop import sum_epoch_seconds

# The name of a user's test set cannot contain a dot.
LATER_CASES_NAME = "later.cases"


@dataclass
class FinishedFold:
    """Other trainers leave no ``training`` or ``validation`` record.

    ``later_cases`` are those of ``cases`` whose scans came after the fold's own validation.
    """

    files: Fold
    cases: list[str]
    budget_settings: dict[str, Any]
    budget: int | None
    iterations: int | None
    may_stop_early: bool
    log: dict[str, list[Any]]
    metadata: dict[str, str]
    training: TrainingRecord | None
    validation: ValidationRecord | None
    records_data: bool
    data_changes: list[str]
    later_cases: list[str] = field(default_factory=list)

    @property
    def origins(self) -> list[Origin]:
        return self.training.all_origins if self.training else []

    @property
    def training_seconds(self) -> float:
        return sum_epoch_seconds(
            self.log["epoch_start_timestamps"], self.log["epoch_end_timestamps"]
        )

    @property
    def minutes(self) -> float | None:
        """The time budget, or ``None`` if the budget was in epochs."""
        return self.budget_settings.get("minutes")


@dataclass(eq=False)
class Run:
    name: str
    model: StoredModel
    folds: dict[int, FinishedFold]

    @property
    def version(self) -> int:
        return self.model.version

    @property
    def seed(self) -> int | None:
        """``None`` for trainers from other packages."""
        return self.model.first_checkpoint.settings.get("seed")

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """The recorded training configuration, without the seed and the hardware."""
        first = self.model.first_checkpoint
        described = get_model_signature(first.plans, first.configuration_name, first.dataset_json)
        origins = {origin.name for fold in self.folds.values() for origin in fold.origins}
        described |= {"seed": None, "trainer": first.trainer_name, "version": self.version}
        return described | {"origins": origins}

    def is_repeat_of(self, other: "Run") -> bool:
        return None not in (self.seed, other.seed) and self.recipe == other.recipe

    def get_validation_folds(self) -> dict[str, int]:
        """Map each validation case to the number of the fold that predicted it."""
        pairs = [(case, number) for number, fold in self.folds.items() for case in fold.cases]
        return dict(reversed(pairs))

    def get_prediction_path(self, case: str, fold: int, file_extension: str) -> Path:
        if case in self.folds[fold].later_cases:
            directory = get_held_out_directory(self.model.folder, [fold], LATER_CASES_NAME)
            return directory / (case + file_extension)
        return self.folds[fold].files.validation / (case + file_extension)


def describe_groups(
    runs: Sequence[Run], get_value: Callable[[Run], Hashable], always: bool = False
) -> str:
    """Which of ``runs`` have which value. Empty if all have the same one, unless ``always``."""
    groups: dict[Hashable, list[str]] = {}
    for run in runs:
        groups.setdefault(get_value(run), []).append(run.name)
    text = "; ".join(f"{key} for {', '.join(names)}" for key, names in groups.items())
    return text if always or len(groups) > 1 else ""


def find_runs(
    dataset_snapshot: Snapshot,
    models: Sequence[str] | None,
    folds: Sequence[int] | None,
    seeds: Sequence[int] | None = None,
) -> list[Run]:
    """An entry of ``models`` without a seed or a version selects all of them."""
    dataset = dataset_snapshot.dataset
    order = {name: index for index, name in enumerate(CATALOGUE)}
    directories = {
        get_versioned_name(path, dataset_snapshot.version): path
        for path in sorted(dataset.results.glob("*__*__*"))
        if path.name.count("__") == 2
    }

    def get_sort_key(name: str) -> tuple[int, int]:
        model_name, version = split_version(get_name_without_seed(name))
        return order.get(model_name, len(order)), version

    stored = sorted(directories, key=get_sort_key)

    @cache
    def read_selected_run(name: str) -> Run | None:
        run = _read_run(dataset_snapshot, directories.get(name, dataset.results / name), folds)
        return run if run and (not seeds or run.seed is None or run.seed in seeds) else None

    runs = [] if models else list(filter(None, map(read_selected_run, stored)))

    def list_seed_runs(model: Model) -> list[Run]:
        names = (name for name in stored if get_name_without_seed(name) == model.name)
        return list(filter(None, map(read_selected_run, names)))

    def list_versions(model: Model) -> list[Model]:
        if dataset_snapshot.version == 1 and model.version <= 1:
            return [replace(model, version=0)]
        paths = [path for _, path in list_model_versions(dataset.results / model.directory_name)]
        finished = [
            other
            for other in (parse_model(name) for name in stored if directories[name] in paths)
            if model.version in (0, other.version)
            and (read_selected_run(other.directory_name) or list_seed_runs(other))
        ]
        exact = [other for other in finished if other.name == model.name]
        return exact or finished or [replace(model, version=model.version or dataset.version)]

    for model in (version for name in models or () for version in list_versions(parse_model(name))):
        exact_run, seed_runs = read_selected_run(model.directory_name), list_seed_runs(model)
        if not (exact_run or seed_runs):
            raise SunetppError(
                f"{dataset.results / model.directory_name} has no fold that is trained and "
                f"validated{' with these seeds' if seeds else ''}. Type:"
                f"{format_training_commands(dataset, [model.directory_name], folds, seeds)}"
            )
        runs += [exact_run, *filter(exact_run.is_repeat_of, seed_runs)] if exact_run else seed_runs
    if not runs:
        names = [path.name for path in directories.values()]
        raise SunetppError(
            f"{dataset.results} holds no finished run{' with these seeds' if seeds else ''}. Type:"
            f"{format_training_commands(dataset, names, folds, seeds)}"
        )
    if missing := set(seeds or ()) - {run.seed for run in runs}:
        raise SunetppError(f"None of these models has a finished run with seed {min(missing)}.")
    newest_version = max(run.version for run in runs)
    for run in (runs := list(dict.fromkeys(runs))):
        _add_later_cases(dataset_snapshot, run, newest_version)
    return runs


def _add_later_cases(dataset_snapshot: Snapshot, run: Run, version: int) -> None:
    """Give each fold of ``run`` the validation cases of ``version`` that it has not predicted."""
    dataset_json, splits = dataset_snapshot.dataset_json, dataset_snapshot.dataset.splits
    new_scans = {
        case
        for later in read_versions(dataset_json, run.version)
        for case, checksums in (later.added | later.corrected).items()
        if case in later.added or checksums.keys() - {case + dataset_json["file_ending"]}
    }
    new_scans -= list_added_cases(dataset_json, version)
    for number, fold in run.folds.items():
        cases = splits[number]["val"] if number < len(splits) else []
        fold.later_cases = sorted(new_scans.intersection(cases, dataset_snapshot.cases))
        fold.cases = sorted({*fold.cases, *fold.later_cases})


def _read_run(
    dataset_snapshot: Snapshot, directory: Path, requested_folds: Sequence[int] | None
) -> Run | None:
    present = {int(fold.name): fold for fold in list_folds(directory) if fold.name.isdecimal()}
    numbers = sorted(
        number for number in present if not requested_folds or number in requested_folds
    )
    cases = {
        n: list(present[n].read_reference_voxel_counts(dataset_snapshot.dataset.file_extension))
        for n in numbers
    }
    if not (finished := [number for number in numbers if cases[number]]):
        return None
    model = StoredModel.find(directory, finished)
    name = get_versioned_name(directory, dataset_snapshot.version)
    with suppress(SunetppError):  # A user-defined configuration may resemble a catalogue name.
        name = parse_model(name).name
    finished_folds = {
        n: _read_fold(dataset_snapshot, present[n], model.load_checkpoint(str(n)), cases[n])
        for n in finished
    }
    return Run(name, model, finished_folds)


def _read_fold(
    dataset_snapshot: Snapshot, fold: Fold, checkpoint: Checkpoint, cases: list[str]
) -> FinishedFold:
    settings, record = checkpoint.settings, checkpoint.record
    configured = {name: settings[name] for name in BUDGET_OPTIONS if settings.get(name) is not None}
    effective = configured | (
        {} if record and configured.get("iterations") else read_logged_budget(fold.folder)
    )
    steps = effective.get("iterations", 0)
    iterations = record.iterations if record else steps * checkpoint.finished_epochs
    may_stop_early = bool(settings.get("patience"))
    if "minutes" in configured:  # With a time budget, epochs only scales the schedule.
        del configured["epochs"]
    return FinishedFold(
        files=fold,
        cases=cases,
        budget_settings=configured or effective,
        budget=(steps * effective["epochs"] if may_stop_early else iterations) or None,
        iterations=iterations or None,
        may_stop_early=may_stop_early,
        log=checkpoint.content["logging"],
        metadata=describe_training(checkpoint),
        training=record,
        validation=ValidationRecord.load(fold.validation),
        records_data=fold.get_training_data_state(checkpoint) is not None,
        data_changes=dataset_snapshot.find_changes_since_training(fold, checkpoint),
    )


# Each model's name, and its runs in the order of their seeds
RunsByModel = dict[str, list[Run]]


def group_runs_by_model(runs: Sequence[Run], caveats: list[str]) -> RunsByModel:
    """Group ``runs`` by recorded recipe, since names omit ``--seed`` and SUNETPP_* overrides."""
    groups: list[list[Run]] = []
    for run in runs:
        same_recipe = [group for group in groups if run.is_repeat_of(group[0])]
        same_name = [
            group for group in same_recipe if _get_model_name(group[0]) == _get_model_name(run)
        ]
        for group in same_name or same_recipe:
            duplicate = next((other for other in group if other.seed == run.seed), None)
            if duplicate is None:
                group.append(run)
                break
            if same_name:
                caveats.append(f"{run.name} is left out: it has the same seed as {duplicate.name}.")
                break
        else:
            groups.append([run])
    names = [_get_model_name(group[0]) for group in groups]
    return {
        name if names.count(name) == 1 else group[0].name: sorted(group, key=lambda r: r.seed or 0)
        for name, group in zip(names, groups, strict=True)
    }


def find_model_name(runs_by_model: RunsByModel, text: str) -> str:
    """Return the key of ``runs_by_model`` for the model ``text``, by default its newest version."""
    model = replace(requested := parse_model(text), version=0)
    for name, runs in sorted(runs_by_model.items(), key=lambda item: -split_version(item[0])[1]):
        version = split_version(name)[1] or 1
        names = {split_version(n)[0] for n in (name, *(run.model.folder.name for run in runs))}
        if names & {model.name, model.directory_name} and requested.version in (0, version):
            return name
    raise SunetppError(
        f"{text} is not one of the compared models, which are {', '.join(runs_by_model)}."
    )


def _get_model_name(run: Run) -> str:
    return get_name_without_seed(join_version(run.model.folder.name, split_version(run.name)[1]))


def group_runs_by_version(runs: Sequence[Run]) -> list[list[Run]]:
    versions = sorted({run.version for run in runs})
    return [[run for run in runs if run.version == version] for version in versions]
