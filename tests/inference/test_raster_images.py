"""Data sets in PNG, BMP and TIFF, against nnU-Net's own predictor. The images are synthetic."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from nnunet_sunetpp import Predictor, SunetppError, pack, predict
from nnunet_sunetpp.inference.explain import explain
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running
from tests.inference.phantom import compute_dice
from tests.inference.test_packing import LIGHT_LIBRARIES, LIGHT_PROGRAM
from tests.markers import mark_slow_except

# The data set's ID, its file extension, its channel names, and the slice count of a 3D TIFF
DATASETS = {
    "rgb_png": (891, ".png", ["rgb_to_0_1"] * 3, None),
    "two_grey_bmp": (892, ".bmp", ["CT", "stain"], None),
    "3d_tiff": (893, ".tif", ["nuclei"], 5),
}
FLOAT32 = {"precision": "float32"}


def write_case(kind, directory, case, seed):
    """Write the image files of a case, and return its mask."""
    _, extension, channel_names, depth = DATASETS[kind]
    rng = np.random.default_rng(seed)
    mask = np.zeros((depth, 24, 32) if depth else (24, 32), np.uint8)
    row, column = rng.integers(2, 12, 2)
    mask[..., row : row + 8, column : column + 14] = 1
    channels = [rng.normal(60 + 120 * mask, 8).astype(np.uint8) for _ in channel_names]
    for index, array in enumerate([np.stack(channels, -1)] if "rgb" in kind else channels):
        write_array(array, directory / f"{case}_{index:04}{extension}")
    if depth:
        write_json(directory / f"{case}.json", {"spacing": [2, 0.5, 0.5]})
    return mask


def write_array(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        tifffile.imwrite(path, array, photometric="minisblack")
    else:
        Image.fromarray(array).save(path)


def read_array(path):
    return tifffile.imread(path) if path.suffix == ".tif" else np.array(Image.open(path))


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    """Return a function that trains each kind of data set once."""
    runs, results = {}, tmp_path_factory.mktemp("raster")

    def train_once(kind):
        if kind in runs:
            return runs[kind]
        number, extension, channel_names, depth = DATASETS[kind]
        raw = datasets.get_raw_directory(name := f"Dataset{number}_Raster")
        for index in range(6):
            mask = write_case(kind, raw / "imagesTr", f"case_{index}", index)
            write_array(mask, raw / "labelsTr" / f"case_{index}{extension}")
            if depth:
                shutil.copy(raw / "imagesTr" / f"case_{index}.json", raw / "labelsTr")
        dataset_json = {"channel_names": dict(enumerate(channel_names)), "numTraining": 6}
        dataset_json |= {"labels": {"background": 0, "cell": 1}, "file_ending": extension}
        write_json(raw / "dataset.json", dataset_json)
        with patch.dict(os.environ, nnUNet_results=str(results)):
            runs[kind] = running.train_model(
                datasets.prepare_dataset(name), depth=2, slices=1, iterations=50
            )
        return runs[kind]

    return train_once


@pytest.mark.parametrize("kind", mark_slow_except(DATASETS, "3d_tiff"))
def test_predict_pack_and_validation_give_the_masks_of_nnunet(get_run, tmp_path, kind):
    run, extension, scans = get_run(kind), DATASETS[kind][1], tmp_path / "in"
    truth = write_case(kind, scans / "images", "new", 99)
    write_array(truth, scans / "labels" / f"new{extension}")
    files, reference = sorted(scans.glob(f"images/*{extension}")), running.load_predictor(run)
    expected = running.predict_mask(reference, files).reshape(truth.shape)
    assert compute_dice(expected == 1, truth == 1) > 0.7
    model = run.output_folder_base
    options = Options(findings=True, overlay=True, probabilities=True, **FLOAT32)
    for index, source in enumerate([model, pack(model, tmp_path / "a.sunetpp").path]):
        (result,) = predict(source, scans, tmp_path / f"out_{index}", options)
        assert (result.status, result.remarks, result.warnings) == ("predicted", [], [])
        assert result.files[0].name == f"images_new{extension}"
        assert np.count_nonzero(read_array(result.files[0]) != expected) <= 1
        _, properties = reference.plans_manager.image_reader_writer_class().read_seg(
            str(result.files[0])
        )
        assert list(properties["spacing"]) == ([2, 0.5, 0.5] if "3d" in kind else [999, 1, 1])
        in_memory = sitk.GetArrayFromImage(Predictor(source, **FLOAT32).predict(files))
        assert np.array_equal(in_memory, read_array(result.files[0]))
    run.perform_actual_validation(save_probabilities=True)
    mask = min(Path(run.output_folder, "validation").glob(f"*{extension}"))
    raw = datasets.get_raw_directory(run.plans_manager.dataset_name)
    expected = running.predict_mask(reference, sorted(raw.glob(f"imagesTr/{mask.stem}_*")))
    assert np.mean(read_array(mask) != expected.reshape(truth.shape)) < 0.005
    assert np.load(mask.with_suffix(".npz"))["probabilities"].shape == (2, *expected.shape)


def test_predictor_takes_an_rgb_array_or_image_and_explain_an_rgb_file(get_run, tmp_path):
    model = get_run("rgb_png").output_folder_base
    write_case("rgb_png", tmp_path, "a", 99)
    predictor, path = Predictor(model), tmp_path / "a_0000.png"
    expected = sitk.GetArrayFromImage(predictor.predict(path))
    image = sitk.ReadImage(path)
    image.SetSpacing((0.26, 0.26))  # From the file's resolution, which nnU-Net ignores
    for source in (read_array(path), image):
        assert np.array_equal(sitk.GetArrayFromImage(predictor.predict(source)), expected)
    assert expected.any()
    assert explain(model, path, tmp_path / "explained")["slice"] == 0
    with pytest.raises(SunetppError, match="0 to 255"):
        predictor.predict(read_array(path) * 100.0)


def test_predict_keeps_numbered_rgb_files_apart_and_fails_other_channel_counts(get_run, tmp_path):
    write_case("rgb_png", tmp_path / "in", "frame", 99)
    for name in ("frame_0001", "frame_0002"):
        shutil.copy(tmp_path / "in/frame_0000.png", tmp_path / f"in/{name}.png")
    write_array(np.zeros((24, 32, 4), np.uint8), tmp_path / "in/rgba.png")
    (tmp_path / "in/truncated.png").write_bytes(b"\x89PNG")
    model = get_run("rgb_png").output_folder_base
    *frames, rgba, truncated = predict(model, tmp_path / "in", tmp_path / "out")
    assert [result.status for result in frames] == ["predicted"] * 3
    assert "4 channel" in rgba.remarks[0]
    assert "truncated, damaged" in truncated.remarks[0]


def test_predict_fails_a_3d_tiff_without_the_spacing_that_training_had(get_run, tmp_path):
    write_case("3d_tiff", tmp_path / "in", "a", 99)
    (tmp_path / "in/a.json").unlink()
    (result,) = predict(get_run("3d_tiff").output_folder_base, tmp_path / "in", tmp_path / "out")
    assert (result.status, "a.json" in result.remarks[0]) == ("failed", True)


def test_the_light_install_predicts_png_and_tiff_with_an_int8_model(get_run, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_sunetpp.inference.packing.int8_change.MAX_DICE_LOSS", 0.05)
    file = pack(get_run("rgb_png").output_folder_base, tmp_path / "a.sunetpp", int8=True).path
    truth = write_case("rgb_png", tmp_path / "in", "a", 99)
    tifffile.imwrite(
        tmp_path / "in/b.tif", read_array(tmp_path / "in/a_0000.png"), compression="lzw"
    )
    command = [sys.executable, "-c", LIGHT_PROGRAM, LIGHT_LIBRARIES, "predict", "-m", file]
    process = subprocess.run(
        [*command, "-i", "in", "-o", "out"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    for case in "ab":
        assert compute_dice(read_array(tmp_path / "out" / f"{case}.png") == 1, truth == 1) > 0.7
