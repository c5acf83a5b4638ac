"""A model's clinical names in its predictions and its packed form."""

import json
import shutil

import numpy as np
import pytest

from nnunet_sunetpp import SunetppError, predict
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.inference.packing.model_metadata import build_member
from nnunet_sunetpp.inference.series_choice import choose_series
from nnunet_sunetpp.storage.model import StoredModel
from tests.dataset_conversion import sources
from tests.imaging.readers import read_exported_masks
from tests.inference.phantom import make_phantom


def test_predict_after_editing_structures_requires_overwrite_and_uses_them(model, tmp_path):
    model, scan, output = shutil.copytree(model, tmp_path / "m"), tmp_path / "P1", tmp_path / "out"
    sources.save_dicom(sources.make_dicom_slices(make_phantom()[0]), scan)
    options = {"formats": ["nifti", "rtstruct"], "folds": [0], "mirroring": False}
    predict(model, scan, output, Options(**options))
    structures = {"kidney_left": {"name": "Kidney_L", "type": "ORGAN"}}
    dataset_json = json.loads((model / "dataset.json").read_text()) | {"structures": structures}
    (model / "dataset.json").write_text(json.dumps(dataset_json))
    with pytest.raises(SunetppError, match="--overwrite"):
        predict(model, scan, output, Options(**options))
    predict(model, scan, output, Options(**options, overwrite=True))
    masks = read_exported_masks(output / "P1.rtstruct.dcm", choose_series(scan, [])[0])
    expected = sources.read_lps_voxels(output / "P1.nii.gz") == 1
    np.testing.assert_array_equal(masks["Kidney_L"], expected)
    assert json.loads((output / "dataset.json").read_text())["structures"] == structures
    assert build_member(StoredModel.find(model), None).dataset_json["structures"] == structures
