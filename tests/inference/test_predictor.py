"""Predictor, against sunetpp predict on the same synthetic scans."""

import gc
import re
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from nnunet_sunetpp import Predictor, SunetppError, predict
from nnunet_sunetpp.cli import main
from nnunet_sunetpp.inference.options import Options
from tests import datasets, running
from tests.dataset_conversion import sources
from tests.dataset_conversion.stacks import Stack
from tests.inference.phantom import compute_dice, make_phantom

QUICK = {"folds": [0], "mirroring": False}
CUSTOM_TRAINER = """
from torch import nn
from nnunet_sunetpp import Trainer

class OwnTrainer(Trainer):
    defaults = {"width": 4}

    @classmethod
    def build_network(cls, channels, classes, settings):
        return nn.Conv2d(channels, classes, 3, padding=1)
"""


@pytest.fixture(scope="module")
def predictor(model):
    return Predictor(model, **QUICK)


def get_voxels(image):
    """In the order in which they are stored."""
    return sitk.GetArrayFromImage(sitk.ReadImage(image) if isinstance(image, Path) else image)


def get_geometry(image):
    return image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()


def assert_matches_file(image, file):
    written = sitk.ReadImage(file)
    assert np.array_equal(get_voxels(image), get_voxels(written))
    for actual, expected in zip(get_geometry(image), get_geometry(written), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("copies", "options"),
    [(1, {}), (2, QUICK | {"threshold": 0.2, "keep_largest": [1], "min_volume_ml": 0.1})],
)
def test_predictor_on_images_and_paths_matches_predict(model, tmp_path, copies, options):
    array = get_voxels(make_phantom()[0])
    array[2:4, 19:22, 16:19] = 200  # A small component for post-processing to remove
    image = sitk.DICOMOrient(sources.make_itk_image(array, spacing=(1.1, 0.9, 3.0)), "PIR")
    file = sources.save_itk_image(image, tmp_path / "a.nii.gz")
    predict([model] * copies, file, tmp_path / "out", Options(probabilities=True, **options))
    predictor = Predictor([model] * copies, **options)
    labels = predictor.predict(image)
    assert get_geometry(labels) == get_geometry(image)
    assert set(np.unique(get_voxels(labels))) == {0, 1, 2}
    assert_matches_file(labels, tmp_path / "out/a.nii.gz")
    labels, probabilities = predictor.predict(str(file), probabilities=True)
    assert_matches_file(labels, tmp_path / "out/a.nii.gz")
    for name, (value,) in predictor.labels.items():
        map_file = tmp_path / f"out/probabilities/a.probability-{value}.nii.gz"
        assert_matches_file(probabilities[name], map_file)
        assert get_voxels(probabilities[name])[get_voxels(labels) == value].mean() > 0.5


def test_predictor_on_tilted_scan_returns_source_grid(model, predictor, tmp_path):
    array = get_voxels(make_phantom(depth=10, first=4)[0])
    sources.save_dicom(
        Stack.from_tilt(8, np.arange(10) * 3, (1, 1)).make_slices(array), tmp_path / "a"
    )
    predict(model, tmp_path / "a", tmp_path / "out", Options(probabilities=True, **QUICK))
    labels, probabilities = predictor.predict(tmp_path / "a", probabilities=True)
    assert get_voxels(labels).any()
    assert np.array_equal(get_voxels(labels), get_voxels(tmp_path / "out/a.nii.gz"))
    written = get_voxels(tmp_path / "out/probabilities/a.probability-2.nii.gz")
    assert np.array_equal(get_voxels(probabilities["kidney_right"]), written)
    assert (get_voxels(labels)[written > 0.5] == 2).all()
    sheared = sources.make_image_like(array, labels)
    assert np.array_equal(get_voxels(predictor.predict(sheared)), get_voxels(labels))


def test_predictor_assumes_training_orientation_for_array(predictor):
    image, truth = (sitk.DICOMOrient(item, "ARS") for item in make_phantom())
    array, expected = get_voxels(image), get_voxels(predictor.predict(image))
    assert compute_dice(expected == 1, get_voxels(truth) == 1) > 0.7
    array.setflags(write=False)
    for source in (array, array[None], [array]):
        labels = predictor.predict(source, spacing=(3, 1, 1))
        assert np.array_equal(get_voxels(labels), expected)
        assert labels.GetSpacing() == (1, 1, 3)


def test_predictor_on_2d_image_returns_2d_image(predictor):
    image = make_phantom()[0][:, :, 3]
    assert get_geometry(predictor.predict(image)) == get_geometry(image)


def test_predictor_rejects_invalid_input_and_names_cause(model, predictor, tmp_path):
    image = make_phantom()[0]
    array = get_voxels(image).astype(np.float32)
    for name in "ab":
        sources.save_itk_image(image, tmp_path / f"{name}.nii")
    for arguments, cause in (
        ([array], "needs its voxel size"),
        ([array, (3, 0, 1)], "needs its voxel size"),
        ([array[0], (3, 1, 1)], r"has \(24, 24\)"),
        ([array * np.nan, (3, 1, 1)], "NaN"),
        ([array, (3e3, 1e3, 1e3)], "cannot be resampled"),
        ([image, (3, 1, 1)], "leave out spacing"),
        ([[image, image]], "takes 1 channel"),
        ([sitk.Compose(image, image)], "several values for each voxel"),
        ([sources.make_image_like(np.where(array < 150, -1000.0, 40), image)], "air near"),
        ([tmp_path], "holds 2 scans"),
        ([tmp_path / "c.nii"], "does not exist"),
        ([[]], "an empty list"),
        ([[image, array]], "Image and ndarray"),
    ):
        with pytest.raises(SunetppError, match=cause):
            predictor.predict(*arguments)
    for options in ({"threshold": 0}, {"threshold": 30}, {"threshold": 0.05, "fast": True}):
        with pytest.raises(SunetppError, match="--threshold"):
            Predictor(model, **options)


def test_predictor_in_concurrent_threads_matches_sequential_results(model, predictor):
    images = [make_phantom(seed, depth=6 + seed % 3)[0] for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(Predictor(model, **QUICK).predict, images))
    for image, labels in zip(images, concurrent_results, strict=True):
        assert np.array_equal(get_voxels(labels), get_voxels(predictor.predict(image)))


def test_predictor_does_not_leak_memory_across_calls(predictor):
    def measure_retained_memory(depths):
        for depth in depths:
            predictor.predict(make_phantom(depth=depth)[0])
        gc.collect()
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        return tensors, tracemalloc.get_traced_memory()[0]

    before, _ = measure_retained_memory([6])
    tracemalloc.start()
    try:
        tensors, allocated = measure_retained_memory(range(6, 18))
    finally:
        tracemalloc.stop()
    assert tensors <= before
    assert allocated < 12 * 12 * 24 * 24  # Less than the masks of these calls


def test_predictor_with_external_trainer_predicts_regions_without_side_effects(
    regions, results, tmp_path, monkeypatch, capfd
):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/own_trainer.py").write_text(CUSTOM_TRAINER)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "own"))
    run = running.train_model(regions, "OwnTrainer", precision="float32")
    files = sorted(datasets.get_raw_directory(regions).glob("imagesTr/case_0_*"))
    reference = running.load_predictor(run)
    scan = reference.plans_manager.image_reader_writer_class().read_images(list(map(str, files)))
    _, expected = reference.predict_single_npy_array(*scan, save_or_return_probabilities=True)
    (result,) = predict(
        run.output_folder_base, files, tmp_path / "out", Options(probabilities=True)
    )
    names = ["case_0.nii.gz", "case_0.probability-1+2.nii.gz", "case_0.probability-2.nii.gz"]
    assert [file.name for file in result.files] == names
    capfd.readouterr()
    predictor, calls = Predictor(run.output_folder_base), []
    shutil.rmtree(results)  # The weights are in memory.
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    _, probabilities = predictor.predict(
        list(map(sitk.ReadImage, files)), probabilities=True, progress=lambda *c: calls.append(c)
    )
    assert capfd.readouterr() == ("", "")
    assert set(tmp_path.rglob("*")) == before
    assert calls[-1] == ("Slices", 6, 6)
    actual = [get_voxels(probabilities[name]) for name in ("whole", "core")]
    # nnU-Net rounds its logits to float16, most of all in a tile's corners.
    np.testing.assert_allclose(actual, expected, atol=1e-2)
    assert np.array_equal(actual, [get_voxels(file) for file in result.files[1:]])


def test_predict_command_applies_threshold_to_written_probabilities(model, tmp_path):
    file, out = sources.save_itk_image(make_phantom()[0], tmp_path / "a.nii.gz"), tmp_path / "out"
    command = ["predict", "-m", str(model), "-f", "0", "-i", str(file), "-o", str(out)]
    assert main([*command, "--probabilities", "--threshold", "0.05"]) == 0
    maps = np.stack([get_voxels(path) for path in sorted(out.glob("probabilities/*"))])
    low_threshold_mask = get_voxels(out / "a.nii.gz")
    assert np.array_equal(low_threshold_mask, np.where(maps.max(0) >= 0.05, maps.argmax(0) + 1, 0))
    with pytest.raises(SunetppError, match="other models or options"):
        main(command)
    assert main([*command, "--overwrite"]) == 0
    assert 0 < np.count_nonzero(get_voxels(out / "a.nii.gz")) < np.count_nonzero(low_threshold_mask)
    assert not (out / "probabilities").exists()


def test_documented_prediction_examples_write_masks(model, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for name in ("scan.nii.gz", "scans/a.nii.gz", "scans/b.nii.gz"):
        sources.save_itk_image(make_phantom()[0], tmp_path / name)
    sources.save_dicom(sources.make_dicom_slices(make_phantom()[0]), tmp_path / "dicom/patient_01")
    blocks = re.findall(r"```python\n(.*?)```", page.partition("## The commands as")[0], re.DOTALL)
    program = re.sub(r"model_dir = .*", f"model_dir = {str(model)!r}", "".join(blocks))
    exec(program, {})
    assert get_voxels(tmp_path / "mask.nii.gz").any()
    assert len(list(tmp_path.glob("masks/probabilities/*"))) == 4
