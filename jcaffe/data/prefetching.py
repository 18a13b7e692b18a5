"""Prefetches on a background thread, so that reading overlaps with the training step."""

import atexit
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from jcaffe._utils.fork_guard import ForkError

T = TypeVar("T")

JOIN_TIMEOUT_SECONDS = 2.0  # For a worker that is still reading an item.


class Prefetched(Generic[T]):
    """The iterator and context manager that `prefetch` returns.

    Its thread stops when it is closed or garbage-collected.

    Args:
        items: The iterator to read on the thread.
        depth: The maximum number of items to read ahead.
    """

    def __init__(self, items: Iterator[T], depth: int) -> None:
        # The worker must not refer to this object, which could then never be collected.
        self._worker = _Worker(items, depth)
        self._pid = os.getpid()
        weakref.finalize(self, self._worker.stop)
        self._worker.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._worker.is_stopped:
            try:
                # A short timeout lets every platform handle signals, and detects `close`.
                item, error = self._worker.results.get(timeout=0.1)
            except queue.Empty:
                if os.getpid() != self._pid:
                    raise ForkError(
                        "this stream was opened before the process was forked, which does not copy "
                        "its thread; call batches() or prefetch() in the child process"
                    ) from None
                continue
            if error is None:
                self._worker.free_slots.put(None)
                return item
            self._worker.stop()
            raise error
        raise StopIteration

    def close(self) -> None:
        """Stop reading, and release the source."""
        self._worker.stop()
        self._worker.join(JOIN_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def prefetch(items: Iterable[T], depth: int = 3) -> Prefetched[T]:
    """Read an iterable ahead on a background thread.

    Args:
        items: The iterable to read.
        depth: The maximum number of items to read ahead.

    Returns:
        An iterator of the same items. It re-raises an exception from ``items`` after yielding the
        items that preceded it.

    Raises:
        ValueError: If ``depth`` is less than 1.

    >>> with prefetch(range(3)) as numbers:
    ...     list(numbers)
    [0, 1, 2]
    """
    if depth < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    return Prefetched(iter(items), depth)


class _Worker(threading.Thread):
    """Reads one item for each token in ``free_slots``. `SimpleQueue` is finalizer-safe."""

    def __init__(self, items: Iterator[Any], depth: int) -> None:
        super().__init__(name="jcaffe-prefetch", daemon=True)
        self.items, self.is_stopped = items, False
        self.results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.free_slots: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(depth):
            self.free_slots.put(None)

    def run(self) -> None:
        try:
            while self.free_slots.get() is None and not self.is_stopped:
                self.results.put((next(self.items), None))
        except BaseException as error:  # StopIteration too.
            self.results.put((None, error))
        finally:
            del self.items
            with contextlib.suppress(queue.Empty):
                while self.is_stopped:
                    self.results.get_nowait()

    def stop(self) -> None:
        self.is_stopped = True
        self.free_slots.put(None)


@atexit.register
def _stop_all_workers() -> None:
    # A daemon thread that is still inside a C library can crash the interpreter as it exits.
    workers = [thread for thread in threading.enumerate() if isinstance(thread, _Worker)]
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
