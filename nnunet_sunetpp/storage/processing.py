"""The entries of a model's plans that prediction needs. They include no case names or paths."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from nnunet_sunetpp.settings import Settings
from nnunet_sunetpp.slice_stacking import configure_stacking

FIXED_SIZE = "FixedSizePreprocessor"
RGB_SCHEME = "RGBTo01Normalization"
_PREPROCESSORS = ("DefaultPreprocessor", FIXED_SIZE)
_SCHEMES = (
    *("ZScoreNormalization", "CTNormalization", "NoNormalization", "RescaleTo01Normalization"),
    *("ClippedZScoreNormalization", "ClippedZScoreCTNormalization", RGB_SCHEME),
)
_STATISTICS = ("min", "percentile_00_5", "median", "mean", "percentile_99_5", "max", "std")
_SPLINES, _LINEAR = "resample_data_or_seg_to_shape", "resize_to_shape"
_SPLINE_ARGUMENTS = ("order", "order_z", "force_separate_z")
# These have no effect on the result of resampling an image or logits.
_NEUTRAL_ARGUMENTS = ("seg_tiebreak", "num_threads")
ANISOTROPY_THRESHOLD = 3
# The engine implements only these values.
_FIXED_ARGUMENTS = {"is_seg": False, "separate_z_anisotropy_threshold": ANISOTROPY_THRESHOLD}
VOLUME_READERS = ("SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient")
# nnU-Net's largest patches, for 80 GB of GPU memory, have a fifth of this.
_MAX_PATCH_VOXELS = 2**28


@dataclass(frozen=True)
class Resampling:
    """``order`` is the spline's. An axis that is resampled separately gets ``order_z``.

    ``function`` is a name. If the plans pass arguments that the engine does not implement, it is
    the call with those arguments, and so matches no built-in function.
    """

    function: str
    order: int
    order_z: int
    force_separate_z: bool | None

    @classmethod
    def from_configuration(cls, configuration: Mapping[str, Any], role: str) -> Self:
        function = configuration[f"resampling_fn_{role}"]
        arguments = configuration[f"resampling_fn_{role}_kwargs"]
        implemented = (*_NEUTRAL_ARGUMENTS, *(_SPLINE_ARGUMENTS if function == _SPLINES else ()))
        if custom := [
            f"{key}={value!r}"
            for key, value in arguments.items()
            if key not in implemented and (key, value) not in _FIXED_ARGUMENTS.items()
        ]:
            function = f"{function}({', '.join(custom)})"
        if function == _LINEAR:
            return cls(function, 1, 0, False)
        orders = arguments.get("order", 3), arguments.get("order_z", 0)
        return cls(function, *orders, arguments.get("force_separate_z", False))

    def to_json(self) -> dict[str, Any]:
        return {
            "function": self.function,
            "order": self.order,
            "order_z": self.order_z,
            "force_separate_z": self.force_separate_z,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        orders = stored["order"], stored["order_z"]
        return cls(stored["function"], *orders, stored["force_separate_z"])

    def is_built_in(self, orders: tuple[int, ...]) -> bool:
        is_known = self.function in (_SPLINES, _LINEAR)
        return is_known and self.order in orders and self.order_z in (0, 1)


@dataclass(frozen=True)
class Processing:
    """Sizes and spacings are in the order of the network's axes, after ``transpose_forward``.

    ``intensities`` has the statistics of each channel's labelled voxels in the training scans.
    ``slices`` is 1 for a 3D patch, whose slices the network itself stacks.
    An axis whose ``spacing`` is ``None`` is not resampled.
    """

    reader: str
    transpose_forward: list[int]
    median_spacing: list[float]
    spacing: list[float | None]
    patch_size: list[int]
    slices: int
    preprocessor: str
    resize: list[int]
    crop: list[int]
    normalization_schemes: list[str]
    use_mask_for_norm: list[bool]
    intensities: list[dict[str, float]]
    image_resampling: Resampling
    logit_resampling: Resampling

    @classmethod
    def from_plans(cls, plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> Self:
        settings = Settings.from_configuration(configuration)
        schemes = list(configuration["normalization_schemes"])
        by_modality = plans.get("foreground_intensity_properties_by_modality", {})  # nnU-Net 2.0
        by_channel = plans.get("foreground_intensity_properties_per_channel", by_modality)
        forward = list(map(int, plans["transpose_forward"]))
        backward = [forward.index(axis) for axis in range(3)]
        if list(plans.get("transpose_backward", backward)) != backward:
            raise ValueError("transpose_backward is not the inverse of transpose_forward")
        statistics = (by_channel.get(str(channel), {}) for channel in range(len(schemes)))
        return cls(
            plans["image_reader_writer"],
            forward,
            list(map(float, plans["original_median_spacing_after_transp"])),
            [None if mm is None else float(mm) for mm in configuration["spacing"]],
            list(map(int, configuration["patch_size"])),
            settings.slices if len(configuration["patch_size"]) == 2 else 1,
            configure_stacking(dict(configuration), 1)["preprocessor_name"],
            list(settings.resize or ()),
            list(settings.crop or ()),
            schemes,
            list(map(bool, configuration["use_mask_for_norm"])),
            [
                {key: float(values[key]) for key in _STATISTICS if key in values}
                for values in statistics
            ],
            Resampling.from_configuration(configuration, "data"),
            Resampling.from_configuration(configuration, "probabilities"),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "reader": self.reader,
            "transpose_forward": self.transpose_forward,
            "median_spacing": self.median_spacing,
            "spacing": self.spacing,
            "patch_size": self.patch_size,
            "slices": self.slices,
            "preprocessor": self.preprocessor,
            "resize": self.resize,
            "crop": self.crop,
            "normalization_schemes": self.normalization_schemes,
            "use_mask_for_norm": self.use_mask_for_norm,
            "intensities": self.intensities,
            "image_resampling": self.image_resampling.to_json(),
            "logit_resampling": self.logit_resampling.to_json(),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Raise ValueError, TypeError or KeyError unless the engine can work with the values."""
        parsed = cls(
            reader=stored["reader"],
            transpose_forward=stored["transpose_forward"],
            median_spacing=stored["median_spacing"],
            spacing=stored["spacing"],
            patch_size=stored["patch_size"],
            slices=stored["slices"],
            preprocessor=stored["preprocessor"],
            resize=stored["resize"],
            crop=stored["crop"],
            normalization_schemes=stored["normalization_schemes"],
            use_mask_for_norm=stored["use_mask_for_norm"],
            intensities=stored["intensities"],
            image_resampling=Resampling.from_json(stored["image_resampling"]),
            logit_resampling=Resampling.from_json(stored["logit_resampling"]),
        )
        resized_and_cropped = [*parsed.resize[:-2], *parsed.crop]
        sizes = [[*parsed.patch_size, parsed.slices], parsed.resize, resized_and_cropped]
        if not (
            isinstance(parsed.reader, str)
            and sorted(parsed.transpose_forward) == [0, 1, 2]
            and len(parsed.patch_size) == len(parsed.spacing) in (2, 3)
            and all(isinstance(edge, int) and edge > 0 for size in sizes for edge in size)
            and all(
                mm is not None and 0 < mm < math.inf
                for mm in (*parsed.spacing, *parsed.median_spacing)
            )
            and max(map(math.prod, sizes)) <= _MAX_PATCH_VOXELS
            and len(parsed.normalization_schemes)
            == len(parsed.use_mask_for_norm)
            == len(parsed.intensities)
            and all(
                isinstance(v, int | float)
                for statistics in parsed.intensities
                for v in statistics.values()
            )
            and not parsed.custom_steps
        ):
            raise ValueError("its preprocessing is not valid")
        return parsed

    def get_target_spacing(self, source_spacing: Iterable[float]) -> list[float]:
        """The network's spacing on all three axes. A 2D model keeps the slice distance."""
        pairs = zip([None, *self.spacing][-3:], source_spacing, strict=True)
        return [source if target is None else target for target, source in pairs]

    @property
    def has_reorienting_reader(self) -> bool:
        return self.reader.endswith("WithReorient")

    @property
    def transpose_backward(self) -> list[int]:
        return [self.transpose_forward.index(axis) for axis in range(3)]

    @property
    def custom_preprocessing(self) -> list[str]:
        """The preprocessing steps that only nnU-Net implements."""
        steps = [name for name in self.normalization_schemes if name not in _SCHEMES]
        if self.preprocessor not in _PREPROCESSORS:
            steps.append(self.preprocessor)
        if not self.image_resampling.is_built_in((0, 1, 3)):
            steps.append(self.image_resampling.function)
        return steps

    @property
    def has_custom_logit_resampling(self) -> bool:
        """Whether only nnU-Net implements the resampling of the logits to the source grid."""
        return not self.logit_resampling.is_built_in((0, 1))

    @property
    def custom_steps(self) -> list[str]:
        """The entries of the plans that a packed model cannot hold."""
        steps = self.custom_preprocessing
        steps += [self.logit_resampling.function] if self.has_custom_logit_resampling else []
        steps += ["a spacing of null"] if None in self.spacing else []
        return list(dict.fromkeys(steps))
