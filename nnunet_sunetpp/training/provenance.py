"""Records where pretrained weights came from, and which cases they were trained on."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import find_checkpoint, list_checkpoints
from nnunet_sunetpp.storage.checkpoint import Checkpoint, is_head_weight, read_weight
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.records import Origin
from nnunet_sunetpp.storage.snapshot import Snapshot


class WeightLoadHook:
    """Detects ``load_state_dict`` on a network or its submodules.

    nnU-Net loads -pretrained_weights directly into the network, without telling the trainer.
    """

    def __init__(self, network: nn.Module) -> None:
        self._has_loaded = False
        self._handles = [
            module.register_load_state_dict_post_hook(self._record_load)
            for module in network.modules()
        ]

    def _record_load(self, *_: Any) -> None:
        self._has_loaded = True

    def remove(self) -> bool:
        """Remove the hooks, and return whether weights were loaded since the last call."""
        for handle in self._handles:
            handle.remove()
        has_loaded, self._has_loaded = self._has_loaded, False
        return has_loaded


def find_weights_file(network: nn.Module, arguments: Sequence[str], results: Path) -> Path | None:
    """Return the file that the weights of ``network`` were loaded from, if it can be identified.

    That is the value of -pretrained_weights in the command line ``arguments``, or else a
    checkpoint under ``results`` with the same weights apart from the segmentation heads.
    """
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    for option in ("-pretrained_weights", "-p"):  # Otherwise -p would count as an abbreviation.
        parser.add_argument(option, nargs="?", type=Path)
    if path := parser.parse_known_args(arguments)[0].pretrained_weights:
        return find_checkpoint(path).absolute()
    weights = {n: w.cpu() for n, w in network.state_dict().items() if not is_head_weight(n)}
    first_name = next(iter(weights))
    paths = list_checkpoints(results, "*/*/fold_*/**/checkpoint_*")
    for path in sorted(paths, key=lambda path: path.stem != "checkpoint_final"):
        # Reading one tensor rejects almost all candidates.
        if _are_equal(read_weight(path, first_name), weights[first_name]):
            stored = Checkpoint.load(path).weights
            if all(_are_equal(stored.get(name), weight) for name, weight in weights.items()):
                return path
    return None


def _are_equal(stored: torch.Tensor | None, weight: torch.Tensor) -> bool:
    return stored is not None and torch.equal(stored, weight)


def get_weight_provenance(path: Path | None) -> list[Origin]:
    """Return the checkpoint at ``path`` as an ``Origin``, followed by its own origins."""
    if path is None:
        return [Origin("weights that a program loaded")]
    try:
        checkpoint = Checkpoint.load(path)
    except SunetppError:  # nnU-Net also accepts files that hold only weights.
        return [Origin(path.name)]
    record, fold = checkpoint.record, checkpoint.content["init_args"]["fold"]
    dataset = Dataset.from_name(checkpoint.plans["dataset_name"])
    origin = Origin(f"fold {fold} of {checkpoint.trainer_name} on {dataset.name}", dataset.name)
    if record and record.data:
        known = record.data.cases
        origin.cases = {c: known.get(c, {}).get("signatures", []) for c in record.label_digests}
    else:
        cases = list(record.label_digests) if record else _list_training_cases(dataset, fold)
        origin.cases = {case: [] for case in cases} or None
        with suppress(SunetppError):  # That data set may not be on this computer.
            snapshot = Snapshot(dataset)
            origin.cases = {case: snapshot.get_signatures(case) for case in cases} or None
    return [origin, *(record.all_origins if record else ())]


def _list_training_cases(dataset: Dataset, fold: int | str) -> list[str]:
    with suppress(SunetppError, IndexError):
        return (
            list(dataset.list_mask_copies())
            if fold == "all"
            else dataset.splits[int(fold)]["train"]
        )
    return []
