"""Applies a data layer's transform on the device, inside the program that reads the batch."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jcaffe.data.transform import RawImages
from jcaffe.kernels.cpu.scheduling import materialize_on_cpu

jax.tree_util.register_dataclass(RawImages, ["pixels", "windows"], ["transform", "channels_last"])


@jax.jit
def transform_on_device(raw: RawImages) -> jax.Array:
    """The float32 (N, C, H, W) images, bit-identical to the result of the host transform."""
    transform = raw.transform

    def extract_window(window: jax.Array, image: jax.typing.ArrayLike) -> jax.Array:
        image = jnp.asarray(image)
        if size := transform.crop_size:
            start = (jnp.zeros_like(window[0]), window[0], window[1])
            # On a CPU, fusing the slice with the flip is several times slower.
            image = materialize_on_cpu(lax.dynamic_slice(image, start, (len(image), size, size)))
        return jnp.where(window[2] != 0, image[..., ::-1], image) if transform.mirror else image

    def transform_image(image: jax.Array, window: jax.Array) -> jax.Array:
        extract = functools.partial(extract_window, window)
        return transform.normalise_window(extract(image).astype(jnp.float32), extract)

    # Without the barrier, XLA may fuse `scale` into the first layer and round differently.
    return lax.optimization_barrier(jax.vmap(transform_image)(raw.planar_pixels, raw.windows))
