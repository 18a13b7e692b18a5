"""Python: a layer written for pycaffe, as a class whose methods change blobs in place."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jcaffe.layers.python.blob import Blob, BlobVec
from jcaffe.layers.python.instance import Instance, Layer, find_class
from jcaffe.registry import layer
from jcaffe.registry.host import check_repeated_tops
from jcaffe.schema import LayerParameter, config, field

__all__ = ["Blob", "BlobVec", "Instance", "Layer", "PythonParameter", "python", "python_data"]

Arrays = tuple[np.ndarray, ...]
WriteParams = Callable[[dict[str, np.ndarray]], None]


@config("python_param", 130)
class PythonParameter:
    module: str = field("", number=1)
    layer: str = field("", number=2)
    param_str: str = field("", number=3)
    share_in_parallel: bool = field(False, number=4)


@layer(
    "Python", config=PythonParameter, bottoms=(0, None), tops=(0, None), host=True, residuals=True
)
def python(
    cfg: Instance,
    params: dict[str, Any],
    x: Arrays,
    *,
    write_params: WriteParams | None = None,
    replica: int = 0,
    train: bool = False,
) -> tuple[Arrays, np.ndarray]:
    """Runs the class ``layer`` of ``module``, a subclass of ``caffe.Layer``, on the host.

    The blobs that it adds are the parameters ``blob0``, ``blob1`` and so on. A solver keeps what
    the layer writes into them.
    """
    instance = cfg.select_replica(replica, train)
    tops = instance.run_pass(params, x)
    if write_params:
        write_params(instance.read_blobs())
    return tops, np.array(instance.pass_count, np.int32)


@python.def_setup
def setup(
    cfg: PythonParameter, x: Any, *, spec: LayerParameter, train: bool, cache: dict[Any, Any]
) -> Instance:
    if (key := (cfg.module, cfg.layer)) not in cache:  # `Net.replace` keeps the original class.
        cache[key] = find_class(*key)
    instance = Instance(cache[key], cfg.param_str, spec, [b.shape for b in x], train)
    if instance.blobs and is_source(spec):
        raise ValueError("it has blobs but no bottoms: add a param block, so that they are trained")
    return instance


@python.def_shapes
def infer_shapes(cfg: Instance, x: Any) -> list[tuple[int, ...]]:
    return cfg.find_top_shapes([bottom.shape for bottom in x])


@python.def_init
def init(cfg: Instance, key: jax.Array, x: Any) -> dict[str, np.ndarray]:
    return {name: value.copy() for name, value in cfg.initial_blobs.items()}


@python.def_backward
def backward(
    cfg: Instance,
    params: dict[str, Any],
    x: Arrays,
    y: Arrays,
    dy: Arrays,
    *,
    residuals: np.ndarray,
    propagate_down: tuple[bool, ...],
    write_params: WriteParams | None = None,
    replica: int = 0,
    train: bool = False,
) -> tuple[dict[str, np.ndarray], list[np.ndarray | None]]:
    instance = cfg.select_replica(replica, train)
    if residuals != instance.pass_count:  # The object stores only its latest forward pass.
        check_repeated_tops(y, instance.repeat_pass(int(residuals), params, x))
    for blob in (*instance.bottom, *instance.layer.blobs):
        blob.gradients.clear()
    for blob, diff in zip(instance.top, dy, strict=True):
        blob.diff[...] = diff
    instance.layer.backward(instance.top, list(propagate_down), instance.bottom)
    if write_params:
        write_params(instance.read_blobs())
    bottoms = zip(instance.bottom, propagate_down, strict=True)
    dx = [blob.diff.copy() if needs_gradient else None for blob, needs_gradient in bottoms]
    return {name: blob.diff.copy() for name, blob in instance.blobs.items()}, dx


def is_source(spec: LayerParameter) -> bool:
    """Whether the layer has tops, but no bottoms and no ``param`` blocks."""
    return bool(spec.top) and not spec.bottom and not spec.param


@layer(
    "Python", config=PythonParameter, data=True, when=is_source, setup=setup, shapes=infer_shapes
)
def python_data(cfg: Instance, *, start: int) -> Iterator[Arrays]:
    """A Python layer with no bottoms is a data layer, so the rest of the net compiles as one.

    The object keeps its own position in the data, so ``start`` is ignored.
    """
    while True:
        with cfg.lock:
            batch = cfg.run_pass({}, ())
        yield batch
