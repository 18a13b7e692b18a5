"""``caffe.coord_map``: coordinate maps between NetSpec tops, and the Crop that aligns two tops.

A map is ``(axis, a, b)``: along each spatial axis after the channel ``axis``, coordinate ``p`` maps
to ``a * p + b``. An ``axis`` of None is compatible with any axis.
"""

from typing import Any

import numpy as np

from jcaffe import registry
from jcaffe.compose import Function, Top, collect_upstream_calls
from jcaffe.graph.coordinate_maps import compute_window_map
from jcaffe.pycaffe.net_spec import layers

Map = tuple[int | None, Any, Any]

# Like the elementwise layers, these types preserve spatial coordinates.
_COORDINATE_PRESERVING_TYPES = {
    "BatchNorm",
    "Bias",
    "Concat",
    "Dropout",
    "Eltwise",
    "LRN",
    "MVN",
    "PReLU",
    "Scale",
    "Split",
}


class UndefinedMapException(Exception):
    """A layer has no coordinate map."""


class AxisMismatchException(Exception):
    """Two coordinate maps have different channel axes."""


def _get_fields(fn: Function, block: str) -> dict[str, Any]:
    return {**fn.params, **fn.params.get(block, {})}


def conv_params(fn: Function) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Return the axis, stride, dilated kernel size and padding of a sliding-window layer."""
    fields = _get_fields(fn, "pooling_param") | _get_fields(fn, "convolution_param")

    def get_setting(name: str, default: int) -> np.ndarray:
        stem = name.removesuffix("_size")
        pair = [fields.get(f"{stem}_{suffix}") for suffix in "hw"]
        sizes = [default if v is None else v for v in pair] if pair != [None, None] else None
        return np.atleast_1d(sizes or fields.get(name, default))

    extent = (get_setting("kernel_size", 1) - 1) * get_setting("dilation", 1) + 1
    return fields.get("axis", 1), get_setting("stride", 1), extent, get_setting("pad", 0)


def crop_params(fn: Function) -> tuple[int, np.ndarray]:
    """Return the first cropped axis and the offsets of a Crop layer."""
    fields = _get_fields(fn, "crop_param")
    return fields.get("axis", 2), np.atleast_1d(fields.get("offset", 0))


def coord_map(fn: Function) -> Map:
    """Return the coordinate map from a layer's bottom to its top."""
    layer_type = fn.type_name
    if layer_type in (
        "Convolution",
        "Deconvolution",
        "Pooling",
        "Im2col",
    ) and not _is_global_pooling(fn):
        axis, *settings = conv_params(fn)
        windows = zip(*(values.tolist() for values in np.broadcast_arrays(*settings)), strict=True)
        scale, shift = np.array([compute_window_map(k, s, p) for s, k, p in windows], float).T
        return (
            (axis, scale, shift) if layer_type == "Deconvolution" else inverse((axis, scale, shift))
        )
    if layer_type == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if layer_type in _COORDINATE_PRESERVING_TYPES or (
        layer_type in registry.list_types() and registry.list_variants(layer_type)[0].elementwise
    ):
        return None, 1, 0
    raise UndefinedMapException(f"{layer_type} has no coordinate map")


def _is_global_pooling(fn: Function) -> bool:
    return bool(_get_fields(fn, "pooling_param").get("global_pooling"))


def compose(base_map: Map, next_map: Map) -> Map:
    """Return the map that applies ``next_map`` first, and then ``base_map``."""
    axes = {base_map[0], next_map[0]} - {None}
    if len(axes) > 1:
        raise AxisMismatchException(f"the channel axes {base_map[0]} and {next_map[0]} differ")
    return (
        next(iter(axes), None),
        base_map[1] * next_map[1],
        base_map[1] * next_map[2] + base_map[2],
    )


def inverse(coord_map: Map) -> Map:
    """Return the inverse of ``coord_map``."""
    axis, a, b = coord_map
    return axis, 1 / a, -b / a


def _collect_ancestor_maps(top: Top) -> dict[Top, Map]:
    """Return the coordinate map from each ancestor of ``top`` to ``top``, nearest first."""
    maps: dict[Top, Map] = {top: (None, 1, 0)}
    for fn in reversed(collect_upstream_calls([top.fn])):
        for reached in (output for output in fn.tops if output in maps):
            try:
                step = compose(maps[reached], coord_map(fn))
            except UndefinedMapException:
                continue
            for bottom in fn.inputs[:1] if fn.type_name == "Crop" else fn.inputs:
                maps.setdefault(bottom, step)
    return maps


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """Return the map from ``top_from`` to ``top_to``, through a common ancestor."""
    from_maps = _collect_ancestor_maps(top_from)
    for blob, to_map in _collect_ancestor_maps(top_to).items():
        if blob in from_maps:
            return compose(to_map, inverse(from_maps[blob]))
    raise RuntimeError("top_from and top_to have no common ancestor with a coordinate map")


def crop(top_from: Top, top_to: Top) -> Top:
    """Return a Crop of ``top_from`` that is aligned with ``top_to``."""
    axis, a, b = coord_map_from_to(top_from, top_to)
    offsets = -np.atleast_1d(b)
    # Caffe raises AssertionError in these cases.
    if not np.allclose(a, 1):
        raise AssertionError(f"a crop cannot change the scale, which differs by {a}")
    if (offsets < 0).any() or not np.allclose(offsets, offsets.round()):
        raise AssertionError(f"the offsets must be non-negative integers, but are {offsets}")
    block = {"axis": (1 if axis is None else axis) + 1, "offset": offsets.round().astype(int)}
    return layers.Crop(top_from, top_to, crop_param=block)
