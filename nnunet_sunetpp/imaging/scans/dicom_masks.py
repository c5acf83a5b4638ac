"""Reads masks that are stored as a series of DICOM images, as in the 3D-IRCADb data set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.annotations import has_drawn_regions
from nnunet_sunetpp.imaging.dicom.files import read_dataset, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.index import DicomIndex
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.channels import ScanSource
from nnunet_sunetpp.imaging.scans.names import split_words
from nnunet_sunetpp.imaging.scans.study import index_study
from nnunet_sunetpp.imaging.volumes.label_files import MAX_MASK_VALUE_COUNT

_NON_IMAGE_MODALITIES = ("SEG", "RTDOSE")
# Fewer black and white images may be a dose report or a protocol page.
_MIN_UNNAMED_MASK_IMAGES = 4


@dataclass(frozen=True)
class DicomMask:
    """``path`` is the series' directory if no other series shares it, or else its first file."""

    path: Path
    series: Series

    @property
    def names(self) -> list[str]:
        return [self.path.name] * self.path.is_dir() + [self.series.description]

    def read(
        self, channels: Sequence[ScanSource], scans: Sequence[ScanSource], warnings: list[str]
    ) -> Volume:
        grid, frames = self.series.compute_grid(warnings), self.series.sort_frames()
        planes: list[np.ndarray] = []
        for path, file_frames in groupby(frames, lambda frame: frame.path):
            with wrap_read_errors(path):
                dataset = read_dataset(path, pixels=True)
                planes += [pixel_array(dataset, index=frame.number) for frame in file_frames]
        stored = np.stack(planes)
        # Masks often carry a copy of the scan's intercept, which was not meant for their values.
        if (min_value := stored.min()) and min_value * frames[0].slope + frames[0].intercept == 0:
            stored -= min_value
        return Volume(stored.astype(stored.dtype.newbyteorder("="), copy=False), grid)


@dataclass
class ClassifiedDicom:
    """``unread`` lists directories of masks without positions, and files with drawn regions."""

    scans: list[Series] = field(default_factory=list)
    masks: list[DicomMask] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)
    annotations: list[tuple[Path, Dataset]] = field(default_factory=list)
    patient_ids: set[str] = field(default_factory=set)


def classify_dicom(
    files: Sequence[Path], root: Path, has_volumes: bool, is_named_as_mask: Callable[[Path], bool]
) -> ClassifiedDicom:
    """Separate a case's scans from its mask series.

    ``has_volumes`` is true if the case also has volume files, one of which may be the scan.
    """

    def is_mask_series(paths: list[Path], description: str = "") -> bool:
        is_named = is_named_as_mask(paths[0].parent / " ".join(split_words(description)))
        return count_mask_images(paths) >= (1 if is_named else _MIN_UNNAMED_MASK_IMAGES)

    files_by_directory: dict[Path, list[Path]] = defaultdict(list)
    for path in files:
        files_by_directory[path.parent].append(path)
    # Index mask directories separately, since masks often reuse the UIDs of the scan's files.
    mask_directories = [
        f
        for f in files_by_directory
        if len(files_by_directory) + has_volumes > 1 and is_mask_series(files_by_directory[f])
    ]
    index = index_study([path for path in files if path.parent not in mask_directories], root)
    if mask_directories and not index.series and not has_volumes:  # One of them must be the scan.
        mask_directories, index = [], index_study(files, root)
    classified = ClassifiedDicom(annotations=index.annotations, patient_ids=index.patient_ids)
    indexed_paths = {frame.path for series in index.series for frame in series.frames}
    indexed_paths |= {path for path, _ in index.annotations}
    for path in (
        path for path in files if path not in indexed_paths and path.parent not in mask_directories
    ):
        with suppress(SunetppError), wrap_read_errors(path):  # Ignore a corrupt report.
            classified.unread += [path] * has_drawn_regions(read_dataset(path))
    masks: list[Series] = []
    for directory in mask_directories:
        mask_index = _index_masks(files_by_directory[directory], directory)
        if index.patient_ids and not mask_index.patient_ids <= index.patient_ids:
            raise SunetppError(
                f"The masks in {directory} carry another patient ID than the scan. Give each "
                "patient a folder of their own."
            )
        masks += mask_index.series
        classified.annotations += mask_index.annotations
        classified.unread += [directory] * (not mask_index.series)
    series_counts = Counter(series.frames[0].path.parent for series in (*index.series, *masks))
    for series in index.series:
        paths = list(dict.fromkeys(frame.path for frame in series.sort_frames()))
        is_mask = series_counts[paths[0].parent] > 1 and is_mask_series(paths, series.description)
        (masks if is_mask else classified.scans).append(series)
    for series in masks:
        first = series.frames[0].path
        has_dedicated_directory = series_counts[first.parent] == 1 and first.parent != root
        classified.masks.append(
            DicomMask(first.parent if has_dedicated_directory else first, series)
        )
    return classified


def _index_masks(files: list[Path], directory: Path) -> DicomIndex:
    try:
        return index_study(files, directory)
    except SunetppError:
        return DicomIndex()  # The directory is reported as unread, unless it is excluded.


def count_mask_images(files: Sequence[Path]) -> int:
    """How many images these DICOM files hold, or 0 if they have too many values for a mask."""
    values, image_count = np.zeros(0), 0
    middle = len(files) // 2
    try:
        # Start at the middle slice, which exceeds the limit first in a scan. The ends may be blank.
        for plane in _iter_planes([*files[middle:], *files[:middle]]):
            values, image_count = np.union1d(values, plane[plane != 0]), image_count + 1
            if len(values) >= MAX_MASK_VALUE_COUNT:
                return 0
    except SunetppError:
        return 0  # The error is raised later if these files are read as a scan.
    return image_count


def _iter_planes(files: Sequence[Path]) -> Iterator[np.ndarray]:
    for path in files:
        with wrap_read_errors(path):
            dataset = read_dataset(path, pixels=True)
            if (
                dataset.get("SamplesPerPixel") == 1
                and dataset.get("Modality") not in _NON_IMAGE_MODALITIES
            ):
                for frame_index in range(int(dataset.get("NumberOfFrames") or 1)):
                    yield pixel_array(dataset, index=frame_index)
