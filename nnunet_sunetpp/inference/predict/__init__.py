"""Predicts files and directories, overlapping inference with reading and writing."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom_export import check_destination
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.inference.engine.assembly import Segmentation
from nnunet_sunetpp.inference.ensemble import Ensemble, PreparedScan
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict.cases import Case, find_cases
from nnunet_sunetpp.inference.predict.results import (
    ResultWriter,
    check_output_separate_from_inputs,
    ensure_dataset_json,
)
from nnunet_sunetpp.inference.predict.scans import find_series, list_source_files, read_scan
from nnunet_sunetpp.inference.review.reasons import Reviewer
from nnunet_sunetpp.inference.review.sources import load_profile
from nnunet_sunetpp.inference.review.table import write_review_table
from nnunet_sunetpp.storage.documents import compute_file_digest
from nnunet_sunetpp.storage.predictions import (
    PredictionDirectory,
    compute_json_checksum,
    compute_scan_checksum,
)
from nnunet_sunetpp.storage.structures import STRUCTURES_KEY
from nnunet_sunetpp.utils import atomic
from nnunet_sunetpp.utils.reporting import Progress, log, track_progress

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass
class CaseResult:
    """What `predict` did with one scan.

    Attributes:
        case: The name of the case, which begins the names of its files.
        status: `"predicted"`, `"failed"`, or `"skipped"` if its results were there already.
        files: The files that hold its results.
        remarks: What had to be repaired, or why the case failed.
        warnings: The reasons to check its result, as in `review.csv`. Most cases have none.
    """

    case: str
    status: Literal["predicted", "skipped", "failed"] = "predicted"
    files: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def predict(
    model_dirs: Paths,
    inputs: Paths,
    output_dir: str | Path,
    options: Options | None = None,
    *,
    progress: Progress | None = None,
) -> list[CaseResult]:
    """Segment files and folders of scans, and write the results, as `sunetpp predict` does.

    A scan that fails does not stop the others. A scan whose results are there already is skipped.
    `review.csv` lists all cases in the output folder, the least trustworthy first.

    Args:
        model_dirs: A trained model's folder or a file from `pack`, or a list of them to average.
        inputs: One or several volume files, DICOM folders, or folders that hold such scans.
        output_dir: The folder for the results.
        options: How to predict and what to write. The default writes one NIfTI mask for each scan.
        progress: A function `progress(task, done, total)`, which is called for the task `"Cases"`,
            and within a case for `"Slices"`.

    Returns:
        One `CaseResult` for each scan. Check its `status`, since a failed scan raises no error.

    Raises:
        SunetppError: If a model, the inputs or the output folder cannot be used at all.

    Example:
        ```python
        from nnunet_sunetpp import predict

        for result in predict("SUNetPPTrainer__nnUNetPlans__2d", "scans", "masks"):
            print(result.case, result.status, result.remarks)
        ```
    """
    options, output = options or Options(), Path(output_dir).absolute()
    ensemble = Ensemble(to_paths(model_dirs), options)
    search_result = find_cases(to_paths(inputs), ensemble.channels, ensemble.raster_format)
    check_output_separate_from_inputs(search_result.cases, to_paths(inputs), output)
    for reason, files in search_result.skipped_files.items():
        log.warning("Skipped %d file(s) %s, such as %s", len(files), reason, files[0])
    directory = PredictionDirectory(output, _compute_settings_checksum(ensemble), options.overwrite)
    with directory.lock_for_writing([case.name for case in search_result.cases]) as staging:
        ensure_dataset_json(output / "dataset.json", ensemble.models[0], options.overwrite)
        return _Pipeline(ensemble, directory, staging).run(search_result.cases, progress)


def to_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))


@dataclass
class _LoadedCase:
    checksum: str
    scan: Scan
    prepared: PreparedScan | None


class _Pipeline:
    def __init__(self, ensemble: Ensemble, directory: PredictionDirectory, staging: Path) -> None:
        self.ensemble, self.options, self.directory = ensemble, ensemble.options, directory
        structures = ensemble.structures
        algorithm = " + ".join(dict.fromkeys(m.trainer_name for m in ensemble.models))
        version = " + ".join(dict.fromkeys(filter(None, (m.version_name for m in ensemble.models))))
        channel = ensemble.channel_names[0]
        self.writer = ResultWriter(
            staging, self.options, structures, algorithm, channel, ensemble.raster_format, version
        )
        profile = load_profile(ensemble.models)
        self.reviewer = Reviewer(
            profile, ensemble.channel_names, {s.values: s.name for s in structures}
        )

    def run(self, cases: Sequence[Case], progress: Progress | None) -> list[CaseResult]:
        results = [CaseResult(case.name) for case in cases]
        try:
            self._predict(cases, results, progress)
        finally:  # Also after KeyboardInterrupt, so that the table matches the written masks.
            failures = {r.case: r.remarks for r in results if r.status == "failed"}
            reviews = write_review_table(self.directory, failures, self.writer.folder)
        for result in results:
            if result.status != "failed" and (review := reviews.get(result.case)):
                result.warnings = review.reasons
        return results

    def _predict(
        self, cases: Sequence[Case], results: list[CaseResult], progress: Progress | None
    ) -> None:
        with_probabilities = self.options.probabilities
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            pending_reads: deque[Future[_LoadedCase | None]] = deque()
            pending_write: Future[None] | None = None
            for index, result in enumerate(
                track_progress(results, "Cases", len(results), progress)
            ):
                if not pending_reads:
                    pending_reads.append(reader.submit(self._load, cases[index], result))
                loaded = pending_reads.popleft().result()
                # Large scans run sequentially: this limits memory, and inference dominates I/O.
                is_sequential = bool(loaded and loaded.prepared and loaded.prepared.is_large)
                if index + 1 < len(cases) and not is_sequential:
                    pending_reads.append(
                        reader.submit(self._load, cases[index + 1], results[index + 1])
                    )
                if loaded is None or loaded.prepared is None:
                    continue
                with _record_failure(result), ExitStack() as cleanup:
                    with atomic.translate_write_errors(self.directory.path):
                        # On the results' disk, since the system's temporary directory may be RAM.
                        stream = cleanup.enter_context(TemporaryFile(dir=self.writer.folder))
                        segmented = self.ensemble.segment(
                            loaded.scan, loaded.prepared, with_probabilities, progress, stream
                        )
                    loaded.prepared = None
                    if pending_write:  # Backpressure: at most one result is queued for writing.
                        pending_write.result()
                    pending_write = writer.submit(
                        self._write, loaded, segmented, result, cleanup.pop_all()
                    )
                    del loaded, segmented
                    if is_sequential:
                        pending_write.result()

    def _load(self, case: Case, result: CaseResult) -> _LoadedCase | None:
        channels, options = self.ensemble.channels, self.options
        with _record_failure(result):
            if case.dicom is None and set(options.formats or ()) - {"nifti"}:
                raise SunetppError(
                    "An RTSTRUCT or a SEG refers to DICOM images, but this scan is a volume "
                    "file. Predict its DICOM folder instead, or convert the mask afterwards with "
                    "sunetpp export."
                )
            series = find_series(case, channels)
            source = compute_scan_checksum(list_source_files(case, series))
            names = list(self.writer.get_file_names(case.name).values())
            result.files = [self.directory.path / name for name in names]
            if self.directory.is_finished(case.name, source, names):
                result.status = "skipped"
                return None
            _check_dicom_destinations(result.files)
            scan = read_scan(
                case, series, channels, options.trust_positions, self.ensemble.raster_format
            )
            prepared = self.ensemble.prepare(scan)
            result.remarks += prepared.remarks
            return _LoadedCase(source, scan, prepared)
        return None

    def _write(
        self, loaded: _LoadedCase, segmented: Segmentation, result: CaseResult, cleanup: ExitStack
    ) -> None:
        with _record_failure(result), cleanup:
            mask = self.ensemble.postprocessing(Volume(segmented.labels, loaded.scan.grid))
            segmented.labels = mask.array
            result.remarks += dict.fromkeys(self.writer.write(result.case, loaded.scan, segmented))
            staged = {
                n: self.writer.folder / n for n in self.writer.get_file_names(result.case).values()
            }
            measures = self.reviewer.measure(loaded.scan.channels, segmented.labels)
            review = self.reviewer.review(measures, segmented.ensemble_votes)
            with atomic.lock_directory(self.directory.path):
                _check_dicom_destinations(result.files)
                self.directory.commit(result.case, loaded.checksum, staged, review.to_json())


def _check_dicom_destinations(paths: Sequence[Path]) -> None:
    """Raise for approved contours in ``paths``, even with --overwrite."""
    for path in paths:
        if path.suffix == ".dcm":
            check_destination(path)


def _compute_settings_checksum(ensemble: Ensemble) -> str:
    """Hash the weights and options that determine a mask. Device and precision are excluded."""
    options, postprocessor = ensemble.options, ensemble.postprocessing
    rules = options.postprocessing and compute_file_digest(Path(options.postprocessing))
    keep_largest_names = sorted(
        structure.name for structure in postprocessor.keep_largest_structures
    )
    weights = sorted(model.compute_fingerprint() for model in ensemble.models)
    # 0 means the stored minimum, which the model's fingerprint covers. −1 means disabled.
    min_volume_ml = 0.0 if options.min_volume_ml is None else float(options.min_volume_ml)
    if postprocessor.stored.min_volume_ml and not postprocessor.min_volume_ml:
        min_volume_ml = -1.0
    option_values = (options.mirroring, options.fast, options.orientation, min_volume_ml)
    # Omitted by default, so that the checksums of earlier releases still match.
    threshold = [] if options.threshold is None else [float(options.threshold)]
    # Results with the earlier key "fastest" can lack slices, and do not count as finished.
    fastest = ["fastest, all slices"] if options.fastest else []
    structures = ensemble.models[0].dataset_json.get(STRUCTURES_KEY) or {}
    return compute_json_checksum(
        [
            weights,
            *option_values,
            rules,
            keep_largest_names,
            *threshold,
            *fastest,
            *structures.items(),
        ]
    )


@contextmanager
def _record_failure(result: CaseResult) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Any error fails only this case.
        reason = (
            str(error) if isinstance(error, SunetppError) else f"{type(error).__name__}: {error}"
        )
        result.status, result.files, result.remarks = "failed", [], [reason]
        log.error("%s: FAILED. %s", result.case, reason)
