"""Adapts a user's NumPy, PyTorch or JAX implementation of a forward to a layer."""

import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jcaffe.errors import NetError
from jcaffe.registry import BoundLayer
from jcaffe.testing.compiled import CompiledLayer
from jcaffe.testing.points import convert_to_numpy
from jcaffe.testing.samples import Sample

Function = Callable[..., Any]


def compile_reference(function: Function, call: BoundLayer, sample: Sample) -> CompiledLayer:
    """Return ``function`` as a layer with the declarations of ``call``.

    The function is tried on NumPy arrays, then on PyTorch tensors if the program has imported
    PyTorch, then in a JAX trace. The result is differentiable unless it runs on NumPy arrays.

    Raises:
        NetError: If ``function`` fails at ``sample`` in each case.
    """
    try:
        inspect.signature(function).bind_partial("cfg", "params", "x")
    except (TypeError, ValueError):
        raise NetError(
            "reference must be a function of (cfg, params, x), as in "
            "lambda cfg, params, x: np.tanh(x)"
        ) from None
    errors: dict[str, str] = {}
    result_types: set[type] = set()
    if call.layer.tops != 1:
        function = _pack_single_top(function)

    def try_variant(description: str, **fields: Any) -> CompiledLayer | None:
        fields = {"backward": None, "residuals": False, "surrogate": False, "host": True} | fields
        try:
            layer = dataclasses.replace(call.layer, accepts_numpy=False, **fields)
            compiled = CompiledLayer(call._replace(layer=layer))
            with np.errstate(all="ignore"):
                compiled.run_forward(sample)
        except Exception as error:  # The user's function may raise anything.
            # `BoundLayer` rewords a failed lookup as an error of "the forward".
            original = error.__context__ if isinstance(error, NetError) else None
            message = traceback.format_exception_only(original or error)[0].partition("\n")[0]
            errors.setdefault(message, description)
            return None
        return compiled

    on_numpy = try_variant("NumPy arrays", forward=_wrap_numpy_function(function, result_types))
    if on_numpy and not any(issubclass(each, jax.Array) for each in result_types):
        return on_numpy
    if not on_numpy and "torch" in sys.modules:
        forward = _wrap_torch_function(function)
        fields = {"forward": forward, "backward": _run_torch_backward, "residuals": True}
        if on_torch := try_variant("PyTorch tensors", **fields):
            return on_torch
    failures = "; ".join(f"on {arrays}, {error}" for error, arrays in errors.items())
    if compiled := try_variant("JAX arrays", forward=function, host=False) or on_numpy:
        return compiled
    hint = "" if "torch" in sys.modules else ". If it takes PyTorch tensors, import torch first"
    raise NetError(f"reference(cfg, params, x) failed {failures}{hint}")


def _pack_single_top(function: Function) -> Function:
    """Allow one array in place of a tuple, for a layer that may have several tops."""

    def pack_top(y: Any) -> Any:
        return y if isinstance(y, tuple | list) else (y,)

    @functools.wraps(function)
    def run_function(*args: Any, **keywords: Any) -> Any:
        result = function(*args, **keywords)
        return (pack_top(result[0]), *result[1:]) if "state" in keywords else pack_top(result)

    return run_function


def _map_arrays(function: Function, tree: Any) -> Any:
    """Apply ``function`` to each NumPy array in ``tree``. A PRNG key or a flag is unchanged."""
    return jax.tree.map(lambda x: function(x) if isinstance(x, np.ndarray) else x, tree)


def _wrap_numpy_function(function: Function, result_types: set[type]) -> Function:
    """Return a host forward, which adds the types of ``function``'s results to ``result_types``."""

    @functools.wraps(function)
    def run_function(cfg: Any, *args: Any, **keywords: Any) -> Any:
        args, keywords = _map_arrays(np.array, (args, keywords))  # It may write to its arguments.
        result = function(cfg, *args, **keywords)
        result_types.update(map(type, jax.tree.leaves(result)))
        return jax.tree.map(convert_to_numpy, result)

    return run_function


def _wrap_torch_function(function: Function) -> Function:
    """Return a host forward whose residuals are the input and output tensors of ``function``."""
    torch = sys.modules["torch"]

    def create_input(x: np.ndarray) -> Any:
        dtype = torch.int64 if x.dtype.kind in "iu" else None  # PyTorch's indices are int64.
        return torch.tensor(x, dtype=dtype, requires_grad=x.dtype.kind == "f")

    @functools.wraps(function)
    def run_function(cfg: Any, *args: Any, **keywords: Any) -> Any:
        with torch.enable_grad():
            inputs = _map_arrays(create_input, args)
            copies = jax.tree.map(torch.clone, inputs)  # Autograd forbids writing to a leaf.
            result = function(cfg, *copies, **_map_arrays(torch.tensor, keywords))
        y, *state = result if "state" in keywords else (result,)
        return *jax.tree.map(convert_to_numpy, (y, *state)), (inputs, y)

    return run_function


def _run_torch_backward(cfg: Any, params: Any, x: Any, y: Any, dy: Any, *, residuals: Any) -> Any:
    torch, (inputs, outputs) = sys.modules["torch"], residuals
    pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(dy), strict=True)
    with torch.enable_grad():
        loss: Any = sum((top * torch.tensor(d)).sum() for top, d in pairs if top.requires_grad)
    if torch.is_tensor(loss):
        loss.backward()
    return jax.tree.map(
        lambda leaf: convert_to_numpy(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad),
        inputs,
    )
