"""Files that earlier commits wrote must open with their values. See fixtures/README.md."""

import csv
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from nnunet_sunetpp import Predictor, SunetppError, evaluate, info, predict
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.review.sources import load_training_profile
from nnunet_sunetpp.nnunet_compat import IS_NNUNET_2_8
from nnunet_sunetpp.storage.checkpoint import FINAL_CHECKPOINT, Checkpoint
from nnunet_sunetpp.storage.cohorts import read_registered_cohorts
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.dataset_json import get_patient_ids
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.storage.peaks import PeakRecord
from nnunet_sunetpp.storage.records import DataState, ValidationRecord
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.storage.versions import find_recorded_cases
from tests import datasets, running

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
DATASET_NAME = "Dataset901_Stored"
TRAINER_BY_COMMIT = {
    "98a1063": "SUNetPPTrainer",
    "2c3618b": "MFPNetTrainer",
    "8edf838": "SUNetPPSmallLesionTrainer",
    "6b5c4c9": "SUNetPPTunedTrainer",
}
LOSSES_BY_COMMIT = {
    "98a1063": [-0.3584, -0.8319, -0.8559],
    "2c3618b": [-0.0115, -0.6253, -0.7484],
    "8edf838": [-0.3418, -0.8243, -0.8485],
    "6b5c4c9": [0.8449, -0.3746, -0.5078],
}


@pytest.fixture(autouse=True)
def stored_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    extract_archive("98a1063")


def extract_archive(commit):
    with tarfile.open(FIXTURE_DIRECTORY / f"{commit}.tar.xz") as archive:
        archive.extractall(filter="data")


def get_model_directory(commit="98a1063"):
    return Path("nnUNet_results", DATASET_NAME, f"{TRAINER_BY_COMMIT[commit]}__nnUNetPlans__2d")


def get_scan_path(case):
    return datasets.get_raw_directory(DATASET_NAME) / "imagesTr" / f"{case}_0000.nii.gz"


def assert_same_mask(actual_path, expected_path):
    expected = datasets.read_array(expected_path)
    assert set(np.unique(expected)) == {0, 1, 2}
    np.testing.assert_array_equal(datasets.read_array(actual_path), expected)


def test_converted_dataset_keeps_labels_patients_and_splits():
    dataset = Dataset.find(901)
    assert dataset.dataset_json["labels"] == {"background": 0, "cyst": 1, "tumour": 2}
    expected_patients = {f"sehpi_00{index}": f"patient_00{index}" for index in range(1, 7)}
    assert get_patient_ids(dataset.dataset_json) == expected_patients
    assert sorted(dataset.splits[0]["val"]) == ["sehpi_003", "sehpi_005"]


def test_stored_version_explains_the_mask_that_changed_since_training():
    extract_archive("21ff53c")
    snapshot, model = Snapshot(Dataset.find(901)), StoredModel.find(get_model_directory())
    assert (snapshot.version, model.version) == (2, 1)
    masks = {case: [files.mask] for case, files in snapshot.cases.items()}
    assert find_recorded_cases(snapshot.dataset_json, masks) == {"sehpi_003"}
    fold_and_checkpoint = (Fold(model.folder / "fold_0"), model.first_checkpoint)
    assert snapshot.find_changes_since_training(*fold_and_checkpoint) == []
    del snapshot.dataset_json["sunetpp"]["versions"]
    changes = snapshot.find_changes_since_training(*fold_and_checkpoint)
    assert changes == ["the mask of sehpi_003 changed"]


@pytest.mark.parametrize("commit", TRAINER_BY_COMMIT)
def test_predict_with_stored_checkpoint_gives_stored_mask(commit):
    extract_archive(commit)
    model_directory = get_model_directory(commit)
    (result,) = predict(model_directory, get_scan_path("sehpi_003"), "masks", Options(device="cpu"))
    assert_same_mask(result.files[0], model_directory / "fold_0/validation/sehpi_003.nii.gz")


@pytest.mark.parametrize("commit", TRAINER_BY_COMMIT)
def test_training_resumes_from_stored_checkpoint(commit):
    extract_archive(commit)
    stored_settings = dict.fromkeys(["iterations", "batch_size", "width"])
    trainer = running.train_model(
        DATASET_NAME, TRAINER_BY_COMMIT[commit], resume=True, epochs=4, **stored_settings
    )
    checkpoint = running.load_checkpoint(trainer)
    *stored_losses, new_loss = checkpoint["logging"]["train_losses"]
    assert stored_losses == pytest.approx(LOSSES_BY_COMMIT[commit], abs=1e-4)
    assert new_loss == pytest.approx(stored_losses[-1], abs=0.15)
    record = checkpoint["sunetpp"]["record"]
    assert record is None if commit == "98a1063" else record["iterations"] == 100


@pytest.mark.parametrize("commit", ["2c3618b", "8edf838", "6b5c4c9"])
def test_stored_checkpoint_keeps_training_record(commit):
    extract_archive(commit)
    checkpoint = Checkpoint.load(get_model_directory(commit) / "fold_0/checkpoint_final.pth")
    record = checkpoint.record
    assert sorted(record.label_digests) == ["sehpi_001", "sehpi_002", "sehpi_004", "sehpi_006"]
    assert (record.iterations, record.pretrained, record.orientations) == (75, False, ["RAS"])
    assert (checkpoint.settings["width"], checkpoint.settings["depth"]) == (4, 2)
    if commit != "2c3618b":
        assert record.traits["batch"] == "4"
        assert record.data.cases["sehpi_001"]["mask"] == "7f7d66a2ea634bec"


def test_stored_safetensors_checkpoint_keeps_mask_and_record():
    extract_archive("22a5dbd")
    model_directory = get_model_directory().with_name("UNet3PlusTrainer__nnUNetPlans__2d")
    path = model_directory / "fold_0/checkpoint_final.safetensors"
    if IS_NNUNET_2_8:
        with pytest.raises(SunetppError, match=r"written by nnU-Net 2\.9"):
            Checkpoint.load(path)
        return
    checkpoint = Checkpoint.load(path)
    assert (checkpoint.nnunet_version, checkpoint.record.iterations) == ("2.9.2", 75)
    assert checkpoint.record.data.cases["sehpi_001"]["mask"] == "7f7d66a2ea634bec"
    (result,) = predict(model_directory, get_scan_path("sehpi_003"), "masks", Options(device="cpu"))
    assert_same_mask(result.files[0], model_directory / "fold_0/validation/sehpi_003.nii.gz")


def test_stored_validation_record_keeps_checkpoint_and_durations():
    extract_archive("2c3618b")
    record = ValidationRecord.load(get_model_directory("2c3618b") / "fold_0/validation")
    assert (record.checkpoint, record.has_probabilities) == (FINAL_CHECKPOINT, False)
    assert record.seconds == pytest.approx([0.0635, 0.0448], abs=1e-4)


@pytest.mark.parametrize(
    "path",
    [
        f"nnUNet_preprocessed/{DATASET_NAME}/nnUNetPlans_2d/.sunetpp/sources.json",
        "foreign_fold/sunetpp_data.json",
    ],
)
def test_stored_data_state_reports_only_real_changes(path):
    extract_archive("8edf838")
    state = DataState.load(Path(path))
    assert state.list_changes(Snapshot(Dataset.find(901)).state) == []
    shutil.copyfile(get_scan_path("sehpi_002"), get_scan_path("sehpi_001"))
    changes = state.list_changes(Snapshot(Dataset.find(901)).state)
    assert changes == ["the image of sehpi_001 changed"]


@pytest.mark.parametrize(
    ("commit", "model_commit"), [("beb655c", "98a1063"), ("6b5c4c9", "6b5c4c9")]
)
def test_predict_skips_case_of_stored_prediction_record(commit, model_commit):
    extract_archive(commit)
    model_directory, options = get_model_directory(model_commit), Options(device="cpu")
    (result,) = predict(model_directory, get_scan_path("sehpi_001"), "predictions", options)
    assert result.status == "skipped"
    if commit == "6b5c4c9":
        with Path("predictions/review.csv").open(encoding="utf-8-sig") as file:
            (row,) = csv.DictReader(file)
        assert float(row["agreement"]) == pytest.approx(0.955, abs=0.006)


@pytest.mark.parametrize("commit", ["98a1063", "50a69db"], ids=["summary", "results record"])
def test_evaluate_replaces_stored_results_unless_edited(commit):
    def evaluate_validation_masks():
        references = datasets.get_raw_directory(DATASET_NAME) / "labelsTr"
        masks = get_model_directory() / "fold_0/validation"
        return evaluate(references, masks, "scores", predicted_only=True)

    extract_archive(commit)
    stored = datasets.read_json("scores/summary.json")
    summary = evaluate_validation_masks()
    assert summary["cases"] == stored["cases"] == 2
    assert stored["labels"]["1"]["dice"].items() <= summary["labels"]["1"]["dice"].items()
    shutil.rmtree("scores")
    extract_archive(commit)
    with Path("scores/cases.csv").open("a") as file:
        file.write("checked by hand\n")
    with pytest.raises(SunetppError, match=r"cases\.csv"):
        evaluate_validation_masks()


def test_stored_lesion_peaks_keep_voxels_and_confidences():
    extract_archive("44d10e3")
    mask_path = get_model_directory() / "fold_0/validation/sehpi_003.nii.gz"
    peaks = PeakRecord(mask_path, "sehpi_003").load()
    actual = {key: (peak.voxels.tolist(), peak.confidence.tolist()) for key, peak in peaks.items()}
    assert actual == {(1,): ([[1, 7, 10]], [1.0]), (2,): ([[0, 3, 3]], [1.0])}


def test_stored_test_set_list_keeps_names_and_directories():
    extract_archive("2b5bf7f")
    assert read_registered_cohorts(Dataset.find(901)) == {"hospital-b": "/data/hospital_b"}


def test_stored_training_profile_keeps_ranges_and_patterns():
    extract_archive("0ea597c")
    shutil.rmtree("nnUNet_raw")  # The profile must not be measured again.
    profile = load_training_profile(get_model_directory())
    assert (profile.measured_cases, profile.rescaled) == (6, [True])
    assert profile.grid.ranges["slice_mm"] == [3.0, 3.0]
    assert profile.channels[0].ranges["median"] == [199.0, 201.0]
    assert profile.channels[0].patterns["histogram"][:4] == [0.0, 0.0, 0.083, 0.167]
    assert profile.labels["2"].ranges["volume_ml"] == [0.405, 0.405]


def test_stored_packed_model_keeps_card_and_mask():
    extract_archive("9f24687")
    card = info("model.sunetpp")
    assert (card.labels, card.precision) == ({"cyst": (1,), "tumour": (2,)}, "float32")
    assert card.models[0]["cross_validation"]["cyst"] == {"dice": 1.0, "cases": 2}
    assert "0.02" in str(card)
    assert Predictor("model.sunetpp").channel_names == ["MRI"]
    (result,) = predict("model.sunetpp", get_scan_path("sehpi_001"), "masks")
    assert_same_mask(result.files[0], "predictions/sehpi_001.nii.gz")
    (result,) = predict("model.sunetpp", get_scan_path("sehpi_001"), "predictions")
    assert result.status == "skipped"
