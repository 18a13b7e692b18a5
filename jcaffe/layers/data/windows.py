"""WindowData: foreground and background windows of images, warped to one size."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from jcaffe.data import windows
from jcaffe.data.order import Batch, Shard
from jcaffe.layers.data.transform import TransformationParameter, check_settings, make_transform
from jcaffe.registry import layer
from jcaffe.schema import UInt, config, field


@config("window_data_param", 129)
class WindowDataParameter:
    source: str = field("", number=1)
    scale: float = field(1.0, number=2)
    mean_file: str = field("", number=3)
    batch_size: UInt = field(0, number=4)
    crop_size: UInt = field(0, number=5)
    mirror: bool = field(False, number=6)
    fg_threshold: float = field(0.5, number=7)
    bg_threshold: float = field(0.5, number=8)
    fg_fraction: float = field(0.25, number=9)
    context_pad: UInt = field(0, number=10)
    crop_mode: str = field("warp", number=11)
    cache_images: bool = field(False, number=12)
    root_folder: str = field("", number=13)


Config = tuple[WindowDataParameter, TransformationParameter]


@layer("WindowData", config=(WindowDataParameter, TransformationParameter), data=True, tops=2)
def window_data(cfg: Config, *, root: Path, seed: int, start: int, shard: Shard) -> Iterator[Batch]:
    """Windows (N, C, crop, crop) and labels (N), with 0 for the background."""
    data_param, transform = cfg
    return windows.from_windows(
        root / data_param.source,
        data_param.batch_size,
        # This layer alone takes its scale from its own block.
        make_transform(dataclasses.replace(transform, scale=data_param.scale), root, train=False),
        root=root,
        root_folder=data_param.root_folder,
        fg_threshold=data_param.fg_threshold,
        bg_threshold=data_param.bg_threshold,
        fg_fraction=data_param.fg_fraction,
        context_pad=data_param.context_pad,
        square=data_param.crop_mode == "square",
        seed=seed,
        start=start,
        shard=shard,
    )


@window_data.def_setup
def setup(cfg: Config, x: tuple[()], *, warn: Callable[[str], None]) -> None:
    data_param, transform = cfg
    check_settings(dataclasses.replace(data_param, scale=1.0), transform, warn)
    windows.check_sampling(transform.crop_size, data_param.context_pad, data_param.fg_fraction)
    if data_param.crop_mode not in ("warp", "square"):
        raise ValueError(f'crop_mode must be "warp" or "square", not "{data_param.crop_mode}"')
    if transform.scale != 1:
        warn("scale in transform_param has no effect, as in Caffe; move it to window_data_param")


@window_data.def_shapes
def infer_shapes(cfg: Config, x: tuple[()], *, root: Path) -> list[tuple[int, ...]]:
    data_param, size = cfg[0], cfg[1].crop_size
    channels = windows.read_window_file(root / data_param.source, limit=1).channels
    return [(data_param.batch_size, channels, size, size), (data_param.batch_size,)]
