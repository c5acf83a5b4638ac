"""Applies a file's rescale slope and intercept in the smallest type that holds the result."""

import numpy as np


def rescale_intensities(
    stored: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray
) -> np.ndarray:
    """``stored × slope + intercept``, with one pair for each slice, or one for all."""
    slopes, intercepts = (np.broadcast_to(values, len(stored)) for values in (slopes, intercepts))
    if (slopes == 1).all() and not intercepts.any():
        return stored
    dtype: type = np.float32
    if stored.dtype.kind in "iu" and not (slopes % 1).any() and not (intercepts % 1).any():
        value_range = (
            np.array([stored.min(axis=(1, 2)), stored.max(axis=(1, 2))]) * slopes + intercepts
        )
        sufficient_dtypes = (
            t for t in (np.int16, np.int32) if np.abs(value_range).max() <= np.iinfo(t).max
        )
        dtype = next(sufficient_dtypes, np.float64)
    result: np.ndarray = np.empty(stored.shape, dtype)
    for z, plane in enumerate(stored):
        result[z] = plane * slopes[z] + intercepts[z]
    return result
