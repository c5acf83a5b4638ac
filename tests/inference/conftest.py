"""A small model trained to distinguish two identical organs by laterality."""

import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import SimpleITK as sitk

from tests import datasets, running
from tests.inference.phantom import LABELS, make_phantom


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Trained on files in ARS order, so that taking a scan as it is stored would fail."""
    name = "Dataset831_Sides"
    datasets.write_dataset(name, [([np.zeros((1, 1, 1))], np.zeros((1, 1, 1)))] * 6, ["T2"], LABELS)
    for index in range(6):
        files = (f"imagesTr/case_{index}_0000.nii.gz", f"labelsTr/case_{index}.nii.gz")
        image, labels = (sitk.DICOMOrient(volume, "ARS") for volume in make_phantom(index))
        labels.SetDirection(np.eye(3).ravel())  # As in many public sets
        for volume, file in zip((image, labels), files, strict=True):
            sitk.WriteImage(volume, datasets.get_raw_directory(name) / file)
    datasets.prepare_dataset(name)
    with patch.dict(os.environ, nnUNet_results=str(tmp_path_factory.mktemp("sides"))):
        network = {"width": 8, "depth": 3, "slices": 3, "batch_size": 8}
        runs = [
            running.train_model(name, fold=k, epochs=3, iterations=50, **network) for k in (0, 1)
        ]
    return Path(runs[0].output_folder_base)
