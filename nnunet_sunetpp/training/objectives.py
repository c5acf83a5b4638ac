"""The training objective and our losses, for labels or regions, with or without an ignore label."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss, get_tp_fp_fn_tn
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.precision import autocast_to
from nnunet_sunetpp.training.marginal import marginalize_outputs
from nnunet_sunetpp.training.sampling import Batch
from nnunet_sunetpp.training.state import map_tensors

_PELVIC_WEIGHTS = {"anal|anus": 10.0, "bladder": 4.0, "rect": 10.0, "fem": 8.0}
_PELVIC_WEIGHTS_IN_ORDER = (10.0, 4.0, 10.0, 8.0, 8.0)
_MEDIAN_PELVIC_WEIGHT = 8.0
# This many false positive pixels in an empty patch give half of the full penalty.
_HALF_PENALTY_PIXEL_COUNT = 10


@dataclass(frozen=True)
class Objective:
    """Runs a network and ``loss`` in the dtype that ``compute_types`` gives the batch's device."""

    loss: Callable[[Any, Any], Tensor]
    compute_types: Mapping[str, torch.dtype]

    def compute_logits(self, network: nn.Module, images: Tensor) -> Any:
        with autocast_to(self.compute_types, images.device):
            logits = network(images)
        # CUDA's autocast runs softmax in float32, and the CPU's does not.
        return map_tensors(lambda x: x.float() if x.dtype == torch.bfloat16 else x, logits)

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        with autocast_to(self.compute_types, batch["data"].device):
            logits = self.compute_logits(network, batch["data"])
            return self.loss(*marginalize_outputs(logits, batch))


class MaskedDiceCrossEntropy(nn.Module):
    """nnU-Net's loss with an ignore label, without its read of the annotated count on the host."""

    def __init__(self, dice: nn.Module, ignore_label: int) -> None:
        super().__init__()
        self.dc, self.ignore_label = dice, ignore_label

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        is_annotated = target != self.ignore_label
        total = functional.cross_entropy(
            logits, target[:, 0].long(), ignore_index=self.ignore_label, reduction="sum"
        )
        dice = self.dc(logits, target * is_annotated, loss_mask=is_annotated)
        return dice + total / is_annotated.sum().clamp_min(1)


class SigmoidMapLoss(nn.Module):
    """SUNet++'s loss: 0.5 × BCE, averaged over the maps, plus 1 − Dice, summed over them."""

    def __init__(self, labels: LabelManager, ddp: bool = False) -> None:
        super().__init__()
        self.labels = labels
        self.dice = MemoryEfficientSoftDiceLoss(
            torch.sigmoid, batch_dice=True, do_bg=True, smooth=1e-5, ddp=ddp
        )

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        if not self.labels.has_regions:
            logits = logits[:, 1:]
        maps, annotated = _make_binary_maps(target, self.labels)
        mean_dice = -self.dice(logits, maps, loss_mask=annotated)
        return 0.5 * _compute_mean_bce(logits, maps, annotated) + maps.shape[1] * (1 - mean_dice)


class WeightedCrossEntropy(nn.Module):
    """MFP-Net's loss. ``weights`` start with the background's.

    Regions overlap, so each gets a binary cross-entropy, weighted against the background.
    """

    weights: Tensor

    def __init__(self, labels: LabelManager, weights: Sequence[float]) -> None:
        super().__init__()
        self.labels = labels
        self.register_buffer("weights", torch.tensor(weights))

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.labels.has_regions:
            maps, annotated = _make_binary_maps(target, self.labels)
            positive = (self.weights[1:] / self.weights[0])[:, None, None]
            return _compute_mean_bce(logits, maps, annotated, positive)
        annotated = _get_annotation_mask(target, self.labels)[:, 0]
        classes = target[:, 0].long() * annotated
        pixel_weights = self.weights[classes] * annotated
        losses = functional.cross_entropy(logits, classes, reduction="none")
        return (losses * pixel_weights).sum() / pixel_weights.sum().clamp_min(1e-8)


def get_pelvic_class_weights(labels: LabelManager) -> tuple[float, ...]:
    """The paper's 1:10:4:10:8:8, matched to organs by name.

    Five unrecognised names are assumed to be in the paper's order. Any other structure gets 8, the
    median of the paper's weights.
    """
    foreground = {n: v for n, v in labels.label_dict.items() if n not in ("background", "ignore")}
    names = (
        list(foreground)
        if labels.has_regions
        else sorted(foreground, key=lambda n: _get_first_value(foreground[n]))
    )
    weights = [
        next((w for organ, w in _PELVIC_WEIGHTS.items() if re.search(organ, name.lower())), None)
        for name in names
    ]
    if weights == [None] * len(_PELVIC_WEIGHTS_IN_ORDER):
        return (1.0, *_PELVIC_WEIGHTS_IN_ORDER)
    return (1.0, *(weight or _MEDIAN_PELVIC_WEIGHT for weight in weights))


def _get_first_value(label: int | str | Sequence[int]) -> int:
    return int(label if isinstance(label, int | str) else label[0])


def _get_annotation_mask(target: Tensor, labels: LabelManager) -> Tensor:
    if not labels.has_ignore_label:
        return torch.ones_like(target[:, :1], dtype=torch.bool)
    return target[:, -1:] == 0 if labels.has_regions else target != labels.ignore_label


def _make_binary_maps(target: Tensor, labels: LabelManager) -> tuple[Tensor, Tensor]:
    if labels.has_regions:
        maps = target[:, : labels.num_segmentation_heads]
    else:
        maps = torch.cat([target == int(label) for label in labels.foreground_labels], dim=1)
    return maps.float(), _get_annotation_mask(target, labels)


def _compute_mean_bce(
    logits: Tensor, maps: Tensor, annotated: Tensor, positive_weight: Tensor | None = None
) -> Tensor:
    losses = functional.binary_cross_entropy_with_logits(
        logits, maps, reduction="none", pos_weight=positive_weight
    )
    return (losses * annotated).sum() / (annotated.sum() * maps.shape[1]).clamp_min(1)


class PatchDice(nn.Module):
    """Replaces ``batch_dice``, nnU-Net's Dice loss, which in 2D pools the whole batch.

    For each class, ``patch_fraction`` of the score is the mean Dice of the patches that contain
    the class, minus ``empty_weight`` times the mean of p / (p + 10) over the other patches, where
    p is a patch's summed probability.

    ``log_weight`` adds d − log d for each class in the batch, where d is its Dice over the batch.
    The gradient of Dice vanishes for a class that is hardly predicted, and that of log d does not.
    """

    def __init__(
        self, batch_dice: Any, patch_fraction: float, empty_weight: float, log_weight: float = 0
    ) -> None:
        super().__init__()
        self.batch_dice, self.patch_fraction, self.empty_weight = (
            batch_dice,
            patch_fraction,
            empty_weight,
        )
        self.log_weight = log_weight

    def forward(self, logits: Tensor, target: Tensor, loss_mask: Tensor | None = None) -> Tensor:
        counts = get_tp_fp_fn_tn(
            self.batch_dice.apply_nonlin(logits.float()), target, mask=loss_mask
        )
        tp, fp, fn, _ = (count[:, 0 if self.batch_dice.do_bg else 1 :] for count in counts)
        has_class = tp + fn > 0
        dice = _compute_masked_mean(has_class, 2 * tp / (2 * tp + fp + fn + self.batch_dice.smooth))
        penalty = _compute_masked_mean(~has_class, fp / (fp + _HALF_PENALTY_PIXEL_COUNT))
        by_patch = (self.empty_weight * penalty - dice).mean()
        loss = (1 - self.patch_fraction) * self.batch_dice(
            logits, target, loss_mask
        ) + self.patch_fraction * by_patch
        if self.log_weight:
            tp, errors = tp.sum(0), (fp + fn).sum(0)
            pooled = (2 * tp + self.batch_dice.smooth) / (2 * tp + errors + self.batch_dice.smooth)
            loss = loss + self.log_weight * ((pooled - pooled.log()) * has_class.any(0)).mean()
        return loss


def _compute_masked_mean(mask: Tensor, values: Tensor) -> Tensor:
    """Average ``values`` over the batch where ``mask`` is set. An empty mask gives 0."""
    return (values * mask).sum(0) / mask.sum(0).clamp_min(1)
