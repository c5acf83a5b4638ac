"""The marginal loss for partial cases, in which background and unannotated labels are one class.

Targets keep the ignore label that ``storage.annotations`` describes, so a step that does not call
``marginalize_outputs`` learns no background from a partial case.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from nnunet_sunetpp.storage.annotations import get_unannotated_regions
from nnunet_sunetpp.training.sampling import Batch

# A batch's entry of shape (samples, network outputs), which only partial data sets have.
UNANNOTATED_KEY = "unannotated"
# Its softmax and sigmoid are exactly 0, and unlike −inf it gives no NaN in a product with 0.
_EXCLUDED_LOGIT = -1e4


@dataclass(frozen=True)
class PartialCases:
    """``flags`` maps each partial case to whether each network output is unannotated in it."""

    flags: Mapping[str, list[bool]] = field(repr=False)
    output_count: int

    @classmethod
    def from_dataset_json(cls, dataset_json: Mapping[str, Any], labels: LabelManager) -> Self:
        outputs = labels.foreground_regions if labels.has_regions else labels.all_labels
        keys = [tuple(np.unique(output).tolist()) for output in outputs]
        unannotated = get_unannotated_regions(dataset_json)
        return cls({case: [k in r for k in keys] for case, r in unannotated.items()}, len(keys))

    def get_flags(self, cases: Iterable[str]) -> Tensor:
        return torch.tensor([self.flags.get(case, [False] * self.output_count) for case in cases])

    def add_flags(self, batch: Batch) -> Batch:
        if not self.flags or "keys" not in batch:
            return batch
        return batch | {UNANNOTATED_KEY: self.get_flags(batch["keys"])}


def marginalize_outputs(logits: Any, batch: Batch) -> tuple[Any, Any]:
    """Return the logits and the target on which any loss or Dice score is the marginal one.

    At each ignored voxel of a partial case, the target becomes background and the unannotated
    outputs get the probability 0. With a softmax, their probability is added to the background's.
    """
    target, flags = batch["target"], batch.get(UNANNOTATED_KEY)
    if flags is None:
        return logits, target
    if isinstance(logits, Tensor):
        return _marginalize_level(logits, target, flags)
    levels = [_marginalize_level(*level, flags) for level in zip(logits, target, strict=False)]
    return [level[0] for level in levels], [level[1] for level in levels]


def _marginalize_level(logits: Tensor, target: Tensor, flags: Tensor) -> tuple[Tensor, Tensor]:
    logits, flags = logits.float(), flags.view(*flags.shape, *[1] * (logits.ndim - 2))
    # With regions, the last map marks ignored voxels. Otherwise that label follows the outputs.
    has_regions, last_map = target.shape[1] > 1, target[:, -1:]
    is_marginal = (last_map == (1 if has_regions else logits.shape[1])) & flags.any(1, keepdim=True)
    is_excluded = is_marginal & flags
    target = torch.cat([target[:, :-1], last_map * ~is_marginal], 1)
    remaining = logits.masked_fill(is_excluded, _EXCLUDED_LOGIT)
    if has_regions:
        return remaining, target
    excluded = logits.masked_fill(~is_excluded, _EXCLUDED_LOGIT)
    background = torch.cat([logits[:, :1], excluded[:, 1:]], 1).logsumexp(1, keepdim=True)
    return torch.cat([background, remaining[:, 1:]], 1), target
