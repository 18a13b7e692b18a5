"""A thread pool for NumPy and OpenCV image operations, which release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# An image with fewer values spends most of its time in Python, so it runs on the caller's thread.
MIN_THREADED_IMAGE_SIZE = 2**14
MAX_THREAD_COUNT = 32
BUFFER_ELEMENT_COUNT = 2**21  # The approximate number of pixel values that the tools buffer.


class WorkerPool:
    """One thread per core in the process's CPU affinity. They exit when this is collected."""

    def __init__(self) -> None:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        self.thread_count = min(len(cores) or os.cpu_count() or 1, MAX_THREAD_COUNT)
        self._pools: dict[int, futures.ThreadPoolExecutor] = {}  # By PID: a fork copies no thread.

    def choose_batch_size(self, image_size: int) -> int:
        """Return how many images of ``image_size`` elements to read at once, or 1 if it is 0."""
        return (
            min(max(BUFFER_ELEMENT_COUNT // image_size, self.thread_count), 1024)
            if image_size
            else 1
        )

    def submit(
        self, function: Callable[[T], R], items: Sequence[T], image_size: int
    ) -> Callable[[], list[R]]:
        """Start `map`, and return a function that waits for its results.

        That function returns or raises only after every task has ended, so the caller may then
        release memory that ``function`` reads.
        """

        def run_slice(part: Sequence[T]) -> list[R]:
            return [function(item) for item in part]

        if image_size < MIN_THREADED_IMAGE_SIZE or self.thread_count == 1 or not items:
            return lambda: run_slice(items)
        if (pool := self._pools.get(pid := os.getpid())) is None:
            pool = self._pools[pid] = futures.ThreadPoolExecutor(self.thread_count, "jcaffe-images")
        step, tasks = -(-len(items) // self.thread_count), []
        try:
            for start in range(0, len(items), step):
                tasks.append(pool.submit(run_slice, items[start : start + step]))
        except BaseException:  # An interrupt, or the interpreter is exiting.
            futures.wait(tasks)
            raise

        def collect_results() -> list[R]:
            try:
                return [result for task in tasks for result in task.result()]
            except BaseException:
                futures.wait(tasks)
                raise

        return collect_results

    def map(self, function: Callable[[T], R], items: Sequence[T], image_size: int) -> list[R]:
        """Apply ``function`` to each item, keeping the order. ``image_size`` is in elements."""
        return self.submit(function, items, image_size if len(items) > 1 else 0)()
