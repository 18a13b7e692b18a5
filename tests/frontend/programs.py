"""Counts compiled programs, for tests of recompilation."""

import gc

import jax.extend


def count_live_programs():
    """How many compiled programs the process holds."""
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())
