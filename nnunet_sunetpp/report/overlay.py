"""Draws a slice with its labels, in radiological orientation."""

import io

import numpy as np
from PIL import Image

from nnunet_sunetpp.imaging.geometry import Volume, find_bounding_box

# Okabe and Ito's colours, which remain distinguishable with colour blindness.
PALETTE = ("E69F00", "56B4E9", "009E73", "F0E442", "CC79A7", "D55E00", "0072B2")
_LONG_EDGE_PIXELS = 320
_SOFT_TISSUE_HU = (-160, 240)


def get_label_colour(value: int) -> tuple[int, ...]:
    return tuple(bytes.fromhex(PALETTE[(value - 1) % len(PALETTE)]))


def select_display_slice(image: Volume, labels: Volume | None) -> tuple[int, int]:
    """The axis and index of the slice with the most labels, and then the most labelled voxels.

    The volumes are in RAS order. The slice is axial, unless another axis is clearly the thick one.
    """
    spacing_mm = image.grid.spacing_mm[::-1]
    axis = int(spacing_mm.argmax()) if spacing_mm.max() > 1.5 * spacing_mm[0] else 0
    if image.array.shape.count(1) == 1:
        axis = image.array.shape.index(1)
    if labels is None:
        return axis, image.array.shape[axis] // 2
    return axis, _find_most_labelled_slice(labels, axis)


def render_overlay_jpeg(
    image: Volume,
    labels: Volume | None,
    is_ct: bool,
    reference: Volume | None = None,
    slice_position: tuple[int, int] | None = None,
) -> bytes:
    """Render the slice at ``slice_position`` (axis, index), by default ``select_display_slice``.

    If given, ``reference`` selects the slice and is outlined in white, and empty margins are
    cropped.
    """
    spacing_mm = image.grid.spacing_mm[::-1]
    axis, index = slice_position or select_display_slice(image, reference or labels)

    def extract_plane(volume: Volume) -> np.ndarray:
        # Reversed, the patient's right is on the left, and front or head is at the top.
        return np.moveaxis(volume.array, axis, 0)[index, ::-1, ::-1]

    plane = extract_plane(image).astype(np.float32)
    window: tuple[slice, ...] = (slice(None), slice(None))
    if reference is not None:
        foregrounds = [extract_plane(mask) != 0 for mask in (reference, labels) if mask is not None]
        content = np.any([plane != plane.min(), *foregrounds], axis=0)
        window = box[1:] if (box := find_bounding_box(content[None])) else window
    plane = plane[window]
    extent_mm = (np.delete(spacing_mm, axis) * plane.shape)[::-1]
    width, height = np.maximum(extent_mm * _LONG_EDGE_PIXELS / extent_mm.max(), 1).astype(int)

    low, high = _SOFT_TISSUE_HU if is_ct else np.percentile(plane, (0.5, 99.5))
    grey = Image.fromarray(((plane - low) / max(high - low, 1e-9)).clip(0, 1).astype("f") * 255)
    rgb = np.array(grey.resize((width, height), Image.Resampling.BILINEAR).convert("RGB"))

    def resize_labels(volume: Volume) -> np.ndarray:
        label_image = Image.fromarray(extract_plane(volume)[window].copy())
        return np.array(label_image.resize((width, height), Image.Resampling.NEAREST))

    if reference is not None:
        rgb[_find_outline(resize_labels(reference) != 0)] = 255
    if labels is not None:
        _paint_labels(rgb, resize_labels(labels))
    encoded = io.BytesIO()
    Image.fromarray(rgb).save(encoded, "JPEG", quality=85, subsampling=0)
    return encoded.getvalue()


def _find_most_labelled_slice(labels: Volume, axis: int) -> int:
    planes = np.moveaxis(labels.array, axis, 0)

    def count_labels_and_voxels(index: int) -> tuple[int, int]:
        values = planes[index][planes[index] != 0]
        return len(np.unique(values)), len(values)

    labelled = np.flatnonzero(planes.any(axis=(1, 2))).tolist()
    return max(labelled, key=count_labels_and_voxels, default=len(planes) // 2)


def _paint_labels(rgb: np.ndarray, labels: np.ndarray) -> None:
    for value in np.unique(labels[labels != 0]):
        mask = labels == value
        colour = np.array(get_label_colour(int(value)))
        rgb[mask] = 0.8 * rgb[mask] + 0.2 * colour
        rgb[_find_outline(mask)] = colour


def _find_outline(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, 1)
    return mask & ~(padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:])
