"""Scores a directory of predicted masks against a directory of reference masks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from typing import Any

from nnunet_sunetpp import __version__
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.case_files import CaseFiles
from nnunet_sunetpp.evaluation.contour_pairs import PairReader
from nnunet_sunetpp.evaluation.mask_pairs import (
    WHITE,
    Mask,
    align_mask_pair,
    choose_slice_axis,
    read_mask,
    read_nnunet_pair,
)
from nnunet_sunetpp.evaluation.numbering import (
    find_label_set,
    has_conflicting_numbers,
    match_prediction_labels,
)
from nnunet_sunetpp.evaluation.organs import select_lesion_labels
from nnunet_sunetpp.evaluation.probabilities import match_case_candidates, reorient_peaks
from nnunet_sunetpp.evaluation.scores import DEFAULT_TOLERANCE_MM, SCORE_NAMES, Scores, score_masks
from nnunet_sunetpp.evaluation.summary import (
    DEFINITIONS,
    compute_volume_agreement,
    compute_volumes_ml,
    replace_nan_with_none,
    summarise_label,
)
from nnunet_sunetpp.evaluation.units import (
    MILLIMETRES,
    get_length_unit,
    rename_unit,
    rename_unit_in_keys,
)
from nnunet_sunetpp.experiments.evaluate_detection import FrocEvaluator, write_froc
from nnunet_sunetpp.imaging.volumes.label_files import format_value_counts
from nnunet_sunetpp.imaging.volumes.raster_files import is_raster_file
from nnunet_sunetpp.report.tables import write_csv
from nnunet_sunetpp.storage.label_sets import (
    LabelSet,
    Region,
    format_region_key,
    parse_regions,
    read_label_set,
)
from nnunet_sunetpp.storage.outputs import SUMMARY_FILE, SUMMARY_FORMAT, open_evaluation_directory
from nnunet_sunetpp.storage.peaks import Peaks
from nnunet_sunetpp.utils.atomic import write_json
from nnunet_sunetpp.utils.reporting import Progress, log, track_progress

_CASE_COLUMNS = (*SCORE_NAMES, "reference_voxels", "prediction_voxels", "shared_voxels", "apl_mm")
_LESION_COLUMNS = ("mask", "lesion", "voxels", "volume_ml", "diameter_mm", "best_iou")

ScoreTable = dict[str, dict[Region, Scores]]


def evaluate(
    reference_dir: str | Path,
    prediction_dir: str | Path,
    output_dir: str | Path,
    *,
    labels: Sequence[str | int] = (),
    dataset_json: str | Path | None = None,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
    predicted_only: bool = False,
    probabilities: str | Path | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    scans: str | Path | None = None,
    rois: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, Any]:
    """Score predicted masks against reference masks, as `sunetpp evaluate` does.

    It writes `cases.csv`, `lesions.csv` and `summary.json`. Where the predictions have
    probabilities, a FROC curve and its table are written too.

    Args:
        reference_dir: The directory of reference masks, RTSTRUCT or SEG files.
        prediction_dir: The directory of predicted masks, with the same case names.
        output_dir: The directory for the results.
        labels: The values to score, such as `2`, or regions such as `"1+2"`. The default is all.
        dataset_json: The file that names the labels. The default is the one beside the masks.
        tolerance_mm: The tolerance of the normalised surface Dice (NSD), in pixels for PNG, BMP
            and TIFF.
        predicted_only: Whether to skip cases that have no prediction, instead of raising.
        probabilities: A directory of `.npz` files or probability maps. The default is those
            beside the masks.
        overwrite: Whether to replace files that sunetpp did not write, or that were edited.
        progress: A function `progress(task, done, total)`, which is called after each case.
        scans: The directory of the DICOM scans, if contours have neither their scan beside them
            nor a label map on the other side.
        rois: For a label's name or value, the other names of its ROIs. `*` is a wildcard.

    Returns:
        The content of `summary.json`.

    Raises:
        SunetppError: If a mask is missing or cannot be read, or is not on its reference's grid.

    Example:
        ```python
        from nnunet_sunetpp import evaluate

        summary = evaluate("labelsTs", "masks", "scores")
        print(summary["labels"]["1"]["dice"]["mean"])
        ```
    """
    references, predictions = Path(reference_dir).absolute(), Path(prediction_dir).absolute()
    output = open_evaluation_directory(Path(output_dir), overwrite)
    check_tolerance(tolerance_mm)
    output.check_overwrite_allowed([SUMMARY_FILE, "cases.csv", "lesions.csv"])
    files = CaseFiles()
    if scans:
        files.add_scans(Path(scans).absolute())
    files.pair_cases(references, predictions, predicted_only)
    pairs = files.pairs
    label_set, predicted, model = _resolve_label_sets(references, predictions, dataset_json, labels)
    reader = PairReader(files, label_set, model, rois or {})
    table = {
        case: _score_pair(case, reader.read(case), label_set, tolerance_mm, predicted)
        for case in track_progress(pairs, "Cases", len(pairs), progress)
    }
    table = _merge_binary_labels(table)
    regions = list(label_set.names) or sorted({r for scores in table.values() for r in scores})
    # A label that a case lacks on both sides has no size to measure.
    table = {
        c: {r: case_scores.get(r, Scores(math.nan)) for r in regions}
        for c, case_scores in table.items()
    }
    names = reader.names | label_set.names
    unit = get_length_unit(next(iter(pairs.values()))[0])
    region_names = {region: names.get(region, format_region_key(region)) for region in regions}
    lesions = (
        region_names
        if labels and probabilities
        else select_lesion_labels(region_names, table.values())
    )
    summary: dict[str, Any] = {
        "sunetpp": {"format": SUMMARY_FORMAT, "version": __version__},
        "cases": len(table),
        "unknown_spacing": sorted(label_set.unknown_spacing & set(table)),
        "length_unit": unit,
        "tolerance_mm": tolerance_mm,
        "labels": {
            format_region_key(region): {"name": region_names[region]}
            | summarise_label(cases)
            | {
                "volumes": replace_nan_with_none(
                    asdict(compute_volume_agreement([compute_volumes_ml(cases)]))
                )
            }
            for region in regions
            for cases in [[scores[region] for scores in table.values()]]
        },
        "definitions": {name: rename_unit(text, unit) for name, text in DEFINITIONS.items()},
    }
    summary = rename_unit_in_keys(summary, unit)
    if predicted and list(predicted.names) != regions:
        summary["prediction_labels"] = {
            key: format_region_key(r) for r, key in predicted.names.items()
        }
    if probabilities and not lesions:
        log.warning("No FROC curve is drawn for organs. To draw one, name its label with --labels.")
    detector = FrocEvaluator(
        replace(label_set, names=region_names), model, predicted, reader.read, set(lesions)
    )
    try:
        curves = (
            detector.compute_curves(pairs, predictions, probabilities, progress) if lesions else {}
        )
    except SunetppError as error:
        if probabilities:
            raise
        # Without the probabilities argument the curve is optional, so the masks are still scored.
        log.warning("No FROC curve is drawn. %s", error)
        curves = {}
    patients = [label_set.patients.get(case, case) for case in table]
    with output.stage_files() as staging:
        if curves:
            summary["froc"] = write_froc(staging, curves, patients, predictions.name)
        write_score_tables(staging, table, unit)
        write_json(staging / SUMMARY_FILE, summary)
    return summary


def _resolve_label_sets(
    references: Path,
    predictions: Path,
    dataset_json: str | Path | None,
    requested_labels: Sequence[str | int],
) -> tuple[LabelSet, LabelSet | None, LabelSet]:
    """Return the scored labels, their prediction numbers if different, and the model's labels."""
    reference_labels, prediction_labels = (
        _try_find_label_set(directory, bool(dataset_json))
        for directory in (references, predictions)
    )
    base_labels = (
        read_label_set(Path(dataset_json))
        if dataset_json
        else reference_labels or prediction_labels or LabelSet()
    )
    if reference_labels and has_conflicting_numbers(base_labels, reference_labels):
        raise SunetppError(
            f"{dataset_json} numbers the labels differently from {reference_labels.source}, "
            f"which describes the references. Leave out --dataset-json, and "
            f"put that file among the predictions."
        )
    names = {r: base_labels.names.get(r, key) for r, key in parse_regions(requested_labels).items()}
    unknown_spacing = (
        base_labels.unknown_spacing | (reference_labels or base_labels).unknown_spacing
    )
    scored = replace(base_labels, names=names or base_labels.names, unknown_spacing=unknown_spacing)
    scored = replace(
        scored, patients=base_labels.patients | (reference_labels or base_labels).patients
    )
    if reference_labels and reference_labels.unannotated:
        partial_cases = reference_labels.unannotated
        scored = replace(scored, ignore=reference_labels.ignore, unannotated=partial_cases)
    predicted = prediction_labels and match_prediction_labels(
        list(scored.names), base_labels, prediction_labels, bool(dataset_json)
    )
    return scored, predicted, prediction_labels or base_labels


def _try_find_label_set(mask_directory: Path, is_optional: bool) -> LabelSet | None:
    try:
        return find_label_set(mask_directory)
    except SunetppError:
        if is_optional:
            return None
        raise


def check_tolerance(tolerance_mm: float) -> None:
    if not 0 <= tolerance_mm < math.inf:
        raise SunetppError("--tolerance takes a distance in mm, such as 2.")


def write_score_tables(directory: Path, table: ScoreTable, unit: str) -> None:
    """``unit`` is that of the distances. Lesions in pixels have no volume or diameter columns."""
    directory.mkdir(parents=True, exist_ok=True)
    case_columns = [rename_unit(name, unit) for name in _CASE_COLUMNS]
    write_csv(directory / "cases.csv", ("case", "label", *case_columns), _iter_case_rows(table))
    header = ("case", "label", *_LESION_COLUMNS)
    is_written = [unit == MILLIMETRES or not name.endswith(("_mm", "_ml")) for name in header]
    rows = (list(compress(row, is_written)) for row in _iter_lesion_rows(table))
    write_csv(directory / "lesions.csv", list(compress(header, is_written)), rows)


def score_case(
    case: str,
    reference_file: Path,
    prediction_file: Path,
    labels: LabelSet,
    tolerance_mm: float,
    is_nnunet_output: bool = False,
    peaks: Mapping[Region, Peaks] | None = None,
) -> dict[Region, Scores]:
    """Score two label maps. ``peaks`` has the confidences of the predicted lesions."""
    files = (reference_file, prediction_file)
    pair = (
        read_nnunet_pair(case, files)
        if is_nnunet_output
        else align_mask_pair(case, read_mask(files[0], {}), read_mask(files[1], {}), labels)
    )
    return _score_pair(case, pair, labels, tolerance_mm, peaks=peaks)


def _score_pair(
    case: str,
    pair: tuple[Mask, Mask],
    labels: LabelSet,
    tolerance_mm: float,
    predicted: LabelSet | None = None,
    peaks: Mapping[Region, Peaks] | None = None,
) -> dict[Region, Scores]:
    """``predicted`` lists ``labels``, in the same order, as the prediction numbers them."""
    reference, prediction = pair
    if prediction.has_segments:  # Segments were already renumbered by name.
        predicted = None
    reference_counts, prediction_counts = (
        reference.count_label_voxels(),
        prediction.count_label_voxels(),
    )
    sides = (
        (reference.path, reference_counts, labels),
        (prediction.path, prediction_counts, predicted or labels),
    )
    for path, counts, side_labels in sides:
        allowed = (*side_labels.declared, side_labels.ignore)
        undeclared = {v: n for v, n in counts.items() if v not in allowed}
        if side_labels.source and undeclared:
            raise SunetppError(
                f"{path} holds {format_value_counts(undeclared)}, which "
                f"{side_labels.source} does not declare. Renumber the mask, or "
                f"name the right file with --dataset-json."
            )
    detections = {
        r: match_case_candidates(
            case, (reference, prediction), (r, r), reorient_peaks(prediction, stored), labels
        )
        for r, stored in (peaks or {}).items()
    }
    reference, prediction = (
        reference.resample_to_regular_grid(),
        prediction.resample_to_regular_grid(),
    )
    ignore = labels.get_ignore_label(case, reference_counts)
    ignored = None if ignore is None else reference.select_region((ignore,))
    spacing_mm = reference.volume.grid.spacing_mm[::-1].tolist()
    regions = list(labels.names) or [(value,) for value in reference_counts | prediction_counts]
    scores = {
        region: score_masks(
            reference.select_region(region),
            prediction.select_region(prediction_region),
            None if case in labels.unknown_spacing else spacing_mm,
            tolerance_mm,
            ignored,
            choose_slice_axis(reference.volume.grid),
        )
        if labels.is_annotated(case, reference_counts, region)
        else Scores(math.nan, is_annotated=False)
        for region, prediction_region in zip(
            regions, predicted.names if predicted else regions, strict=True
        )
    }
    if is_raster_file(reference.path):
        scores = {r: replace(s, voxel_mm3=math.nan, pixel_mm2=math.nan) for r, s in scores.items()}
    return {r: replace(s, detections=detections.get(r)) for r, s in scores.items()}


def _merge_binary_labels(table: ScoreTable) -> ScoreTable:
    """Relabel 255 as 1 if each case in ``table`` has only one of them, and both occur."""
    if {tuple(scores) for scores in table.values()} - {()} != {((1,),), ((WHITE,),)}:
        return table
    return {
        case: {(1,): case_scores[WHITE,]} if (WHITE,) in case_scores else case_scores
        for case, case_scores in table.items()
    }


def _iter_case_rows(table: ScoreTable) -> Iterator[list[object]]:
    for case, regions in table.items():
        for region, scores in regions.items():
            if scores.is_annotated:
                values = (getattr(scores, name) for name in _CASE_COLUMNS)
                yield [case, format_region_key(region), *values]


def _iter_lesion_rows(table: ScoreTable) -> Iterator[list[object]]:
    for case, regions in table.items():
        for region, scores in regions.items():
            for mask in ("reference", "prediction"):
                lesions = getattr(scores, mask)
                columns = (
                    lesions.voxels,
                    lesions.voxels * scores.voxel_mm3 / 1000,
                    scores.compute_diameters_mm(lesions),
                    lesions.best_iou,
                )
                for number, row in enumerate(zip(*columns, strict=True), 1):
                    yield [case, format_region_key(region), mask, number, *row]
