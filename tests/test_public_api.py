"""The top-level names, and how errors, messages and progress reach a program or a terminal."""

import inspect
import logging
import subprocess
import sys
import traceback

import pytest
from torch.multiprocessing import ProcessRaisedException

import nnunet_sunetpp
from nnunet_sunetpp import cli, errors
from nnunet_sunetpp.cli.terminal import Terminal
from nnunet_sunetpp.experiments.crossval.nnunet_commands import read_failure_reason, run_with_log
from nnunet_sunetpp.utils.reporting import track_progress

MESSAGE = "First line.\n  Second: line."
RAISING_PROGRAM = f"""
import nnunetv2.utilities.find_class_by_name
from nnunet_sunetpp.errors import SunetppError, install_exception_hook
def raise_error(): raise SunetppError({MESSAGE!r})
def crash(): raise ValueError({MESSAGE!r})
if __name__ == "__main__": raise_error()
"""


def test_package_lists_and_loads_every_public_name():
    assert sorted(nnunet_sunetpp._DEFINED_IN) == nnunet_sunetpp.__all__
    for name in nnunet_sunetpp.__all__:
        value = getattr(nnunet_sunetpp, name)
        assert value.__name__ == name
        assert name in dir(nnunet_sunetpp)
        is_quick = inspect.isclass(value) or name == "info"
        assert is_quick or "progress" in inspect.signature(value).parameters
    assert not hasattr(nnunet_sunetpp, "Predicter")
    assert nnunet_sunetpp.SunetppError.__bases__ == (Exception,)


@pytest.mark.parametrize("program", ["nnUNetv2_train", "my_program.py"])
def test_exception_hook_hides_traceback_only_in_nnunet_commands(program, tmp_path):
    (tmp_path / program).write_text(RAISING_PROGRAM)
    process = subprocess.run([sys.executable, tmp_path / program], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.endswith(MESSAGE + "\n")
    assert ("Traceback" in process.stderr) == (program == "my_program.py")


def test_exception_hook_prints_only_the_message_of_a_ddp_worker_error(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    errors.install_exception_hook()
    try:
        raise errors.SunetppError(MESSAGE) from KeyError("cause")
    except errors.SunetppError:
        error = ProcessRaisedException(traceback.format_exc(), 0, 1)
    sys.excepthook(type(error), error, None)
    assert capsys.readouterr().err == MESSAGE + "\n"


def test_read_failure_reason_returns_all_lines_of_the_message(tmp_path):
    (tmp_path / "steps.py").write_text(RAISING_PROGRAM)
    log = tmp_path / "job.log"
    for step, prefix in (("raise_error", ""), ("crash", "ValueError: ")):
        program = f"import steps; steps.install_exception_hook(); steps.{step}()"
        status = run_with_log([sys.executable, "-c", program], {"PYTHONPATH": str(tmp_path)}, log)
        assert status == 1
        assert read_failure_reason(status, log).startswith(prefix + MESSAGE)
        assert ("Traceback" in log.read_text()) == (step == "crash")


def test_main_on_error_prints_it_and_restores_logging(monkeypatch, capsys, tmp_path):
    (tmp_path / "mine").touch()
    monkeypatch.setattr(sys, "argv", ["sunetpp", "demo", "-o", str(tmp_path)])
    log = logging.getLogger("nnunet_sunetpp")
    before = (log.level, list(log.handlers), sys.excepthook)
    assert cli.main() == 1
    assert capsys.readouterr().err.startswith(f"{tmp_path} holds other files")
    assert (log.level, log.handlers, sys.excepthook) == before


def test_terminal_prints_messages_and_progress_bars(capsys):
    terminal, log = Terminal(), logging.Logger("test")
    log.addHandler(terminal)
    for _ in track_progress("ab", "Letters", 2, terminal.update_progress):
        log.debug("about 0:00:05 left", extra={"time_left_of": "Letters"})
    log.info("News")
    log.warning("Trouble")
    captured = capsys.readouterr()
    assert captured.out == "News\n"
    assert all(
        text in captured.err for text in ("Letters: 100%", "2/2", "0:00:05 left", "Trouble\n")
    )
