"""The planners of MFP-Net and SUNet++."""

from typing import Any

from nnunet_sunetpp.networks import MFPNet, SUNetPP
from nnunet_sunetpp.planners.base import SliceNetworkPlanner
from nnunet_sunetpp.planners.paper import PaperPlanner
from nnunet_sunetpp.planners.preprocessing import (
    ClippedZScoreCTNormalization,
    ClippedZScoreNormalization,
)


class MFPNetPlanner(SliceNetworkPlanner):
    """Writes ``MFPNetPlans``: nnU-Net's preprocessing, with patch and batch sized for MFP-Net."""

    network_class = MFPNet


class MFPNetPaperPlanner(PaperPlanner):
    """Writes ``MFPNetPaperPlans``: slices scaled to 384×384, and their middle 256 rows kept."""

    network_class = MFPNet
    paper_batch_size = 32

    def get_default_settings(self) -> dict[str, Any]:
        paper_settings = {"resize": (384, 384), "crop": (256, 384), "wide_branches": True}
        return super().get_default_settings() | paper_settings


class SUNetPPPlanner(SliceNetworkPlanner):
    """Writes ``SUNetPPPlans``: nnU-Net's preprocessing, with patch and batch sized for SUNet++."""

    network_class = SUNetPP


class SUNetPPPaperPlanner(PaperPlanner):
    """Writes ``SUNetPPPaperPlans``: 90×512×512 volumes, clipped and standardised."""

    network_class = SUNetPP
    paper_batch_size = 10

    def get_default_settings(self) -> dict[str, Any]:
        return super().get_default_settings() | {"resize": (90, 512, 512), "crop": None}

    def determine_normalization_scheme_and_whether_mask_is_used_for_norm(
        self,
    ) -> tuple[list[str], list[bool]]:
        nnunet_schemes, use_mask = (
            super().determine_normalization_scheme_and_whether_mask_is_used_for_norm()
        )
        schemes = [
            ClippedZScoreCTNormalization
            if name == "CTNormalization"
            else ClippedZScoreNormalization
            for name in nnunet_schemes
        ]
        return [scheme.__name__ for scheme in schemes], use_mask
