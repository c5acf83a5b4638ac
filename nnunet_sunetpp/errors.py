"""The error for problems that the user can fix, and how a command shows it."""

import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

# The path to which a command writes its uncaught error, for its parent process to read.
ERROR_FILE_VARIABLE = "NNUNET_SUNETPP_ERROR_FILE"


class SunetppError(Exception):
    """A problem that you can fix. The message names its cause, and says what to do.

    Example:
        ```python
        try:
            evaluate("labelsTs", "predictions", "scores")
        except SunetppError as error:
            print(error)
        ```
    """


def install_exception_hook() -> None:
    """Set ``sys.excepthook`` to print a SunetppError without a traceback. Only for commands."""
    previous_hook = sys.excepthook

    def handle_exception(
        error_type: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if message := _extract_sunetpp_message(error):
            print(message, file=sys.stderr)
        else:
            previous_hook(error_type, error, trace)
        if file := os.environ.get(ERROR_FILE_VARIABLE):
            text = message or "".join(traceback.format_exception_only(error))
            Path(file).write_text(text.strip(), encoding="utf-8", errors="replace")

    sys.excepthook = handle_exception


def _extract_sunetpp_message(error: BaseException) -> str:
    if isinstance(error, SunetppError):
        return str(error)
    # With several GPUs, torch passes a worker's exception only as traceback text.
    if type(error).__name__ == "ProcessRaisedException":
        last_traceback = str(error).rpartition("Traceback (most recent call last):")[2]
        return last_traceback.partition("\nnnunet_sunetpp.")[2].partition(": ")[2].strip()
    return ""


def make_output_exists_error(path: object, reason: str, output_option: str = "-o") -> SunetppError:
    return SunetppError(
        f"{path} {reason}, so it is kept. Choose another {output_option}, or add --overwrite to "
        f"replace it."
    )


def summarize_error(error: BaseException) -> str:
    """The start of a library's error message, on one line."""
    return " ".join(str(error).split())[:200]


def format_truncated_list(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
