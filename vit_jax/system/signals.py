"""Ctrl-C and SIGTERM. During training they ask the loop to stop; elsewhere Ctrl-C just exits."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

_ECHO_SECONDS = 1.0  # a launcher may pass on the very signal that the terminal also sent us

_cleanups: list[Callable[[], object]] = []  # of half-written files, for `exit_on_interrupt`


def exit_on_interrupt() -> None:
    """For the top of the program. A KeyboardInterrupt would be lost in a garbage collector's
    callback, or crash a compiled module that is being imported."""

    def stop(number: int, frame: object) -> None:
        for cleanup in _cleanups:
            with contextlib.suppress(OSError):
                cleanup()
        os.write(2, b"Stopped.\n")
        os._exit(130)

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, stop)
    _mask("SIG_UNBLOCK")


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Ctrl-C waits until the block ends, or until a program started in our place is ready."""
    _mask("SIG_BLOCK")
    try:
        yield
    finally:
        _mask("SIG_UNBLOCK")


@contextlib.contextmanager
def cleaning_up(cleanup: Callable[[], object]) -> Iterator[None]:
    """Calls `cleanup` however the block ends, also if Ctrl-C ends the program in it."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        _cleanups.remove(cleanup)
        with contextlib.suppress(OSError):
            cleanup()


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


def _mask(how: str) -> None:
    if hasattr(signal, "pthread_sigmask"):  # Windows has none
        signal.pthread_sigmask(getattr(signal, how), [signal.SIGINT])
