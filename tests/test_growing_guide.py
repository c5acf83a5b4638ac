"""The commands of the guide to growing a data set, as printed, on the example scans."""

from pathlib import Path

import pydicom
import SimpleITK as sitk

from nnunet_sunetpp import info
from nnunet_sunetpp.cli import main
from nnunet_sunetpp.experiments.crossval import local_jobs
from tests import datasets
from tests.experiments.test_versions import run_jobs
from tests.manual import DOCS, read_shell_lines
from tests.test_guides import split_shell_line, use_temporary_working_directory  # noqa: F401

TINY_BUDGET = ["--epochs", "1", "--iterations", "2", "--batch-size", "4"]


def correct_masks():
    for path in Path("drafts").glob("*.nii.gz"):
        mask = sitk.ReadImage(path) * 0
        mask[24:32, 24:32, 2:4] = 1
        sitk.WriteImage(mask, path)


def read_algorithm_names(directory):
    rois = pydicom.dcmread(f"{directory}/P16.rtstruct.dcm").StructureSetROISequence
    return str(rois), str(pydicom.dcmread(f"{directory}/P16.seg.dcm").SegmentSequence)


def test_growing_guide_compares_and_packs_the_new_version(monkeypatch, capsys):
    monkeypatch.setattr(local_jobs, "run_jobs_locally", run_jobs)
    monkeypatch.setenv("SUNETPP_ENCODER", "none")
    monkeypatch.setenv("SUNETPP_WIDTH", "4")
    assert main(["examples"]) == 0
    conversion = "lesions scans -d 1 --name Liver --label lesion=Lesion --test-fraction 0.2"
    assert main(["convert", *conversion.split()]) == 0
    datasets.prepare_dataset("Dataset001_Liver")
    assert main(["crossval", "1", "--models", "sunetpp-tuned", "--folds", "0"]) == 0
    for line in read_shell_lines(DOCS / "guides/growing.md"):
        match split_shell_line(line):
            case [assignment]:
                monkeypatch.setenv(*assignment.split("=", 1))
            case ["sunetpp", command, *arguments]:
                assert main([command, *arguments, *TINY_BUDGET * (command == "crossval")]) == 0
                if command == "predict":
                    correct_masks()
    output = capsys.readouterr().out
    assert "against sunetpp-tuned@v1" in output
    assert "NOT A FAIR" not in output
    assert "different versions" in Path("comparison_v2/report.html").read_text(encoding="utf-8")
    assert "Version: v2" in str(info("liver_v2.sunetpp"))
    for version, model in (("v2", "liver_v2.sunetpp"), ("v1", *split_shell_line("$model@v1"))):
        options = ["-i", "new_scans", "-o", version, "--format", "rtstruct", "seg", "--fastest"]
        assert main(["predict", "-m", model, *options, "--threshold", "0.001"]) == 0
        assert all(f"TunedTrainer {version}" in text for text in read_algorithm_names(version))
    models = [*split_shell_line("$model@v1"), "liver_v2.sunetpp"]
    options = ["-i", "new_scans/P16", "-o", "both", "--format", "rtstruct", "seg"]
    assert main(["predict", "-m", *models, *options, "--threshold", "0.001"]) == 0
    assert all("'SUNetPPTunedTrainer v1 + v2'" in text for text in read_algorithm_names("both"))
