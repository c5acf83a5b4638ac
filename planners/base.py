"""Plans nnU-Net's 2D configuration for one of this package's networks."""

import io
from contextlib import redirect_stdout
from typing import Any, ClassVar

import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import (
    ExperimentPlanner,
)

from nnunet_sunetpp.networks.base import SliceNetwork
from nnunet_sunetpp.planners.shared_data import (
    NNUNET_DATA_IDENTIFIER,
    get_plans_path,
    has_conflicting_nnunet_plans,
)
from nnunet_sunetpp.settings import (
    PLANS_KEY,
    Settings,
    drop_none_values,
    read_environment_overrides,
)
from nnunet_sunetpp.storage.architecture import (
    build_architecture_entry,
    build_planned_network,
    get_network_defaults,
)
from nnunet_sunetpp.storage.dataset_json import get_channel_names
from nnunet_sunetpp.training.memory_budget import DEFAULT_GPU_MEMORY_GB, estimate_max_batch_size


class SliceNetworkPlanner(ExperimentPlanner):
    """nnU-Net's planning rules, with patch and batch sized for ``network_class``.

    ``SUNETPP_`` variables that shape the network count here too, and are stored in the plans.
    """

    network_class: ClassVar[type[SliceNetwork]]

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float = DEFAULT_GPU_MEMORY_GB,
        preprocessor_name: str = "DefaultPreprocessor",
        plans_name: str | None = None,
        overwrite_target_spacing: list[float] | None = None,
        suppress_transpose: bool = False,
    ) -> None:
        defaults = self.get_default_settings() | {"gpu_memory_gb": gpu_memory_target_in_gb}
        overrides = drop_none_values(read_environment_overrides())
        overrides.pop("gpu_memory_gb", None)
        self.settings = Settings().updated({n: overrides.get(n, v) for n, v in defaults.items()})
        self.stored_settings = {name: self.settings.to_json()[name] for name in defaults}
        self.architecture = build_architecture_entry(self.network_class, self.settings)
        super().__init__(
            dataset_name_or_id,
            gpu_memory_target_in_gb,
            preprocessor_name,
            plans_name or type(self).__name__.removesuffix("Planner") + "Plans",
            overwrite_target_spacing,
            suppress_transpose,
        )
        modalities = get_channel_names(self.dataset_json)
        with torch.device("meta"):
            sizes = (len(modalities), self.settings.slices, len(self.dataset_json["labels"]))
            self.network: Any = build_planned_network(
                self.architecture, *sizes, deep_supervision=True
            )

    def get_default_settings(self) -> dict[str, Any]:
        return get_network_defaults(self.network_class)

    def static_estimate_VRAM_usage(
        self, patch_size: list[int], *nnunet_network_arguments: Any
    ) -> int:
        return self.network.compute_conv_feature_map_size(patch_size)

    def get_plans_for_configuration(
        self, spacing: Any, median_shape: Any, *args: Any
    ) -> dict[str, Any]:
        if len(spacing) == 3:
            # nnU-Net always plans 3D. A full-size patch skips 3d_lowres, and neither is saved.
            return {"spacing": spacing, "patch_size": median_shape}
        configuration = super().get_plans_for_configuration(spacing, median_shape, *args)
        self.fit_to_memory(configuration)
        return configuration | {"architecture": self.architecture, PLANS_KEY: self.stored_settings}

    def fit_to_memory(self, configuration: dict[str, Any]) -> None:
        # nnU-Net rounds the batch to the nearest size, which can overshoot the target.
        max_batch_size = estimate_max_batch_size(
            self.network, configuration["patch_size"], self.UNet_vram_target_GB
        )
        configuration["batch_size"] = max(
            min(configuration["batch_size"], max_batch_size), self.UNet_min_batch_size
        )

    def plan_experiment(self) -> dict[str, Any]:
        with redirect_stdout(io.StringIO()):  # nnU-Net prints the discarded 3D plans.
            plans = super().plan_experiment()
        configuration = plans["configurations"]["2d"]
        path = get_plans_path(self.dataset_name, self.plans_identifier)
        print(
            f"{self.network_class.__name__}, 2d: patch {configuration['patch_size']}, batch "
            f"{configuration['batch_size']}. Saved as {path}"
        )
        return plans

    def save_plans(self, plans: dict[str, Any]) -> None:
        configuration = plans["configurations"]["2d"]
        plans["configurations"] = {"2d": configuration}
        is_default = configuration["preprocessor_name"] == "DefaultPreprocessor" and not (
            self.overwrite_target_spacing is not None or self.suppress_transpose
        )
        if is_default and not has_conflicting_nnunet_plans(plans, configuration):
            configuration["data_identifier"] = NNUNET_DATA_IDENTIFIER
        super().save_plans(plans)
