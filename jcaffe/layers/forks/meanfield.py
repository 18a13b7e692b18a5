"""MultiStageMeanfield, from CRF-as-RNN: inference in a dense CRF, unrolled as one layer."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.formats import read_text
from jcaffe.layers.forks import lattice
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config

FILTERS = ("spatial", "bilateral")
PARAMS = (*FILTERS, "compatibility")
MAX_ITERATIONS = 1000  # Published nets take 5 to 10, and backward keeps a blob for each.


@config("multi_stage_meanfield_param")
class MultiStageMeanfieldParameter:
    num_iterations: UInt = 1
    theta_alpha: float = 10.0
    theta_beta: float = 10.0
    theta_gamma: float = 10.0
    compatibility_mode: Literal["POTTS"] = "POTTS"
    spatial_filter_weight: float = 1.0
    bilateral_filter_weight: float = 1.0
    spatial_filter_weights_str: str | None = None
    bilateral_filter_weights_str: str | None = None
    threshold: float = 0.0  # Published nets set it, but the fork never reads it.


Config = MultiStageMeanfieldParameter


def _build_lattice(features: list[tuple[jax.Array, float]]) -> lattice.Lattice:
    """Build the lattice for pairs of a (P,) feature and its standard deviation."""
    # Without the barrier, XLA rewrites `f / theta` as `f * (1 / theta)`, and rounding determines
    # which vertices exist.
    barrier = jax.lax.optimization_barrier
    return lattice.build_lattice([f / barrier(jnp.full_like(f, theta)) for f, theta in features])


def _compute_filtered_mean(grid: lattice.Lattice, q: jax.Array) -> jax.Array:
    """Return ``blur(q) / blur(1)``. Each row of ``q`` sums to 1, so one blur yields both."""
    blurred = lattice.apply_filter(grid, q)
    return blurred / blurred.sum(axis=1, keepdims=True)


def _flatten_pixels(x: jax.Array) -> jax.Array:
    """(N, C, H, W) as (N, P, C), with a row for each pixel."""
    return promote_to_float32(x).reshape(*x.shape[:2], -1).swapaxes(1, 2)


def _unflatten_pixels(rows: jax.Array, like: jax.Array) -> jax.Array:
    return rows.swapaxes(1, 2).reshape(like.shape).astype(like.dtype)


def _get_matrices(params: Blobs, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Both filters' weights, (2, C, C), and the compatibility, (C, C)."""
    *weights, compatibility = (params[name][0, 0].astype(dtype) for name in PARAMS)
    return jnp.stack(weights), compatibility


def _check_shapes(x: Arrays) -> None:
    (n, _, *size), (items, colours, *image_size) = get_image_shape(x[0]), get_image_shape(x[2])
    if x[1].shape != x[0].shape:
        raise ValueError("the scores and the initial estimate must have the same shape")
    if (items, image_size) != (n, size) or colours < 3:
        raise ValueError(
            "the image needs 3 channels, and the batch, height and width of the scores"
        )


@layer("MultiStageMeanfield", config=Config, bottoms=3, labels=(2,), params=PARAMS, residuals=True)
def meanfield(cfg: Config, params: Blobs, x: Arrays) -> tuple[jax.Array, Any]:
    """Refines scores, (N, C, H, W), so that pixels with similar position and colour agree.

    The bottoms are the scores ``u``, the initial ``y``, and the image, of which the first
    three channels are read and which gets no gradient. Each of ``num_iterations`` steps makes
    ``y = u - compatibility @ (spatial @ G(q) + bilateral @ B(q))``, with ``q = softmax(y)`` over
    the channels. ``G`` is a Gaussian mean over ``theta_gamma`` pixels, and ``B`` one over
    ``theta_alpha`` pixels and ``theta_beta`` in colour. Both use a permutohedral lattice.

    The blobs are (1, 1, C, C), and start diagonal: ``compatibility`` with -1, and ``spatial`` with
    the numbers in ``spatial_filter_weights_str``, or else in the file ``spatial.par``, or else
    with ``spatial_filter_weight``. ``bilateral`` starts likewise.
    """
    _check_shapes(x)
    unaries = _flatten_pixels(x[0])
    weights, compatibility = _get_matrices(params, unaries.dtype)
    products = compatibility @ weights
    row, column = jnp.indices(x[0].shape[2:], unaries.dtype).reshape(2, -1)
    spatial = _build_lattice([(column, cfg.theta_gamma), (row, cfg.theta_gamma)])

    def infer_item(item: Arrays) -> tuple[jax.Array, Any]:
        unary, initial, image = item
        features = [(column, cfg.theta_alpha), (row, cfg.theta_alpha)]
        features += [(colour.ravel().astype(unary.dtype), cfg.theta_beta) for colour in image]
        bilateral = _build_lattice(features)

        def run_iteration(y: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            q = jax.nn.softmax(y)
            return unary - _compute_filtered_mean(spatial, q) @ products[
                0
            ].T - _compute_filtered_mean(bilateral, q) @ products[1].T, q

        y, qs = jax.lax.scan(run_iteration, initial, length=cfg.num_iterations)
        return y, (bilateral, qs)

    y, saved = jax.lax.map(
        infer_item, (unaries, _flatten_pixels(x[1]).astype(unaries.dtype), x[2][:, :3])
    )
    return _unflatten_pixels(y, x[0]), (spatial, *saved)


@meanfield.def_backward
def backward(
    cfg: Config, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array, *, residuals: Any
) -> tuple[Blobs, tuple[jax.Array, jax.Array, None]]:
    spatial, *saved = residuals
    dys = _flatten_pixels(dy)
    weights, compatibility = _get_matrices(params, dys.dtype)
    products = compatibility @ weights

    def backpropagate_item(item: Any) -> Arrays:
        dy, bilateral, qs = item
        ones = jnp.ones_like(dy[:, :1])
        filters = [(grid, lattice.apply_filter(grid, ones)) for grid in (spatial, bilateral)]

        def run_iteration(grads: Any, q: jax.Array) -> tuple[Any, jax.Array]:
            # A filter mixes pixels and a matrix mixes channels, so either may come first.
            dy, dunary = grads
            dmessages = -jnp.stack(
                [lattice.apply_filter(grid, dy / total, transposed=True) for grid, total in filters]
            )
            dq = (dmessages @ products).sum(axis=0)
            dprevious = q * (dq - (q * dq).sum(axis=1, keepdims=True))
            return (dprevious, dunary + dy), dmessages.swapaxes(1, 2) @ q

        grads, dproducts = jax.lax.scan(run_iteration, (dy, jnp.zeros_like(dy)), qs, reverse=True)
        return *grads, dproducts

    dinitial, dunary, dproducts = jax.lax.map(backpropagate_item, (dys, *saved))
    dproducts = dproducts.sum(axis=(0, 1))
    grads = (*(compatibility.T @ dproducts), (dproducts @ weights.swapaxes(1, 2)).sum(axis=0))
    dparams = {name: grad[None, None] for name, grad in zip(PARAMS, grads, strict=True)}
    return dparams, (_unflatten_pixels(dunary, x[0]), _unflatten_pixels(dinitial, x[1]), None)


def _parse_diagonal(text: str, channels: int, source: object) -> list[float]:
    try:
        numbers = [float(word) for word in text.split()[:channels]]
    except ValueError as error:
        raise ValueError(f"{source} must hold numbers with spaces between them") from error
    if len(numbers) < channels or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{source} must hold a finite number for each of {channels} channels")
    return numbers


@meanfield.def_setup
def setup(cfg: Config, x: Arrays, *, root: Path) -> Config:
    """Validates the config, and stores each filter's initial weights in its ``_weights_str``."""
    channels = get_image_shape(x[0])[1]
    for name in ("num_iterations", "theta_alpha", "theta_beta", "theta_gamma"):
        if not getattr(cfg, name) > 0:
            raise ValueError(f"{name} must be positive")
    if cfg.num_iterations > MAX_ITERATIONS:
        raise ValueError(f"num_iterations must be at most {MAX_ITERATIONS:,}")
    initial_weights: dict[str, Any] = {}
    for name in FILTERS:
        field, file = f"{name}_filter_weights_str", root / f"{name}.par"
        if getattr(cfg, field) is not None:
            numbers = _parse_diagonal(getattr(cfg, field), channels, field)
        elif file.exists():
            numbers = _parse_diagonal(read_text(file), channels, file)
        else:
            numbers = [getattr(cfg, f"{name}_filter_weight")] * channels
        initial_weights[field] = " ".join(map(str, numbers))
    return dataclasses.replace(cfg, **initial_weights)


@meanfield.def_init
def init(cfg: Config, key: jax.Array, x: Arrays) -> Blobs:
    diagonals = {name: getattr(cfg, f"{name}_filter_weights_str").split() for name in FILTERS}
    diagonals["compatibility"] = [-1] * x[0].shape[1]
    return {
        name: jnp.diag(jnp.asarray(np.array(numbers, float), x[0].dtype))[None, None]
        for name, numbers in diagonals.items()
    }
