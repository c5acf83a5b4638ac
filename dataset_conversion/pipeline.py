"""The pipeline that converts every kind of source to a raw data set."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nnunet_sunetpp.dataset_conversion import (
    dataset_files,
    lits,
    presets,
    source_table,
    spacing_imputation,
)
from nnunet_sunetpp.dataset_conversion.addition import Addition
from nnunet_sunetpp.dataset_conversion.annotated_labels import (
    describe_annotations,
    resolve_annotations,
)
from nnunet_sunetpp.dataset_conversion.case_loading import CaseLoader
from nnunet_sunetpp.dataset_conversion.case_summary import summarise_case
from nnunet_sunetpp.dataset_conversion.dataset_files import create_staging_directory
from nnunet_sunetpp.dataset_conversion.labels import parse_labels
from nnunet_sunetpp.dataset_conversion.outcome import CaseOutcome, Conversion
from nnunet_sunetpp.dataset_conversion.presets import LESIONS, ORGANS
from nnunet_sunetpp.dataset_conversion.record import (
    ConversionRecord,
    compute_source_stamp,
    get_record_path,
)
from nnunet_sunetpp.dataset_conversion.request import (
    CaseSource,
    Discovery,
    Options,
    Preset,
    Request,
)
from nnunet_sunetpp.dataset_conversion.splits import (
    FOLD_COUNT,
    compile_patient_pattern,
    group_patients,
    split_cases,
)
from nnunet_sunetpp.dataset_conversion.stored_dataset import StoredDataset
from nnunet_sunetpp.dataset_conversion.summary_page import render_summary_page
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.journal import (
    apply_journal,
    check_journal_applied,
    get_journal_directory,
)
from nnunet_sunetpp.storage.splits import SPLITS_FILE
from nnunet_sunetpp.utils.atomic import write_json, write_text
from nnunet_sunetpp.utils.reporting import Progress, track_progress

PRESETS = {kind.key: kind for kind in (LESIONS, ORGANS, lits.PRESET, presets.SEHPI, presets.PELVIC)}
_DEFAULT_MAX_WORKERS = 4


def convert(
    kind: str,
    source: str | Path,
    dataset_id: int,
    options: Options | None = None,
    *,
    progress: Progress | None = None,
) -> Conversion:
    """Convert annotated scans to a data set in `nnUNet_raw`, as `sunetpp convert` does.

    Args:
        kind: `"lesions"` or `"organs"`, which need the option `labels`, or one of the presets
            `"lits"`, `"sehpi"` and `"pelvic"`, which have default labels.
        source: The directory of scans and annotations. It is only read.
        dataset_id: An unused ID for the new data set, or with the option `add` an existing one.
        options: The labels, channels, folds and other choices, as a
            `nnunet_sunetpp.dataset_conversion.Options`.
        progress: A function `progress(task, done, total)`, which is called after each case.

    Returns:
        The data set's `folder`, each case's outcome in `outcomes`, the `refused` cases, and the
        `warnings`. With `add`, the cases that the data set already had are in `unchanged`.

    Raises:
        SunetppError: If the source cannot be used, or a case is refused. The message lists every
            refused case, and nothing is written. With the option `skip_bad` or `dry_run`, the
            refused cases are returned instead.

    Example:
        ```python
        from nnunet_sunetpp import convert

        conversion = convert("lits", "downloads/LiTS", 3)
        print(conversion.folder, conversion.warnings)
        ```
    """
    options, source = options or Options(), Path(source).resolve()
    if kind not in PRESETS:
        raise SunetppError(f"The kind of source must be {' or '.join(PRESETS)}, not {kind!r}.")
    compile_patient_pattern(options.patient_pattern)
    run = _add_cases if options.add else _create_dataset
    return run(PRESETS[kind], source, dataset_id, options, progress)


def _create_dataset(
    preset: Preset, source: Path, dataset_id: int, options: Options, progress: Progress | None
) -> Conversion:
    request = Request(preset, parse_labels(options.labels) or preset.labels, options)
    if not request.labels:
        raise SunetppError(
            f"The kind {preset.key} has no default labels. Name each with --label NAME=ROI for a "
            f"structure, or with --label NAME=VALUE for a value of a label map."
        )
    directory = dataset_files.resolve_dataset_directory(
        dataset_id, options.name or preset.dataset_name, source
    )
    source_table.check_overwrite_allowed(directory, options.overwrite)
    discovery = _discover_cases(preset, source)
    _check_options(options, discovery.cases)
    with nullcontext() if options.dry_run else create_staging_directory(directory) as staging:
        dataset_files.check_dataset_id_unused(dataset_id)
        convert_case = partial(_convert_case, request, staging, None)
        outcomes = _convert_in_parallel(convert_case, discovery.cases, options.workers, progress)
        conversion = Conversion(directory, request.label_names, outcomes, discovery.skip_messages)
        structures = resolve_annotations(conversion, request, staging, {})
        record = ConversionRecord(options)
        if conversion.labelled:
            _assign_patients_and_folds(conversion, options)
        median_spacing_mm = spacing_imputation.compute_median_spacing(conversion)
        conversion.warnings += spacing_imputation.build_spacing_warnings(
            conversion, median_spacing_mm
        )
        if staging is None:
            return conversion
        _check_refused_cases(conversion, options)
        spacing_imputation.impute_spacing(staging, conversion, median_spacing_mm)
        for case in conversion.split.test:
            files = dataset_files.list_case_files(staging, case, len(conversion.channel_names))
            dataset_files.move_case(files, case, case, is_test=True)
        dataset_json = dataset_files.build_dataset_json(conversion, request)
        write_json(
            staging / "dataset.json", describe_annotations(dataset_json, structures, conversion)
        )
        if len(conversion.split.folds) > 1:
            # nnU-Net's planner copies this file to where every trainer looks for it.
            write_json(staging / SPLITS_FILE, conversion.split.to_nnunet_splits())
        write_text(staging / conversion.page.name, render_summary_page(conversion))
        source_table.write_table(conversion, options.overwrite)
        record.register_outcomes(conversion.outcomes)
        record.save(get_record_path(directory))
        shutil.rmtree(get_journal_directory(directory), ignore_errors=True)  # Of a deleted data set
        staging.rename(directory)
    return conversion


def _add_cases(
    preset: Preset, source: Path, dataset_id: int, options: Options, progress: Progress | None
) -> Conversion:
    directory = dataset_files.find_dataset_directory(dataset_id, options.name, source)
    discovery = _discover_cases(preset, source)
    _check_options(options, discovery.cases)
    with nullcontext() if options.dry_run else create_staging_directory(directory) as root:
        (apply_journal if root else check_journal_applied)(directory)
        stored = StoredDataset.read(directory, preset, options)
        _check_series_option(stored.request.options)
        if staging := root and root / directory.name:
            staging.mkdir()
        convert_case = partial(_convert_case, stored.request, staging, stored)
        outcomes = _convert_in_parallel(convert_case, discovery.cases, options.workers, progress)
        conversion = Conversion(
            directory, stored.request.label_names, outcomes, discovery.skip_messages
        )
        addition = Addition(stored, conversion, staging)
        addition.assign_cases()
        if root:
            _check_refused_cases(conversion, options)
            addition.commit(root, progress)
    return conversion


def _discover_cases(preset: Preset, source: Path) -> Discovery:
    if not source.is_dir():
        raise SunetppError(f"{source} is not a directory. If it is an archive, unpack it first.")
    discovery = preset.discover(source)
    if all(case.is_unlabelled_test for case in discovery.cases):
        hints = " ".join(discovery.skip_messages[:5])
        raise SunetppError(f"{source} holds no {preset.key} case with a scan and labels. {hints}")
    return discovery


def _check_options(options: Options, cases: Sequence[CaseSource]) -> None:
    if not 0 <= (options.test_fraction or 0) < 1:
        raise SunetppError(
            f"--test-fraction must be between 0 and 1, such as 0.2, not {options.test_fraction}."
        )
    if options.seed < 0 or (options.workers is not None and options.workers < 1):
        raise SunetppError("--seed must be 0 or more, and --workers 1 or more.")
    _check_series_option(options)
    for name, spacing_mm in options.spacings_mm.items():
        if len(spacing_mm) != 3 or not all(0 < value < math.inf for value in spacing_mm):
            raise SunetppError(
                f"The spacing of {name} needs three sizes, as in {name}=0.7,0.7,2.5."
            )
    names = {case.name for case in cases}
    if unknown := [name for name in options.list_scoped_cases() if name not in names]:
        raise SunetppError(
            f"An option names the case {unknown[0]!r}, which the source does not hold. Its cases "
            f"have names like {cases[0].name!r}."
        )


def _check_series_option(options: Options) -> None:
    if options.series and options.channels:
        raise SunetppError(
            "--channel and --series cannot be used together. --channel already picks the scans, "
            "so leave out --series."
        )


def _convert_in_parallel(
    convert_case: partial[CaseOutcome],
    cases: Sequence[CaseSource],
    worker_count: int | None,
    progress: Progress | None,
) -> list[CaseOutcome]:
    # Threads suffice, since compression and numpy release the GIL.
    with ThreadPoolExecutor(worker_count or min(os.cpu_count() or 1, _DEFAULT_MAX_WORKERS)) as pool:
        return list(track_progress(pool.map(convert_case, cases), "Cases", len(cases), progress))


def _convert_case(
    request: Request,
    staging_directory: Path | None,
    stored: StoredDataset | None,
    source: CaseSource,
) -> CaseOutcome:
    """With a ``stored`` data set, a case is written under a temporary name."""
    prefix = "source" if stored else request.preset.key
    name = f"{prefix}{'_test' * source.is_unlabelled_test}_{source.number:03}"
    loader = CaseLoader(source, request)
    outcome = CaseOutcome(name, source, loader.choices, loader.warnings)
    try:
        outcome = replace(outcome, stamp=compute_source_stamp(source))
        if stored and (unchanged_case := stored.find_by_stamp(outcome)):
            return replace(outcome, stored_case=unchanged_case, status="unchanged")
        case = loader.load()
        if stored:
            outcome = stored.match_case(outcome, case)
    except (SunetppError, OSError) as error:
        return replace(outcome, error_message=str(error))
    summary = summarise_case(case, request.label_names, loader.warnings)
    if staging_directory is not None and outcome.status != "unchanged":
        dataset_files.write_case(staging_directory, name, case)
    return replace(outcome, warnings=list(dict.fromkeys(loader.warnings)), summary=summary)


def _assign_patients_and_folds(conversion: Conversion, options: Options) -> None:
    """Set the patients, the channel names and the split, which depend on all cases."""
    labelled, warn = conversion.labelled, conversion.warnings.append
    conversion.patients = group_patients(
        {o.case: o.source.name for o in conversion.outcomes if o.case in labelled},
        {case: summary.patient_id for case, summary in labelled.items()},
        {case: summary.signatures for case, summary in labelled.items()},
        compile_patient_pattern(options.patient_pattern),
        conversion.warnings,
    )
    modalities = Counter(summary.modality for summary in labelled.values())
    conversion.channel_names = list(options.channels) or [" and ".join(sorted(modalities))]
    if len(modalities) > 1 and not options.channels:
        counts = (f"{name} ({count})" for name, count in sorted(modalities.items()))
        warn(f"One channel mixes {' with '.join(counts)}.")
    label_volumes_mm3 = {case: s.label_voxels * s.voxel_mm3 for case, s in labelled.items()}
    for name, total_volume_mm3 in zip(
        conversion.label_names, np.sum(list(label_volumes_mm3.values()), 0), strict=True
    ):
        if not total_volume_mm3:
            warn(f"No case has the label {name}.")
    conversion.split = split_cases(
        label_volumes_mm3, conversion.patients, options.test_fraction or 0, options.seed
    )
    if (fold_count := len(conversion.split.folds)) < FOLD_COUNT:
        warn(
            "Five folds need at least five training patients, but this data set has only "
            f"{fold_count}."
        )


def _check_refused_cases(conversion: Conversion, options: Options) -> None:
    refused, can_skip = conversion.refused, bool(conversion.labelled or conversion.unchanged)
    if refused and not (options.skip_bad and can_skip):
        error_list = "\n".join(
            f"  {outcome.source.name}: {outcome.error_message}" for outcome in refused
        )
        hint = " Fix them, or add --skip-bad to go on without them." * can_skip
        raise SunetppError(
            f"{error_list}\n{len(refused)} of {len(conversion.outcomes + conversion.unchanged)} "
            f"cases were refused, and nothing was written.{hint}"
        )
