"""Starts, saves and resumes a fold, so that its process can be killed at any moment."""

import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import CHECKPOINT_SUFFIX, CHECKPOINT_SUFFIXES, NNUNET_VERSION
from nnunet_sunetpp.storage import fold_consistency
from nnunet_sunetpp.storage.architecture import PRETRAINED_ENCODER
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.fold import Fold, archive_files
from nnunet_sunetpp.storage.records import DataState, Origin, TrainingRecord
from nnunet_sunetpp.storage.snapshot import Snapshot, get_sources_path
from nnunet_sunetpp.training.initial_weights import (
    find_rgb_channels,
    load_encoder,
    should_load_encoder_weights,
)
from nnunet_sunetpp.training.spec import RunSpec
from nnunet_sunetpp.training.state import EpochProgress
from nnunet_sunetpp.training.step import raise_divergence_error
from nnunet_sunetpp.utils.atomic import atomic_path

# A fold may be trained for longer than was first requested.
_MAY_CHANGE_ON_RESUME = {"epochs", "patience"}


@dataclass
class CheckpointStore:
    """The checkpoints of one fold, and the files that it shares with the model's other folds.

    Attributes:
        record: ``None`` after resuming format 1. A new record would omit the earlier steps.
        weights_source: The name of the checkpoint that the network's weights equal, if any.
    """

    fold: Fold
    spec: RunSpec
    dataset_snapshot: Snapshot
    record: TrainingRecord | None = field(default_factory=TrainingRecord)
    is_resumed: bool = False
    weights_source: str | None = None
    _last_save_time: float = field(default_factory=time.monotonic)
    _pending_save: Future[None] | None = None

    def is_save_due(self) -> bool:
        return time.monotonic() - self._last_save_time >= 60 * self.spec.settings.checkpoint_minutes

    def save(self, path: Path, content: dict[str, Any], progress: EpochProgress) -> None:
        """Write ``content`` in the installed nnU-Net's format, whatever the suffix of ``path``."""
        self.wait_for_save()
        _write_checkpoint(path, content, progress.to_json(), self.record)
        self._last_save_time = time.monotonic()

    def save_in_background(
        self, path: Path, content: dict[str, Any], progress: EpochProgress
    ) -> None:
        """As ``save``, but return once ``content`` is copied. This does not postpone a due save."""
        self.wait_for_save()
        arguments = (_copy_to_host(content), progress.to_json(), deepcopy(self.record))
        executor = ThreadPoolExecutor(1)
        self._pending_save = executor.submit(_write_checkpoint, path, *arguments)
        executor.shutdown(wait=False)

    def wait_for_save(self) -> None:
        """Block until the background save has ended, and raise its error if it failed."""
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()

    def resume_from(self, checkpoint: Checkpoint, epoch_count: int | None) -> EpochProgress:
        """Raise ``SunetppError`` if ``checkpoint`` belongs to another run, or to other data."""
        stored = fold_consistency.get_model_signature(
            checkpoint.plans, checkpoint.configuration_name, checkpoint.dataset_json
        )
        signature = self.spec.model_signature
        if differences := fold_consistency.describe_signature_differences(
            stored, signature, _MAY_CHANGE_ON_RESUME
        ):
            raise SunetppError(
                f"This run contradicts {checkpoint.path}: {differences}. To continue the saved "
                "run, unset the SUNETPP_ variables and restore the plans. To train the fold from "
                "the start, leave out --c and --val."
            )
        state = Fold(checkpoint.path.parent).get_training_data_state(checkpoint)
        if changes := state and self.dataset_snapshot.list_unversioned_changes(
            state, checkpoint.dataset_json
        ):
            raise SunetppError(
                f"The data has changed since {checkpoint.path} was trained: {'; '.join(changes)}. "
                f"Leave out --c and --val to train the fold again."
            )
        if epoch_count is not None and checkpoint.finished_epochs > epoch_count:
            raise SunetppError(
                f"{checkpoint.path} has had {checkpoint.finished_epochs} epochs already, but this "
                f"run asks for only {epoch_count}. Type: unset SUNETPP_EPOCHS"
            )
        self.record, self.is_resumed = checkpoint.record, True
        self.weights_source = checkpoint.path.name
        return EpochProgress.from_json(checkpoint.progress)

    def start_record(
        self, training_cases: Sequence[str], pretrained: list[Origin], encoder: list[Origin]
    ) -> None:
        if (record := self.record) is None:
            return
        dataset = self.dataset_snapshot.dataset
        preprocessed = dataset.preprocessed / self.spec.configuration["data_identifier"]
        record.add_cases(training_cases, dataset.mask_copies_directory, dataset.file_extension)
        record.record_orientations(preprocessed)
        record.traits = {}
        record.nnunet_versions = list(dict.fromkeys([*record.nnunet_versions, NNUNET_VERSION]))
        if not self.is_resumed:
            # Without the raw data, the preprocessed directory may still record its sources.
            record.data = (
                DataState.load(get_sources_path(preprocessed)) or self.dataset_snapshot.state
            )
            record.pretrained, record.origins = bool(pretrained), pretrained + encoder

    def start_fold(self, shared_files: Path, save_latest: Callable[[], None] | None) -> Path | None:
        """Publish the files in ``shared_files``, if this fold agrees with the model's other folds.

        ``save_latest`` is ``None`` if no checkpoint will be written. Return the directory that the
        fold's earlier results were moved to, if there were any.
        """
        model_directory, archive = self.fold.folder.parent, None
        with fold_consistency.lock_model(model_directory):
            fold_consistency.check_fold_consistency(
                self.fold.folder,
                self.spec.configuration_name,
                self.spec.model_signature,
                _MAY_CHANGE_ON_RESUME if self.is_resumed else (),
            )
            if not self.is_resumed:
                archive = archive_files(self.fold.folder, ["checkpoint_*.*", "validation"])
            elif save_latest:
                # --c prefers the final checkpoint, and would lose the further epochs after a kill.
                save_latest()
                archive = archive_files(self.fold.folder, ["checkpoint_final.*", "validation"])
            for source in shared_files.iterdir():
                with atomic_path(model_directory / source.name) as temporary_path:
                    shutil.copyfile(source, temporary_path)
            if save_latest and not self.is_resumed:
                save_latest()
        return archive


def _write_checkpoint(
    path: Path, content: dict[str, Any], progress: dict[str, Any], record: TrainingRecord | None
) -> None:
    if not all(weight.isfinite().all() for weight in content["network_weights"].values()):
        raise_divergence_error("The weights are not finite")
    path = path.with_suffix(CHECKPOINT_SUFFIX)
    Checkpoint(path, content).save(progress, record)
    for suffix in set(CHECKPOINT_SUFFIXES) - {CHECKPOINT_SUFFIX}:
        path.with_suffix(suffix).unlink(missing_ok=True)


def _copy_to_host(content: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy, with one wait for the device. Aliased weights stay aliased."""
    tensors = [leaf for leaf in tree_leaves(content) if isinstance(leaf, torch.Tensor)]
    keys = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors]
    copies = {
        key: tensor.to("cpu", non_blocking=True, copy=True)
        for key, tensor in dict(zip(keys, tensors, strict=True)).items()
    }
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    return deepcopy(content, {id(t): copies[key] for t, key in zip(tensors, keys, strict=True)})


def load_initial_weights(network: nn.Module, spec: RunSpec, snapshot: Snapshot) -> list[Origin]:
    """Load the encoder that ``spec`` asks for into a new ``network``, and return its origin."""
    settings = spec.settings
    if settings.pretrained:
        raise SunetppError(
            "This run is marked as fine-tuned, but was given no weights. Start it with "
            "sunetpp crossval --pretrained MODEL."
        )
    if not should_load_encoder_weights(settings):
        return []
    load_encoder(network, settings, find_rgb_channels(snapshot))
    name = spec.configuration[PRETRAINED_ENCODER]["name"]
    # Published weights were not trained on the user's cases, but a local file may have been.
    return [Origin(f"the encoder {name}", cases=None if settings.encoder_weights else {})]
