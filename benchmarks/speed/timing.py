"""Runs whole commands, and prints each figure beside its reference."""

import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass
class Cost:
    seconds: float
    gib: float


def measure_cost(command: Sequence[object], environment: Mapping[str, str]) -> Cost:
    """Memory is the peak of all the command's processes together. Shared pages count once."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in process_tree))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-3000:])
    return Cost(seconds, peak / 2**30)


class Table:
    """Prints each row as soon as it is measured. The first one is the reference."""

    def __init__(self, title: str) -> None:
        print(f"\n{title}", flush=True)
        self._reference: Cost | None = None

    def add(self, name: str, cost: Cost) -> Cost:
        reference = self._reference = self._reference or cost
        print(
            f"  {name:<44}{cost.seconds:8.2f} s {reference.seconds / cost.seconds:6.2f}× as fast"
            f"{cost.gib:8.2f} GiB {cost.gib / reference.gib:5.2f}× the memory",
            flush=True,
        )
        return cost
