"""Recognises a predicted NIfTI mask that nobody has edited, even if it was copied or renamed.

The header's description holds a checksum of the voxel values, which ignores their data type.
"""

from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32

from nnunet_sunetpp.imaging.volumes.files import read_nifti_description, read_volume

_CHECKSUM_PREFIX = "nnunet-sunetpp mask checksum "


def format_mask_checksum(labels: np.ndarray) -> str:
    checksum = 0
    for plane in labels:
        checksum = crc32(plane.astype("<u2").tobytes(), checksum)
    return f"{_CHECKSUM_PREFIX}{checksum:08x}"


def is_unedited_mask(path: Path) -> bool:
    description = read_nifti_description(path)
    return description.startswith(_CHECKSUM_PREFIX) and description == format_mask_checksum(
        read_volume(path, warnings=[]).array
    )
