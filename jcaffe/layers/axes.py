"""Axis arithmetic that many layers share."""

from typing import Any


def canonicalize_axis(axis: int, ndim: int, field: str = "axis") -> int:
    """Validate ``axis`` and convert it to a non-negative index."""
    if not -ndim <= axis < ndim:
        raise ValueError(f"{field} {axis} is out of range for a blob with {ndim} axes")
    return axis % ndim


def get_physical_axis(axis: int, ndim: int, channel_axis: int, field: str = "axis") -> int:
    """The index of Caffe's ``axis`` in a blob, which is (N, H, W, C) if 4-D and channels-last."""
    axis = canonicalize_axis(axis, ndim, field)
    return (0, 3, 1, 2)[axis] if channel_axis == -1 and ndim == 4 else axis


def get_channel_axes(cfg: Any, x: Any) -> tuple[int]:
    """A ``def_mixed_axes`` function for a layer that computes each pixel independently."""
    return (1,)


def get_item_axes(cfg: Any, x: Any) -> range:
    """A ``def_mixed_axes`` function for a layer that computes each batch item independently."""
    return range(1, _get_rank(x))


def get_trailing_axes(cfg: Any, x: Any) -> range:
    """A ``def_mixed_axes`` function that returns ``cfg.axis`` and all later axes."""
    return range(canonicalize_axis(cfg.axis, _get_rank(x)), _get_rank(x))


def get_configured_axis(cfg: Any, x: Any) -> range:
    """A ``def_mixed_axes`` function that returns ``cfg.axis``, or the item axes if it is None."""
    return get_item_axes(cfg, x) if cfg.axis is None else get_trailing_axes(cfg, x)[:1]


def _get_rank(x: Any) -> int:
    return int((x[0] if isinstance(x, tuple) else x).ndim)
