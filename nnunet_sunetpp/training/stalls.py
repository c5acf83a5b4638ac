"""Measures how much of a time budget was lost to stalls, such as a suspended process."""

from collections import deque
from statistics import median_low

from nnunet_sunetpp.storage.records import TrainingRecord

STALL_METADATA_KEY = "stalled seconds"
# A step stalled if it took this many median steps, and this fraction of the budget, and this long.
_MIN_STEP_RATIO, _MIN_BUDGET_FRACTION, _MIN_SECONDS = 10, 0.02, 1.0
# The first step of a process also starts the workers and compiles the network.
_FIRST_STEP_BUDGET_FRACTION, _FIRST_STEP_SECONDS = 0.5, 5.0


class StallMeter:
    """Sums the steps that took far longer than the median, across all processes of a fold."""

    def __init__(self, budget_seconds: float) -> None:
        self._budget_seconds = budget_seconds
        self._recent_seconds: deque[float] = deque(maxlen=100)
        self._long_seconds: list[float] = []
        self._earlier_stalled_seconds = self._step_start = 0.0
        self._iteration: int | None = None

    def update(self, record: TrainingRecord, elapsed_seconds: float) -> None:
        """Call this between steps. The sum is stored in ``record.traits``."""
        if self._iteration is None:
            self._earlier_stalled_seconds = float(record.traits.get(STALL_METADATA_KEY, 0))
            self._iteration, self._step_start = record.iterations, elapsed_seconds
        step_seconds = elapsed_seconds - self._step_start
        fraction, min_seconds = _MIN_BUDGET_FRACTION, _MIN_SECONDS
        if not self._recent_seconds:
            fraction, min_seconds = _FIRST_STEP_BUDGET_FRACTION, _FIRST_STEP_SECONDS
        is_long = step_seconds > max(fraction * self._budget_seconds, min_seconds)
        long_seconds = self._long_seconds + [step_seconds] * is_long
        if record.iterations != self._iteration:
            self._recent_seconds.append(step_seconds)
            self._long_seconds = long_seconds
            self._iteration, self._step_start = record.iterations, elapsed_seconds
        if record.traits and self._recent_seconds:
            threshold = _MIN_STEP_RATIO * median_low(self._recent_seconds)
            stalled_seconds = sum(seconds for seconds in long_seconds if seconds > threshold)
            record.traits[STALL_METADATA_KEY] = (
                f"{self._earlier_stalled_seconds + stalled_seconds:.1f}"
            )
