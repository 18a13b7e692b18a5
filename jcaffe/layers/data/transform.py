"""``transform_param``, which the layers that read images share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jcaffe import formats
from jcaffe.data import Transform
from jcaffe.data.order import check_batch_size
from jcaffe.data.text import reraise_as_data_error
from jcaffe.schema import UInt, config, field, get_block_name


@config("transform_param", 100)
class TransformationParameter:
    scale: float = field(1.0, number=1)
    mirror: bool = field(False, number=2)
    crop_size: UInt = field(0, number=3)
    mean_file: str = field("", number=4)
    mean_value: tuple[float, ...] = field((), number=5)
    force_color: bool = field(False, number=6)
    force_gray: bool = field(False, number=7)


def check_settings(
    data_param: Any, cfg: TransformationParameter, warn: Callable[[str], None]
) -> None:
    """Validate the fields that the image layers share. ``data_param`` is the layer's block."""
    check_batch_size(data_param.batch_size)
    if cfg.mean_file and cfg.mean_value:
        raise ValueError("transform_param takes mean_file or mean_value, not both")
    if cfg.force_color and cfg.force_gray:
        raise ValueError("transform_param takes force_color or force_gray, not both")
    for name in ("scale", "mean_file", "crop_size", "mirror"):
        if getattr(data_param, name) != getattr(type(data_param), name):
            block_label = get_block_name(type(data_param))
            warn(f"{name} in {block_label} has no effect, as in Caffe; move it to transform_param")


def make_transform(cfg: TransformationParameter, root: Path, train: bool) -> Transform:
    """Create the transform that ``cfg`` specifies. This reads its ``mean_file``."""
    with reraise_as_data_error():
        mean = formats.read_blob(root / cfg.mean_file) if cfg.mean_file else cfg.mean_value or None
    return Transform(
        crop_size=cfg.crop_size, train=train, mean=mean, scale=cfg.scale, mirror=cfg.mirror
    )
