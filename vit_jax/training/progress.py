"""The progress bar. Where stderr is no terminal, it becomes a plain line every few seconds."""

import collections
import logging
import statistics
import sys
import time

from tqdm import tqdm

_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"
_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger(__name__)


class ProgressBar:
    def __init__(self, start: int, total: int, unit: str) -> None:
        self._total, self._unit, self._last_line = total, unit, -float("inf")
        self._estimates: collections.deque[float] = collections.deque(maxlen=5)
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = tqdm(
                initial=start, total=total, bar_format=_FORMAT, postfix="compiling", leave=False
            )

    def update(self, step: int, loss: float, speed: float, seconds_left: float) -> None:
        self._estimates.append(time.monotonic() + seconds_left)  # a median hides a compilation
        is_done = step == self._total
        seconds_left = (
            0 if is_done else max(0, statistics.median_low(self._estimates) - time.monotonic())
        )
        status = f"loss {loss:.3f}, {speed:,.0f} {self._unit}/s, {duration(seconds_left)} left"
        if self._bar is not None:
            self._bar.n = step
            self._bar.set_postfix_str(status)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES or is_done:
            self._last_line = time.monotonic()
            log.info(tqdm.format_meter(step, self._total, 0, bar_format=_FORMAT, postfix=status))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02d} min"
    return f"{minutes} min {seconds:02d} s" if minutes else f"{seconds} s"
