"""Reads and validates nnU-Net's plans, and resolves a data set's image reader.

nnU-Net calls any object that the plans name. A model's plans are untrusted, so each name must
resolve to a class or function of the expected kind, and only allowlisted modules are imported.
"""

import inspect
import io
import os
import pydoc
from collections.abc import Callable, Collection, Mapping
from contextlib import redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any

import nnunetv2
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.settings import NETWORK_MODULES_VARIABLE
from nnunet_sunetpp.storage.documents import make_corrupt_file_error, read_json

_REQUIRED_KEYS = (
    "dataset_name",
    "plans_name",
    "configurations",
    "transpose_forward",
    "image_reader_writer",
)
_NETWORK_MODULES = ("nnunet_sunetpp.networks", "dynamic_network_architectures", "torch.nn")


def read_plans(path: Path) -> dict[str, Any]:
    plans = read_json(path)
    if missing := [key for key in _REQUIRED_KEYS if key not in plans]:
        raise make_corrupt_file_error(path, f"it has no {missing[0]}")
    return plans


def find_reader_class(name: str) -> Any:
    _, reader = CheckedPlans._resolve_name("imageio", name)
    if not _make_class_predicate("read_images")(reader):
        raise SunetppError(f"The plans name the image reader {name}, which is not installed.")
    return reader


class CheckedPlans(PlansManager):
    def __init__(self, path: Path) -> None:
        super().__init__(read_plans(path))
        self.path = path

    @property
    def image_reader_writer_class(self) -> Any:
        reader = self._resolve_name("imageio", self.plans["image_reader_writer"])
        return self._validate_object(
            reader, _make_class_predicate("read_images"), "an image reader"
        )

    @property
    def label_manager_class(self) -> Any:
        if (name := self.plans.get("label_manager", "LabelManager")) == "LabelManager":
            return LabelManager
        manager = self._resolve_name("utilities.label_handling", name)
        return self._validate_object(
            manager, _make_class_predicate("apply_inference_nonlin"), "a label manager"
        )

    def get_validated_configuration(self, name: str) -> ConfigurationManager:
        """Return the configuration ``name``, after validating the objects that it names."""
        try:
            configuration = self.get_configuration(name)
            entry = configuration.configuration
            preprocessors = [entry[key] for key in entry if key.endswith("preprocessor_name")]
            resamplers = [entry[f"resampling_fn_{r}"] for r in ("data", "seg", "probabilities")]
            schemes = configuration.normalization_schemes
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise make_corrupt_file_error(
                self.path, f"its configuration {name} is missing or incomplete"
            ) from error
        for package, names, predicate, kind in (
            (
                "preprocessing",
                preprocessors,
                _make_class_predicate("run_case_npy"),
                "a preprocessor",
            ),
            ("preprocessing.normalization", schemes, _is_normaliser, "a normalisation scheme"),
            ("preprocessing.resampling", resamplers, _is_resampler, "a resampling function"),
        ):
            for object_name in set(map(str, names)):
                self._validate_object(self._resolve_name(package, object_name), predicate, kind)
        return configuration

    def check_network(
        self, configuration: ConfigurationManager, extra_modules: Collection[str] = ()
    ) -> None:
        """Validate the network's classes. ``extra_modules`` extends the module allowlist."""
        user_modules = os.environ.get(NETWORK_MODULES_VARIABLE, "").replace(",", " ").split()
        modules = tuple(
            f"{module}." for module in (*_NETWORK_MODULES, *extra_modules, *user_modules)
        )
        arguments = configuration.network_arch_init_kwargs
        layers = (arguments.get(key) for key in configuration.network_arch_init_kwargs_req_import)
        for name in map(str, (configuration.network_arch_class_name, *filter(None, layers))):
            if not name.startswith(modules) or ".__" in name:
                raise SunetppError(
                    f"{self.path} asks to import {name}, and importing a module runs its code. If "
                    f"that is your own network, allow its module by setting the environment "
                    f"variable {NETWORK_MODULES_VARIABLE}={name.rpartition('.')[0]}."
                )
            resolved = (name, pydoc.locate(name))
            self._validate_object(
                resolved, lambda candidate: _is_layer(candidate, modules), "a network or a layer"
            )

    @staticmethod
    @cache
    def _resolve_name(package: str, name: str) -> tuple[str, Any]:
        directory = Path(nnunetv2.__path__[0], *package.split("."))
        return name, recursive_find_python_class(str(directory), str(name), f"nnunetv2.{package}")

    def _validate_object(
        self, resolved: tuple[str, Any], predicate: Callable[[Any], bool], kind: str
    ) -> Any:
        name, candidate = resolved
        if candidate is None:
            raise SunetppError(
                f"{self.path} needs {name}, which is not installed. Install the package that the "
                f"model was trained with."
            )
        if not predicate(candidate):
            raise SunetppError(
                f"{self.path} names {name} as {kind}, but it is something else. The model was not "
                "loaded."
            )
        return candidate


def _make_class_predicate(method: str) -> Callable[[Any], bool]:
    return lambda candidate: inspect.isclass(candidate) and hasattr(candidate, method)


_is_normaliser = _make_class_predicate(
    "leaves_pixels_outside_mask_at_zero_if_use_mask_for_norm_is_true"
)


def _is_resampler(candidate: Any) -> bool:
    return inspect.isfunction(candidate) and "new_shape" in inspect.signature(candidate).parameters


def _is_layer(candidate: Any, modules: tuple[str, ...]) -> bool:
    """Check ``__module__`` too, since a name can resolve to a class imported from elsewhere."""
    is_module = inspect.isclass(candidate) and issubclass(candidate, nn.Module)
    return is_module and f"{candidate.__module__}.".startswith(modules)


def detect_reader_class(dataset_json: Mapping[str, Any], example: Path | None) -> Any:
    """Return the class that ``dataset_json`` names, or the first one that can read ``example``."""
    # nnU-Net prints a traceback for each reader that fails, as the 2D one does on a 3D TIFF.
    with redirect_stderr(io.StringIO()) as tracebacks:
        try:
            return determine_reader_writer_from_dataset_json(
                dataset_json, example and str(example), verbose=False
            )
        except RuntimeError as error:
            cause = tracebacks.getvalue().strip().rpartition("\n")[2] or error
            raise SunetppError(
                f"No reader of nnU-Net can read {example or 'the data set'} ({cause}). Check that "
                f"file, and file_ending in dataset.json."
            ) from error
