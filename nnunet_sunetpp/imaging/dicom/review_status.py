"""Recognises this package's own automatic structures that nobody has approved or edited.

Each automatic structure is exported with a checksum of its voxels in its description. Voxels are
compared, not bytes, so the checksum survives a program that only saves the file again.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
from pydicom import Dataset

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.geometry import Grid

MANUFACTURER = "nnunet-sunetpp"
AUTOMATIC_LABEL = "AUTO_UNAPPROVED"
AUTOMATIC_DESCRIPTION = "Automatic segmentation, unapproved, for research use"
_CHECKSUM_PREFIX = f"{MANUFACTURER} voxel checksum "


def format_voxel_checksum(mask: np.ndarray) -> str:
    """``mask`` is on the grid of the source series."""
    digest = hashlib.sha256(np.flatnonzero(mask).astype("<i8").tobytes())
    return _CHECKSUM_PREFIX + digest.hexdigest()[:16]


def is_unreviewed(
    dataset: Dataset,
    algorithm_type: object,
    description: object,
    draw: Callable[[Grid, list[str]], np.ndarray] | None,
    all_series: Iterable[Series],
    has_exported_shape: Callable[[Grid], bool] = lambda grid: True,
) -> bool:
    """Whether one structure of ``dataset`` is our own output: unapproved, automatic and unedited.

    ``algorithm_type``, ``description`` and ``draw`` are the structure's. If ``description`` has no
    checksum, as in earlier releases, ``has_exported_shape`` decides whether it is unedited.
    """
    checksum = re.search(_CHECKSUM_PREFIX + "[0-9a-f]{16}", str(description))
    keywords = ("Manufacturer", "StructureSetLabel", "ContentLabel", "SeriesDescription")
    has_marker = any(
        dataset.get(keyword) in (MANUFACTURER, AUTOMATIC_LABEL, AUTOMATIC_DESCRIPTION)
        for keyword in keywords
    )
    # A planning system may leave the algorithm type empty when it saves the file again.
    is_automatic = algorithm_type == "AUTOMATIC" or (checksum and not algorithm_type)
    if dataset.get("ApprovalStatus") == "APPROVED" or not (
        is_automatic and (checksum or has_marker)
    ):
        return False
    if not draw:
        return not checksum or checksum[0] == format_voxel_checksum(np.zeros(0))

    def is_unedited(series: Series) -> bool:
        with suppress(SunetppError):  # The structure may belong to another series.
            grid = series.compute_grid(warnings=[])
            if checksum:
                return checksum[0] == format_voxel_checksum(draw(grid, []))
            return has_exported_shape(grid)
        return False

    return not (all_series := list(all_series)) or any(map(is_unedited, all_series))
