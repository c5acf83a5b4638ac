"""Reads a reference and a prediction of which one or both are RTSTRUCT or SEG."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.case_files import CaseFiles
from nnunet_sunetpp.evaluation.mask_pairs import (
    WHITE,
    Mask,
    align_mask_pair,
    assign_segment_numbers,
    read_mask,
)
from nnunet_sunetpp.imaging.alignment import map_to_source_slices
from nnunet_sunetpp.imaging.dicom.annotations import Roi
from nnunet_sunetpp.imaging.dicom.files import read_dataset
from nnunet_sunetpp.imaging.dicom.rtstruct import read_rtstruct
from nnunet_sunetpp.imaging.dicom.seg import read_seg
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom_export.structures import sanitize_name
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.scans.names import is_name_match, normalize_name
from nnunet_sunetpp.imaging.scans.segment_labels import is_default_name
from nnunet_sunetpp.imaging.volumes.label_files import (
    count_labels,
    format_value_counts,
    merge_masks,
)
from nnunet_sunetpp.storage.dataset_json import read_dataset_json
from nnunet_sunetpp.storage.label_sets import LabelSet, Region, parse_label_set
from nnunet_sunetpp.storage.structures import (
    StructureRecord,
    list_nested_labels,
    parse_structure_records,
)
from nnunet_sunetpp.utils.reporting import log


class PairReader:
    """Reads the cases of ``files``, in any format. ``names`` has the label of each structure.

    ``labels`` are the scored labels, and ``model`` those of the predictions' own dataset.json.
    ``rois`` maps a label's name or value to patterns of the ROI names that stand for it.
    """

    def __init__(
        self, files: CaseFiles, labels: LabelSet, model: LabelSet, rois: Mapping[str, Sequence[str]]
    ) -> None:
        self._files, self._labels, self._rois = files, labels, rois
        self.names = assign_segment_numbers(files.pairs.values(), labels)
        roi_names = [self._list_roi_names(side) for side in (0, 1)]
        self._is_binary = False
        if any(roi_names) and not self.names:
            self.names = _number_roi_names(*roi_names)
            self._is_binary = not all(map(is_default_name, self.names.values()))
        self._regions = {_get_key(name): region for region, name in self.names.items()}
        records = [_read_structure_records(labels) for labels in (model, self._labels)]
        for name, record in (item for side_records in records for item in side_records.items()):
            if record.name and (region := self._regions.get(_get_key(name))):
                self._regions.setdefault(_get_key(record.name), region)
        for label in rois if labels.source else ():
            if label.isdecimal() and (int(label),) in self.names:
                self._regions[label] = (int(label),)
            elif _get_key(label) not in self._regions:
                raise SunetppError(
                    f"--roi {label} names none of the labels: {', '.join(self.names.values())}."
                )
        nested_keys = {
            (_get_key(name), _get_key(inner))
            for side_records in records
            for name in side_records
            for inner in list_nested_labels(name, side_records)
        }
        self._nested = [_find_nested_values(n, nested_keys) for n in (self.names, model.names)]
        self._report_unmatched_rois(roi_names)

    def _report_unmatched_rois(self, roi_names: list[list[str]]) -> None:
        for side, names in zip(("references", "predictions"), roi_names, strict=True):
            unmatched = [name for name in names if not _find_region(name, self._regions)]
            if names and unmatched == names:
                raise SunetppError(
                    f"The structures of the {side} ({', '.join(names)}) match no label. Name the "
                    "labels with --dataset-json, or assign structures to them with --roi, as in "
                    f"--roi {quote(f'{next(iter(self.names.values()), 1)}={names[0]}')}."
                )
            if unmatched:
                log.warning("Structures of the %s are not scored: %s", side, ", ".join(unmatched))

    def _list_roi_names(self, side: int) -> list[str]:
        contours = (self._files.contours.get(p[side], ()) for p in self._files.pairs.values())
        names = (roi.name for files in contours for file in files for roi in file.structures)
        return list(dict.fromkeys(map(self._apply_rois, names)))

    def _apply_rois(self, name: str) -> str:
        """Return the label to which ``rois`` assigns the ROI ``name``, or else ``name``."""
        labels = [
            label
            for label, patterns in self._rois.items()
            if any(is_name_match(name, pattern) for pattern in patterns)
        ]
        if len(labels) > 1:
            raise SunetppError(f'"{name}" fits --roi for both {labels[0]} and {labels[1]}.')
        return labels[0] if labels else name

    def read(self, case: str) -> tuple[Mask, Mask]:
        """Return the reference and the prediction of ``case``, on a common grid."""
        paths, contours = self._files.pairs[case], self._files.contours
        if not (contour_paths := [path for path in paths if path in contours]):
            reference, prediction = (read_mask(p, self.names, self._regions) for p in paths)
            return align_mask_pair(case, reference, prediction, self._labels)
        frame_uids = [a.frames_of_reference for path in contour_paths for a in contours[path]]
        if all(frame_uids) and not set.intersection(*frame_uids):
            raise SunetppError(
                f"The contours in {' and '.join(map(str, contour_paths))} have different frames of "
                "reference, so they belong to different scans. Keep those of one scan."
            )
        series = next(filter(None, (self._files.find_series(case, p) for p in contour_paths)), None)
        grid, masks = series.compute_grid(warnings=[]) if series else None, {}
        for side, path in enumerate(paths):
            if path not in contours:
                # A contour includes what is nested in it, which a label map cannot express.
                mask = read_mask(path, self.names, self._regions)
                if self._is_binary and mask.counts.keys() - {1, WHITE}:
                    raise SunetppError(
                        f"{path} holds {format_value_counts(mask.counts)}, and the contours have "
                        "only names. Say which value each name has with --dataset-json or --roi."
                    )
                mask = replace(mask, nested=self._nested[0 if mask.has_segments else side])
                if grid and (array := map_to_source_slices(mask.volume, grid)) is not None:
                    mask = replace(mask, volume=Volume(array, grid))
                elif not mask.has_segments:  # A 3D Slicer file may be cropped.
                    grid = mask.volume.grid
                masks[side] = mask
        if not grid:
            raise SunetppError(
                f"The scan that {contour_paths[0]} was drawn on is needed to fill its contours. "
                "Name the directory that holds its DICOM series with --scans."
            )
        reference, prediction = (
            masks.get(side) or self._draw_mask(path, series, grid, is_reference=not side)
            for side, path in enumerate(paths)
        )
        return align_mask_pair(case, reference, prediction, self._labels)

    def _draw_mask(self, path: Path, series: Series | None, grid: Grid, is_reference: bool) -> Mask:
        files = [self._read_rois(file.path, series) for file in self._files.contours[path]]
        if is_reference and series:
            # A patient's directory can hold the automatic contours beside the corrected ones.
            reviewed = [rois for rois in files if not all(roi.is_unreviewed() for roi in rois)]
            if any(files) and not reviewed:
                log.warning("The reference %s holds only unreviewed automatic contours.", path)
            files = reviewed or files
        regions = {roi: region for rois in files for roi, region in rois.items() if roi.draw}
        roi_by_name: dict[str, Roi] = {}
        for roi in regions:
            # Numbered lesions may be in separate files, but one whole structure may not.
            key = self._regions.get(_get_key(roi.name), _get_key(roi.name))
            if (first := roi_by_name.setdefault(str(key), roi)).path != roi.path:
                raise SunetppError(
                    f'{first.path} and {roi.path} both hold "{roi.name}". Remove one of them.'
                )
        warnings: list[str] = []
        masks = (roi.draw(grid, warnings) > 0 for roi in regions if roi.draw)
        merged, members = merge_masks(masks, grid.shape)
        if any("clipped" in warning for warning in warnings):
            log.warning("Contours of %s reach past the edge of the image, and were clipped.", path)
        counts, roi_regions = count_labels(merged, path), list(regions.values())
        labels = {value: [roi_regions[index] for index in members[value]] for value in counts}
        return Mask(path, Volume(merged, grid), counts, labels, True, grid)

    def _read_rois(self, path: Path, series: Series | None) -> dict[Roi, Region]:
        header = read_dataset(path)
        read = read_seg if "SegmentSequence" in header else read_rtstruct
        rois = read(path, header, [series] if series else []).structures
        regions = {roi: _find_region(self._apply_rois(roi.name), self._regions) for roi in rois}
        return {roi: region for roi, region in regions.items() if region}


def _get_key(name: str) -> str:
    return normalize_name(sanitize_name(name))


def _find_region(name: str, regions: Mapping[str, Region]) -> Region | None:
    """Lesions are often numbered, as in "Cyst 1" and "Cyst 2"."""
    return regions.get(_get_key(name)) or regions.get(_get_key(name).rstrip("0123456789"))


def _number_roi_names(references: Sequence[str], predictions: Sequence[str]) -> dict[Region, str]:
    """Make labels without a dataset.json. An empty list stands for a side of label maps."""
    names = list({_get_key(name): name for name in predictions or references}.values())
    numbered = [name for name in names if is_default_name(name) and name[-1:].isdecimal()]
    if numbered and not (references and predictions):
        return {(int(re.sub(r"\D", "", name)),): name for name in numbered}
    if references and predictions:
        regions = {_get_key(name): (index,) for index, name in enumerate(names)}
        shared_regions = {_find_region(name, regions) for name in references}
        names = [name for index, name in enumerate(names) if (index,) in shared_regions]
    elif len(names) > 1:
        return {}
    return {(number,): name for number, name in enumerate(names, 1)}


def _read_structure_records(labels: LabelSet) -> dict[str, StructureRecord]:
    if not (path := labels.source):
        return {}
    dataset_json = read_dataset_json(path)
    names = list(parse_label_set(dataset_json, path).names.values())
    return parse_structure_records(dataset_json, names, path)


def _find_nested_values(
    names: Mapping[Region, str], nested_keys: set[tuple[str, str]]
) -> dict[Region, Region]:
    """``nested_keys`` has the ``(outer, inner)`` names of each nested pair."""
    regions = {_get_key(name): region for region, name in names.items()}
    nested: dict[Region, Region] = {}
    for outer, inner in nested_keys:
        if outer in regions and inner in regions:
            nested[regions[outer]] = (*nested.get(regions[outer], ()), *regions[inner])
    return nested
