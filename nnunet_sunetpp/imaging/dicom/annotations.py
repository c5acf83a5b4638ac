"""The common representation of RTSTRUCT and SEG files: named ROIs, rasterised on demand."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydicom import Dataset

from nnunet_sunetpp.imaging.dicom.files import Plane
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom.terminology import Terminology
from nnunet_sunetpp.imaging.geometry import Grid


@dataclass(frozen=True, eq=False)
class Roi:
    """``draw(grid, warnings)`` returns a binary mask. ``draw`` is ``None`` for an empty ROI.

    ``is_unreviewed()`` tells whether it is this package's own output, unapproved, automatic and
    unedited. A file is unreviewed if all ROIs that are taken from it are, including empty ones.
    If only some are, a person has worked on the file and left those as they were.
    """

    name: str
    path: Path
    draw: Callable[[Grid, list[str]], np.ndarray] | None
    empty_reason: str = ""
    terminology: Terminology = field(default_factory=Terminology)
    is_unreviewed: Callable[[], bool] = bool


@dataclass(frozen=True, eq=False)
class Annotation:
    """An RTSTRUCT or a SEG, and the UIDs of the images that it references."""

    path: Path
    description: str
    structures: list[Roi]
    patient_id: str = ""
    series_uids: set[str] = field(default_factory=set)
    sop_uids: set[str] = field(default_factory=set)
    frames_of_reference: set[str] = field(default_factory=set)


class SourceSlices:
    """Resolves an annotation's image references to slices."""

    def __init__(self, series: Iterable[Series] = ()) -> None:
        self._planes: dict[tuple[str, int], Plane | None] = {}
        self.series = series = list(series)
        for frame in (frame for source_series in series for frame in source_series.frames):
            key = (frame.sop_uid, frame.number + 1)
            # Some programs give every slice the same UID, which then identifies none of them.
            self._planes[key] = None if key in self._planes else frame.plane
        for frame in (frame for source_series in series for frame in source_series.repeats):
            self._planes.setdefault((frame.sop_uid, frame.number + 1), frame.plane)

    def compute_slice_shifts(self, grid: Grid) -> np.ndarray | None:
        """Each slice's in-plane offset in pixels, or ``None`` if ``grid`` belongs to no series."""
        for series in (
            candidate for candidate in self.series if len(candidate.frames) == grid.size[2]
        ):
            origins = grid.to_indices(np.array([f.plane.origin_mm for f in series.sort_frames()]))
            if np.abs(origins[0]).max() < 1e-3 and np.abs(origins[:, :2]).max() <= 0.5:
                return origins[:, :2]
        return None

    def find_referenced_plane(self, references: Iterable[Dataset] | None) -> Plane | None:
        for reference in references or ():
            uid = str(reference.get("ReferencedSOPInstanceUID"))
            frame_number = reference.get("ReferencedFrameNumber") or (
                None if (uid, 2) in self._planes else 1
            )
            if isinstance(frame_number, int) and (
                plane := self._planes.get((uid, int(frame_number)))
            ):
                return plane
        return None


def build_annotation(path: Path, dataset: Dataset, structures: list[Roi]) -> Annotation:
    names = (dataset.get(keyword) for keyword in ("StructureSetLabel", "SeriesDescription"))
    references: dict[str, set[str]] = {
        "SeriesInstanceUID": set(),
        "ReferencedSOPInstanceUID": set(),
        "FrameOfReferenceUID": set(),
        "ReferencedFrameOfReferenceUID": set(),
    }
    for item in _iter_nested_items(dataset):
        for keyword, uids in references.items():
            if item.get(keyword):
                uids.add(str(item.get(keyword)))
    series_uids, sop_uids, frame_of_reference_uids, referenced_frame_of_reference_uids = (
        references.values()
    )
    description = " ".join(str(name) for name in names if name)
    patient_id = str(dataset.get("PatientID") or "").strip()
    return Annotation(
        path,
        description,
        structures,
        patient_id,
        series_uids,
        sop_uids,
        frame_of_reference_uids | referenced_frame_of_reference_uids,
    )


def has_drawn_regions(dataset: Dataset) -> bool:
    """Whether a presentation state or a structured report contains a closed graphic."""
    for item in _iter_nested_items(dataset):
        graphic_type = item.get("GraphicType")
        if graphic_type in ("CIRCLE", "ELLIPSE", "ELLIPSOID", "POLYGON"):
            return True
        points = (
            list(item.get("GraphicData") or ())
            if graphic_type in ("POLYLINE", "INTERPOLATED")
            else []
        )
        if len(points) > 6 and points[:2] == points[-2:]:
            return True
    return False


def _iter_nested_items(dataset: Dataset) -> Iterator[Dataset]:
    """Unlike ``Dataset.iterall``, this does not parse the contour coordinates."""
    yield dataset
    for keyword in dataset.dir("Sequence"):
        if dataset[keyword].VR == "SQ":
            for item in dataset[keyword].value:
                yield from _iter_nested_items(item)
