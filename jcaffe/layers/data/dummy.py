"""DummyData: tops that fillers fill."""

from collections.abc import Iterator

import jax
import numpy as np

from jcaffe import fillers
from jcaffe.data.order import Batch, Shard, generator, positions
from jcaffe.registry import layer
from jcaffe.schema import BlobShape, FillerParameter, UInt, config, field


@config("dummy_data_param", 109)
class DummyDataParameter:
    data_filler: tuple[FillerParameter, ...] = field((), number=1)
    shape: tuple[BlobShape, ...] = field((), number=6)
    num: tuple[UInt, ...] = field((), number=2)
    channels: tuple[UInt, ...] = field((), number=3)
    height: tuple[UInt, ...] = field((), number=4)
    width: tuple[UInt, ...] = field((), number=5)


@layer("DummyData", config=DummyDataParameter, data=True)
def dummy_data(
    cfg: DummyDataParameter, *, num_tops: int, seed: int, start: int, shard: Shard
) -> Iterator[Batch]:
    """Random tops are filled anew for each batch. With no ``data_filler``, tops are zeros."""
    tops = list(zip(_fillers(cfg, num_tops), shapes(cfg, (), num_tops=num_tops), strict=True))
    constant = constant_tops(cfg, num_tops)

    def fill(position: int, top: int) -> np.ndarray:
        filler, shape = tops[top]
        key = jax.random.key(generator(seed, "dummy", position, top).integers(2**31))
        return np.asarray(fillers.fill(filler, key, shape))

    fixed = {top: fill(0, top) for top in range(num_tops) if constant[top]}
    return (
        tuple(fixed[top] if constant[top] else fill(position, top) for top in range(num_tops))
        for position in positions(1, start, shard)
    )


@dummy_data.def_setup
def setup(cfg: DummyDataParameter, x: tuple[()], *, num_tops: int) -> None:
    for filler, shape in zip(
        _fillers(cfg, num_tops), shapes(cfg, (), num_tops=num_tops), strict=True
    ):
        jax.eval_shape(lambda f=filler, s=shape: fillers.fill(f, jax.random.key(0), s))


@dummy_data.def_shapes
def shapes(cfg: DummyDataParameter, x: tuple[()], *, num_tops: int) -> list[tuple[int, ...]]:
    legacy = ("num", "channels", "height", "width")
    if not any(getattr(cfg, name) for name in legacy):
        return [shape.dim for shape in _for_each_top(cfg, "shape", num_tops)]
    if cfg.shape:
        raise ValueError("give shape, or num, channels, height and width, but not both")
    return list(zip(*(_for_each_top(cfg, name, num_tops) for name in legacy), strict=True))


def constant_tops(cfg: DummyDataParameter, num_tops: int) -> tuple[bool, ...]:
    """For each top, whether Caffe fills it only once, so that what a script writes there stays."""
    return tuple(filler.type == "constant" for filler in _fillers(cfg, num_tops))


def _fillers(cfg: DummyDataParameter, num_tops: int) -> tuple[FillerParameter, ...]:
    if not cfg.data_filler:
        return (FillerParameter(),) * num_tops
    return _for_each_top(cfg, "data_filler", num_tops)


def _for_each_top(cfg: DummyDataParameter, name: str, num_tops: int) -> tuple:
    given = getattr(cfg, name)
    if len(given) not in (1, num_tops):
        raise ValueError(f"{name} is given {len(given)} times, for {num_tops} tops")
    return given * (num_tops // len(given))
