"""Blobs of a pass that are computed only when a script reads them."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from jcaffe.layers.python.memory import Memory

Compute = Callable[[tuple[str, ...]], Mapping[str, Any]]


class LazyResults:
    """The values of one pass, by version. ``compute(requested)`` repeats that pass.

    Each set of requested versions compiles a separate program. The first cache miss therefore
    requests that version together with those in ``cached``, which is the set that the next pass
    will request. The second miss requests all versions.
    """

    def __init__(self, compute: Compute, versions: Collection[str], cached: Mapping[str, Any]):
        self._compute, self._versions, self._has_missed = compute, versions, False
        self.cached = dict(cached)
        self.accessed: set[str] = set()

    def __getitem__(self, version: str) -> Any:
        self.accessed.add(version)
        if version not in self.cached:
            requested = self._versions if self._has_missed else {*self.cached, version}
            self.cached = {**self._compute(tuple(sorted(requested))), **self.cached}
            self._has_missed = True
        return self.cached[version]

    def publish(self, targets: Iterable[tuple[Memory, str]]) -> None:
        """Bind each memory lazily to its version."""
        get_value = self.__getitem__
        for memory, version in targets:
            memory.defer(functools.partial(get_value, version))


def select_eager_versions(
    targets: Iterable[tuple[Memory, str]], requested: Collection[Memory], accessed: Collection[str]
) -> set[str]:
    """Return the versions that are requested, leased, or were accessed after the last pass."""
    return {*accessed, *(v for memory, v in targets if memory.is_leased or memory in requested)}
