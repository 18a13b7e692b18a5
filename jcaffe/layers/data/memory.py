"""MemoryData: images and labels that the caller feeds."""

from collections.abc import Iterator

import numpy as np

from jcaffe.data import from_arrays
from jcaffe.data.order import Batch
from jcaffe.errors import DataError
from jcaffe.registry import layer
from jcaffe.schema import UInt, config, field


@config("memory_data_param", 119)
class MemoryDataParameter:
    batch_size: UInt = field(0, number=1)
    channels: UInt = field(0, number=2)
    height: UInt = field(0, number=3)
    width: UInt = field(0, number=4)


@layer("MemoryData", config=MemoryDataParameter, data=True, tops=2)
def memory_data(cfg: MemoryDataParameter) -> None:
    """Like Input, with the tops (N, C, H, W) and (N). The inputs are not transformed."""


@memory_data.def_shapes
def infer_shapes(cfg: MemoryDataParameter, x: tuple[()]) -> list[tuple[int, ...]]:
    shape = (cfg.batch_size, cfg.channels, cfg.height, cfg.width)
    if 0 in shape:
        raise ValueError(f"batch_size, channels, height and width must all be set, not {shape}")
    return [shape, shape[:1]]


def iterate_batches(
    cfg: MemoryDataParameter, images: np.ndarray, labels: np.ndarray
) -> Iterator[Batch]:
    """The batches of pycaffe's ``set_input_arrays``: in order, cycling, labels as (N, 1, 1, 1).

    The arrays are not copied, so a later change to them affects later batches.
    """
    item_shape = (cfg.channels, cfg.height, cfg.width)
    if images.shape[1:] != item_shape:
        raise DataError(
            f"the data has the shape {images.shape}, but each item must be {item_shape}"
        )
    if labels.shape[:1] != images.shape[:1] or labels.size != len(images):
        raise DataError(f"labels of shape {labels.shape} are not one for each of {len(images)}")
    if len(images) % cfg.batch_size:
        raise DataError(f"batch_size {cfg.batch_size} must divide the {len(images)} items")
    return from_arrays((images, labels.reshape(-1, 1, 1, 1)), cfg.batch_size)
