"""Sided labels are detected by their positions, independently of their names."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.training.laterality import find_sided_labels
from tests import datasets, running

NAME = "Dataset871_Sides"
LABELS = {"background": 0, "Niere linke": 1, "rim direito": 2}
# The centre of each ball as (z, y, x), and its radius
PAIR = ((8, 20, 10), 5), ((9, 21, 30), 4.5)


def write_and_find_sided_labels(balls, orientations=("LPS",), one_in_each=False, shift=0):
    shutil.rmtree(datasets.get_raw_directory(NAME), ignore_errors=True)
    rng, cases = np.random.default_rng(0), []
    for index in range(6):
        mask = np.zeros((18, 40, 40), np.uint8)
        for value, (centre, radius) in enumerate(balls, 1):
            offsets = np.moveaxis(np.indices(mask.shape), 0, -1) - centre - rng.uniform(-1, 1, 3)
            if not one_in_each or index % 2 == value - 1:
                mask[np.linalg.norm(offsets, axis=-1) < radius] = value
        image = rng.normal(100, 5, mask.shape).astype(np.float32) + 20 * mask
        margins = ((0, 0), (0, 0), (shift, 0))
        cases.append(([np.pad(image, margins)], np.pad(mask, margins)))
    datasets.write_dataset(NAME, cases, ["T2"], LABELS)
    for index in range(6):
        for path in datasets.get_raw_directory(NAME).glob(f"*Tr/case_{index}[._]*"):
            code = orientations[index % len(orientations)]
            sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), code), path)
    return find_sided_labels(Snapshot(Dataset.from_name(NAME)))


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"orientations": ["PIR"]},
        {"orientations": ["LPS", "RPS"]},
        {"one_in_each": True},
        {"shift": 50},
    ],
)
def test_find_sided_labels_with_mirrored_pair_returns_both(how):
    assert write_and_find_sided_labels(PAIR, **how) == ["Niere linke", "rim direito"]


@pytest.mark.parametrize(
    "balls",
    [
        (((8, 10, 20), 5), ((8, 30, 20), 5)),
        (((8, 20, 10), 8), ((8, 20, 30), 3)),
        (((8, 8, 10), 5), ((8, 32, 30), 5)),
        (((8, 20, 5), 3), ((8, 20, 13), 3)),
    ],
    ids=["front and back", "liver and spleen", "diagonal", "on one side"],
)
def test_find_sided_labels_with_asymmetric_pair_returns_empty_list(balls):
    assert write_and_find_sided_labels(balls) == []


def test_trainer_with_mirrored_pair_disables_mirroring_by_default(results):
    write_and_find_sided_labels(PAIR)
    datasets.prepare_dataset(NAME)
    assert running.build_trainer(NAME, "MFPNetTrainer").settings.mirroring is False
    assert running.build_trainer(NAME, "MFPNetTrainer", mirroring=True).settings.mirroring is True
