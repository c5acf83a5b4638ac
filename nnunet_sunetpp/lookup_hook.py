"""Lets nnU-Net find this package's trainers, planners and preprocessing by name.

nnU-Net looks classes up by scanning its own packages, in ``recursive_find_python_class``.
``nnunet_sunetpp.pth`` calls :func:`install` whenever Python starts, spawned workers included.
If that process later imports the look-up, it is wrapped so that it also knows the names below.
If the process is one of nnU-Net's commands, it also shows our errors without a traceback.
nnUNetv2_train gains one check, so that no trainer overwrites a model's earlier version.
Nothing else of nnU-Net is altered, and ``pip uninstall`` removes the hook.

This runs at every start-up, so the module imports nothing that Python has not loaded already.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

LOOKUP_MODULE = "nnunetv2.utilities.find_class_by_name"
TRAINING_MODULE = "nnunetv2.run.run_training"
# The entry-point group in which other packages register trainers.
TRAINER_ENTRY_POINTS = "nnunet_sunetpp.trainers"

# The package that nnU-Net searches -> a name -> our module that defines it.
# Stored plans and checkpoints hold these names, so none may ever be dropped.
EXTENSIONS = {
    "nnunetv2.training.nnUNetTrainer": {
        "BaselineTrainer": "trainers.sunetpp",
        "SUNetPPTrainer": "trainers.sunetpp",
        "SUNetPPSmallLesionTrainer": "trainers.sunetpp",
        "SUNetPPPaperTrainer": "trainers.sunetpp",
        "SUNetPPTunedTrainer": "trainers.sunetpp",
        "MFPNetTunedTrainer": "trainers.sunetpp",
        "BaselineTunedTrainer": "trainers.sunetpp",
        "MFPNetTrainer": "trainers.sunetpp",
        "MFPNetPaperTrainer": "trainers.sunetpp",
        "UNet3PlusTrainer": "trainers.sunetpp",
        "R2UNetTrainer": "trainers.sunetpp",
        "MedTTrainer": "trainers.sunetpp",
    },
    "nnunetv2.experiment_planning": {
        "SUNetPPPlanner": "planners.sunetpp",
        "SUNetPPPaperPlanner": "planners.sunetpp",
        "MFPNetPlanner": "planners.sunetpp",
        "MFPNetPaperPlanner": "planners.sunetpp",
        "PartialFingerprintExtractor": "planners.fingerprint",
    },
    "nnunetv2.preprocessing": {
        "SliceStackingPreprocessor": "planners.preprocessing",
        "FixedSizePreprocessor": "planners.preprocessing",
    },
    "nnunetv2.preprocessing.normalization": {
        "ClippedZScoreNormalization": "planners.preprocessing",
        "ClippedZScoreCTNormalization": "planners.preprocessing",
    },
    "nnunetv2.preprocessing.resampling": {
        "resize_to_shape": "planners.preprocessing",
    },
}
TRAINER_NAMES = tuple(EXTENSIONS["nnunetv2.training.nnUNetTrainer"])


def _extend_lookup(module: "Any") -> None:
    from functools import wraps
    from importlib import import_module
    from importlib.metadata import entry_points

    original_lookup = module.recursive_find_python_class

    @wraps(original_lookup)
    def find_class(
        folder: str, class_name: str, current_module: str, *args: "Any", **kwargs: "Any"
    ) -> "Any":
        module_name = EXTENSIONS.get(current_module, {}).get(class_name)
        if module_name is not None:
            return getattr(import_module(f"nnunet_sunetpp.{module_name}"), class_name)
        found_class = original_lookup(folder, class_name, current_module, *args, **kwargs)
        if found_class is None and current_module == "nnunetv2.training.nnUNetTrainer":
            plugin_entries = entry_points(group=TRAINER_ENTRY_POINTS, name=class_name)
            return next((entry.load() for entry in plugin_entries), None)
        return found_class

    module.recursive_find_python_class = find_class


def _add_version_check(module: "Any") -> None:
    from functools import wraps
    from importlib import import_module

    original_load = module.maybe_load_checkpoint

    @wraps(original_load)
    def load_checkpoint(
        nnunet_trainer: "Any",
        continue_training: bool,
        validation_only: bool,
        *args: "Any",
        **kwargs: "Any",
    ) -> "Any":
        if not hasattr(nnunet_trainer, "dataset_snapshot"):  # This package's trainers check it.
            checks = import_module("nnunet_sunetpp.trainers.version_check")
            checks.check_training_version(nnunet_trainer, continue_training or validation_only)
        return original_load(nnunet_trainer, continue_training, validation_only, *args, **kwargs)

    module.maybe_load_checkpoint = load_checkpoint


def _install_hook_in_nnunet_commands() -> None:
    """nnU-Net's commands catch nothing. Any other program keeps its own ``sys.excepthook``."""
    from pathlib import Path

    program = Path(sys.argv[0] if sys.argv else "").absolute()
    is_nnunet_module = program.is_relative_to(sys.modules["nnunetv2"].__path__[0])
    if is_nnunet_module if program.suffix == ".py" else program.name.startswith("nnUNetv2_"):
        from nnunet_sunetpp.errors import install_exception_hook

        install_exception_hook()


class _LookupFinder:
    """Delegates two modules to the other finders, and patches each after it has loaded."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in (LOOKUP_MODULE, TRAINING_MODULE):
            return None
        other_finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in other_finders)), None
        )
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_extend(module: "ModuleType") -> None:
            execute(module)
            if module.__name__ == LOOKUP_MODULE:
                _extend_lookup(module)
                _install_hook_in_nnunet_commands()
            elif module.__name__ == TRAINING_MODULE:
                _add_version_check(module)

        loader.exec_module = execute_and_extend
        return spec


def install() -> None:
    """Register the hook. Calling this again changes nothing."""
    if not any(isinstance(finder, _LookupFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _LookupFinder())
