"""Computes the FROC curves of a directory of predictions, from any tool's probabilities."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.candidates import Detections
from nnunet_sunetpp.evaluation.froc import FrocCurve
from nnunet_sunetpp.evaluation.mask_pairs import Mask
from nnunet_sunetpp.evaluation.organs import MAX_DETAILED_LABEL_COUNT
from nnunet_sunetpp.evaluation.probabilities import (
    create_map_reader,
    create_npz_reader,
    find_probability_maps,
    find_region_peaks,
    match_case_candidates,
    reorient_peaks,
)
from nnunet_sunetpp.evaluation.summary import replace_nan_with_none
from nnunet_sunetpp.imaging.volumes.files import VOLUME_EXTENSIONS
from nnunet_sunetpp.storage.label_sets import LabelSet, Region, format_region_key
from nnunet_sunetpp.storage.peaks import PeakRecord, Peaks
from nnunet_sunetpp.utils.reporting import Progress, track_progress


@dataclass(frozen=True)
class ProbabilityFiles:
    """The sources of one case's confidences. ``unlabelled_map`` has no label in its file name."""

    record: PeakRecord | None
    npz: Path | None
    maps: dict[str, Path]
    unlabelled_map: Path | None

    def __bool__(self) -> bool:
        return bool(self.record or self.npz or self.maps or self.unlabelled_map)


def find_probabilities(
    masks: Mapping[str, Path], predictions: Path, probability_directory: Path | None
) -> dict[str, ProbabilityFiles]:
    """Return ``{}`` if no case has probabilities and ``probability_directory`` is ``None``."""
    directories = (
        [probability_directory]
        if probability_directory
        else [predictions, predictions / "probabilities"]
    )
    files_by_case = {}
    for case, mask in masks.items():
        record = PeakRecord(mask, case)
        archives = (directory / f"{case}.npz" for directory in directories)
        unlabelled_maps = (
            probability_directory / (case + file_extension)
            for file_extension in VOLUME_EXTENSIONS
            if probability_directory
        )
        files_by_case[case] = ProbabilityFiles(
            record if record.path.exists() and not probability_directory else None,
            next(filter(Path.exists, archives), None),
            {
                key: path
                for directory in directories
                for key, path in find_probability_maps(directory, case).items()
            },
            next(
                (path for path in unlabelled_maps if path.exists() and not path.samefile(mask)),
                None,
            ),
        )
    missing = [case for case, files in files_by_case.items() if not files]
    if missing and (probability_directory or len(missing) < len(files_by_case)):
        raise SunetppError(
            f"{directories[0]} has no probabilities for {missing[0]}. A FROC curve needs "
            f"CASE.npz or CASE.probability-LABEL.nii.gz for every case."
        )
    return {} if missing else files_by_case


@dataclass(frozen=True)
class FrocEvaluator:
    """``scored`` has the labels to score, and ``model`` all that the predicting model has.

    ``predicted`` has the scored labels as the predictions number them. ``read_pair`` returns a
    case's reference and prediction. Only ``lesions`` get a curve.
    """

    scored: LabelSet
    model: LabelSet
    predicted: LabelSet | None
    read_pair: Callable[[str], tuple[Mask, Mask]]
    lesions: set[Region]

    def compute_curves(
        self,
        pairs: Mapping[str, Sequence[Path]],
        predictions: Path,
        probability_directory: str | Path | None,
        progress: Progress | None,
    ) -> dict[str, FrocCurve]:
        """Map label names to curves, for labels with probabilities and reference lesions."""
        masks = {case: files[1] for case, files in pairs.items()}
        if not (
            files_by_case := find_probabilities(
                masks, predictions, Path(probability_directory) if probability_directory else None
            )
        ):
            return {}
        cases = {
            case: self._match_case(case, files)
            for case, files in track_progress(
                files_by_case.items(), "Probabilities", len(files_by_case), progress
            )
        }
        curves = {}
        for region, name in self.scored.names.items():
            if region not in self.lesions:
                continue
            if not (
                missing := [case for case, detections in cases.items() if region not in detections]
            ):
                curves[name] = FrocCurve([detections[region] for detections in cases.values()])
            elif len(missing) < len(cases) or not any(cases.values()):
                raise SunetppError(
                    f"{missing[0]} has no probabilities for the label {format_region_key(region)}. "
                    "A FROC curve needs them for every case, even for one without a lesion."
                )
        return {name: curve for name, curve in curves.items() if curve.count_lesions().any()}

    def _match_case(self, case: str, files: ProbabilityFiles) -> dict[Region, Detections]:
        """Labels without probabilities in ``files`` are omitted."""
        pair = self.read_pair(case)
        predicted = self.scored if pair[1].has_segments else self.predicted or self.scored
        matches = zip(self.scored.names, predicted.names, strict=True)
        regions = {
            region: prediction_region
            for region, prediction_region in matches
            if region in self.lesions
        }
        peaks = self._load_peaks(pair[1], files, list(regions.values()))
        return {
            region: match_case_candidates(
                case, pair, (region, prediction_region), peaks[prediction_region], self.scored
            )
            for region, prediction_region in regions.items()
            if prediction_region in peaks
        }

    def _load_peaks(
        self, mask: Mask, files: ProbabilityFiles, regions: list[Region]
    ) -> dict[Region, Peaks]:
        stored = (files.record and files.record.load()) or {}
        peaks = {r: reorient_peaks(mask, stored[r]) for r in regions if r in stored}
        if len(peaks) == len(regions):
            return peaks
        if files.unlabelled_map and not (files.maps or files.npz):
            if len(self.scored.names) > 1:
                raise SunetppError(
                    f"{files.unlabelled_map} does not say which label it is for. Choose the "
                    f"label with --labels, or name the files "
                    f"CASE.probability-LABEL.nii.gz."
                )
            files = replace(files, maps={format_region_key(regions[0]): files.unlabelled_map})
        read_region = create_map_reader(files.maps)
        if files.npz and not files.maps:
            read_region = create_npz_reader(files.npz, mask.file_grid, self.model)
        for region in regions:
            if region not in peaks and (probability := read_region(region)):
                peaks[region] = find_region_peaks(probability, mask, region)
        return peaks


def write_froc(
    output_directory: Path, curves: Mapping[str, FrocCurve], patients: list[str], model: str
) -> list[dict[str, Any]]:
    """Return the rows of the table."""
    # Imported lazily, so that scoring without a FROC curve does not load Matplotlib.
    from nnunet_sunetpp.report.detection import build_froc_table, draw_froc_panels
    from nnunet_sunetpp.report.plotting import PAPER_FONT_POINTS, Drawing, use_plot_style

    curves_by_label = {label: {model: [curve]} for label, curve in curves.items()}
    table = build_froc_table(curves_by_label, patients)
    table.write(output_directory / "tables")
    if len(curves) <= MAX_DETAILED_LABEL_COUNT:
        with use_plot_style(PAPER_FONT_POINTS):
            Drawing.from_panels(draw_froc_panels(curves_by_label, [model])).write(
                output_directory / "figures", "froc"
            )
    return list(map(replace_nan_with_none, table.csv_rows))
