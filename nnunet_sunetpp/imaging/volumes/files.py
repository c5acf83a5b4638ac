"""Reads a volume from a NIfTI, NRRD, MetaImage, GIPL, Analyze, PNG, BMP or TIFF file."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from isal.igzip_lib import IsalError
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import Grid, Volume, build_validated_grid, check_size
from nnunet_sunetpp.imaging.volumes.nifti import (
    PAIR_EXTENSIONS,
    get_spatial_size,
    is_nifti,
    read_header,
    read_nifti,
    read_pair_voxels,
)
from nnunet_sunetpp.imaging.volumes.raster_files import (
    RASTER_EXTENSIONS,
    is_raster_file,
    read_raster_channels,
)

_ITK_READERS = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
    ".gipl": "GiplImageIO",
}
VOLUME_EXTENSIONS = (".nii", ".nii.gz", *_ITK_READERS, *PAIR_EXTENSIONS)
IMAGE_EXTENSIONS = (*VOLUME_EXTENSIONS, *RASTER_EXTENSIONS)
_CORRUPT_FILE_ERRORS = (
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    HeaderDataError,
    WrapStructError,
    IsalError,
)


def is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_EXTENSIONS)


def is_image_file(path: Path) -> bool:
    """Whether ``path`` is a volume file, or a PNG, BMP or TIFF file."""
    return path.name.lower().endswith(IMAGE_EXTENSIONS)


def get_image_stem(path: Path) -> str:
    """The name without its image or DICOM extension."""
    extension = next((e for e in (*IMAGE_EXTENSIONS, ".dcm") if path.name.lower().endswith(e)), "")
    return path.name[: len(path.name) - len(extension)]


def read_volume(path: Path, warnings: list[str]) -> Volume:
    """One 3D volume of finite numbers. A 2D image counts as one slice."""
    with _wrap_read_errors(path):
        if path.suffix.lower() in _ITK_READERS:
            volume = _read_with_itk(path, warnings)
        elif is_raster_file(path):
            volume, *other_channels = read_raster_channels(path)
            if other_channels:
                raise _make_not_scalar_error(path)
        elif path.name.lower().endswith(PAIR_EXTENSIONS):
            volume = _read_pair(path, warnings)
        else:
            volume = read_nifti(path, warnings)
    return validate_voxels(volume, path)


def read_channels(path: Path, warnings: list[str], is_3d: bool | None = None) -> list[Volume]:
    """As ``read_volume``, but a colour image gives one volume for each of its channels.

    ``is_3d`` is passed to ``read_raster_channels``.
    """
    if is_raster_file(path):
        return [validate_voxels(channel, path) for channel in read_raster_channels(path, is_3d)]
    return [read_volume(path, warnings)]


def convert_itk_image(image: sitk.Image, name: str, warnings: list[str]) -> Volume:
    """As ``read_volume``, for an image in memory. The array is a view, so keep ``image`` alive."""
    if image.GetNumberOfComponentsPerPixel() > 1:
        raise _make_not_scalar_error(name)
    grid = _build_itk_grid(image, name, warnings)
    return validate_voxels(
        Volume(sitk.GetArrayViewFromImage(image).reshape(grid.shape), grid), name
    )


def validate_voxels(volume: Volume, path: Path | str) -> Volume:
    if volume.array.dtype.kind not in "iuf":
        raise _make_not_scalar_error(path)
    if volume.array.dtype.kind == "f":
        nonfinite_count = sum(np.count_nonzero(~np.isfinite(plane)) for plane in volume.array)
        if nonfinite_count:
            raise SunetppError(
                f"{path} holds {nonfinite_count:,} NaN or infinite voxels. Replace them with a "
                "value that suits the scan, such as its background's."
            )
    return volume


def read_layers(path: Path, warnings: list[str]) -> list[Volume]:
    """A volume for each of the values that an NRRD file holds for a voxel."""
    with _wrap_read_errors(path):
        reader = read_itk_header(path)
        grid, layer_count = _build_itk_grid(reader, path, warnings), reader.GetNumberOfComponents()
        check_size((*grid.size, layer_count), path)
        value_bytes = sitk.Image(1, 1, reader.GetPixelID()).GetSizeOfPixelComponent()
        _check_nrrd_length(path, math.prod(grid.size) * layer_count * value_bytes)
        layers = sitk.GetArrayFromImage(reader.Execute()).reshape(*grid.shape, layer_count)
    return [Volume(layers[..., layer], grid) for layer in range(layer_count)]


def _check_nrrd_length(path: Path, expected_bytes: int) -> None:
    """Raise unless the data has ``expected_bytes``. ITK would silently misalign the rows."""
    with path.open("rb") as file:
        header = bytearray()
        while (line := file.readline()).strip():
            header += line.lower()
        start, end = file.tell(), file.seek(-4, os.SEEK_END) + 4
        unpacked_bytes = int.from_bytes(file.read(), "little")  # The last field of a gzip stream
    if re.search(rb"^(data ?file|(line|byte) ?skip):", header, re.M):
        return
    if (b"\nencoding: raw" in header and not 0 <= end - start - expected_bytes <= 2) or (
        b"\nencoding: gz" in header and unpacked_bytes != expected_bytes % 2**32
    ):
        raise EOFError("its voxels do not have the size that its header gives")


def read_nrrd_fields(path: Path) -> dict[str, str]:
    """The fields of an NRRD header. A file in another format has none."""
    if _ITK_READERS.get(path.suffix.lower()) != "NrrdImageIO":
        return {}
    with _wrap_read_errors(path):
        reader = read_itk_header(path)
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.isascii()}


def read_nifti_description(path: Path) -> str:
    """The header's field ``descrip``. A file in another format has none."""
    with _wrap_read_errors(path):
        return read_header(path)["descrip"].item().decode("latin-1") if is_nifti(path) else ""


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _CORRUPT_FILE_ERRORS as error:  # type: ignore[misc]  # isal's stubs mistype its error.
        cause = str(error).strip().rpartition("\n")[2]
        raise SunetppError(
            f"{path} is truncated or damaged ({cause}). Copy or download it again."
        ) from error


def has_common_geometry(paths: Sequence[Path]) -> bool:
    """Whether the headers of ``paths`` have the same size and origin, as a scan's channels do."""
    try:
        return len({(h.GetSize(), h.GetOrigin()) for h in map(read_itk_header, paths)}) == 1
    except RuntimeError:
        return False


def read_itk_header(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_ITK_READERS.get(path.suffix.lower(), "NiftiImageIO"))
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def read_header_grid(path: Path) -> Grid:
    """The grid according to ITK, without reading the voxels."""
    with _wrap_read_errors(path):
        return _build_itk_grid(read_itk_header(path), path, [])


def _read_with_itk(path: Path, warnings: list[str]) -> Volume:
    reader = read_itk_header(path)
    if reader.GetNumberOfComponents() > 1:
        raise _make_not_scalar_error(path)
    grid = _build_itk_grid(reader, path, warnings)
    return Volume(sitk.GetArrayFromImage(reader.Execute()).reshape(grid.shape), grid)


def _read_pair(path: Path, warnings: list[str]) -> Volume:
    """Programs disagree on the geometry of Analyze files. Use ITK's, as 3D Slicer does."""
    shows_warnings = sitk.ProcessObject.GetGlobalWarningDisplay()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)  # ITK calls the format deprecated.
    try:
        grid = _build_itk_grid(read_itk_header(path), path, warnings)
    finally:
        sitk.ProcessObject.SetGlobalWarningDisplay(shows_warnings)
    return Volume(read_pair_voxels(path).reshape(grid.shape), grid)


def _build_itk_grid(
    reader: sitk.ImageFileReader | sitk.Image, path: Path | str, warnings: list[str]
) -> Grid:
    size, dimensions = get_spatial_size(reader.GetSize(), path), reader.GetDimension()
    affine = np.eye(max(dimensions, 3), max(dimensions, 3) + 1)
    direction = np.reshape(reader.GetDirection(), (dimensions, dimensions))
    affine[:dimensions, :dimensions] = direction * reader.GetSpacing()
    affine[:dimensions, -1] = reader.GetOrigin()
    return build_validated_grid(size, affine[:3, -1], affine[:3, :3], path, warnings)


def _make_not_scalar_error(path: Path | str) -> SunetppError:
    return SunetppError(
        f"{path} is 4D, layered or in colour: it holds several values for each voxel. Save each "
        f"channel or structure as a file of its own."
    )
