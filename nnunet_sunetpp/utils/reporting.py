"""Logging and progress callbacks for library code. Only the command line prints them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

Progress = Callable[[str, int, int], object]
"""A function `progress(task, done, total)`, which a long call calls from the caller's thread."""

log = logging.getLogger("nnunet_sunetpp")
log.addHandler(logging.NullHandler())  # Otherwise Python itself would print the warnings.


def track_progress(
    items: Iterable[Item], task: str, total: int, progress: Progress | None
) -> Iterator[Item]:
    """Yield the items, and count each one as done when the next is asked for."""
    if progress:
        progress(task, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        if progress:
            progress(task, done, total)
