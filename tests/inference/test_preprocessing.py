"""The engine's NumPy steps, each compared with the equivalent nnU-Net function."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference import sliding_window_prediction as nnunet_window
from nnunetv2.postprocessing.remove_connected_components import (
    remove_all_but_largest_component_from_segmentation as nnunet_rule,
)
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_sunetpp.imaging.geometry import Grid, Volume
from nnunet_sunetpp.inference.engine import normalization
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.postprocessing import Postprocessing
from nnunet_sunetpp.inference.engine.preprocessing import preprocess
from nnunet_sunetpp.inference.engine.resampling import ResamplingReader, find_separate_axis
from nnunet_sunetpp.inference.engine.runtime import Runtime
from nnunet_sunetpp.inference.engine.tiling import SlidingWindow, split_into_tiles
from nnunet_sunetpp.inference.options import Options
from nnunet_sunetpp.storage.packed import LargestComponentRule, StoredPostprocessing
from nnunet_sunetpp.storage.processing import Processing, Resampling

SHAPES = st.lists(st.integers(1, 14), min_size=3, max_size=3)
SPACINGS = st.lists(st.sampled_from([1.0, 1.2, 5.0]), min_size=3, max_size=3)


@pytest.mark.parametrize("order", [0, 1, 3])
@given(SHAPES, SHAPES, SPACINGS, SPACINGS, st.sampled_from([None, False, True]), st.booleans())
def test_resampling_reader_matches_nnunet(
    order, source_shape, target_shape, source_spacing, target_spacing, forced, linear_z
):
    # More than one band of weights
    source_shape[2], target_shape[2] = 7 * source_shape[2], 11 * target_shape[2]
    volume = np.random.default_rng(0).normal(size=source_shape).astype(np.float32)
    resampling = Resampling("", order, int(linear_z), forced)
    expected = resample_data_or_seg_to_shape(
        volume[None],
        target_shape,
        source_spacing,
        target_spacing,
        False,
        order,
        resampling.order_z,
        forced,
    )
    resized = ResamplingReader(
        normalization.make_slab_reader(volume),
        source_shape,
        target_shape,
        resampling,
        find_separate_axis(resampling, source_spacing, target_spacing),
    )
    slabs = [
        resized(start, min(start + 3, target_shape[0])) for start in range(0, target_shape[0], 3)
    ]
    np.testing.assert_allclose(np.concatenate(slabs), expected[0], atol=1e-4)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("scheme", ["ZScore", "CT", "No", "RescaleTo01", "ClippedZScoreCT"])
def test_lazy_preprocess_matches_nnunet_for_each_scheme(scheme, masked, monkeypatch):
    monkeypatch.setattr(normalization, "_STATISTICS_SLAB_VOXELS", 900)
    image = np.zeros((2, 12, 44, 13), np.int16)
    image[:, 1:, 2:-1, 3:] = np.random.default_rng(0).normal(100, 40, (2, 11, 41, 10))
    image[:, 4:6, 5:8, 5:8] = image[:, :4, :9, :6] = 0  # A hole, and a corner outside the mask
    statistics = {"mean": 90.0, "std": 30.0, "percentile_00_5": 20.0, "percentile_99_5": 150.0}
    plans = {
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [1, 0, 2],
        "original_median_spacing_after_transp": [2, 1, 1],
        "foreground_intensity_properties_per_channel": dict.fromkeys("01", statistics),
    }
    entry = {"patch_size": [8, 8], "spacing": [0.8, 1.3], "architecture": {}}
    entry |= {"preprocessor_name": "DefaultPreprocessor", "use_mask_for_norm": [masked, False]}
    entry["normalization_schemes"] = [f"{scheme}Normalization"] * 2
    for role, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        entry[f"resampling_fn_{role}"] = "resample_data_or_seg_to_shape"
        entry[f"resampling_fn_{role}_kwargs"] = {"is_seg": role == "seg", "order": order}
    expected, _, properties = DefaultPreprocessor(False).run_case_npy(
        image, None, {"spacing": [1, 2, 1]}, PlansManager(plans), ConfigurationManager(entry), {}
    )
    actual = preprocess(image, {"spacing": [1, 2, 1]}, Processing.from_plans(plans, entry), 0)
    assert actual.properties == properties
    assert actual.image.shape == expected.shape
    for slices in ([0, 1], [[16, 17], [18, 19]], [40], [3, 2]):
        index = (slice(None), np.array(slices))
        np.testing.assert_allclose(actual.image[index], expected[index], 1e-5, 1e-4)


@given(st.integers(1, 200), st.integers(1, 200), st.integers(4, 40), st.integers(4, 40))
def test_tile_positions_and_weights_match_nnunet(rows, columns, height, width):
    padded, _, tiles = split_into_tiles(np.zeros((1, 1, rows, columns)), (height, width), np)
    steps = nnunet_window.compute_steps_for_sliding_window(padded.shape[2:], (height, width), 0.5)
    assert [(y.start, x.start) for _, y, x in tiles] == [(y, x) for y in steps[0] for x in steps[1]]
    expected = nnunet_window.compute_gaussian((height, width), dtype=torch.float32, device="cpu")
    weights = SlidingWindow([], (height, width), (), Runtime())._tile_weight
    np.testing.assert_allclose(weights, expected, 1e-6)


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ({"a": 1, "b": 2, "ignore": 3}, None),
        ({"whole": [1, 2, 3], "core": [2, 3], "c": 3}, [1, 2, 3]),
    ],
)
def test_labels_match_nnunet_label_manager(names, order):
    named = {"background": 0} | names
    labels, reference = (
        Labels({"labels": named, "regions_class_order": order}),
        LabelManager(named, order),
    )
    same = ["has_regions", "all_labels", "ignore_label", "num_segmentation_heads"]
    for name in (*same, "foreground_regions" if order else "foreground_labels"):
        assert getattr(labels, name) == getattr(reference, name)
    with_ties = np.random.default_rng(0).random((3, 4, 5, 6)).round(1)
    actual, expected = (
        manager.convert_probabilities_to_segmentation(with_ties) for manager in (labels, reference)
    )
    assert np.array_equal(actual, expected)


@given(st.integers(0, 99), st.sampled_from([[1], [2], [1, 2], [3]]))
def test_postprocessing_largest_component_rule_matches_nnunet(seed, values):
    labels = np.random.default_rng(seed).choice(3, (6, 7, 8), p=[0.88, 0.06, 0.06]).astype(np.uint8)
    postprocessor = Postprocessing(
        Options(), [], StoredPostprocessing([LargestComponentRule(values)])
    )
    actual = postprocessor(Volume(labels.copy(), Grid((8, 7, 6), np.zeros(3), np.eye(3)))).array
    assert np.array_equal(actual, nnunet_rule(labels, values))
