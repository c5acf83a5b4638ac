"""A logging handler that prints messages as plain lines, and progress as tqdm bars."""

import logging
import sys
from typing import Any

from tqdm import tqdm

_BAR_FORMAT_WITHOUT_ESTIMATE = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"


class Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.bars: dict[str, tqdm] = {}

    def emit(self, record: logging.LogRecord) -> None:
        # A record with time_left_of replaces tqdm's estimate of that task's remaining time.
        if (bar := self.bars.get(getattr(record, "time_left_of", ""))) is not None:
            bar.bar_format = _BAR_FORMAT_WITHOUT_ESTIMATE
            bar.set_postfix_str(record.getMessage())
        elif record.levelno >= logging.INFO:
            stream = sys.stdout if record.levelno == logging.INFO else sys.stderr
            tqdm.write(record.getMessage(), stream)
            stream.flush()

    def update_progress(self, task: str, done: int, total: int) -> None:
        if task not in self.bars and done < total:
            # A nested task's bar is shown only on a TTY, and only after 2 seconds.
            nested_bar_options: Any = (
                {"leave": False, "delay": 2, "disable": None} if self.bars else {}
            )
            self.bars[task] = tqdm(
                desc=task, total=total, initial=done, unit="", **nested_bar_options
            )
        if (bar := self.bars.get(task)) is not None:
            bar.total = total
            bar.update(done - bar.n)
            if done == total:
                self.bars.pop(task).close()

    def close(self) -> None:
        while self.bars:
            self.bars.popitem()[1].close()
        super().close()
