"""Decodes DICOM frames and applies their rescale slope and intercept."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels import pixel_array

from nnunet_sunetpp.imaging.dicom.files import read_dataset, wrap_read_errors
from nnunet_sunetpp.imaging.dicom.frames import Frame
from nnunet_sunetpp.imaging.holes import fill_holes
from nnunet_sunetpp.imaging.intensities import rescale_intensities

_AIR_HU = -1024


def read_pixels(frames: Sequence[Frame], is_ct: bool, warnings: list[str]) -> np.ndarray:
    """The rescaled frames, in the given order. High values are bright, and padding is dark."""
    stored = np.empty(0, bool)
    paddings: dict[int, np.ndarray] = {}
    is_inverted = False
    by_file = sorted(enumerate(frames), key=lambda item: item[1].path)
    for path, file_frames in groupby(by_file, key=lambda item: item[1].path):
        with wrap_read_errors(path):
            dataset = read_dataset(path, pixels=True)
            for z, frame in file_frames:
                plane = decode_frame(dataset, frame.number)
                padding = _compute_padding_mask(dataset, frame.number, plane)
                if dataset.PhotometricInterpretation == "MONOCHROME1":
                    plane, is_inverted = _invert_intensities(plane, dataset), True
                if padding is not None:
                    # Temporarily use a non-padding value, so that padding does not widen the dtype.
                    plane[padding] = 0 if padding.all() else plane.flat[padding.argmin()]
                    paddings[z] = np.packbits(padding)
                # Write into the output array directly, to avoid a second copy of the volume.
                if not stored.size:
                    stored = np.zeros((len(frames), *plane.shape), plane.dtype.newbyteorder("="))
                stored = stored.astype(np.result_type(stored, plane), copy=False)
                stored[z] = plane
    values = rescale_intensities(
        stored, *np.array([(frame.slope, frame.intercept) for frame in frames]).T
    )
    if is_inverted:
        warnings.append("The values were inverted, because the scan is stored as MONOCHROME1.")
    if paddings:
        has_air = is_ct and np.can_cast(np.int16, values.dtype) and values.dtype.kind != "u"
        fill_value = _AIR_HU if has_air else min(0, values.min())
        for z, bits in paddings.items():
            values[z].reshape(-1)[np.unpackbits(bits, count=values[z].size).view(bool)] = fill_value
        warnings.append(f"Pixels that the scan declares as padding were set to {fill_value:g}.")
    return values


def decode_frame(dataset: Dataset, frame_index: int, all_bits: bool = False) -> np.ndarray:
    """One frame as the file stores it. ``all_bits`` keeps the bits above BitsStored."""
    transfer_syntax = dataset.file_meta.TransferSyntaxUID
    if transfer_syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8:
        pixels = _decode_twelve_bit_jpeg(dataset, frame_index)
    else:
        options = {"correct_unused_bits": False} if all_bits else {}
        pixels = pixel_array(dataset, index=frame_index, **options)  # type: ignore[arg-type]
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    # A wrong Columns or BitsAllocated would corrupt the image without raising an error.
    excess_bytes = (
        0
        if transfer_syntax.is_compressed
        else len(dataset.get("PixelData", b"")) - frame_count * pixels.nbytes
    )
    if pixels.shape != (dataset.Rows, dataset.Columns) or excess_bytes >= max(2, min(pixels.shape)):
        raise ValueError("its pixel data does not have the size that its header gives")
    return pixels


def _decode_twelve_bit_jpeg(dataset: Dataset, frame_index: int) -> np.ndarray:
    """Decode with GDCM, which pydicom does not use for this syntax. Its plugin is GPL-licensed."""
    import gdcm

    frame_count = int(dataset.get("NumberOfFrames") or 1)
    fragment, fragments = gdcm.Fragment(), gdcm.SequenceOfFragments.New()
    fragment.SetByteStringValue(
        get_frame(dataset.PixelData, frame_index, number_of_frames=frame_count)
    )
    fragments.AddFragment(fragment)
    element = gdcm.DataElement(gdcm.Tag(0x7FE0, 0x0010))
    element.SetValue(fragments.__ref__())
    image = gdcm.Image()
    image.SetNumberOfDimensions(2)
    image.SetDimensions((dataset.Columns, dataset.Rows, 1))
    image.SetDataElement(element)
    monochrome = gdcm.PhotometricInterpretation(gdcm.PhotometricInterpretation.MONOCHROME2)
    image.SetPhotometricInterpretation(monochrome)
    image.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGExtendedProcess2_4))
    image.SetPixelFormat(gdcm.PixelFormat(1, 16, 12, 11, 0))
    if (decoded := image.GetBuffer()) is None:
        raise ValueError("its JPEG data cannot be decoded")
    # GDCM returns the buffer as a str.
    flat = np.frombuffer(bytearray(decoded, "utf-8", "surrogateescape"), np.uint16)
    pixels = flat.reshape(dataset.Rows, dataset.Columns)
    if not dataset.PixelRepresentation:
        return pixels
    unused_bits = 16 - min(dataset.BitsStored, 12)
    return (pixels << unused_bits).astype(np.int16) >> unused_bits


def _invert_intensities(plane: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Invert ``plane`` within the range of BitsStored, as ITK does."""
    if plane.dtype.kind == "f":
        return -plane
    return ~plane if plane.dtype.kind == "i" else (1 << dataset.BitsStored) - 1 - plane


def _compute_padding_mask(
    dataset: Dataset, frame_index: int, plane: np.ndarray
) -> np.ndarray | None:
    value, limit = (dataset.get(k) for k in ("PixelPaddingValue", "PixelPaddingRangeLimit"))
    if not isinstance(value, int) or plane.dtype.kind == "f":
        return None
    # Files often give these the wrong sign: 63536 for -2000, or the reverse.
    limits = np.array([value, limit if isinstance(limit, int) else value]).astype(plane.dtype)
    low, high = sorted(limits.tolist())
    if max(~low, high) >> (dataset.BitsStored - dataset.PixelRepresentation):
        plane = decode_frame(dataset, frame_index, all_bits=True)
    padding = (plane >= low) & (plane <= high)
    if padding.any() and plane.min() < low and plane.max() > high:
        # Tissue can have this value too, as when a CT declares 0. Padding reaches the edge.
        padding = ~fill_holes(~padding)
    return padding if padding.any() else None
