"""The blocks of Convolution and Pooling, and the windows that they describe."""

import functools
from typing import Annotated, Any, Literal

import numpy as np

from jcaffe.kernels.window import Sizes, Window
from jcaffe.schema import BlobShape, Engine, Enum, FillerParameter, UInt, config, field

PoolMethod = Annotated[Literal["MAX", "AVE", "STOCHASTIC"], Enum("PoolMethod")]


@config("convolution_param", 106)
class ConvolutionParameter:
    num_output: UInt = field(0, number=1)
    bias_term: bool = field(True, number=2)
    pad: tuple[UInt, ...] = field((), number=3)
    kernel_size: tuple[UInt, ...] = field((), number=4)
    stride: tuple[UInt, ...] = field((), number=6)
    dilation: tuple[UInt, ...] = field((), number=18)
    pad_h: UInt | None = field(None, number=9, proto_default=0)
    pad_w: UInt | None = field(None, number=10, proto_default=0)
    kernel_h: UInt | None = field(None, number=11)
    kernel_w: UInt | None = field(None, number=12)
    stride_h: UInt | None = field(None, number=13)
    stride_w: UInt | None = field(None, number=14)
    group: UInt = field(1, number=5)
    weight_filler: FillerParameter | None = field(None, number=7)
    bias_filler: FillerParameter | None = field(None, number=8)
    engine: Engine = field("DEFAULT", number=15)
    axis: int = field(1, number=16)
    force_nd_im2col: bool = field(False, number=17)
    hole: UInt | None = None  # DeepLab's spelling of dilation.
    # video-caffe's spelling of kernel_size, stride and pad.
    kernel_shape: BlobShape | None = None
    stride_shape: BlobShape | None = None
    pad_shape: BlobShape | None = None


@config("pooling_param", 121)
class PoolingParameter:
    pool: PoolMethod = field("MAX", number=1)
    pad: UInt | None = field(None, number=4, proto_default=0)
    pad_h: UInt | None = field(None, number=9, proto_default=0)
    pad_w: UInt | None = field(None, number=10, proto_default=0)
    kernel_size: UInt | None = field(None, number=2)
    kernel_h: UInt | None = field(None, number=5)
    kernel_w: UInt | None = field(None, number=6)
    stride: UInt | None = field(None, number=3, proto_default=1)
    stride_h: UInt | None = field(None, number=7)
    stride_w: UInt | None = field(None, number=8)
    engine: Engine = field("DEFAULT", number=11)
    global_pooling: bool = field(False, number=12)
    round_mode: Literal["CEIL", "FLOOR"] = field("CEIL", number=13)
    ceil_mode: bool = True  # Some forks' spelling: false means FLOOR.
    # video-caffe's spelling of kernel_size, stride and pad.
    kernel_shape: BlobShape | None = None
    stride_shape: BlobShape | None = None
    pad_shape: BlobShape | None = None


def _resolve_spatial_field(cfg: Any, name: str, rank: int, default: int | None) -> Sizes:
    """A setting that is written once, once for each axis, or as ``_h`` and ``_w``."""
    setting, stem = getattr(cfg, name), name.removesuffix("_size")
    values = () if setting is None else setting if isinstance(setting, tuple) else (setting,)
    alias = "hole" if name == "dilation" else f"{stem}_shape"
    if (alias_value := getattr(cfg, alias)) is not None:
        if values:
            raise ValueError(f"specify {name} or {alias}, but not both")
        values = alias_value.dim if isinstance(alias_value, BlobShape) else (alias_value,)
    pair = tuple(getattr(cfg, f"{stem}_{axis}", None) for axis in "hw")
    if pair != (None, None):
        if rank != 2:
            raise ValueError(f"{stem}_h and {stem}_w need 2 spatial axes, not {rank}")
        if values:
            raise ValueError(f"specify {name}, or {stem}_h and {stem}_w, but not both")
        # Caffe's Convolution accepts pad_h or pad_w alone, and defaults the other to 0.
        if None in pair and not (name == "pad" and isinstance(setting, tuple)):
            raise ValueError(f"{stem}_h and {stem}_w must be given together")
        values = tuple(value or 0 for value in pair)
    if not values and rank:
        if default is None:
            raise ValueError(f"{name} must be given")
        values = (default,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} is given {len(values)} times, for {rank} spatial axes")
    if min(values, default=1) < (name != "pad"):
        raise ValueError(f"{name} must be positive")
    return values * rank if len(values) == 1 else values


def make_convolution_window(cfg: ConvolutionParameter, rank: int) -> Window:
    """The window of a Convolution, Deconvolution or Im2col over ``rank`` spatial axes."""
    return Window(
        _resolve_spatial_field(cfg, "kernel_size", rank, None),
        _resolve_spatial_field(cfg, "stride", rank, 1),
        tuple((pad, pad) for pad in _resolve_spatial_field(cfg, "pad", rank, 0)),
        _resolve_spatial_field(cfg, "dilation", rank, 1),
    )


def check_kernel_fits(window: Window, size: Sizes) -> None:
    """Reject a kernel that is larger than its padded input."""
    if min(window.compute_output_size(size), default=1) < 1:
        padded_size = tuple(n + sum(pad) for n, pad in zip(size, window.pad, strict=True))
        raise ValueError(
            f"the kernel spans {window.extent}, but the padded input only {padded_size}"
        )


def make_pooling_window(cfg: PoolingParameter, size: Sizes) -> Window:
    """The window of a Pooling over an input of ``size``. Its high padding includes any overhang."""
    rank = len(size)
    stride, pad = (
        _resolve_spatial_field(cfg, "stride", rank, 1),
        _resolve_spatial_field(cfg, "pad", rank, 0),
    )
    if cfg.global_pooling:
        if (cfg.kernel_size, cfg.kernel_h, cfg.kernel_w) != (None, None, None):
            raise ValueError("global_pooling takes no kernel_size, kernel_h or kernel_w")
        if any(pad) or max(stride) > 1:
            raise ValueError("global_pooling needs pad 0 and stride 1")
    kernel = (
        tuple(size)
        if cfg.global_pooling
        else _resolve_spatial_field(cfg, "kernel_size", rank, None)
    )
    if any(pad) and cfg.pool == "STOCHASTIC":
        raise ValueError("STOCHASTIC pooling takes no pad")
    if any(p >= k for p, k in zip(pad, kernel, strict=True)):
        raise ValueError(f"pad {pad} must be smaller than the kernel {kernel}")

    high = []
    for n, k, s, p in zip(size, kernel, stride, pad, strict=True):
        # Caffe rounds the pooled size up, then drops a window that starts in the padding.
        last = (n + 2 * p - k + (s - 1 if cfg.round_mode == "CEIL" and cfg.ceil_mode else 0)) // s
        if any(pad) and last * s >= n + p:
            last -= 1
        if last < 0:
            raise ValueError(f"the kernel {kernel} is too large for an input of {tuple(size)}")
        if last * s >= n + p:
            raise ValueError(
                f"with kernel {k} and stride {s}, the last window lies outside an input of {n}. "
                "Set round_mode: FLOOR to drop it"
            )
        high.append(max(0, last * s + k - n - p))
    return Window(kernel, stride, tuple(zip(pad, high, strict=True)), (1,) * rank)


def compute_window_areas(window: Window, size: Sizes) -> np.ndarray:
    """Each window's divisor in AVE pooling: the padding counts, but not the overhang beyond it."""
    extents = (
        np.minimum(k, n + 2 * low - s * np.arange(out))
        for k, s, (low, _), n, out in zip(
            *window[:3], size, window.compute_output_size(size), strict=True
        )
    )
    return functools.reduce(np.multiply.outer, extents)
