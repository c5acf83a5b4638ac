"""Runs nnU-Net's commands in this Python's environment, whether or not it is on the PATH."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import ERROR_FILE_VARIABLE, SunetppError, install_exception_hook
from nnunet_sunetpp.utils.fork_server import CAN_FORK, run_forked

_LOG_TAIL_BYTES = 4000


def build_command_line(name: str, arguments: Sequence[object]) -> list[str]:
    return build_function_command(*find_entry_point(name), arguments)


def find_entry_point(command: str) -> tuple[str, str]:
    (entry,) = entry_points(group="console_scripts", name=command)
    return entry.module, entry.attr


def build_function_command(module: str, function: str, arguments: Sequence[object]) -> list[str]:
    """Build a command that calls ``function`` of ``module``, and exits when this process exits."""
    program = (
        f"from {__name__} import initialize_subprocess; initialize_subprocess({os.getpid()}); "
        f"from {module} import {function}; raise SystemExit({function}())"
    )
    return [sys.executable, "-P", "-c", program, *map(str, arguments)]


def initialize_subprocess(parent_pid: int) -> None:
    """Install the exception hook, and exit as soon as the process ``parent_pid`` has exited."""
    install_exception_hook()

    def exit_with_parent() -> None:
        """An orphan process would hold its GPU, and write into the next run's directory."""
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        if os.getpgrp() == os.getpid():  # Kill the process group, including the data loaders.
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    # On Windows, the parent is the virtual environment's launcher and not parent_pid.
    if sys.platform != "win32":
        threading.Thread(target=exit_with_parent, daemon=True).start()


def merge_environment(
    environment: Mapping[str, str], variables: Mapping[str, str]
) -> dict[str, str]:
    """On Windows, upper-case the names of ``variables`` as os.environ does, to avoid duplicates."""
    normalize_name = str.upper if sys.platform == "win32" else str
    return dict(environment) | {normalize_name(name): value for name, value in variables.items()}


def run_with_log(
    command: Sequence[str],
    variables: Mapping[str, str],
    log_path: Path,
    stop_event: threading.Event | None = None,
) -> int:
    """Append the output to ``log_path``, kill remaining workers, and return the exit status."""
    environment = _prepare_environment(variables, log_path)
    with log_path.open("a") as output:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
    try:
        _wait_for_exit(process.poll, stop_event)
    finally:
        with suppress(ProcessLookupError):
            if sys.platform != "win32":
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
    return process.wait()


def run_function(
    module: str,
    function: str,
    arguments: Sequence[object],
    variables: Mapping[str, str],
    log_path: Path,
    stop_event: threading.Event | None = None,
    *,
    uses_gpu: bool = False,
) -> int:
    """As ``run_with_log``, but forked unless ``uses_gpu``, since GPU drivers are not fork-safe."""
    if uses_gpu or not CAN_FORK:
        return run_with_log(
            build_function_command(module, function, arguments), variables, log_path, stop_event
        )
    with run_forked(
        module, function, arguments, _prepare_environment(variables, log_path), log_path
    ) as process:
        _wait_for_exit(process.poll, stop_event)
        return process.wait()


def _prepare_environment(variables: Mapping[str, str], log_path: Path) -> dict[str, str]:
    _get_error_path(log_path).unlink(missing_ok=True)
    return merge_environment(os.environ, variables) | {
        ERROR_FILE_VARIABLE: str(_get_error_path(log_path))
    }


def _wait_for_exit(poll: Callable[[], int | None], stop_event: threading.Event | None) -> None:
    while poll() is None and not (stop_event and stop_event.is_set()):
        time.sleep(0.1)


def _get_error_path(log_path: Path) -> Path:
    """Return the error message's file. A multi-line message cannot be parsed from the log."""
    return log_path.with_name(f".{log_path.stem}.error")


def read_failure_reason(status: int, log_path: Path) -> str:
    if status < 0:
        return (
            f"It was killed by signal {-status}. This often means that memory ran out. Its log is "
            f"{log_path}."
        )
    try:
        reason = _get_error_path(log_path).read_text(encoding="utf-8")
    except FileNotFoundError:  # It did not end by a Python exception.
        tail = log_path.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")
        reason = tail.strip().rpartition("\n")[2]
    return f"{reason} Its full output is in {log_path}."


def run_command(
    name: str, arguments: Sequence[object], variables: Mapping[str, str], log_path: Path
) -> None:
    if status := run_function(*find_entry_point(name), arguments, variables, log_path):
        raise SunetppError(f"{name} failed: {read_failure_reason(status, log_path)}")
