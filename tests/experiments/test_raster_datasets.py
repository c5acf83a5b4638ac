"""Every command on tiny synthetic data sets in PNG, BMP and TIFF."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from PIL import Image

from nnunet_sunetpp import compare, crossval, pack, predict
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.training.laterality import find_sided_labels
from tests import running
from tests.markers import mark_slow

NAME = "Dataset872_Raster"
SHAPES = {"rgb": (24, 32, 3), "grey": (24, 32), "3d": (5, 24, 32)}
SETTINGS = {"epochs": 1, "iterations": 40, "batch_size": 4, "width": 8, "depth": 2}
SETTINGS |= {"learning_rate": 0.03}


@pytest.fixture(autouse=True)
def nnunet_directories(tmp_path, monkeypatch, quick_preparation):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))


def write_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if array.shape == SHAPES["3d"]:
        tifffile.imwrite(path, array)
        spacing_file = path.with_name(f"{path.stem.removesuffix('_0000')}.json")
        spacing_file.write_text('{"spacing": [3, 0.5, 0.5]}')
    else:
        Image.fromarray(array).save(path)


def read_array(path):
    return tifffile.imread(path) if path.suffix == ".tif" else np.array(Image.open(path))


def write_case(directory, partition, index, kind, extension):
    """Two boxes that mirror each other. The red channel of a colour image is constant."""
    mask = np.zeros(SHAPES["grey" if kind == "rgb" else kind], np.uint8)
    mask[..., 8:16, 4:10], mask[..., 8:16, 22:28] = 1, 2
    image = np.random.default_rng(index).integers(1, 60, SHAPES[kind], np.uint8)
    image += 90 * (mask[..., None] if kind == "rgb" else mask)
    if kind == "rgb":
        image[..., 0] = 0
    write_array(directory / f"images{partition}/case_{index}_0000{extension}", image)
    write_array(directory / f"labels{partition}/case_{index}{extension}", mask)


def write_dataset(kind, extension):
    dataset = Dataset.from_name(NAME)
    for index in range(6):
        write_case(dataset.raw, "Tr" if index < 5 else "Ts", index, kind, extension)
    dataset_json = {
        "channel_names": dict(enumerate("RGB" if kind == "rgb" else ["grey"])),
        "labels": {"background": 0, "first": 1, "second": 2},
        "numTraining": 5,
        "file_ending": extension,
    }
    (dataset.raw / "dataset.json").write_text(json.dumps(dataset_json))
    return dataset


@pytest.mark.parametrize(
    ("kind", "extension"),
    [("rgb", ".png"), *mark_slow(("grey", ".bmp"), ("grey", ".tif"), ("3d", ".tif"))],
)
def test_commands_on_raster_dataset_give_the_masks_of_nnunet(tmp_path, kind, extension):
    dataset = write_dataset(kind, extension)
    write_case(tmp_path / "cohort", "", 6, kind, extension)
    options = {"folds": [0], "settings": SETTINGS, "test_sets": {"external": tmp_path / "cohort"}}
    assert not crossval(NAME, ["mfpnet-tuned"], device="cpu", **options).failures
    comparison, report_path = compare(NAME, output_dir=tmp_path / "report")
    assert comparison.best.mean_dice > 0
    assert report_path.is_file()

    (model,) = dataset.results.glob("MFPNetTunedTrainer__*")
    image_path = dataset.raw / f"imagesTs/case_5_0000{extension}"
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), [0])
    expected = running.predict_mask(predictor, [image_path]).squeeze()
    assert expected.any()
    masks = list(model.glob(f"test_*/case_5{extension}"))
    pack(model, packed := tmp_path / "model.sunetpp")
    for source in (model, packed):
        output = tmp_path / f"predicted_{source.name}"
        (result,) = predict(source, image_path.parent, output, Options(precision="float32"))
        assert result.status == "predicted", result.remarks
        masks.append(output / f"case_5{extension}")
    assert [np.mean(read_array(mask) == expected) > 0.99 for mask in masks] == [True] * 3


@pytest.mark.parametrize(("kind", "extension"), [("rgb", ".png"), ("3d", ".tif")])
def test_snapshot_of_raster_dataset_finds_duplicates_and_sided_labels(kind, extension):
    dataset = write_dataset(kind, extension)
    source = dataset.raw / f"imagesTr/case_0_0000{extension}"
    shutil.copy(source, dataset.raw / f"imagesTs/case_5_0000{extension}")
    snapshot = Snapshot(Dataset.find(NAME))
    assert snapshot.find_leaks(snapshot.cases, snapshot.test_cases) == {"case_5": "case_0"}
    assert find_sided_labels(snapshot) == ["first", "second"]


def test_snapshot_after_editing_a_spacing_file_reports_the_image():
    dataset = write_dataset("3d", ".tif")
    before = Snapshot(dataset).state
    (dataset.raw / "imagesTr/case_1.json").write_text('{"spacing": [2, 0.5, 0.5]}')
    assert before.list_changes(Snapshot(dataset).state) == ["the image of case_1 changed"]


@pytest.mark.parametrize(
    ("file", "shape", "value", "expected"),
    [
        ("imagesTr/case_2_0000.png", (24, 32, 4), 9, "channel count.*case_2.* 4"),
        ("labelsTr/case_2.png", (24, 32, 3), 1, "case_2.png.*channel"),
        ("labelsTr/case_2.png", (24, 32), 255, "case_2.png.* 255"),
    ],
)
def test_crossval_with_invalid_png_names_the_file(file, shape, value, expected):
    write_array(write_dataset("rgb", ".png").raw / file, np.full(shape, value, np.uint8))
    with pytest.raises(SunetppError, match=expected):
        crossval(NAME, ["nnunet-2d"], device="cpu", prepare_only=True)
