"""The commands of the tutorial and the guides, as printed, on synthetic scans and a tiny budget."""

import os
import shlex
from pathlib import Path

import pydicom
import pytest

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.dataset_conversion.synthetic import write_synthetic_source
from tests import datasets, running
from tests.dataset_conversion import sources
from tests.manual import DOCS, read_shell_lines


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name, value in running.make_tiny_environment(width=None).items():
        monkeypatch.setenv(name, value)


def split_shell_line(line):
    return [os.path.expanduser(os.path.expandvars(word)) for word in shlex.split(line)]  # noqa: PTH111


def run_guide(guide, dataset):
    for program, *arguments in map(split_shell_line, read_shell_lines(DOCS / "guides" / guide)):
        if arguments[0] == "crossval":
            # The tutorial's test lets crossval start nnU-Net's commands, which takes half a minute.
            datasets.prepare_dataset(dataset)
        assert (program, main(arguments)) == ("sunetpp", 0)


def test_tutorial_writes_report_and_contours(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    lines = read_shell_lines(DOCS / "tutorial.md")
    for line in lines[lines.index("pip install .") + 1 :]:
        monkeypatch.setenv("PWD", str(Path.cwd()))
        match split_shell_line(line):
            case ["sunetpp", "crossval", *options]:
                assert main(["crossval", *options, "--epochs", "1", "--iterations", "2"]) == 0
            case ["sunetpp", *arguments]:
                assert main(arguments) == 0
            case ["mkdir", "-p", *directories]:
                for directory in directories:
                    Path(directory).mkdir()
            case ["cd", directory]:
                monkeypatch.chdir(directory)
            case ["cat", file]:
                assert Path(file).read_text().startswith("label,finding,volume_ml")
            case ["export", assignment] | [assignment]:
                monkeypatch.setenv(*assignment.split("=", 1))
            case _:
                pytest.fail(f"This test cannot run {line}")
    assert "2 predicted" in capsys.readouterr().out
    assert "sunetpp-tuned" in Path("comparison/report.html").read_text(encoding="utf-8")
    (roi,) = pydicom.dcmread("contours/P16.rtstruct.dcm").StructureSetROISequence
    assert roi.ROIName == "lesion"
    assert len(list(Path("contours").glob("P16.*"))) == 4
    assert len(list(Path("explained").glob("*.png"))) == 3


def write_export():
    for number in range(5):
        volume = sources.make_random_scan(number)
        sources.write_dicom_patient(Path(f"export/P{number}"), None, volume, PatientID=str(number))
    sources.save_dicom(
        sources.make_dicom_slices(sources.make_random_scan(9)), Path("new_scans/P01")
    )
    sources.save_dicom(
        sources.make_dicom_slices(sources.make_random_scan(8), PatientID="8"), Path("new_scans/P02")
    )


@pytest.mark.slow
def test_lits_guide_writes_comparison_tables():
    write_synthetic_source(Path("LiTS"), 6)
    run_guide("lits.md", "Dataset003_LiTS")
    for table in ("scores", "conventions", "test_scores"):
        assert "nnunet-2d + sunetpp-tuned" in Path(f"comparison/tables/{table}.csv").read_text()
        assert "tuned" in Path(f"comparison/tables/{table}.tex").read_text()


def test_pelvis_guide_writes_rtstruct():
    write_export()
    run_guide("pelvis.md", "Dataset012_Pelvic")
    for path in ("contours/P01.rtstruct.dcm", "corrected.dcm"):
        rois = pydicom.dcmread(path).StructureSetROISequence
        assert [roi.ROIName for roi in rois][1:4] == ["Bladder", "Rectum", "Femur_Head_L"]
