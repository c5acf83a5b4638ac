"""A packed model: a ZIP archive without compression, of one JSON manifest and ONNX graphs.

The archive's comment is the SHA-256 of all the bytes before it.
"""

import hashlib
import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.dataset_json import get_channel_names
from nnunet_sunetpp.storage.documents import DIGEST_LENGTH, check_format, make_corrupt_file_error
from nnunet_sunetpp.storage.label_sets import parse_label_set
from nnunet_sunetpp.storage.processing import Processing

PACKED_FORMAT = 1
PACKED_EXTENSION = ".sunetpp"
MAX_FILE_BYTES = 2**33
MAX_GRAPH_BYTES = 2**31 - 1  # ONNX's own limit
_MAX_MANIFEST_BYTES = 2**22
_MANIFEST = "manifest.json"
_DIGEST_BYTES = 64
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class LargestComponentRule:
    """Keep only the largest connected component of the voxels whose label is in ``values``."""

    values: list[int]
    background: int = 0


@dataclass(frozen=True)
class StoredPostprocessing:
    rules: list[LargestComponentRule] = field(default_factory=list)
    keep_largest: list[str] = field(default_factory=list)
    min_volume_ml: float = 0.0
    threshold: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "rules": [{"values": r.values, "background": r.background} for r in self.rules],
            "keep_largest": self.keep_largest,
            "min_volume_ml": self.min_volume_ml,
            "threshold": self.threshold,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            [
                LargestComponentRule(list(map(int, rule["values"])), int(rule["background"]))
                for rule in stored["rules"]
            ],
            list(map(str, stored["keep_largest"])),
            float(stored["min_volume_ml"]),
            None if stored["threshold"] is None else float(stored["threshold"]),
        )


@dataclass(frozen=True)
class Member:
    """One model of the file. ``card`` is descriptive metadata, which changes no mask.

    ``profile`` describes the training scans, in the format of ``review.profile``.
    """

    trainer_name: str
    folds: list[str]
    mirror_axes: list[int]
    orientations: list[str]
    processing: Processing
    dataset_json: dict[str, Any]
    profile: dict[str, Any]
    card: dict[str, Any]

    def to_json(self) -> dict[str, Any]:
        return {
            "trainer_name": self.trainer_name,
            "folds": self.folds,
            "mirror_axes": self.mirror_axes,
            "orientations": self.orientations,
            "processing": self.processing.to_json(),
            "dataset_json": self.dataset_json,
            "profile": self.profile,
            "card": self.card,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], path: Path) -> Self:
        """Raise an exception unless the values, from the file ``path``, are consistent."""
        member = cls(
            trainer_name=stored["trainer_name"],
            folds=stored["folds"],
            mirror_axes=stored["mirror_axes"],
            orientations=stored["orientations"],
            processing=Processing.from_json(stored["processing"]),
            dataset_json=stored["dataset_json"],
            profile=stored["profile"],
            card=stored["card"],
        )
        axis_count = len(member.processing.patch_size)
        names = [member.trainer_name, *member.folds, *member.channel_names]
        if not (
            0 < len(member.folds) == len({*member.folds})
            and all(isinstance(name, str) for name in (*names, member.dataset_json["file_ending"]))
            and parse_label_set(member.dataset_json, path).names
            and len(member.channel_names) == len(member.processing.intensities)
            and {*member.mirror_axes} <= {*range(axis_count)}
            and len(member.mirror_axes) <= axis_count
        ):
            raise ValueError("a model's folds, labels, channels or mirror axes are not valid")
        return member

    @property
    def channel_names(self) -> list[str]:
        return get_channel_names(self.dataset_json)


@dataclass(frozen=True)
class Manifest:
    members: list[Member]
    postprocessing: StoredPostprocessing
    precision: str
    versions: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": PACKED_FORMAT,
            "members": [member.to_json() for member in self.members],
            "postprocessing": self.postprocessing.to_json(),
            "precision": self.precision,
            "versions": self.versions,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], path: Path) -> Self:
        postprocessing = StoredPostprocessing.from_json(stored["postprocessing"])
        members = [Member.from_json(entry, path) for entry in stored["members"]]
        if not members or not math.isfinite(postprocessing.min_volume_ml):
            raise ValueError("it has no model, or its post-processing is not valid")
        return cls(members, postprocessing, str(stored["precision"]), dict(stored["versions"]))


def get_graph_name(member: int, fold: str) -> str:
    return f"model_{member}/fold_{fold}.onnx"


def write_packed(path: Path, manifest: Manifest, graphs: Mapping[str, Path]) -> None:
    """Write a reproducible archive: its entries have no timestamp and no owner."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest.to_json(), indent=1))
        for name, graph in graphs.items():
            archive.writestr(zipfile.ZipInfo(name), graph.read_bytes())
        archive.comment = bytes(_DIGEST_BYTES)
    digest, _ = _compute_archive_digests(path)
    with path.open("r+b") as file:
        file.seek(-_DIGEST_BYTES, 2)
        file.write(digest)


@dataclass(frozen=True)
class PackedFile:
    path: Path
    manifest: Manifest
    digest: str
    entries: dict[str, zipfile.ZipInfo]

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Verify the checksum and parse the manifest. Nothing is unpickled or extracted."""
        path = Path(path).absolute()
        with _translate_read_errors(path):
            _check_size(path, "it", path.stat().st_size, MAX_FILE_BYTES)
            stored, entries = _read_manifest(path)
            check_format(stored.get("format"), PACKED_FORMAT, path)
            digest, stored_digest = _compute_archive_digests(path)
            if digest != stored_digest:
                raise make_corrupt_file_error(path, "its checksum is wrong")
            manifest = Manifest.from_json(stored, path)
            for index, member in enumerate(manifest.members):
                for fold in member.folds:
                    _check_entry(path, entries[get_graph_name(index, fold)], MAX_GRAPH_BYTES)
        return cls(path, manifest, digest.decode(), entries)

    def get_models(self, folds: Sequence[int | str] | None = None) -> list["PackedModel"]:
        selected_folds, members = list(dict.fromkeys(map(str, folds or ()))), self.manifest.members
        for member in members:
            if missing := [fold for fold in selected_folds if fold not in member.folds]:
                raise SunetppError(
                    f"{self.path} has no fold {', '.join(missing)}. Its folds are: "
                    f"{', '.join(member.folds)}."
                )
        return [
            PackedModel(
                **vars(replace(member, folds=selected_folds or member.folds)), file=self, index=k
            )
            for k, member in enumerate(members)
        ]


@dataclass(frozen=True)
class PackedModel(Member):
    """A ``Member`` with selected folds. It has the interface of ``StoredModel`` for prediction."""

    file: PackedFile
    index: int

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def version_name(self) -> str:
        """Empty for a file from an earlier release."""
        return str(self.card.get("version", ""))

    def read_graph(self, fold: str) -> bytes:
        """Read the graph with the entry that ``open`` verified, so a later change fails its CRC."""
        with _translate_read_errors(self.path), zipfile.ZipFile(self.path) as archive:
            return archive.read(self.file.entries[get_graph_name(self.index, fold)])

    def compute_fingerprint(self) -> str:
        return f"{self.file.digest[:DIGEST_LENGTH]}/{self.index}/{'+'.join(self.folds)}"


def _read_manifest(path: Path) -> tuple[dict[str, Any], dict[str, zipfile.ZipInfo]]:
    with path.open("rb") as file:
        start = file.read(zipfile.sizeFileHeader + len(_MANIFEST))  # type: ignore[attr-defined]
    # Check the first entry's name before parsing the directory of a possibly huge archive.
    if not start.endswith(_MANIFEST.encode()):
        raise SunetppError(
            f"{path} is not a packed model, or its start is damaged. Pass a file that sunetpp pack "
            f"wrote. If this is an archive of a model directory, extract it and pass its path."
        )
    with zipfile.ZipFile(path) as archive:
        entries = {entry.filename: entry for entry in archive.infolist()}
        _check_entry(path, entries[_MANIFEST], _MAX_MANIFEST_BYTES)
        return json.loads(archive.read(_MANIFEST)), entries


def _check_entry(path: Path, entry: zipfile.ZipInfo, max_bytes: int) -> None:
    _check_size(path, f"its part {entry.filename}", entry.file_size, max_bytes)
    if entry.compress_type != zipfile.ZIP_STORED:  # It could decompress to any size.
        raise make_corrupt_file_error(path, "it has been compressed again")


def _check_size(path: Path, subject: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise SunetppError(
            f"{path} is too large for a packed model: {subject} has {size:,} bytes, and the "
            f"limit is {max_bytes:,}. Check that it is the right file, or pack fewer models or "
            f"folds."
        )


def _compute_archive_digests(path: Path) -> tuple[bytes, bytes]:
    """Return the computed SHA-256 of the archive, and the one stored in its last bytes."""
    digest, remaining_bytes = hashlib.sha256(), path.stat().st_size - _DIGEST_BYTES
    with path.open("rb") as file:
        while chunk := file.read(min(remaining_bytes, _CHUNK_BYTES)):
            digest.update(chunk)
            remaining_bytes -= len(chunk)
        return digest.hexdigest().encode(), file.read()


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except SunetppError:
        raise
    except IsADirectoryError as error:
        raise SunetppError(f"{path} is a folder. Pass a file that sunetpp pack wrote.") from error
    except (FileNotFoundError, PermissionError) as error:
        raise SunetppError(f"Cannot read {path}: {error.strerror}.") from error
    except KeyError as error:
        raise make_corrupt_file_error(path, f"it has no {error}") from error
    except zipfile.BadZipFile as error:
        raise make_corrupt_file_error(path, "its archive cannot be read") from error
    except Exception as error:  # A corrupt file raises almost any type of exception.
        raise make_corrupt_file_error(path, error) from error
