"""Reads and checksums stored files, and rejects corrupt files and newer format versions."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from nnunet_sunetpp import __version__
from nnunet_sunetpp.errors import SunetppError


def read_json(path: Path, expected_type: type = dict) -> Any:
    """Return the content of ``path``, which must be an instance of ``expected_type``."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SunetppError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise make_corrupt_file_error(path, error) from error
    if not isinstance(content, expected_type):
        raise make_corrupt_file_error(
            path, f"it does not hold a JSON {'list' if expected_type is list else 'object'}"
        )
    return content


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Return the JSON object in ``path``, or an empty dict if it is missing or corrupt."""
    with suppress(SunetppError):
        return read_json(path)
    return {}


def check_format(version: object, max_version: int, path: Path) -> None:
    """Raise ``SunetppError`` unless ``version`` is an integer from 1 to ``max_version``."""
    if not isinstance(version, int) or version < 1:
        raise make_corrupt_file_error(path, f"its format version is {version!r}")
    if version > max_version:
        raise SunetppError(
            f"{path} was written by a newer release of nnunet-sunetpp. It has format {version}, "
            f"and this release ({__version__}) reads formats up to {max_version}. "
            f"Upgrade nnunet-sunetpp."
        )


def make_corrupt_file_error(path: Path, cause: object) -> SunetppError:
    return SunetppError(
        f"{path} is truncated or damaged ({cause}). Restore it from a copy, or make it again."
    )


DIGEST_LENGTH = 16


def compute_file_digest(path: Path) -> str:
    """Return the truncated SHA-256 of the file, or an empty string if it does not exist."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
