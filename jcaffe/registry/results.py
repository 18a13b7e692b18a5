"""Validates and unpacks what a layer's functions return."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.errors import NetError, describe_value
from jcaffe.registry.contract import Arrays, Blobs, Layer, get_keywords
from jcaffe.registry.trees import flatten_blobs


def is_array(value: Any) -> bool:
    """Return whether ``value`` is an array or a number."""
    return hasattr(value, "__array__") or isinstance(value, jax.Array | numbers.Number)


def unpack_forward_result(layer: Layer, result: Any) -> dict[str, Any]:
    """Return the forward's ``y``, and its ``state`` and ``residuals`` if it has them, by name."""
    is_stateful = "state" in get_keywords(layer.forward)
    names = ["y", *["state"] * is_stateful, *["residuals"] * layer.residuals]
    if len(names) == 1:
        return {"y": result}
    if not isinstance(result, tuple | list) or len(result) != len(names):
        reason = "takes state" if is_stateful else "declares residuals=True"
        raise NetError(
            f"the forward {reason}, so it must return ({', '.join(names)}), not "
            f"{describe_value(result)}"
            + (f" of length {len(result)}" if isinstance(result, tuple | list) else "")
        )
    return dict(zip(names, result, strict=True))


def unpack_tops(layer: Layer, y: Any, top_count: int) -> tuple[Any, ...]:
    """Return the forward's ``y`` as a tuple of ``top_count`` arrays or numbers."""
    ys = (y,) if layer.tops == 1 else () if y is None else y
    if not isinstance(ys, tuple | list) or not all(map(is_array, ys)):
        expected = "one array" if layer.tops == 1 else "a tuple of arrays"
        is_state = layer.state and "state" not in get_keywords(layer.forward)
        raise NetError(
            f"the forward must return {expected}, as tops={layer.tops} is declared, not "
            f"{describe_value(y)}"
            + (". To return (y, state), it must take the keyword state" if is_state else "")
        )
    if len(ys) != top_count:
        raise NetError(f"the forward returned {len(ys)} tops, but {top_count} are named")
    return tuple(ys)


def flatten_state(layer: Layer, tree: Any, previous: Blobs, dtypes: Mapping[str, Any]) -> Blobs:
    """Return the state that a forward returned, which must have the leaves of ``previous``.

    ``dtypes`` has those of the integer and boolean leaves.
    """
    if is_array(tree):
        raise NetError("the forward must return its state in a dict, as init does, not one array")
    blobs = flatten_blobs(tree)
    if missing := [name for name in previous if name not in blobs]:
        raise NetError(
            f'the forward returned no state "{missing[0]}": init made {list(previous)}, and the '
            f"forward returned {list(blobs)}"
        )
    if unknown := [name for name in blobs if name not in previous and not layer.is_builtin]:
        raise NetError(f'the forward returned the state "{unknown[0]}", which init did not make')
    state: dict[str, Any] = {}
    for name, old in previous.items():
        new = state[name] = blobs[name] if hasattr(blobs[name], "dtype") else np.array(blobs[name])
        # A carry follows the batch size.
        if not layer.carry and math.prod(new.shape) != math.prod(old.shape):
            raise NetError(
                f'the forward returned the shape {new.shape} for state "{name}", not {old.shape}'
            )
        if name in dtypes and not can_store(dtypes[name], new.dtype):
            raise NetError(
                f'the forward returned {new.dtype} for state "{name}", but init made {dtypes[name]}'
            )
    return state


def can_store(destination: np.dtype, source: np.dtype) -> bool:
    """Return whether an integer or boolean ``destination`` keeps the kind of ``source``."""
    return source.kind in ("b" if destination.kind == "b" else "biu")


def unpack_gradients(layer: Layer, grads: Any, params: Blobs, xs: Arrays) -> tuple[Blobs, Arrays]:
    """Return the backward's result in the shapes and dtypes of ``params`` and ``xs``."""
    subject = f"the backward of {layer.type}"
    xp: Any = np if layer.host else jnp
    if not (isinstance(grads, tuple) and len(grads) == 2) or is_array(grads[0]):
        raise NetError(
            f"{subject} must return (dparams, dx), where dparams has the structure of params, or "
            "is {} for no parameters"
        )
    if layer.bottoms != 1 and not isinstance(grads[1], tuple | list):
        raise NetError(
            f"{subject} must return dx as a tuple, as bottoms={layer.bottoms} is declared, not "
            f"{describe_value(grads[1])}"
        )
    dparams, dxs = flatten_blobs(grads[0], keep_none=True), layer.unpack_bottoms(grads[1])
    if len(dxs) != len(xs):
        raise NetError(f"{subject} returned {len(dxs)} gradients for {len(xs)} bottoms")
    omitted = tuple(f"{name}/" for name, grad in dparams.items() if grad is None)
    if missing := [name for name in params if name not in dparams and not name.startswith(omitted)]:
        raise NetError(f'{subject} returned no gradient for the parameter "{missing[0]}"')

    def validate_gradient(value: jax.Array, grad: Any, name: str) -> jax.Array:
        if grad is None:
            return xp.zeros_like(value)
        if not is_array(grad):
            raise NetError(f"{subject} returned {describe_value(grad)} for {name}, not an array")
        if np.shape(grad) != value.shape:
            raise NetError(
                f"{subject} returned shape {np.shape(grad)} for {name}, not {value.shape}"
            )
        return xp.asarray(grad, value.dtype)

    return (
        {name: validate_gradient(w, dparams.get(name), f'"{name}"') for name, w in params.items()},
        tuple(validate_gradient(x, dxs[i], f"bottom {i}") for i, x in enumerate(xs)),
    )


def convert_declared_shapes(shapes: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Return the result of a ``def_shapes`` function as types. A plain shape is float32."""
    try:
        return tuple(
            shape
            if isinstance(shape, jax.ShapeDtypeStruct)
            else jax.ShapeDtypeStruct(tuple(shape), np.float32)
            for shape in shapes
        )
    except TypeError:
        raise NetError(
            f"the def_shapes function must return a list with one shape for each top, not {shapes}"
        ) from None


@contextlib.contextmanager
def explain_lookup_errors(layer: Layer, hook: str, params: Blobs) -> Iterator[None]:
    """Convert a failed key or attribute lookup in a user's function to `NetError`.

    The traceback still ends at the line in that function.
    """
    try:
        yield
    except (KeyError, AttributeError) as error:
        if layer.is_builtin:
            raise
        # A backward runs outside the block that adds the layer's location.
        subject = f"the {hook} of {layer.type}" if hook == "backward" else f"the {hook}"
        message = f"{subject} raised {type(error).__name__}: {error}"
        if isinstance(error, KeyError) and not (layer.init or layer.setup):
            message += ". The layer has no def_init, so params and state are empty"
        elif isinstance(error, KeyError) and params:
            message += f". Its parameters are {list(params)}"
        elif "'NoneType'" in str(error) and not (layer.config or layer.setup):
            message += ". The layer declares no config=, so cfg is None"
        elif isinstance(getattr(error, "obj", None), jax.ShapeDtypeStruct):
            message += ". In init, x has only a shape and a dtype"
        raise NetError(message).with_traceback(error.__traceback__) from None
