"""The unit of length in results. PNG, BMP and TIFF files have no physical unit."""

import re
from pathlib import Path
from typing import Any

from nnunet_sunetpp.imaging.volumes.raster_files import is_raster_file

MILLIMETRES, PIXELS = "mm", "px"


def get_length_unit(mask: Path) -> str:
    return PIXELS if is_raster_file(mask) else MILLIMETRES


def rename_unit(name: str, unit: str) -> str:
    """Replace the suffix of a field name, or the unit in a heading's parentheses, with ``unit``.

    >>> rename_unit("hd95_mm_mean", "px"), rename_unit("HD95 (mm)", "px")
    ('hd95_px_mean', 'HD95 (px)')
    """
    return re.sub(r"(?<=[a-z\d]_)mm(?![a-z])|(?<=\()mm(?=\))", unit, name)


def rename_unit_in_keys(content: Any, unit: str) -> Any:
    """Apply ``rename_unit`` to the keys of nested dictionaries. Values may be users' text."""
    if not isinstance(content, dict):
        return content
    return {rename_unit(key, unit): rename_unit_in_keys(v, unit) for key, v in content.items()}
