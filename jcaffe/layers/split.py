"""Split and Silence, which only change the consumers of a blob."""

import functools
import operator

import jax
import jax.numpy as jnp

from jcaffe.registry import Arrays, Blobs, layer


@layer("Split", tops=(1, None), elementwise=True)
def split(cfg: None, params: Blobs, x: jax.Array, *, num_tops: int) -> Arrays:
    """Copies the bottom to each top. Their gradients are summed."""
    return (x,) * num_tops


@split.def_backward
def split_backward(
    cfg: None, params: Blobs, x: jax.Array, y: Arrays, dy: Arrays
) -> tuple[Blobs, jax.Array]:
    return {}, functools.reduce(operator.add, dy)


@layer("Silence", bottoms=(1, None), tops=0)
def silence(cfg: None, params: Blobs, x: Arrays) -> Arrays:
    """Consumes its bottoms and has no tops, which excludes them from the net's outputs."""
    return ()


@silence.def_backward
def silence_backward(
    cfg: None, params: Blobs, x: Arrays, y: Arrays, dy: Arrays
) -> tuple[Blobs, Arrays]:
    return {}, tuple(map(jnp.zeros_like, x))
