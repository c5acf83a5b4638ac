"""Scores the fastest mode beside nnU-Net's cross-validation, on the real cases in nnUNet_raw.

    python -m benchmarks.packed.accuracy FILE.sunetpp ITS_MODEL_DIR NNUNET_MODEL_DIR

Each fold predicts only its own validation cases. nnU-Net's masks are those of its validation, by
one fold with mirroring: its five folds together have seen every case.
"""

import sys
from collections import defaultdict

import numpy as np
import SimpleITK as sitk

from nnunet_sunetpp import Predictor, info
from nnunet_sunetpp.evaluation.scores import score_masks
from nnunet_sunetpp.inference.packing.cases import select_fold_cases
from nnunet_sunetpp.storage.model import StoredModel


def main(file: str, model_dir: str, nnunet_dir: str) -> None:
    model, nnunet, scores = (
        StoredModel.find(model_dir),
        StoredModel.find(nnunet_dir),
        defaultdict(list),
    )
    for fold in info(file).models[0]["folds"]:
        predictor = Predictor(file, folds=[fold], fastest=True, trust_modality=True)
        for case in select_fold_cases(model, fold, sys.maxsize).held_out:
            (validated,) = nnunet.folder.glob(f"fold_[0-9]/validation/{case.mask.name}")
            images = (*map(sitk.ReadImage, (case.mask, validated)), predictor.predict(case.images))
            reference, *masks = map(sitk.GetArrayViewFromImage, images)
            for name, values in predictor.labels.items():
                if (reference_mask := np.isin(reference, values)).any():
                    scores[name].append(
                        [score_masks(reference_mask, np.isin(m, values), None) for m in masks]
                    )
    for name, pairs in scores.items():
        for title, results in zip(("nnU-Net", "--fastest"), zip(*pairs, strict=True), strict=True):
            is_detected = np.concatenate([case.reference.best_iou > 0 for case in results])
            print(
                f"{name:<12}{title:<10} mean Dice {np.mean([case.dice for case in results]):.3f} "
                f"in {len(results)} cases, {is_detected.sum()} of {len(is_detected)} lesions found"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
