"""Weight initializers: Caffe's seven fillers, FlowNet's ``diagonal``, and JAX's initializers.

JAX compiles a program for each new shape, which would dominate a net's initialization time. Random
numbers are therefore generated in fixed-size blocks, and outside `jax.jit` NumPy does the remaining
arithmetic.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jcaffe._utils.tracing import types_only
from jcaffe.errors import format_suggestions
from jcaffe.schema import FillerParameter

__all__ = ["Initializer", "fill"]

Shape = tuple[int, ...]
Array = jax.Array | np.ndarray
Filler = Callable[[FillerParameter, jax.Array, Shape, DTypeLike], Array]

BLOCK_SIZE = 2**15


def fill_constant(cfg: FillerParameter, key: jax.Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Set every element to ``value``."""
    return _get_array_module(key).full(shape, cfg.value, dtype)


def fill_uniform(cfg: FillerParameter, key: jax.Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Sample uniformly between ``min`` and ``max``."""
    if cfg.min > cfg.max:
        raise ValueError(f"the uniform filler's min {cfg.min} exceeds its max {cfg.max}")
    return cfg.min + (cfg.max - cfg.min) * _sample_array(jax.random.uniform, key, shape, dtype)


def fill_gaussian(cfg: FillerParameter, key: jax.Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Sample from N(``mean``, ``std``^2), with a mean of ``sparse`` nonzeros along axis 0."""
    if cfg.std <= 0:
        raise ValueError(f"the gaussian filler's std must be positive, got {cfg.std}")
    value_key, mask_key = jax.random.split(key)
    values = cfg.mean + cfg.std * _sample_array(jax.random.normal, value_key, shape, dtype)
    if cfg.sparse < 0:
        return values
    return values * (
        _sample_array(jax.random.uniform, mask_key, shape, dtype)
        < cfg.sparse / _get_axis_size(shape, 0)
    )


def fill_positive_unitball(
    cfg: FillerParameter, key: jax.Array, shape: Shape, dtype: DTypeLike
) -> Array:
    """Sample positive values that sum to 1 for each index of axis 0."""
    values = 1 - _sample_array(jax.random.uniform, key, shape, dtype)
    return values / values.sum(axis=tuple(range(1, len(shape))), keepdims=True)


def fill_xavier(cfg: FillerParameter, key: jax.Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Sample uniformly with variance 1 / fan."""
    bound = math.sqrt(3 / _compute_fan(cfg, shape))
    return fill_uniform(FillerParameter(min=-bound, max=bound), key, shape, dtype)


def fill_msra(cfg: FillerParameter, key: jax.Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Sample from a normal distribution with variance 2 / fan."""
    return math.sqrt(2 / _compute_fan(cfg, shape)) * _sample_array(
        jax.random.normal, key, shape, dtype
    )


def fill_bilinear(cfg: FillerParameter, key: jax.Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Set every (H, W) plane to the kernel with which Deconvolution interpolates bilinearly."""
    if len(shape) != 4 or shape[2] != shape[3]:
        raise ValueError(f"the bilinear filler requires a shape (N, C, K, K), got {shape}")
    k = shape[3]
    triangle = 1 - np.abs(np.arange(k) - (k - 1) / 2) / math.ceil(k / 2)
    return _get_array_module(key).broadcast_to(np.outer(triangle, triangle).astype(dtype), shape)


def fill_diagonal(cfg: FillerParameter, key: jax.Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Return a Convolution kernel that averages channel ``i`` and scales it by ``diag_val[i]``."""
    row_count, column_count, area = (
        _get_axis_size(shape, 0),
        _get_axis_size(shape, 1),
        math.prod(shape[2:]),
    )
    xp, diagonal_values = _get_array_module(key), cfg.diag_val[:row_count]
    gains = (
        xp.pad(
            xp.array(diagonal_values, dtype),
            (0, row_count - len(diagonal_values)),
            constant_values=1,
        )
        / area
    )
    matrix = xp.eye(row_count, column_count, dtype=dtype) * gains[:, None]
    return xp.repeat(matrix, area).reshape(shape)


def _get_array_module(value: Any) -> Any:
    return jnp if isinstance(value, jax.core.Tracer) else np


@functools.partial(jax.jit, static_argnames=("sample", "dtype"))
def _sample_block(
    sample: Callable[..., jax.Array], dtype: DTypeLike, key: jax.Array, i: Any
) -> jax.Array:
    return sample(jax.random.fold_in(key, i), (BLOCK_SIZE,), dtype)


def _sample_array(
    sample: Callable[..., jax.Array], key: jax.Array, shape: Shape, dtype: DTypeLike
) -> Array:
    sample_block, size = functools.partial(_sample_block, sample, dtype, key), math.prod(shape)
    block_count = -(-size // BLOCK_SIZE)
    if _get_array_module(key) is np:
        blocks: Array = np.array([sample_block(i) for i in range(block_count)])
    else:
        blocks = jax.vmap(sample_block)(jnp.arange(block_count))
    return blocks.reshape(-1)[:size].reshape(shape)


def _get_axis_size(shape: Shape, axis: int) -> int:
    return shape[axis] if axis < len(shape) else 1


def _compute_fan(cfg: FillerParameter, shape: Shape) -> float:
    # Caffe uses the stored layout, so fan-in and fan-out are swapped for Deconvolution and Embed.
    fan_in, fan_out = (math.prod(shape) / _get_axis_size(shape, axis) for axis in (0, 1))
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[cfg.variance_norm]


FILLERS: dict[str, Filler] = {
    "constant": fill_constant,
    "uniform": fill_uniform,
    "gaussian": fill_gaussian,
    "positive_unitball": fill_positive_unitball,
    "xavier": fill_xavier,
    "msra": fill_msra,
    "bilinear": fill_bilinear,
    "diagonal": fill_diagonal,
}


@functools.lru_cache(maxsize=256)
def _check_settings(cfg: FillerParameter) -> None:
    """Raise the filler's errors. Tracing it at each shape would take a third of a net's build."""
    jax.eval_shape(lambda: FILLERS[cfg.type](cfg, jax.random.key(0), (1,), jnp.float32))


def specifies_weights(cfg: FillerParameter) -> bool:
    """Whether the filler gives final weights, which FlowNet's weights files may omit."""
    return FILLERS.get(cfg.type) is fill_diagonal


@dataclasses.dataclass(frozen=True)
class Initializer:
    """A JAX initializer, as the ``initializer`` of a ``FillerParameter``.

    Attributes:
        function: ``(key, shape, dtype) -> array``.
        is_weight: Whether ``function`` is called in JAX's layout of weights,
            ``(*kernel, inputs, outputs)``, and its result is transposed to Caffe's. Otherwise it
            gets the blob's shape.
    """

    function: Callable[..., Any]
    is_weight: bool = True


def _run_initializer(
    initializer: Initializer,
    key: jax.Array,
    shape: Shape,
    dtype: DTypeLike,
    transposed: bool,
    group: int,
) -> jax.Array:
    def sample_values(requested_shape: Shape) -> jax.Array:
        values = initializer.function(key, requested_shape, dtype)
        if callable(values):
            raise ValueError("the initializer returned a function; call it, as in he_normal()")
        if np.shape(values) != requested_shape:
            raise ValueError(
                f"the initializer returned the shape {np.shape(values)}, not {requested_shape}"
            )
        return jnp.asarray(values, dtype)

    if len(shape) < 2 or not initializer.is_weight:
        return sample_values(shape)
    rows, columns, *kernel = shape
    if not transposed:
        return jnp.moveaxis(sample_values((*kernel, columns, rows)), (-1, -2), (0, 1))
    values = sample_values((*kernel, rows // group, group * columns))
    values = values.reshape(*kernel, rows // group, group, columns)
    return jnp.moveaxis(values, (-2, -3, -1), (0, 1, 2)).reshape(shape)


def fill(
    cfg: FillerParameter | Callable[..., Any] | None,
    key: jax.Array,
    shape: Shape,
    dtype: DTypeLike = jnp.float32,
    *,
    transposed: bool = False,
    group: int = 1,
) -> jax.Array:
    """Create an array initialized by a Caffe filler or a JAX initializer.

    Args:
        cfg: The filler's settings, or None for zeros, as in Caffe. Its ``type`` is "constant",
            "uniform", "gaussian", "positive_unitball", "xavier", "msra", "bilinear" or "diagonal".
            A function from `jax.nn.initializers` is called with ``(*kernel, inputs, outputs)``.
        key: A JAX random key.
        shape: The array's shape, in Caffe's layout. Fan-in is ``size / shape[0]`` and fan-out is
            ``size / shape[1]``.
        dtype: The array's floating-point dtype.
        transposed: Whether ``shape`` is ``(inputs, outputs / group, *kernel)``, and not
            ``(outputs, inputs / group, *kernel)``. As in Caffe, only a JAX initializer's fans
            depend on it.
        group: The number of groups of a ``transposed`` weight.

    Returns:
        An array of the given ``shape`` and ``dtype``.

    Raises:
        ValueError: If the filler type is unknown or its settings are invalid.
    """
    if callable(cfg):
        cfg = FillerParameter(initializer=Initializer(cfg))
    cfg = cfg or FillerParameter()
    if cfg.initializer:
        return _run_initializer(cfg.initializer, key, tuple(shape), dtype, transposed, group)
    if cfg.type not in FILLERS:
        raise ValueError(
            f'unknown filler type "{cfg.type}".{format_suggestions(cfg.type, FILLERS)}'
        )
    if cfg.sparse >= 0 and cfg.type != "gaussian":
        raise ValueError(f'sparse requires the gaussian filler, got type "{cfg.type}"')
    if types_only.value and all(shape) and FILLERS[cfg.type] is not fill_bilinear:
        _check_settings(cfg)
        return jax.lax.full(tuple(shape), 0, dtype)
    key = jax.random.clone(key)  # Under `jax.jit`, the clone of a constant is traced too.
    values = FILLERS[cfg.type](cfg, key, tuple(shape), dtype)
    return jax.device_put(values.astype(dtype, copy=False))
