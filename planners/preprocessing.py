"""The preprocessing that plans name: stacks of slices, and the papers' normalisation and size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.normalization.default_normalization_schemes import ImageNormalization
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch.nn import functional

from nnunet_sunetpp.imaging.paper_preprocessing import compute_clipped_z_score, compute_crop_box
from nnunet_sunetpp.nnunet_compat import compute_location_properties
from nnunet_sunetpp.settings import Settings
from nnunet_sunetpp.slice_stacking import configure_stacking, stack_slices


class SliceStackingPreprocessor(DefaultPreprocessor):
    """Runs the preprocessor that made the training data, then stacks the slices.

    ``nnUNetv2_predict`` runs whichever preprocessor the plans.json in the model directory names. A
    trainer names this one there, even when it trained on ``nnUNetPlans``.
    """

    def run_case_npy(
        self,
        data: np.ndarray,
        seg: np.ndarray | None,
        properties: dict[str, Any],
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: dict[str, Any],
    ) -> tuple[np.ndarray, np.ndarray | None, dict[str, Any]]:
        data, seg, properties = self._build_base_preprocessor(configuration_manager).run_case_npy(
            data, seg, properties, plans_manager, configuration_manager, dataset_json
        )
        slices = Settings.from_configuration(configuration_manager.configuration).slices
        return stack_slices(data, slices), seg, properties

    def run_case_save(
        self,
        output_filename_truncated: str,
        image_files: list[str],
        seg_file: str,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: dict[str, Any],
    ) -> None:
        """Save unstacked data, in case a model's plans are reused to preprocess training data."""
        self._build_base_preprocessor(configuration_manager).run_case_save(
            output_filename_truncated,
            image_files,
            seg_file,
            plans_manager,
            configuration_manager,
            dataset_json,
        )

    def _build_base_preprocessor(
        self, configuration_manager: ConfigurationManager
    ) -> DefaultPreprocessor:
        unstacked = ConfigurationManager(configure_stacking(configuration_manager.configuration, 1))
        return unstacked.preprocessor_class(verbose=self.verbose)


class ClippedZScoreNormalization(ImageNormalization):
    """Clips to the 1st and 99th percentiles and standardises. Zero background becomes −9."""

    leaves_pixels_outside_mask_at_zero_if_use_mask_for_norm_is_true = False
    is_ct = False

    def run(self, image: np.ndarray, seg: np.ndarray | None = None) -> np.ndarray:
        return compute_clipped_z_score(image, self.is_ct).astype(self.target_dtype, copy=False)


class ClippedZScoreCTNormalization(ClippedZScoreNormalization):
    """In CT, zero is water, so the background is the voxels up to the 1st percentile."""

    is_ct = True


def resize_to_shape(
    data: np.ndarray | torch.Tensor,
    new_shape: Sequence[int],
    current_spacing: Sequence[float] = (),
    new_spacing: Sequence[float] = (),
    is_seg: bool = False,
) -> np.ndarray:
    """Resize ``(channels, z, y, x)``: linearly, or labels by their nearest neighbour."""
    resized = functional.interpolate(
        torch.as_tensor(data)[None].float(),
        [int(edge) for edge in new_shape],
        mode="nearest-exact" if is_seg else "trilinear",
    )[0].numpy()
    return resized.astype(np.int16) if is_seg else resized


class FixedSizePreprocessor(DefaultPreprocessor):
    """Crops and resizes as the settings ``resize`` and ``crop`` say, and then normalises.

    As in both papers, every scan gets one shape, whatever its spacing.
    """

    def run_case_npy(
        self,
        data: np.ndarray,
        seg: np.ndarray | None,
        properties: dict[str, Any],
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: dict[str, Any],
    ) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        axes = [0, *(axis + 1 for axis in plans_manager.transpose_forward)]
        shape = data.transpose(axes).shape[1:]
        settings = Settings.from_configuration(configuration_manager.configuration)
        box, target = compute_crop_box(shape, settings.resize, settings.crop)
        window = (slice(None), *(slice(*bounds) for bounds in box))
        properties["shape_before_cropping"] = shape
        properties["bbox_used_for_cropping"] = box
        properties["shape_after_cropping_and_before_resampling"] = tuple(b - a for a, b in box)

        data = resize_to_shape(data.transpose(axes)[window].astype(np.float32), target)
        if seg is None:
            labels = np.zeros((1, *target), np.int16)
        else:
            labels = resize_to_shape(
                seg.transpose(axes)[window].astype(np.float32), target, is_seg=True
            )
            label_manager = plans_manager.get_label_manager(dataset_json)
            properties.update(compute_location_properties(labels, label_manager))
        intensities = plans_manager.foreground_intensity_properties_per_channel
        return self._normalize(data, labels, configuration_manager, intensities), labels, properties
