import os
import subprocess
import sys

import numpy as np
import pytest

from nnunet_sunetpp import diagnosis
from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.experiments import demo
from nnunet_sunetpp.experiments.demo import run_demo
from nnunet_sunetpp.inference.predict import predict
from tests import datasets, running


def test_cli_import_loads_neither_torch_nor_numpy():
    program = "import sys, nnunet_sunetpp.cli; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_doctor_with_valid_installation_finds_every_class(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    planners = ["SUNetPPPlanner", "SUNetPPPaperPlanner", "MFPNetPlanner", "MFPNetPaperPlanner"]
    for name in running.TRAINERS + planners:
        assert f"ok      {name}: found by nnU-Net" in report


def test_doctor_with_broken_installation_prints_each_fix(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("nnUNet_raw")
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "absent"))
    monkeypatch.setenv("SUNETPP_EPOCH", "3")
    # The look-up runs in a new Python, whose hook does not know this name.
    monkeypatch.setattr(diagnosis, "EXTENSIONS", {"nnunetv2.preprocessing.normalization": ["Lost"]})
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    for fix in ("export nnUNet_raw=", 'mkdir -p "$nnUNet_results"', "SUNETPP_EPOCHS?", "reinstall"):
        assert fix in report


def test_run_demo_with_one_tiny_model_writes_report(quick_preparation, tmp_path, monkeypatch):
    monkeypatch.setenv("SUNETPP_SLICES", "4")  # Invalid, so the demo must ignore it.
    monkeypatch.setattr(demo, "_CASE_COUNT", 6)
    monkeypatch.setattr(demo, "_MODELS", ["mfpnet:width=4:depth=2"])
    comparison, report_path = run_demo(tmp_path / "a demo", "cpu", epochs=1, folds=[0])
    assert [len(comparison.validation.models), len(comparison.test.patients)] == [1, 1]
    assert "mfpnet" in report_path.read_text(encoding="utf-8")
    assert os.environ["SUNETPP_SLICES"] == "4"


@pytest.mark.slow
def test_run_demo_learns_and_ignores_environment_settings(quick_preparation, tmp_path, monkeypatch):
    monkeypatch.setenv("SUNETPP_SLICES", "4")
    comparison, report_path = run_demo(tmp_path / "a demo", "cpu", epochs=2, folds=[0])
    assert report_path == tmp_path / "a demo" / "report.html"
    assert os.environ["SUNETPP_SLICES"] == "4"
    assert [len(comparison.validation.models), len(comparison.test.ensembles)] == [3, 4]
    assert not set(comparison.test.patients) & set(comparison.validation.patients)
    assert comparison.test.ranked_models[0].mean_dice > 0.4
    assert "test set, which had no part in the choice" in report_path.read_text(encoding="utf-8")

    # predict with the recommended models reproduces the masks that were scored.
    models = [run.model.folder for run in comparison.best.members]
    predict(models, comparison.dataset.raw / "imagesTs", tmp_path / "again")
    scored = next(entry for entry in comparison.test.entries if entry.name == comparison.best.name)
    for mask in scored.repeats[0].masks.values():
        assert np.array_equal(*map(datasets.read_array, (mask, tmp_path / "again" / mask.name)))


def test_demo_with_non_empty_directory_raises_and_keeps_files(tmp_path):
    (tmp_path / "predictions").mkdir()
    with pytest.raises(SunetppError, match="holds other files"):
        main(["demo", "-o", str(tmp_path)])
    assert (tmp_path / "predictions").exists()
