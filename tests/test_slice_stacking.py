"""The stacking rule, and the network's input in training, validation and prediction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.modules.module import register_module_forward_pre_hook

from nnunet_sunetpp.networks.fast.folding import FoldedNetwork
from nnunet_sunetpp.slice_stacking import compute_neighbour_indices, stack_slices
from nnunet_sunetpp.storage import contents
from tests import datasets, running

# Worked out by hand from the paper's rule, for each depth and slice.
STACKS = {
    1: [[0, 0, 0, 0, 0]],
    2: [[0, 1, 0, 1, 1], [0, 0, 1, 0, 1]],
    6: [
        [2, 1, 0, 1, 2],
        [3, 0, 1, 2, 3],
        [0, 1, 2, 3, 4],
        [1, 2, 3, 4, 5],
        [2, 3, 4, 5, 2],
        [3, 4, 5, 4, 3],
    ],
}


def get_expected_channels(depth):
    return [[z + 1 for z in stack] + [z + 101 for z in stack] for stack in STACKS[depth]]


def record_inputs(network):
    recorded_inputs = []
    network.register_forward_pre_hook(
        lambda _, x: recorded_inputs.extend(x[0][:, :, 8, 8].tolist())
    )
    return recorded_inputs


@pytest.mark.parametrize("depth", STACKS)
def test_neighbour_indices_match_hand_computed_stacks(depth):
    assert compute_neighbour_indices(np.arange(depth), depth, 5).tolist() == STACKS[depth]


@given(depth=st.integers(1, 12), slices=st.sampled_from([1, 3, 5, 7, 9]))
def test_stack_slices_with_reversed_volume_reverses_each_stack(depth, slices):
    volume = np.arange(depth).reshape(1, depth, 1, 1)
    stacked = stack_slices(volume, slices)
    assert np.array_equal(stacked[slices // 2], volume[0])
    assert np.array_equal(stack_slices(volume[:, ::-1], slices), stacked[::-1, ::-1])


@pytest.mark.parametrize("depth", STACKS)
def test_load_batch_stacks_each_slices_neighbours(numbered, results, depth):
    run = running.build_trainer(numbered, fold="all")
    loader = run.build_validation_loader(run.get_tr_and_val_datasets()[0])
    case = f"case_{datasets.DEPTHS.index(depth)}"
    batch = loader.load_batch([(case, z) for z in range(depth)])
    assert batch["data"][:, :, 8, 8].tolist() == get_expected_channels(depth)
    assert batch["target"][0].flatten(1).any(1).tolist() == [z == 0 for z in range(depth)]


def test_training_validation_and_prediction_feed_the_network_the_same_stacks(numbered, results):
    run = running.build_trainer(
        numbered, "SUNetPPPaperTrainer", fold="all", iterations=None, batch_size=2
    )
    recorded_inputs = record_inputs(run.network)
    run.run_training()
    # Only first slices hold a label, and the paper's recipe leaves the others out.
    in_training = recorded_inputs[: len(datasets.DEPTHS)]
    first_slice_stacks = [
        get_expected_channels(min(depth, 6) if depth < 3 else 6)[0] for depth in datasets.DEPTHS
    ]
    assert sorted(in_training) == sorted(first_slice_stacks)

    recorded_inputs.clear()
    run.network._forward_pre_hooks.clear()  # It would record each batch a second time.

    def record_fused_inputs(module, inputs):
        if isinstance(module, FoldedNetwork):
            recorded_inputs.extend(inputs[0][:, :, 8, 8].tolist())

    with register_module_forward_pre_hook(record_fused_inputs):
        run.perform_actual_validation()
    assert recorded_inputs[:9] == get_expected_channels(6) + get_expected_channels(
        1
    ) + get_expected_channels(2)

    predictor = running.load_predictor(run, folds=["all"])
    recorded_inputs = record_inputs(predictor.network)
    for case in range(3):
        running.predict_mask(
            predictor, sorted(datasets.get_raw_directory(numbered).glob(f"imagesTr/case_{case}_*"))
        )
    assert recorded_inputs == get_expected_channels(6) + get_expected_channels(
        1
    ) + get_expected_channels(2)


def test_training_leaves_preprocessed_files_unchanged(organs, results, monkeypatch):
    # Otherwise the cache would be rewritten when the raw files become 2 s old.
    monkeypatch.setattr(contents, "_TIMESTAMP_RESOLUTION_NS", 0)

    def get_modification_times():
        return {
            p: p.stat().st_mtime for p in datasets.get_preprocessed_directory(organs).glob("*/*")
        }

    initial = get_modification_times()
    running.train_model(organs)  # The first run on a new data set fills the .sunetpp caches.
    before = get_modification_times()
    changed = {path for path in initial | before if initial.get(path) != before.get(path)}
    assert all(".sunetpp" in path.parts for path in changed), changed
    running.train_model(organs)
    assert get_modification_times() == before
