"""Writes tables that spreadsheets open safely."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunet_sunetpp.utils.atomic import atomic_path


def write_csv(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    encoding: str = "utf-8",
    mode: int = 0o666,
) -> None:
    """NaN becomes an empty cell, and text never becomes a formula."""
    with atomic_path(path) as partial:
        partial.touch(mode)
        with partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            csv.writer(file).writerows([header, *(map(_format_cell, row) for row in rows)])


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
