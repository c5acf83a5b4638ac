"""With many labels, memory must not grow with the length of the scan."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from nnunet_sunetpp import predict
from nnunet_sunetpp.inference.engine import onnx_runtime, runner, tiling
from nnunet_sunetpp.inference.engine.runtime import Runtime
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.storage.packed import (
    Manifest,
    Member,
    StoredPostprocessing,
    get_graph_name,
    write_packed,
)
from nnunet_sunetpp.storage.processing import Processing, Resampling
from tests.dataset_conversion import sources
from tests.markers import mark_slow

CLASS_COUNT, SHAPE = 41, (160, 24, 24)
VOLUME_BYTES = 4 * CLASS_COUNT * np.prod(SHAPE)
LINEAR = Resampling("resample_data_or_seg_to_shape", 1, 0, None)
PROCESSING = Processing(
    *("SimpleITKIO", [0, 1, 2], [1, 1, 1], [1, 1], [16, 16], 1, "DefaultPreprocessor", [], []),
    *(["NoNormalization"], [False], [{}], replace(LINEAR, order=0), LINEAR),
)
PROFILE = {"format": 1, "measured_cases": 0, "channels": [], "labels": {}, "rescaled": []}
PROFILE["grid"] = {"ranges": {}, "patterns": {}}


def classify_by_intensity(tiles):
    """A network whose logits peak at the class that equals the voxel's value."""
    classes = np.arange(CLASS_COUNT, dtype=np.float32).reshape(-1, *[1] * (tiles.ndim - 2))
    return -4 * np.abs(tiles - classes)


@pytest.fixture
def write_model(tmp_path, monkeypatch):
    """Return a function that writes a packed model, which runs ``classify_by_intensity``."""

    def load_runner(model, mirroring):
        labels = onnx_runtime.Labels(model.dataset_json)
        return runner.ModelRunner(model.processing, labels, [classify_by_intensity], (), Runtime())

    def write(*changes):
        names = {"background": 0} | {f"organ_{k}": k for k in range(1, CLASS_COUNT)}
        dataset_json = {"channel_names": {"0": "grey"}, "labels": names, "file_ending": ".nii.gz"}
        members = [
            Member("", ["0"], [], [code], replace(PROCESSING, **fields), dataset_json, PROFILE, {})
            for code, fields in changes
        ]
        (graph := tmp_path / "graph").touch()
        graphs = {get_graph_name(index, "0"): graph for index in range(len(members))}
        manifest = Manifest(members, StoredPostprocessing(), "float32", {})
        write_packed(tmp_path / "organs.sunetpp", manifest, graphs)
        return tmp_path / "organs.sunetpp"

    monkeypatch.setattr(onnx_runtime, "load_runner", load_runner)
    monkeypatch.setattr(tiling, "MAX_BLOCK_VALUES", 2**16)
    return write


@pytest.mark.parametrize(
    ("members", "probabilities"),
    [
        ([("LPS", {})], False),
        ([("SRA", {"transpose_forward": [2, 0, 1]})], True),
        *mark_slow(
            ([("RAI", {"patch_size": [6, 16, 16], "spacing": [1 / 3, 1, 1]})], False),
            ([("LPS", {}), ("RIA", {"transpose_forward": [1, 0, 2]})], True),
        ),
    ],
    ids=["2d", "probabilities", "3d", "ensemble"],
)
def test_predict_with_many_labels_allocates_less_than_probability_volume(
    write_model, tmp_path, members, probabilities
):
    expected = np.ones(SHAPE, np.int16)
    expected[:, 3:15, 5:9] = 1 + np.arange(SHAPE[0])[:, None, None] // 4
    expected[:2] = expected[:, -1] = 0  # Cropped before the network
    scan = sources.save_itk_image(
        sources.make_itk_image(expected, (1, 1, 1)), tmp_path / "in" / "a.nii"
    )
    model, options = write_model(*members), Options(probabilities=probabilities)
    tracemalloc.start()
    try:
        (result,) = predict(model, scan, tmp_path / "out", options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(sources.read_lps_voxels(result.files[0]), expected)
    assert peak_bytes < 0.8 * VOLUME_BYTES
    if probabilities:
        odds = np.exp(classify_by_intensity(expected[None, None].astype(np.float32))[0])
        reference = odds[7] / odds.sum(0) * (expected > 0)
        np.testing.assert_allclose(sources.read_lps_voxels(result.files[7]), reference, atol=2e-5)
