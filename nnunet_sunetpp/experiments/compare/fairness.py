"""Checks, from what was recorded, that runs can be compared."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from nnunet_sunetpp import networks
from nnunet_sunetpp.errors import SunetppError, format_truncated_list
from nnunet_sunetpp.experiments.catalogue import CATALOGUE, parse_model, serialize_value
from nnunet_sunetpp.experiments.compare.budgets import TIME_TOLERANCE, find_stalls
from nnunet_sunetpp.experiments.compare.run_metadata import NOT_RECORDED, RELEASE
from nnunet_sunetpp.experiments.compare.runs import (
    FinishedFold,
    Run,
    RunsByModel,
    describe_groups,
    group_runs_by_version,
)
from nnunet_sunetpp.inference.loading import find_trainer
from nnunet_sunetpp.settings import Settings
from nnunet_sunetpp.storage.architecture import get_network_defaults
from nnunet_sunetpp.storage.checkpoint import FINAL_CHECKPOINT
from nnunet_sunetpp.storage.model_versions import split_version
from nnunet_sunetpp.storage.records import Origin
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.versions import get_version_name, list_added_cases, list_cases_since


def find_changes(dataset_snapshot: Snapshot, runs: Sequence[Run]) -> list[str]:
    """One sentence for each way in which the data has changed since runs were trained on it."""
    runs_by_change: dict[str, list[str]] = {}
    for run in runs:
        changes = [change for fold in run.folds.values() for change in fold.data_changes]
        is_current = run.version == dataset_snapshot.version
        if is_current and not changes and not all(fold.records_data for fold in run.folds.values()):
            used = tuple(run.model.folder.name.split("__")[1:])
            changes = dataset_snapshot.find_preprocessing_changes([(used[0], used[1])])
        if changes:
            runs_by_change.setdefault("; ".join(dict.fromkeys(changes)), []).append(run.name)
    return [
        f"The data has changed since the training of {', '.join(names)}: {changes}."
        for changes, names in runs_by_change.items()
    ]


def find_problems(dataset_snapshot: Snapshot, runs: Sequence[Run]) -> list[str]:
    """Describe each reason that ``runs`` are not comparable, except unequal budgets."""
    problems = []
    if groups := describe_groups(runs, lambda run: ", ".join(map(str, run.folds))):
        problems.append(f"The finished folds differ: {groups}.")
    if any(fold.minutes for run in runs for fold in run.folds.values()):
        problems += [*_find_overruns(runs), *find_stalls(runs)]
    # A run from crossval --pretrained declares that in its name, and gets only a caveat.
    undeclared_runs = [
        run for run in runs if _describe_initial_weights(run) and not run.recipe["pretrained"]
    ]
    for version_runs in group_runs_by_version(undeclared_runs):
        if groups := describe_groups(version_runs, _describe_initial_weights):
            problems.append(f"The initial weights differ: {groups}.")
    later_cases = list_cases_since(dataset_snapshot.dataset_json, min(run.version for run in runs))
    for number in sorted({number for run in runs for number in run.folds}):
        same_number_folds = [run.folds[number] for run in runs if number in run.folds]
        records = [fold.training for fold in same_number_folds if fold.training]
        for subset, sets in (
            ("validation", {frozenset(fold.cases) for fold in same_number_folds}),
            ("training", {frozenset(record.label_digests) - later_cases for record in records}),
        ):
            if len(sets) > 1:
                problems.append(f"The runs had different {subset} cases in fold {number}.")
    for run in runs:
        for number, fold in run.folds.items():
            problems += (
                f"Fold {number} of {run.name} {p}"
                for p in _find_fold_problems(dataset_snapshot, number, fold)
            )
    return problems


def check_cohort_leakage(dataset_snapshot: Snapshot, runs: Sequence[Run]) -> None:
    """Raise if a test case was in the training data. Run records suffice if raw data is missing."""
    dataset_snapshot.check_test_set_overlap()
    for run in runs:
        folds, signatures = run.folds.values(), dict[str, list[str]]()
        for data in (fold.training.data for fold in folds if fold.training and fold.training.data):
            signatures |= {
                case: case_record.get("signatures", []) for case, case_record in data.cases.items()
            }
        origins = [Origin(run.name, cases=signatures), *(o for fold in folds for o in fold.origins)]
        for origin in origins:
            if leaked_cases := dataset_snapshot.find_pretraining_leaks(
                origin, list(dataset_snapshot.test_cases)
            ):
                raise SunetppError(
                    f"The test set overlaps with the training data of "
                    f"{origin.name}, which has the scan or the patient of "
                    f"{format_truncated_list(leaked_cases)}. Remove these cases from the test set."
                )


def find_caveats(dataset_snapshot: Snapshot, runs_by_model: RunsByModel) -> list[str]:
    """Return a sentence for each limitation that does not make the comparison unfair."""
    caveats, runs = [], [run for model_runs in runs_by_model.values() for run in model_runs]
    scored = set.intersection(*(set(run.get_validation_folds()) for run in runs))
    newest_version = max(run.version for run in runs)
    cases = dataset_snapshot.cases.keys() - list_added_cases(
        dataset_snapshot.dataset_json, newest_version
    )
    if newest_version < dataset_snapshot.version:
        caveats.append(
            f"None of these models has trained on {get_version_name(dataset_snapshot.version)}, "
            f"so its added cases are not validated."
        )
    caveats += [f"{s} {describe_budgets(runs_by_model)}" for s in describe_versions(runs_by_model)]
    if len(scored) < len(cases):
        shared = set.intersection(*(set(run.folds) for run in runs))
        caveats.append(
            f"This is only a part of the cross-validation: {len(shared)} "
            f"of {len(dataset_snapshot.dataset.splits)} folds, with {len(scored)} of "
            f"{len(cases)} cases."
        )
    if any(fold.minutes for run in runs for fold in run.folds.values()):
        caveats.append(
            "The budget is training time, so the numbers of iterations differ. The result may be "
            "different on another machine, or if other programs were running."
        )
    if len({fold.metadata[RELEASE] for run in runs for fold in run.folds.values()}) > 1:
        releases = describe_groups(runs, _list_releases, always=True)
        caveats.append(
            f"The nnU-Net releases differ: {releases}. Patch "
            f"sampling, image orientation and speed can change between releases."
        )
    if not any(files.images for files in dataset_snapshot.cases.values()):
        caveats.append(
            "The raw images are not here, so changed or repeated scans could not be detected."
        )
    for name, model_runs in runs_by_model.items():
        folds = [fold for run in model_runs for fold in run.folds.values()]
        if mismatches := [
            f"{n}={serialize_value(v)}" for n, v in _find_unexpected_settings(model_runs[0]).items()
        ]:
            caveats.append(f"{name} is not what its name says: it has {', '.join(mismatches)}.")
        if any(fold.may_stop_early for fold in folds):
            caveats.append(
                f"The score of {name} is optimistic: it stops early on its validation fold."
            )
        origins = [origin for fold in folds for origin in fold.origins]
        if origins:
            names = format_truncated_list(list(dict.fromkeys(origin.name for origin in origins)))
            caveats.append(f"{name} started from pretrained weights: {names}.")
        unknown = {
            "its training cases": any(fold.training is None for fold in folds),
            "its first weights": not all(map(_describe_initial_weights, model_runs)),
            "which cases its pretrained weights saw": any(o.cases is None for o in origins),
            "the content of its images": not all(fold.records_data for fold in folds),
            "which checkpoint it validated": any(fold.validation is None for fold in folds),
            "its budget": any(fold.budget is None for fold in folds),
        }
        if missing := [field_name for field_name, is_unknown in unknown.items() if is_unknown]:
            caveats.append(f"{name} did not record {', or '.join(missing)}, so that is unchecked.")
    return caveats


def _find_unexpected_settings(run: Run) -> dict[str, Any]:
    """Return the settings that differ from what ``run.name`` implies, as SUNETPP_* can cause."""
    if split_version(run.name)[0].partition(":")[0] not in CATALOGUE:
        return {}
    configuration = run.model.configuration
    network = getattr(networks, configuration.network_arch_class_name.rpartition(".")[2], None)
    defaults = get_network_defaults(network) if network else {"slices": 1}
    trainer_defaults = find_trainer(run.model.first_checkpoint.trainer_name).get_defaults(
        run.model.first_checkpoint.plans
    )
    defaults |= {name: value for name, value in trainer_defaults.items() if name in defaults}
    used = Settings.from_configuration(configuration.configuration)
    return {
        name: getattr(used, name)
        for name, value in (defaults | parse_model(run.name).settings).items()
        if value is not None and getattr(used, name) != value
    }


def _find_fold_problems(
    dataset_snapshot: Snapshot, number: int, fold: FinishedFold
) -> Iterator[str]:
    if fold.validation and fold.validation.checkpoint != FINAL_CHECKPOINT:
        checkpoint = fold.validation.checkpoint
        yield f"was validated at {checkpoint}, and not at its final checkpoint."
    splits = dataset_snapshot.dataset.splits
    planned = splits[number]["train"] if number < len(splits) else []
    trained_on = fold.training.label_digests if fold.training else planned
    for kind, cases in (("validation", fold.cases), ("test", list(dataset_snapshot.test_cases))):
        leaks = dataset_snapshot.find_leaks(trained_on, cases)
        if duplicates := [
            f"{c} (as {other})"
            for c, other in leaks.items()
            if dataset_snapshot.is_same_scan(c, other)
        ]:
            names = format_truncated_list(duplicates)
            yield f"trained on the same scan as its {kind} case {names}."
        elif leaks:
            yield f"trained on the patient of its {kind} case {format_truncated_list(list(leaks))}."
        for origin in fold.origins:
            if leaked := dataset_snapshot.find_pretraining_leaks(origin, cases):
                names = format_truncated_list(leaked)
                yield f"started from {origin.name}, which trained on its {kind} case {names}."


def describe_versions(runs_by_model: RunsByModel) -> list[str]:
    """State what a comparison across versions of the data set shows, if this is one."""
    if len({runs[0].version for runs in runs_by_model.values()}) == 1:
        return []
    return [
        "The models were trained on different versions of the data set, so this compares trained "
        "models and not methods. Each case was predicted by a fold that did not train on it, and "
        "scored against its current mask."
    ]


def describe_budgets(runs_by_model: RunsByModel) -> str:
    names: dict[str, list[str]] = {}
    for name, runs in runs_by_model.items():
        folds = [fold for run in runs for fold in run.folds.values()]
        budget = " or ".join(dict.fromkeys(map(_describe_fold_budget, folds)))
        names.setdefault(budget, []).append(name)
    groups = "; ".join(
        f"{budget} for {', '.join(model_names)}" for budget, model_names in names.items()
    )
    return f"The budget of each fold was {groups if len(names) > 1 else next(iter(names))}."


def _describe_fold_budget(fold: FinishedFold) -> str:
    if fold.minutes:
        return f"{fold.minutes:g} minute{'s' * (fold.minutes != 1)} of training time"
    return f"{fold.budget:,} iterations" if fold.budget else NOT_RECORDED


def _find_overruns(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        for number, fold in run.folds.items():
            # After the time budget expires, the current step and one validation batch still run.
            last_steps = 2 * fold.training_seconds / (fold.iterations or 1)
            allowed = 60 * (fold.minutes or math.inf) * (1 + TIME_TOLERANCE) + last_steps
            if fold.training_seconds > allowed:
                yield (
                    f"Fold {number} of {run.name} trained for {fold.training_seconds / 60:.4g} "
                    f"minutes, although its budget was {fold.minutes:g}."
                )


def _list_releases(run: Run) -> str:
    return " and ".join(sorted({fold.metadata[RELEASE] for fold in run.folds.values()}))


def _describe_initial_weights(run: Run) -> str:
    """Return "pretrained", "random", or "" if a fold of ``run`` has no training record."""
    flags = {fold.training.pretrained if fold.training else None for fold in run.folds.values()}
    return "pretrained" if True in flags else "" if None in flags else "random"
