"""A trained model in nnU-Net's results directory."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import find_checkpoint, list_checkpoints
from nnunet_sunetpp.storage.checkpoint import FINAL_CHECKPOINT, Checkpoint, get_tensor_checksums
from nnunet_sunetpp.storage.dataset_json import get_channel_names, read_dataset_json
from nnunet_sunetpp.storage.documents import make_corrupt_file_error
from nnunet_sunetpp.storage.model_versions import select_model_version
from nnunet_sunetpp.storage.plans import CheckedPlans
from nnunet_sunetpp.storage.processing import Processing
from nnunet_sunetpp.storage.versions import get_version_name, get_version_number


@dataclass
class StoredModel:
    folder: Path
    folds: list[str]

    @classmethod
    def find(cls, directory: str | Path, folds: Sequence[int | str] | None = None) -> Self:
        """``folds`` defaults to the finished numbered folds, or to ``all`` if there are none."""
        directory = Path(directory).absolute()
        if find_checkpoint(directory / FINAL_CHECKPOINT).exists():
            directory, folds = directory.parent, [directory.name.removeprefix("fold_")]
        if not all((directory / name).exists() for name in ("plans.json", "dataset.json")):
            raise SunetppError(
                f"{directory} is not a trained model: it has no plans.json or dataset.json. Pass a "
                f"path such as $nnUNet_results/Dataset003_LiTS/SUNetPPTrainer__nnUNetPlans__2d."
            )
        final_checkpoints = list_checkpoints(directory, "fold_*/checkpoint_final")
        finished_folds = sorted(
            {path.parent.name.removeprefix("fold_") for path in final_checkpoints}
        )
        numbered_folds = [fold for fold in finished_folds if fold.isdecimal()]
        selected_folds = (
            list(dict.fromkeys(map(str, folds))) if folds else numbered_folds or ["all"]
        )
        if missing := [fold for fold in selected_folds if fold not in finished_folds]:
            subject = f"fold {', '.join(missing)}" if folds else "fold"
            raise SunetppError(
                f"{directory} has no finished {subject}. Finish the training with --c, or with "
                f"sunetpp crossval."
            )
        return cls(directory, selected_folds)

    @classmethod
    def find_newest(cls, directory: str | Path, folds: Sequence[int | str] | None = None) -> Self:
        """As ``find``, for the version that ends the path, as in ``@v1``, or else the newest."""
        selected = select_model_version(Path(directory).absolute(), [*map(str, folds or ())])
        return cls.find(selected, folds)

    @property
    def version(self) -> int:
        return get_version_number(self.dataset_json)

    @property
    def version_name(self) -> str:
        return get_version_name(self.version)

    @property
    def path(self) -> Path:
        return self.folder

    @property
    def trainer_name(self) -> str:
        return self.first_checkpoint.trainer_name

    @cached_property
    def processing(self) -> Processing:
        try:
            return Processing.from_plans(self.plans.plans, self.configuration.configuration)
        except (KeyError, TypeError, ValueError) as error:
            raise make_corrupt_file_error(
                self.plans.path, f"its preprocessing is incomplete: {error}"
            ) from error

    @cached_property
    def plans(self) -> CheckedPlans:
        return CheckedPlans(self.folder / "plans.json")

    @cached_property
    def dataset_json(self) -> dict[str, Any]:
        dataset_json = read_dataset_json(path := self.folder / "dataset.json")
        if "file_ending" not in dataset_json or not {"channel_names", "modality"} & {*dataset_json}:
            raise make_corrupt_file_error(path, "it has no file_ending, or no channel_names")
        return dataset_json

    @cached_property
    def configuration(self) -> ConfigurationManager:
        return self.plans.get_validated_configuration(self.first_checkpoint.configuration_name)

    @cached_property
    def channel_names(self) -> list[str]:
        return get_channel_names(self.dataset_json)

    @cached_property
    def first_checkpoint(self) -> Checkpoint:
        return Checkpoint.load(self._find_checkpoint_file(self.folds[0]))

    def load_checkpoint(self, fold: str) -> Checkpoint:
        if fold == self.folds[0]:
            return self.first_checkpoint
        checkpoint, first = Checkpoint.load(self._find_checkpoint_file(fold)), self.first_checkpoint
        if checkpoint.configuration_name != first.configuration_name:
            raise SunetppError(
                f"{checkpoint.path} and {first.path} belong to different models. Keep each model "
                f"in a separate directory."
            )
        return checkpoint

    def compute_fingerprint(self) -> str:
        """Return a checksum of the weights of ``folds``, which is independent of their paths."""
        checksum = 0
        for fold in self.folds:
            tensors = get_tensor_checksums(self._find_checkpoint_file(fold))
            checksum = zlib.crc32(repr(tensors).encode(), checksum)
        return f"{checksum:08x}"

    def _find_checkpoint_file(self, fold: str) -> Path:
        return find_checkpoint(self.folder / f"fold_{fold}" / FINAL_CHECKPOINT)
