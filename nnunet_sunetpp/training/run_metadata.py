"""Describes what a run uses, for the training record. A subclass may depart from its plans."""

import torch
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper

from nnunet_sunetpp.training.optimization import Schedule, StepSchedule
from nnunet_sunetpp.training.sampling import Batch
from nnunet_sunetpp.training.state import unwrap_module
from nnunet_sunetpp.training.step import TrainingStep


def describe_step(
    step: TrainingStep, schedule: Schedule, batch: Batch, initial_lr: float
) -> dict[str, str]:
    loss = unwrap_module(step.objective.loss)
    loss = unwrap_module(loss.loss) if isinstance(loss, DeepSupervisionWrapper) else loss
    modules = loss.modules() if isinstance(loss, torch.nn.Module) else ()
    weights = {name: getattr(loss, name, 1) for name in ("weight_ce", "weight_dice")}
    optimizer, device = step.state.optimizer, step.process_group.device
    batch_size, _, *patch_size = batch["data"].shape
    world_size = step.process_group.world_size
    dtype = step.objective.compute_types.get(device.type, torch.float32)
    return {
        "network": type(unwrap_module(step.state.network)).__name__,
        "patch": "×".join(map(str, patch_size)),
        "batch": str(batch_size) + f" on the first of {world_size} GPUs" * (world_size > 1),
        "loss": getattr(loss, "__name__", type(loss).__name__),
        "loss modules": " ".join(type(module).__name__ for module in modules),
        "loss weights": ", ".join(f"{name} {w}" for name, w in weights.items() if w != 1),
        "scheduler": type(schedule).__name__,
        "milestones": str(schedule.milestones) if isinstance(schedule, StepSchedule) else "",
        "optimiser": type(optimizer).__name__,
        "parameter groups": " ".join(str(optimizer).split()),
        "learning rate": str(optimizer.defaults.get("lr", initial_lr)),
        "precision": str(dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }
