"""HDF5Data: rows from HDF5 files."""

from collections.abc import Iterator
from pathlib import Path

from jcaffe.data import hdf5
from jcaffe.data.order import Batch, Shard, check_batch_size
from jcaffe.layers.data.transform import TransformationParameter
from jcaffe.registry import layer
from jcaffe.schema import LayerParameter, UInt, config, field


@config("hdf5_data_param", 112)
class HDF5DataParameter:
    source: str = field("", number=1)
    batch_size: UInt = field(0, number=2)
    shuffle: bool = field(False, number=3)


@layer("HDF5Data", config=(HDF5DataParameter, TransformationParameter), data=True)
def hdf5_data(
    cfg: HDF5DataParameter,
    *,
    tops: tuple[str, ...],
    root: Path,
    seed: int,
    start: int,
    shard: Shard,
) -> Iterator[Batch]:
    """Each top reads the dataset of its own name, from the files that ``source`` lists."""
    files = hdf5.read_file_list(root / cfg.source, root)
    return hdf5.from_hdf5(
        files, cfg.batch_size, tops, shuffle=cfg.shuffle, seed=seed, start=start, shard=shard
    )


@hdf5_data.def_setup
def setup(
    cfg: tuple[HDF5DataParameter, TransformationParameter], x: tuple[()], *, spec: LayerParameter
) -> HDF5DataParameter:
    if cfg[1] in spec.blocks:
        raise ValueError("HDF5Data takes no transform_param; use a Power or Scale layer after it")
    check_batch_size(cfg[0].batch_size)
    return cfg[0]


@hdf5_data.def_shapes
def infer_shapes(
    cfg: HDF5DataParameter, x: tuple[()], *, tops: tuple[str, ...], root: Path
) -> list[tuple[int, ...]]:
    first = hdf5.read_metadata(hdf5.read_file_list(root / cfg.source, root)[0], tops)
    return [(cfg.batch_size, *shape) for shape in first.shapes]
