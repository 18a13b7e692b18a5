"""A writable NumPy buffer over an immutable array, with lazy copies."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

Shape = tuple[int, ...]


class Memory:
    """The storage of a blob's ``data`` or ``diff``.

    It holds an immutable value, a host buffer that scripts write into, or both. Every view keeps
    one base array alive, the lease. While the lease is alive, the buffer may change at any time,
    and each new value is copied into it immediately. Otherwise a value is copied, or computed, only
    when it is accessed.

    Attributes:
        fill: The initial value of new storage, such as the loss weight in a loss's ``diff``.
        settled: The result of `read_device_array`, if it is known to be current.
    """

    __slots__ = (
        "_capacity",
        "_host",
        "_is_host_stale",
        "_lease",
        "_may_be_dirty",
        "_pending",
        "_value",
        "cached_array",
        "dtype",
        "fill",
    )

    def __init__(self, dtype: DTypeLike = np.float32, fill: float = 0.0) -> None:
        self.dtype, self.fill = dtype, fill
        self._pending: Callable[[], Any] | None = None
        self._reset_storage(0)

    def _reset_storage(self, capacity: int) -> None:
        self._capacity = capacity
        self._value: Any = None
        self.cached_array: jax.Array | None = None
        self._host: np.ndarray | None = None
        self._lease: Callable[[], np.ndarray | None] = _get_no_lease
        self._may_be_dirty = False  # The buffer may have changed since `_value` was taken.
        self._is_host_stale = False  # `_value` is newer than the buffer.

    @property
    def is_leased(self) -> bool:
        """Whether any view of the buffer is still referenced."""
        return self._may_be_dirty and self._lease() is not None

    @property
    def is_untouched(self) -> bool:
        """Whether it is known, without reading the contents, to hold only ``fill``."""
        return self._host is None and self._value is None and self._pending is None

    def reserve(self, count: int) -> None:
        """Ensure capacity for ``count`` elements. As in Caffe, growing discards the contents."""
        if self._pending is not None:
            self.write(self._pending())
        self.cached_array = None
        if count > self._capacity:
            self._reset_storage(count)

    def view(self, shape: Shape) -> np.ndarray:
        """A new writable array over the buffer."""
        count = math.prod(shape)
        self.reserve(count)
        lease = self._lease()
        if lease is None:
            # NumPy makes this array the base of all its views, since its own base is not an array.
            lease = np.frombuffer(self._sync_buffer().data, self.dtype)
            self._lease, self._may_be_dirty = weakref.ref(lease), True
        return lease[:count].reshape(shape)

    def read(self, shape: Shape) -> Any:
        """The contents, as an array that later writes do not modify."""
        self.reserve(math.prod(shape))
        if self._may_be_dirty or self._value is None or self._value.shape != shape:
            self._value = self._sync_buffer()[: math.prod(shape)].reshape(shape).copy()
            self._may_be_dirty = self.is_leased
        return self._value

    def read_device_array(self, shape: Shape) -> jax.Array:
        """As `read`, but return one device array while the contents are unchanged."""
        self.reserve(math.prod(shape))
        value = self._value
        is_current = isinstance(value, jax.Array) and value.shape == shape
        if is_current and self._may_be_dirty:
            is_current = _is_bitwise_equal(
                self._sync_buffer()[: value.size], np.asarray(value).ravel()
            )
        if not is_current:
            self._value = jax.device_put(self.read(shape))
        self._may_be_dirty = self.is_leased
        self.cached_array = None if self._may_be_dirty else self._value
        return self._value

    def write(self, value: Any) -> None:
        """Replace the contents with an array that the caller will not modify."""
        self.cached_array = None
        if value.size > self._capacity:
            self._reset_storage(value.size)
        self._value, self._pending, self._is_host_stale = value, None, True
        self._may_be_dirty = self.is_leased
        if self._may_be_dirty:
            self._sync_buffer()

    def write_device_array(self, value: jax.Array) -> None:
        """As `write`, for a device array of the shape that `read_device_array` will request."""
        if self.cached_array is None:
            self.write(value)
        else:
            self._value, self._is_host_stale = value, True
        self.cached_array = None if self._may_be_dirty else value

    def defer(self, compute: Callable[[], Any]) -> None:
        """Replace the contents with ``compute()``, which is called when they are needed."""
        if self.is_leased:
            self.write(compute())
        else:
            self._pending, self.cached_array = compute, None

    def clear(self) -> None:
        """Reset the contents to ``fill``."""
        self._pending = None
        if self.is_leased:
            self._sync_buffer()[:] = self.fill
        else:
            self._reset_storage(self._capacity)

    def _sync_buffer(self) -> np.ndarray:
        if self._host is None:
            self._host = np.zeros(self._capacity, self.dtype)
            if self.fill:
                self._host[:] = self.fill
        if self._is_host_stale:
            self._host[: self._value.size].reshape(self._value.shape)[...] = self._value
            self._is_host_stale = False
        return self._host


def _get_no_lease() -> None:
    return None


def _is_bitwise_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))
