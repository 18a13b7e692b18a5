"""ContinuationIndicator, from the text readers: the ``cont`` of sequences that never restart."""

import jax
import jax.numpy as jnp

from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config


@config("continuation_indicator_param")
class ContinuationIndicatorParameter:
    time_step: UInt = 0
    batch_size: UInt = 0


@layer(
    "ContinuationIndicator", config=ContinuationIndicatorParameter, bottoms=0, differentiable=False
)
def continuation(cfg: ContinuationIndicatorParameter, params: Blobs, x: tuple[()]) -> jax.Array:
    """(``time_step``, ``batch_size``): 0 at the first step, and 1 at the others."""
    if min(cfg.time_step, cfg.batch_size) < 1:
        raise ValueError("time_step and batch_size must be given, and positive")
    return jnp.ones((cfg.time_step, cfg.batch_size), jnp.float32).at[0].set(0)
