import math

import pytest
import torch
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch.nn import functional

from nnunet_sunetpp.training.objectives import (
    PatchDice,
    SigmoidMapLoss,
    WeightedCrossEntropy,
    get_pelvic_class_weights,
)

LABELS = {"background": 0, "a": 1, "b": 2}
REGIONS = {"background": 0, "whole": [1, 2], "core": 2}


def make_label_manager(labels):
    return LabelManager(labels, [1, 2] if "whole" in labels else None)


def test_sigmoid_map_loss_matches_analytic_value():
    # Every probability is 0.5, so BCE is ln 2. Dice is 2·1/(2+2) for a, and 2·0.5/(2+1) for b.
    loss = SigmoidMapLoss(make_label_manager(LABELS))(
        torch.zeros(1, 3, 1, 4), torch.tensor([[[[0, 1, 1, 2]]]])
    )
    assert loss.item() == pytest.approx(0.5 * math.log(2) + (1 - 1 / 2) + (1 - 1 / 3), abs=1e-4)


def test_weighted_cross_entropy_matches_torch():
    logits, target = torch.randn(2, 3, 5, 5), torch.randint(3, (2, 1, 5, 5))
    torch.testing.assert_close(
        WeightedCrossEntropy(make_label_manager(LABELS), (1.0, 10.0, 4.0))(logits, target),
        functional.cross_entropy(logits, target[:, 0], torch.tensor([1.0, 10.0, 4.0])),
    )


@pytest.mark.parametrize("labels", [LABELS, REGIONS])
@pytest.mark.parametrize("build", [SigmoidMapLoss, lambda m: WeightedCrossEntropy(m, (1, 3.0, 2))])
def test_loss_with_ignore_label_excludes_ignored_pixels(labels, build):
    target = torch.tensor([[[[0, 1, 2, 2, 3, 3]]]])
    annotated = target[..., :4]
    if labels is REGIONS:
        target = torch.cat([(target == 1) | (target == 2), target == 2, target == 3], dim=1)
        annotated = target[:, :2, :, :4]
    logits = torch.randn(1, make_label_manager(labels).num_segmentation_heads, 1, 6)
    with_ignore = build(make_label_manager(labels | {"ignore": 3}))
    torch.testing.assert_close(
        with_ignore(logits, target), build(make_label_manager(labels))(logits[..., :4], annotated)
    )
    assert with_ignore(logits[..., 4:], target[..., 4:]).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("names", "weights"),
    [
        (["Anal Canal", "bladder", "rectum", "femoral_head_left", "Femur_R"], (10, 4, 10, 8, 8)),
        (["Bladder", "Femur_L", "Rectum", "prostate"], (4, 8, 10, 8)),
        (["a", "b", "c", "d", "e"], (10, 4, 10, 8, 8)),
    ],
)
def test_get_pelvic_class_weights_matches_organs_by_name(names, weights):
    labels = {name: value for value, name in reversed(list(enumerate(["background", *names])))}
    assert get_pelvic_class_weights(LabelManager(labels, None)) == (1, *weights)


def make_patch_dice(patch_fraction, empty_weight):
    batch_dice = MemoryEfficientSoftDiceLoss(lambda x: x, True, do_bg=False, smooth=1e-5, ddp=False)
    return PatchDice(batch_dice, patch_fraction, empty_weight)


def make_two_class_probabilities(foreground):
    return torch.cat([1 - foreground, foreground], dim=1)


def test_patch_dice_matches_analytic_value():
    # A large lesion is found, a small one is missed, and there are 10 false pixels.
    target, predicted = torch.zeros(2, 3, 1, 10, 10)
    target[0], predicted[0], target[1, 0, 0, 0], predicted[2, 0, 0] = 1, 1, 1, 1
    pooled, by_patch, penalty = 200 / 211, (1 + 0) / 2, 10 / 20
    loss = make_patch_dice(0.4, 0.25)(make_two_class_probabilities(predicted), target)
    assert -loss.item() == pytest.approx(0.6 * pooled + 0.4 * (by_patch - 0.25 * penalty), abs=1e-5)


def test_patch_dice_handles_empty_batch_and_excludes_ignored_pixels():
    predicted, target = torch.rand(2, 1, 4, 6, requires_grad=True), torch.zeros(2, 1, 4, 6)
    loss = make_patch_dice(1, 0.25)
    loss(make_two_class_probabilities(predicted), target).backward()
    assert (predicted.grad > 0).all()
    target[0, 0, 1, 1] = target[1, 0, 1, 5] = 1
    annotated = (torch.arange(6) < 4).expand_as(target)
    torch.testing.assert_close(
        loss(make_two_class_probabilities(predicted), target, annotated),
        loss(make_two_class_probabilities(predicted)[..., :4], target[..., :4]),
    )
