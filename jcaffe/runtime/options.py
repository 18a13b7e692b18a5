"""Defines the execution options, which are independent of the plan."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from jcaffe.errors import NetError
from jcaffe.registry import Layer
from jcaffe.registry.arithmetic import Arithmetic

TF32 = "tf32"


@dataclasses.dataclass(frozen=True)
class ExecutionOptions:
    """A net's ``backward``, ``compute_dtype`` and ``optimise``, and its ``force_backward``."""

    use_custom_backward: bool = True
    compute_dtype: DTypeLike | None = None
    force_backward: bool = False
    optimise: bool = True

    @property
    def cast_dtype(self) -> DTypeLike | None:
        """The dtype that layers with parameters cast to. TF32 values are stored as float32."""
        return None if _is_tf32(self.compute_dtype) else self.compute_dtype

    def get_arithmetic(self, layer: Layer) -> Arithmetic:
        """The settings for one layer. Losses keep full precision under every ``compute_dtype``."""
        precision = "highest"
        if _is_tf32(self.compute_dtype) and not layer.loss:
            precision = "tensorfloat32"
        elif self.cast_dtype is not None and not layer.loss:
            precision = "default" if jnp.finfo(self.cast_dtype).bits < 32 else precision
        return Arithmetic(precision, self.optimise)


def _is_tf32(dtype: Any) -> bool:
    return isinstance(dtype, str) and dtype == TF32


def parse_compute_dtype(value: DTypeLike | None) -> DTypeLike | None:
    """``value`` as None, `TF32` or a floating-point dtype."""
    if value is None or _is_tf32(value):
        return value
    try:
        if jnp.issubdtype(dtype := jnp.dtype(value), jnp.floating):
            return dtype
    except TypeError:
        pass
    raise NetError(f'compute_dtype must be a float type or "{TF32}", not {value!r}')
