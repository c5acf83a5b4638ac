"""Finds each case's reference and prediction, and the scans that DICOM contours belong to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.annotations import Annotation, Roi, build_annotation
from nnunet_sunetpp.imaging.dicom.files import wrap_read_errors
from nnunet_sunetpp.imaging.dicom.index import index_dicom
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.scans.listing import (
    is_dicom_candidate,
    list_entries,
    list_files_recursively,
)
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_volume_file
from nnunet_sunetpp.imaging.volumes.raster_files import is_raster_file
from nnunet_sunetpp.storage.predictions import is_unedited_prediction


@dataclass
class CaseFiles:
    """``pairs`` maps each case to the paths of its reference and its prediction.

    For a path that is an RTSTRUCT, a SEG or a patient's directory, ``contours`` has the UIDs and
    the ROI names of each of its files. Their ROIs cannot be drawn.
    """

    pairs: dict[str, list[Path]] = field(default_factory=dict)
    contours: dict[Path, list[Annotation]] = field(default_factory=dict)
    _series: list[Series] = field(default_factory=list)
    _unindexed_scans: dict[str, list[Path]] = field(default_factory=dict)

    def add_scans(self, directory: Path) -> None:
        """Register the scans in ``directory``. Their headers are read when they are needed."""
        if not directory.is_dir():
            raise SunetppError(f"--scans {directory} is not a directory of DICOM scans.")
        self._unindexed_scans = _group_entries(list_entries(directory))

    def pair_cases(self, references: Path, predictions: Path, predicted_only: bool) -> None:
        """Pair by case name, or else by the images that two DICOM files refer to."""
        reference_paths = self._list_cases(references, is_reference=True)
        prediction_paths = self._list_cases(predictions, is_reference=False)
        unpaired = [path for case, path in prediction_paths.items() if case not in reference_paths]
        for case, path in reference_paths.items():
            if case in prediction_paths or (references.is_file() and predictions.is_file()):
                matches = [prediction_paths.get(case, predictions)]
            else:
                matches = [other for other in unpaired if self._have_same_scan(path, other)]
            if len(matches) > 1:
                raise _make_duplicate_error(matches, "belong to the same scan")
            if matches:
                self.pairs[case] = [path, matches[0]]
        references_by_prediction = defaultdict(list)
        for reference, prediction in self.pairs.values():
            references_by_prediction[prediction].append(reference)
        if duplicates := next((r for r in references_by_prediction.values() if len(r) > 1), None):
            raise _make_duplicate_error(duplicates, "belong to the same scan")
        missing = [case for case in reference_paths if case not in self.pairs]
        if missing and not (predicted_only and self.pairs):
            raise SunetppError(
                f"{predictions} has no prediction for {', '.join(missing[:10])}"
                f"{', and more' * (len(missing) > 10)}. Predict them. To score only a part of the "
                f"references on purpose, such as one fold, add --predicted-only."
            )

    def find_series(self, case: str, path: Path) -> Series | None:
        """Return the scan that the contours in ``path`` refer to, if it is available."""
        annotations = self.contours[path]
        sop_uids = {uid for annotation in annotations for uid in annotation.sop_uids}
        series_uids = {uid for annotation in annotations for uid in annotation.series_uids}
        while not (matches := [s for s in self._series if s.uid in series_uids]):
            if not self._unindexed_scans:
                break
            name = case if case in self._unindexed_scans else next(iter(self._unindexed_scans))
            self._index_files(self._unindexed_scans.pop(name))
        candidates = matches or self._series
        frame_uids = {uid for annotation in annotations for uid in annotation.frames_of_reference}
        matches = (
            [s for s in candidates if any(frame.sop_uid in sop_uids for frame in s.frames)]
            or matches
            or [s for s in candidates if s.frame_of_reference in frame_uids]
        )
        matches = [s for s in matches if not s.frames[0].is_localiser]
        matches = [s for s in matches if s.frames[0].path.is_relative_to(path)] or matches
        if len(matches) > 1:
            first_grid, *other_grids = (series.compute_grid(warnings=[]) for series in matches)
            if not all(map(first_grid.matches, other_grids)):
                raise SunetppError(
                    f"{path} could belong to {' or '.join(map(str, matches[:3]))}, whose grids "
                    "differ. Keep only the scan that it was drawn on."
                )
        return matches[0] if matches else None

    def _have_same_scan(self, first: Path, second: Path) -> bool:
        return any(
            one.sop_uids & other.sop_uids or one.series_uids & other.series_uids
            for one in self.contours.get(first, ())
            for other in self.contours.get(second, ())
        )

    def _list_cases(self, directory: Path, is_reference: bool) -> dict[str, Path]:
        entries = list_entries(directory) if directory.is_dir() else [directory]
        entries = sorted(filter(Path.exists, entries))
        volumes, rasters = (
            list(filter(test, entries)) for test in (is_volume_file, is_raster_file)
        )
        # Beside masks, subdirectories hold other results, and not patients.
        others = [p for p in entries if p not in volumes and not (volumes and p.is_dir())]
        contours = list(self._index_contours(others))
        paths_by_case = defaultdict(list)
        # Raster images beside other files are overlays or plots, and not masks.
        for path in [*volumes, *contours] or rasters:
            paths_by_case[_get_case_name(path)].append(path)
        if not paths_by_case:
            formats = "NIfTI, NRRD, MetaImage, Analyze, PNG, BMP, TIFF, RTSTRUCT or SEG"
            raise SunetppError(f"{directory} is not a directory of {formats} masks.")
        for first, *copies in paths_by_case.values():
            # predict can write one result in several formats, of which the first is scored.
            for path in copies:
                if path not in self.contours or (is_reference and not is_unedited_prediction(path)):
                    raise _make_duplicate_error([first, path], "have the same case name")
        return {case: paths[0] for case, paths in paths_by_case.items()}

    def _index_contours(self, entries: Sequence[Path]) -> Iterator[Path]:
        """Yield each of ``entries`` that is an RTSTRUCT or a SEG, or a directory with one."""
        for paths in _group_entries(entries).values():
            for annotation in self._index_files(paths):
                path = paths[0] if paths[0].is_dir() else annotation.path
                siblings = self.contours.setdefault(path, [])
                if all(sibling.path != annotation.path for sibling in siblings):
                    siblings.append(annotation)
        yield from (path for path in entries if path in self.contours)

    def _index_files(self, paths: Sequence[Path]) -> list[Annotation]:
        files = (file for path in paths for file in list_files_recursively(path))
        index = index_dicom(filter(is_dicom_candidate, files))
        self._series += index.series
        annotations = []
        for path, header in index.annotations:
            with wrap_read_errors(path):
                header.pop("ROIContourSequence", None)  # Parsing it is slow.
                items = header.get("SegmentSequence") or header.StructureSetROISequence
                names = (item.get("ROIName") or item.get("SegmentLabel") for item in items)
                rois = [Roi(str(name), path, None) for name in names if name]
                annotations.append(build_annotation(path, header, rois))
        return annotations


def _group_entries(entries: Sequence[Path]) -> dict[str, list[Path]]:
    """Map each directory's name to itself, and the empty name to all files."""
    groups = defaultdict(list)
    for path in entries:
        groups[path.name if path.is_dir() else ""].append(path)
    return groups


def _get_case_name(path: Path) -> str:
    if path.is_dir():
        return path.name
    name = get_image_stem(path)
    has_kind_suffix = path.suffix.lower() in (".nrrd", ".nhdr", ".dcm")
    return name.removesuffix(".seg").removesuffix(".rtstruct") if has_kind_suffix else name


def _make_duplicate_error(paths: Sequence[Path], reason: str) -> SunetppError:
    return SunetppError(f"{paths[0]} and {paths[1]} {reason}. Remove one of them.")
