"""Reads the regions of interest of an RT Structure Set."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from nnunet_sunetpp.imaging.dicom.annotations import Annotation, Roi, SourceSlices, build_annotation
from nnunet_sunetpp.imaging.dicom.contour_drawing import Contour, draw_contours
from nnunet_sunetpp.imaging.dicom.files import parse_optional_number, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.review_status import is_unreviewed
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom.terminology import read_terminology
from nnunet_sunetpp.imaging.geometry import Grid

_UNDEFINED_LENGTH = 0xFFFFFFFF
_XOR = "CLOSEDPLANAR_XOR"
_CLOSED_TYPES = ("CLOSED_PLANAR", "INTERPOLATED_PLANAR", _XOR)
_TYPES_WITHOUT_AREA = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")
# Planning systems round coordinates, some to 0.1 mm.
_CORNER_TOLERANCE_PIXELS = 0.15


def read_rtstruct(path: Path, dataset: Dataset, series: Iterable[Series] = ()) -> Annotation:
    """``series`` are the scans whose slices its contours may refer to."""
    with wrap_read_errors(path):
        if "ROIContourSequence" not in dataset and dataset.StructureSetROISequence:
            raise EOFError("it names ROIs but ends before their contours")
        _check_complete(dataset)
        # The two sequences need not agree in order or length. Only the ROI number joins them.
        contours: dict[int, list[Dataset]] = defaultdict(list)
        for item in dataset.get("ROIContourSequence") or ():
            contours[int(item.ReferencedROINumber)].extend(item.get("ContourSequence") or ())
        rois = [(int(roi.ROINumber), roi) for roi in dataset.StructureSetROISequence]
        rois += [(number, Dataset()) for number in sorted(contours.keys() - dict(rois).keys())]
        observations = {
            parse_optional_number(item.get("ReferencedROINumber"), -1): item
            for item in dataset.get("RTROIObservationsSequence") or ()
        }
        source_slices, structures = SourceSlices(series), []
        for number, item in rois:
            name = str(item.get("ROIName") or f"ROI {number}")
            roi = _build_roi(name, path, contours[number], source_slices)
            check_unreviewed = partial(
                is_unreviewed,
                dataset,
                item.get("ROIGenerationAlgorithm"),
                item.get("ROIDescription"),
                roi.draw,
                source_slices.series,
                partial(_are_on_pixel_corners, path, contours[number], source_slices),
            )
            terminology = read_terminology(
                observations.get(number, {}), "RTROIIdentificationCodeSequence"
            )
            structures.append(replace(roi, terminology=terminology, is_unreviewed=check_unreviewed))
        return build_annotation(path, dataset, structures)


def _check_complete(dataset: Dataset) -> None:
    """Raise ``EOFError`` for a truncated ROIContourSequence, which pydicom reads without error."""
    raw = dataset.get_item("ROIContourSequence")
    if isinstance(raw, RawDataElement) and raw.length not in (
        len(raw.value or b""),
        _UNDEFINED_LENGTH,
    ):
        raise EOFError("it ends within its contours")


def _build_roi(name: str, path: Path, contours: list[Dataset], source_slices: SourceSlices) -> Roi:
    nonempty_contours = [contour for contour in contours if _get_raw_contour_data(contour)]
    if closed_contours := [
        c for c in nonempty_contours if _get_geometric_type(c) not in _TYPES_WITHOUT_AREA
    ]:
        return Roi(
            name,
            path,
            partial(_rasterize_roi, name, path, closed_contours, len(contours), source_slices),
        )
    geometric_types = sorted(set(map(_get_geometric_type, nonempty_contours)))
    return Roi(
        name,
        path,
        None,
        f"only {' and '.join(geometric_types)}" if geometric_types else "no contours",
    )


def _get_geometric_type(contour: Dataset) -> str:
    return str(contour.get("ContourGeometricType") or "").upper()


def _get_raw_contour_data(contour: Dataset) -> bytes:
    # Parsing the raw text is a hundred times as fast as pydicom's object for each number.
    element = contour.get_item("ContourData") if "ContourData" in contour else None
    return ((element and element.value) or b"").strip(b"\0 ")


def _parse_contour(item: Dataset, source_slices: SourceSlices) -> Contour:
    if _get_geometric_type(item) not in _CLOSED_TYPES:
        raise ValueError(f'a contour has the unknown type "{_get_geometric_type(item)}"')
    points_mm = np.array(_get_raw_contour_data(item).split(b"\\"), float).reshape(-1, 3)
    declared_count = int(item.get("NumberOfContourPoints") or 0)
    # Some programs count the coordinates, and not the points.
    if declared_count > len(points_mm) and declared_count != points_mm.size:
        raise ValueError(f"a contour has {len(points_mm)} of its {declared_count} points")
    if not np.isfinite(points_mm).all():
        raise ValueError("a contour has a coordinate that is not a number")
    plane = source_slices.find_referenced_plane(item.get("ContourImageSequence"))
    return Contour(points_mm, _get_geometric_type(item) == _XOR, plane.origin_mm if plane else None)


def _rasterize_roi(
    name: str,
    path: Path,
    closed_contours: list[Dataset],
    total_contour_count: int,
    source_slices: SourceSlices,
    grid: Grid,
    warnings: list[str],
) -> np.ndarray:
    with wrap_read_errors(path):
        contours = [_parse_contour(item, source_slices) for item in closed_contours]
    if len(contours) < total_contour_count:
        warnings.append(
            f"{total_contour_count - len(contours)} open, point or empty contours were skipped."
        )
    return draw_contours(
        contours,
        grid,
        source_slices.compute_slice_shifts(grid),
        f'ROI "{name}" of {path}',
        warnings,
    )


def _are_on_pixel_corners(
    path: Path, contours: list[Dataset], source_slices: SourceSlices, grid: Grid
) -> bool:
    """Whether every vertex of ``contours`` is a pixel corner of ``grid``, as in our exports."""
    with wrap_read_errors(path):
        points_mm = np.vstack([_parse_contour(item, source_slices).points_mm for item in contours])
    indices = grid.to_indices(points_mm)
    if (shifts := source_slices.compute_slice_shifts(grid)) is not None:
        indices[:, :2] -= shifts[indices[:, 2].round().clip(0, len(shifts) - 1).astype(int)]
    return bool(np.abs(indices[:, :2] % 1 - 0.5).max() < _CORNER_TOLERANCE_PIXELS)
