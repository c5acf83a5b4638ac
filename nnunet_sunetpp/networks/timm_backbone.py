"""A convolutional model of timm as a feature extractor that trains, distributes and reloads."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_sunetpp.networks.blocks import crop_features

# In multiples of the largest stride. No attention window divides both edges.
_TRIAL_SIZE = (3, 5)


class TimmBackbone(nn.Module):
    """``channels`` has the width at each stride, up to ``2**levels``.

    Raises ``ValueError`` if ``architecture`` has no such feature maps. If it gives them only at
    some input sizes, ``size_error`` says so: a stored model still loads, but none is trained.
    """

    def __init__(self, architecture: str, in_channels: int, levels: int) -> None:
        super().__init__()
        import timm

        # The name comes from a model's untrusted plans, and a hub name would start a download.
        if not timm.is_model(architecture):
            raise ValueError(f"encoder must name a model of timm, which has no {architecture!r}.")
        device = torch.get_default_device()
        try:
            with torch.device("cpu"), torch.inference_mode(False):
                self._build_model(architecture, in_channels, levels)
        except Exception as error:  # timm's models raise many types, AssertionError included.
            raise ValueError(
                f"encoder {architecture} is not a convolutional network ({error})."
            ) from error
        self.size_error: str | None = None
        # Non-persistent buffers are in no checkpoint, so on the meta device they would be lost.
        if device.type == "meta":
            return
        try:
            with torch.device("cpu"), torch.inference_mode(False):
                self._run_trial_step(in_channels)
        except Exception as error:
            self.size_error = f"encoder {architecture} does not take every input size ({error})."
        self.train().to(device)

    def _build_model(self, architecture: str, in_channels: int, levels: int) -> None:
        import timm

        full_model: Any = timm.create_model(architecture, features_only=True)
        strides = full_model.feature_info.reduction()
        indices = [index for index, stride in enumerate(strides) if stride <= 2**levels]
        self.model: Any = timm.create_model(
            architecture, features_only=True, in_chans=in_channels, out_indices=indices
        )
        info: Any = self.model.feature_info
        self.channels = dict(zip(info.reduction(), info.channels(), strict=True))
        if len(self.channels) < len(indices) or getattr(self.model, "output_fmt", "NCHW") != "NCHW":
            raise ValueError("its feature maps repeat a stride or are not in NCHW format")
        self.pruned_prefixes: tuple[str, ...] = ()
        if isinstance(
            self.model, timm.models.EfficientNetFeatures | timm.models.MobileNetV3Features
        ):
            stages = range(info.get("stage")[-1], len(self.model.blocks))
            self.pruned_prefixes = tuple(f"model.blocks.{stage}." for stage in stages)
            del self.model.blocks[stages.start :]
        for parent in list(self.model.modules()):
            for name, child in parent.named_children():
                if type(child) is timm.layers.BatchNormAct2d:
                    setattr(parent, name, NormActivation(child))

    @torch.enable_grad()
    def _run_trial_step(self, in_channels: int) -> None:
        """Check the output shapes, and freeze the unused parameters, which DDP would reject."""
        height, width = (max(self.channels) * multiple for multiple in _TRIAL_SIZE)
        levels = self.eval()(torch.ones(1, in_channels, height, width))
        shapes = [(1, count, height // s, width // s) for s, count in self.channels.items()]
        if [features.shape for features in levels] != shapes:
            raise ValueError("its feature maps are smaller than their strides imply")
        torch.stack([features.mean() for features in levels]).sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        self.zero_grad()

    def forward(self, stack: Tensor) -> list[Tensor]:
        # Some of these models round an odd size down.
        (height, width), step = stack.shape[2:], max(self.channels)
        levels = self.model(functional.pad(stack, (0, -width % step, 0, -height % step)))
        sizes = ((-(-height // stride), -(-width // stride)) for stride in self.channels)
        return [crop_features(features, size) for features, size in zip(levels, sizes, strict=True)]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Checkpoints of earlier releases contain the pruned stages."""
        pruned = tuple(prefix + stage for stage in self.pruned_prefixes)
        for key in [key for key in state if key.startswith(pruned)]:
            del state[key]
        super()._load_from_state_dict(state, prefix, *args)

    def accept_unpruned_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Let ``optimizer`` load a state that lists the parameters of the pruned stages."""
        *_, last_parameter = self.parameters()

        def drop_pruned_parameters(_: torch.optim.Optimizer, state: dict[str, Any]) -> None:
            state["param_groups"] = [dict(group) for group in state["param_groups"]]
            for group, stored in zip(optimizer.param_groups, state["param_groups"], strict=False):
                pruned_count = len(stored["params"]) - len(group["params"])
                for end, parameter in enumerate(group["params"], 1):
                    if parameter is last_parameter and pruned_count > 0:
                        stored["params"] = (
                            stored["params"][:end] + stored["params"][end + pruned_count :]
                        )

        if self.pruned_prefixes:
            optimizer.register_load_state_dict_pre_hook(drop_pruned_parameters)


class NormActivation(nn.Module):
    """timm's ``BatchNormAct2d`` as separate layers, with the same state-dict keys.

    ``convert_sync_batchnorm`` replaces any subclass of batch norm, and so drops its activation.
    """

    def __init__(self, fused: Any) -> None:
        super().__init__()
        options = (fused.eps, fused.momentum, fused.affine, fused.track_running_stats)
        self.norm = nn.BatchNorm2d(fused.num_features, *options)
        self.norm.load_state_dict(fused.state_dict(), strict=False)
        self.drop, self.act = fused.drop, fused.act
        self.register_state_dict_post_hook(_flatten_norm_keys)

    def forward(self, features: Tensor) -> Tensor:
        return self.act(self.drop(self.norm(features)))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in self.norm.state_dict():
            if prefix + name in state:
                state[f"{prefix}norm.{name}"] = state.pop(prefix + name)
        super()._load_from_state_dict(state, prefix, *args)


def _flatten_norm_keys(module: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    for name in module.norm.state_dict():
        state[prefix + name] = state.pop(f"{prefix}norm.{name}")
