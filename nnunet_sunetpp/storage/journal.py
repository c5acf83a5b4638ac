"""Changes several files of a raw data set as one transaction.

The new files are staged in a directory that mirrors nnUNet_raw. Renaming it to the journal is the
commit. Its files are then moved, which a later command completes if this one is killed.
"""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import BaseFileLock, FileLock

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.storage.outputs import hold_lock
from nnunet_sunetpp.utils.atomic import translate_write_errors


def get_journal_directory(raw_directory: Path) -> Path:
    return raw_directory.with_name(f".{raw_directory.name}_journal")


def lock_dataset(raw_directory: Path) -> AbstractContextManager[None]:
    prefix = raw_directory.name[:10]
    error_message = f"Another conversion is writing {prefix}. Wait for it, or choose another -d."
    return hold_lock(raw_directory.with_name(f".{prefix}.lock"), error_message)


def lock_preprocessed(preprocessed_directory: Path) -> BaseFileLock:
    return FileLock(preprocessed_directory / ".preparation.lock")


def commit_journal(staging_root: Path, raw_directory: Path) -> None:
    with translate_write_errors(raw_directory):
        staging_root.rename(get_journal_directory(raw_directory))
    apply_journal(raw_directory)


def apply_journal(raw_directory: Path) -> None:
    """Complete a committed transaction, if there is one. Call it inside ``lock_dataset``."""
    if not (journal := get_journal_directory(raw_directory)).exists():
        return
    paths = filter(Path.is_file, journal.rglob("*"))
    for path in sorted(paths, key=lambda path: (path.name == "dataset.json", path)):
        destination = raw_directory.parent / path.relative_to(journal)
        with translate_write_errors(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, destination)  # The data set may be a link to another file system.
    shutil.rmtree(journal)


def check_journal_applied(raw_directory: Path) -> None:
    if get_journal_directory(raw_directory).exists():
        raise SunetppError(
            f"sunetpp convert --add has not finished writing {raw_directory}. Wait for it, or if "
            "it was interrupted, run it again without --dry-run."
        )
