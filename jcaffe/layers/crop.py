"""Crop: crops one blob to the size of another."""

import jax
import jax.numpy as jnp

from jcaffe.kernels.window import Sizes, Window
from jcaffe.layers.axes import canonicalize_axis, get_physical_axis, get_trailing_axes
from jcaffe.registry import Arrays, Blobs, Evidence, WindowRule, layer, name_default_engine
from jcaffe.schema import UInt, config, field


@config("crop_param", 144)
class CropParameter:
    axis: int = field(2, number=1)
    offset: tuple[UInt, ...] = field((), number=2)


def get_offsets(cfg: CropParameter, ndim: int) -> dict[int, int]:
    """The offset of each cropped axis, in Caffe's layout."""
    axes = range(canonicalize_axis(cfg.axis, ndim), ndim)
    offsets = cfg.offset if len(cfg.offset) > 1 else (cfg.offset or (0,)) * len(axes)
    if len(offsets) != len(axes):
        raise ValueError(f"offset is given {len(offsets)} times, for {len(axes)} cropped axes")
    return dict(zip(axes, offsets, strict=True))


def compute_margins(cfg: CropParameter, x: Arrays, channel_axis: int = 1) -> list[tuple[int, int]]:
    """For each axis of bottom 0, the number of elements removed before and after the crop."""
    source, reference = x
    if reference.ndim < source.ndim:
        raise ValueError(
            f"bottom 1, {reference.shape}, has fewer axes than bottom 0, {source.shape}"
        )
    crop_margins = [(0, 0)] * source.ndim
    for axis, offset in get_offsets(cfg, source.ndim).items():
        i = get_physical_axis(axis, source.ndim, channel_axis)
        crop_margins[i] = (offset, source.shape[i] - reference.shape[i] - offset)
        if crop_margins[i][1] < 0:
            raise ValueError(
                f"on axis {axis}, a crop of {reference.shape[i]} at offset {offset} does not fit "
                f"in the {source.shape[i]} of bottom 0"
            )
    return crop_margins


def select_engine(evidence: Evidence) -> str | None:
    """Caffe's Crop starts at 0 by default. That of HED and the first FCNs aligns its bottoms."""
    net, shapes = evidence.net, evidence.bottom_shapes
    # HED's fork has no crop_param, so a net that has one anywhere is not for that fork.
    if CropParameter in net.blocks or [len(shape) for shape in shapes] != [4, 4]:
        return None
    try:
        offsets = evidence.estimate_offsets()
    except ValueError:  # HED's fork aborts on these bottoms.
        return None
    max_offsets = (
        source - reference for source, reference in zip(shapes[0][2:], shapes[1][2:], strict=True)
    )
    is_in_bounds = all(
        offset <= max_offset for offset, max_offset in zip(offsets, max_offsets, strict=True)
    )
    if not (is_in_bounds and any(offsets)):
        return None
    if net.has_type("ImageLabelmapData", "MultiStageMeanfield"):
        return "hed"
    raise evidence.create_ambiguity_error(
        "crop_param is absent, and offset 0 does not align the bottoms",
        hed="HED, CRF-as-RNN and the first FCNs, which here means "
        f"crop_param {{ offset: {offsets[0]} offset: {offsets[1]} }}",
        caffe="offset 0, as in Caffe and OpenCV",
    )


@layer(
    "Crop",
    config=CropParameter,
    bottoms=2,
    labels=(1,),
    select_engine=select_engine,
    mixed_axes=get_trailing_axes,
)
def crop(cfg: CropParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """Crops bottom 0 to the sizes of bottom 1, on ``axis`` and all later axes.

    The crop starts at ``offset``, given once or for each of those axes. Without one it starts
    at 0: it is not centred. Only the shape of bottom 1 is used.
    """
    crop_margins = zip(compute_margins(cfg, x, channel_axis), x[0].shape, strict=True)
    return x[0][tuple(slice(before, size - after) for (before, after), size in crop_margins)]


name_default_engine("Crop", "caffe")


@crop.def_backward
def backward(
    cfg: CropParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, tuple[jax.Array, None]]:
    return {}, (jnp.pad(dy, compute_margins(cfg, x, channel_axis)), None)


@crop.def_allows_channels_last
def allows_channels_last(cfg: CropParameter, x: Arrays) -> bool:
    return x[1].ndim == 4


@crop.def_window
def get_window_rule(cfg: CropParameter, size: Sizes) -> WindowRule:
    offsets, ones = get_offsets(cfg, len(size) + 2), (1,) * len(size)
    pad = tuple((-offsets.get(axis + 2, 0), 0) for axis in range(len(size)))
    return WindowRule(Window(ones, ones, pad, ones), kind="crop")
