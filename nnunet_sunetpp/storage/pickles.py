"""Opens nnU-Net's pickle files without running code from them."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_sunetpp.errors import SunetppError
from nnunet_sunetpp.nnunet_compat import find_properties, read_json_properties
from nnunet_sunetpp.storage.documents import make_corrupt_file_error

# The functions that unpickle NumPy scalars and arrays. Their module differs in NumPy 1 and 2.
_RECONSTRUCTORS: list[Any] = [
    np.float32(0).__reduce__()[0],
    *(np.zeros(1).__reduce_ex__(p)[0] for p in (4, 5)),
]
NUMPY_GLOBALS: dict[str, Any] = {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray} | {
    f"numpy.{core}.{builder.__module__.rpartition('.')[2]}.{builder.__name__}": builder
    for core in ("core", "_core")
    for builder in _RECONSTRUCTORS
}


def make_unsafe_pickle_error(path: Path, name: str) -> SunetppError:
    return SunetppError(
        f"{path} was not loaded, because it contains {name}, and loading that could run code on "
        f"this computer. Files that nnU-Net and nnunet-sunetpp write do not contain it. Ask for a "
        f"copy that holds only weights, numbers and text."
    )


def read_pickle(path: Path, extra_globals: Mapping[str, Any] | None = None) -> Any:
    """Unpickle only built-in data, NumPy types, and the qualified names in ``extra_globals``."""
    allowed = NUMPY_GLOBALS | dict(extra_globals or {})

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise make_unsafe_pickle_error(path, f"{module}.{name}")
            return allowed[f"{module}.{name}"]

    try:
        with path.open("rb") as file:
            return Restricted(file).load()
    except SunetppError:
        raise
    except OSError as error:
        raise SunetppError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # A corrupt file raises almost any type of exception.
        raise make_corrupt_file_error(path, error) from error


def read_properties(directory: Path, case: str) -> dict[str, Any]:
    """Return the properties that either nnU-Net release stored for ``case``, or an empty dict."""
    if (path := find_properties(directory, case)) is None:
        return {}
    if path.suffix == ".pkl":
        return read_pickle(path)
    try:
        return read_json_properties(path)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise make_corrupt_file_error(path, error) from error
