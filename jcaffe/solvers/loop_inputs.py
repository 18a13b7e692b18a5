"""The batches of one call of `Solver.solve`, from the host's readers to the devices.

Data layers are read ahead on a thread. The caller's own batches are read on the caller's thread,
and only for iterations that are about to run, because an iterator's position is the caller's state.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jcaffe.errors import Error
from jcaffe.net import Net
from jcaffe.solvers.grouping import Group, Stacker
from jcaffe.solvers.replicas import Replicas
from jcaffe.solvers.transfer import join_shards, prefetch_to_device

# This platform has no transfer to overlap, and a copying thread slows its steps by about 10%.
HOST_PLATFORM = "cpu"


class BatchSourceError(Exception):
    """Reading a batch failed, which leaves the run valid. The argument is the original error."""


def open_batches(
    net: Net, batches: Iterator[Any], replicas: Replicas, device: Any, is_user_provided: bool
) -> Iterator[Any]:
    """Return ``batches``, prefetched to an accelerator. An error is raised on every host."""
    if not (is_user_provided or net.on_host or device.platform == HOST_PLATFORM):
        batches = prefetch_to_device(batches, device)
    if replicas.spans_hosts:
        batches = _synchronize_batches(batches, replicas, lookahead=0 if is_user_provided else 1)
    return _wrap_stream_errors(batches)


class GroupReader:
    """The training batches of a net whose steps are grouped."""

    def __init__(
        self,
        stacker: Stacker,
        replicas: Replicas,
        device: Any,
        is_user_provided: bool,
        is_interrupted: Callable[[], bool],
    ) -> None:
        def read_group(*args: Any) -> Group:
            group = stacker.read_group(*args)
            return group._replace(batches=join_shards(replicas, group.batches, axis=1))

        self._group = Group(None, 0, 0)
        if is_user_provided:
            self._read_group = lambda max_count: read_group(max_count, is_interrupted)
        else:
            groups = prefetch_to_device(iter(read_group, None), device)
            self._read_group = lambda max_count: next(groups)

    def peek(self, max_count: int) -> Group:
        """Return the next 1 to ``max_count`` batches without consuming them."""
        if self._group.start == self._group.stop:
            with _wrap_errors():
                self._group = self._read_group(max_count)
        return self._group._replace(stop=min(self._group.stop, self._group.start + max_count))

    def advance(self, count: int) -> None:
        """Consume ``count`` of the batches that `peek` returned."""
        self._group = self._group._replace(start=self._group.start + count)


def _synchronize_batches(
    batches: Iterator[Any], replicas: Replicas, lookahead: int
) -> Iterator[Any]:
    """Yield each batch after every host has read its own without an error.

    The check is a collective, which the device runs after the steps queued before it. With a
    ``lookahead`` of 1 it is dispatched a step early, so waiting for it leaves no device idle.
    """
    queue: collections.deque[tuple[Any, Exception | None, Any]] = collections.deque()
    while True:
        try:
            batch, error = next(batches), None
        except Exception as caught:
            batch, error = None, caught
        queue.append((batch, error, replicas.all_reduce_max(int(error is not None))))
        if len(queue) > lookahead:
            batch, error, any_failed = queue.popleft()
            if any_failed:
                with replicas.propagate_errors():
                    if error:
                        raise error
            yield batch


@contextlib.contextmanager
def _wrap_errors() -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        raise BatchSourceError(error) from error


def _wrap_stream_errors(batches: Iterator[Any]) -> Iterator[Any]:
    with _wrap_errors():
        yield from batches
