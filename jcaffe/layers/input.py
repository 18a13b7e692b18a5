"""Input: blobs that the caller feeds."""

from jcaffe.registry import layer
from jcaffe.schema import BlobShape, config, field


@config("input_param", 143)
class InputParameter:
    shape: tuple[BlobShape, ...] = field((), number=1)


@layer("Input", config=InputParameter, data=True)
def input_layer(cfg: InputParameter) -> None:
    """Names the arrays that `Net.apply` takes. ``shape`` is given once, or once for each top."""


@input_layer.def_shapes
def infer_shapes(cfg: InputParameter, x: tuple[()], *, num_tops: int) -> list[tuple[int, ...]]:
    declared_shapes = [shape.dim for shape in cfg.shape] or [()]
    if len(declared_shapes) not in (1, num_tops):
        raise ValueError(f"shape is given {len(declared_shapes)} times, for {num_tops} tops")
    return declared_shapes * (num_tops // len(declared_shapes))
