"""The papers' rules for cropping and normalising a scan, in training and in prediction."""

from collections.abc import Sequence

import numpy as np

_BACKGROUND_VALUE = -9.0


def compute_crop_box(
    shape: Sequence[int], resize: Sequence[int] | None, crop: Sequence[int] | None
) -> tuple[list[list[int]], list[int]]:
    """Return the crop box in a scan of ``shape``, and the shape that the crop is resized to.

    Resizing and then cropping about the centre is done as the matching crop and then a resize.
    nnU-Net can undo that order, so predictions return to the scan's own grid.
    """
    resized = [*shape[: 3 - len(resize or ())], *(resize or ())]
    if shape[0] == 1:  # Resizing a 2D image along this axis would duplicate it.
        resized[0] = 1
    target = [resized[0], *(crop or resized[1:])]
    box = []
    for edge, resized_edge, cropped_edge in zip(shape, resized, target, strict=True):
        margin = min(
            round(edge * (resized_edge - cropped_edge) / (2 * resized_edge)), (edge - 1) // 2
        )
        box.append([margin, edge - margin])
    return box, target


def compute_clipped_z_score(image: np.ndarray, is_ct: bool) -> np.ndarray:
    """Clip to the 1st and 99th percentiles and standardise. The background becomes −9.

    The background is the zero voxels. With ``is_ct``, zero is water, so it is the lowest 1%.
    """
    low, high = np.percentile(image, (1, 99))
    # Interpolation adds rounding errors, far below 1 HU, to a constant background.
    background = image <= low + 0.01 if is_ct else image == 0
    clipped = image.clip(low, high).astype(np.float32)
    if not background.all():
        tissue = clipped[~background]
        clipped -= tissue.mean(dtype=np.float64)
        clipped /= max(tissue.std(dtype=np.float64), 1e-8)
    clipped[background] = _BACKGROUND_VALUE
    return clipped
