"""Detects a process that was forked after JAX had initialised its backends.

`os.fork` does not copy XLA's thread pools, so a computation in such a process deadlocks.
"""

import os
import sys

from jcaffe.errors import Error

_has_inherited_backends = False


class ForkError(Error, RuntimeError):
    """JAX cannot compute in this process, because its threads exist only in the parent."""


def check_not_forked() -> None:
    """Raise `ForkError` if this process inherited JAX's backends. Call it before using a device."""
    if _has_inherited_backends:
        raise ForkError(
            "this process was forked after its parent had started JAX, which cannot work in it. "
            "Make the nets in the workers only, or call multiprocessing.set_start_method('spawn')"
        )


def _record_inherited_backends() -> None:
    global _has_inherited_backends
    # JAX has no public query for this, and `backends_are_initialized` takes a lock that another
    # thread of the parent may have held during the fork.
    xla_bridge = sys.modules.get("jax._src.xla_bridge")
    _has_inherited_backends = bool(getattr(xla_bridge, "_backends", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_inherited_backends)
