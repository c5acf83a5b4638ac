"""SUNet++ and MFP-Net for nnU-Net v2, with tools to convert data, compare models and predict.

Example:
    ```python
    from nnunet_sunetpp import compare, crossval

    crossval(7, ["nnunet-2d", "sunetpp"])
    comparison, report = compare(7)
    ```
"""

# Every Python start-up imports this file through nnunet_sunetpp.pth, so it imports nothing.
# A public name is loaded when it is first used.
__version__ = "0.1.0"

_DEFINED_IN = {
    "Predictor": "inference.predictor",
    "Settings": "settings",
    "SunetppError": "errors",
    "Trainer": "trainers.base",
    "compare": "experiments.compare",
    "convert": "dataset_conversion",
    "crossval": "experiments.crossval",
    "evaluate": "experiments.evaluate",
    "info": "inference.model_card",
    "pack": "inference.packing",
    "predict": "inference.predict",
}
__all__ = [
    "Predictor",
    "Settings",
    "SunetppError",
    "Trainer",
    "compare",
    "convert",
    "crossval",
    "evaluate",
    "info",
    "pack",
    "predict",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nnunet_sunetpp.dataset_conversion import convert
    from nnunet_sunetpp.errors import SunetppError
    from nnunet_sunetpp.experiments.compare import compare
    from nnunet_sunetpp.experiments.crossval import crossval
    from nnunet_sunetpp.experiments.evaluate import evaluate
    from nnunet_sunetpp.inference.model_card import info
    from nnunet_sunetpp.inference.packing import pack
    from nnunet_sunetpp.inference.predict import predict
    from nnunet_sunetpp.inference.predictor import Predictor
    from nnunet_sunetpp.settings import Settings
    from nnunet_sunetpp.trainers.base import Trainer
else:  # Hidden from type checkers, which would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _DEFINED_IN:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
