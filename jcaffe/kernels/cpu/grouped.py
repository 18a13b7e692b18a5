"""Grouped convolution, as several ungrouped ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

# Groups with fewer channels are merged up to this count: a smaller matrix product is no faster.
MERGED_CHANNEL_COUNT = 32

# Up to this many groups are unrolled. More are batched with `vmap`, to limit the compile time.
MAX_UNROLLED_GROUPS = 4


def choose_merge_factor(groups: int, c: int, o: int) -> int:
    """Return how many groups to merge into one, for ``c`` input and ``o`` output channels."""
    max_factor = max(1, MERGED_CHANNEL_COUNT * groups // min(c, o))
    return max(j for j in range(1, min(max_factor, groups) + 1) if groups % j == 0)


def build_block_diagonal(w: jax.Array, groups: int, merge_factor: int) -> jax.Array:
    """Return block-diagonal weights for ``groups / merge_factor`` groups, equivalent to ``w``."""
    if merge_factor == 1:
        return w
    blocks = w.reshape(groups // merge_factor, merge_factor, w.shape[0] // groups, 1, -1)
    blocks = jnp.where(np.eye(merge_factor, dtype=bool)[:, None, :, None], blocks, 0)
    return blocks.reshape(w.shape[0], -1, *w.shape[2:])


def recompute_if_not_finite(
    y: jax.Array, merged_group_count: int, recompute: Callable[[], jax.Array]
) -> jax.Array:
    """Return ``y``, computed with block-diagonal weights, or ``recompute()`` if it is not finite.

    The off-diagonal zeros turn one group's non-finite input into NaN in every channel of its merged
    group, so it is enough to test one channel of each. Under `jax.vmap`, ``cond`` becomes a select,
    and ``recompute`` always runs.
    """

    # `map_over_groups` has already stored the result in this layout, so `cond` copies nothing.
    def stack_groups(y: jax.Array) -> jax.Array:
        return jnp.moveaxis(y.reshape(*y.shape[:-1], merged_group_count, -1), -2, 0)

    stacked = stack_groups(y)
    is_finite = jnp.isfinite(stacked[..., 0]).all()
    stacked = jax.lax.cond(is_finite, lambda: stacked, lambda: stack_groups(recompute()))
    return jnp.moveaxis(stacked, 0, -2).reshape(y.shape)


def extract_diagonal_blocks(dw: jax.Array, groups: int, merge_factor: int) -> jax.Array:
    """Extract the diagonal blocks of ``dw``: the transpose of `build_block_diagonal`."""
    if merge_factor == 1:
        return dw
    blocks = dw.reshape(
        groups // merge_factor, merge_factor, dw.shape[0] // groups, merge_factor, -1
    )
    blocks = jnp.where(np.eye(merge_factor, dtype=bool)[:, None, :, None], blocks, 0).sum(3)
    return blocks.reshape(dw.shape[0], -1, *dw.shape[2:])


def map_over_groups(
    function: Callable[[jax.Array, jax.Array], jax.Array],
    groups: int,
    arrays: tuple[jax.Array, jax.Array],
    axes: tuple[int, int, int],
) -> jax.Array:
    """Apply ``function`` to each group of the two ``arrays``, and concatenate the results.

    ``axes`` holds the grouped axis of each array, and then that of the result.
    """
    if groups == 1:
        return function(*arrays)
    *input_axes, output_axis = (axis % arrays[0].ndim for axis in axes)
    pairs = list(zip(arrays, input_axes, strict=True))
    if groups <= MAX_UNROLLED_GROUPS:
        parts = (jnp.split(x, groups, axis) for x, axis in pairs)
        return jnp.concatenate(list(map(function, *parts)), output_axis)
    split = (x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]) for x, axis in pairs)
    y = jax.vmap(function, out_axes=output_axis)(*map(jnp.moveaxis, split, input_axes, (0, 0)))
    return jax.lax.collapse(y, output_axis, output_axis + 2)
