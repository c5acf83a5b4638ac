"""Creates a model's missing plans and preprocessed data with nnU-Net's commands."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import PLANNERS, Model
from nnunet_sunetpp.experiments.crossval.nnunet_commands import run_command
from nnunet_sunetpp.nnunet_compat import list_preprocessed_cases
from nnunet_sunetpp.settings import PLANS_KEY, resolve_planned_settings
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.dataset_json import (
    READER_KEY,
    get_channel_names,
    should_keep_orientations,
)
from nnunet_sunetpp.storage.dataset_validation import (
    validate_cases,
    validate_dataset_json,
    validate_file_names,
    validate_voxels,
)
from nnunet_sunetpp.storage.fold import create_archive_directory, list_folds
from nnunet_sunetpp.storage.incremental import update_preprocessed
from nnunet_sunetpp.storage.journal import (
    apply_journal,
    get_journal_directory,
    lock_dataset,
    lock_preprocessed,
)
from nnunet_sunetpp.storage.orientations import OrientationSurvey, validate_reader
from nnunet_sunetpp.storage.plans import detect_reader_class, find_reader_class, read_plans
from nnunet_sunetpp.storage.records import DataState
from nnunet_sunetpp.storage.snapshot import (
    Snapshot,
    get_sources_path,
    iter_preprocessed_directories,
    read_stored_plans,
)
from nnunet_sunetpp.storage.splits import (
    SPLITS_FILE,
    ensure_splits,
    list_split_cases,
    read_splits,
    update_splits,
)
from nnunet_sunetpp.utils.atomic import write_json
from nnunet_sunetpp.utils.fork_server import reuse_fork_servers
from nnunet_sunetpp.utils.reporting import log

# Each nnU-Net worker imports torch at start-up, which takes longer than a few small cases do.
_BYTES_PER_WORKER = 50_000_000


@dataclass
class Preparation:
    """Call the methods inside ``acquire_lock``, which serialises concurrent runs."""

    dataset: Dataset

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        if get_journal_directory(self.dataset.raw).exists():
            with lock_dataset(self.dataset.raw):
                apply_journal(self.dataset.raw)
        validate_dataset_json(self.dataset)
        validate_file_names(self.dataset)
        self.dataset.preprocessed.mkdir(parents=True, exist_ok=True)
        with lock_preprocessed(self.dataset.preprocessed), reuse_fork_servers():
            self._remove_incomplete_outputs()
            update_preprocessed(self.dataset)
            yield

    def find_changes(self, models: Sequence[Model]) -> list[str]:
        """How the raw data differs from what was preprocessed."""
        validate_cases(snapshot := Snapshot(self.dataset))
        configurations = {(model.plans, model.parent) for model in models}
        changes = snapshot.find_preprocessing_changes(configurations)
        return changes or self._find_reader_problems()

    def reset_preprocessing(self, changes: Sequence[str]) -> Path:
        """Discard outdated preprocessing. Return the archive directory of the plans and splits."""
        dataset, snapshot = self.dataset, Snapshot(self.dataset)
        if not dataset.raw.exists():
            raise SunetppError(f"The data has to be preprocessed again, but {dataset.raw} is gone.")
        _ = self._planning_dataset_json  # Validates the raw data before anything is discarded.
        for fold in (
            fold for model in dataset.results.glob("*__*__*") for fold in list_folds(model)
        ):
            fold.acquire_lock().release()
            # A fold without a data record would look current after preprocessing, so mark it.
            if (checkpoint := fold.load_newest_checkpoint()) and not fold.get_training_data_state(
                checkpoint
            ):
                DataState({}, snapshot.state.cases, list(changes)).save(fold.data_file)
        archive, plans = (
            create_archive_directory(dataset.preprocessed),
            read_stored_plans(dataset),
        )
        for path in filter(Path.exists, (*plans, dataset.splits_file)):
            shutil.copyfile(path, archive / path.name)
        self._update_splits(snapshot)
        replanned = [path for path in plans if path.stem in PLANNERS]
        directories = {directory for directory, _, _ in iter_preprocessed_directories(dataset)}
        for output_path in (
            self._fingerprint_path,
            *replanned,
            *directories,
            dataset.mask_copies_directory,
        ):
            _get_marker_path(output_path).touch()
        write_json(dataset.preprocessed / "dataset.json", snapshot.dataset_json)
        self._remove_incomplete_outputs()
        return archive

    def plan(self, model: Model) -> dict[str, Any]:
        """Return the plans with the configuration of ``model`` added, which is not yet saved."""
        path = self.dataset.get_plans_path(model.plans)
        if _is_missing_or_incomplete(path) and model.plans not in PLANNERS:
            raise SunetppError(
                f"{path} does not exist. Make it with nnUNetv2_plan_experiment -d "
                f"{self.dataset.number} -pl PLANNER."
            )
        if _is_missing_or_incomplete(self._fingerprint_path):
            needs_fingerprint = _is_missing_or_incomplete(path) or self.dataset.raw.exists()
        else:  # The axes of a fingerprint depend on its reader, which only plans record.
            needs_fingerprint = _is_missing_or_incomplete(path) and self._has_new_reader()
        if needs_fingerprint:
            options = (
                "--clean",
                "-fpe",
                "PartialFingerprintExtractor",
                "-np",
                self._choose_worker_count(8),
            )
            self._run_planning(self._fingerprint_path, "nnUNetv2_extract_fingerprint", *options)
        if _is_missing_or_incomplete(path):
            self._make_plans(path, PLANNERS[model.plans])
        plans = read_plans(path)
        if model.parent not in plans["configurations"]:
            raise SunetppError(
                f"{model.name} needs the configuration {model.parent}, and {path} has only "
                f"{', '.join(plans['configurations'])}."
            )
        return (
            _add_configuration(plans, model, path) if model.configuration != model.parent else plans
        )

    def preprocess(self, model: Model) -> None:
        dataset, plans = self.dataset, self.plan(model)
        validate_reader(dataset, plans["image_reader_writer"])
        if plans != read_plans(dataset.get_plans_path(model.plans)):
            write_json(dataset.get_plans_path(model.plans), plans)
        configuration = PlansManager(plans).get_configuration(model.parent)
        directory, snapshot = (
            dataset.preprocessed / configuration.data_identifier,
            Snapshot(dataset),
        )
        if not list_preprocessed_cases(directory) or not snapshot.mask_copies:
            state = snapshot.get_reader_view(plans["image_reader_writer"]).state
            worker_count = self._choose_worker_count(8 if len(configuration.patch_size) == 2 else 4)
            options = ("-plans_name", model.plans, "-c", model.parent, "-np", worker_count)
            self._run_command(directory, "nnUNetv2_preprocess", *options)
            state.save(get_sources_path(directory))
        if unknown := sorted(list_split_cases(dataset.splits) - snapshot.cases.keys()):
            raise SunetppError(
                f"{dataset.splits_file} names {unknown[0]}, which is not in the data set. Correct "
                f"that file, or remove it."
            )
        ensure_splits(dataset.splits_file, snapshot.cases, snapshot.patients)

    @property
    def _fingerprint_path(self) -> Path:
        return self.dataset.preprocessed / "dataset_fingerprint.json"

    def _find_reader_problems(self) -> list[str]:
        """Why the readers in the plans that ``reset_preprocessing`` replaces are unsuitable."""
        readers = {
            plans.plans["image_reader_writer"]
            for path, plans in read_stored_plans(self.dataset).items()
            if path.stem in PLANNERS and not _is_missing_or_incomplete(path)
        }
        problems = (OrientationSurvey.read(self.dataset, r).describe_problem(r) for r in readers)
        return sorted(filter(None, problems))

    def _has_new_reader(self) -> bool:
        stored = read_stored_plans(self.dataset).values()
        reader_name = self._planning_dataset_json.get(READER_KEY)
        return reader_name not in (None, *(plans.plans["image_reader_writer"] for plans in stored))

    @cached_property
    def _planning_dataset_json(self) -> dict[str, Any]:
        """The user's dataset.json, with the validated cases, their count and a suitable reader."""
        dataset, snapshot = self.dataset, Snapshot(self.dataset)
        if not dataset.raw.exists():
            raise SunetppError(f"Planning needs the raw data, but {dataset.raw} does not exist.")
        dataset_json, cases = dataset.dataset_json, snapshot.cases
        example = next((path for files in cases.values() for path in files.images), None)
        reader = detect_reader_class(dataset_json, example)
        if dataset_json.get(READER_KEY) == (default_reader := reader.__name__):
            validate_reader(dataset, default_reader)
        else:
            survey = OrientationSurvey.read(dataset, default_reader)
            preferred = (
                survey.base_reader if should_keep_orientations(dataset_json) else default_reader
            )
            if (name := survey.select_reader(preferred)) != default_reader:
                reason = survey.describe_problem(preferred) or "keep_orientations is set"
                log.info("The data set is read with %s, because %s.", name, reason)
                dataset_json[READER_KEY], reader = name, find_reader_class(name)
        validate_voxels(snapshot, reader)
        if (stated_count := dataset_json.get("numTraining")) != len(cases):
            message = "numTraining in dataset.json is %s, but %d training cases exist and are used."
            log.warning(message, stated_count, len(cases))
        return dataset_json | {
            "channel_names": dict(enumerate(get_channel_names(dataset_json))),
            "numTraining": len(cases),
            "dataset": {
                case: {"images": list(map(str, files.images)), "label": str(files.mask)}
                for case, files in cases.items()
            },
        }

    def _run_planning(
        self, output_path: Path | None, command: str, *options: object, **variables: str
    ) -> None:
        """As ``_run_command``, with a temporary nnUNet_raw holding ``_planning_dataset_json``."""
        with TemporaryDirectory() as root:
            (directory := Path(root, self.dataset.name)).mkdir()
            write_json(directory / "dataset.json", self._planning_dataset_json)
            self._run_command(output_path, command, *options, nnUNet_raw=root, **variables)

    def _make_plans(self, path: Path, planner: str) -> None:
        """Plan in a temporary directory: the planner writes in place and checks the raw splits."""
        dataset = self.dataset
        with TemporaryDirectory() as root:
            temporary_directory = Path(root, dataset.name)
            temporary_directory.mkdir()
            for source in (self._fingerprint_path, *read_stored_plans(dataset)):
                shutil.copyfile(source, temporary_directory / source.name)
            options = ("-pl", planner)
            self._run_planning(None, "nnUNetv2_plan_experiment", *options, nnUNet_preprocessed=root)
            write_json(path, read_plans(temporary_directory / path.name))
        write_json(dataset.preprocessed / "dataset.json", dataset.dataset_json)
        if not dataset.splits and (dataset.raw / SPLITS_FILE).exists():
            self._update_splits(Snapshot(dataset))
        _get_marker_path(path).unlink(missing_ok=True)

    def _update_splits(self, snapshot: Snapshot) -> None:
        """Update the splits. Those in nnUNet_raw are preferred if they list the current cases."""
        raw_splits = read_splits(self.dataset.raw / SPLITS_FILE)
        splits = (
            raw_splits
            if list_split_cases(raw_splits) == snapshot.cases.keys()
            else self.dataset.splits or raw_splits
        )
        added = snapshot.cases.keys() - (snapshot.mask_copies or snapshot.cases)
        if splits := update_splits(splits, snapshot.cases, added, snapshot.patients):
            write_json(self.dataset.splits_file, splits)
        else:
            self.dataset.splits_file.unlink(missing_ok=True)

    def _remove_incomplete_outputs(self) -> None:
        """Remove the incomplete directories of a killed command, since nnU-Net writes in place."""
        for marker in self.dataset.preprocessed.glob(f"{_MARKER_PREFIX}*"):
            output_path = marker.with_name(marker.name.removeprefix(_MARKER_PREFIX))
            if output_path.suffix != ".json":
                shutil.rmtree(output_path, ignore_errors=True)
                self._remove_truncated_masks()
                marker.unlink()

    def _remove_truncated_masks(self) -> None:
        sources, copies = self.dataset.list_training_files(), self.dataset.list_mask_copies()
        sizes = (
            (copies[c].stat().st_size, files.mask.stat().st_size)
            for c, files in sources.items()
            if c in copies
        )
        if copies.keys() < sources.keys() or any(copy < source for copy, source in sizes):
            shutil.rmtree(self.dataset.mask_copies_directory, ignore_errors=True)

    def _run_command(
        self, output_path: Path | None, command: str, *options: object, **variables: str
    ) -> None:
        if not self.dataset.raw.exists():
            raise SunetppError(
                f"{command} needs the raw data, but {self.dataset.raw} does not exist."
            )
        arguments = ("-d", self.dataset.number, *options)
        log.info("%s %s", command, " ".join(map(str, arguments)))
        variables = self.dataset.get_environment() | variables
        if os.environ.get("nnUNet_n_proc_DA") == "0":  # noqa: SIM112
            variables["nnUNet_n_proc_DA"] = "1"  # The planner takes it as a thread count.
        if output_path:
            _get_marker_path(output_path).touch()
        run_command(command, arguments, variables, self.dataset.preprocessed / "preparation.log")
        if output_path:
            _get_marker_path(output_path).unlink()

    def _choose_worker_count(self, max_count: int) -> int:
        total_bytes = sum(path.stat().st_size for path in self.dataset.raw.glob("imagesTr/*"))
        return min(max_count, os.cpu_count() or 1, 1 + total_bytes // _BYTES_PER_WORKER)


_MARKER_PREFIX = ".unfinished-"


def _get_marker_path(output_path: Path) -> Path:
    """Return the marker file that exists while ``output_path`` is incomplete or outdated."""
    return output_path.with_name(_MARKER_PREFIX + output_path.name)


def _is_missing_or_incomplete(output_path: Path) -> bool:
    return _get_marker_path(output_path).exists() or not output_path.exists()


def _add_configuration(plans: dict[str, Any], model: Model, path: Path) -> dict[str, Any]:
    settings = {n: list(v) if isinstance(v, tuple) else v for n, v in model.settings.items()}
    entry = {"inherits_from": model.parent, PLANS_KEY: settings}
    plans["configurations"].setdefault(model.configuration, entry)
    expected_settings = resolve_planned_settings(plans, model.parent) | model.settings
    if resolve_planned_settings(plans, model.configuration) != expected_settings:
        raise SunetppError(
            f"{path} already has a configuration {model.configuration}, which differs from what "
            f"{model.name} needs. Rename that configuration."
        )
    return plans
