"""The bounded cache of compiled programs."""

import collections
import contextlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

MAX_PROGRAMS = 32


class ProgramCache(collections.OrderedDict[Any, T]):
    """A least-recently-used cache. Evicting a program frees its machine code.

    Each net, predictor and frontend owns its cache, so that its programs are freed with it.

    Attributes:
        entries_per_call: The number of entries that one call of the owner may use. The capacity is
            `MAX_PROGRAMS` times this.
    """

    entries_per_call = 1

    @property
    def is_full(self) -> bool:
        """Whether a new entry would evict another."""
        return len(self) >= MAX_PROGRAMS * self.entries_per_call

    def get_or_create(self, key: Hashable, create: Callable[[], T]) -> T:
        """The entry for ``key``, from ``create()`` if it is absent."""
        with contextlib.suppress(KeyError):  # Also raised if another thread has just evicted it.
            self.move_to_end(key)
            return self[key]
        entry = create()
        while self.is_full:
            self.popitem(last=False)
        self[key] = entry
        return entry
