"""The overwrite policy for all commands' outputs, and the report directories that use it.

A file that this package did not write, or that was modified since, is replaced only with
``--overwrite`` and is never deleted. A hidden record holds the checksum of each written file. The
report directories of earlier releases have no checksums, and are recognised by their mtimes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Self

from filelock import FileLock, Timeout

from nnunet_sunetpp.errors import SunetppError, make_output_exists_error
from nnunet_sunetpp.storage.documents import (
    check_format,
    compute_file_digest,
    make_corrupt_file_error,
    read_json,
    read_json_or_empty,
)
from nnunet_sunetpp.utils import atomic

RECORD_FORMAT = 1


@dataclass
class OutputRecord:
    """The checksums of the files that a job wrote in ``folder``, and the job's ``provenance``."""

    folder: Path
    path: Path
    digests: dict[str, str] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path, path: Path, overwrite: bool = False) -> Self:
        """With ``overwrite``, a corrupt record is read as empty. A newer format always raises."""
        try:
            stored = read_json(path) if path.exists() else {"format": RECORD_FORMAT, "files": {}}
        except SunetppError as error:
            if overwrite:
                return cls(directory, path)
            raise SunetppError(
                f"{path} is truncated or damaged, so the results that it lists cannot be "
                f"recognised. Add --overwrite to make them again."
            ) from error
        check_format(stored.pop("format", None), RECORD_FORMAT, path)
        if not isinstance(digests := stored.pop("files", None), dict):
            raise make_corrupt_file_error(path, "it lists no files")
        return cls(
            directory, path, {n: d for n, d in digests.items() if _is_contained_path(n)}, stored
        )

    def register_legacy_files(self, names: Iterable[str], max_mtime: float) -> None:
        """Record the files ``names`` of an earlier release, unless modified after ``max_mtime``."""
        for name in filter(_is_contained_path, names):
            if (path := self.folder / name).is_file() and path.stat().st_mtime <= max_mtime:
                self.digests[name] = compute_file_digest(path)

    def list_existing_files(self) -> list[str]:
        return [name for name in self.digests if (self.folder / name).exists()]

    def is_unmodified(self, name: str) -> bool:
        path = self.folder / name
        return (
            name in self.digests
            and path.is_file()
            and compute_file_digest(path) == self.digests[name]
        )

    def check_overwrite_allowed(
        self, names: Iterable[str], overwrite: bool, option: str = "-o"
    ) -> None:
        for name in names:
            if (path := self.folder / name).is_dir():
                raise SunetppError(f"{path} is a folder. Move it, or choose another {option}.")
            if path.exists() and not overwrite and not self.is_unmodified(name):
                is_recorded = name in self.digests
                reason = "was edited" if is_recorded else "is not a known result of this command"
                raise make_output_exists_error(path, reason, option)

    def remove_unmodified(self, names: Iterable[str]) -> None:
        for name in filter(self.is_unmodified, names):
            atomic.remove(self.folder / name)
            with suppress(OSError):  # rmdir removes only empty directories.
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()

    def commit(
        self,
        staged: Mapping[str, Path],
        provenance: Mapping[str, Any] | None = None,
        keep: Collection[str] = (),
    ) -> None:
        """Move the ``staged`` files to ``folder``, and delete recorded files not in ``keep``.

        The order is: delete the old files, replace the record, move the new files. After a kill at
        any point, files may be missing, but none has a wrong checksum in the record.
        """
        self.provenance = dict(provenance or {})
        digests = {name: self.digests[name] for name in keep}
        digests |= {name: compute_file_digest(path) for name, path in staged.items()}
        with atomic.atomic_path(self.path) as temporary_path:
            atomic.write_json(
                temporary_path, {"format": RECORD_FORMAT, **self.provenance, "files": digests}
            )
            self.remove_unmodified(n for n in self.digests if n in staged or n not in keep)
        self.digests = digests
        for name, path in staged.items():
            with atomic.translate_write_errors(self.folder / name):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                atomic.replace(path, self.folder / name)


@dataclass
class OutputDirectory:
    """A directory in which a command replaces its previous set of output files.

    ``read_record`` is called again before writing, since files can change during a long job.
    """

    folder: Path
    read_record: Callable[[Path, bool], OutputRecord]
    overwrite: bool

    def check_overwrite_allowed(self, names: Iterable[str]) -> None:
        if self.folder.is_file():
            raise SunetppError(f"{self.folder} is a file. Name a folder with -o.")
        self.read_record(self.folder, self.overwrite).check_overwrite_allowed(names, self.overwrite)

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield a staging directory. Its files are committed only if all may be overwritten."""
        with atomic.translate_write_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomic.create_temporary_directory(self.folder) as staging:
                yield staging
                files = filter(Path.is_file, sorted(staging.rglob("*")))
                staged = {path.relative_to(staging).as_posix(): path for path in files}
                with atomic.lock_directory(self.folder):
                    record = self.read_record(self.folder, self.overwrite)
                    record.check_overwrite_allowed(staged, self.overwrite)
                    record.commit(staged)


@contextmanager
def hold_lock(lock_file: Path, error_message: str) -> Iterator[None]:
    """Hold ``lock_file``, or raise ``SunetppError(error_message)`` if another process holds it."""
    with atomic.translate_write_errors(lock_file.parent):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(lock_file).acquire(timeout=0)
        except Timeout:
            raise SunetppError(error_message) from None
    with lock:
        yield


def _is_contained_path(name: str) -> bool:
    return not PurePath(name).anchor and ".." not in PurePath(name).parts


SUMMARY_FILE, SUMMARY_FORMAT = "summary.json", 1
EXPLANATION_FILE = "explanation.json"
# Copying or a coarse clock can make the mtimes of one run's files differ by this much.
_MTIME_TOLERANCE_SECONDS = 2
_PLOTTING_SECONDS = 60
_TABLE_HEADER_PREFIXES = {
    "cases.csv": b"case,label,dice,",
    "lesions.csv": b"case,label,mask,lesion,",
}


def open_evaluation_directory(directory: Path, overwrite: bool) -> OutputDirectory:
    return OutputDirectory(directory, _read_evaluation_record, overwrite)


def open_explanation_directory(directory: Path, overwrite: bool) -> OutputDirectory:
    return OutputDirectory(directory, _read_explanation_record, overwrite)


def open_comparison_directory(directory: Path, overwrite: bool) -> OutputDirectory:
    return OutputDirectory(directory, _read_comparison_record, overwrite)


def _read_evaluation_record(directory: Path, overwrite: bool) -> OutputRecord:
    record = OutputRecord.read(directory, directory / ".sunetpp-evaluation.json", overwrite)
    summary = directory / SUMMARY_FILE
    if isinstance(package_entry := read_json_or_empty(summary).get("sunetpp"), dict):
        check_format(package_entry.get("format"), SUMMARY_FORMAT, summary)
        if not record.path.exists():
            tables = [
                n
                for n, prefix in _TABLE_HEADER_PREFIXES.items()
                if _has_prefix(directory / n, prefix)
            ]
            record.register_legacy_files(
                [SUMMARY_FILE, *tables], summary.stat().st_mtime + _MTIME_TOLERANCE_SECONDS
            )
    return record


def _read_explanation_record(directory: Path, overwrite: bool) -> OutputRecord:
    record = OutputRecord.read(directory, directory / ".sunetpp-explanation.json", overwrite)
    explanation = read_json_or_empty(directory / EXPLANATION_FILE)
    if not record.path.exists() and "change_without_each_slice" in explanation:
        names = [EXPLANATION_FILE, "slices.png"]
        names += ["attention.png"] if explanation.get("attention_by_level") else []
        names += ["features.png"] if explanation.get("features") else []
        record.register_legacy_files(
            names, (directory / EXPLANATION_FILE).stat().st_mtime + _PLOTTING_SECONDS
        )
    return record


def _read_comparison_record(directory: Path, overwrite: bool) -> OutputRecord:
    path = directory / ".sunetpp-comparison.json"
    index = read_json_or_empty(path)
    if "format" in index or not isinstance(index.get("files"), list):
        return OutputRecord.read(directory, path, overwrite)
    record = OutputRecord(directory, path)
    names = (Path(str(name)).as_posix() for name in [*index["files"], "report.html"])
    record.register_legacy_files(names, path.stat().st_mtime + _MTIME_TOLERANCE_SECONDS)
    return record


def _has_prefix(path: Path, prefix: bytes) -> bool:
    return path.is_file() and path.read_bytes().startswith(prefix)
