"""Reads and writes checkpoints. Loading detects corruption and executes no pickled code."""

import pickle
import re
import sys
import threading
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from nnunet_sunetpp import __version__
from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import (
    CHECKPOINT_SUFFIX,
    describe_nnunet_versions,
    infer_nnunet_version,
    read_safetensors_checkpoint,
    read_safetensors_header,
    read_safetensors_tensor,
    write_checkpoint,
)
from nnunet_sunetpp.settings import PLANS_KEY
from nnunet_sunetpp.storage.documents import (
    check_format,
    make_corrupt_file_error,
    read_json_or_empty,
)
from nnunet_sunetpp.storage.pickles import NUMPY_GLOBALS, make_unsafe_pickle_error
from nnunet_sunetpp.storage.records import TrainingRecord
from nnunet_sunetpp.utils.atomic import atomic_path

CHECKPOINT_FORMAT = 4
FINAL_CHECKPOINT = f"checkpoint_final{CHECKPOINT_SUFFIX}"
LATEST_CHECKPOINT = f"checkpoint_latest{CHECKPOINT_SUFFIX}"

_REQUIRED_KEYS = ("network_weights", "init_args", "trainer_name", "current_epoch", "logging")
_OPTIONAL_KEYS = ("inference_allowed_mirroring_axes", "_best_ema", PLANS_KEY)
# The record's entries that name cases are stored inside the checkpoint's copy of dataset.json.
# nnUNetv2_hub replaces that copy, so a published model does not identify its training cases.
_CASE_RECORD_KEY = "sunetpp_cases"
_EMPTY_CASE_RECORD: dict[str, Any] = {"label_digests": {}, "data": None, "origins": []}
# nnU-Net's log holds NumPy numbers.
_SAFE_GLOBALS: list[Any] = [
    *((builder, name) for name, builder in NUMPY_GLOBALS.items()),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]
# torch keeps one list of allowed types for the whole process.
_LOAD_LOCK = threading.Lock()


@dataclass
class Checkpoint:
    path: Path
    content: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> Self:
        """The optimizer state of a safetensors file is not read."""
        if path.suffix == ".safetensors":
            _read_file_state(path)
            content = _read_safetensors(path)
        else:
            get_tensor_checksums(path)
            content = _read_pth(path)
        if not isinstance(content, dict):
            raise make_corrupt_file_error(path, "it is not an nnU-Net checkpoint")
        if PLANS_KEY in content:
            check_format(content[PLANS_KEY].get("format"), CHECKPOINT_FORMAT, path)
        if missing := [key for key in _REQUIRED_KEYS if key not in content]:
            raise make_corrupt_file_error(
                path, f"it is not an nnU-Net checkpoint, since it has no {missing[0]}"
            )
        weights, entry = content["network_weights"], content.get(PLANS_KEY, {})
        # nnUNetv2_hub may round weights to float16. A .pth file has checksums of its own.
        if rounded := {n: w.float() for n, w in weights.items() if w.dtype == torch.float16}:
            weights.update(rounded)
        expected = not rounded and path.suffix != ".pth" and entry.get("weights_checksum")
        if expected and expected != _compute_weights_checksum(weights):
            raise make_corrupt_file_error(path, "its weights do not match their checksum")
        case_record = content["init_args"].get("dataset_json", {}).pop(_CASE_RECORD_KEY, {})
        if entry.get("record"):
            entry["record"] |= case_record
        return cls(path, content)

    def save(self, progress: dict[str, Any], record: TrainingRecord | None) -> None:
        """Add ``progress`` and ``record`` to nnU-Net's content, and write the file atomically."""
        stored = record.to_json() if record else {}
        case_record = {key: stored[key] for key in _EMPTY_CASE_RECORD if stored}
        dataset_json = self.dataset_json | {_CASE_RECORD_KEY: case_record}
        additions = {
            "init_args": self.content["init_args"] | {"dataset_json": dataset_json},
            PLANS_KEY: {
                "format": CHECKPOINT_FORMAT,
                "version": __version__,
                "weights_checksum": _compute_weights_checksum(self.weights),
                "progress": progress,
                "record": stored | _EMPTY_CASE_RECORD if stored else None,
            },
        }
        with atomic_path(self.path) as temporary_path:
            write_checkpoint(self.content | additions, temporary_path)

    @property
    def is_ours(self) -> bool:
        return PLANS_KEY in self.content

    @property
    def nnunet_version(self) -> str:
        """The nnU-Net release that trained the weights, such as "2.9.2" or "before 2.9"."""
        if self.record and self.record.nnunet_versions:
            return describe_nnunet_versions(self.record.nnunet_versions)
        debug_json = read_json_or_empty(self.path.with_name("debug.json"))
        return infer_nnunet_version(self.path, debug_json)

    @property
    def trainer_name(self) -> str:
        return self.content["trainer_name"]

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        return self.content["network_weights"]

    @property
    def finished_epochs(self) -> int:
        return self.content["current_epoch"]

    @property
    def mirror_axes(self) -> tuple[int, ...]:
        return tuple(self.content.get("inference_allowed_mirroring_axes") or ())

    @property
    def plans(self) -> dict[str, Any]:
        return self.content["init_args"]["plans"]

    @property
    def configuration_name(self) -> str:
        return self.content["init_args"]["configuration"]

    @property
    def dataset_json(self) -> dict[str, Any]:
        return self.content["init_args"]["dataset_json"]

    @property
    def settings(self) -> dict[str, Any]:
        """Empty for a trainer from another package."""
        configuration = self.plans["configurations"][self.configuration_name]
        return configuration[PLANS_KEY] if self.is_ours else {}

    @property
    def progress(self) -> dict[str, Any]:
        return self.content[PLANS_KEY]["progress"]

    @cached_property
    def record(self) -> TrainingRecord | None:
        """Format 1 has none, and neither do other packages' checkpoints."""
        stored = self.content.get(PLANS_KEY, {}).get("record")
        if not stored:
            return None
        record = TrainingRecord.from_json(stored)
        if self.content[PLANS_KEY]["format"] == 2 and self.dataset_json.get("regions_class_order"):
            # Format 2 marked every region-based run of our networks as pretrained.
            record.pretrained = None if self.settings.get("width") else record.pretrained
        return record


def _read_pth(path: Path) -> Any:
    try:
        with _LOAD_LOCK, torch.serialization.safe_globals(_SAFE_GLOBALS):
            # Windows could not replace or move a file that is mapped.
            return torch.load(path, "cpu", weights_only=True, mmap=sys.platform != "win32")
    except pickle.UnpicklingError as error:
        match = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise make_unsafe_pickle_error(
            path, match[1] if match else "an object of an unknown type"
        ) from error
    except (RuntimeError, EOFError, ValueError) as error:
        raise make_corrupt_file_error(path, "torch cannot load it") from error


def _read_safetensors(path: Path) -> Any:
    try:
        return read_safetensors_checkpoint(path, (*_REQUIRED_KEYS, *_OPTIONAL_KEYS))
    except SunetppError:
        raise
    except Exception as error:  # A corrupt file raises almost any type of exception.
        raise make_corrupt_file_error(path, error) from error


def read_weight(path: Path, name: str) -> torch.Tensor | None:
    """Return one weight without reading the others, or ``None`` if it cannot be read."""
    try:
        if path.suffix == ".safetensors":
            return read_safetensors_tensor(path, name)
        return _read_pth(path)["network_weights"][name]
    except Exception:
        return None


def is_head_weight(name: str) -> bool:
    """nnU-Net replaces or permutes the segmentation heads when the labels change."""
    return ".seg_layers." in name


def _compute_weights_checksum(weights: dict[str, torch.Tensor]) -> str:
    """Return a CRC-32 of ``weights`` without the heads, which ``nnUNetv2_reorder_labels`` edits."""
    checksum, by_view = 0, dict[tuple, int]()
    for weight in (weight for name, weight in weights.items() if not is_head_weight(name)):
        # nnU-Net's networks list each tensor under up to four names.
        if (view := (weight.data_ptr(), weight.shape, weight.stride())) not in by_view:
            values = weight.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            by_view[view] = zlib.crc32(values.numpy().data)
        checksum = zlib.crc32(by_view[view].to_bytes(4), checksum)
    return f"{checksum:08x}"


def is_complete_checkpoint(path: Path) -> bool:
    """Return False if the file is missing, or was truncated while a trainer wrote it in place."""
    if path.suffix != ".safetensors" or not path.exists():
        return zipfile.is_zipfile(path)
    try:
        read_safetensors_header(path)
    except SunetppError:
        raise
    except Exception:
        return False
    return True


def get_tensor_checksums(path: Path) -> list[int]:
    """Return CRC-32 values that change with the tensors. Those of a .pth file are verified."""
    return _compute_checksums(path, *_read_file_state(path))


def _read_file_state(path: Path) -> tuple[int, int, int]:
    try:
        path.open("rb").close()
        status = path.stat()
    except OSError as error:
        raise SunetppError(f"Cannot read {path}: {error.strerror}.") from error
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=256)
def _compute_checksums(path: Path, *file_state: int) -> list[int]:
    if path.suffix == ".safetensors":
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(2**22):
                checksum = zlib.crc32(block, checksum)
        return [checksum]
    try:
        with zipfile.ZipFile(path) as archive:
            if corrupt_entry := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of its entry {corrupt_entry} is wrong")
            return [entry.CRC for entry in archive.infolist() if "/data/" in entry.filename]
    except Exception as error:  # A corrupt ZIP directory raises almost any exception type.
        raise make_corrupt_file_error(path, error) from error
