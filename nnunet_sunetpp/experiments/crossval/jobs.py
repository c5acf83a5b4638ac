"""One fold's training, or one model's test predictions, run in a separate process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.experiments.catalogue import Model, get_held_out_directory
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.plans import read_plans
from nnunet_sunetpp.storage.predictions import compute_json_checksum
from nnunet_sunetpp.training.spec import RunSpec

FOLD_LOCKED_EXIT_STATUS = 75


@dataclass
class Job:
    """It trains ``folds[0]``, or with ``is_test`` predicts the test set with all of ``folds``.

    ``plans_checksum`` identifies the stored plans that ``spec`` was resolved from.
    """

    model_name: str
    model_folder: str
    folds: list[int]
    is_test: bool
    device: str
    save_probabilities: bool
    spec: RunSpec | None = None
    environment: dict[str, str] = field(default_factory=dict)
    waits_for_others: bool = False
    cohort: str = ""
    cohort_folder: str = ""
    pretrained_checkpoint: str = ""
    plans_checksum: str = ""

    def __str__(self) -> str:
        target = f"test set {self.cohort}".strip() if self.is_test else f"fold {self.folds[0]}"
        return f"{self.model_name}, {target}"

    @property
    def folder(self) -> Path:
        if self.is_test:
            return get_held_out_directory(Path(self.model_folder), self.folds, self.cohort)
        return Path(self.model_folder, f"fold_{self.folds[0]}")

    @property
    def log_path(self) -> Path:
        return self.folder / "crossval.log"

    def to_json(self) -> dict[str, Any]:
        return {
            "model_name": self.model_name,
            "model_folder": self.model_folder,
            "folds": self.folds,
            "is_test": self.is_test,
            "device": self.device,
            "save_probabilities": self.save_probabilities,
            "spec": self.spec and self.spec.to_json(),
            "environment": self.environment,
            "waits_for_others": self.waits_for_others,
            "cohort": self.cohort,
            "cohort_folder": self.cohort_folder,
            "pretrained_checkpoint": self.pretrained_checkpoint,
            "plans_checksum": self.plans_checksum,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            model_name=stored["model_name"],
            model_folder=stored["model_folder"],
            folds=stored["folds"],
            is_test=stored["is_test"],
            device=stored["device"],
            save_probabilities=stored["save_probabilities"],
            spec=stored["spec"] and RunSpec.from_json(stored["spec"]),
            environment=stored["environment"],
            waits_for_others=stored["waits_for_others"],
            cohort=stored["cohort"],
            cohort_folder=stored["cohort_folder"],
            pretrained_checkpoint=stored["pretrained_checkpoint"],
            plans_checksum=stored["plans_checksum"],
        )


def compute_plans_checksum(dataset: Dataset, model: Model) -> str:
    """Return a checksum of the stored plans, without the configurations of other models."""
    plans = PlansManager(read_plans(dataset.get_plans_path(model.plans)))
    configuration = plans.get_configuration(model.configuration).configuration
    return compute_json_checksum(plans.plans | {"configurations": configuration})
