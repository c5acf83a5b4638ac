"""sunetpp evaluate gives one FROC curve from every form of the same probabilities."""

import csv

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.evaluation.candidates import find_peaks
from nnunet_sunetpp.experiments.evaluate import evaluate
from nnunet_sunetpp.storage.peaks import PeakRecord
from nnunet_sunetpp.utils.atomic import write_json

REFERENCE = np.zeros((4, 6, 12), np.uint8)
REFERENCE[1, 1, [1, 3, 5, 7]] = 1
# Case b has an empty reference and prediction, but its subthreshold candidates count.
PROBABILITY = {case: np.zeros(REFERENCE.shape, np.float32) for case in "ab"}
PROBABILITY["a"][1, 1, [1, 3, 5, 9]] = 0.9, 0.6, 0.2, 0.7
PROBABILITY["b"][2, 4, [1, 3, 5]] = 0.4, 0.3, 0.3
RECALLS = [0.25, 0.5, 0.5, 0.75, 0.75]


def write_volume(path, array, orientation="LPS"):
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(sitk.GetImageFromArray(array), orientation), path)


def save_npz(directory, case, values):
    np.savez(directory / f"{case}.npz", probabilities=np.stack([1 - values, values]))


def save_probability_map(directory, case, values):
    write_volume(directory / f"probabilities/{case}.probability-1.nii.gz", values)


def save_reoriented_map(directory, case, values):
    write_volume(directory / f"{case}.probability-1.nrrd", values, "SAR")


def save_peak_record(directory, case, values):
    PeakRecord(directory / f"{case}.nii.gz", case).save({(1,): find_peaks(values, values > 0.5)})


@pytest.fixture
def folders(tmp_path):
    for case, values in PROBABILITY.items():
        write_volume(tmp_path / f"references/{case}.nii.gz", REFERENCE * (case == "a"), "RAS")
        write_volume(tmp_path / f"predictions/{case}.nii.gz", (values > 0.5).astype(np.uint8))
    return tmp_path / "references", tmp_path / "predictions", tmp_path / "out"


def get_recalls(summary):
    return [row["recall"] for row in summary["froc"] if row["size"] == "all sizes"]


@pytest.mark.parametrize(
    "save", [save_npz, save_probability_map, save_reoriented_map, save_peak_record]
)
def test_evaluate_gives_same_froc_for_each_probability_format(folders, save):
    for case, values in PROBABILITY.items():
        save(folders[1], case, values)
    assert get_recalls(evaluate(*folders)) == RECALLS


def test_evaluate_command_reads_unlabelled_maps_from_probabilities_option(folders, tmp_path):
    for case, values in PROBABILITY.items():
        write_volume(tmp_path / f"maps/{case}.nii.gz", values)
    references, predictions, out = map(str, folders)
    assert (
        main(["evaluate", references, predictions, "-o", out, f"--probabilities={tmp_path}/maps"])
        == 0
    )
    rows = list(csv.DictReader((folders[2] / "tables/froc.csv").read_text().splitlines()))
    assert [float(row["recall"]) for row in rows if row["size"] == "under 10 mm"] == RECALLS
    assert (folders[2] / "figures/froc.pdf").read_bytes().startswith(b"%PDF")


def test_evaluate_with_regions_reads_the_region_channel(folders):
    labels = {"background": 0, "core": 2, "whole": [1, 2]}
    write_json(folders[1] / "dataset.json", {"labels": labels})
    for case, values in PROBABILITY.items():
        np.savez(folders[1] / f"{case}.npz", probabilities=np.stack([0 * values, values]))
    assert get_recalls(evaluate(*folders)) == RECALLS


@pytest.mark.parametrize(
    ("save", "problem"),
    [
        (lambda f, case, v: case == "a" and save_npz(f, case, v), "no probabilities for b"),
        (lambda f, case, v: save_npz(f, case, v.T), "does not fit its mask"),
        (lambda f, case, v: save_npz(f, case, v[::-1]), "do not belong to"),
        (lambda f, case, v: save_reoriented_map(f, case, 255 * v), "not a probability map"),
        (lambda f, case, v: save_reoriented_map(f, case, v[1:]), "not on the grid"),
        (lambda f, case, v: np.savez(f / case, probabilities=[v, v]), "not the background"),
    ],
)
def test_evaluate_with_invalid_probabilities_raises_or_omits_froc(folders, save, problem, caplog):
    for case, values in PROBABILITY.items():
        save(folders[1], case, values)
    with pytest.raises(SunetppError, match=problem):
        evaluate(*folders, probabilities=folders[1])
    summary = evaluate(*folders)
    assert "froc" not in summary
    assert problem in caplog.text
    assert summary["labels"]["1"]["volumes"]["bias_ml"] == pytest.approx(-0.001)
