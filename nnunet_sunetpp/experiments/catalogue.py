"""The named models, and their directory names in nnUNet_results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.lookup_hook import TRAINER_NAMES
from nnunet_sunetpp.settings import (
    SMALL_LESION_RECIPE,
    get_variable_name,
    serialize_value,
    validate_settings,
)
from nnunet_sunetpp.storage.model_versions import (
    join_version,
    needs_suffix,
    read_model_version,
    split_version,
)

DEFAULT_MODELS = ("sunetpp-tuned", "nnunet-2d", "sunetpp", "mfpnet")
BUDGET_OPTIONS = ("epochs", "minutes", "iterations", "batch_size", "seed")
PLANNERS = {
    "nnUNetPlans": "ExperimentPlanner",
    **{f"nnUNetResEncUNet{size}Plans": f"nnUNetPlannerResEnc{size}" for size in ("M", "L", "XL")},
    **{f"{n}{p}Plans": f"{n}{p}Planner" for n in ("SUNetPP", "MFPNet") for p in ("", "Paper")},
}


@dataclass(frozen=True)
class Model:
    """A trainer, plans and configuration. Settings add a configuration derived from ``parent``.

    ``variant`` names the fixed settings of a comparator, and ``changes`` holds the user's.
    ``version`` is that of the data set, or 0 if it is not stated.
    """

    trainer: str
    plans: str = "nnUNetPlans"
    parent: str = "2d"
    variant: str = ""
    fixed_settings: Mapping[str, Any] = field(default_factory=dict)
    changes: Mapping[str, Any] = field(default_factory=dict)
    version: int = 0
    has_version_suffix: bool = True

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.fixed_settings, **self.changes}

    @property
    def configuration(self) -> str:
        base = f"{self.parent}_{self.variant}" if self.variant else self.parent
        name = "+".join([base, *_format_assignments(self.changes)])
        return join_version(name, self.version if self.has_version_suffix else 0)

    @property
    def directory_name(self) -> str:
        return f"{self.trainer}__{self.plans}__{self.configuration}"

    @property
    def name(self) -> str:
        """The name that ``--models`` accepts for this model."""
        if self.version:
            return join_version(replace(self, version=0).name, self.version)
        for candidate, changes in (
            (self, []),
            (replace(self, changes={}), _format_assignments(self.changes)),
        ):
            for name, catalogue_model in CATALOGUE.items():
                if catalogue_model.directory_name == candidate.directory_name:
                    return ":".join([name, *changes])
        is_custom_trainer = self.trainer not in TRAINER_NAMES and not self.trainer.startswith(
            "nnUNetTrainer"
        )
        if is_custom_trainer and (self.plans, self.parent) == ("nnUNetPlans", "2d"):
            return ":".join([self.trainer, *_format_assignments(self.changes)])
        return self.directory_name

    def resolve_version(self, results: Path, current_version: int) -> Self:
        """Return the model as ``results`` names it. The default version is the current one."""
        version, unversioned = self.version or current_version, replace(self, version=0)
        has_suffix = needs_suffix(results / unversioned.directory_name, version, current_version)
        is_stated = has_suffix or current_version > 1
        return replace(self, version=version if is_stated else 0, has_version_suffix=has_suffix)

    def copy_with_changes(self, changes: Mapping[str, Any]) -> Self:
        validated_changes = validate_settings(changes)
        for name, value in validated_changes.items():
            if isinstance(value, str) and (set(value) & set("/\\+@") or "__" in value):
                raise SunetppError(
                    f"{name}={value} cannot be part of a model's name, which is a directory "
                    f"name. Set it with the variable {get_variable_name(name)}."
                )
        return replace(self, changes={**self.changes, **validated_changes})


_UNETPP = {"slices": 1, "residual": False, "squeeze_excitation": False, "upsampling": "bilinear"}
_UNET = _UNETPP | {"nested": False}

CATALOGUE = {
    "nnunet-2d": Model("BaselineTrainer"),
    "sunetpp": Model("SUNetPPTrainer"),
    "mfpnet": Model("MFPNetTrainer"),
    "sunetpp-tuned": Model("SUNetPPTunedTrainer"),
    "sunetpp-tuned-3d": Model("SUNetPPTunedTrainer", parent="3d_fullres"),
    "nnunet-2d-tuned": Model("BaselineTunedTrainer"),
    "mfpnet-tuned": Model("MFPNetTunedTrainer"),
    "sunetpp-small-lesion": Model("SUNetPPSmallLesionTrainer"),
    "nnunet-2d-small-lesion": Model(
        "BaselineTrainer", variant="small_lesion", fixed_settings=SMALL_LESION_RECIPE
    ),
    "nnunet-3d": Model("BaselineTrainer", parent="3d_fullres"),
    "nnunet-resenc": Model("BaselineTrainer", "nnUNetResEncUNetMPlans"),
    "nnunet-resenc-3d": Model("BaselineTrainer", "nnUNetResEncUNetMPlans", "3d_fullres"),
    "sunetpp-paper": Model("SUNetPPPaperTrainer", "SUNetPPPaperPlans"),
    "mfpnet-paper": Model("MFPNetPaperTrainer", "MFPNetPaperPlans"),
    "mfpnet1": Model("MFPNetTrainer", changes={"variant": 1}),
    "unet": Model("SUNetPPTrainer", variant="unet", fixed_settings=_UNET),
    "unetpp": Model("SUNetPPTrainer", variant="unetpp", fixed_settings=_UNETPP),
    "unet-add": Model(
        "SUNetPPTrainer", variant="unet_add", fixed_settings=_UNET | {"skips": "add"}
    ),
    "unet3plus": Model("UNet3PlusTrainer"),
    "r2unet": Model("R2UNetTrainer"),
    "medt": Model("MedTTrainer"),
    "nnunet-2d-5slices": Model("BaselineTrainer", changes={"slices": 5}),
    "sunetpp-1slice": Model("SUNetPPTrainer", changes={"slices": 1}),
}


def parse_model(text: str) -> Model:
    """Parse ``text``: a model, trainer or results directory name, with settings after colons.

    >>> parse_model("sunetpp:se_ratio=8").directory_name
    'SUNetPPTrainer__nnUNetPlans__2d+se_ratio=8'
    >>> parse_model("SUNetPPTrainer__nnUNetPlans__2d+slices=1").name
    'sunetpp-1slice'
    >>> parse_model("mfpnet@v2").directory_name
    'MFPNetTrainer__nnUNetPlans__2d@v2'
    """
    text, version = split_version(text)
    if version:
        return replace(parse_model(text), version=version)
    name, *changes = text.split(":")
    if name.lower() in CATALOGUE:
        return CATALOGUE[name.lower()].copy_with_changes(dict(map(parse_assignment, changes)))
    if name.isidentifier() and "__" not in name and not name.islower():  # A trainer's class name
        name = Model(name).directory_name
    if name.count("__") != 2 or not all(name.split("__")) or set(name) & set("/\\"):
        raise SunetppError(
            f"{name!r} is not a known model. Type one of {', '.join(CATALOGUE)}, a trainer's class "
            f"name, or the name of a results directory, as in nnUNetTrainer__nnUNetPlans__2d."
        )
    trainer, plans, configuration = name.split("__")
    base, *configuration_changes = (
        configuration.split("+") if "=" in configuration else [configuration]
    )
    model = Model(trainer, plans, base)
    matching_models = (m for m in CATALOGUE.values() if m.directory_name == model.directory_name)
    return next(matching_models, model).copy_with_changes(
        dict(map(parse_assignment, [*configuration_changes, *changes]))
    )


def get_versioned_name(directory: Path, current_version: int) -> str:
    """Return the name of ``directory``, with its version if the data set has several."""
    return join_version(directory.name, read_model_version(directory) * (current_version > 1))


def get_name_without_seed(directory_name: str) -> str:
    """
    >>> get_name_without_seed("SUNetPPTrainer__nnUNetPlans__2d+seed=2+slices=1")
    'sunetpp-1slice'
    """
    try:
        model = parse_model(directory_name)
    except SunetppError:  # A custom configuration name whose suffix is not a valid setting
        return directory_name
    return replace(model, changes={n: v for n, v in model.changes.items() if n != "seed"}).name


def get_held_out_directory(
    model_directory: Path, folds: Sequence[int | str], cohort: str = ""
) -> Path:
    name = f"test_set_{cohort}" if cohort else "test"
    return model_directory / f"{name}_folds_{'_'.join(map(str, folds))}"


def parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise SunetppError(f"Expected NAME=VALUE, as in slices=3, but got {text!r}.")
    return name.lower().replace("-", "_"), value


def _format_assignments(settings: Mapping[str, Any]) -> list[str]:
    return [
        f"{name}={'auto' if value is None else serialize_value(value)}"
        for name, value in sorted(settings.items())
    ]
