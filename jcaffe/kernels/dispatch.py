"""Dispatch between XLA's own operator and the kernels that are tuned for one platform."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax import lax

from jcaffe._utils.tracing import platform_is_known

T = TypeVar("T")

# Below this many operations, the CPU kernel saves less time than it takes to compile.
MIN_SPECIALIZED_FLOPS = 200_000
# The pseudo-platform that selects XLA's own operators, with no tuned kernel or scheduling hint.
XLA = "xla"

# Part of the key of JAX's tracing caches, so a jitted kernel is retraced for each value.
_forced_platform = jax.make_user_context(None)


def force_platform(platform: str) -> contextlib.AbstractContextManager[None]:
    """Trace only the kernels for ``platform``, at every size. They run on any device.

    ``platform`` is "cpu", "cuda", "tpu" or `XLA`. An enclosing context for `XLA` takes precedence.
    """
    return _forced_platform(XLA if _forced_platform.value == XLA else platform)


def get_default_platform() -> str:
    """Return the lowering platform of JAX's default device: "cpu", "cuda", "rocm" or "tpu"."""
    return _get_platform(jax.config.jax_default_device)


@functools.cache
def _get_platform(device: Any) -> str:
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def estimate_element_count(*sizes: Any) -> int:
    """Return the product of ``sizes``, substituting 8 for each symbolic `jax.export` dimension."""
    return math.prod(8 if jax.export.is_symbolic_dim(size) else size for size in sizes)


def dispatch_by_platform(
    flops: int,
    cpu: Callable[..., T],
    default: Callable[..., T],
    *arrays: Any,
    cuda: Callable[..., T] | None = None,
) -> T:
    """Call the kernel for the platform that the program is lowered for, or else ``default``.

    Only the default device's tuned kernel is traced, so a program that is exported for another
    platform uses ``default``. So does a CPU program if ``flops`` is below `MIN_SPECIALIZED_FLOPS`.
    """
    platform = _forced_platform.value or get_default_platform()
    tuned = {"cpu": cpu, "cuda": cuda}.get(platform) or default

    def call_tuned(*arrays: Any) -> T:
        with _enter_platform_context(platform):
            return tuned(*arrays)

    if tuned is default or (
        platform == "cpu" and flops < MIN_SPECIALIZED_FLOPS and not _forced_platform.value
    ):
        return default(*arrays)
    if _forced_platform.value or platform_is_known.value:
        return call_tuned(*arrays)
    return lax.platform_dependent(*arrays, default=default, **{platform: call_tuned})


@contextlib.contextmanager
def _enter_platform_context(platform: str) -> Iterator[None]:
    # A CPU always multiplies in full precision, and "highest" makes one row ten times slower.
    precision = "default" if platform == "cpu" else jax.config.jax_default_matmul_precision
    with force_platform(platform), jax.default_matmul_precision(precision):
        yield


def map_over_batch(flops: int, function: Callable[[Any], T], items: Any) -> T:
    """Map ``function`` over the leading axis of the pytree ``items``.

    A CPU uses `lax.map`, so that each item fits in the cache. Other platforms use `jax.vmap`.
    """
    return dispatch_by_platform(
        flops, functools.partial(lax.map, function), jax.vmap(function), items
    )
