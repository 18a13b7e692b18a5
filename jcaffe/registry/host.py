"""Runs a host layer on NumPy arrays: directly in an eager call, through callbacks in a trace."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental import io_callback

from jcaffe._utils.tracing import is_eager, is_traced
from jcaffe.autodiff import unify_varying_axes
from jcaffe.errors import add_error_location
from jcaffe.registry.contract import Arrays, Blobs, Layer, invoke_hook
from jcaffe.registry.results import convert_declared_shapes
from jcaffe.registry.trees import flatten_blobs
from jcaffe.registry.values import as_array, as_blob, is_floating

MAX_PENDING_PASSES = 1024  # Forward passes of one call whose residuals await a backward pass.

# Each device runs callbacks on its own thread, and host layers need not be thread-safe.
_CALLBACK_LOCK = threading.RLock()


class RowAxes(NamedTuple):
    """The padded axis of each bottom and top, or None, and each padded bottom's row count."""

    bottoms: tuple[int | None, ...]
    tops: tuple[int | None, ...]
    row_counts: Any


class LayerCall(Protocol):
    """The members of `jcaffe.registry.BoundLayer` that a host layer needs."""

    @property
    def layer(self) -> Layer: ...
    @property
    def cfg(self) -> Any: ...
    @property
    def num_tops(self) -> int: ...
    @property
    def keywords(self) -> dict[str, Any]: ...
    @property
    def forward(self) -> Callable[..., Any]: ...
    @property
    def backward(self) -> Callable[..., Any]: ...


class HostOptions(NamedTuple):
    """The options that a net passes to a host layer.

    Attributes:
        location: The prefix of errors that are raised in a callback, after the trace has ended.
        rows: The layer receives its bottoms without this padding, which is restored on its tops.
        on_write: Called with the parameter values after the forward.
        probes: Zeros of shape (2, *shape) for some parameters. Their gradients report the
            backward's writes: a mask of the changed elements, and the new values of those.
    """

    location: object = None
    rows: RowAxes | None = None
    on_write: Callable[[Blobs], None] | None = None
    probes: Blobs | None = None


class HostCall:
    """One call of a host layer, with its backward pass attached as a `jax.custom_vjp`."""

    def __init__(self, call: LayerCall, options: HostOptions) -> None:
        self._call, self._options, self._rows = call, options, options.rows
        self._location = options.location or call.layer.type
        self._pass_ids = itertools.count(1)
        self._pending_residuals: dict[int, Any] = {}  # Residuals stay on the host, by pass id.
        self._latest_residuals: dict[int, Any] = {}
        self._propagate_down: tuple[bool, ...] = ()

    def __call__(self, inputs: Any, context: Any) -> tuple[Arrays, Blobs]:
        """The tops and the new state, from ``(params, xs), (state, key)``."""
        layer, (state, key), probes = self._call.layer, context, self._options.probes
        mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
        if mesh_axes:  # The gradient of a replicated input is then summed over the devices.
            leaves, tree = jax.tree.flatten((inputs, state, key, probes))
            inputs, state, key, probes = jax.tree.unflatten(tree, unify_varying_axes(leaves))
        operands = {
            "state": state,
            "key": key,
            "row_counts": self._rows and self._rows.row_counts,
            "replica": jax.lax.axis_index(mesh_axes) if mesh_axes else 0,
        }

        def forward(inputs: Any, probes: Any, operands: Any) -> Any:
            return self._dispatch_forward(inputs, operands, keep_residuals=False)[:3]

        run: Any = forward
        has_gradient = layer.differentiable and self._call.num_tops
        if has_gradient and any(map(is_traced, jax.tree.leaves((inputs, probes)))):
            run = jax.custom_vjp(forward)
            run.defvjp(self._apply_forward_rule, self._apply_backward_rule, symbolic_zeros=True)
        ys, state, written = run(inputs, probes, operands)
        if self._options.on_write:
            self._options.on_write(written)
        return ys, jax.lax.stop_gradient(state)

    def _apply_forward_rule(self, *primals: Any) -> Any:
        if not self._call.layer.backward:
            with add_error_location(self._location):
                raise ValueError("a host layer needs def_backward to be differentiated")
        self._propagate_down = tuple(x.perturbed for x in primals[0][1])
        inputs, probes, operands = custom_vjp_primal_tree_values(primals)
        ys, state, written, pass_id = self._dispatch_forward(inputs, operands, keep_residuals=True)
        return (ys, state, written), (inputs, probes, operands, ys, written, pass_id)

    def _apply_backward_rule(self, saved: Any, cotangents: Any) -> Any:
        inputs, probes, operands, ys, written, pass_id = saved
        dys = tuple(
            dy if type(dy) is not SymbolicZero and is_floating(dy) else None for dy in cotangents[0]
        )
        if all(dy is None for dy in dys):  # Caffe skips a layer that no loss depends on.
            return None, None, None
        arguments = inputs, operands, ys, written, dys, pass_id
        if is_eager(arguments):
            results = jax.tree.map(as_blob, self._run_backward(*_to_numpy(arguments)))
        else:
            results = self._run_callback(self._run_backward, (inputs, written), arguments)
        grads, rewritten = results
        reports = probes and {
            name: _report_writes(written[name], rewritten[name], probe)
            for name, probe in probes.items()
        }
        return grads, reports, None

    def _dispatch_forward(self, inputs: Any, operands: Any, *, keep_residuals: bool) -> Any:
        def run(inputs: Any, operands: Any) -> Any:
            return self._run_forward(inputs, operands, keep_residuals)

        if is_eager((inputs, operands)):
            ys, state, written, pass_id = run(*_to_numpy((inputs, operands)))
            return tuple(map(as_array, ys)), state, jax.tree.map(as_blob, written), pass_id

        layer, (params, xs) = self._call.layer, inputs
        values = [x for i, x in enumerate(xs) if not layer.is_label(i, len(xs))]
        dtype = jnp.result_type(jnp.float32, *values, *params.values())
        tops = tuple(
            jax.ShapeDtypeStruct(y.shape, dtype if is_floating(y) else y.dtype)
            for y in self._find_top_types(inputs, operands)
        )
        shapes = [top.shape for top in tops]

        def run_padded(inputs: Any, operands: Any) -> Any:
            ys, *other_results = run(inputs, operands)
            return self._pad_tops(ys, shapes, operands["row_counts"]), *other_results

        expected = tops, operands["state"], params if layer.writes_params else {}, np.int32(0)
        return self._run_callback(run_padded, expected, (inputs, operands), has_effects=True)

    def _run_callback(
        self,
        function: Callable[..., Any],
        template: Any,
        arguments: Any,
        *,
        has_effects: bool = False,
    ) -> Any:
        """``function(*arguments)`` on the host, with the shapes and dtypes of ``template``.

        The first of ``arguments`` is the layer's ``(params, xs)``.
        """
        expected = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), template)
        leaves, tree = jax.tree.flatten(arguments)
        key_types = {i: jax.random.key_impl(x) for i, x in enumerate(leaves) if _is_key(x)}

        def callback(*leaves: Any) -> Any:
            arrays = [
                jax.random.wrap_key_data(x, impl=key_types[i]) if i in key_types else np.asarray(x)
                for i, x in enumerate(leaves)
            ]
            with _CALLBACK_LOCK, add_error_location(self._location):
                results = function(*jax.tree.unflatten(tree, arrays))
            return jax.tree.map(lambda x, y: np.asarray(y, x.dtype), expected, results)

        leaves = [jax.random.key_data(x) if i in key_types else x for i, x in enumerate(leaves)]
        # A forward may write a file or draw random numbers, so XLA must not delete, merge, hoist
        # or repeat it, as it may a pure callback.
        if has_effects:
            results = io_callback(callback, expected, *leaves)
        else:
            results = jax.pure_callback(callback, expected, *leaves, vmap_method="sequential")
        # Under `jax.shard_map`, JAX assumes that a callback's results are equal on every device.
        input_types = map(jax.typeof, jax.tree.leaves(arguments[0]))
        results, result_tree = jax.tree.flatten(results)
        return jax.tree.unflatten(result_tree, unify_varying_axes(results, *input_types))

    def _find_top_types(self, inputs: Any, operands: Any) -> Sequence[Any]:
        call, layer = self._call, self._call.layer
        with _CALLBACK_LOCK, jax.ensure_compile_time_eval():
            if layer.shapes:
                xs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs[1])
                return convert_declared_shapes(
                    invoke_hook(layer.shapes, call.cfg, layer.pack_bottoms(xs), **call.keywords)
                )
            inputs, state = jax.tree.map(
                lambda x: np.zeros(x.shape, x.dtype), (inputs, operands["state"])
            )
            return call.forward(inputs, (state, jax.random.key(0)))[0]

    def _run_forward(self, inputs: Any, operands: Any, keep_residuals: bool) -> Any:
        params, xs = inputs
        written: Blobs = {}
        if self._rows:
            xs = _trim_rows(xs, self._rows.bottoms, operands["row_counts"])
        ys, state, residuals = self._call.forward(
            (params, xs),
            (operands["state"], operands["key"]),
            write_params=lambda tree: written.update(flatten_blobs(tree)),
            replica=int(operands["replica"]),
        )
        pass_id = 0
        if keep_residuals and self._call.layer.residuals:
            self._pending_residuals[pass_id := next(self._pass_ids) % 2**31] = residuals
            if len(self._pending_residuals) > MAX_PENDING_PASSES:
                del self._pending_residuals[next(iter(self._pending_residuals))]
        return ys, state, self._merge_writes(params, written), np.int32(pass_id)

    def _run_backward(
        self, inputs: Any, operands: Any, ys: Any, written: Any, dys: Any, pass_id: Any
    ) -> Any:
        (params, xs), rows = inputs, self._rows
        dys = tuple(np.zeros_like(y) if dy is None else dy for y, dy in zip(ys, dys, strict=True))
        if rows:
            xs = _trim_rows(xs, rows.bottoms, operands["row_counts"])
            ys, dys = (
                _trim_rows(arrays, rows.tops, operands["row_counts"]) for arrays in (ys, dys)
            )
        dparams, dxs = self._call.backward(
            (params, xs),
            (operands["state"], operands["key"]),
            ys,
            self._pop_residuals(int(pass_id), inputs, operands, ys),
            dys,
            propagate_down=self._propagate_down,
            write_params=lambda tree: written.update(flatten_blobs(tree)),
            replica=int(operands["replica"]),
        )
        dxs = tuple(_pad_array(dx, x.shape) for dx, x in zip(dxs, inputs[1], strict=True))
        return (dparams, dxs), self._merge_writes(params, written)

    def _pop_residuals(self, pass_id: int, inputs: Any, operands: Any, ys: Any) -> Any:
        """The residuals of a forward pass, which is repeated if they have been released."""
        if not self._call.layer.residuals:
            return None
        if pass_id in self._pending_residuals:
            self._latest_residuals = {pass_id: self._pending_residuals.pop(pass_id)}
        elif pass_id not in self._latest_residuals:
            repeated, _, _, new_id = self._run_forward(inputs, operands, keep_residuals=True)
            check_repeated_tops(ys, repeated)
            self._latest_residuals = {pass_id: self._pending_residuals.pop(int(new_id))}
        return self._latest_residuals[pass_id]

    def _merge_writes(self, params: Blobs, written: dict[str, Any]) -> dict[str, Any]:
        for name, value in written.items():
            if name not in params or np.shape(value) != params[name].shape:
                raise ValueError(
                    f'write_params got "{name}" of shape {np.shape(value)}, but the parameters are '
                    f"{ {name: value.shape for name, value in params.items()} }"
                )
        return params | written if self._call.layer.writes_params else {}

    def _pad_tops(self, ys: Any, shapes: Sequence[tuple[int, ...]], row_counts: Any) -> Any:
        axes = self._rows.tops if self._rows else (None,) * len(ys)
        for index, (y, shape, axis) in enumerate(zip(ys, shapes, axes, strict=True)):
            expected = tuple(int(row_counts[0]) if i == axis else n for i, n in enumerate(shape))
            if y.shape != expected:
                raise ValueError(
                    f"top {index} changed its shape from {expected} to {y.shape}. Under jax.jit, "
                    "jax.vmap or lax.scan, and on several devices, a top must keep the shape that "
                    "reshape or def_shapes set. Call the net eagerly, or pad the top"
                )
        return tuple(map(_pad_array, ys, shapes))


def check_repeated_tops(expected: Sequence[Any], repeated: Sequence[Any]) -> None:
    """Raise unless a forward pass that was repeated for its backward pass had the same tops."""
    for y, repeated_y in zip(expected, repeated, strict=True):
        if y.shape != repeated_y.shape or not np.allclose(y, repeated_y, rtol=1e-5, equal_nan=True):
            raise ValueError(
                "another forward pass ran before this backward pass, and repeating the first "
                "returned different tops, so the gradient would be wrong. Differentiate one call "
                "at a time, as in jax.lax.map(jax.grad(f), xs), or draw random numbers from "
                "numpy.random"
            )


def _report_writes(before: jax.Array, after: Any, probe: jax.Array) -> jax.Array:
    is_changed = before != after
    return jnp.stack([is_changed, jnp.where(is_changed, after, 0)]).astype(probe.dtype)


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _to_numpy(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if _is_key(x) else np.asarray(x), tree)


def _trim_rows(arrays: Sequence[Any], axes: Sequence[int | None], row_counts: Any) -> Any:
    if len(set(row_counts)) > 1:
        raise ValueError(
            f"its bottoms have {row_counts.tolist()} valid rows. In a trace, the padded bottoms "
            "of a host layer need one row count. Call the net eagerly"
        )
    return tuple(
        x if axis is None else x.take(np.arange(row_counts[0]), axis)
        for x, axis in zip(arrays, axes, strict=True)
    )


def _pad_array(x: Any, shape: tuple[int, ...]) -> Any:
    if x.shape == shape:
        return x
    return np.pad(
        x, [(0, size - actual_size) for size, actual_size in zip(shape, x.shape, strict=True)]
    )
