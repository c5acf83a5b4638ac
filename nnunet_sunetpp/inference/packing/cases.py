"""Finds and reads a fold's raw training cases and held-out cases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.inference.options import Channel
from nnunet_sunetpp.inference.predict.scans import align_channels
from nnunet_sunetpp.inference.training_cases import read_training_case, sample_cases
from nnunet_sunetpp.storage.annotations import get_output_labels
from nnunet_sunetpp.storage.dataset import CaseFiles, Dataset
from nnunet_sunetpp.storage.dataset_json import get_channel_names
from nnunet_sunetpp.storage.fold import Fold
from nnunet_sunetpp.storage.model import StoredModel

_CALIBRATION_CASES = 8


@dataclass(frozen=True)
class FoldCases:
    training: list[CaseFiles]
    held_out: list[CaseFiles]


def find_raw_cases(model: StoredModel) -> dict[str, CaseFiles]:
    """Return an empty dictionary if nnUNet_raw has no data set that matches ``model``."""
    dataset = Dataset.from_name(model.plans.dataset_name)
    if not (dataset.raw / "dataset.json").exists():
        return {}
    dataset_json = dataset.dataset_json
    if (get_output_labels(dataset_json["labels"]), get_channel_names(dataset_json)) != (
        get_output_labels(model.dataset_json["labels"]),
        model.channel_names,
    ):
        return {}
    return {name: files for name, files in dataset.list_training_files().items() if files.images}


def select_fold_cases(model: StoredModel, fold: str, max_held_out_count: int) -> FoldCases:
    dataset = Dataset.from_name(model.plans.dataset_name)
    if not (cases := find_raw_cases(model)):
        raise SunetppError(
            f"--int8 needs the training scans, for calibration and to measure the accuracy loss. "
            f"Set nnUNet_raw to the directory that contains {dataset.name}, with the model's "
            f"labels and channels. Or pack without --int8."
        )
    names = [] if fold == "all" else _get_validation_case_names(model, dataset, fold)
    held_out = [cases[name] for name in names if name in cases]
    held_out = held_out or list(dataset.list_test_files().values())
    training = [files for name, files in cases.items() if name not in names]
    if not held_out or not training:
        raise SunetppError(
            f"--int8 is measured on cases that a fold was not trained on, and none were found for "
            f"fold {fold} of {model.folder}. Run that fold's validation, or add labelled test "
            f"cases to imagesTs and labelsTs. Or pack without --int8."
        )
    return FoldCases(
        sample_cases(training, _CALIBRATION_CASES), sample_cases(held_out, max_held_out_count)
    )


def read_case(files: CaseFiles, channels: Sequence[Channel]) -> tuple[Scan, np.ndarray]:
    volumes, mask = read_training_case(files)
    return replace(align_channels(volumes, channels, []), file=files.images[0]), mask


def _get_validation_case_names(model: StoredModel, dataset: Dataset, fold: str) -> list[str]:
    """Prefer the fold's validation summary, since the data set's splits may have changed."""
    file_extension = model.dataset_json["file_ending"]
    names = list(Fold(model.folder / f"fold_{fold}").read_reference_voxel_counts(file_extension))
    if not names and fold.isdecimal() and int(fold) < len(splits := dataset.splits):
        names = splits[int(fold)]["val"]
    record = model.load_checkpoint(fold).record
    return [name for name in names if not record or name not in record.label_digests]
