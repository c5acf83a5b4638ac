"""The scans and masks of a model that was trained on PNG, BMP or TIFF files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.channels import Scan
from nnunet_sunetpp.imaging.volumes.files import read_channels
from nnunet_sunetpp.imaging.volumes.raster_files import (
    RASTER_EXTENSIONS,
    TIFF_EXTENSIONS,
    find_spacing_file,
)
from nnunet_sunetpp.storage.processing import Processing

# The file extensions that each of nnU-Net's readers supports
_READER_EXTENSIONS = {"NaturalImage2DIO": RASTER_EXTENSIONS, "Tiff3DIO": TIFF_EXTENSIONS}


@dataclass(frozen=True)
class RasterFormat:
    """``extension`` is that of the masks. With ``needs_spacing``, training had spacing files."""

    extension: str
    is_3d: bool
    needs_spacing: bool

    def read_scan(self, files: Sequence[Path], channel_count: int) -> Scan:
        channels = [channel for path in files for channel in read_channels(path, [], self.is_3d)]
        names = ", ".join(path.name for path in files)
        if len(channels) != channel_count:
            raise SunetppError(
                f"The model takes {channel_count} channel(s), but {names} has {len(channels)} "
                f"channel(s). A grey image has 1, RGB has 3, and RGBA has 4."
            )
        if len({channel.array.shape for channel in channels}) > 1:
            raise SunetppError(f"The channel files {names} must have the same size.")
        if self.needs_spacing and not find_spacing_file(files[0]):
            raise SunetppError(
                f"The model resamples by the spacing, and {files[0]} has none. Write it to "
                f"{files[0].stem.removesuffix('_0000')}.json beside that file, in the order z, y, "
                f'x, as in {{"spacing": [2, 0.5, 0.5]}}.'
            )
        grid = channels[0].grid
        return Scan([Volume(channel.array, grid) for channel in channels], has_orientation=False)

    def write_mask(self, mask: Volume, path: Path) -> None:
        array = np.ascontiguousarray(mask.array if self.is_3d else mask.array[0])
        if self.extension.lower() in TIFF_EXTENSIONS:
            import tifffile

            tifffile.imwrite(path, array, photometric="minisblack", compression="zlib")
        else:
            Image.fromarray(array).save(path)


def find_raster_format(processing: Processing, file_extension: str) -> RasterFormat | None:
    """``None`` unless the reader in the plans takes ``file_ending`` as PNG, BMP or TIFF."""
    if file_extension.lower() not in _READER_EXTENSIONS.get(processing.reader, ()):
        return None
    is_3d = processing.reader == "Tiff3DIO"
    return RasterFormat(file_extension, is_3d, is_3d and set(processing.median_spacing) != {1.0})
