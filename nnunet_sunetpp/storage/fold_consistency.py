"""Checks that a model's folds are consistent. They share one plans.json and are ensembled."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import list_checkpoints
from nnunet_sunetpp.settings import MACHINE_SETTINGS, PLANS_KEY, Settings, format_value
from nnunet_sunetpp.storage.architecture import NETWORK_PACKAGE, PRETRAINED_ENCODER
from nnunet_sunetpp.storage.dataset_json import read_dataset_json
from nnunet_sunetpp.storage.plans import read_plans


def get_model_signature(
    plans: Mapping[str, Any], configuration_name: str, dataset_json: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the values, by name, that must be equal in all folds of a model."""
    # Trainers from other packages store a configuration such as 2d@v2 without its inherited keys.
    configuration = dict(
        PlansManager(dict(plans)).get_configuration(configuration_name).configuration
    )
    configuration.pop("inherits_from", None)
    settings = Settings.from_configuration(configuration).to_json()
    for derived_key in (PLANS_KEY, PRETRAINED_ENCODER, "median_image_size_in_voxels"):
        configuration.pop(derived_key, None)
    # Arguments that are settings are compared as settings, which earlier releases may lack.
    architecture = configuration["architecture"]
    arguments = {n: v for n, v in architecture["arch_kwargs"].items() if n not in settings}
    if architecture["network_class_name"].startswith(NETWORK_PACKAGE):
        configuration["architecture"] = architecture | {"arch_kwargs": arguments}
    if "CTNormalization" in configuration["normalization_schemes"]:
        # Only this scheme uses the statistics, which change whenever a case is added.
        configuration["intensities"] = plans["foreground_intensity_properties_per_channel"]
    return (
        configuration
        | {key: plans[key] for key in ("transpose_forward", "image_reader_writer")}
        | {key: dataset_json.get(key) for key in ("channel_names", "labels", "regions_class_order")}
        | {name: value for name, value in settings.items() if name not in MACHINE_SETTINGS}
    )


def describe_signature_differences(
    stored: Mapping[str, Any], requested: Mapping[str, Any], ignored_keys: Collection[str] = ()
) -> str:
    """Describe the entries that differ between two model signatures, or return an empty string."""
    names = [
        n
        for n in {**stored, **requested}
        if stored.get(n) != requested.get(n) and n not in ignored_keys
    ]
    # The other entries derive from the settings, so they are listed only if no setting differs.
    setting_names = [name for name in names if hasattr(Settings, name)]
    return "; ".join(
        f"{name} differs"
        if name in ("architecture", "intensities")
        else f"{name}: stored value {format_value(stored.get(name))}, "
        f"requested value {format_value(requested.get(name))}"
        for name in setting_names or names
    )


def check_fold_consistency(
    fold_directory: Path,
    configuration_name: str,
    signature: Mapping[str, Any],
    ignored_keys: Collection[str],
) -> None:
    model_directory = fold_directory.parent
    started_directories = {
        checkpoint.parent for checkpoint in list_checkpoints(model_directory, "fold_*/checkpoint_*")
    }
    other_folds = sorted(directory.name for directory in started_directories - {fold_directory})
    if not other_folds or not (model_directory / "plans.json").exists():
        return
    stored = get_model_signature(
        read_plans(model_directory / "plans.json"),
        configuration_name,
        read_dataset_json(model_directory / "dataset.json"),
    )
    if differences := describe_signature_differences(stored, signature, ignored_keys):
        raise SunetppError(
            f"This run contradicts {', '.join(other_folds)} of {model_directory}: "
            f"{differences}. The folds of a model are ensembled, so they must agree. Set the "
            f"same SUNETPP_ variables as for those folds, or move that directory. To keep both, "
            f"add a configuration such as "
            f'"2d_b": {{"inherits_from": "{configuration_name}"}} to the plans, and train 2d_b.'
        )


def lock_model(model_directory: Path) -> BaseFileLock:
    """Return the lock that serialises the start of folds, so each is checked against the others."""
    return FileLock(model_directory / ".start.lock")
