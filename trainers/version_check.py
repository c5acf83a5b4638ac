"""Keeps any trainer from writing one version of a data set into the model of another."""

from pathlib import Path

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.dataset import Dataset
from nnunet_sunetpp.storage.documents import read_json_or_empty
from nnunet_sunetpp.storage.journal import get_journal_directory
from nnunet_sunetpp.storage.model_versions import join_version, read_model_version, split_version
from nnunet_sunetpp.storage.versions import get_version_name, get_version_number
from nnunet_sunetpp.utils.shell_commands import format_command


def check_preprocessed_version(dataset: Dataset, model_directory: Path) -> None:
    """Raise ``SunetppError`` if ``convert --add`` has not written or preprocessed its cases."""
    raw_number, preprocessed_number = (
        get_version_number(read_json_or_empty(directory / "dataset.json"))
        for directory in (dataset.raw, dataset.preprocessed)
    )
    if preprocessed_number < raw_number or get_journal_directory(dataset.raw).exists():
        arguments = ["sunetpp", "crossval", dataset.number, "--models", model_directory.name]
        raise SunetppError(
            f"The cases that were added to {dataset.name} are not preprocessed yet. This command "
            f"preprocesses only those:\n  {format_command([*arguments, '--prepare-only'])}"
        )


def check_training_version(trainer: nnUNetTrainer, may_be_older: bool) -> None:
    """Raise ``SunetppError`` unless ``trainer`` has the version that its directory is for.

    That version must also be the newest, unless ``may_be_older``.
    """
    dataset = Dataset.from_name(trainer.plans_manager.dataset_name)
    check_preprocessed_version(dataset, Path(trainer.output_folder_base))
    current_number = get_version_number(read_json_or_empty(dataset.dataset_json_file))
    if current_number == 1:
        return
    directory = Path(trainer.output_folder_base)
    number = read_model_version(directory)
    has_own_data = number == get_version_number(trainer.dataset_json)
    if not number or (has_own_data and (may_be_older or number == current_number)):
        return
    name, configuration = split_version(directory.name)[0], trainer.configuration_name
    command = format_command(["sunetpp", "crossval", dataset.number, "--models", name])
    raise SunetppError(
        f"{directory} is for version {get_version_name(number)} of {dataset.name}, and this run "
        f"would overwrite it or mix it with another version. To train version "
        f"{get_version_name(current_number)} in a directory of its own, type:\n  {command}\n"
        f"Or add --prepare-only to that, and give nnUNetv2_train the configuration "
        f"{join_version(configuration, current_number)}."
    )
