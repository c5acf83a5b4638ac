"""Runs torch networks, and lets nnU-Net do any step for which the plans name custom code."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.inference.engine.labels import Labels
from nnunet_sunetpp.inference.engine.preprocessing import Preprocessed
from nnunet_sunetpp.inference.engine.runner import Block, LogitBuffer, ModelRunner
from nnunet_sunetpp.inference.engine.runtime import Network
from nnunet_sunetpp.inference.engine.torch_runtime import TorchRuntime
from nnunet_sunetpp.networks.base import SliceNetwork
from nnunet_sunetpp.networks.fast import fast_form
from nnunet_sunetpp.networks.planes import average_over_planes
from nnunet_sunetpp.networks.precision import get_compute_types
from nnunet_sunetpp.settings import Precision, Settings
from nnunet_sunetpp.slice_stacking import configure_stacking
from nnunet_sunetpp.storage.processing import Processing


class NnunetRunner(ModelRunner):
    def __init__(
        self,
        plans: PlansManager,
        configuration: ConfigurationManager,
        dataset_json: dict[str, Any],
        networks: Iterable[nn.Module],
        mirror_axes: Sequence[int],
        device: torch.device,
        precision: Precision = "auto",
    ) -> None:
        entry = configuration.configuration
        self.plans, self.dataset_json = plans, dataset_json
        self.configuration = ConfigurationManager(configure_stacking(entry, 1))
        self._manager = manager = plans.get_label_manager(dataset_json)
        training_precision = Settings.from_configuration(entry).precision
        types = get_compute_types(training_precision if precision == "auto" else precision)
        dtype = types.get(device.type, torch.float32)
        runtime, is_3d = TorchRuntime(device), len(configuration.patch_size) == 3
        super().__init__(
            Processing.from_plans(plans.plans, entry),
            Labels(dataset_json) if type(manager) is LabelManager else manager,
            [_prepare_network(network, runtime, dtype, is_3d) for network in networks],
            mirror_axes,
            runtime,
        )
        if self.processing.custom_steps:
            _check_resampling_arguments(self.configuration)

    def preprocess(
        self, image: Iterable[np.ndarray], properties: Mapping[str, Any]
    ) -> Preprocessed:
        if not self.processing.custom_preprocessing:
            return super().preprocess(image, properties)
        model = (self.plans, self.configuration, self.dataset_json)
        result, _, updated_properties = self.configuration.preprocessor_class(
            verbose=False
        ).run_case_npy(np.array(list(image), order="C"), None, dict(properties), *model)
        return Preprocessed(np.asarray(result), updated_properties)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return self._manager.apply_inference_nonlin(logits)

    def _resample_logits(
        self, buffer: LogitBuffer, shape: Sequence[int], *spacings: Sequence[float]
    ) -> Iterator[Block]:
        if not self.processing.has_custom_logit_resampling:
            return super()._resample_logits(buffer, shape, *spacings)
        volume = np.stack([buffer.read(k, 0, buffer.size[0]) for k in range(buffer.class_count)])
        restored = self.configuration.resampling_fn_probabilities(volume, shape, *spacings)
        return iter([(0, torch.as_tensor(restored))])


def _prepare_network(
    network: nn.Module, runtime: TorchRuntime, dtype: torch.dtype, is_3d: bool
) -> Network:
    fast_network = fast_form(network.to(runtime.device).eval(), dtype)
    if not (is_3d and isinstance(network, SliceNetwork)):
        return fast_network

    def run_in_batches(stacks: Tensor) -> Tensor:
        batch_size = max(1, runtime.batch_voxels // stacks[0, 0].numel())
        return torch.cat([fast_network(batch) for batch in stacks.split(batch_size)])

    return partial(average_over_planes, run_in_batches, network.slices)


def _check_resampling_arguments(configuration: ConfigurationManager) -> None:
    for role in ("data", "probabilities"):
        call = getattr(configuration, f"resampling_fn_{role}")
        try:
            inspect.signature(call.func).bind_partial(**call.keywords)
        except TypeError as error:
            raise SunetppError(
                f"resampling_fn_{role}_kwargs in the plans do not fit the installed "
                f"{call.func.__name__}: it {error}. Install the nnU-Net release that trained the "
                f"model, or correct plans.json."
            ) from error
