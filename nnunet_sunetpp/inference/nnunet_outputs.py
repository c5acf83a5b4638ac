"""Predicts a data set's cases, and writes the same files as nnU-Net's validation.

A record of the lesion confidences is written next to each mask.
"""

import time
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from nnunetv2.configuration import default_num_processes
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.evaluation.candidates import MIN_PROBABILITY, find_peaks
from nnunet_sunetpp.evaluation.probabilities import convert_to_file_order
from nnunet_sunetpp.imaging.geometry import find_bounding_box
from nnunet_sunetpp.inference.engine.assembly import assemble_segmentation
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.nnunet_runner import NnunetRunner
from nnunet_sunetpp.inference.engine.preprocessing import Preprocessed
from nnunet_sunetpp.inference.engine.probability_store import ProbabilityMap, ProbabilityStore
from nnunet_sunetpp.inference.engine.runner import ProbabilityChunk
from nnunet_sunetpp.nnunet_compat import PROPERTIES_SUFFIX, write_properties
from nnunet_sunetpp.storage.annotations import get_unannotated_regions
from nnunet_sunetpp.storage.label_sets import Region
from nnunet_sunetpp.storage.peaks import PeakRecord, Peaks
from nnunet_sunetpp.utils.atomic import atomic_path


class PeakFinder:
    """Computes each predicted lesion's confidence from a stream of probability chunks.

    It stores only the bounding boxes of non-negligible probabilities, to limit memory use.
    """

    def __init__(self, labels: Labels) -> None:
        heads = labels.foreground_regions if labels.has_regions else labels.all_labels
        regions = (tuple(sorted(np.ravel(head).tolist())) for head in heads)
        self._channels = {region: k for k, region in enumerate(regions) if any(region)}
        self._boxes: dict[Region, list[tuple[tuple[slice, ...], np.ndarray]]] = {
            region: [] for region in self._channels
        }

    def observe_chunks(self, chunks: Iterable[ProbabilityChunk]) -> Iterator[ProbabilityChunk]:
        for chunk in chunks:
            for region, channel in self._channels.items():
                self._store_box(region, chunk.window, chunk.probabilities[channel])
            yield chunk
            del chunk

    def compute_peaks(self, mask: np.ndarray, properties: Mapping[str, Any]) -> dict[Region, Peaks]:
        peaks_by_region = {}
        for region, boxes in self._boxes.items():
            probability, region_mask = np.zeros(mask.shape, np.float32), mask == region[0]
            for window, values in boxes:
                probability[window] = values
            for value in region[1:]:
                region_mask |= mask == value
            peaks_by_region[region] = find_peaks(
                *(convert_to_file_order(a, properties) for a in (probability, region_mask))
            )
        return peaks_by_region

    def _store_box(self, region: Region, window: Sequence[slice], values: np.ndarray) -> None:
        if not (box := find_bounding_box(values >= MIN_PROBABILITY)):
            return
        starts = [span.start for span in window]
        scan_window = tuple(
            slice(s + b.start, s + b.stop) for s, b in zip(starts, box, strict=True)
        )
        self._boxes[region].append((scan_window, values[box].copy()))


def predict_cases(
    runner: NnunetRunner,
    cases: Iterable[tuple[str, Preprocessed]],
    output_directory: Path,
    save_probabilities: bool,
) -> list[float]:
    """Return the seconds that each case took, from its preprocessed image to its mask."""
    seconds = []
    pending_writes: deque[Future[None]] = deque()
    with ExitStack() as streams, ThreadPoolExecutor(default_num_processes) as writers:
        for case, scan in cases:
            start_time = time.perf_counter()
            uncropped_shape = scan.properties["shape_before_cropping"]
            shape = [uncropped_shape[axis] for axis in runner.plans.transpose_backward]
            finder = PeakFinder(runner.labels)
            chunks: Iterable[Any] = finder.observe_chunks(runner.generate_chunks(scan))
            probabilities = None
            if save_probabilities:
                stream = streams.enter_context(TemporaryFile(dir=output_directory))
                probabilities = ProbabilityStore(stream, shape, runner.labels)
                chunks = map(probabilities.add_chunk, chunks)
            mask = assemble_segmentation(chunks, shape, runner.labels).labels
            seconds.append(time.perf_counter() - start_time)
            if len(pending_writes) == default_num_processes:
                pending_writes.popleft().result()
            peaks = finder.compute_peaks(mask, scan.properties)
            outputs = case, mask, probabilities, peaks, scan.properties
            pending_writes.append(writers.submit(_write_case, runner, output_directory, *outputs))
        for future in pending_writes:
            future.result()
    return seconds


def _write_case(
    runner: NnunetRunner,
    output_directory: Path,
    case: str,
    mask: np.ndarray,
    probabilities: ProbabilityStore | None,
    peaks: dict[Region, Peaks],
    properties: dict[str, Any],
) -> None:
    record = PeakRecord(output_directory / (case + runner.dataset_json["file_ending"]), case)
    if probabilities is not None:
        with closing(probabilities), atomic_path(output_directory / f"{case}.npz") as partial:
            _write_npz(probabilities, runner.labels.num_segmentation_heads, partial)
        with atomic_path(output_directory / (case + PROPERTIES_SUFFIX)) as partial:
            write_properties(properties, partial)
    with atomic_path(record.mask) as partial:
        runner.plans.image_reader_writer_class().write_seg(mask, str(partial), properties)
    record.save(peaks)


def _write_npz(store: ProbabilityStore, class_count: int, path: Path) -> None:
    """Write what ``np.savez_compressed`` would for the whole array, a block at a time."""
    shape = (class_count, *map(int, store.shape))
    header = {"descr": ProbabilityMap.dtype.str, "fortran_order": False, "shape": shape}
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("probabilities.npy", "w", force_zip64=True) as entry,
    ):
        np.lib.format.write_array_header_1_0(entry, header)
        for head in range(class_count):
            entry.writelines(plane.tobytes() for plane in ProbabilityMap(store, head))


def write_summary(
    plans: PlansManager,
    dataset_json: dict[str, Any],
    cases: Iterable[str],
    reference_directory: Path,
    output_directory: Path,
) -> dict[str, Any]:
    """Write nnU-Net's summary.json using threads, since each worker process would import torch."""
    labels, reader = plans.get_label_manager(dataset_json), plans.image_reader_writer_class()
    unannotated = get_unannotated_regions(dataset_json)
    scored_labels = labels.foreground_regions if labels.has_regions else labels.foreground_labels

    def score_case(case: str) -> dict[str, Any]:
        files = (
            str(f / (case + dataset_json["file_ending"]))
            for f in (reference_directory, output_directory)
        )
        ignore_label = None if case in unannotated else labels.ignore_label
        result = compute_metrics(*files, reader, scored_labels, ignore_label)
        for label, metrics in result["metrics"].items():
            if tuple(np.unique(label)) in unannotated.get(case, ()):
                metrics.update(dict.fromkeys(metrics, 0), Dice=np.nan, IoU=np.nan)
        return result

    with ThreadPoolExecutor(default_num_processes) as scorers:
        per_case = list(scorers.map(score_case, sorted(cases)))
    names = list(per_case[0]["metrics"][scored_labels[0]])
    means = {
        label: {name: np.nanmean([c["metrics"][label][name] for c in per_case]) for name in names}
        for label in scored_labels
    }
    average = np.nanmean if unannotated else np.mean  # A fold can lack a label's contours.
    overall = {name: average([mean[name] for mean in means.values()]) for name in names}
    for part in (*per_case, means, overall):
        recursive_fix_for_json_export(part)
    summary = {"metric_per_case": per_case, "mean": means, "foreground_mean": overall}
    with atomic_path(output_directory / "summary.json") as partial:
        save_summary_json(summary, str(partial))
    return summary
