"""Data: images and labels from an LMDB or a LevelDB."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from jcaffe.data import from_database
from jcaffe.data.assemble import ImageBatch
from jcaffe.data.order import Shard
from jcaffe.layers.data.transform import TransformationParameter, check_settings, make_transform
from jcaffe.registry import layer
from jcaffe.schema import Enum, UInt, config, field


@config("data_param", 107)
class DataParameter:
    source: str = field("", number=1)
    batch_size: UInt = field(0, number=4)
    rand_skip: UInt = field(0, number=7)
    backend: Annotated[Literal["LEVELDB", "LMDB"], Enum("DB")] = field("LEVELDB", number=8)
    scale: float = field(1.0, number=2)
    mean_file: str = field("", number=3)
    crop_size: UInt = field(0, number=5)
    mirror: bool = field(False, number=6)
    force_encoded_color: bool = field(False, number=9)
    prefetch: UInt = field(4, number=10)


Config = tuple[DataParameter, TransformationParameter]


@layer("Data", config=(DataParameter, TransformationParameter), data=True, tops=(1, 2))
def data(
    cfg: Config,
    *,
    train: bool,
    root: Path,
    num_tops: int = 2,
    seed: int = 0,
    start: int = 0,
    shard: Shard = (0, 1),
    defer_transform: bool = False,
) -> Iterator[ImageBatch]:
    """Images (N, C, H, W) and labels (N), in key order, wrapping in the middle of a batch."""
    data_param, transform = cfg
    return from_database(
        root / data_param.source,
        data_param.batch_size,
        backend=data_param.backend,
        color=True if transform.force_color else False if transform.force_gray else None,
        transform=make_transform(transform, root, train),
        seed=seed,
        start=start,
        shard=shard,
        read_label=num_tops > 1,
        defer_transform=defer_transform,
    )


@data.def_setup
def setup(cfg: Config, x: tuple[()], *, warn: Callable[[str], None]) -> None:
    check_settings(*cfg, warn)
    if cfg[0].rand_skip:
        warn("rand_skip has no effect on a Data layer, as in Caffe")
    if cfg[0].force_encoded_color:
        warn("force_encoded_color has no effect, as in Caffe; set force_color in transform_param")


@data.def_shapes
def infer_shapes(cfg: Config, x: tuple[()], *, root: Path, num_tops: int) -> list[tuple[int, ...]]:
    data_param, transform = cfg
    single_item_cfg = dataclasses.replace(data_param, batch_size=1), transform
    stream = data(single_item_cfg, train=False, root=root, num_tops=num_tops)
    return [(data_param.batch_size, *array.shape[1:]) for array in next(stream)]
