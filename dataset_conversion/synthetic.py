"""A small synthetic CT-like set of liver lesions, laid out as LiTS is, for the demo."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

SHAPE = (12, 32, 32)
SPACING_MM = (3.0, 2.0, 2.0)
_BODY_HU, _LIVER_HU, _DARK_HU, _NOISE_HU = -80, 110, 55, 12


def generate_synthetic_case(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """An image and its labels, as ``(z, y, x)``: 1 is liver, and 2 is a lesion.

    Lesions are hypodense spheres. Vessels have the same intensity and cross every slice, so a
    single slice hardly distinguishes them.
    """
    position_mm = np.moveaxis(np.indices(SHAPE), 0, -1) * SPACING_MM
    extent_mm = np.multiply(SHAPE, SPACING_MM)
    semi_axes_mm = extent_mm * (0.9, 0.42, 0.44) * rng.uniform(0.9, 1.05, 3)
    liver = np.linalg.norm((position_mm - extent_mm / 2) / semi_axes_mm, axis=-1) < 1

    def compute_distance_to_random_point(axes: slice) -> np.ndarray:
        point_mm = extent_mm * rng.uniform(0.27, 0.73, 3)
        return np.linalg.norm((position_mm - point_mm)[..., axes], axis=-1)

    vessels = np.any([compute_distance_to_random_point(slice(1, 3)) < 3 for _ in range(2)], axis=0)
    radii_mm = rng.uniform(4, 8, rng.integers(2, 4))
    lesions = liver & np.any(
        [compute_distance_to_random_point(slice(3)) < r for r in radii_mm], axis=0
    )
    image = np.where(liver, np.where(lesions | vessels, _DARK_HU, _LIVER_HU), _BODY_HU)
    labels = liver.astype(np.uint8) + lesions
    return (image + rng.normal(0, _NOISE_HU, SHAPE)).astype(np.int16), labels


def write_synthetic_source(output_directory: Path, case_count: int, seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    for index in range(case_count):
        image, labels = generate_synthetic_case(rng)
        _write_volume(image, output_directory / f"volume-{index}.nii")
        _write_volume(labels, output_directory / f"segmentation-{index}.nii")


def _write_volume(array: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(SPACING_MM[::-1])
    image.SetOrigin((-32.0, -32.0, 100.0))
    sitk.WriteImage(image, path)
