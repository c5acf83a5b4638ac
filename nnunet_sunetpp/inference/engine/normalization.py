"""nnU-Net's and the papers' normalisation schemes, applied slab by slab."""

from collections.abc import Mapping

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.paper_preprocessing import compute_clipped_z_score
from nnunet_sunetpp.inference.engine.resampling import SlabReader, split_into_slabs

_MIN_SCALE = 1e-8
_STATISTICS_SLAB_VOXELS = 2**24


def make_slab_reader(volume: np.ndarray) -> SlabReader:
    """Slabs are C-contiguous float32 copies, so rounding is independent of ``volume``'s layout."""
    return lambda start, stop: np.array(volume[start:stop], np.float32, order="C")


def make_normalizing_reader(
    volume: np.ndarray, scheme: str, statistics: Mapping[str, float], mask: np.ndarray | None
) -> SlabReader:
    """With ``mask``, a z-score uses only the voxels in it, and sets the others to zero."""
    read_raw_slab, bounds = make_slab_reader(volume), None
    shift: float | np.floating = 0.0
    scale: float | np.floating = 1.0
    mask = mask if scheme == "ZScoreNormalization" else None
    match scheme:
        case "ClippedZScoreNormalization" | "ClippedZScoreCTNormalization":
            return make_slab_reader(
                compute_clipped_z_score(read_raw_slab(0, len(volume)), is_ct="CT" in scheme)
            )
        case "CTNormalization":
            bounds = statistics["percentile_00_5"], statistics["percentile_99_5"]
            shift, scale = statistics["mean"], statistics["std"]
        case "RescaleTo01Normalization":
            shift = np.float32(volume.min())
            scale = np.float32(volume.max()) - shift
        case "RGBTo01Normalization":
            if volume.min() < 0 or volume.max() > 255:
                raise SunetppError(
                    f"The model takes RGB values from 0 to 255, and the scan has values from "
                    f"{volume.min():g} to {volume.max():g}. Save it with 8 bits for each channel."
                )
            scale = 255.0
        case "ZScoreNormalization":
            shift, scale = _compute_mean_and_std(volume, mask)

    def read_slab(start: int, stop: int) -> np.ndarray:
        slab = read_raw_slab(start, stop)
        if bounds:
            slab.clip(*bounds, out=slab)
        slab -= shift
        slab /= max(float(scale), _MIN_SCALE)
        if mask is not None:
            slab[~mask[start:stop]] = 0
        return slab

    return read_slab


def _compute_mean_and_std(
    volume: np.ndarray, mask: np.ndarray | None
) -> tuple[np.floating, np.floating]:
    slab_statistics = []
    for start, stop in split_into_slabs(volume.shape, _STATISTICS_SLAB_VOXELS):
        slab = make_slab_reader(volume)(start, stop)
        if (values := slab if mask is None else slab[mask[start:stop]]).size:
            slab_statistics.append((values.size, values.mean(), values.var()))
    counts, means, variances = np.array(slab_statistics or [(1, 0, 1)], float).T
    mean = np.average(means, weights=counts)
    variance = np.average(variances + (means - mean) ** 2, weights=counts)
    return np.float32(mean), np.sqrt(np.float32(variance))
