"""Entries of the plans that the engine does not implement go to nnU-Net, or are rejected."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nnunet_sunetpp import Predictor, SunetppError, pack
from nnunet_sunetpp.inference.loading import load_runner
from nnunet_sunetpp.storage.model import StoredModel
from nnunet_sunetpp.utils.atomic import write_json
from tests import datasets, running
from tests.dataset_conversion.sources import read_lps_voxels
from tests.inference.phantom import make_phantom
from tests.inference.test_engine import predict_probabilities

THRESHOLD = {"separate_z_anisotropy_threshold": 10}


@pytest.fixture
def edit_plans(model, tmp_path):
    """Return a function that applies ``edit(plans, configuration)`` to a copy of the model."""

    def edit_copy(edit):
        directory = shutil.copytree(model, tmp_path / "model")
        plans = datasets.read_json(directory / "plans.json")
        edit(plans, plans["configurations"]["2d"])
        write_json(directory / "plans.json", plans)
        return directory

    return edit_copy


@pytest.mark.parametrize(
    ("role", "arguments"),
    [("data", THRESHOLD), ("probabilities", THRESHOLD), ("data", {"is_seg": True, "order": 1})],
)
def test_unimplemented_resampling_argument_falls_back_to_nnunet_and_fails_pack(
    edit_plans, tmp_path, role, arguments
):
    directory = edit_plans(lambda _, entry: entry[f"resampling_fn_{role}_kwargs"].update(arguments))
    # The thick axis lies within the network's plane, so the threshold changes the interpolation.
    image, spacing = (
        read_lps_voxels(make_phantom()[0])[None, 2:4, ::4].astype(np.float32),
        [1, 4, 1],
    )
    reference = running.load_predictor(SimpleNamespace(output_folder_base=str(directory)), [0])
    _, expected = reference.predict_single_npy_array(image, {"spacing": spacing}, None, None, True)
    runner = load_runner(StoredModel.find(directory, [0]), torch.device("cpu"), "float32")
    np.testing.assert_allclose(predict_probabilities(runner, image, spacing), expected, atol=5e-3)
    with pytest.raises(SunetppError, match=next(iter(arguments))):
        pack(directory, tmp_path / "a.sunetpp")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, entry: entry["resampling_fn_data_kwargs"].update(sigma=2), "sigma"),
        (lambda plans, _: plans.update(image_reader_writer="LabIO"), "LabIO"),
        (lambda plans, _: plans.update(transpose_backward=[0, 2, 1]), "transpose_backward"),
    ],
)
def test_predictor_rejects_unsupported_plans_entry(edit_plans, edit, message):
    with pytest.raises(SunetppError, match=message):
        Predictor(edit_plans(edit))


def test_predictor_reads_the_earlier_key_of_the_intensity_statistics(edit_plans, model):
    def rename(plans, _):
        statistics = plans.pop("foreground_intensity_properties_per_channel")
        plans["foreground_intensity_properties_by_modality"] = statistics

    actual, expected = (StoredModel.find(directory) for directory in (edit_plans(rename), model))
    assert actual.processing == expected.processing


def test_predictor_keeps_the_scans_spacing_where_the_plans_have_null(edit_plans, model, tmp_path):
    directory = edit_plans(lambda _, entry: entry.update(spacing=[None, None]))
    image = make_phantom()[0]
    expected = read_lps_voxels(Predictor(model, fastest=True).predict(image))
    image.SetSpacing((0.4, 0.5, 3))
    assert np.array_equal(
        read_lps_voxels(Predictor(directory, fastest=True).predict(image)), expected
    )
    with pytest.raises(SunetppError, match="spacing"):
        pack(directory, tmp_path / "a.sunetpp")
