"""Turns Ctrl-C and SIGTERM into a request to stop, which the loop honours between steps."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

_ECHO_SECONDS = 1.0  # a launcher may pass on the very signal that the terminal also sent us


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether to stop. A second Ctrl-C stops at once."""
    received: list[float] = []

    def handle(number: int, frame: object) -> None:
        received.append(time.monotonic())
        if number == signal.SIGINT and received[-1] - received[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()  # only it may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
