"""Restores the exact zeros that Winograd's algorithm loses.

The output of an all-zero window holds the rounding error of the rest of its tile. With a zero
bias, a positive error would activate the next ReLU, and make its gradient non-zero.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jcaffe.kernels.cpu.scheduling import materialize_array
from jcaffe.kernels.window import Window, extract_shifted_slices, sum_terms


def clear_zero_windows(
    y: jax.Array, x: jax.Array, window: Window, groups: int = 1, support: jax.Array | None = None
) -> jax.Array:
    """Set ``y``, a convolution of ``x``, to exactly 0 where its group's window is all zeros.

    For weights that were padded with zeros, ``support`` is (phases, 1, *kernel), and False at each
    phase's padding. The channels of ``y`` are then ordered by phase first.
    """
    x = lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, jnp.float32))
    magnitudes = materialize_array(jnp.abs(x).reshape(*x.shape[:-1], groups, -1).sum(-1))
    terms = extract_shifted_slices(magnitudes, window)
    if support is not None:
        pairs = zip(terms, support.reshape(len(support), -1).T, strict=True)
        terms = [jnp.where(is_read[:, None], term[..., None, :], 0) for term, is_read in pairs]
    is_zero = materialize_array(sum_terms(terms) == 0).reshape(*y.shape[:-1], -1)
    return _round_to_zero(y, jnp.repeat(is_zero, y.shape[-1] // is_zero.shape[-1], -1))


@jax.custom_jvp
def _round_to_zero(y: jax.Array, is_zero: jax.Array) -> jax.Array:
    """Return ``where(is_zero, 0, y)`` with derivative 1, as it removes only rounding error."""
    return jnp.where(is_zero, 0, y)


_round_to_zero.defjvp(lambda primals, tangents: (_round_to_zero(*primals), tangents[0]))
