"""Selects the passes and the compiler settings for a platform."""

import functools
from typing import Any

import jax

from jcaffe.backends import accelerator, cpu
from jcaffe.backends.base import Backend
from jcaffe.kernels.dispatch import XLA, get_default_platform

__all__ = ["PLAIN", "Backend", "get_backend", "is_in_host_memory"]

PLAIN = Backend(XLA)  # No pass and no tuned kernel, on any device.


def get_backend(optimise: bool = True, platform: str | None = None) -> Backend:
    """Look up a backend.

    Args:
        optimise: False selects `PLAIN`.
        platform: "cpu", "cuda", "rocm" or "tpu". The default is that of JAX's default device.

    Returns:
        The same object for the same arguments, so that it can be part of a cache key.
    """
    return _create_backend(platform or get_default_platform()) if optimise else PLAIN


@functools.cache
def _create_backend(platform: str) -> Backend:
    return cpu.BACKEND if platform == "cpu" else accelerator.create_backend(platform)


def is_in_host_memory(array: Any) -> bool:
    """Whether NumPy can read ``array`` without a transfer from an accelerator."""
    return not isinstance(array, jax.Array) or all(d.platform == "cpu" for d in array.devices())
