"""Trains several models on the same folds and budget."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import DEFAULT_MODELS, Model, parse_model
from nnunet_sunetpp.experiments.crossval import local_jobs, replacement, slurm_jobs
from nnunet_sunetpp.experiments.crossval.advice import CrossvalArguments
from nnunet_sunetpp.experiments.crossval.dry_run import Estimate, estimate_run
from nnunet_sunetpp.experiments.crossval.fine_tuning import (
    PretrainedModel,
    find_previous_version,
    list_previous_models,
)
from nnunet_sunetpp.experiments.crossval.job_steps import is_job_done
from nnunet_sunetpp.experiments.crossval.jobs import Job, compute_plans_checksum
from nnunet_sunetpp.experiments.crossval.preparation import Preparation
from nnunet_sunetpp.experiments.crossval.requests import (
    TrainingRequest,
    drop_overridden_budget,
    resolve_requests,
)
from nnunet_sunetpp.settings import (
    Settings,
    drop_none_values,
    read_environment_overrides,
    validate_settings,
)
from nnunet_sunetpp.storage.cohorts import read_cohorts, register_cohorts
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.fold import list_folds
from nnunet_sunetpp.storage.model_versions import split_version
from nnunet_sunetpp.storage.shared_scale import ensure_preprocessed
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.training.initial_weights import (
    read_encoder_weights,
    should_load_encoder_weights,
)
from nnunet_sunetpp.utils.devices import choose_device
from nnunet_sunetpp.utils.reporting import Progress, log


@dataclass
class Outcome:
    """``failures`` gives each failed job's reason, and ``submitted`` each Slurm job's ID.

    A dry run has an ``estimate``.
    """

    models: list[str]
    folds: list[int]
    failures: dict[str, str] = field(default_factory=dict)
    submitted: dict[str, str] = field(default_factory=dict)
    seeds: list[int] = field(default_factory=list)
    estimate: Estimate | None = None


def crossval(
    dataset: int | str,
    models: Sequence[str] | None = None,
    *,
    folds: Sequence[int] | None = None,
    seeds: Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    sweeps: Mapping[str, Sequence[Any]] | None = None,
    test_sets: Mapping[str, str | Path] | None = None,
    pretrained: str | Path | bool | None = None,
    device: str | None = None,
    at_once: int | None = None,
    slurm: Mapping[str, str] | None = None,
    save_probabilities: bool = True,
    replace: bool = False,
    prepare_only: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Outcome:
    """Train several models on the same folds and budget, as `sunetpp crossval` does.

    It prepares the data, trains what is not finished, and predicts the test set if there is one.

    Args:
        dataset: The data set's ID or name.
        models: The models' names. Settings may follow a name, as in `"sunetpp:slices=3"`. The
            default is `sunetpp-tuned`, `nnunet-2d`, `sunetpp` and `mfpnet`, or else the model of
            `pretrained`.
        folds: The folds to train. The default is all of them.
        seeds: Each model is trained once with each of these seeds.
        settings: Settings for all models, such as `{"epochs": 100}`.
        sweeps: For a setting's name, the values to try. Each value gives one model.
        test_sets: For each external test set's name, its directory.
        pretrained: A trained model's directory. Each model with the same network is fine-tuned
            from it, and each fold starts from weights that have not seen its cases. With `True`,
            each model is fine-tuned from its own previous version.
        device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`. The default is all GPUs.
        at_once: How many folds to train at the same time. The default is one for each GPU.
        slurm: If given, the jobs are submitted to Slurm with these options of `sbatch`.
        save_probabilities: Whether to save the probabilities, which ensembles need.
        replace: Whether to preprocess changed data again, and archive outdated folds.
        prepare_only: Whether to stop after planning and preprocessing.
        dry_run: Whether to only estimate the time, from a few real steps of each model. The data
            is prepared, but no results are written.
        progress: A function `progress(task, done, total)`, which counts the epochs of all folds.

    Returns:
        The outcome. Check its `failures`, since a fold that fails raises no error.

    Raises:
        SunetppError: If the data or the request cannot be used.

    Example:
        ```python
        from nnunet_sunetpp import crossval

        outcome = crossval(3, ["nnunet-2d", "sunetpp"], settings={"epochs": 100})
        print(outcome.failures)
        ```
    """
    _check_not_empty(models=models, folds=folds, seeds=seeds, pretrained=pretrained)
    selected_models = [parse_model(name) for name in models or DEFAULT_MODELS]
    seeds = list(dict.fromkeys(validate_settings({"seed": seed})["seed"] for seed in seeds or ()))
    common_settings = _resolve_common_settings(settings or {}, seeds)
    if at_once is not None and at_once < 1:
        raise SunetppError("--jobs must be 1 or more.")
    if dry_run and (replace or prepare_only or slurm is not None):
        raise SunetppError(
            "--dry-run measures this computer and changes no result, so it cannot be combined with "
            "--slurm, --replace or --prepare-only."
        )
    if slurm is None:
        torch_device = choose_device(device)
    else:  # The login node may have no GPU, so the device is not validated.
        slurm_jobs.check_slurm(slurm)
        torch_device = choose_device("cpu") if device == "cpu" else torch.device("cuda")
    stored_dataset = Dataset.find(dataset)
    preparation, cohorts = (
        Preparation(stored_dataset),
        read_cohorts(test_sets or {}, stored_dataset),
    )
    named_sources = _find_sources(
        stored_dataset, selected_models if models else [], pretrained, folds
    )
    selected_models = named_models = [model for model, _ in named_sources] or selected_models
    sources = {source.tag: source for _, source in named_sources if source}
    options = _format_machine_options(device, at_once, slurm, save_probabilities)
    options += [f"--test-set={cohort.name}={cohort.folder}" for cohort in cohorts]
    user_arguments = CrossvalArguments(folds or (), common_settings, options)
    with preparation.acquire_lock():
        if changes := preparation.find_changes(selected_models):
            if not replace:
                model_options = _format_model_options(sweeps or {}, seeds, pretrained, prepare_only)
                advice = replacement.format_advice(
                    stored_dataset, selected_models, user_arguments, model_options
                )
                raise SunetppError(
                    f"{stored_dataset.name} has changed since it was preprocessed: "
                    f"{'; '.join(changes)}. {advice}"
                )
            archive = preparation.reset_preprocessing(changes)
            log.info("The earlier plans and folds are kept in %s", archive)
        if sources:
            selected_models = _mark_for_fine_tuning(preparation, named_sources, common_settings)
        requests = resolve_requests(
            preparation, selected_models, common_settings, sweeps or {}, seeds
        )
        for request in requests:
            source = sources.get(request.settings.get("pretrained", ""))
            if source and (reason := source.describe_incompatibility(request, stored_dataset)):
                raise SunetppError(f"This model cannot be fine-tuned, because {reason}.")
        for request in requests:
            preparation.preprocess(request.model)
        fold_numbers = _resolve_fold_numbers(stored_dataset, folds)
        dataset_snapshot, splits = Snapshot(stored_dataset), stored_dataset.splits
        for fold_number in fold_numbers:
            dataset_snapshot.check_patient_leakage(
                fold_number, splits[fold_number]["train"], splits[fold_number]["val"]
            )
        cohort_snapshots = [Snapshot(stored_dataset, cohort) for cohort in cohorts]
        for snapshot in cohort_snapshots:
            snapshot.check_test_set_overlap()
        pretrained_checkpoints = {
            (tag, n): source.select_checkpoint(n, [dataset_snapshot, *cohort_snapshots])
            for n in fold_numbers
            for tag, source in sources.items()
        }
        outcome = Outcome([request.model.name for request in requests], fold_numbers)
        outcome.seeds = sorted({r.settings["seed"] for r in requests if r.plans})
        for request in requests:
            _download_encoder_weights(request, stored_dataset, fold_numbers)
            if request.plans:
                ensure_preprocessed(
                    dataset_snapshot, PlansManager(request.plans), request.model.configuration
                )
        if prepare_only:
            return outcome
        without_source = [r for r in requests if r.settings.get("pretrained") not in sources]
        replacement.check_pretrained_not_needed(dataset_snapshot, without_source, fold_numbers)
        replacement.resolve_conflicts(dataset_snapshot, requests, user_arguments, replace)
        if sources and replace:
            replacement.archive_earlier_fine_tunings(
                dataset_snapshot, named_models, selected_models
            )
        register_cohorts(stored_dataset, [] if dry_run else cohorts)
        checksums = {
            r.model.name: compute_plans_checksum(stored_dataset, r.model) for r in requests
        }

    def make_job(request: TrainingRequest, job_folds: list[int], is_test: bool) -> Job:
        checkpoint_key = (request.settings.get("pretrained", ""), job_folds[0])
        return Job(
            request.model.name,
            str(stored_dataset.results / request.model.directory_name),
            job_folds,
            is_test,
            torch_device.type,
            save_probabilities,
            None if is_test else request.spec,
            stored_dataset.get_environment(),
            pretrained_checkpoint=str(pretrained_checkpoints.get(checkpoint_key, "")),
            plans_checksum=checksums[request.model.name],
        )

    # Order the jobs by fold, so that an interrupted run has comparable models.
    requested_jobs = [
        make_job(request, [fold], False) for fold in fold_numbers for request in requests
    ]
    training_jobs = [job for job in requested_jobs if not is_job_done(job, dataset_snapshot)]
    test_jobs = []
    for snapshot, request in itertools.product([dataset_snapshot, *cohort_snapshots], requests):
        test_job = make_job(request, fold_numbers, True)
        if snapshot.cohort:
            test_job.cohort, test_job.cohort_folder = (
                snapshot.cohort.name,
                str(snapshot.cohort.folder),
            )
        if snapshot.test_cases and not is_job_done(test_job, snapshot):
            test_jobs.append(test_job)
    log.info(
        "%d of %d folds are finished.",
        len(requested_jobs) - len(training_jobs),
        len(requested_jobs),
    )
    if slurm is not None:
        outcome.submitted = slurm_jobs.submit_jobs(
            [*training_jobs, *test_jobs], slurm, stored_dataset.results / "slurm"
        )
        return outcome
    worker_slots = local_jobs.allocate_worker_slots(
        torch_device, local_jobs.list_visible_gpus(), at_once
    )
    if dry_run:
        test_sizes = {
            s.cohort.name if s.cohort else "": len(s.test_cases)
            for s in [dataset_snapshot, *cohort_snapshots]
        }
        jobs = [*training_jobs, *test_jobs]
        outcome.estimate = estimate_run(jobs, requested_jobs, worker_slots, splits, test_sizes)
        return outcome
    epochs = {r.model.name: r.settings.get("epochs", Settings().epochs) for r in requests}
    failed = local_jobs.run_jobs_locally(training_jobs, worker_slots, epochs, progress)
    failed_models = {job.model_name for job, _ in failed}
    failed += local_jobs.run_jobs_locally(
        [t for t in test_jobs if t.model_name not in failed_models], worker_slots, {}
    )
    outcome.failures = {str(job): reason for job, reason in failed}
    return outcome


def _resolve_common_settings(
    user_settings: Mapping[str, Any], seeds: Sequence[int]
) -> dict[str, Any]:
    """Merge ``user_settings`` with the ``SUNETPP_*`` variables, which have lower precedence."""
    user_settings = drop_none_values(validate_settings(drop_none_values(user_settings)))
    if seeds and "seed" in user_settings:
        raise SunetppError("Give either --seed or --seeds, and not both.")
    common = drop_none_values(
        drop_overridden_budget(read_environment_overrides(), user_settings) | user_settings
    )
    if {"epochs", "minutes"} <= common.keys():
        raise SunetppError("Give the budget either in epochs or in minutes, and not in both.")
    return {name: value for name, value in common.items() if not (seeds and name == "seed")}


def _find_sources(
    dataset: Dataset,
    models: Sequence[Model],
    pretrained: str | Path | bool | None,
    folds: Sequence[int] | None,
) -> list[tuple[Model, PretrainedModel | None]]:
    """Pair ``models``, or else those that ``pretrained`` implies, with their initial weights."""
    if not pretrained:
        return []
    folds = folds or range(len(dataset.splits))
    if pretrained is not True:
        source = PretrainedModel.find(pretrained, dataset, folds)
        return [(model, source) for model in models or [source.model]]
    pairs = []
    for model in models or list_previous_models(dataset):
        directory = dataset.results / split_version(model.directory_name)[0]
        if not (version := find_previous_version(directory, dataset)):
            log.info("%s is not fine-tuned, because it has no earlier version.", model.name)
        pairs.append((model, PretrainedModel.find(directory, dataset, folds) if version else None))
    if not any(source for _, source in pairs):
        raise SunetppError(
            f"No model has an earlier version in {dataset.results}. Add cases with sunetpp convert "
            f"--add, or name the model to start from, as in --pretrained MODEL."
        )
    return pairs


def _mark_for_fine_tuning(
    preparation: Preparation,
    named_sources: Sequence[tuple[Model, PretrainedModel | None]],
    common: Mapping[str, Any],
) -> list[Model]:
    """Set ``pretrained`` on each model whose network is compatible with its source."""
    marked, reasons = [], []
    for model, source in named_sources:
        if source is None:
            marked.append(model)
            continue
        (request,) = resolve_requests(preparation, [model], common, {})
        if reason := source.describe_incompatibility(request, preparation.dataset):
            log.info("%s is not fine-tuned, because %s.", model.name, reason)
            reasons.append(f"{source.stored.folder}, because {reason}")
        marked.append(model if reason else model.copy_with_changes({"pretrained": source.tag}))
    if len(reasons) == sum(source is not None for _, source in named_sources):
        raise SunetppError(
            f"No model can be fine-tuned from {reasons[0]}. Name a "
            f"model with the same network and settings. nnU-Net's own network changes with the "
            f"plans, and nnUNetv2_move_plans_between_datasets gives two data sets the same one."
        )
    return marked


def _download_encoder_weights(
    request: TrainingRequest, dataset: Dataset, folds: Sequence[int]
) -> None:
    """Download the encoder's weights before jobs start, since compute nodes are often offline."""
    settings, model_directory = (
        Settings().updated(request.settings),
        dataset.results / request.model.directory_name,
    )
    started = {fold.name for fold in list_folds(model_directory) if fold.list_checkpoints()}
    if (
        should_load_encoder_weights(settings)
        and not settings.pretrained
        and {*map(str, folds)} - started
    ):
        read_encoder_weights(settings.encoder, settings.encoder_weights)


def _resolve_fold_numbers(dataset: Dataset, folds: Sequence[int] | None) -> list[int]:
    existing = range(len(dataset.splits))
    if unknown := [fold for fold in folds or () if fold not in existing]:
        raise SunetppError(
            f"{dataset.name} has no fold {unknown[0]}. It has folds 0 to {existing[-1]}."
        )
    return sorted(set(folds or existing))


def _check_not_empty(**arguments: Sequence[object] | Path | bool | None) -> None:
    """An empty value must not select the default, which may train for days."""
    for name, value in arguments.items():
        if isinstance(value, Sequence) and not value:
            raise SunetppError(f"{name} is empty ({value!r}). Omit it to get the default.")


def _format_machine_options(
    device: str | None,
    at_once: int | None,
    slurm: Mapping[str, str] | None,
    save_probabilities: bool,
) -> list[str]:
    arguments = ["--device", device] if device else []
    arguments += ["--jobs", str(at_once)] if at_once else []
    arguments += [] if slurm is None else ["--slurm", *(f"{n}={v}" for n, v in slurm.items())]
    return arguments + ([] if save_probabilities else ["--no-ensembles"])


def _format_model_options(
    sweeps: Mapping[str, Sequence[Any]],
    seeds: Sequence[int],
    pretrained: str | Path | bool | None,
    prepare_only: bool,
) -> list[str]:
    arguments = [w for n, v in sweeps.items() for w in ("--sweep", f"{n}={','.join(map(str, v))}")]
    arguments += ["--seeds", *map(str, seeds)] if seeds else []
    arguments += (
        ["--pretrained", *[str(pretrained)] * (pretrained is not True)] if pretrained else []
    )
    return arguments + (["--prepare-only"] if prepare_only else [])
