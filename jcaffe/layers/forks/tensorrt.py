"""TensorRT's DetectionOutput, which has a second top and a table of a fixed size."""

from collections.abc import Callable

import jax

from jcaffe.layers.forks import detection_output as ssd
from jcaffe.layers.forks.array_ops import get_namespace
from jcaffe.layers.forks.detection_output import DetectionOutputParameter
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import LayerParameter


def has_two_tops(spec: LayerParameter) -> bool:
    return len(spec.top) == 2


@layer(
    "DetectionOutput",
    config=DetectionOutputParameter,
    bottoms=3,
    tops=2,
    accepts_numpy=True,
    differentiable=False,
    when=has_two_tops,
    ignores_ties=True,
)
def tensorrt_detection_output(cfg: DetectionOutputParameter, params: Blobs, x: Arrays) -> Arrays:
    """TensorRT's form: (N, 1, keep_top_k, 7) rows, and (N, 1, 1, 1) counts of those in use.

    Each image's rows are sorted by descending score, with boxes clipped to the image. Unused rows
    have class -1.
    """
    rows, counts = ssd.detect_objects(cfg, x)
    xp = get_namespace(rows)
    n, capacity = len(rows), cfg.keep_top_k
    rows = xp.concatenate([rows[..., :2], rows[..., 2:].clip(0, 1)], axis=-1)
    rows = xp.pad(rows, [(0, 0), (0, capacity - rows.shape[1]), (0, 0)])
    is_valid = xp.arange(capacity) < counts[:, None]
    rows = xp.where(is_valid[..., None], rows, xp.array([-1, 0, 0, 0, 0, 0], rows.dtype))
    images = xp.broadcast_to(xp.arange(n, dtype=rows.dtype)[:, None, None], (n, capacity, 1))
    table = xp.concatenate([images, rows], axis=-1)
    return table[:, None], counts.astype(rows.dtype).reshape(n, 1, 1, 1)


@tensorrt_detection_output.def_setup
def setup(
    cfg: DetectionOutputParameter, x: tuple[jax.Array, ...], *, warn: Callable[[str], None]
) -> None:
    ssd.setup(cfg, x, warn=warn)
    if cfg.keep_top_k < 1 or cfg.use_polygon:
        raise ValueError("with a second top, keep_top_k must be positive and use_polygon absent")


@tensorrt_detection_output.def_shapes
def infer_shapes(cfg: DetectionOutputParameter, x: Arrays) -> list[tuple[int, ...]]:
    ssd.count_priors(cfg, x)
    return [(x[0].shape[0], 1, cfg.keep_top_k, 7), (x[0].shape[0], 1, 1, 1)]
