"""Reads the segments of a DICOM Segmentation: binary, fractional or label map."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.annotations import Annotation, Roi, SourceSlices, build_annotation
from nnunet_sunetpp.imaging.dicom.files import (
    Plane,
    count_frames,
    get_frame_value,
    read_dataset,
    read_frame_plane,
    wrap_read_errors,
)
from nnunet_sunetpp.imaging.dicom.frame_alignment import align_frames
from nnunet_sunetpp.imaging.dicom.review_status import is_unreviewed
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom.terminology import read_terminology
from nnunet_sunetpp.imaging.geometry import Grid

_ALLOWED_BIT_DEPTHS = {"BINARY": (1, 8), "FRACTIONAL": (8,), "LABELMAP": (8, 16)}


def read_seg(path: Path, header: Dataset, series: Iterable[Series] = ()) -> Annotation:
    """``series`` are the scans whose slices its frames may refer to."""
    with wrap_read_errors(path):
        frame_indices = range(count_frames(header, path))
        if not frame_indices:
            raise EOFError("it does not describe each of its frames")
        bits = header.BitsAllocated
        if (
            bits not in _ALLOWED_BIT_DEPTHS.get(header.SegmentationType, ())
            or header.BitsStored != bits
        ):
            raise ValueError("its segmentation type is unknown, or does not fit its bit depth")
        is_label_map = header.SegmentationType == "LABELMAP"
        segment_numbers = [int(segment.SegmentNumber) for segment in header.SegmentSequence]
        frame_segment_numbers = [
            get_frame_value(
                header, frame_index, "SegmentIdentificationSequence", "ReferencedSegmentNumber"
            )
            for frame_index in frame_indices
        ]
        allowed = {*segment_numbers, None} if len(segment_numbers) == 1 else set(segment_numbers)
        if len(set(segment_numbers)) < len(segment_numbers) or not (
            is_label_map or set(frame_segment_numbers) <= allowed
        ):
            raise ValueError("its frames do not each belong to one of its segments")
        if (
            is_label_map
            and not any(segment_numbers)
            and read_dataset(path, pixels=True).pixel_array.any()
        ):
            raise ValueError("it holds a value that none of its segments has")
        seg = _Seg(path, segment_numbers, SourceSlices(series))
        structures = []
        for segment_number, segment in zip(segment_numbers, header.SegmentSequence, strict=True):
            if is_label_map and segment_number == 0:  # The background
                continue
            name = str(segment.get("SegmentLabel") or f"Segment {segment_number}")
            segment_frames = [
                frame_index
                for frame_index in frame_indices
                if is_label_map or frame_segment_numbers[frame_index] in (segment_number, None)
            ]
            draw = partial(seg.draw, segment_number, segment_frames) if segment_frames else None
            check_unreviewed = partial(
                is_unreviewed,
                header,
                segment.get("SegmentAlgorithmType"),
                segment.get("SegmentDescription"),
                draw,
                seg.slices.series,
            )
            terminology = read_terminology(segment, "SegmentedPropertyTypeCodeSequence")
            structures.append(Roi(name, path, draw, "no frames", terminology, check_unreviewed))
        return build_annotation(path, header, structures)


@dataclass(frozen=True)
class _Seg:
    path: Path
    numbers: list[int]
    slices: SourceSlices

    def draw(
        self, segment_number: int, frame_indices: list[int], grid: Grid, warnings: list[str]
    ) -> np.ndarray:
        with wrap_read_errors(self.path):
            dataset = read_dataset(self.path, pixels=True)
            _check_pixel_data_length(dataset)
            planes = [read_frame_plane(dataset, frame_index) for frame_index in frame_indices]
            if not all(planes):
                warnings.append("SEG frames without a position were put on their source slices.")
            resolved_planes = [
                plane or self._find_source_plane(dataset, frame_index)
                for frame_index, plane in zip(frame_indices, planes, strict=True)
            ]
            masks = self._decode_masks(dataset, segment_number, frame_indices, warnings)
            step_mm = get_frame_value(dataset, 0, "PixelMeasuresSequence", "SpacingBetweenSlices")
            return align_frames(
                masks, resolved_planes, abs(float(step_mm or 0)), grid, self.path, warnings
            )

    def _find_source_plane(self, dataset: Dataset, frame_index: int) -> Plane:
        sources = get_frame_value(
            dataset, frame_index, "DerivationImageSequence", "SourceImageSequence"
        )
        # The top-level SourceImageSequence lists all slices, so it identifies no single frame.
        plane = self.slices.find_referenced_plane(sources) if len(sources or ()) == 1 else None
        if not plane:
            raise SunetppError(
                f"Frame {frame_index + 1} of {self.path} has no position, and does not refer to "
                "one of the slices that are here. Add the DICOM series that it was drawn on."
            )
        cosines = get_frame_value(
            dataset, frame_index, "PlaneOrientationSequence", "ImageOrientationPatient"
        )
        position = get_frame_value(
            dataset, frame_index, "PlanePositionSequence", "ImagePositionPatient"
        )
        directions = plane.steps_mm / np.linalg.norm(plane.steps_mm, axis=1, keepdims=True)
        if (
            plane.shape != (dataset.Rows, dataset.Columns)
            or sources[0].get("SpatialLocationsPreserved") in ("NO", "REORIENTED_ONLY")
            or (cosines and not np.allclose(np.array(cosines, float), directions.ravel(), 0, 0.01))
            or (position and not np.allclose(np.array(position, float), plane.origin_mm, 0, 0.1))
        ):
            raise SunetppError(
                f"Frame {frame_index + 1} of {self.path} has incomplete position information, and "
                "its pixel grid differs from the slice that it refers to. Export the segmentation "
                "again."
            )
        return plane

    def _decode_masks(
        self, dataset: Dataset, segment_number: int, frame_indices: list[int], warnings: list[str]
    ) -> list[np.ndarray]:
        pixels = (_decode_seg_frame(dataset, frame_index) for frame_index in frame_indices)
        if dataset.SegmentationType == "BINARY":
            return [plane > 0 for plane in pixels]
        if dataset.SegmentationType == "FRACTIONAL":
            fractions = list(pixels)
            threshold = self._choose_threshold(dataset, segment_number, fractions, warnings)
            return [plane >= threshold for plane in fractions]
        masks = []
        for plane in pixels:
            if not np.isin(plane[plane > 0], self.numbers).all():
                raise ValueError("it holds a value that none of its segments has")
            masks.append(plane == segment_number)
        return masks

    def _choose_threshold(
        self,
        dataset: Dataset,
        segment_number: int,
        fractions: list[np.ndarray],
        warnings: list[str],
    ) -> float:
        values = np.unique(np.concatenate([np.unique(plane[plane > 0]) for plane in fractions]))
        max_fraction = int(dataset.get("MaximumFractionalValue") or 1)
        all_frame_indices = range(int(dataset.get("NumberOfFrames") or 1))
        if values.tolist() == [1] and all(
            _decode_seg_frame(dataset, f).max() <= 1 for f in all_frame_indices
        ):
            warnings.append("A fractional segmentation held only 0 and 1, and was read as binary.")
            return 1
        is_below_threshold = len(values) == 1 and values[0] < max_fraction / 2
        if is_below_threshold or (len(values) > 1 and values[-1] > max_fraction):
            raise SunetppError(
                f"Segment {segment_number} of {self.path} has values up to {values[-1]}, but the "
                f"file says that {max_fraction} means fully inside. Export it again as a binary "
                "segmentation."
            )
        warnings.append("A fractional segmentation was thresholded at one half.")
        return max(max_fraction / 2, 1)


def _check_pixel_data_length(dataset: Dataset) -> None:
    """Raise if PixelData's length disagrees with the header, which would misalign the rows."""
    if not dataset.file_meta.TransferSyntaxUID.is_compressed:
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        expected_bits = frame_count * dataset.Rows * dataset.Columns * dataset.BitsAllocated
        if not 0 <= 8 * len(dataset.PixelData) - expected_bits < 16:
            raise ValueError("its pixel data does not have the size that its header gives")


def _decode_seg_frame(dataset: Dataset, frame_index: int) -> np.ndarray:
    if dataset.BitsAllocated > 1 or dataset.file_meta.TransferSyntaxUID.is_compressed:
        return pixel_array(dataset, index=frame_index)
    # pydicom cannot decode a 1-bit frame that does not start on a byte boundary.
    pixel_count = dataset.Rows * dataset.Columns
    first_byte, first_bit = divmod(frame_index * pixel_count, 8)
    packed = np.frombuffer(dataset.PixelData, np.uint8)[
        first_byte : first_byte + pixel_count // 8 + 2
    ]
    bits = np.unpackbits(packed, bitorder="little")[first_bit : first_bit + pixel_count]
    return bits.reshape(dataset.Rows, dataset.Columns)
