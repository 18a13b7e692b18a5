"""Lambda and Constant: the layers whose setting is a Python object.

No prototxt can describe them, so they are not registered. A definition's ``python_value`` holds
the object and names the implementation.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.registry import Arrays, Blobs, Layer
from jcaffe.registry.results import is_array
from jcaffe.schema import LayerParameter

# JAX's errors for a float index, and for a bitwise operator on floats.
_INTEGER_REQUIRED = re.compile("integer|does not accept dtype float")


def get_python_value(cfg: None, x: Arrays, *, spec: LayerParameter) -> Any:
    """The ``def_setup`` function of both layers."""
    return spec.python_value


def call_function(cfg: "FunctionValue", params: Blobs, x: Arrays) -> Arrays:
    """``y = fn(*x)``, for a JAX function that returns an array or a tuple of arrays.

    Its gradient comes from autodiff. A net with this layer has no prototxt.
    """
    try:
        result = cfg.function(*x)
    except (TypeError, IndexError, ValueError) as error:
        if not _INTEGER_REQUIRED.search(str(error)):
            raise
        raise ValueError(
            f"{str(error).rstrip('.')}. fn receives {', '.join(b.dtype.name for b in x)}; for "
            "integers or booleans, set the Input's dtype=, or call astype in fn"
        ) from error
    ys = tuple(result) if isinstance(result, tuple | list) else (result,)
    if not all(map(is_array, ys)):
        raise ValueError(
            f"fn must return an array or a tuple of arrays, not {jax.tree.structure(result)}"
        )
    return ys


@dataclasses.dataclass(frozen=True)
class FunctionValue:
    """The function of a Lambda layer."""

    function: Callable[..., Any]
    layer: ClassVar[Layer] = Layer(
        type="Lambda",
        forward=call_function,
        bottoms=(0, None),
        tops=(1, None),
        accepts_integers="declared",
        setup=get_python_value,
    )


def read_constant(cfg: "ArrayValue", params: Blobs, x: Arrays) -> jax.Array:
    """An array operand of an operator. It is in neither ``params`` nor ``state``."""
    return jnp.asarray(cfg.array)


@dataclasses.dataclass(frozen=True)
class ArrayValue:
    """The float32 array of a Constant layer, as bytes, which are immutable and compare by value."""

    shape: tuple[int, ...]
    data: bytes = dataclasses.field(repr=False)
    layer: ClassVar[Layer] = Layer(
        type="Constant", forward=read_constant, bottoms=0, setup=get_python_value
    )

    @property
    def array(self) -> np.ndarray:
        """The values, read-only."""
        return np.frombuffer(self.data, np.float32).reshape(self.shape)


def create_constant_spec(array: np.ndarray) -> LayerParameter:
    """Return the definition of a Constant layer whose top is ``array``."""
    value = ArrayValue(array.shape, array.astype(np.float32).tobytes())
    return LayerParameter(type=value.layer.type, python_value=value)
