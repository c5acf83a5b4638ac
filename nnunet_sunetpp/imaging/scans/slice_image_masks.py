"""Reads masks that are stored as one 2D image file per slice, as in the CHAOS data set."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.dicom.series import Series
from nnunet_sunetpp.imaging.geometry import Volume
from nnunet_sunetpp.imaging.scans.channels import ScanSource
from nnunet_sunetpp.imaging.scans.names import get_natural_sort_key
from nnunet_sunetpp.imaging.volumes.files import get_image_stem
from nnunet_sunetpp.imaging.volumes.label_files import MAX_MASK_VALUE_COUNT

LOSSY_EXTENSIONS = (".jpg", ".jpeg")
_SLICE_IMAGE_EXTENSIONS = (".png", ".bmp", ".gif", ".tif", ".tiff", *LOSSY_EXTENSIONS)


@dataclass(frozen=True)
class SliceImageMask:
    """``path`` is a pattern for ``files``, with ``*`` replacing the slice number."""

    path: Path
    files: list[Path]

    @property
    def names(self) -> list[str]:
        """The stem of ``path``, without the slice number and words such as "slice"."""
        return [re.sub(r"(?i)\*|(?<![a-z])(im|i|slice|frame|z)(?![a-z])", " ", self.path.stem)]

    def read(
        self, channels: Sequence[ScanSource], scans: Sequence[ScanSource], warnings: list[str]
    ) -> Volume:
        """The files have no geometry, so use the grid of the series whose slices they match."""
        series = [scan for scan in scans if isinstance(scan, Series)]
        name_matches = [candidate for candidate in series if self._match_slices_by_name(candidate)]
        with _open_image(self.files[0]) as first_image:
            shape = first_image.size[::-1]
        matching_series = [
            candidate
            for candidate in name_matches or series
            if candidate in channels
            and candidate.frames[0].plane.shape == shape
            and (name_matches or len(candidate.frames) == len(self.files))
        ]
        if not matching_series:
            raise SunetppError(
                f"{self.path} could be a mask of {len(self.files)} pictures with {shape[1]} × "
                f"{shape[0]} pixels, but they do not match the slices of a chosen DICOM series. "
                f"Supply one picture for each slice, or save the mask as NIfTI. If it is not a "
                f"mask of this scan, move it away, or pick the right masks with --annotation."
            )
        grid, slice_indices = (
            matching_series[0].compute_grid(warnings=[]),
            self._match_slices(matching_series[0], warnings),
        )
        if not all(
            grid.matches(other.compute_grid([])) and self._match_slices(other, []) == slice_indices
            for other in matching_series[1:]
        ):
            raise SunetppError(
                f"{self.path} fits several channels whose slices have different positions. Name "
                "each picture like the DICOM file of its slice, or save the mask as NIfTI."
            )
        planes = [_read_label_values(file, shape) for file in self.files]
        labels = np.zeros(grid.shape, np.result_type(*{plane.dtype for plane in planes}))
        for z, plane in zip(slice_indices, planes, strict=True):
            labels[z] = plane
        return Volume(labels, grid)

    def _match_slices_by_name(self, series: Series) -> list[int]:
        """The slice index of each file, or [] unless all stems match file names of ``series``."""
        index_by_stem = {
            get_image_stem(frame.path): z for z, frame in enumerate(series.sort_frames())
        }
        if len(index_by_stem) < len(series.frames) or not all(
            f.stem in index_by_stem for f in self.files
        ):
            return []
        return [index_by_stem[file.stem] for file in self.files]

    def _match_slices(self, series: Series, warnings: list[str]) -> list[int]:
        frames = series.sort_frames()
        numbers = [(frame.instance, frame.number) for frame in frames]
        by_instance = sorted(range(len(frames)), key=numbers.__getitem__)
        by_name = self._match_slices_by_name(series)
        # Files that are only numbered can share their names by chance.
        if by_name and (by_name == by_instance or not self.files[0].stem.isdecimal()):
            warnings.append(
                f"{len(by_name)} mask pictures were matched to {len(frames)} slices by file name."
            )
            return by_name
        by_file = sorted(
            range(len(frames)), key=lambda z: get_natural_sort_key(frames[z].path.name)
        )
        is_in_order = len(set(numbers)) == len(frames) and set(np.diff(by_instance)) in ({1}, {-1})
        if len(frames) > 1 and (by_name or not is_in_order or by_file == by_instance[::-1]):
            raise SunetppError(
                f"The order of the pictures {self.path} is not certain, because the file names, "
                f"instance numbers and positions of {series} disagree. Save the mask as NIfTI."
            )
        warnings.append(
            "Mask pictures were matched to the slices in the order of the instance numbers."
        )
        return by_instance


def is_slice_image(path: Path) -> bool:
    return path.suffix.lower() in _SLICE_IMAGE_EXTENSIONS


def group_slice_images(files: Iterable[Path]) -> list[SliceImageMask]:
    """Group ``files`` whose paths differ only in the last number of the name."""
    files_by_pattern: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        pattern = re.sub(r"\d+(?=\D*$)", "*", file.stem) + file.suffix.lower()
        files_by_pattern[file.with_name(pattern)].append(file)
    return [
        SliceImageMask(path, sorted(group, key=lambda file: get_natural_sort_key(file.name)))
        if len(group) > 1
        else SliceImageMask(group[0], group)
        for path, group in files_by_pattern.items()
    ]


def is_mask_like(path: Path) -> bool:
    """Whether the image has few distinct colours, unlike a photograph or a rendered slice."""
    if path.suffix.lower() in LOSSY_EXTENSIONS:
        # JPEG blurs a mask's edges, but leaves it black and white elsewhere.
        with suppress(SunetppError), _open_image(path) as image:
            dark, *middle, light = np.reshape(image.convert("L").histogram(), (8, 32)).sum(1)
            return bool(dark > light and sum(middle) <= 0.01 * dark)
        return False
    with _open_image(path) as image:
        if image.mode.startswith(("I", "F")):
            return len(np.unique(np.asarray(image))) <= MAX_MASK_VALUE_COUNT
        return image.getcolors(MAX_MASK_VALUE_COUNT) is not None


def _read_label_values(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Grey values or palette indices."""
    with _open_image(path) as image:
        if image.size[::-1] != shape or getattr(image, "n_frames", 1) > 1:
            raise SunetppError(
                f"{path} is not one picture of {shape[1]} × {shape[0]} pixels, as the slices are. "
                f"Save it again at that size, or save the mask as NIfTI."
            )
        if len(image.getbands()) == 1:
            return np.asarray(image.convert("L") if image.mode == "1" else image)
        pixels = np.asarray(image.convert("RGBA"))
    colours, opacity = pixels[..., :3], pixels[..., 3]
    if not colours.any() and not opacity.all():  # Black on a transparent background
        return opacity
    colours = colours * (opacity[..., None] > 0)
    if (colours == colours[..., :1]).all():
        return colours[..., 0]
    raise SunetppError(
        f"{path} is in colour, and nothing says which colour is which label. Save the masks in "
        f"grey values, with one folder for each structure."
    )


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SunetppError(
            f"{path} could be a mask, but it cannot be read as a picture ({error}). Copy it again, "
            f"or move it away if it is not a mask."
        ) from error
