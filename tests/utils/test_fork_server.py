"""A forked function behaves as one in a newly started process does."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from nnunet_sunetpp.experiments.crossval.nnunet_commands import read_failure_reason, run_function
from nnunet_sunetpp.utils.fork_server import CAN_FORK, run_forked

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="needs fork")
STEPS_SOURCE = """
import os, subprocess, sys, time, numpy.random
from nnunet_sunetpp.errors import SunetppError
def print_context():
    print(os.getppid(), os.environ.get("COLOUR"), os.getcwd(), *sys.argv[1:], end=" ")
    print(numpy.random.rand())
def raise_error(): raise SunetppError("Two\\nlines.")
def spawn_and_sleep():
    print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    (directory := tmp_path_factory.mktemp("steps")).joinpath("steps.py").write_text(STEPS_SOURCE)
    return {"PYTHONPATH": str(directory)}


def test_run_function_isolates_environment_working_directory_and_random_state(
    variables, tmp_path, monkeypatch
):
    log_path = tmp_path / "log"
    assert (
        run_function("steps", "print_context", ["a"], variables | {"COLOUR": "red"}, log_path) == 0
    )
    monkeypatch.chdir(tmp_path)
    assert run_function("steps", "print_context", [2], variables, log_path) == 0
    first, second = map(str.split, log_path.read_text().splitlines())
    assert (first[0], first[1], second[1:4]) == (second[0], "red", ["None", str(tmp_path), "2"])
    assert first[4] != second[4]


@pytest.mark.parametrize(
    ("module", "cause"), [("steps", "Two\nlines."), ("lost", "ModuleNotFoundError")]
)
def test_read_failure_reason_after_exception_returns_its_cause(variables, tmp_path, module, cause):
    status = run_function(module, "raise_error", [], variables, log_path := tmp_path / "log")
    assert (status, read_failure_reason(status, log_path)[: len(cause)]) == (1, cause)


@pytest.mark.parametrize("termination", ["stopped", "server killed", "interrupted"])
def test_forked_call_on_termination_kills_descendant_processes(variables, tmp_path, termination):
    log_path = tmp_path / "log"
    with (
        suppress(KeyboardInterrupt),
        run_forked("steps", "spawn_and_sleep", [], os.environ | variables, log_path) as job,
    ):
        while not log_path.read_text().endswith("\n"):
            time.sleep(0.01)
        processes = [psutil.Process(int(pid)) for pid in log_path.read_text().split()]
        if termination == "interrupted":
            raise KeyboardInterrupt
        if termination == "server killed":
            job.process.kill()
        assert job.wait() == -signal.SIGKILL
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while processes[1].status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)
