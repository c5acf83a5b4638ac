"""Atomic file writes: the destination holds either the old or the new content."""

import errno
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, SoftFileLock, Timeout

from nnunet_sunetpp.errors import SunetppError

PARTIAL_PREFIX = ".partial-"
_TEMPORARY_NAME_PATTERN = re.compile(re.escape(PARTIAL_PREFIX) + r"[0-9a-f]{8}")
_RETRY_DELAY_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8)
# A writer creates its directory right after locking, so an older lock without one is stale.
_STALE_LOCK_SECONDS = 10
_COMMIT_LOCK_NAME = ".sunetpp-commit.lock"
_COMMIT_TIMEOUT_SECONDS = 120


@contextmanager
def atomic_path(
    destination: Path, check_destination: Callable[[], None] | None = None
) -> Iterator[Path]:
    """Yield a path to write to, which replaces ``destination`` if the block succeeds.

    The path has the real name, in a hidden directory. Image writers select the format by name,
    and some add a second file, as nnU-Net's 3D TIFF writer does. That file is moved too.

    ``check_destination`` raises if ``destination`` must be kept. It runs under ``lock_directory``
    together with the replacement, so no other command can write ``destination`` in between.
    """
    with (
        translate_write_errors(destination),
        create_temporary_directory(destination.parent) as temporary_directory,
    ):
        temporary_path = temporary_directory / destination.name
        try:
            yield temporary_path
        except (OSError, RuntimeError) as error:  # torch and SimpleITK raise RuntimeError.
            for path in temporary_directory.iterdir():
                _verify_write_complete(path)  # Library errors rarely report ENOSPC.
            raise OSError(getattr(error, "errno", None), _get_error_summary(error)) from error
        written_paths = [
            *(path for path in temporary_directory.iterdir() if path != temporary_path),
            temporary_path,
        ]
        for path in written_paths:
            _verify_write_complete(path)
        with lock_directory(destination.parent) if check_destination else nullcontext():
            if check_destination:
                check_destination()
            for path in written_paths:
                replace(path, destination.with_name(path.name))


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Serialise the commands that check for existing files in ``directory`` and replace them.

    The lock is a file that exists only while it is held, so none stays among the results.
    """
    path = directory / _COMMIT_LOCK_NAME
    try:
        lock = SoftFileLock(path).acquire(timeout=_COMMIT_TIMEOUT_SECONDS)
    except Timeout:
        raise SunetppError(
            f"Another command has locked {directory} for {_COMMIT_TIMEOUT_SECONDS} s. If none is "
            f"running, delete {path}."
        ) from None
    with lock:
        yield


def write_text(destination: Path, text: str) -> None:
    with atomic_path(destination) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(destination: Path, content: object) -> None:
    write_text(destination, json.dumps(content, indent=4) + "\n")


@contextmanager
def translate_write_errors(destination: Path) -> Iterator[None]:
    """Convert an ``OSError`` into a ``SunetppError`` that names ``destination``."""
    try:
        yield
    except OSError as error:
        display_path = Path(
            *(part for part in destination.parts if not _TEMPORARY_NAME_PATTERN.fullmatch(part))
        )
        raise SunetppError(f"Cannot write {display_path}: {format_os_error(error)}") from error


def format_os_error(error: OSError) -> str:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Free some space, or use another disk" if is_full else "Check the path and its disk"
    return f"{error.strerror or error}. {fix}, then run the command again."


def replace(source: Path, destination: Path) -> None:
    _retry_on_permission_error(destination, lambda: source.replace(destination))


def remove(path: Path) -> None:
    _retry_on_permission_error(path, lambda: path.unlink(missing_ok=True))


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory in ``parent``. It is removed on exit, or by the next writer."""
    remove_stale_temporary_files(parent)
    temporary_directory = parent / f"{PARTIAL_PREFIX}{uuid4().hex[:8]}"
    try:
        with ExitStack() as exit_stack:
            with suppress(OSError, NotImplementedError):  # Some file systems lack locks.
                exit_stack.enter_context(FileLock(_get_lock_path(temporary_directory)))
            temporary_directory.mkdir()
            exit_stack.callback(shutil.rmtree, temporary_directory, ignore_errors=True)
            yield temporary_directory
    finally:
        with suppress(OSError):
            _get_lock_path(temporary_directory).unlink()


def remove_stale_temporary_files(directory: Path, is_locked: bool = False) -> None:
    """Remove the temporary files of killed writers. A running writer still holds its lock.

    ``is_locked`` means that the caller has locked ``directory``, so no other writer is starting.
    """
    names = os.listdir(directory) if directory.is_dir() else ()  # noqa: PTH208
    for path in (directory / name for name in names if _TEMPORARY_NAME_PATTERN.match(name)):
        with suppress(OSError, NotImplementedError):
            if path.is_dir():
                with FileLock(_get_lock_path(path), timeout=0):
                    shutil.rmtree(path, ignore_errors=True)
                _get_lock_path(path).unlink()
            elif path.suffix != ".lock" or (
                not path.with_suffix("").exists()
                and (is_locked or time.time() - path.stat().st_mtime > _STALE_LOCK_SECONDS)
            ):
                path.unlink()


def _get_error_summary(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2]


def _get_lock_path(temporary_directory: Path) -> Path:
    return temporary_directory.with_name(f"{temporary_directory.name}.lock")


def _verify_write_complete(path: Path) -> None:
    """Raise ``OSError`` if the disk is full, by appending one byte to ``path`` and removing it.

    SimpleITK truncates its output on ENOSPC without raising.
    """
    with path.open("rb+", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.write(b"\0")
        file.truncate(size)
        os.fsync(file.fileno())


def _retry_on_permission_error(path: Path, operation: Callable[[], object]) -> None:
    """Retry ``operation``: Windows cannot replace a file that a virus scanner has open."""
    for seconds in _RETRY_DELAY_SECONDS:
        with suppress(PermissionError):
            operation()
            return
        time.sleep(seconds)
    try:
        operation()
    except PermissionError as error:
        raise SunetppError(
            f"Cannot replace {path}: it is open in another program, or you may not change it. "
            f"Close it, then run the command again."
        ) from error
