"""ImageData: image files and their labels, from a list."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jcaffe.data import from_image_list, images
from jcaffe.data.assemble import ImageBatch
from jcaffe.data.image_list import ImageList
from jcaffe.data.order import Shard
from jcaffe.layers.data.transform import TransformationParameter, check_settings, make_transform
from jcaffe.registry import layer
from jcaffe.schema import UInt, config, field


@config("image_data_param", 115)
class ImageDataParameter:
    source: str = field("", number=1)
    batch_size: UInt = field(1, number=4)
    rand_skip: UInt = field(0, number=7)
    shuffle: bool = field(False, number=8)
    new_height: UInt = field(0, number=9)
    new_width: UInt = field(0, number=10)
    is_color: bool = field(True, number=11)
    scale: float = field(1.0, number=2)
    mean_file: str = field("", number=3)
    crop_size: UInt = field(0, number=5)
    mirror: bool = field(False, number=6)
    root_folder: str = field("", number=12)


Config = tuple[ImageDataParameter, TransformationParameter]


@layer("ImageData", config=(ImageDataParameter, TransformationParameter), data=True, tops=2)
def image_data(
    cfg: Config,
    *,
    train: bool,
    root: Path,
    seed: int,
    start: int,
    shard: Shard,
    defer_transform: bool = False,
) -> Iterator[ImageBatch]:
    """BGR or gray images (N, C, H, W) and labels (N). Resizing comes before the transform."""
    data_param = cfg[0]
    return from_image_list(
        root / data_param.source,
        data_param.batch_size,
        **_make_loader_options(cfg, root, train),
        shuffle=data_param.shuffle,
        rand_skip=data_param.rand_skip,
        seed=seed,
        start=start,
        shard=shard,
        defer_transform=defer_transform,
    )


@image_data.def_setup
def setup(cfg: Config, x: tuple[()], *, warn: Callable[[str], None]) -> None:
    check_settings(*cfg, warn)
    images.validate_target_size(cfg[0].new_height, cfg[0].new_width, "new_")


@image_data.def_shapes
def infer_shapes(cfg: Config, x: tuple[()], *, root: Path) -> list[tuple[int, ...]]:
    first_entry = ImageList(root / cfg[0].source, limit=1)
    first_batch = next(
        from_image_list(first_entry, 1, **_make_loader_options(cfg, root, train=False))
    )
    return [(cfg[0].batch_size, *array.shape[1:]) for array in first_batch]


def _make_loader_options(cfg: Config, root: Path, train: bool) -> dict[str, Any]:
    data_param, transform = cfg
    return {
        "root": root,
        "root_folder": data_param.root_folder,
        "size": (data_param.new_height, data_param.new_width),
        "color": data_param.is_color,
        "transform": make_transform(transform, root, train),
    }
