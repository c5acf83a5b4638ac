"""Samples and reads the labelled cases of a raw data set, in any of nnU-Net's file formats."""

from collections.abc import Sequence

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.volumes.files import read_channels, read_volume
from nnunet_sunetpp.storage.dataset import CaseFiles


def read_training_case(files: CaseFiles) -> tuple[list[Volume], np.ndarray]:
    """Return the channels and the mask, all on the first channel's grid.

    As in training, they are matched by voxel index, regardless of their headers.
    """
    channels = [channel for path in files.images for channel in read_channels(path, [])]
    mask = read_volume(files.mask, []).array
    if any(channel.array.shape != mask.shape for channel in channels):
        raise SunetppError(f"{files.mask} does not have the size of its scan.")
    return [Volume(channel.array, channels[0].grid) for channel in channels], mask


def sample_cases(cases: Sequence[CaseFiles], max_count: int) -> list[CaseFiles]:
    """Return up to ``max_count`` of ``cases``, at evenly spaced indices."""
    indices = np.linspace(0, len(cases) - 1, min(max_count, len(cases)))
    return [cases[round(index)] for index in indices]
