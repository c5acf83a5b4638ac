"""The extension guide's examples, taken from the page and run as it says."""

import csv
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments.catalogue import parse_model
from tests import datasets, running

PAGE = (Path(__file__).parent.parent / "docs/extending.md").read_text(encoding="utf-8")
CUSTOM_NETWORK_SOURCE, CUSTOM_LOSS_SOURCE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def own_trainers(tmp_path, monkeypatch):
    (directory := tmp_path / "my_trainers").mkdir()
    (directory / "monai_trainer.py").write_text(CUSTOM_NETWORK_SOURCE)
    monkeypatch.setenv("nnUNet_extTrainer", str(directory))
    monkeypatch.chdir(tmp_path)


def test_example_trainer_works_with_crossval_compare_and_predict(
    organs, results, own_trainers, tmp_path
):
    train, compare = (shlex.split(line)[1:] for line in re.findall(r"^sunetpp .*", PAGE, re.M))
    train[1] = compare[1] = organs
    budget = ["--epochs", "2", "--iterations", "40", "--batch-size", "4", "--folds", "0"]
    # The baseline is trained here, which avoids a subprocess. crossval then finds it finished.
    running.train_model(
        organs, "BaselineTrainer", epochs=2, iterations=40
    ).perform_actual_validation(True)
    assert main([*train, *budget, "--device", "cpu"]) == 0
    assert main([*compare, "--no-pictures"]) == 0
    with (tmp_path / "comparison/tables/traits.csv").open(encoding="utf-8") as file:
        row = {row["model"]: row for row in csv.DictReader(file)}["MonaiTrainer"]
    assert (row["network"], row["slices"], row["loss"]) == ("UNet", "3", "DiceFocalLoss")
    assert "did not record" not in (tmp_path / "comparison/report.html").read_text(encoding="utf-8")

    model = results / organs / "MonaiTrainer__nnUNetPlans__2d"
    validation_mask_path = min(model.glob("fold_0/validation/*.nii.gz"))
    scan = sorted(
        datasets.get_raw_directory(organs).glob(
            f"imagesTr/{validation_mask_path.name.split('.')[0]}_*"
        )
    )
    assert main(["predict", "-m", str(model), "-i", *map(str, scan), "-o", "masks"]) == 0
    mask = datasets.read_array(tmp_path / "masks" / validation_mask_path.name)
    assert np.mean(mask == datasets.read_array(validation_mask_path)) > 0.995
    assert mask.any()


def test_example_trainer_applies_its_sampler_and_settings(organs, results, own_trainers):
    run = running.build_trainer(organs, "MonaiTrainer", width=8)
    slices = run.build_samplers()[0].slices
    case = next(case for case in run.do_split()[0] if datasets.DEPTHS[int(case[5:])] == 6)
    assert [slices.count((case, z)) for z in range(6)] == [1, 1, 3, 3, 3, 3]
    assert run.network.channels[0] == 8
    assert parse_model("MonaiTrainer:width=8").name == "MonaiTrainer:width=8"
    for unused in ({"depth": 3}, {"patch_dice": 0.5}, {"deep_supervision": True}):
        with pytest.raises(SunetppError, match=r"no use for|does not support"):
            running.build_trainer(organs, "MonaiTrainer", **unused)


def test_trainer_from_entry_point_is_found_and_trains(organs, results, tmp_path, monkeypatch):
    name = "SUNetPPCrossEntropyTrainer"
    (tmp_path / "my_lab.py").write_text(CUSTOM_LOSS_SOURCE)
    (dist_info_directory := tmp_path / "my_lab-1.0.dist-info").mkdir()
    (dist_info_directory / "METADATA").write_text("Name: my_lab\nVersion: 1.0\n")
    group = re.search(r'entry-points\."(.*)"', PAGE)[1]
    (dist_info_directory / "entry_points.txt").write_text(f"[{group}]\n{name} = my_lab:{name}\n")
    monkeypatch.syspath_prepend(tmp_path)
    run_metadata = running.train_model(organs, name).record.traits
    del sys.modules["my_lab"]
    assert (run_metadata["network"], run_metadata["loss"]) == ("SUNetPP", "CrossEntropy")
