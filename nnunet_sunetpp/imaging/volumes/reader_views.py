"""A volume file's geometry according to nnU-Net's readers, which disagree on unusual headers.

Both take the spacing from ``pixdim``. ITK converts it to millimetres, and nibabel does not. ITK
often prefers the qform, while nibabel prefers any sform. With neither form, ITK
assumes LPS and nibabel LAS. So the header is parsed with the reader's library.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np

from nnunet_sunetpp.imaging.geometry import Grid, get_orientation_code
from nnunet_sunetpp.imaging.volumes.files import read_itk_header
from nnunet_sunetpp.imaging.volumes.nifti import get_mm_per_unit, is_nifti, read_header

_LPS_STEPS = dict(zip("LPSRAI", np.vstack([np.eye(3), -np.eye(3)]), strict=True))


@dataclass(frozen=True)
class ReaderView:
    """``spacing`` is (x, y, z) in the reader's own unit, which is ``unit_mm`` long.

    Without ``is_stated``, the file has no orientation, and this one is the reader's assumption.
    """

    orientation: str
    spacing: np.ndarray
    unit_mm: float = 1.0
    is_stated: bool = True

    def to_grid(self, size: tuple[int, ...]) -> Grid:
        """A grid of ``size`` with only what affects a model: orientation and spacing."""
        steps = np.column_stack([_LPS_STEPS[direction] for direction in self.orientation])
        return Grid(size, np.zeros(3), steps * self.spacing)


def read_reader_view(path: Path, reader: str) -> ReaderView | None:
    """``reader`` is a name such as NibabelIO. ``None`` if it could not open this 3D volume."""
    with suppress(Exception):  # read_volume reports a corrupt file later.
        header = read_header(path) if is_nifti(path) else None
        is_stated = header is None or bool(header["qform_code"] or header["sform_code"])
        if header is None or not reader.startswith("Nibabel"):
            itk_reader = read_itk_header(path)
            if itk_reader.GetDimension() == 3:
                # On reading the voxels, ITK turns a negative spacing into a reversed axis.
                spacing = np.array(itk_reader.GetSpacing())
                direction = np.reshape(itk_reader.GetDirection(), (3, 3)) * np.sign(spacing)
                code = get_orientation_code(direction.ravel().tolist())
                return ReaderView(code, np.abs(spacing), is_stated=is_stated)
        else:
            return _build_nibabel_view(header, reader.endswith("WithReorient"), is_stated)
    return None


def _build_nibabel_view(
    header: nibabel.Nifti1Header, reorients: bool, is_stated: bool
) -> ReaderView:
    header.check_fix()
    affine = header.get_best_affine()
    image_class = (
        nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    )
    image, order = image_class(np.zeros((1, 1, 1)), affine, header), np.arange(3)
    if reorients:  # If this changes anything, nibabel also takes the spacing from the affine.
        axis_transform = nibabel.io_orientation(affine)
        image, order = image.as_reoriented(axis_transform), axis_transform[:, 0].astype(int)
    spacing = np.array(image.header.get_zooms(), float)[order]
    return ReaderView(
        "".join(nibabel.aff2axcodes(affine)), spacing, get_mm_per_unit(header), is_stated
    )
