"""Opens DICOM files, and reads the geometry of their frames."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.geometry import check_size

# Anonymisers leave values that break DICOM's rules for text. Geometry is checked separately.
warnings.filterwarnings(
    "ignore", r"(Invalid value for VR|The value length|Value .* is not valid)", module="pydicom"
)

_PREAMBLE_BYTES = 128
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")
_get_tag = cache(Tag)
# Values outside these limits are corrupt, and would overflow later.
_PIXEL_RANGE_MM = (1e-4, 1e3)
_MAX_POSITION_MM = 1e6


@dataclass(frozen=True, eq=False)
class Plane:
    """``steps_mm`` holds one step along a row, then one step down a column."""

    origin_mm: np.ndarray
    steps_mm: np.ndarray
    shape: tuple[int, int]
    spacing_hint_mm: float | None

    @cached_property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.steps_mm)
        return normal / np.linalg.norm(normal)

    def is_parallel_copy_of(self, other: "Plane") -> bool:
        drift_mm = np.abs(self.steps_mm - other.steps_mm).max() * max(self.shape)
        return self.shape == other.shape and drift_mm < 0.25 * np.linalg.norm(self.steps_mm[0])


def is_dicom(path: Path) -> bool:
    """Test the content, since exports often have no extension, and old ones no preamble."""
    with path.open("rb") as file:
        prefix = file.read(_PREAMBLE_BYTES + 4)
    return prefix[_PREAMBLE_BYTES:] == b"DICM" or (
        prefix[:2] in _FIRST_GROUPS and prefix[3:4] == b"\0"
    )


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception to ``SunetppError``.

    pydicom parses lazily, so a corrupt file can raise any exception type on attribute access.
    """
    try:
        yield
    except SunetppError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise SunetppError(
            f"{path} is truncated, damaged or in an unsupported encoding ({cause}). Export it "
            f"again, uncompressed if possible."
        ) from error


def read_dataset(path: Path, pixels: bool = False) -> Dataset:
    dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    return dataset


def count_frames(dataset: Dataset, path: Path) -> int:
    count = int(parse_optional_number(dataset.get("NumberOfFrames"), 1)) or 1
    check_size((dataset.Columns, dataset.Rows), path)
    # Frames without a position are unusable, so a corrupt NumberOfFrames allocates no memory.
    described_count = len(dataset.get("PerFrameFunctionalGroupsSequence") or [None])
    return count if count == described_count else 0


def get_frame_value(dataset: Dataset, frame_index: int, group: str, keyword: str) -> Any:
    """An attribute from the frame's functional group, the shared one, or the top level."""
    locations = (
        ("PerFrameFunctionalGroupsSequence", frame_index),
        ("SharedFunctionalGroupsSequence", 0),
    )
    for sequence, index in locations if group else ():
        groups = _get_value(dataset, sequence)
        items = groups and _get_value(groups[index], group)
        if items and (value := _get_value(items[0], keyword)) is not None:
            return value
    return _get_value(dataset, keyword)


def _get_value(dataset: Dataset, keyword: str) -> Any:
    """``Dataset.get``, without the exception that it raises and catches for each absent keyword."""
    tag = _get_tag(keyword)
    return dataset[tag].value if tag in dataset else None


def parse_numbers(value: Any) -> np.ndarray:
    """Parse a header value as finite floats. A decimal comma is accepted."""
    values = value if isinstance(value, list | MultiValue) else [value]
    result = np.array([v.replace(",", ".") if isinstance(v, str) else v for v in values], float)
    if not np.isfinite(result).all():
        raise ValueError(f"the header value {value} is not a finite number")
    return result


def parse_optional_number(value: Any, default: float) -> float:
    """The first number in ``value``, or ``default`` if it is missing or invalid."""
    try:
        return default if value is None else parse_numbers(value).item(0)
    except (ValueError, TypeError, IndexError):
        return default


def read_frame_plane(dataset: Dataset, frame_index: int) -> Plane | None:
    position = get_frame_value(
        dataset, frame_index, "PlanePositionSequence", "ImagePositionPatient"
    )
    cosines = get_frame_value(
        dataset, frame_index, "PlaneOrientationSequence", "ImageOrientationPatient"
    )
    spacing, slice_spacing, thickness = (
        get_frame_value(dataset, frame_index, "PixelMeasuresSequence", keyword)
        for keyword in ("PixelSpacing", "SpacingBetweenSlices", "SliceThickness")
    )
    if not (position and cosines and spacing):
        return None
    origin_mm, directions = parse_numbers(position).reshape(3), parse_numbers(cosines).reshape(2, 3)
    # PixelSpacing gives the distance between rows first.
    pixel_mm = parse_numbers(spacing).reshape(2)[::-1]
    lengths = np.hypot.reduce(directions, axis=1, keepdims=True)
    if (
        not lengths.all()
        or abs(np.dot(*(directions := directions / lengths))) > 0.99
        or (pixel_mm != pixel_mm.clip(*_PIXEL_RANGE_MM)).any()
        or np.abs(origin_mm).max() > _MAX_POSITION_MM
    ):
        return None
    hint_mm = abs(parse_optional_number(slice_spacing, 0) or parse_optional_number(thickness, 0))
    return Plane(
        origin_mm,
        directions * pixel_mm[:, None],
        (dataset.Rows, dataset.Columns),
        hint_mm if _PIXEL_RANGE_MM[0] < hint_mm < _PIXEL_RANGE_MM[1] else None,
    )
