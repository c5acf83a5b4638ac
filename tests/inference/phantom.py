"""A synthetic MR-like scan in LPS order: two equal boxes, with a bright bar in front of them."""

import numpy as np

from tests.dataset_conversion import sources

LABELS = {"background": 0, "kidney_left": 1, "kidney_right": 2}


def make_phantom(seed=99, depth=8, first=2):
    rng = np.random.default_rng(seed)
    labels = np.zeros((depth, 24, 24), np.uint8)
    row = rng.integers(10, 14)
    labels[first : first + 4, row : row + 6, 15:21] = 1
    labels[first : first + 4, row : row + 6, 3:9] = 2
    image = 100.0 + 100 * (labels > 0)
    image[:, 3:6, 4:20] = 300
    noisy = rng.normal(image, 5).astype(np.int16)
    return [sources.make_itk_image(array, spacing=(1.0, 1.0, 3.0)) for array in (noisy, labels)]


def compute_dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())
