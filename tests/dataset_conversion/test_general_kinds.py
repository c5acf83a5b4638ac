"""The kinds lesions and organs, which take the user's labels."""

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.errors import SunetppError
from tests import datasets

LABELS = {"nodule": ["2"], "node": ["7"]}


@pytest.fixture(autouse=True)
def ct_case_with_one_label(patient):
    patient.mkdir(parents=True)
    mask = np.zeros((4, 16, 16), np.uint8)
    mask[1:3, 4:8, 4:8] = 2
    image = np.random.default_rng(0).normal(40, 20, mask.shape).astype(np.int16)
    image[:, 10:] = -1000
    for name, array in (("image", image), ("mask", mask)):
        sitk.WriteImage(sitk.GetImageFromArray(array), patient / f"{name}.nii.gz")


@pytest.mark.parametrize("kind", ["lesions", "organs"])
def test_convert_without_labels_raises(converted, kind):
    with pytest.raises(SunetppError, match=f"{kind} has no default labels.*--label"):
        converted(kind)


def test_convert_lesions_accepts_an_absent_label_and_detects_the_modality(converted):
    result = converted("lesions", labels=LABELS)
    dataset_json = datasets.read_json(result.conversion.folder / "dataset.json")
    assert dataset_json["labels"] == {"background": 0, "nodule": 1, "node": 2}
    assert dataset_json["channel_names"] == {"0": "CT"}
    assert np.bincount(datasets.read_array(result.labels).ravel()).tolist() == [992, 32]


def test_convert_organs_with_absent_label_raises_unless_allowed(converted):
    with pytest.raises(SunetppError, match="lacks node"):
        converted("organs", labels=LABELS)
    assert converted("organs", labels=LABELS, allow_missing=["node"]).labels.exists()
