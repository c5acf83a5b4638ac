"""Reads NIfTI and header/data file pairs, such as Analyze's .hdr and .img, and writes NIfTI.

It uses nibabel, since ITK turns NaN into 0, pads truncated files and rejects skewed axes.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.alignment import is_placeholder
from nnunet_sunetpp.imaging.geometry import Grid, Volume, build_validated_grid, check_size
from nnunet_sunetpp.imaging.intensities import rescale_intensities
from nnunet_sunetpp.imaging.regularization import GridRegularization

_FLIP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SCANNER_CODE = 1
_NIFTI2_HEADER_BYTES = 540
_MAX_GZIP_RATIO = 1100
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def read_header(path: Path) -> Any:
    """The header as stored, without nibabel's corrections."""
    with _open_stream(path) as stream:
        return _read_raw_header(stream)


def get_mm_per_unit(header: Any) -> float:
    return _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)


@contextmanager
def _open_stream(path: Path) -> Iterator[Any]:
    """As in ITK, a .nii.gz need not be compressed."""
    with path.open("rb") as file, igzip.IGzipFile(fileobj=file) as unpacked:
        stream: Any = file
        with suppress(BadGzipFile):
            unpacked.peek(1)
            stream = unpacked
        stream.seek(0)
        yield stream


def _read_raw_header(stream: Any) -> Any:
    is_nifti2 = nibabel.Nifti2Header.may_contain_header(stream.read(_NIFTI2_HEADER_BYTES))
    stream.seek(0)
    header_class = nibabel.Nifti2Header if is_nifti2 else nibabel.Nifti1Header
    return header_class(stream.read(header_class.sizeof_hdr), check=False)


def read_nifti(path: Path, warnings: list[str]) -> Volume:
    with _open_stream(path) as stream:
        header, is_compressed = _read_raw_header(stream), isinstance(stream, igzip.IGzipFile)
        pixdim = np.abs(header["pixdim"][1:4], dtype=float)
        header.check_fix()
        size = get_spatial_size(header.get_data_shape(), path)
        grid, dtype = _build_grid(header, pixdim, size, path, warnings), header.get_data_dtype()
        max_bytes = path.stat().st_size * (_MAX_GZIP_RATIO if is_compressed else 1)
        if np.prod(size) * dtype.itemsize > max_bytes:
            raise EOFError("it is shorter than its header says")
        stream.seek(max(header.get_data_offset(), header.single_vox_offset))
        stored = np.empty(grid.shape, dtype)
        # Read slice by slice, to avoid a second copy of the volume.
        for plane in stored:
            if stream.readinto(plane.reshape(-1).view(np.uint8)) != plane.nbytes:
                raise EOFError("it is shorter than its header says")
        stream.read(1)  # Reaching the end is what verifies gzip's checksum.
    stored = stored.astype(dtype.newbyteorder("="), copy=False)
    slope, intercept = header.get_slope_inter()
    return Volume(
        rescale_intensities(stored, np.array(slope or 1.0), np.array(intercept or 0.0)), grid
    )


def get_spatial_size(size: tuple[int, ...], path: Path | str) -> tuple[int, ...]:
    """The (x, y, z) size of a file that holds one volume."""
    check_size(size, path)
    if any(extent > 1 for extent in size[3:]):
        raise SunetppError(
            f"{path} is 4D, with {np.prod(size[3:])} volumes. Save the one that you want, or each "
            f"one, as a file of its own."
        )
    return (*size, 1, 1)[:3]


def _build_grid(
    header: Any, pixdim: np.ndarray, size: tuple[int, ...], path: Path, warnings: list[str]
) -> Grid:
    to_lps_mm = _FLIP_RAS_LPS * get_mm_per_unit(header)
    (sform, sform_code), (qform, _) = header.get_sform(coded=True), header.get_qform(coded=True)
    # Use ITK's precedence, so that the geometry agrees with nnU-Net's and 3D Slicer's.
    forms_differ = (
        sform is not None and qform is not None and not np.allclose(sform, qform, atol=1e-4)
    )
    prefers_sform = sform_code == _SCANNER_CODE or (
        forms_differ and _is_sform_used_by_itk(sform, path)
    )
    forms = [("sform", sform), ("qform", qform)][:: 1 if prefers_sform else -1]
    grids = [
        (name, Grid(size, (to_lps_mm @ affine)[:3, 3], (to_lps_mm @ affine)[:3, :3]))
        for name, affine in forms
        if affine is not None and np.linalg.det(affine)
    ]
    if not grids:
        spacing_mm = np.abs(header["pixdim"][1:4]) * to_lps_mm[2, 2]
        return build_validated_grid(size, np.zeros(3), np.diag(spacing_mm), path, warnings)
    name, grid = min(grids, key=lambda named_grid: is_placeholder(named_grid[1]))
    pixdim_mm = pixdim * get_mm_per_unit(header)
    if not all(
        _apply_pixdim(grid, pixdim_mm).matches(_apply_pixdim(other, pixdim_mm))
        for _, other in grids
    ):
        warnings.append(f"A file's qform and sform disagreed, and the {name} was used.")
    elif sform is not None:
        grid = dict(grids).get("sform", grid)  # Equivalent, without quaternion rounding.
    affine_grid = build_validated_grid(size, grid.origin_mm, grid.axes_mm, path, warnings)
    scaled = _apply_pixdim(affine_grid, pixdim_mm)
    if scaled.matches(affine_grid):
        return affine_grid
    warnings.append(
        "A file's pixdim and affine gave different spacings. pixdim was used, as in nnU-Net."
    )
    return replace(scaled, affine_grid=affine_grid)


def _is_sform_used_by_itk(sform: np.ndarray, path: Path) -> bool:
    """ITK also prefers ``sform`` if it is similar to the qform, by a test that ignores flips."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NiftiImageIO")
    reader.SetFileName(str(path))
    with suppress(RuntimeError, TypeError, ValueError):
        reader.ReadImageInformation()
        axes = (_FLIP_RAS_LPS @ sform)[:3, :3]
        direction = np.reshape(reader.GetDirection(), (3, 3)) * np.linalg.norm(axes, axis=0)
        return np.allclose(direction, axes, atol=1e-3 * np.abs(axes).max())
    return False


def _apply_pixdim(grid: Grid, pixdim_mm: np.ndarray) -> Grid:
    """Under gantry tilt, pixdim may be the slices' thickness and not their step."""
    is_orthogonal = np.allclose(grid.direction.T @ grid.direction, np.eye(3), atol=0.02)
    is_usable = np.isfinite(pixdim_mm) & (pixdim_mm > 0) & is_orthogonal
    spacing_mm = np.where(is_usable, pixdim_mm, grid.spacing_mm)
    return Grid(grid.size, grid.origin_mm, grid.direction * spacing_mm)


def write_nifti(
    volume: Volume, path: Path, like: Path | None = None, description: str = ""
) -> None:
    """Write a ``.nii.gz`` that holds only the voxels, their geometry and ``description``.

    If ``like`` is the NIfTI file that the grid came from, its geometry is copied field by field.
    Then the two files align in every program, however it interprets those fields.
    """
    affine = np.eye(4)
    affine[:3] = np.column_stack([volume.grid.axes_mm, volume.grid.origin_mm])
    header = nibabel.Nifti1Header()
    header.set_data_dtype(volume.array.dtype)
    header.set_data_shape(volume.grid.size)
    header.set_xyzt_units("mm")
    header["descrip"] = description
    # A qform cannot hold gantry tilt. It keeps the slices' plane, as ITK shows such a series.
    untilted_affine = affine.copy()
    untilted_affine[:3, :3] = (
        GridRegularization(volume.grid).grid.direction * volume.grid.spacing_mm
    )
    header.set_qform(_FLIP_RAS_LPS @ untilted_affine, _SCANNER_CODE)
    header.set_sform(_FLIP_RAS_LPS @ affine, _SCANNER_CODE)
    if like and is_nifti(like):
        source = read_header(like)
        for name in _GEOMETRY_FIELDS:
            header[name] = source[name]
    # No name and no time in the gzip header, so that equal data gives equal files.
    with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
        header.write_to(stream)
        for plane in volume.array:
            stream.write(np.ascontiguousarray(plane).data)


PAIR_EXTENSIONS = (".hdr", ".hdr.gz")
# Each header extension, with each extension that its voxel file can have
_FILE_PAIRS = [
    *itertools.product(PAIR_EXTENSIONS, (".img", ".img.gz")),
    *itertools.product((".mhd", ".nhdr"), (".raw", ".raw.gz", ".zraw")),
]


def find_voxel_file(header_path: Path) -> Path | None:
    """The file of the same name that holds this header's voxels."""
    return _find_sibling(header_path, _FILE_PAIRS)


def find_header_file(voxel_path: Path) -> Path | None:
    """The header of the same name that describes this file."""
    return _find_sibling(voxel_path, [(voxels, header) for header, voxels in _FILE_PAIRS])


def _find_sibling(path: Path, extension_pairs: list[tuple[str, str]]) -> Path | None:
    siblings = (
        path.with_name(path.name[: -len(extension)] + case_variant)
        for extension, sibling_extension in extension_pairs
        if path.name.lower().endswith(extension)
        for case_variant in (sibling_extension, sibling_extension.upper())
    )
    return next(filter(Path.is_file, siblings), None)


def read_pair_voxels(header_path: Path) -> np.ndarray:
    """Through nibabel, since ITK pads a truncated file and turns NaN into 0."""
    if not (voxel_path := find_voxel_file(header_path)):
        raise SunetppError(
            f"{header_path} has no .img file of the same name beside it. Copy that too."
        )
    with ImageOpener(str(header_path)) as stream:
        header_bytes = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    header_classes = (nibabel.nifti1.Nifti1PairHeader, nibabel.nifti2.Nifti2PairHeader)
    header_class = next(
        (k for k in header_classes if k.may_contain_header(header_bytes)), nibabel.Spm2AnalyzeHeader
    )
    proxy = ArrayProxy(
        str(voxel_path), header_class(header_bytes[: header_class.sizeof_hdr]), mmap=False
    )
    max_bytes = voxel_path.stat().st_size * (
        _MAX_GZIP_RATIO if voxel_path.suffix.lower() == ".gz" else 1
    )
    if math.prod(proxy.shape) * proxy.dtype.itemsize > max_bytes:
        raise EOFError(f"{voxel_path.name} is shorter than the header says")
    stored = proxy.get_unscaled().T.astype(proxy.dtype.newbyteorder("="))
    return rescale_intensities(stored, np.array(proxy.slope), np.array(proxy.inter))
