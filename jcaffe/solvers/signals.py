"""Turns signals into requests that a run handles between iterations."""

import signal
import threading
import time
from typing import Any, Literal, Self

Effect = Literal["stop", "snapshot", "none", "terminate"]

# In increasing priority, so that processes can all-reduce the maximum. "terminate" stops and
# writes a snapshot regardless of the settings.
NONE, SNAPSHOT, STOP, TERMINATE = range(4)
_REQUESTS = {"none": NONE, "snapshot": SNAPSHOT, "stop": STOP, "terminate": TERMINATE}

FORCE_EXIT_DELAY_SECONDS = 5.0  # After this, a second SIGINT raises KeyboardInterrupt.


class Signals:
    """A context manager that queues signals as requests for `Solver.solve`.

    Python handles signals only in the main thread; in other threads, this has no effect.

    Args:
        **effects: The effect of each signal by name, as in ``Signals(SIGINT="stop")``: "stop",
            "snapshot", "none", or "terminate", which stops and always writes a snapshot.
    """

    def __init__(self, **effects: Effect) -> None:
        self._effects = {
            getattr(signal, name): _REQUESTS[effect]
            for name, effect in effects.items()
            if name != "SIGHUP" or hasattr(signal, name)  # Windows has none.
        }
        self._previous_handlers: dict[int, Any] = {}
        self._pending: list[tuple[int, float]] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                number: signal.signal(number, self._handle_signal) for number in self._effects
            }
        return self

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle_signal(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        is_unresponsive = any(
            request >= STOP and now - arrival > FORCE_EXIT_DELAY_SECONDS
            for request, arrival in self._pending
        )
        if number == signal.SIGINT and self._effects[number] == STOP and is_unresponsive:
            raise KeyboardInterrupt
        self._pending.append((self._effects[number], now))

    def is_pending(self) -> bool:
        """Check for signals without consuming them.

        Returns:
            Whether a signal has arrived since the last call of `pop_request`.
        """
        return bool(self._pending)

    def pop_request(self) -> int:
        """Consume the pending signals.

        Returns:
            The highest-priority request: 0 (none), 1 (snapshot), 2 (stop) or 3 (terminate).
        """
        pending, self._pending = self._pending, []
        requests = {request for request, _ in pending}
        return TERMINATE if {SNAPSHOT, STOP} <= requests else max(requests, default=NONE)
