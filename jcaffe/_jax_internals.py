"""The private parts of JAX that loading an executable without tracing needs.

They may change in any release, and a change could select a stale program. So they are used only
with the versions that tests/test_cached_jit.py has passed on. A later JAX traces each program and
finds it in its own cache.
"""

import contextlib
import copyreg
import math
from typing import Any

import jax

NEWEST_VERIFIED_VERSION = (0, 12, 2)
IS_VERIFIED = jax.__version_info__[:3] <= NEWEST_VERIFIED_VERSION

if IS_VERIFIED:
    from jax._src import config, core, layout, lru_cache
    from jaxlib import xla_client

    # JAX 0.12 pickles this singleton by value. Each type in a loaded executable would then differ
    # from the identical type elsewhere, and each function that took its outputs would be retraced.
    if hasattr(layout, "AutoLayoutSingleton"):
        copyreg.pickle(layout.AutoLayoutSingleton, lambda _: "AutoLayout")


def get_trace_context() -> tuple[Any, ...]:
    """Return the settings that are in the key of `jax.jit`'s cache, or () if not `IS_VERIFIED`."""
    return config.trace_context() if IS_VERIFIED else ()


def describe_trace_context() -> list[Any]:
    """Return `get_trace_context` without the item whose text is an address."""
    return [item for item in get_trace_context() if not isinstance(item, core.AxisEnv)]


def skip_cache_writes() -> contextlib.AbstractContextManager[None]:
    """Return a context in which JAX stores no program in its own disk cache."""
    return config.persistent_cache_min_compile_time_secs(math.inf)


def get_hidden_arguments(lowered: jax.stages.Lowered) -> Any:
    """Return the constants that JAX passes as arguments, and that the program's text omits."""
    return lowered._lowering.const_args


def open_cache_directory(directory: str) -> Any:
    """Open a directory as JAX does, so that ``JAX_COMPILATION_CACHE_MAX_SIZE`` applies."""
    max_size = jax.config.jax_compilation_cache_max_size  # type: ignore[attr-defined]
    return lru_cache.LRUCache(directory, max_size=max_size)


def get_topology(device: Any) -> Any:
    """Return the description of a device, which for a CPU has its instruction sets."""
    return xla_client.get_topology_for_devices([device])
