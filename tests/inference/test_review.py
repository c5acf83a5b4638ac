"""Which results are flagged, in which order, and why. The phantoms are synthetic."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from nnunet_sunetpp.cli import main
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.imaging.volumes.files import read_volume
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from nnunet_sunetpp.inference.predict.scans import read_single_scan
from nnunet_sunetpp.inference.review import sources as profiles
from nnunet_sunetpp.inference.review.agreement import EnsembleVotes
from nnunet_sunetpp.inference.review.measures import measure_case
from nnunet_sunetpp.inference.review.profile import Profile, Summary
from nnunet_sunetpp.inference.review.reasons import Reviewer
from nnunet_sunetpp.storage.dataset import Dataset
from tests.dataset_conversion import sources
from tests.inference.phantom import make_phantom

NAMES = {(1,): "left kidney", (2,): "right kidney"}
ONE_FOLD = Options(folds=[0], mirroring=False)
RNG = np.random.default_rng(0)
SCAN, MASK = map(sources.read_lps_voxels, make_phantom())
NOISE = RNG.normal(130, 60, SCAN.shape).astype(np.int16)


def measure_phantom(scan, mask, spacing=(1.0, 1.0, 3.0)):
    grid = Grid(scan.shape[::-1], np.zeros(3), np.diag(spacing))
    return measure_case([Volume(scan, grid)], mask, NAMES)


@pytest.fixture(scope="module")
def reviewer():
    profile = Profile.from_cases(
        [measure_phantom(*map(sources.read_lps_voxels, make_phantom(seed))) for seed in range(8)]
    )
    profile.rescaled = [True]
    return Reviewer(profile, ["T2"], NAMES)


def read_review_rows(out):
    with (out / "review.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save_scans(directory, **scans):
    for name, scan in scans.items():
        sources.save_itk_image(
            sources.make_itk_image(scan, spacing=(1.0, 1.0, 3.0)), directory / f"{name}.nii.gz"
        )
    return directory


def make_fragmented_mask():
    mask = MASK.copy()
    mask[::2, 0:8:2, ::4] = 1
    return mask


@pytest.mark.parametrize(
    ("scan", "mask", "spacing", "reason"),
    [
        (SCAN, MASK, (1, 1, 3), None),
        (SCAN * 3, MASK, (1.2, 1.2, 4), None),
        (SCAN[:, ::-1], MASK[:, ::-1], (1, -1, 3), None),
        (NOISE, MASK, (1, 1, 3), "look like noise"),
        (NOISE * (MASK > 0), MASK, (1, 1, 3), "look like noise"),
        (np.where(MASK, NOISE, -1000), MASK, (1, 1, 3), "look like noise"),
        (ndimage.gaussian_filter(NOISE, 2), MASK, (1, 1, 3), "another body part"),
        (SCAN * 0, MASK * 0, (1, 1, 3), "no image"),
        (400 - SCAN, MASK, (1, 1, 3), "another sequence"),
        (SCAN / 100, MASK, (1, 1, 3), "another unit"),
        (SCAN, MASK, (1, 1, 9), "slice distance is 9 mm, against 3 mm"),
        (SCAN[3:5], MASK[3:5], (1, 1, 3), "field of view is 6 mm, against 24 mm"),
        (SCAN[3:4], MASK[3:4], (1, 1, 3), "field of view is 3 mm"),
        (SCAN, MASK * (MASK == 1), (1, 1, 3), "No right kidney was found"),
        (SCAN, np.where(MASK, MASK, 2), (1, 1, 3), "right kidney measures 13.4 ml, against 0.432"),
        (SCAN, make_fragmented_mask(), (1, 1, 3), "left kidney has 97 separate parts"),
    ],
)
def test_review_names_each_anomaly_and_passes_typical_scan(reviewer, scan, mask, spacing, reason):
    review = reviewer.review(measure_phantom(scan, mask, spacing), None)
    assert (reason in " ".join(review.reasons)) if reason else not review.reasons
    assert (review.risk >= 1) == bool(reason)


@pytest.mark.parametrize("scan", [SCAN[:2], (MASK > 0) * 50, (MASK > 0) * 50 + 100])
def test_review_does_not_flag_homogeneous_structure_as_noise(scan):
    reviewer = Reviewer(Profile(channels=[Summary()], rescaled=[True]), ["T2"], NAMES)
    assert not reviewer.review(measure_phantom(scan, np.zeros(scan.shape, np.uint8)), None).reasons


def test_review_risk_increases_as_agreement_decreases(reviewer):
    reviews = []
    for probability in (0.99, 0.8, 0.52):
        ensemble_votes = EnsembleVotes({frozenset([1]): 0}, has_regions=True)
        ensemble_votes.add_probabilities(np.full((1, 1, 2, 2), probability))
        reviews.append(reviewer.review(measure_phantom(SCAN, MASK), ensemble_votes))
    assert reviews[0].risk < reviews[1].risk < reviews[2].risk
    unsure = "The model is unsure of the left kidney: its agreement is only 0.52."
    assert [review.reasons for review in reviews] == [[], [], [unsure]]


def test_measure_case_on_large_mask_counts_volume_and_components():
    mask = np.zeros((100, 200, 200), np.uint8)
    mask[2:98, 5:90, 5:195], mask[2:98, 110:195, 5:195], mask[50, 100, 100] = 1, 1, 2
    case = measure_phantom(mask * np.int16(7), mask, (1, 1, 1))
    assert case.labels["1"].values == {"volume_ml": pytest.approx(3100.8), "parts": 2}
    assert case.labels["2"].values == {"volume_ml": 0.001, "parts": 1}
    assert case.channels[0].values["foreground"] == 7


def test_review_table_lists_all_runs_by_descending_risk(model, tmp_path, capsys):
    scans, out = save_scans(tmp_path / "scans", a=SCAN, z=NOISE), tmp_path / "out"
    command = ["predict", "-m", str(model), "-f", "0", "-o", str(out), "-i"]
    assert main([*command, str(scans)]) == 0
    stdout = capsys.readouterr().out
    assert "z: CHECK. The values of the scan look like noise" in stdout
    assert "a: CHECK" not in stdout
    first = read_review_rows(out)
    assert [(row["case"], row["check"]) for row in first] == [("z", "yes"), ("a", "no")]
    assert float(first[1]["agreement"]) > float(first[0]["agreement"])
    (out / "review.csv").unlink()
    main([*command, str(scans)])
    assert read_review_rows(out) == first
    assert "z: CHECK" in capsys.readouterr().out
    more = save_scans(tmp_path / "more", **{"=inverted": 400 - SCAN, "broken": SCAN})
    (more / "broken.nii.gz").write_bytes((more / "broken.nii.gz").read_bytes()[:500])
    main([*command, str(more)])
    assert [row["case"] for row in read_review_rows(out)] == ["broken", "z", "'=inverted", "a"]
    assert "truncated" in read_review_rows(out)[0]["reasons"]


def test_review_table_preserves_user_edits_and_results_of_earlier_releases(model, tmp_path):
    scans, out = save_scans(tmp_path / "scans", a=SCAN, review=SCAN), tmp_path / "out"
    predict(model, scans, out, ONE_FOLD)
    (out / "review.csv").write_text("a,looked at by me")
    record = json.loads((path := out / ".sunetpp" / "review.json").read_text())
    del record["review"]
    path.write_text(json.dumps(record))
    for _ in range(2):
        assert {result.status for result in predict(model, scans, out, ONE_FOLD)} == {"skipped"}
    assert [path.read_text() for path in out.glob("review.edited*")] == ["a,looked at by me"]
    assert [(row["case"], row["check"]) for row in read_review_rows(out)] == [
        ("review", "unknown"),
        ("a", "no"),
    ]


@pytest.fixture
def earlier_model(model, tmp_path):
    without = shutil.ignore_patterns(profiles.PROFILE_FILE)
    return shutil.copytree(model, tmp_path / "model", ignore=without)


def test_load_training_profile_without_file_measures_only_matching_dataset(model, earlier_model):
    saved = (model / profiles.PROFILE_FILE).read_text()
    assert "case_" not in saved
    assert profiles.load_training_profile(earlier_model).to_json() == json.loads(saved)
    assert json.loads(saved)["labels"]["1"]["ranges"]["volume_ml"] == [0.432, 0.432]
    fingerprint = earlier_model / "dataset_fingerprint.json"
    other = json.loads(fingerprint.read_text()) | {"shapes_after_crop": [[9, 24, 24]] * 6}
    fingerprint.write_text(json.dumps(other))
    assert profiles.load_training_profile(earlier_model).measured_cases == 0


def test_predict_without_raw_data_flags_anomalies_from_nnunet_statistics(
    earlier_model, tmp_path, monkeypatch
):
    monkeypatch.delenv("nnUNet_raw")
    (summary := earlier_model / "fold_0" / "validation" / "summary.json").parent.mkdir()
    summary.write_text(json.dumps({"metric_per_case": [{"metrics": {"1": {"n_ref": 144}}}] * 5}))
    scans = save_scans(tmp_path / "scans", good=SCAN, noise=NOISE, other=SCAN * 9, part=SCAN[:2])
    results = predict(earlier_model, scans, tmp_path / "out", ONE_FOLD)
    good, noise, other, part = (" ".join(result.warnings) for result in results)
    assert (good, "noise" in noise, "another sequence" in other) == ("", True, True)
    assert "field of view" in part
    assert "No kidney_left was found" in part


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "newer release"), ({"grid": [1]}, "damaged")]
)
def test_from_json_rejects_newer_or_corrupt_profile(reviewer, tmp_path, change, message):
    stored = json.loads(json.dumps(reviewer.profile.to_json()))
    assert Profile.from_json(stored, tmp_path) == reviewer.profile
    with pytest.raises(SunetppError, match=message):
        Profile.from_json(stored | change, tmp_path)


def test_review_package_imports_neither_torch_nor_nnunet():
    program = (
        "import sys; from nnunet_sunetpp.inference.review import sources, table; "
        "sys.exit(bool({'torch', 'nnunetv2'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.real_data
@pytest.mark.slow
def test_review_flags_real_scans_of_other_anatomy_but_not_unseen_livers(real_data):
    raw, names = real_data / "raw", {(1,): "liver", (2,): "tumour"}
    files = Dataset(*[raw / "Dataset020_LiverTumours"] * 3).list_training_files().values()
    livers = [profiles.measure_files(case, list(names)) for case in files]
    profile = Profile.from_cases(livers[5:])
    profile.rescaled, profile.labels = [True], {}
    reviewer = Reviewer(profile, ["grey"], names)
    assert not [reason for case in livers[:5] for reason in reviewer.review(case, None).reasons]
    others = [read_volume(min(raw.glob(f"Dataset0{n}*/imagesTr/*")), []) for n in ("04", "10")]
    for directory in (
        "liver-mri/t2_image",
        "liver-mri/adc_image",
        "sarcoma/STS_002/CT/dicom/image",
    ):
        channels = Options().resolve_channels(["grey"])
        others += read_single_scan([real_data / "dicom" / directory], channels, False).channels
    for other in others:
        case = reviewer.measure([other], np.zeros(other.array.shape, np.uint8))
        assert "body part" in " ".join(reviewer.review(case, None).reasons)


def test_predict_checks_the_unit_by_the_normalisation_of_its_own_configuration(model, tmp_path):
    directory = shutil.copytree(model, tmp_path / "model")
    plans = json.loads((directory / "plans.json").read_text())
    configuration = plans["configurations"]["2d"]
    plans["configurations"] = {
        "first": configuration,
        "2d": configuration | {"normalization_schemes": ["CTNormalization"]},
    }
    (directory / "plans.json").write_text(json.dumps(plans))
    assert json.loads((directory / profiles.PROFILE_FILE).read_text())["rescaled"] == [True]
    scans = save_scans(tmp_path / "scans", scaled=SCAN * 4)
    for index, models in enumerate([directory, [model, directory], model]):
        (result,) = predict(models, scans, tmp_path / f"out_{index}", ONE_FOLD)
        assert ("another unit" in " ".join(result.warnings)) == (models != model)


@pytest.mark.parametrize("dummy_mm", [999, 999 * 0.9])
def test_predict_measures_a_slice_with_the_dummy_spacing_as_1_mm_thick(model, tmp_path, dummy_mm):
    for name, slice_mm in (("dummy", dummy_mm), ("unit", 1)):
        image = sources.make_itk_image(SCAN[3:4], spacing=(0.9, 0.9, slice_mm))
        sources.save_itk_image(image, tmp_path / "scans" / f"{name}.nii.gz")
    options = Options(folds=[0], findings=True)
    dummy, unit = predict(model, tmp_path / "scans", tmp_path / "out", options)
    assert dummy.warnings == unit.warnings
    tables = [result.files[1].read_text() for result in (dummy, unit)]
    assert tables[0] == tables[1]
    assert "kidney_left" in tables[0]
    options = Options(folds=[0], min_volume_ml=1)
    dummy, _ = predict(model, tmp_path / "scans", tmp_path / "filtered", options)
    assert not sources.read_lps_voxels(dummy.files[0]).any()


def test_from_json_drops_the_ranges_that_hold_the_dummy_spacing(reviewer, tmp_path):
    stored = reviewer.profile.to_json()
    stored["grid"]["ranges"] |= {"slice_mm": [999, 999], "longest_side_mm": [999, 999]}
    profile = Profile.from_json(stored, tmp_path)
    assert list(profile.grid.ranges) == ["pixel_mm"]
    assert list(profile.labels["1"].ranges) == ["parts"]
