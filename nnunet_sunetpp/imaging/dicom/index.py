"""Groups DICOM files into image series and annotations, by their headers."""

import filecmp
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.files import parse_optional_number, read_dataset, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.frames import Frame, parse_image_type, read_frames
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.dicom.slice_spacing import is_at_missing_position
from nnunet_sunetpp.imaging.dicom.splitting import split_series

_SCAN_CLASSES = (
    *(uid.CTImageStorage, uid.EnhancedCTImageStorage),
    *(uid.MRImageStorage, uid.EnhancedMRImageStorage),
    uid.PositronEmissionTomographyImageStorage,
)
_ANNOTATION_CLASSES = (uid.RTStructureSetStorage, uid.SegmentationStorage)
# ImageType values of non-diagnostic images that scanners store within a series
_AUXILIARY_IMAGE_TYPES = {"LOCALIZER", "SCOUT", "SCREEN SAVE", "PROJECTION IMAGE"}
_MAX_ORPHAN_SLICES = 3


@dataclass
class DicomIndex:
    series: list[Series] = field(default_factory=list)
    annotations: list[tuple[Path, Dataset]] = field(default_factory=list)
    patient_ids: set[str] = field(default_factory=set)


def index_dicom(paths: Iterable[Path]) -> DicomIndex:
    """Index ``paths``. Files other than grey-scale images and annotations are skipped."""
    index = DicomIndex()
    empty_series: dict[str, Series] = {}
    frames: dict[str, list[Frame]] = defaultdict(list)
    unpositioned_paths: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        with wrap_read_errors(path):
            header = read_dataset(path)
            modality, series_uid = (
                header.get("Modality"),
                str(header.get("SeriesInstanceUID") or ""),
            )
            sop_class_uid = header.file_meta.get("MediaStorageSOPClassUID")
            if not sop_class_uid and not modality and "Rows" not in header:
                if "SOPClassUID" in header or header.preamble:
                    raise EOFError("its header is incomplete")
                continue
            if modality in ("RTSTRUCT", "SEG") or sop_class_uid in _ANNOTATION_CLASSES:
                if not any(
                    filecmp.cmp(path, indexed_path, shallow=False)
                    for indexed_path, _ in index.annotations
                ):
                    index.annotations.append((path, header))
            elif file_frames := list(read_frames(path, header)):
                empty_series.setdefault(series_uid, _make_empty_series(header))
                frames[series_uid] += file_frames
                index.patient_ids |= {str(header.get("PatientID") or "").strip()} - {""}
            elif sop_class_uid in _SCAN_CLASSES and not _is_auxiliary_image(header):
                if not series_uid:
                    raise EOFError("its header is incomplete")
                unpositioned_paths[series_uid].append(path)
    if unpositioned_paths and not frames:
        raise SunetppError(
            f"{next(iter(unpositioned_paths.values()))[0]} and the other images lack a position, "
            "an orientation or a pixel spacing. Export them again, keeping those tags."
        )
    for series_uid, series in empty_series.items():
        unsplit_series = replace(series, unpositioned_paths=tuple(unpositioned_paths[series_uid]))
        index.series.extend(split_series(unsplit_series, frames[series_uid]))
    orphan_series = [series for series in index.series if len(series.frames) <= _MAX_ORPHAN_SLICES]
    index.series = [_attach_orphan_slices(series, orphan_series) for series in index.series]
    index.series = _assign_unique_keys(index.series)
    return index


def _make_empty_series(header: Dataset) -> Series:
    return Series(
        key=str(int(parse_optional_number(header.get("SeriesNumber"), 0))),
        uid=str(header.get("SeriesInstanceUID") or ""),
        description=str(header.get("SeriesDescription") or header.get("ProtocolName") or ""),
        modality=str(header.get("Modality") or ""),
        frame_of_reference=str(header.get("FrameOfReferenceUID") or ""),
    )


def _is_auxiliary_image(header: Dataset) -> bool:
    is_colour = header.get("SamplesPerPixel") == 3 and "MONOCHROME" not in str(
        header.get("PhotometricInterpretation")
    )
    return is_colour or not _AUXILIARY_IMAGE_TYPES.isdisjoint(parse_image_type(header))


def _attach_orphan_slices(series: Series, orphan_series: list[Series]) -> Series:
    """Add the frames of ``orphan_series`` that continue ``series`` to ``unpositioned_paths``.

    A slice with a corrupt header would otherwise be discarded as a localiser. That leaves no
    detectable gap at either end of the series, or where the spacing changes.
    """
    candidate_frames = [
        frame
        for orphan in orphan_series
        if (orphan.uid == series.uid or orphan.key == series.key)
        and not orphan.is_other_phase_of(series)
        for frame in orphan.frames
        if not frame.is_localiser
    ]
    if not candidate_frames:
        return series
    is_missing_slice = is_at_missing_position(
        _get_origins_mm(series.sort_frames()), _get_origins_mm(candidate_frames)
    )
    orphan_paths = [frame.path for frame in compress(candidate_frames, is_missing_slice)]
    return replace(series, unpositioned_paths=(*series.unpositioned_paths, *orphan_paths))


def _get_origins_mm(frames: list[Frame]) -> np.ndarray:
    return np.array([frame.plane.origin_mm for frame in frames])


def _assign_unique_keys(all_series: list[Series]) -> list[Series]:
    """The key is the series number, with a suffix ("5.1", "5.2") if several volumes share it."""
    by_number: dict[str, list[Series]] = defaultdict(list)
    for series in sorted(all_series, key=lambda s: (int(s.key), s.uid)):
        by_number[series.key].append(series)
    return [
        replace(series, key=f"{number}.{position}") if len(same_number_series) > 1 else series
        for number, same_number_series in by_number.items()
        for position, series in enumerate(same_number_series, 1)
    ]
