"""A `jax.jit` that loads its executables from the disk cache without tracing.

JAX's own entries are keyed by the lowered program, so finding one costs all the tracing and
lowering. Here an entry that is keyed by the function's digest and its arguments' types names a
second one, the executable, which is keyed by the lowered program. So an edit that leaves the
program unchanged, such as a new ``max_iter``, is traced once and not compiled.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.interpreters import partial_eval

from jcaffe import _jax_internals, compile_cache
from jcaffe._utils.garbage_collection import pause_collection
from jcaffe._utils.module_state import UnknownContentError
from jcaffe._utils.program_digest import compute_program_digest
from jcaffe._utils.tracing import is_outermost, platform_is_known

T = TypeVar("T")

# With any of these, a call does more than run an executable that the lowered program determines.
_UNSUPPORTED_SETTINGS = (
    "disable_jit",
    "debug_nans",
    "debug_infs",
    "dump_ir_to",
    "use_simplified_jaxpr_constants",
)


class CachedJit:
    """Equivalent to ``jax.jit(function, **options)``, without keyword or static arguments.

    It calls exactly that if the cache is disabled, if ``function`` has no digest, inside a
    transformation, and for arguments that are not on the default device.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function, self._options = function, options
        self._jitted = jax.jit(function, **options)
        self.lower = self._jitted.lower
        self._programs: dict[Hashable, Callable[..., Any]] = {}

    def get_traced_content(self) -> Any:
        """Return what determines the result of a call."""
        return self._function, self._options

    @pause_collection()
    def __call__(self, *args: Any) -> Any:
        """Run the program for the types of ``args``."""
        if not is_outermost():
            return self._jitted(*args)
        with platform_is_known(jax.default_backend() == "cpu"):  # Then there is no other platform.
            return self.get_program(*args)(*args)

    def get_program(self, *args: Any) -> Callable[..., Any]:
        """Return the program for all calls with the same `get_call_signature` as ``args``."""
        if not (compile_cache.is_enabled() and is_outermost()):
            return self._jitted
        try:
            signature = get_call_signature(args)
        except TypeError:  # `jax.jit` reports which argument is not an array.
            return self._jitted
        if (program := self._programs.get(signature)) is None:
            program = self._programs[signature] = self._load_or_compile(args)
        return program

    def _load_or_compile(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        if not (
            (call_key := _compute_call_key(args)) and (key := _compute_key(self, args, call_key))
        ):
            return self._jitted
        if entry := compile_cache.read_entry(key):
            executable_key, out_tree = pickle.loads(entry)
            if program := _load_executable(executable_key, out_tree, args):
                return program
            compile_cache.delete_entry(key)

        # An executable from JAX's own entries serializes without its machine code. So this one has
        # a name that JAX never finds, because it is never written.
        def stored_program(*args: Any) -> Any:
            return self._function(*args)

        traced = jax.jit(stored_program, **self._options).trace(*args)
        jaxpr, lowered = traced.jaxpr.jaxpr, traced.lower()
        if jaxpr.effects:  # A callback is an address in this process.
            return lowered.compile()
        used_inputs = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
        executable_key = _hash_parts(
            call_key, self._options, used_inputs, traced.jaxpr.out_avals, _hash_module(lowered)
        )
        if not (program := _load_executable(executable_key, lowered.out_tree, args)):
            with _jax_internals.skip_cache_writes():
                program = compiled = lowered.compile()
            with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):  # Not serializable.
                compile_cache.write_entry(
                    executable_key, serialize_executable.serialize(compiled)[0]
                )
        compile_cache.write_entry(key, pickle.dumps((executable_key, lowered.out_tree)))
        return program


def _load_executable(key: str, out_tree: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    if payload := compile_cache.read_entry(key):
        device, in_tree = _get_default_device(), jax.tree.structure((args, {}))
        try:
            return serialize_executable.deserialize_and_load(
                payload, in_tree, out_tree, device.client, [device]
            )
        except jax.errors.JaxRuntimeError:
            compile_cache.delete_entry(key)
    return None


def load_or_compute(function: Callable[[], T], *args: Any) -> T:
    """Return ``function()``, from the disk cache if an equivalent function has stored it there.

    Args:
        function: A pure function, whose result can be pickled.
        *args: Pytrees of arrays, on whose types the result may depend too.

    Returns:
        The result.
    """
    if not (
        (call_key := _compute_call_key(args)) and (key := _compute_key(function, args, call_key))
    ):
        return function()
    if entry := compile_cache.read_entry(key):
        return pickle.loads(entry)
    result = function()
    compile_cache.write_entry(key, pickle.dumps(result))
    return result


def get_call_signature(args: Any) -> tuple[Any, Any, tuple[Any, ...]]:
    """Return JAX's settings, the structure of ``args``, and each leaf's type and fixed sharding."""
    leaves, structure = jax.tree.flatten(args)
    types = [
        (
            getattr(x, "aval", None) or jax.typeof(x),
            x.sharding if getattr(x, "committed", False) else None,
        )
        for x in leaves
    ]
    return _jax_internals.get_trace_context(), structure, tuple(types)


def _get_default_device() -> Any:
    device = jax.config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def _hash_module(lowered: jax.stages.Lowered) -> str:
    """Return a digest of the program and of the constants that JAX passes as hidden arguments."""
    digest = hashlib.sha256(lowered.as_text().encode())
    for constant in _jax_internals.get_hidden_arguments(lowered):
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _hash_parts(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _compute_key(function: Any, args: Any, call_key: str) -> str | None:
    try:
        return _hash_parts(compute_program_digest((function, jax.tree.structure(args))), call_key)
    except UnknownContentError:
        return None


def _compute_call_key(args: Any) -> str | None:
    """Return a digest of the types and the environment, or None if they rule out the cache."""
    settings = jax.config.values
    is_unsupported = any(settings.get(f"jax_{name}") for name in _UNSUPPORTED_SETTINGS)
    if is_unsupported or not _jax_internals.IS_VERIFIED:
        return None
    if not compile_cache.is_private() or jax.process_count() > 1:
        return None
    device, leaves = _get_default_device(), get_call_signature(args)[2]
    shardings = {sharding for _, sharding in leaves} - {None}
    if jax.sharding.get_abstract_mesh().axis_names or any(
        not isinstance(s, jax.sharding.SingleDeviceSharding) or s.device_set != {device}
        for s in shardings
    ):
        return None
    return _hash_parts(
        [(aval.shape, aval.dtype, aval.weak_type, sharding) for aval, sharding in leaves],
        _jax_internals.describe_trace_context(),
        sorted((name, value) for name, value in settings.items() if "_cache_" not in name),
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        (sys.version, jax.__version__, jaxlib.__version__, _describe_device(device)),
    )


@functools.cache
def _describe_device(device: Any) -> tuple[Any, ...]:
    """Return what identifies the target of an executable, including a CPU's instruction sets."""
    topology = _jax_internals.get_topology(device)
    return device.id, device.device_kind, device.client.platform_version, topology.fingerprint()
