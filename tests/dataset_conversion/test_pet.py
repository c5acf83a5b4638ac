"""PET series are converted to body-weight SUV, or refused. All data is synthetic."""

import json

import numpy as np
import pytest

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.cohorts import Cohort
from nnunet_sunetpp.storage.dataset import Dataset
from tests.dataset_conversion import sources

# After one half-life, 140 MBq in 70 kg give 1000 Bq/ml for an SUV of 1.
HALF_LIFE_S = 3600
SCAN = sources.make_random_scan()
LESION = {"cyst": sources.make_box_contours(np.s_[2:5, 4:9, 6:13])}


def make_pet_attributes(**overrides):
    """An override of ``None`` removes that attribute."""
    injection = {
        "RadionuclideTotalDose": 140e6,
        "RadionuclideHalfLife": HALF_LIFE_S,
        "RadiopharmaceuticalStartTime": "090000",
    }
    attributes = {"Modality": "PT", "Units": "BQML", "DecayCorrection": "START"}
    attributes |= {"SeriesDate": "20200302", "SeriesTime": "100000", "PatientWeight": 70}
    attributes |= {"AcquisitionDate": "20200302", "AcquisitionTime": "100500"}
    for keyword, value in overrides.items():
        target = injection if keyword.startswith("Radio") else attributes
        target[keyword] = value
        if value is None:
            del target[keyword]
    return attributes | {
        "RadiopharmaceuticalInformationSequence": [sources.make_dicom_item(**injection)]
    }


def write_pet_patient(directory, **overrides):
    return sources.write_dicom_patient(directory, LESION, SCAN, **make_pet_attributes(**overrides))


def assert_scaled(path, factors):
    np.testing.assert_allclose(
        sources.read_lps_voxels(path), sources.read_lps_voxels(SCAN) * factors, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("overrides", "expected_factor"),
    [
        ({}, 1e-3),
        ({"RescaleSlope": 4}, 4e-3),
        ({"DecayCorrection": "ADMIN", "RadiopharmaceuticalStartTime": None}, 5e-4),
        ({"DecayCorrection": "NONE", "AcquisitionTime": "110000"}, 2e-3),
        ({"RadiopharmaceuticalStartTime": "233000", "SeriesTime": "003000"}, 1e-3),
        ({"RadiopharmaceuticalStartDateTime": "20200302080000.00"}, 2e-3),
        ({"RadiopharmaceuticalStartDateTime": "20200302"}, 1e-3),
        (
            {
                "RadiopharmaceuticalStartDateTime": "20200302080000+0000",
                "TimezoneOffsetFromUTC": "+0100",
            },
            1e-3,
        ),
        (
            {
                "RadiopharmaceuticalStartDateTime": "20200228100000",
                "RadionuclideHalfLife": 72 * 3600,
            },
            1e-3,
        ),
        ({"SeriesDate": None, "AcquisitionDate": None}, 1e-3),
        ({"SeriesTime": "150000", "AcquisitionTime": "100000"}, 1e-3),
        (
            {"SeriesTime": "150000", "FrameReferenceTime": 301_000, "ActualFrameDuration": 2000},
            1e-3,
        ),
        ({"RadiopharmaceuticalStartTime": "100036"}, 5e-4 * 2**-0.01),
        ({"Units": "GML", "PatientWeight": None}, 1),
    ],
)
def test_convert_with_pet_series_writes_suv(patient, converted, overrides, expected_factor):
    write_pet_patient(patient, **overrides)
    assert_scaled(converted().image, expected_factor)


def test_convert_without_decay_correction_corrects_each_slice(patient, converted):
    series = write_pet_patient(patient, DecayCorrection="NONE")
    for index, dataset in enumerate(series):
        dataset.AcquisitionTime = "100000" if index < 3 else "110000"
    sources.save_dicom(series, patient / "series")
    assert_scaled(converted().image, np.reshape([1e-3] * 3 + [2e-3] * 5, (-1, 1, 1)))


def test_convert_with_philips_counts_applies_the_suv_scale_factor(patient, converted):
    series = write_pet_patient(patient, Units="CNTS")
    for dataset in series:
        block = dataset.private_block(0x7053, "Philips PET Private Group", create=True)
        block.add_new(0x00, "DS", "0.002")
    sources.save_dicom(series, patient / "series")
    assert_scaled(converted().image, 0.002)


@pytest.mark.parametrize(
    ("overrides", "expected_tag"),
    [
        ({"PatientWeight": None}, "PatientWeight"),
        ({"PatientWeight": 0}, "PatientWeight"),
        ({"PatientWeight": 70_000}, "PatientWeight"),
        ({"RadionuclideTotalDose": 140}, "RadionuclideTotalDose"),
        ({"RadionuclideHalfLife": None}, "RadionuclideHalfLife"),
        ({"RadiopharmaceuticalStartTime": None}, "RadiopharmaceuticalStartTime"),
        ({"RadiopharmaceuticalStartTime": "120000"}, "RadiopharmaceuticalStartTime"),
        ({"RadiopharmaceuticalStartDateTime": "20190302090000"}, "StartDateTime"),
        ({"RadionuclideHalfLife": 72 * 3600}, "RadiopharmaceuticalStartDateTime"),
        ({"SeriesTime": None, "AcquisitionTime": None}, "SeriesTime"),
        ({"DecayCorrection": None}, "DecayCorrection"),
        ({"Units": "CNTS"}, "Units"),
        ({"Units": None}, "Units"),
        ({"Units": "GML", "SUVType": "LBM"}, "SUVType"),
        ({"CorrectedImage": ["DECY", "NORM"]}, "CorrectedImage"),
    ],
)
def test_convert_with_unusable_pet_tags_names_the_tag(patient, refusal, overrides, expected_tag):
    write_pet_patient(patient, **overrides)
    assert expected_tag in refusal()


def test_convert_with_pet_series_records_modality_and_unit(patient, converted):
    write_pet_patient(patient)
    dataset_json = json.loads((converted().conversion.folder / "dataset.json").read_text())
    recorded = dataset_json["sunetpp"]
    assert (dataset_json["channel_names"], recorded["modality"]) == ({"0": "PET"}, "PET")
    assert (recorded["channel_modalities"], recorded["pet_units"]) == (["PET"], ["SUV"])


def test_convert_with_volume_file_named_suv_records_pet(patient, converted):
    sources.write_volume_patient(patient)
    (patient / "image.nii.gz").rename(patient / "SUV.nii.gz")
    assert converted().conversion.channel_names == ["PET"]


def test_cohort_read_with_suv_for_dataset_in_stored_units_raises(patient, converted):
    write_pet_patient(patient)
    stored, suv = converted(keep_pet_units=True), converted()
    assert_scaled(stored.image, 1)
    dataset = Dataset.from_name(stored.conversion.folder.name)
    Cohort.read("same", stored.conversion.folder, dataset)
    with pytest.raises(SunetppError, match="--keep-pet-units"):
        Cohort.read("other", suv.conversion.folder, dataset)
