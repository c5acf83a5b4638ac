"""The agreement between folds and mirrors, against Dice scores of their whole masks."""

import itertools

import numpy as np
import pytest
import torch

from nnunet_sunetpp.inference.engine.tiling import SlidingWindow
from nnunet_sunetpp.inference.engine.torch_runtime import TorchRuntime
from nnunet_sunetpp.inference.review.agreement import EnsembleVotes, get_sample_index

ONE = frozenset([1])


@pytest.mark.parametrize("edge", range(3, 12))
def test_get_sample_index_is_symmetric_under_mirroring(edge):
    indices = np.arange(edge)
    assert list(indices[get_sample_index([edge])]) == list(
        indices[::-1][get_sample_index([edge])][::-1]
    )


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("batch_size", [3, 64])
def test_compute_pairwise_dice_equals_pooled_dice_over_folds_and_mirrors(regions, batch_size):
    torch.manual_seed(0)
    folds = [torch.nn.Conv2d(1, 2, 3, padding=1) for _ in range(2)]
    slices = torch.randn(2, 1, 20, 16)
    window = SlidingWindow(folds, (20, 16), (0, 1), TorchRuntime(torch.device("cpu")))
    window.batch_size = batch_size
    window(slices, ensemble_votes := EnsembleVotes({ONE: 1}, regions))
    logits = [net(slices.flip(axes)).flip(axes) for net in folds for axes in window.flips]
    masks = [
        (output[:, 1] > (0 if regions else output[:, 0]))[get_sample_index((20, 16))]
        for output in logits
    ]
    pairs = list(itertools.combinations(masks, 2))
    dice = sum(2 * (a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)
    assert 0.1 < dice < 0.9
    assert ensemble_votes.compute_pairwise_dice() == {ONE: pytest.approx(float(dice))}


def test_ensemble_votes_with_one_voter_has_only_expected_dice():
    ensemble_votes = EnsembleVotes({ONE: 1, frozenset([2]): 2}, has_regions=False)
    ensemble_votes.add_votes(np.ones((1, 3, 4, 4), int), voters=1)
    ensemble_votes.add_probabilities(np.array([0.19, 0.8, 0.01]).reshape(3, 1, 1, 1))
    assert ensemble_votes.compute_pairwise_dice() == {}
    assert ensemble_votes.compute_expected_dice() == {ONE: pytest.approx(0.8)}
