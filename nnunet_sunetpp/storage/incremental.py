"""Preprocesses only the cases that ``convert --add`` recorded, with the existing plans.

The preprocessed copy of dataset.json gives the version that is preprocessed. It is written last,
and every step can be repeated, so the next call completes an update that was killed.
"""

import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import (
    IS_NNUNET_2_8,
    PROPERTIES_SUFFIX,
    PROPERTIES_SUFFIXES,
    build_sampling_store,
    compute_location_properties,
    list_preprocessed_cases,
    load_case,
    write_properties,
)
from nnunet_sunetpp.slice_stacking import configure_stacking
from nnunet_sunetpp.storage.annotations import get_output_labels
from nnunet_sunetpp.storage.contents import THREAD_COUNT, read_contents
from nnunet_sunetpp.storage.dataset import CaseFiles, Dataset
from nnunet_sunetpp.storage.dataset_json import get_patient_ids, read_dataset_json
from nnunet_sunetpp.storage.fold import FoldLockedError, list_folds
from nnunet_sunetpp.storage.records import DataState
from nnunet_sunetpp.storage.shared_scale import list_shared_scale_configurations
from nnunet_sunetpp.storage.snapshot import (
    Snapshot,
    get_label_schema,
    get_sources_path,
    iter_preprocessed_directories,
)
from nnunet_sunetpp.storage.splits import SPLITS_FILE, extend_splits, read_splits
from nnunet_sunetpp.storage.versions import (
    find_recorded_cases,
    get_version_number,
    list_added_cases,
    list_cases_since,
)
from nnunet_sunetpp.utils import atomic
from nnunet_sunetpp.utils.reporting import Progress, track_progress


def check_no_training(dataset: Dataset) -> None:
    """Raise ``SunetppError`` if a fold is being trained, since it reads the preprocessed files."""
    for fold in (fold for model in dataset.results.glob("*__*__*") for fold in list_folds(model)):
        try:
            fold.acquire_lock(timeout_seconds=0).release()
        except FoldLockedError:
            raise SunetppError(
                f"{fold.folder} is being trained, so its data cannot change now. Run this command "
                "again when the training has ended."
            ) from None


def update_preprocessed(dataset: Dataset, progress: Progress | None = None) -> None:
    """Bring the preprocessed data to the raw data's version. Call it in ``lock_preprocessed``.

    A change that no version records is left, so that the usual comparison still detects it.
    """
    if not (copy_path := dataset.preprocessed / "dataset.json").exists():
        return
    previous, current = read_dataset_json(copy_path), dataset.dataset_json
    number = get_version_number(previous)
    if number >= get_version_number(current) or _get_schema(previous) != _get_schema(current):
        return
    check_no_training(dataset)
    snapshot, later_cases = Snapshot(dataset), list_cases_since(current, number)
    files = {c: [*f.images, f.mask] for c, f in snapshot.cases.items() if c in later_cases}
    cases = {case: snapshot.cases[case] for case in sorted(find_recorded_cases(current, files))}
    for directory, plans, entry in _iter_preprocessed_forms(dataset):
        _preprocess_cases(directory, plans, entry, cases, current, progress)
        labels = plans.get_label_manager(current)
        if IS_NNUNET_2_8 and previous["labels"] != current["labels"]:
            _update_location_properties(directory, labels, cases)
        build_sampling_store(directory, labels, cases)
        if state := DataState.load(get_sources_path(directory)):
            state.cases |= _compute_state(snapshot, plans, cases).cases
            state.meaning["labels"] = get_label_schema(current)["labels"]
            state.save(get_sources_path(directory))
    for case, case_files in cases.items() if snapshot.mask_copies else ():
        path = dataset.mask_copies_directory / (case + dataset.file_extension)
        with atomic.atomic_path(path) as temporary_path:
            shutil.copyfile(case_files.mask, temporary_path)
    _extend_preprocessed_splits(dataset, list_added_cases(current, number) & files.keys())
    atomic.write_json(copy_path, current)


def _get_schema(dataset_json: dict[str, Any]) -> dict[str, Any]:
    """Omit the ignore label, which the first partial case declares."""
    labels = get_output_labels(dataset_json["labels"])
    return get_label_schema(dataset_json | {"labels": labels})


def _iter_preprocessed_forms(
    dataset: Dataset,
) -> Iterator[tuple[Path, PlansManager, dict[str, Any]]]:
    """Yield each directory once, with the plans and the configuration that it is named after."""
    forms: dict[Path, tuple[PlansManager, str]] = {}
    for directory, plans, name in iter_preprocessed_directories(dataset):
        if directory not in forms or directory.name == f"{plans.plans_name}_{name}":
            forms[directory] = plans, name
    for plans, name in forms.values():
        entry = configure_stacking(plans.get_configuration(name).configuration, 1)
        copies = list_shared_scale_configurations(dataset.preprocessed, plans.plans, entry)
        for form in (entry, *copies):
            yield dataset.preprocessed / form["data_identifier"], plans, form


def _preprocess_cases(
    directory: Path,
    plans: PlansManager,
    entry: dict[str, Any],
    cases: dict[str, CaseFiles],
    dataset_json: dict[str, Any],
    progress: Progress | None,
) -> None:
    configuration = ConfigurationManager(entry)
    preprocessor = configuration.preprocessor_class(verbose=False)
    with (
        atomic.translate_write_errors(directory),
        atomic.create_temporary_directory(_get_scratch_directory(directory)) as staging,
        ThreadPoolExecutor(THREAD_COUNT) as pool,
    ):

        def preprocess_case(case: str) -> None:
            sources = (list(map(str, cases[case].images)), str(cases[case].mask))
            preprocessor.run_case_save(
                str(staging / case), *sources, plans, configuration, dataset_json
            )

        results = pool.map(preprocess_case, cases)
        list(track_progress(results, f"Preprocessing {directory.name}", len(cases), progress))
        # A case exists once its properties do, so those are moved last.
        for path in sorted(staging.iterdir(), key=lambda p: p.name.endswith(PROPERTIES_SUFFIX)):
            atomic.replace(path, directory / path.name)
        for suffix in {*PROPERTIES_SUFFIXES} - {PROPERTIES_SUFFIX}:
            for case in cases:
                atomic.remove(directory / (case + suffix))


def _get_scratch_directory(directory: Path) -> Path:
    """nnU-Net allows no other file in ``directory``, such as a lock that a kill leaves."""
    (scratch_directory := get_sources_path(directory).parent).mkdir(exist_ok=True)
    return scratch_directory


def _update_location_properties(directory: Path, labels: Any, current: Collection[str]) -> None:
    """Sample each case's locations again, since the ignore label needs a class of its own."""
    cases = [case for case in list_preprocessed_cases(directory) if case not in current]
    preprocessed = infer_dataset_class(str(directory))(str(directory), cases)
    with atomic.create_temporary_directory(_get_scratch_directory(directory)) as staging:
        for case in cases:
            _, segmentation, properties = load_case(preprocessed, case)
            properties |= compute_location_properties(segmentation[:], labels)
            write_properties(properties, path := staging / (case + PROPERTIES_SUFFIX))
            atomic.replace(path, directory / path.name)


def _compute_state(
    snapshot: Snapshot, plans: PlansManager, cases: dict[str, CaseFiles]
) -> DataState:
    """Return the state of ``cases``, without reading any other case."""
    view = copy(snapshot)
    files = {path: path == f.mask for f in cases.values() for path in (*f.images, f.mask)}
    with TemporaryDirectory() as cache_directory:
        cache_path = Path(cache_directory, "contents.json")
        view.contents = read_contents(files, plans.image_reader_writer_class, cache_path)
    view.cases = cases
    return view.state


def _extend_preprocessed_splits(dataset: Dataset, added: set[str]) -> None:
    """Follow the raw data's folds, unless the user has written other ones."""
    if not (splits := dataset.splits):
        return
    raw_splits = read_splits(dataset.raw / SPLITS_FILE)
    old_folds, old_raw_folds = (
        [{part: {*split[part]} - added for part in ("train", "val")} for split in candidate]
        for candidate in (splits, raw_splits)
    )
    if old_folds != old_raw_folds:
        raw_splits = extend_splits(splits, added, get_patient_ids(dataset.dataset_json))
    atomic.write_json(dataset.splits_file, raw_splits)
