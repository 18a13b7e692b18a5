"""Python's operators on tops, expressed with Caffe's own layers wherever they can be."""

import abc
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.errors import NetError
from jcaffe.graph import Shape

_COMPARISONS = {
    "==": jnp.equal,
    "!=": jnp.not_equal,
    "<": jnp.less,
    "<=": jnp.less_equal,
    ">": jnp.greater,
    ">=": jnp.greater_equal,
}


class Operators(abc.ABC):
    """The operators of `jcaffe.compose.Top`."""

    __array_ufunc__ = None  # Makes NumPy defer to the reflected operators.

    @abc.abstractmethod
    def _get_known_shape(self) -> Shape | None:
        """The shape, or None if only the complete net determines it."""

    @abc.abstractmethod
    def _depends_on_data(self) -> bool:
        """Whether the shape can change with that of the net's inputs."""

    @abc.abstractmethod
    def _add_layer(self, type_name: str, *others: Any, **params: Any) -> Any:
        """The top of a new layer whose bottoms are ``self`` and ``others``."""

    @abc.abstractmethod
    def _create_constant(self, array: np.ndarray) -> Any:
        """A top with the values of ``array``."""

    @abc.abstractmethod
    def _compare(self, symbol: str, other: Any) -> Any:
        """The result of a comparison operator."""

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: Any) -> Any:
        return self._compare("==", other)

    def __ne__(self, other: Any) -> Any:
        return self._compare("!=", other)

    def __lt__(self, other: Any) -> Any:
        return self._compare("<", other)

    def __le__(self, other: Any) -> Any:
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> Any:
        return self._compare(">", other)

    def __ge__(self, other: Any) -> Any:
        return self._compare(">=", other)

    def __neg__(self) -> Self:
        return self._add_layer("Power", scale=-1)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self._add_layer("AbsVal")

    def __add__(self, other: Any) -> Self:
        return _apply_operator("+", self, other)

    def __radd__(self, other: Any) -> Self:
        return _apply_operator("+", other, self)

    def __sub__(self, other: Any) -> Self:
        return _apply_operator("-", self, other)

    def __rsub__(self, other: Any) -> Self:
        return _apply_operator("-", other, self)

    def __mul__(self, other: Any) -> Self:
        return _apply_operator("*", self, other)

    def __rmul__(self, other: Any) -> Self:
        return _apply_operator("*", other, self)

    def __truediv__(self, other: Any) -> Self:
        return _apply_operator("/", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return _apply_operator("/", other, self)

    def __pow__(self, other: Any) -> Self:
        return _apply_operator("**", self, other)

    def __rpow__(self, other: Any) -> Self:
        return _apply_operator("**", other, self)

    def __matmul__(self, other: Any) -> Self:
        return _apply_operator("@", self, other)

    def __rmatmul__(self, other: Any) -> Self:
        return _apply_operator("@", other, self)


def _convert_operand(operand: Any) -> Any:
    """A top, a float or an array. None for any other type."""
    if isinstance(operand, Operators):
        return operand
    if not isinstance(operand, int | float | list | tuple | np.generic | np.ndarray | jax.Array):
        return None
    if isinstance(operand, list | tuple) and any(isinstance(x, Operators) for x in operand):
        return None
    array = np.asarray(operand)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        return None
    return array.astype(np.float32) if array.ndim else float(array)


def _apply_operator(symbol: str, left: Any, right: Any) -> Any:
    top = left if isinstance(left, Operators) else right
    if isinstance(left, bool) or isinstance(right, bool):
        raise NetError(
            f"{left!r} {symbol} {right!r}: an operand is a Python bool, as from comparing tops "
            "whose shapes do not broadcast; for a flag, pass float(flag)"
        )
    left, right = _convert_operand(left), _convert_operand(right)
    if left is None or right is None:
        return NotImplemented
    if symbol != "@" and (result := _apply_scalar(symbol, left, right)) is not None:
        return result
    a, b = (
        x if isinstance(x, Operators) else top._create_constant(np.asarray(x))
        for x in (left, right)
    )
    if symbol == "@":
        return _multiply_matrices(a, b)
    _check_broadcast(symbol, a, b)
    if symbol == "**":  # exp(b * log(a)) would be wrong for a <= 0.
        return a._add_layer("Lambda", b, fn=jnp.power)
    if symbol == "/":
        return _combine_tops("*", a, b**-1)
    return _combine_tops(symbol, a, b)


def _check_broadcast(symbol: str, a: Any, b: Any) -> None:
    shapes: Any = a._get_known_shape(), b._get_known_shape()
    if None not in shapes:
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise NetError(f"the shapes of {a!r} {symbol} {b!r} do not broadcast") from None


def compare_values(symbol: str, top: Any, other: Any) -> Any:
    """Return the boolean top of an elementwise comparison, or NotImplemented."""
    if _convert_operand(other) is None:
        return NotImplemented
    if isinstance(other, Operators):
        _check_broadcast(symbol, top, other)
        return top._add_layer("Lambda", other, fn=_COMPARISONS[symbol])
    # A Constant layer would round an integer to float32.
    value = other if isinstance(other, int | float) else np.array(other)
    return top._add_layer("Lambda", fn=functools.partial(_compare_with_constant, symbol, value))


def _compare_with_constant(symbol: str, value: Any, x: jax.Array) -> jax.Array:
    return _COMPARISONS[symbol](x, value)


def _apply_scalar(symbol: str, left: Any, right: Any) -> Any:
    """The result if an operand is a scalar that a layer's field can hold, otherwise None."""
    if isinstance(right, float):
        if symbol == "/":
            return left * (1 / right if right else math.copysign(math.inf, right))
        if symbol == "-":
            return left + -right
        field = {"+": "shift", "*": "scale", "**": "power"}[symbol]
        return left._add_layer("Power", **{field: right})
    if not isinstance(left, float):
        return None
    if symbol == "-":
        return right._add_layer("Power", scale=-1, shift=left)
    if symbol == "/":
        return right**-1 if left == 1 else right**-1 * left
    if symbol == "**":
        return right._add_layer("Exp", base=left) if 0 < left < math.inf else None
    return _apply_scalar(symbol, right, left)


def _combine_tops(symbol: str, a: Any, b: Any) -> Any:
    """``a + b``, ``a - b`` or ``a * b``, for shapes that broadcast."""
    full, operand = (b, a) if _rank_operand(b, a) > _rank_operand(a, b) else (a, b)
    shape, operand_shape = full._get_known_shape(), operand._get_known_shape()
    is_static = full._depends_on_data() and not operand._depends_on_data()
    if shape is None or operand_shape is None:
        # An unknown shape is taken as the result's. A known one is aligned with its last axes.
        axes = None if operand_shape is None else _find_operand_axes(operand_shape, None)
    else:
        full = _expand_top(full, np.broadcast_shapes(shape, operand_shape))
        shape = full.shape
        axes = _find_operand_axes(operand_shape, None if is_static else shape)
        if operand_shape == shape and len(axes) == len(shape):
            axes = None
    is_operand_first = operand is a and a is not b
    if axes is None:
        a, b = (operand, full) if is_operand_first else (full, operand)
        options: Any = {"+": {}, "-": {"coeff": [1, -1]}, "*": {"operation": "PROD"}}[symbol]
        return a._add_layer("Eltwise", b, **options)
    if symbol == "-":
        full, operand = (-full, operand) if is_operand_first else (full, -operand)
    operand = _keep_axes(operand, axes)
    if shape is not None:
        operand = _expand_top(operand, tuple(shape[axis] for axis in axes))
    axis = axes.start + (len(shape) if shape else 0) if axes else 0
    return full._add_layer("Scale" if symbol == "*" else "Bias", operand, axis=axis)


def _rank_operand(top: Any, other: Any) -> tuple[int, ...]:
    """The sort key for bottom 0, which determines the result's shape."""
    shape, other_shape = top._get_known_shape(), other._get_known_shape()
    if shape is None or other_shape is None:
        return (shape is None,)
    # Tile would fix the batch size, so the operand that has the batch axis comes first.
    result = np.broadcast_shapes(shape, other_shape)
    has_batch_axis = len(shape) == len(result) and shape[:1] == result[:1]
    return has_batch_axis, top._depends_on_data(), math.prod(shape)


def _find_operand_axes(shape: Shape, result: Shape | None) -> range:
    """The negative axes that remain without the leading and trailing broadcast axes.

    Without ``result``, every axis of size 1 is a broadcast axis.
    """
    kept = [
        axis
        for axis in range(-len(shape), 0)
        if shape[axis] != 1 or (result is not None and result[axis] == 1)
    ]
    return range(kept[0], kept[-1] + 1) if kept else range(0)


def _keep_axes(top: Any, axes: range) -> Any:
    """Remove the axes outside the negative ``axes``, all of which have the size 1."""
    if not axes:
        return _remove_axes(top, 0, top.ndim)
    top = _remove_axes(top, top.ndim + axes.stop, -axes.stop)
    return _remove_axes(top, 0, top.ndim - len(axes))


def _remove_axes(top: Any, axis: int, count: int) -> Any:
    return top._add_layer("Reshape", shape=(), axis=axis, num_axes=count) if count else top


def _insert_axes(top: Any, axis: int, count: int) -> Any:
    return top._add_layer("Reshape", shape=[1] * count, axis=axis, num_axes=0) if count else top


def _expand_top(top: Any, shape: Shape) -> Any:
    """Broadcast ``top`` to ``shape``."""
    top = _insert_axes(top, 0, len(shape) - top.ndim)
    for axis, size in enumerate(shape):
        if top.shape[axis] != size:
            top = top._add_layer("Tile", axis=axis, tiles=size)
    return top


def _multiply_matrices(a: Any, b: Any) -> Any:
    """``a @ b``. As in NumPy, a 1-D operand is a vector."""
    a_shape, b_shape = a._get_known_shape(), b._get_known_shape()
    if () in (a_shape, b_shape):
        raise NetError(f"{a!r} @ {b!r}: an operand has no axes; use * for a scalar")
    if a_shape and b_shape and a_shape[-1] != b_shape[-min(len(b_shape), 2)]:
        raise NetError(f"the inner sizes of {a!r} @ {b!r} differ")
    if b_shape and len(b_shape) == 1:
        return a._add_layer("Scale", b, axis=-1)._add_layer("Reduction", axis=-1)
    if a_shape and len(a_shape) == 1:
        return _remove_axes(_insert_axes(a, 0, 1)._add_layer("MatMul", b), -3, 1)
    return a._add_layer("MatMul", b)
