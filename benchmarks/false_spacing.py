"""What LiTS's false 1 mm spacing does to nnU-Net's plans, and to a trained model's Dice.

python benchmarks/false_spacing.py plans
python benchmarks/false_spacing.py dice MODEL_DIR RAW_DATASET_DIR SPLITS_FILE
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

CASES, FALSE_CASES, MEDIAN_PIXEL_MM = 131, 20, 0.77


def compare_plans(working_directory: Path) -> None:
    """Plan synthetic headers in LiTS's ranges, and print the false cases' scale errors."""
    os.environ.update(
        nnUNet_raw=str(working_directory),
        nnUNet_preprocessed=str(working_directory),
        nnUNet_n_proc_DA="1",
    )
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import (
        ExperimentPlanner,
    )
    from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape

    rng = np.random.default_rng(0)
    pixel_mm = rng.normal(MEDIAN_PIXEL_MM, 0.1, CASES).clip(0.56, 1)
    slice_mm = rng.choice([0.7, 0.8, 1, 1.5, 2.5, 5], CASES, p=[0.2, 0.2, 0.25, 0.1, 0.1, 0.15])
    true = np.column_stack([slice_mm, pixel_mm, pixel_mm])
    shapes = np.array([[int(rng.uniform(250, 600) / mm), 512, 512] for mm in slice_mm])
    dataset_directory = working_directory / "Dataset001_Headers"
    for name in ("imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz"):
        (dataset_directory / name).parent.mkdir(parents=True)
        sitk.WriteImage(sitk.Image(2, 2, 2, sitk.sitkUInt8), dataset_directory / name)
    dataset_json = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "tumour": 1}}
    dataset_json |= {"numTraining": CASES, "file_ending": ".nii.gz"}
    (working_directory / "out").mkdir()
    (dataset_directory / "dataset.json").write_text(json.dumps(dataset_json))
    (working_directory / "out" / dataset_directory.name).mkdir()
    os.environ["nnUNet_preprocessed"] = str(working_directory / "out")  # noqa: SIM112
    placeholders = {
        "true": true[:FALSE_CASES],
        "1 mm": 1,
        "median": np.median(true[FALSE_CASES:], 0),
    }
    for name, placeholder in placeholders.items():
        stated = true.copy()
        stated[:FALSE_CASES] = placeholder
        fingerprint = {
            "spacings": stated.tolist(),
            "shapes_after_crop": shapes.tolist(),
            "median_relative_size_after_cropping": 1,
            "foreground_intensity_properties_per_channel": {},
        }
        path = working_directory / "out" / dataset_directory.name / "dataset_fingerprint.json"
        path.write_text(json.dumps(fingerprint))
        with contextlib.redirect_stdout(io.StringIO()):
            planned = ExperimentPlanner(dataset_directory.name).plan_experiment()["configurations"]
        target = planned["3d_fullres"]["spacing"]
        stated_shapes, true_shapes = (
            np.array([compute_new_shape(shapes[k], mm[k], target) for k in range(FALSE_CASES)])
            for mm in (stated, true)
        )
        for key in ("2d", "3d_fullres"):
            print(name, key, np.round(planned[key]["spacing"], 3), planned[key]["patch_size"])
        print(
            "  scale (z, y), least, median, most:",
            np.percentile(stated_shapes / true_shapes, (0, 50, 100), 0),
        )


def compare_dice(working_directory: Path, model: Path, raw: Path, splits: Path) -> None:
    """The data set has one nominal spacing, as a median would give. 1 mm enlarges that."""
    from nnunet_sunetpp.inference.options import Options
    from nnunet_sunetpp.inference.predict import predict

    for final in sorted(model.glob("fold_*/checkpoint_final.pth")):
        fold = int(final.parent.name[5:])
        for case in json.loads(splits.read_text())[fold]["val"]:
            labels = sitk.GetArrayFromImage(sitk.ReadImage(raw / f"labelsTr/{case}.nii.gz"))
            for name, scale in (("median", 1), ("1mm", 1 / MEDIAN_PIXEL_MM)):
                image = sitk.ReadImage(raw / f"imagesTr/{case}_0000.nii.gz")
                image.SetSpacing(np.multiply(image.GetSpacing(), (scale, scale, 1)).tolist())
                sitk.WriteImage(image, scan := working_directory / "scan.nii.gz")
                options = Options(folds=[fold], mirroring=False, precision="float32")
                (result,) = predict(model, scan, working_directory / f"{case}-{name}", options)
                mask = sitk.GetArrayFromImage(sitk.ReadImage(result.files[0]))
                pairs = [(mask >= value, labels >= value) for value in (1, 2)]
                scores = [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs if b.any()]
                print(case, name, "liver, tumour:", *np.round(scores, 4), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"plans": compare_plans, "dice": compare_dice}[sys.argv[1]](
            Path(temporary), *map(Path, sys.argv[2:])
        )
