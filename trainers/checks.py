"""Validates the raw data, the preprocessed data and the encoder before training starts."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import list_preprocessed_cases
from nnunet_sunetpp.planners.shared_data import NNUNET_DATA_IDENTIFIER, has_conflicting_nnunet_plans
from nnunet_sunetpp.settings import drop_none_values, resolve_planned_settings
from nnunet_sunetpp.storage.architecture import NETWORK_PACKAGE
from nnunet_sunetpp.storage.dataset_validation import validate_cases
from nnunet_sunetpp.storage.orientations import validate_reader
from nnunet_sunetpp.storage.snapshot import Snapshot
from nnunet_sunetpp.trainers.version_check import check_preprocessed_version
from nnunet_sunetpp.training.spec import PlannedConfiguration
from nnunet_sunetpp.utils.shell_commands import format_command


def validate_preprocessed_data(
    planned: PlannedConfiguration, snapshot: Snapshot, model_directory: Path
) -> None:
    dataset, plans_name = snapshot.dataset, planned.plans["plans_name"]
    identifier = planned.configuration["data_identifier"]
    check_preprocessed_version(dataset, model_directory)
    validate_cases(snapshot)
    validate_reader(dataset, planned.plans["image_reader_writer"])
    is_shared = (
        planned.network_path.startswith(NETWORK_PACKAGE) and identifier == NNUNET_DATA_IDENTIFIER
    )
    if is_shared and has_conflicting_nnunet_plans(planned.plans, planned.configuration):
        raise SunetppError(
            f"{plans_name} uses the preprocessed files of nnUNetPlans, which are made with another "
            f"spacing or normalisation. Plan again with -pl {planned.network_path.split('.')[-1]}"
            f'Planner, or give the plans a "data_identifier" of their own and preprocess them.'
        )
    if not list_preprocessed_cases(dataset.preprocessed / identifier):
        options = ["-d", dataset.number, "-c", planned.name, "-plans_name", plans_name]
        raise SunetppError(
            f"{dataset.preprocessed / identifier} holds no preprocessed data. Type: "
            f"{format_command(['nnUNetv2_preprocess', *options])}"
        )
    if changes := snapshot.list_changes_since_preprocessing(
        PlansManager(planned.plans), planned.name
    ):
        # The planners of this package read their settings from variables.
        has_package_planner = planned.network_path.startswith(NETWORK_PACKAGE)
        settings = (
            drop_none_values(resolve_planned_settings(planned.plans, "2d"))
            if has_package_planner
            else {}
        )
        arguments = ["sunetpp", "crossval", dataset.number, "--models", model_directory.name]
        command = format_command([*arguments, "--replace", "--prepare-only"], settings)
        raise SunetppError(
            f"{dataset.name} has changed since it was preprocessed: {'; '.join(changes)}. This "
            f"command preprocesses it again:\n  {command}"
        )


def validate_onnx_export(
    build_network: Callable[[], Any], tile_shape: tuple[int, ...], encoder: str | None
) -> None:
    """Raise ``SunetppError`` if ``sunetpp pack`` could not export the timm ``encoder``."""
    # Imported lazily, since importing ONNX takes a second.
    from nnunet_sunetpp.inference.packing.graphs import write_verified_graph

    with torch.random.fork_rng([]), TemporaryDirectory() as directory:
        network = build_network()
        network.compute_types = {}
        try:
            write_verified_graph(network, tile_shape, Path(directory, "graph.onnx"))
        except ValueError as error:
            raise SunetppError(
                f"The encoder {encoder} cannot be exported to ONNX ({error}), so the model could "
                f"not be packed. Choose another encoder."
            ) from error
