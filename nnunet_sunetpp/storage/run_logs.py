"""Reads run metadata from nnU-Net's debug.json and logs, for runs without a training record.

debug.json holds the trainer's attributes as text. A trainer from another package may ignore the
plans, so values that debug.json lacks are omitted for it.
"""

import re
from pathlib import Path
from typing import Any

from nnunet_sunetpp.lookup_hook import TRAINER_NAMES
from nnunet_sunetpp.storage.checkpoint import Checkpoint
from nnunet_sunetpp.storage.documents import read_json_or_empty

# The settings that apply to any trainer, and the corresponding attributes of nnUNetTrainer.
TRAINER_ATTRIBUTES = {
    "epochs": "num_epochs",
    "iterations": "num_iterations_per_epoch",
    "batch_size": "batch_size",
}
_WRAPPERS = ("OptimizedModule", "DistributedDataParallel")
_LOSS_WRAPPERS = ("OptimizedModule", "DeepSupervisionWrapper")


def _read_logs(fold_directory: Path) -> str:
    logs = sorted(fold_directory.glob("training_log_*.txt"), key=lambda path: path.stat().st_mtime)
    return "".join(log.read_text(errors="replace") for log in logs)


def read_logged_progress(fold_directory: Path) -> tuple[int, float | None]:
    text = _read_logs(fold_directory)
    finished_epochs = re.findall(
        r": Epoch (\d+) *\n(?:(?!.*: Epoch \d).*\n)*?.*Epoch time: ([\d.]+) s", text
    )
    return (
        (int(finished_epochs[-1][0]) + 1, float(finished_epochs[-1][1]))
        if finished_epochs
        else (0, None)
    )


def read_logged_budget(fold_directory: Path) -> dict[str, int]:
    debug = read_json_or_empty(fold_directory / "debug.json")
    texts = {name: debug.get(attribute, "") for name, attribute in TRAINER_ATTRIBUTES.items()}
    return {name: int(text) for name, text in texts.items() if text.isdecimal()}


def read_logged_metadata(checkpoint: Checkpoint, configuration: dict[str, Any]) -> dict[str, str]:
    debug = read_json_or_empty(checkpoint.path.with_name("debug.json"))
    device = debug.get("device", "").partition(":")[0]
    dtype = re.search(rf"'{device}': torch\.(\w+)", debug.get("compute_types", ""))
    patch = re.search(r"'patch_size': [\[(]([\d, ]+)", debug.get("configuration_manager", ""))
    losses = re.findall(r"(\w+)\(", debug.get("loss", ""))
    # The default repr is "<module.Name object at ...>", and a dataclass's is "Name(...)".
    scheduler = re.match(r"(?:<\S*\.)?(\w+)(?: object|\()", debug.get("lr_scheduler", ""))
    milestones = re.search(r"milestones=\((.*)\)\)$", debug.get("lr_scheduler", ""))
    logged = {
        "network": None if debug.get("network") in _WRAPPERS else debug.get("network"),
        "patch": patch and patch[1].replace(", ", "×"),
        # With several GPUs, batch_size is that of one rank.
        "batch": debug.get("batch_size") if debug.get("is_ddp") == "False" else None,
        "loss": next((name for name in losses if name not in _LOSS_WRAPPERS), None),
        "loss modules": " ".join(losses),
        "scheduler": scheduler and scheduler[1] != "TimeBudget" and scheduler[1],
        "milestones": milestones and milestones[1],
        "deep supervision": debug.get("enable_deep_supervision", "").lower(),
        "optimiser": debug.get("optimizer", "").partition(" ")[0],
        "parameter groups": debug.get("optimizer"),
        "learning rate": debug.get("initial_lr"),
        "precision": dtype and dtype[1],
        "device": debug.get("gpu_name") or device,
    }
    planned = {}
    if checkpoint.trainer_name in (*TRAINER_NAMES, "nnUNetTrainer"):
        planned = {
            "network": configuration["architecture"]["network_class_name"].rpartition(".")[2],
            "patch": "×".join(map(str, configuration["patch_size"])),
            "batch": str(configuration["batch_size"]),
        }
    if checkpoint.trainer_name == "nnUNetTrainer" and device:
        planned["precision"] = "float16" if device == "cuda" else "float32"
    if pasted := re.findall(r"pasted as lesions: (.*)", _read_logs(checkpoint.path.parent)):
        planned["pasted labels"] = " ".join(re.findall(r"\b\d+\b", pasted[-1]))
    return planned | {name: value for name, value in logged.items() if value}
