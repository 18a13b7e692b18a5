"""Prepares the process before a frontend creates a net."""

import gc

import jax

from jcaffe import compile_cache
from jcaffe._utils.fork_guard import check_not_forked

GC_THRESHOLD_BYTES = 2**26


def prepare_process() -> None:
    """Check for a fork, enable the compilation cache, and free unreferenced weights."""
    check_not_forked()
    compile_cache.enable()
    # Scripts create nets in sequence, and only the garbage collector frees the previous weights.
    if sum(array.nbytes for array in jax.live_arrays()) > GC_THRESHOLD_BYTES:
        gc.collect()
