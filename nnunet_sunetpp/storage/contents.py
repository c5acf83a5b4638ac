"""Computes and caches checksums and geometry of a data set's files, with nnU-Net's reader.

A cache entry is valid while the file's size, inode, mtime and ctime are unchanged. Unlike the
mtime, which ``cp -p`` preserves, the ctime cannot be reset.
"""

import hashlib
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cc3d
import numpy as np
from nnunetv2.configuration import default_num_processes

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.imaging.scans.duplicates import compute_scan_signature
from nnunet_sunetpp.imaging.volumes.raster_files import find_spacing_file
from nnunet_sunetpp.storage.documents import (
    DIGEST_LENGTH,
    compute_file_digest,
    make_corrupt_file_error,
    read_json_or_empty,
)
from nnunet_sunetpp.utils.atomic import write_json

# A large scan takes gigabytes in each thread.
THREAD_COUNT = min(default_num_processes, 4)
_CACHE_FORMAT = 1
# Some file systems have a timestamp resolution of 2 s, so a newer file is not cached by state.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


@dataclass(frozen=True)
class Content:
    """Positions and sizes are in voxels, along the array's three axes.

    ``file`` is the checksum of the bytes. ``values`` is that of the voxels, and for an image of the
    spacing too. ``left_sign`` is 1 if ``left_right_axis`` runs to the patient's left, or else −1.
    ``labels`` gives each value of a mask its ``voxels``, ``centre`` and ``extent``.
    """

    file: str
    values: str
    signature: str
    spacing_mm: list[float]
    left_right_axis: int
    left_sign: int
    centre: list[float]
    labels: dict[str, dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "values": self.values,
            "signature": self.signature,
            "spacing_mm": self.spacing_mm,
            "left_right_axis": self.left_right_axis,
            "left_sign": self.left_sign,
            "centre": self.centre,
            "labels": self.labels,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            file=stored["file"],
            values=stored["values"],
            signature=stored["signature"],
            spacing_mm=stored["spacing_mm"],
            left_right_axis=stored["left_right_axis"],
            left_sign=stored["left_sign"],
            centre=stored["centre"],
            labels=stored["labels"],
        )


def read_contents(files: Mapping[Path, bool], reader: Any, cache_path: Path) -> dict[Path, Content]:
    """Summarise each file. ``files`` maps each path to whether it is a mask."""
    stored = read_json_or_empty(cache_path)
    header = {"format": _CACHE_FORMAT, "reader": reader.__name__}
    cached = stored.get("files", {}) if stored.get("header") == header else {}
    cached_by_digest = {
        (record["content"]["file"], record["is_mask"]): record for record in cached.values()
    }

    def read_entry(path: Path) -> dict[str, Any]:
        try:
            status = path.stat()
            state = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
            spacing_file = None if files[path] else find_spacing_file(path)
            spacing_digest = compute_file_digest(spacing_file) if spacing_file else ""
            state += [int(spacing_digest, 16)] if spacing_digest else []
            if (cached_entry := cached.get(str(path), {})).get("state") == state:
                return cached_entry
            is_cacheable = time.time_ns() - status.st_ctime_ns > _TIMESTAMP_RESOLUTION_NS
            digest, is_mask = compute_file_digest(path) + spacing_digest, files[path]
        except OSError as error:
            raise SunetppError(f"Cannot read {path}: {error.strerror}.") from error
        identical_entry = cached_by_digest.get((digest, is_mask))
        content = (
            identical_entry["content"]
            if identical_entry
            else _read_content(path, reader, digest, is_mask).to_json()
        )
        return {"state": state if is_cacheable else None, "is_mask": is_mask, "content": content}

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        entries = dict(zip(map(str, files), pool.map(read_entry, files), strict=True))
    if entries != cached and cache_path.parent.parent.exists():
        with suppress(OSError, SunetppError):  # The cache directory may be read-only.
            cache_path.parent.mkdir(exist_ok=True)
            write_json(cache_path, {"header": header, "files": entries})
    return {path: Content.from_json(entries[str(path)]["content"]) for path in files}


def _read_content(path: Path, reader: Any, digest: str, is_mask: bool) -> Content:
    try:
        channels, properties = (
            reader().read_seg(str(path)) if is_mask else reader().read_images([str(path)])
        )
    except Exception as error:  # Each reader raises different exception types.
        raise make_corrupt_file_error(path, str(error).strip().rpartition("\n")[2]) from error
    spacing_mm = [round(float(mm), 4) for mm in properties["spacing"]]
    # nnU-Net matches a mask to its image by array index, and ignores the mask's header.
    values = hashlib.sha256(repr((channels.shape, None if is_mask else spacing_mm)).encode())
    values.update(np.ascontiguousarray(channels).data)
    # A colour image can have constant channels, which identify nothing.
    voxels = next((channel for channel in channels[:-1] if np.ptp(channel)), channels[-1])
    left_direction = _get_left_direction(properties)
    return Content(
        file=digest,
        values=values.hexdigest()[:DIGEST_LENGTH],
        signature="" if is_mask else compute_scan_signature(voxels),
        spacing_mm=spacing_mm,
        left_right_axis=2 - int(np.abs(left_direction).argmax()),
        left_sign=int(np.sign(max(left_direction, key=abs))),
        centre=[(edge - 1) / 2 for edge in voxels.shape]
        if is_mask
        else _compute_body_centre(voxels),
        labels=_measure_labels(voxels) if is_mask else {},
    )


def _get_left_direction(properties: Mapping[str, Any]) -> np.ndarray:
    """Return the patient-left component of the x, y and z axes. For a 2D image, x points left."""
    affines = properties.get("nibabel_stuff", {})
    if (affine := affines.get("reoriented_affine", affines.get("original_affine"))) is not None:
        return -affine[0, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    direction = properties.get("sitk_stuff", {}).get("direction", ())
    return np.array(direction[:3] if len(direction) == 9 else (1, 0, 0))


def _compute_body_centre(voxels: np.ndarray) -> list[float]:
    """Return the centre of the bounding box of bright voxels. The body may be off centre."""
    steps = [max(1, edge // 64) for edge in voxels.shape]
    sample = voxels[:: steps[0], :: steps[1], :: steps[2]]
    bright_indices = np.nonzero(~(sample < sample.mean()))
    return [
        float(np.percentile(indices, (1, 99)).mean()) * step
        for indices, step in zip(bright_indices, steps, strict=True)
    ]


def _measure_labels(mask: np.ndarray) -> dict[str, dict[str, Any]]:
    statistics = cc3d.statistics(mask.clip(0, 2**16 - 1).astype(np.uint16))
    return {
        str(value): {
            "voxels": int(statistics["voxel_counts"][value]),
            "centre": statistics["centroids"][value].tolist(),
            "extent": [int(span.stop - span.start) for span in statistics["bounding_boxes"][value]],
        }
        for value in np.flatnonzero(statistics["voxel_counts"])
        if value
    }
