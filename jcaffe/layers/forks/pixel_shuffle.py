"""PixelShuffle, from the super-resolution nets: Tiling under another name and block."""

import jax

from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.forks.tiling import TilingParameter, tiling
from jcaffe.registry import layer
from jcaffe.schema import config


@config("pixel_shuffle_param")
class PixelShuffleParameter:
    upscale_factor: int = 0


@config("pixelshuffle_param")
class PixelshuffleParameter(PixelShuffleParameter):
    pass


Blocks = tuple[PixelShuffleParameter, PixelshuffleParameter]

pixel_shuffle = layer(
    "PixelShuffle", config=(PixelShuffleParameter, PixelshuffleParameter), backward=tiling.backward
)(tiling.forward)


@pixel_shuffle.def_setup
def setup(cfg: Blocks, x: jax.Array) -> TilingParameter:
    """This is Tiling, with ``upscale_factor`` in either block as its ``tile_dim``."""
    factors = [block.upscale_factor for block in cfg if block.upscale_factor]
    if len(factors) != 1 or factors[0] < 1:
        raise ValueError("upscale_factor must be given once, and positive")
    if (channels := get_image_shape(x)[1]) % factors[0] ** 2:
        raise ValueError(
            f"the square of upscale_factor {factors[0]} must divide {channels} channels"
        )
    return TilingParameter(tile_dim=factors[0])
