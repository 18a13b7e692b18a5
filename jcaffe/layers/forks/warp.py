"""FlowWarp, the two layers named Warp, and Grid: an image sampled at positions from a flow."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jcaffe.kernels.cpu.scheduling import materialize_on_cpu
from jcaffe.kernels.window import sum_terms
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, Evidence, layer, name_default_engine
from jcaffe.schema import config


@config("flow_warp_param")
class FlowWarpParameter:
    fill_value: Literal["ZERO", "NOT_A_NUMBER"] = "ZERO"


class WarpConfig(NamedTuple):
    """The fork whose edge handling applies, and the value of a point outside the image."""

    fork: Literal["flownet", "pwcnet", "liteflownet"]
    fill: float = 0.0


def create_flownet_config(cfg: FlowWarpParameter) -> WarpConfig:
    return WarpConfig("flownet", 0.0 if cfg.fill_value == "ZERO" else float("nan"))


def compute_pixel_positions(height: int, width: int) -> list[jax.Array]:
    """Each pixel's column and row, both (H, W)."""
    return list(jnp.meshgrid(jnp.arange(width), jnp.arange(height)))


def compute_sample_points(
    cfg: WarpConfig, image: jax.Array, flow: jax.Array
) -> tuple[list[jax.Array], jax.Array, list[jax.Array]]:
    """Return the points' coordinates, the mask of inside points, and where ``flow`` has an effect.

    Every array is (N, H, W). A list holds the columns' array and the rows', because loops over a
    last axis of size 2 are not vectorized.
    """
    if get_image_shape(image)[:3] != flow.shape[:3] or flow.shape[3:] != (2,):
        raise ValueError("the second bottom must have the shape of the first, but 2 channels")
    is_absolute = cfg.fork == "liteflownet"
    positions = compute_pixel_positions(*image.shape[1:3])
    axes = [
        (flow[..., axis] if is_absolute else flow[..., axis] + positions[axis], size - 1)
        for axis, size in enumerate(image.shape[2:0:-1])
    ]
    inside = jnp.logical_and(
        *(
            (points >= (-1 if is_absolute else 0))
            & (points <= last if cfg.fork == "pwcnet" else points < last + 1)
            for points, last in axes
        )
    )
    # FlowNet's image keeps its last value for one pixel more, and LiteFlowNet's fades to 0.
    has_gradient = [inside & ((points < last) | is_absolute) for points, last in axes]
    coordinates = [jnp.where(mask, *axis) for mask, axis in zip(has_gradient, axes, strict=True)]
    return coordinates, inside, has_gradient


def iterate_corners(
    coordinates: list[jax.Array], height: int, width: int
) -> Iterator[tuple[jax.Array, jax.Array, Arrays]]:
    """For each of the 4 pixels around the points: its index, weight and the weight's derivatives.

    The index is flattened over (N, H, W).
    """

    def iterate_taps(points: jax.Array, size: int) -> Iterator[Arrays]:
        first = jnp.floor(points)
        for step, sign in ((0, -1), (1, 1)):
            pixel = first.astype(jnp.int32) + step
            exists = (pixel >= 0) & (pixel < size)
            weight = jnp.where(exists, 1 - step + sign * (points - first), 0)
            yield pixel.clip(0, size - 1), weight, exists * sign

    item = jnp.arange(coordinates[0].shape[0])[:, None, None]
    columns, rows = map(iterate_taps, coordinates, (width, height))
    for (j, a, da), (i, b, db) in itertools.product(columns, rows):
        yield (item * height + i) * width + j, (a * b)[..., None], (da * b, a * db)


def move_channels_last(blobs: Arrays, channel_axis: int) -> list[jax.Array]:
    for blob in blobs:
        get_image_shape(blob)
    return [jnp.moveaxis(promote_to_float32(blob), channel_axis, -1) for blob in blobs]


def select_engine(evidence: Evidence) -> str | None:
    """LiteFlowNet adds a Grid to each flow. Without one, what convolutions predict is a flow."""
    if evidence.net.has_type("Grid"):
        return "liteflownet"
    if len(evidence.spec.bottom) != 2:
        return None
    upstream = evidence.net.iterate_upstream(evidence.spec.bottom[1])
    if any(spec.type in ("Convolution", "Deconvolution") for spec in upstream):
        return None
    raise evidence.create_ambiguity_error(
        "bottom 1 comes from neither a Grid nor a convolution",
        pwcnet="a flow, as in PWC-Net",
        liteflownet="absolute coordinates, as in LiteFlowNet",
    )


@layer("Warp", bottoms=2, channels_last=True, select_engine=select_engine)
def warp(cfg: WarpConfig, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """PWC-Net's: reads bottom 0 bilinearly, at each pixel's position plus the flow in bottom 1.

    The flow is (N, 2, H, W), as column and row. A point beyond the outermost pixels is 0.
    """
    image, flow = move_channels_last(x, channel_axis)
    coordinates, inside, _ = compute_sample_points(cfg, image, flow)
    pixels = materialize_on_cpu(jax.lax.collapse(image, 0, 3))
    y = sum_terms(
        pixels.take(index, axis=0, mode="clip") * weight
        for index, weight, _ in iterate_corners(coordinates, *image.shape[1:3])
    )
    y = jnp.where(inside[..., None], materialize_on_cpu(y), cfg.fill)
    return jnp.moveaxis(y, -1, channel_axis).astype(x[0].dtype)


name_default_engine("Warp", "pwcnet")


@warp.def_setup
def pwcnet_setup(cfg: None, x: Arrays) -> WarpConfig:
    return WarpConfig("pwcnet")


@warp.def_backward
def backward(
    cfg: WarpConfig, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array, *, channel_axis: int = 1
) -> tuple[Blobs, Arrays]:
    image, flow, dy = move_channels_last((*x, dy), channel_axis)
    coordinates, inside, has_gradient = compute_sample_points(cfg, image, flow)
    dy, pixels = jnp.where(inside[..., None], dy, 0), jax.lax.collapse(image, 0, 3)
    dpixels, terms = jnp.zeros_like(pixels), []
    for index, weight, derivatives in iterate_corners(coordinates, *image.shape[1:3]):
        dpixels = dpixels.at[index].add(weight * dy)
        dweight = (dy * pixels.take(index, axis=0, mode="clip")).sum(axis=-1)
        terms.append(jnp.stack(has_gradient) * jnp.stack(derivatives) * dweight)
    return {}, (
        jnp.moveaxis(dpixels.reshape(image.shape), -1, channel_axis),
        jnp.moveaxis(sum_terms(terms), 0, channel_axis),
    )


@layer("Warp", bottoms=2, channels_last=True, backward=backward, engine="liteflownet")
def point_warp(cfg: WarpConfig, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """LiteFlowNet's: bottom 1 holds the points to read, and the image is padded with zeros."""
    return warp(cfg, params, x, channel_axis=channel_axis)


@point_warp.def_setup
def liteflownet_setup(cfg: None, x: Arrays) -> WarpConfig:
    return WarpConfig("liteflownet")


@layer("FlowWarp", config=FlowWarpParameter, bottoms=2, channels_last=True)
def flow_warp(
    cfg: FlowWarpParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1
) -> jax.Array:
    """``y[i, j] = image[i + v, j + u]``, read bilinearly, for a flow ``(u, v)`` of (N, 2, H, W).

    The last row and column extend for one pixel more. Any other point outside is ``fill_value``.
    """
    return warp(create_flownet_config(cfg), params, x, channel_axis=channel_axis)


@flow_warp.def_backward
def flow_warp_backward(
    cfg: FlowWarpParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, Arrays]:
    return backward(create_flownet_config(cfg), params, x, y, dy, channel_axis=channel_axis)


@layer("Grid", labels=(0,), differentiable=False, ignores_ties=True)
def grid(cfg: None, params: Blobs, x: jax.Array, *, channel_axis: int = 1) -> jax.Array:
    """(N, 2, H, W): each pixel's column, then its row. Only the bottom's shape is read."""
    n, _, h, w = get_image_shape(x, channel_axis)
    positions = jnp.stack(compute_pixel_positions(h, w), axis=-1)
    grid_points = jnp.broadcast_to(positions.astype(promote_to_float32(x).dtype), (n, h, w, 2))
    return jnp.moveaxis(grid_points, -1, channel_axis)
