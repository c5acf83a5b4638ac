"""Runs a function in a new process without importing torch and nnU-Net again each time.

Those imports take longer than planning a small data set or training a short fold. A fork server is
a process that has only imported them. It forks a child for each request, and waits for it.

The fork server of ``multiprocessing`` imports the main script again in each child, so a script that
calls ``crossval`` without a ``__main__`` guard would fail.
"""

import gc
import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from nnunet_sunetpp.errors import install_exception_hook

# Windows cannot fork, and the system libraries of macOS are not fork-safe.
CAN_FORK = sys.platform == "linux"
# Libraries read these once, on import, so another value needs another fork server.
_IMPORT_TIME_VARIABLES = ("OMP_NUM_THREADS", "nnUNet_def_n_proc", "PYTHONPATH")

_lock = threading.Lock()
_users = 0
_idle_servers: list["ForkServer"] = []


@contextmanager
def reuse_fork_servers() -> Iterator[None]:
    """Reuse idle fork servers until the outermost such context exits."""
    global _users
    with _lock:
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            while _idle_servers and not _users:
                _idle_servers.pop().close()


@contextmanager
def run_forked(
    module: str,
    function: str,
    arguments: Sequence[object],
    environment: Mapping[str, str],
    log: Path,
) -> Iterator["ForkServer"]:
    """Run ``function``, appending its output to ``log``. Its process group is killed on exit."""
    with reuse_fork_servers():
        log.touch()
        server = _acquire_server(environment)
        try:
            request = [module, function, list(map(str, arguments)), dict(environment)]
            server.start([*request, str(Path.cwd()), str(log.absolute())])
            yield server
        except BaseException:
            server.close()
            raise
        server.wait()
        with _lock:
            _idle_servers.append(server)


def _acquire_server(environment: Mapping[str, str]) -> "ForkServer":
    import_variables = [environment.get(name) for name in _IMPORT_TIME_VARIABLES]
    with _lock:
        for server in _idle_servers:
            if server.import_variables == import_variables and server.process.poll() is None:
                _idle_servers.remove(server)
                return server
    return ForkServer(environment, import_variables)


class ForkServer:
    """Responds to each request with two lines: the child's process ID, then its exit status."""

    def __init__(self, environment: Mapping[str, str], import_variables: list[str | None]) -> None:
        script = f"from {__name__} import serve_requests; serve_requests()"
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", script], env=environment, start_new_session=True, **pipes
        )
        self.import_variables, self._responses = import_variables, list[int]()

    def start(self, request: list[Any]) -> None:
        self._responses = []
        self.process.stdin.write(json.dumps(request).encode() + b"\n")

    def poll(self) -> int | None:
        """The function's exit status, or ``None`` while it runs."""
        while len(self._responses) < 2 and select.select([self.process.stdout], [], [], 0)[0]:
            self._read_response()
        return self._responses[1] if self._responses[1:] else None

    def wait(self) -> int:
        """Kill the child's process group, and return the child's exit status."""
        if not self._responses:
            self._read_response()
        if process_group_id := self._responses[0]:
            with suppress(ProcessLookupError):
                os.killpg(process_group_id, signal.SIGKILL)
        if not self._responses[1:]:
            self._read_response()
        return self._responses[1]

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()  # Closing stdin makes a running child exit.

    def _read_response(self) -> None:
        if line := self.process.stdout.readline():
            self._responses.append(int(line))
        else:  # The server was killed, so its exit status is reported for the child.
            self._responses = [*(self._responses or [0]), self.process.wait() or 1]


def serve_requests() -> None:
    """Run the server loop until stdin closes. A forked child leaves it through ``SystemExit``."""
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    initial_environment = dict(os.environ)
    for line in requests:
        module, function, arguments, environment, working_directory, log = json.loads(line)
        with suppress(Exception):  # The child raises the same error, and logs it.
            import_module(module)
        gc.freeze()  # Otherwise each collection would copy the pages that the processes share.
        sys.stdout.flush()
        if not (child_pid := os.fork()):
            os.setsid()
            responses.write(b"%d\n" % os.getpid())
            responses.close()
            set_by_imports = dict(os.environ.items() - initial_environment.items())
            _initialize_child_process(environment | set_by_imports, working_directory, log)
            threading.Thread(
                target=_exit_on_pipe_close, args=[os.dup(requests.fileno())], daemon=True
            ).start()
            sys.argv[1:] = arguments
            # Not os._exit: the exit handlers stop nnU-Net's workers.
            raise SystemExit(getattr(import_module(module), function)())
        status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        with suppress(BrokenPipeError):
            responses.write(b"%d\n" % status)


def _initialize_child_process(
    environment: Mapping[str, str], working_directory: str, log: str
) -> None:
    """Set the child's environment, working directory, output and random seeds."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    install_exception_hook()
    # Otherwise all forked processes would draw the same numbers.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _exit_on_pipe_close(request_descriptor: int) -> None:
    """Kill this process group when the client exits. An orphan would corrupt the next run."""
    select.select([request_descriptor], [], [])
    os.killpg(0, signal.SIGKILL)
