"""The modality check, for a channel whose name does not give the modality."""

import json
import shutil

import numpy as np
import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.modality import has_hounsfield_units, is_ct
from nnunet_sunetpp.inference.ensemble import Ensemble
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.predict import predict
from nnunet_sunetpp.inference.predict.scans import read_single_scan
from tests import datasets
from tests.dataset_conversion import sources
from tests.dataset_conversion.test_pet import make_pet_attributes
from tests.inference.phantom import make_phantom

KEYS = ("min", "percentile_00_5", "percentile_99_5", "max", "std")
NOT_CT = {"ct": "not Hounsfield units", "ct_series": "the series is CT"}
CT = {"mr": "lacks the air and fat", "mr_series": "the series is MR"}
UNCHECKED = dict.fromkeys([*CT, *NOT_CT], "modality was not checked")


def test_is_ct_is_false_for_standardised_mri():
    noise = np.random.default_rng(0).normal(size=(9, 9, 9))
    assert [has_hounsfield_units(noise * scale) for scale in (1, 50)] == [False, None]
    assert [is_ct(noise), is_ct(noise, "venous_CT"), is_ct(noise - 1000)] == [False, True, True]


@pytest.mark.parametrize(
    ("statistics", "recorded", "expected"),
    [
        ((-983, -17, 201, 1420, 38), "", CT),
        ((7, 48, 250, 255, 37), "", NOT_CT),
        ((0, 372, 1393, 2672, 185), "", NOT_CT),
        ((-2.5, -1, 3, 6, 0.8), "", NOT_CT),
        ((180, 187, 213, 221, 5), "", UNCHECKED),
        ((180, 187, 213, 221, 5), "CT", CT),
    ],
)
def test_predict_checks_modality_of_unnamed_channel_by_training_intensities(
    model, tmp_path, statistics, recorded, expected
):
    grey = shutil.copytree(model, tmp_path / "grey")
    stored = {"0": dict(zip(KEYS, statistics, strict=True))}
    for name, changes in (
        ("dataset", {"channel_names": {"0": "grey"}, "sunetpp": {"modality": recorded}}),
        ("plans", {"foreground_intensity_properties_per_channel": stored}),
    ):
        path = grey / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    mr = make_phantom(depth=4, first=0)[0]
    ct = sources.make_image_like(
        np.where(sources.read_lps_voxels(mr) < 150, -1000, 40).astype(np.int16), mr
    )
    for name, image in (("mr", mr), ("ct", ct)):
        sources.save_itk_image(image, tmp_path / "in" / f"{name}.nii")
        series = sources.make_dicom_slices(image, Modality=name.upper())
        sources.save_dicom(series, tmp_path / "in" / f"{name}_series")
    results = predict(grey, tmp_path / "in", tmp_path / "out", Options(folds=[0], mirroring=False))
    assert len(results) == 4
    for result in results:
        is_refused = result.case in expected and expected is not UNCHECKED
        assert result.status == ("failed" if is_refused else "predicted")
        assert expected.get(result.case, "") in " ".join(result.remarks)
        assert bool(result.remarks) == (result.case in expected)


def copy_model(model, directory, channel_name, statistics):
    """A copy that claims other training data, which it normalises on a fixed scale."""
    shutil.copytree(model, directory, ignore=shutil.ignore_patterns("training_profile.json"))
    intensities = dict(zip(KEYS, statistics, strict=True))
    intensities |= dict.fromkeys(("mean", "median"), np.mean(statistics[1:3]))
    dataset_json, plans = (
        datasets.read_json(directory / f"{n}.json") for n in ("dataset", "plans")
    )
    dataset_json["channel_names"] = {"0": channel_name}
    plans["foreground_intensity_properties_per_channel"] = {"0": intensities}
    plans["configurations"]["2d"]["normalization_schemes"] = ["CTNormalization"]
    for name, content in (("dataset", dataset_json), ("plans", plans)):
        (directory / f"{name}.json").write_text(json.dumps(content))
    return Ensemble([directory], Options(folds=[0], mirroring=False))


def prepare_scan(ensemble, path):
    scan = read_single_scan([path], ensemble.channels, False)
    ensemble.prepare(scan)
    return scan.channels[0].array


SUV_STATISTICS, BQML_STATISTICS = (0.2, 0.9, 14, 40, 4), (200, 900, 14e3, 40e3, 4e3)


@pytest.mark.parametrize(
    ("channel_name", "statistics", "units", "expected_factor"),
    [
        ("SUV", SUV_STATISTICS, "BQML", 1e-3),
        ("CT", SUV_STATISTICS, "BQML", 1e-3),
        ("PET", SUV_STATISTICS, "GML", 1),
        ("SUV", BQML_STATISTICS, "BQML", 1),
        ("PET", BQML_STATISTICS, "GML", 1e3),
    ],
)
def test_read_single_scan_converts_pet_series_to_training_unit(
    model, tmp_path, channel_name, statistics, units, expected_factor
):
    ensemble = copy_model(model, tmp_path / "model", channel_name, statistics)
    image = sources.make_random_scan()
    sources.save_dicom(
        sources.make_dicom_slices(image, **make_pet_attributes(Units=units)), tmp_path / "pet"
    )
    expected = sources.read_lps_voxels(image) * expected_factor
    np.testing.assert_allclose(prepare_scan(ensemble, tmp_path / "pet"), expected, rtol=1e-5)


def test_prepare_with_pet_channel_named_ct_accepts_only_suv_files(model, tmp_path):
    ensemble = copy_model(model, tmp_path / "model", "CT", SUV_STATISTICS)
    suv = np.random.default_rng(0).uniform(0, 9, sources.SHAPE)
    prepare_scan(
        ensemble, sources.save_itk_image(sources.make_itk_image(suv), tmp_path / "suv.nii")
    )
    for array, expected in ((suv * 2000, "Bq/ml"), (np.where(suv < 4, -1000.0, 40), "as a CT")):
        with pytest.raises(SunetppError, match=expected):
            prepare_scan(
                ensemble,
                sources.save_itk_image(sources.make_itk_image(array), tmp_path / "other.nii"),
            )


def test_prepare_with_mri_channel_named_ct_accepts_mri(model, tmp_path):
    renamed = shutil.copytree(model, tmp_path / "model")
    dataset_json = datasets.read_json(renamed / "dataset.json") | {"channel_names": {"0": "CT"}}
    (renamed / "dataset.json").write_text(json.dumps(dataset_json))
    path = sources.save_itk_image(make_phantom(depth=4, first=0)[0], tmp_path / "mr.nii")
    assert prepare_scan(Ensemble([renamed], Options(folds=[0])), path).any()
