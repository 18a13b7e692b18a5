"""Verifies what a layer declares, where a pass or the executor relies on it.

Each ``verify_*`` function raises `ValueError` for a false declaration.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from jcaffe.graph import Node, Shape
from jcaffe.graph.patterns import matches_layer
from jcaffe.layers.python import python
from jcaffe.registry import get_keywords, invoke_hook
from jcaffe.runtime.dynamic_shapes.numpy_interpreter import has_numpy_forward, run_numpy_forward
from jcaffe.runtime.dynamic_shapes.row_padding import find_padding
from jcaffe.testing.compilation import jit_by_size
from jcaffe.testing.compiled import CompiledLayer, Outputs
from jcaffe.testing.error_map import unravel_element
from jcaffe.testing.gradients import Evaluation, get_finite_maximum
from jcaffe.testing.samples import Sample


def verify_signature(node: Node) -> None:
    """The declarations must be consistent with each other."""
    layer = node.layer
    if layer.backward and not layer.differentiable:
        raise ValueError("differentiable=False is declared, so its def_backward never runs")
    if layer.pairwise and (layer.bottoms, layer.tops) != (1, 1):
        raise ValueError(
            f"pairwise=True maps a function of one bottom and one top, but bottoms={layer.bottoms} "
            f"and tops={layer.tops} are declared"
        )
    if layer.ignores_ties and layer.differentiable:
        raise ValueError("ignores_ties=True applies only with differentiable=False")
    if layer.pools_regions and layer.bottoms != 2:
        raise ValueError(f"pools_regions=True needs bottoms=2, not bottoms={layer.bottoms}")
    if layer.numpy_forward and node.parameter_refs:
        raise ValueError("def_numpy_forward never runs for a layer that has blobs")
    max_count = layer.bottoms if isinstance(layer.bottoms, int) else layer.bottoms[1]
    if max_count is not None and any(not -max_count <= i < max_count for i in layer.labels):
        raise ValueError(f"labels={layer.labels} is out of range for bottoms={layer.bottoms}")


def verify_state(sample: Sample, outputs: Outputs) -> None:
    """The new state must have the blobs of the old one. The executor stores only those."""
    old, new = (
        {name: np.size(blob) for name, blob in sorted(state.items())}
        for state in (sample.state, outputs.state)
    )
    if old != new:
        raise ValueError(f"the forward returns state blobs of the sizes {new}, but takes {old}")


def verify_labels(node: Node, evaluation: Evaluation) -> None:
    """A bottom in ``labels`` gets no gradient, so backward must not compute one for it."""
    layer, sample = node.layer, evaluation.sample
    returned = sorted(evaluation.compiled.returned_indices - dict(node.call.bottom_dtypes).keys())
    if not (leaves := [(1, i) for i in returned if layer.is_label(i, len(sample.xs))]):
        return
    unlabelled = CompiledLayer(node.call._replace(layer=dataclasses.replace(layer, labels=())))
    gradients, _ = unlabelled.compute_gradients(sample, leaves, evaluation.dys)
    for (_, index), gradient in gradients.items():
        if gradient.any():
            raise ValueError(
                f"labels={layer.labels} discards the gradient that backward computes for bottom "
                f"{index}; return None for it, or remove it from labels"
            )


def verify_indices(node: Node, compiled: CompiledLayer, sample: Sample, is_last: bool) -> None:
    """The ``def_indices`` range must be valid for the forward, and the same in both layouts."""
    layer = node.layer
    if not layer.indices:
        return
    rule = invoke_hook(layer.indices, node.cfg, layer.pack_bottoms(sample.xs), **node.call.keywords)
    if not layer.is_label(rule.bottom, len(sample.xs)):
        raise ValueError(
            f"def_indices names bottom {rule.bottom}, but labels={layer.labels} does not, so "
            "compute_dtype would round its indices"
        )
    if is_last:
        xs = tuple(np.moveaxis(x, 1, 3) if x.ndim == 4 else x for x in sample.xs)
        options = node.call._replace(channel_axis=-1).keywords
        if (
            last_rule := invoke_hook(layer.indices, node.cfg, layer.pack_bottoms(xs), **options)
        ) != rule:
            raise ValueError(f"def_indices returns {last_rule} with channel_axis=-1, not {rule}")

    # JAX clamps an index that is out of bounds, so the result alone would not show it.
    def forward(params: Any, xs: Any, state: Any, key: Any) -> Any:
        return node.call(params, state, xs, key, use_custom_backward=False)[0]

    checked_forward = jit_by_size(checkify.checkify(forward, checkify.index_checks))

    def is_valid(index: int) -> bool:
        labels = np.full_like(sample.xs[rule.bottom], index)
        filled = sample.replace_leaves({(1, rule.bottom): labels})
        try:
            error, ys = (
                (None, compiled.run_forward(filled).ys)
                if layer.host
                else checked_forward(*filled[:4])
            )
        except IndexError:
            return False
        return not (error and error.get()) and all(np.isfinite(y).all() for y in ys)

    if rule.ignore != rule.size - 1 and not is_valid(rule.size - 1) and is_valid(0):
        raise ValueError(
            f"def_indices returns size={rule.size}, but the index {rule.size - 1} is out of bounds "
            "in the forward"
        )


def verify_allows_channels_last(node: Node, sample: Sample) -> None:
    """A plan keeps its layouts when the input sizes change, so only ranks may decide them."""
    allows = node.layer.allows_channels_last
    if allows is None:
        return
    for factor in (7, 1024):
        shapes = [tuple(size * factor for size in x.shape) for x in sample.xs]
        xs = tuple(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
        with contextlib.suppress(ValueError):  # The layer rejects these sizes in any layout.
            if not allows(node.cfg, node.layer.pack_bottoms(xs)):
                break
    else:
        return
    raise ValueError(
        f"def_allows_channels_last is True for the shapes {[x.shape for x in sample.xs]} and "
        f"False for {shapes}, but may depend only on ranks"
    )


def verify_elementwise(
    node: Node, evaluation: Evaluation, ys: Sequence[np.ndarray], rng: np.random.Generator
) -> None:
    """With ``elementwise=True``, an output may depend only on the inputs at its own position."""
    sample, run_forward = evaluation.sample, evaluation.compiled.run_forward
    shapes = {x.shape for x in sample.xs}
    if not node.layer.elementwise or len(shapes) != 1 or not sample.xs[0].size:
        return
    prefix, shape = "elementwise=True is declared, but", sample.xs[0].shape
    if any(y.shape != shape for y in ys):
        raise ValueError(
            f"{prefix} bottoms of shape {shape} produce tops of {[y.shape for y in ys]}"
        )

    def verify_tops(xs: Sequence[Any], expected: Sequence[Any], mask: Any, reason: str) -> None:
        for index, y in enumerate(run_forward(sample._replace(xs=tuple(xs))).ys):
            actual = np.where(mask, y, expected[index])
            if mismatch := describe_mismatch(actual, expected[index], evaluation.exact_tolerance):
                raise ValueError(f"{prefix} when {reason}, top {index} {mismatch}")

    mask = rng.random(shape) < 0.5
    for kept in (mask, ~mask):
        xs = [np.where(kept, x, x.flat[0]) for x in sample.xs]
        verify_tops(xs, ys, kept, "inputs at other positions change")
    if not node.parameter_refs and not get_keywords(node.layer.forward) & {"key", "channel_axis"}:
        order = rng.permutation(mask.size).reshape(shape)
        xs, expected = ([np.take(a, order) for a in arrays] for arrays in (sample.xs, ys))
        verify_tops(xs, expected, True, "the positions are permuted")


def verify_numpy_forward(node: Node, evaluation: Evaluation, ys: Sequence[np.ndarray]) -> None:
    """``def_numpy_forward`` must return the tops of the forward."""
    if not (node.layer.numpy_forward and has_numpy_forward(node)):
        return
    actual = run_numpy_forward(node, tuple(map(np.asarray, evaluation.sample.xs)))
    if len(actual) != len(ys):
        raise ValueError(f"def_numpy_forward returns {len(actual)} tops, not {len(ys)}")
    for index, (y, expected) in enumerate(zip(actual, ys, strict=True)):
        if mismatch := describe_mismatch(y, expected, evaluation.value_tolerance):
            raise ValueError(f"with def_numpy_forward, top {index} {mismatch}")


def verify_padding(node: Node, sample: Sample, ys: Sequence[np.ndarray]) -> None:
    """The ``row_count`` of ``def_padding`` must be within the padded axis of every top."""
    if node.layer.padding:
        row_count, axis, _ = find_padding(node, sample.xs, ys)
        if not 0 <= row_count <= (size := min(y.shape[axis] for y in ys)):
            raise ValueError(f"def_padding returns row_count={row_count} for a top of {size} rows")


def verify_shapes(
    node: Node,
    sample: Sample,
    ys: Sequence[np.ndarray],
    top_shapes: Sequence[Sequence[Shape]],
    is_varied: bool,
) -> None:
    """``def_shapes`` must return the tops' shapes, except for sizes that depend on the values.

    ``top_shapes`` lists the shapes for each sample. ``is_varied`` means that the samples differed
    in every bottom, so that a size which never changed is independent of the values.
    """
    layer = node.layer
    if not layer.shapes or matches_layer(
        node, python
    ):  # Caffe lets a Python layer reshape in any pass.
        return
    xs = tuple(jax.ShapeDtypeStruct(x.shape, "float32") for x in sample.xs)
    declared = [
        tuple(s)
        for s in invoke_hook(layer.shapes, node.cfg, layer.pack_bottoms(xs), **node.call.keywords)
    ]
    padded_axis = find_padding(node, sample.xs, ys).axis if layer.padding else None
    for index, (expected, *observed) in enumerate(zip(declared, *top_shapes, strict=True)):
        is_wrong = any(len(shape) != len(expected) for shape in observed) or any(
            (is_varied or not layer.host) and len(set(sizes)) == 1 and sizes[0] != size
            for axis, (size, *sizes) in enumerate(zip(expected, *observed, strict=True))
            if axis != padded_axis
        )
        if is_wrong:
            raise ValueError(
                f"def_shapes returns {expected} for top {index}, but the forward returns "
                f"{observed[0]}"
            )


def describe_mismatch(actual: Any, expected: Any, tolerance: float, min_scale: float = 0) -> str:
    """The worst element, as "at [0, 1] is 2, not 3", or "" if the arrays agree."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, not {expected.shape}"
    errors = np.where(np.isfinite(expected), np.abs(actual - expected), 0)
    if (errors <= tolerance * max(get_finite_maximum(expected), min_scale)).all():
        return ""
    worst = unravel_element(errors.argmax(), errors.shape)
    return f"at {list(worst)} is {actual[worst]:.9g}, not {expected[worst]:.9g}"
