"""Times all our scores beside MONAI's HD95 alone, on synthetic 200×512×512 masks.

python benchmarks/scoring.py
"""

import time
import warnings

import numpy as np
import torch
from monai.metrics import compute_hausdorff_distance

from nnunet_sunetpp.evaluation.scores import score_masks

SHAPE, SPACING_MM = (200, 512, 512), (2.0, 0.75, 0.75)


def draw_spheres(centres: np.ndarray, radii_mm: np.ndarray) -> np.ndarray:
    mask = np.zeros(SHAPE, bool)
    for centre, radius_mm in zip(centres, radii_mm, strict=True):
        radius_voxels = np.ceil(radius_mm / np.array(SPACING_MM)).astype(int)
        offsets = np.ogrid[tuple(slice(-r, r + 1) for r in radius_voxels)]
        ball = sum((o * mm) ** 2 for o, mm in zip(offsets, SPACING_MM, strict=True)) < radius_mm**2
        mask[
            tuple(slice(c - r, c + r + 1) for c, r in zip(centre, radius_voxels, strict=True))
        ] |= ball
    return mask


def build_mask_pairs() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    centres = rng.integers((70, 150, 120), (130, 330, 300), (12, 3))
    radii_mm, middle = rng.uniform(3, 15, 12), np.array([[100, 256, 256]])
    lesions, organ = draw_spheres(centres, radii_mm), draw_spheres(middle, np.array([75.0]))
    specks = np.zeros(SHAPE, bool)
    specks[tuple(rng.integers(SHAPE, size=(5000, 3)).T)] = True
    return {
        "a dozen lesions": (lesions, draw_spheres(centres[:10] + 1, 1.1 * radii_mm[:10])),
        "a large organ": (organ, draw_spheres(middle + 2, np.array([73.0]))),
        "an organ and 5,000 specks": (organ, organ | specks),
    }


def main() -> None:
    warnings.simplefilter("ignore")
    for name, (reference, prediction) in build_mask_pairs().items():
        tensors = [torch.from_numpy(mask)[None, None] for mask in (prediction, reference)]
        sunetpp_seconds, monai_seconds = [], []
        for _ in range(1 if "specks" in name else 3):
            started = time.perf_counter()
            scores = score_masks(reference, prediction, SPACING_MM)
            between = time.perf_counter()
            hd95 = compute_hausdorff_distance(*tensors, True, percentile=95, spacing=SPACING_MM)
            sunetpp_seconds.append(between - started)
            monai_seconds.append(time.perf_counter() - between)
        ratio = min(monai_seconds) / min(sunetpp_seconds)
        print(
            f"{name}: ours {min(sunetpp_seconds):.3f} s, MONAI {min(monai_seconds):.3f} s, "
            f"{ratio:.1f}×; HD95 {scores.hd95_mm:.3f} and {hd95.item():.3f} mm"
        )


if __name__ == "__main__":
    main()
