"""The input gradient of a strided convolution, as one convolution of stride 1.

Pixels whose coordinates are congruent modulo the stride form a phase. Each phase uses its own
subset of the kernel, so the phases are computed as channels, and then interleaved. This avoids the
multiplications by the zeros that dilating ``dy`` would insert.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jcaffe.kernels.cpu.indexing import interleave_phases
from jcaffe.kernels.window import Sizes, Window
from jcaffe.kernels.xla.convolution import flip_weights


def compute_input_gradient(
    convolve: Callable[..., jax.Array],
    dy: jax.Array,
    w: jax.Array,
    window: Window,
    size: Sizes,
) -> jax.Array:
    """Compute ``dx`` of spatial shape ``size``, with ``convolve(x, w, window, support=...)``."""
    c, rank, zero = w.shape[1], len(size), np.zeros((), w.dtype)
    phase_kernel = tuple(-(-e // s) for e, s in zip(window.extent, window.stride, strict=True))
    phases = tuple(map(min, window.extent, window.stride))  # Other phases have zero gradient.

    def split_phases(w: jax.Array) -> jax.Array:
        axes = zip(phase_kernel, phases, window.extent, window.dilation, strict=True)
        padding = [(0, 0, 0)] * 2 + [(0, u * r - e, d - 1) for u, r, e, d in axes]
        w = lax.pad(w, np.zeros((), w.dtype), padding)
        w = w.reshape(*w.shape[:2], *itertools.chain(*zip(phase_kernel, phases, strict=True)))
        w = w.transpose(0, *range(3, w.ndim, 2), 1, *range(2, w.ndim, 2))
        return flip_weights(w.reshape(len(w), -1, *phase_kernel))

    support = split_phases(jnp.ones((1, 1, *window.kernel), bool))
    block_window = Window(phase_kernel, (1,) * rank, ((0, 0),) * rank, (1,) * rank)
    dx = convolve(dy, split_phases(w), block_window.transpose(), support=support)
    dx = dx.reshape(*dx.shape[:-1], *phases, c)
    dx = dx.transpose(0, *itertools.chain(*((a, rank + a) for a in range(1, rank + 1))), -1)
    phase_padding = (((0, 0, 0), (0, s - r, 0)) for s, r in zip(window.stride, phases, strict=True))
    dx = lax.pad(dx, zero, [(0, 0, 0), *itertools.chain(*phase_padding), (0, 0, 0)])
    return interleave_phases(dx, window, size)
