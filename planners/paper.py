"""Plans a paper's fixed-size preprocessing."""

from typing import Any, ClassVar

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.paper_preprocessing import compute_crop_box
from nnunet_sunetpp.planners.base import SliceNetworkPlanner
from nnunet_sunetpp.planners.preprocessing import FixedSizePreprocessor, resize_to_shape
from nnunet_sunetpp.training.memory_budget import estimate_max_batch_size


class PaperPlanner(SliceNetworkPlanner):
    """The patch is the whole resized slice, and the batch is the paper's wherever it fits."""

    paper_batch_size: ClassVar[int]

    def determine_transpose(self) -> tuple[list[int], list[int]]:
        """Keep the axis order, unless a spacing exceeds ``anisotropy_threshold`` × the first."""
        spacing = self.determine_fullres_target_spacing()
        if spacing.max() > self.anisotropy_threshold * spacing[0]:
            return super().determine_transpose()
        return [0, 1, 2], [0, 1, 2]

    def fit_to_memory(self, configuration: dict[str, Any]) -> None:
        self._check_sizes()
        shape = np.median(self.dataset_fingerprint["shapes_after_crop"], axis=0).astype(int)
        transposed_shape = shape[self.determine_transpose()[0]].tolist()
        _, target = compute_crop_box(transposed_shape, self.settings.resize, self.settings.crop)
        patch_size, memory_gb = target[1:], self.UNet_vram_target_GB
        # The trainer turns activation checkpointing on when the batch needs it.
        max_batch_size = estimate_max_batch_size(
            self.network, patch_size, memory_gb, checkpointing=True
        )
        if max_batch_size < self.UNet_min_batch_size:
            raise SunetppError(
                f"Two slices of {patch_size[0]}×{patch_size[1]} do not fit in {memory_gb} GB. "
                f"Type a larger -gpu_memory_target, or a smaller SUNETPP_RESIZE."
            )
        configuration.update(
            preprocessor_name=FixedSizePreprocessor.__name__,
            patch_size=patch_size,
            batch_size=min(self.paper_batch_size, max_batch_size),
            median_image_size_in_voxels=patch_size,
            use_mask_for_norm=[False] * len(configuration["use_mask_for_norm"]),
        )
        for role in ("data", "seg", "probabilities"):
            configuration[f"resampling_fn_{role}"] = resize_to_shape.__name__
            configuration[f"resampling_fn_{role}_kwargs"] = {"is_seg": role == "seg"}

    def _check_sizes(self) -> None:
        resize = self.settings.resize or ()
        crop = self.settings.crop or resize[-2:]
        if len(resize) not in (2, 3):
            raise SunetppError(
                "The setting resize must give rows and columns, with or without a slice count "
                "before them. Type, for example, SUNETPP_RESIZE=384,384 or "
                "SUNETPP_RESIZE=90,512,512."
            )
        if len(crop) != 2 or any(np.greater(crop, resize[-2:])):
            raise SunetppError(
                "The setting crop must give rows and columns that fit within the resized slice, "
                f"but it is {crop}. Type, for example, SUNETPP_CROP={resize[-2]},{resize[-1]}."
            )
