"""Measures how an approximate mode of sunetpp predict changes the masks of real scans.

python benchmarks/agreement.py MODEL_DIR RAW_DATASET_DIR {fast,bfloat16} [--every N] [--folds K…]
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from nnunet_sunetpp.evaluation.scores import score_masks
from nnunet_sunetpp.imaging.volumes.label_files import read_labels
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict

# The options of the exact mode, and of the approximate mode.
MODE_OPTIONS = {
    "fast": ({}, {"fast": True}),
    "bfloat16": ({"precision": "float32"}, {"precision": "bfloat16"}),
}


def read_foreground(path: Path) -> np.ndarray:
    return read_labels(path, warnings=[])[0].array > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("shortcut", choices=list(MODE_OPTIONS))
    parser.add_argument("--every", type=int, default=1, help="take only every Nth case")
    parser.add_argument("--folds", nargs="+")
    parser.add_argument("--no-mirroring", action="store_true")
    arguments = parser.parse_args()
    references = sorted(arguments.dataset.glob("labelsTr/*.nii.gz"))[:: arguments.every]
    cases = [path.name.removesuffix(".nii.gz") for path in references]
    images = [path for case in cases for path in arguments.dataset.glob(f"imagesTr/{case}_????.*")]
    masks = []
    for choices in MODE_OPTIONS[arguments.shortcut]:
        options = Options(folds=arguments.folds, mirroring=not arguments.no_mirroring, **choices)
        with TemporaryDirectory() as output_directory:
            started = time.perf_counter()
            results = {
                result.case: result
                for result in predict(arguments.model, images, output_directory, options)
            }
            seconds = time.perf_counter() - started
            masks.append([read_foreground(results[case].files[0]) for case in cases])
        scored = zip(map(read_foreground, references), masks[-1], strict=True)
        dice = np.nanmean([score_masks(*pair, None).dice for pair in scored])
        print(f"{'Shortcut' if masks[1:] else 'Exact'}: {seconds:.0f} s, mean Dice {dice:.4f}")
    pairs = [score_masks(*pair, None) for pair in zip(*masks, strict=True)]
    lesions = np.concatenate([pair.reference.best_iou for pair in pairs])
    sizes = np.concatenate([pair.reference.voxels for pair in pairs])
    agreement = [pair.dice for pair in pairs]
    mean, minimum = np.nanmean(agreement), np.nanmin(agreement)
    print(f"{len(cases)} cases agree at a mean Dice of {mean:.4f}, and at least {minimum:.4f}.")
    lost = sizes[lesions == 0].tolist()
    print(f"Lost {len(lost)} of {len(lesions)} lesions. Their voxels: {lost}")


if __name__ == "__main__":
    main()
