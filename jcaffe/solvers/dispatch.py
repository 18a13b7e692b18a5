"""Limits how far the host runs ahead of the device."""

import collections
import time
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")

# Duration of the queued, unread steps. It bounds the latency of signal and error handling.
TARGET_SECONDS = 0.05
MAX_STEP_LIMIT = 64


class InFlight(Generic[T]):
    """The results of dispatched programs that the host has not read yet, oldest first.

    Attributes:
        step_limit: How many steps to keep unread: as many as take about `TARGET_SECONDS`. Without
            ``is_adaptive`` it stays 1, so that every host reads each result at the same point.
    """

    def __init__(self, is_adaptive: bool = True) -> None:
        self.step_limit, self._is_adaptive = 1, is_adaptive
        self._queue: collections.deque[tuple[T, int]] = collections.deque()
        self._queued_step_count = self._timed_step_count = 0
        self._timer_start = 0.0

    def push(self, result: T, step_count: int, arrays: Any) -> Iterator[T]:
        """Queue ``result`` and start copying ``arrays`` to the host. Yield any overflow."""
        for array in jax.tree.leaves(arrays):
            if isinstance(array, jax.Array):
                array.copy_to_host_async()
        if not self._queue:
            self._timed_step_count, self._timer_start = 0, time.perf_counter()
        self._queue.append((result, step_count))
        self._queued_step_count += step_count
        while self._queued_step_count - self._queue[0][1] >= self.step_limit:
            yield self._pop_oldest()
        if self._is_adaptive and self._timed_step_count >= self.step_limit:
            now = time.perf_counter()
            target_step_count = (
                self._timed_step_count * TARGET_SECONDS / max(now - self._timer_start, 1e-9)
            )
            self.step_limit = max(
                1, int(min(target_step_count, 2 * self.step_limit, MAX_STEP_LIMIT))
            )
            self._timed_step_count, self._timer_start = 0, now

    def drain(self) -> Iterator[T]:
        """Yield every queued result."""
        while self._queue:
            yield self._pop_oldest()

    def _pop_oldest(self) -> T:
        result, step_count = self._queue.popleft()
        self._queued_step_count -= step_count
        self._timed_step_count += step_count
        return result
