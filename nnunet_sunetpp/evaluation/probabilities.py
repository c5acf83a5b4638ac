"""Reads probabilities from .npz files or maps, and matches their peaks to a reference mask."""

import glob
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.candidates import Detections, find_peaks, match_candidates
from nnunet_sunetpp.evaluation.mask_pairs import Mask
from nnunet_sunetpp.evaluation.scores import select_measurable_spacing
from nnunet_sunetpp.imaging.alignment import align_labels, reorient_to_grid
from nnunet_sunetpp.imaging.geometry import Grid, UnevenGrid, Volume
from nnunet_sunetpp.imaging.volumes.files import get_image_stem, is_volume_file, read_volume
from nnunet_sunetpp.imaging.volumes.raster_files import is_raster_file
from nnunet_sunetpp.imaging.volumes.reader_views import ReaderView
from nnunet_sunetpp.storage.label_sets import LabelSet, Region, format_region_key
from nnunet_sunetpp.storage.peaks import Peaks
from nnunet_sunetpp.storage.pickles import read_properties

# Returns a region's probabilities, or None if the files have none for it.
ProbabilityReader = Callable[[Region], Volume | None]
_PROBABILITY_TOLERANCE = 0.02


def convert_to_file_order(array: np.ndarray, properties: Mapping[str, Any]) -> np.ndarray:
    """Undo the reorientation to RAS that two nnU-Net readers revert only for masks."""
    return _reorient(array, "RAS", code) if (code := _get_file_orientation(properties)) else array


def convert_reader_order(
    array: np.ndarray, source: Mapping[str, Any], target: Mapping[str, Any]
) -> np.ndarray:
    """A view of ``array``, read with the properties ``source``, in the axis order of ``target``."""
    array = convert_to_file_order(array, source)
    return _reorient(array, code, "RAS") if (code := _get_file_orientation(target)) else array


def _get_file_orientation(properties: Mapping[str, Any]) -> str | None:
    """``None`` if the reader kept the file's axis order."""
    nibabel_properties = properties.get("nibabel_stuff", {})
    if "reoriented_affine" in nibabel_properties:
        return "".join(nibabel.aff2axcodes(nibabel_properties["original_affine"]))
    return properties.get("sitk_stuff", {}).get("original_orientation")


def _reorient(array: np.ndarray, source: str, target: str) -> np.ndarray:
    grid = ReaderView(source, np.ones(3)).to_grid(array.shape[::-1])
    return Volume(array, grid).reorient(target).array


def read_probabilities(path: Path) -> np.ndarray:
    try:
        with np.load(path) as archive:
            return archive["probabilities"]
    except Exception as error:  # A corrupt archive can raise many exception types.
        raise SunetppError(
            f"{path} is truncated or damaged ({error}). Delete it, and sunetpp crossval will "
            f"predict it again."
        ) from error


def create_npz_reader(path: Path, grid: Grid, labels: LabelSet) -> ProbabilityReader:
    """``grid`` is the grid of the mask file. ``labels`` has every label that the model predicts."""
    channels, properties = read_probabilities(path), read_properties(path.parent, path.stem)
    if channels.ndim != 4 or convert_to_file_order(channels[0], properties).shape != grid.shape:
        raise SunetppError(
            f"{path} has the shape {channels.shape}, which does not fit its mask's {grid.shape}. "
            f"It must hold one volume for each class, in the order (class, z, y, x)."
        )
    regions = list(labels.names) if any(len(region) > 1 for region in labels.names) else []
    total = channels[:, channels.shape[1] // 2].sum(0, dtype=np.float32)
    if (
        len(channels) != len(regions)
        if regions
        else not np.allclose(total, 1, atol=_PROBABILITY_TOLERANCE)
    ):
        raise SunetppError(
            f"The {len(channels)} channels of {path} are not the background and each label, nor "
            f"the regions of a dataset.json. Put the model's dataset.json among the predictions."
        )

    def read_region(region: Region) -> Volume | None:
        if region not in regions if regions else max(region) >= len(channels):
            return None
        first, *others = (channels[k] for k in ([regions.index(region)] if regions else region))
        return Volume(convert_to_file_order(sum(others, first), properties), grid)

    return read_region


def find_probability_maps(directory: Path, case: str) -> dict[str, Path]:
    """Map each LABEL to the file CASE.probability-LABEL in ``directory``."""
    prefix = f"{case}.probability-"
    files = filter(is_volume_file, sorted(directory.glob(f"{glob.escape(prefix)}*")))
    return {get_image_stem(path).removeprefix(prefix): path for path in files}


def create_map_reader(files: Mapping[str, Path]) -> ProbabilityReader:
    """A region that has no entry in ``files`` is read as the sum of its labels' maps."""

    def read_region(region: Region) -> Volume | None:
        keys = (
            [format_region_key(region)]
            if format_region_key(region) in files
            else list(map(str, region))
        )
        if not files.keys() >= set(keys):
            return None
        first, *others = (_read_map(files[key]) for key in keys)
        added = (_align_probability_map(other, first.grid, files[keys[0]]) for other in others)
        return Volume(sum(added, first.array), first.grid)

    return read_region


def _read_map(path: Path) -> Volume:
    volume = read_volume(path, [])
    low, high = volume.array.min(), volume.array.max()
    if low < -_PROBABILITY_TOLERANCE or high > 1 + _PROBABILITY_TOLERANCE:
        raise SunetppError(
            f"{path} holds values from {low:g} to {high:g}, so it is not a probability map. "
            f"Save it with values from 0 to 1."
        )
    return Volume(volume.array.astype(np.float32, copy=False), volume.grid)


def find_region_peaks(probability: Volume, mask: Mask, region: Region) -> Peaks:
    """Return the peaks of ``probability`` for ``region``, on the grid of ``mask``."""
    array, region_mask = (
        _align_probability_map(probability, mask.volume.grid, mask.path),
        mask.select_region(region),
    )
    if region_mask.any() and np.mean(array[region_mask] < 0.01) > 0.5:
        raise SunetppError(
            f"The probabilities do not belong to {mask.path}: they are near 0 in most of its label "
            f"{format_region_key(region)}. Predict masks and probabilities again, in one run."
        )
    return find_peaks(array, region_mask)


def _align_probability_map(probability: Volume, grid: Grid, source: Path) -> np.ndarray:
    if grid.matches(probability.grid):
        return probability.array
    if (array := reorient_to_grid(probability, grid)) is None:
        raise SunetppError(
            f"A probability map is not on the grid of {source}. The map has {probability.grid}, "
            f"and that file has {grid}. Resample the map to that grid."
        )
    return array


def match_case_candidates(
    case: str,
    pair: tuple[Mask, Mask],
    regions: tuple[Region, Region],
    peaks: Peaks,
    labels: LabelSet,
) -> Detections:
    """``pair`` and ``regions`` are (reference, prediction). ``peaks`` is on their common grid."""
    (reference, prediction), grid = pair, pair[0].volume.grid
    has_sizes = case not in labels.unknown_spacing and not is_raster_file(reference.path)
    spacing_mm = grid.spacing_mm[::-1].tolist() if has_sizes else None
    spacing = select_measurable_spacing(grid.shape, spacing_mm)
    is_2d = len(spacing) == 2
    voxel_mm3 = abs(np.linalg.det(grid.axes_mm)) if spacing else math.nan
    thickness = np.gradient(grid.levels) if isinstance(grid, UnevenGrid) else 1.0
    values = reference.count_label_voxels()
    if not labels.is_annotated(case, values, regions[0]):
        return Detections(np.zeros(0), np.zeros(0), np.zeros(0), is_annotated=False)
    ignore = labels.get_ignore_label(case, values)
    return match_candidates(
        reference.select_region(regions[0]),
        prediction.select_region(regions[1]),
        peaks,
        math.prod(spacing.values()) if is_2d else voxel_mm3 * thickness,
        None if ignore is None else reference.select_region((ignore,)),
        is_2d,
    )


def reorient_peaks(mask: Mask, peaks: Peaks) -> Peaks:
    """Map ``peaks`` from ``mask.file_grid`` to the grid that ``mask`` was reoriented to."""
    if mask.volume.grid is mask.file_grid:
        return peaks
    peak_ids = np.zeros(mask.file_grid.shape, np.int32)
    peak_ids[tuple(peaks.voxels.T)] = np.arange(1, len(peaks.confidence) + 1)
    reoriented_ids = align_labels(Volume(peak_ids, mask.file_grid), mask.volume.grid, mask.path, [])
    voxels = np.argwhere(reoriented_ids)
    return Peaks(voxels, peaks.confidence[reoriented_ids[tuple(voxels.T)] - 1])
