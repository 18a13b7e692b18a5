"""Converts termination signals to exceptions, so that a command's cleanup code runs."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

RETRY_INTERVAL_SECONDS = 0.1


@contextlib.contextmanager
def raise_on_termination() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM and SIGHUP within the block, so that ``finally`` clauses run.

    An import, such as OpenCV's, or a finalizer can suppress that exception or SIGINT's, so it is
    raised again until the block has ended.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    is_finished = threading.Event()

    def raise_exit(signal_number: int, frame: Any) -> None:
        received[:] = received or [signal_number]
        if not (is_finished.is_set() or _is_exiting()):
            raise _make_exit(signal_number)

    def repeat_signal() -> None:
        while not is_finished.wait(RETRY_INTERVAL_SECONDS):
            if received:
                _thread.interrupt_main(signal.Signals(received[0]))

    repeater = threading.Thread(target=repeat_signal, name="jcaffe-signals", daemon=True)
    repeater.start()
    with contextlib.ExitStack() as stack:
        try:
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                signal_number = getattr(signal, name, None)
                # An ignored signal, as under nohup, stays ignored.
                if signal_number and signal.getsignal(signal_number) in (
                    signal.SIG_DFL,
                    signal.default_int_handler,
                ):
                    stack.callback(
                        signal.signal, signal_number, signal.signal(signal_number, raise_exit)
                    )
            yield
        finally:
            is_finished.set()
            repeater.join()
            if received:  # A library may have replaced the exception with its own.
                raise _make_exit(received[0])


def _make_exit(signal_number: int) -> BaseException:
    return (
        KeyboardInterrupt() if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
    )


def _is_exiting() -> bool:
    """Return whether the main thread is in cleanup code for an exit, which must complete."""
    error = sys.exception()
    while error and not isinstance(error, SystemExit | KeyboardInterrupt):
        error = error.__context__
    return error is not None
