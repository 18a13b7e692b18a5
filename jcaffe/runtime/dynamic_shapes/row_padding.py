"""Excludes padded rows from the results, in a trace through layers such as Filter and Proposal.

Such a layer's tops have a fixed capacity and a traced row count. A later layer runs on all the rows
if it computes each independently or takes a ``row_mask``. A host layer receives the valid rows in
its callback. Any other layer is compiled once for each possible count, under `jax.lax.switch`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.errors import NetError
from jcaffe.graph.ir import Node, Plan, Shape
from jcaffe.graph.patterns import matches_layer
from jcaffe.layers.concat import concat, resolve_axis
from jcaffe.registry import Arrays, Padding, get_keywords, invoke_hook
from jcaffe.registry.host import RowAxes
from jcaffe.registry.values import is_floating

MAX_BRANCHES = 512  # The largest capacity for which a layer is compiled for each row count.

Paddings = Sequence[Padding | None]
Tops = Sequence[jax.Array]
RunLayer = Callable[..., tuple[Tops, Any]]  # ``(xs, row_mask=, rows=) -> tops, other results``
Padded = tuple[Tops, Any, Paddings]


def requires_eager(plan: Plan) -> bool:
    """Whether a solver should call the net without `jax.jit` around it.

    That holds for a host layer, whose shapes may change; for an output that would be padded; and
    for a layer that would be compiled for each row count.
    """
    padded_axes: dict[str, int | None] = {}  # None where only a trace can tell which axis it is.
    for node in plan.nodes:
        if node.layer.host:
            return True
        if padded := [padded_axes[blob] for blob in node.bottoms if blob in padded_axes]:
            axes, xs = list(map(padded_axes.get, node.bottoms)), plan.get_abstract_bottoms(node)
            if node.tops and (None in padded or not _accepts_padding(node, xs, axes)):
                return True
            for top in node.tops:
                keeps_batch = plan.shapes[top][:1] == xs[0].shape[:1] != (1,)
                if plan.shapes[top]:
                    is_known = padded[0] == 0 and (keeps_batch or not node.layer.reshapes)
                    padded_axes[top] = 0 if is_known else None
        if node.layer.padding:
            padded_axes.update(dict.fromkeys(node.tops, _find_padded_axis(plan, node)))
    return not padded_axes.keys().isdisjoint(plan.outputs)


def _find_padded_axis(plan: Plan, node: Node) -> int:
    axes = []
    ys = [jax.ShapeDtypeStruct(plan.shapes[top], plan.values[top].dtype) for top in node.tops]
    jax.eval_shape(
        lambda xs, ys: axes.append(find_padding(node, xs, ys).axis),
        plan.get_abstract_bottoms(node),
        ys,
    )
    return axes[0]


def find_padding(node: Node, xs: Sequence[Any], ys: Sequence[Any]) -> Padding:
    """The result of the layer's ``def_padding`` function."""
    layer = node.layer
    assert layer.padding
    y = ys[0] if layer.tops == 1 else tuple(ys)
    padding = invoke_hook(
        layer.padding, node.cfg, layer.pack_bottoms(tuple(xs)), y, **node.call.keywords
    )
    if not isinstance(padding, Padding) or jnp.ndim(padding.row_count):
        raise ValueError("def_padding must return a Padding whose row_count is a scalar")
    if any(not 0 <= padding.axis < y.ndim for y in ys):
        raise ValueError(
            f"the padded axis {padding.axis} is out of range for {[y.shape for y in ys]}"
        )
    return padding


def run_padded(node: Node, xs: Sequence[jax.Array], paddings: Paddings, run: RunLayer) -> Padded:
    """The results of ``run`` for a layer with padded bottoms or tops, and each top's padding."""
    xs = tuple(_fill_padding(x, padding, 0) for x, padding in zip(xs, paddings, strict=True))
    axes = [padding and padding.axis for padding in paddings]
    first_padding = next(filter(None, paddings), None)
    counts = [padding.row_count for padding in paddings if padding]
    top_paddings: Paddings
    if first_padding is None or not (node.tops or node.layer.host):
        (ys, aux), top_paddings = run(xs), [None] * len(node.tops)
    elif not node.spec.type and not (first_padding.axis and node.is_transpose):
        ys, aux = run(xs)  # A pass added it: a transpose, a nudge or the sum of the losses.
        top_paddings = [first_padding if y.ndim else None for y in ys]
    elif _concatenates_rows(node, xs, axes):
        ys, aux, top_paddings = _concatenate_rows(run, xs, paddings, first_padding)
    elif node.layer.host:
        ys, aux, top_paddings = _run_on_host(xs, axes, first_padding, jnp.stack(counts), run)
    else:
        ys, aux, top_paddings = _run_on_device(node, xs, axes, first_padding, run)
        # Bottoms with different row counts are an error in an eager call.
        if any(count is not first_padding.row_count for count in counts):
            factor = jnp.where((jnp.stack(counts) == first_padding.row_count).all(), 1, jnp.nan)
            ys = [y * factor.astype(y.dtype) if is_floating(y) else y for y in ys]

    if node.layer.padding:
        declared = find_padding(node, xs, ys)
        declared = declared._replace(row_count=jnp.int32(declared.row_count))
        top_paddings = [
            declared._replace(value=first_padding.value) if first_padding else declared
        ] * len(node.tops)
    tops = zip(ys, top_paddings, strict=True)
    return (
        [_fill_padding(y, padding, padding and padding.value) for y, padding in tops],
        aux,
        top_paddings,
    )


def _create_row_mask(x: Any, padding: Padding | None, axis: int) -> jax.Array:
    return jnp.arange(x.shape[axis]) < (padding.row_count if padding else x.shape[axis])


def _fill_padding(x: jax.Array, padding: Padding | None, value: Any) -> jax.Array:
    """Set the padded rows to ``value``. The select also blocks their gradients, even NaN."""
    if padding is None:
        return x
    mask = _create_row_mask(x, padding, padding.axis)
    mask = mask.reshape(-1, *[1] * (x.ndim - padding.axis - 1))
    return jnp.where(mask, x, jnp.asarray(value).astype(x.dtype))


def _concatenates_rows(node: Node, xs: Sequence[Any], axes: Sequence[int | None]) -> bool:
    return matches_layer(node, concat) and set(axes) <= {None, resolve_axis(node.cfg, xs[0].ndim)}


def _accepts_padding(node: Node, xs: Sequence[Any], axes: Sequence[int | None]) -> bool:
    """Whether the layer computes its valid rows correctly when the padded rows are zero."""
    layer, axis = node.layer, axes[0]
    if layer.pools_regions:
        return list(axes) == [None, 0]
    if _concatenates_rows(node, xs, axes):
        return True
    if axis is None or len(set(axes)) > 1:
        return False
    if "row_mask" in get_keywords(layer.forward):
        return axis == 0
    if layer.reshapes:
        return math.prod(xs[0].shape[:axis]) == 1
    if layer.elementwise:
        return all(ref.kind == "param" for ref in node.parameter_refs)
    mixed = node.call.find_mixed_axes(tuple(xs))
    return mixed is not None and axis not in mixed and (axis == 0 or node.call.channel_axis == 1)


def _concatenate_rows(
    run: RunLayer, xs: Arrays, paddings: Paddings, first_padding: Padding
) -> Padded:
    """Move the valid rows of a Concat's top ahead of the padding of its bottoms."""
    masks = [
        _create_row_mask(x, padding, first_padding.axis)
        for x, padding in zip(xs, paddings, strict=True)
    ]
    mask = jnp.concatenate(masks)
    order = jnp.flatnonzero(mask, size=len(mask))
    (y,), aux = run(xs)
    return (
        [y.take(order, first_padding.axis)],
        aux,
        [first_padding._replace(row_count=mask.sum(dtype="int32"))],
    )


def _get_capacity(xs: Arrays, axes: Sequence[int | None]) -> int:
    capacities = {x.shape[axis] for x, axis in zip(xs, axes, strict=True) if axis is not None}
    if len(capacities) > 1:
        raise _create_error(f"its bottoms are padded to different sizes, {sorted(capacities)}")
    return capacities.pop()


def _trace_tops(
    run: RunLayer, xs: Arrays, axes: Sequence[int | None], row_count: int
) -> list[Shape]:
    """The shapes of the tops, for padded bottoms of ``row_count`` rows."""
    resized = tuple(
        jax.ShapeDtypeStruct(
            [row_count if i == axis else n for i, n in enumerate(x.shape)], x.dtype
        )
        for x, axis in zip(xs, axes, strict=True)
    )
    return [y.shape for y in jax.eval_shape(lambda xs: run(xs)[0], resized)]


def _find_row_axes(shapes: Sequence[Sequence[Shape]]) -> list[int | None]:
    """For each top, the axis whose size differs among these lists of the tops' shapes."""
    row_axes: list[int | None] = []
    for index, variants in enumerate(zip(*shapes, strict=True)):
        axes = [i for i, sizes in enumerate(zip(*variants, strict=False)) if len(set(sizes)) > 1]
        if len(axes) > 1 or len(set(map(len, variants))) > 1:
            raise _create_error(f"more than one axis of top {index} depends on the row count")
        row_axes.append(axes[0] if axes else None)
    return row_axes


def _run_on_host(
    xs: Arrays, axes: Sequence[int | None], first_padding: Padding, counts: jax.Array, run: RunLayer
) -> Padded:
    capacity = _get_capacity(xs, axes)
    top_axes = _find_row_axes([_trace_tops(run, xs, axes, n) for n in (2 * capacity, capacity)])
    ys, aux = run(xs, rows=RowAxes(tuple(axes), tuple(top_axes), counts))
    return (
        ys,
        aux,
        [None if axis is None else first_padding._replace(axis=axis) for axis in top_axes],
    )


def _run_on_device(
    node: Node, xs: Arrays, axes: Sequence[int | None], first_padding: Padding, run: RunLayer
) -> Padded:
    capacity = _get_capacity(xs, axes)
    if _accepts_padding(node, xs, axes):
        try:
            doubled = _trace_tops(run, xs, axes, 2 * capacity)
        except NetError:  # Some setting fixes the row count, so the rows are not independent.
            return _run_for_each_count(xs, axes, first_padding, run)
        ys, aux = run(xs, row_mask=jnp.arange(capacity) < first_padding.row_count)
        shapes = [y.shape for y in ys]
        top_axes = _find_row_axes([shapes, doubled])
        # Reshape keeps the valid values first in memory, which only its leading axis can express.
        if not node.layer.reshapes or math.prod(shapes[0][: top_axes[0]]) == 1:
            return (
                ys,
                aux,
                [
                    None
                    if axis is None
                    else _rescale_padding(first_padding, axis, shape[axis], capacity)
                    for shape, axis in zip(shapes, top_axes, strict=True)
                ],
            )
    if node.layer.padding:
        raise _create_error("it pads its own tops and takes no row_mask for these bottoms")
    return _run_for_each_count(xs, axes, first_padding, run)


def _rescale_padding(padding: Padding, axis: int, size: int, capacity: int) -> Padding:
    if size == capacity:
        return padding._replace(axis=axis)
    common = math.gcd(size, capacity)
    row_count = padding.row_count * (size // common) // (capacity // common)
    return Padding(row_count, axis, padding.value)


def _run_for_each_count(
    xs: Arrays, axes: Sequence[int | None], first_padding: Padding, run: RunLayer
) -> Padded:
    """Run the layer on exactly the valid rows. A count that it rejects produces NaN."""
    capacity = _get_capacity(xs, axes)
    if capacity > MAX_BRANCHES:
        raise _create_error(
            f"it may combine rows, and {capacity} rows are more than the {MAX_BRANCHES} for which "
            "it can be compiled once for each count. A forward that takes row_mask has no limit"
        )

    @functools.partial(jax.jit, static_argnums=0)
    def run_rows(count: int, xs: Arrays) -> tuple[Tops, Any]:
        pairs = zip(xs, axes, strict=True)
        return run(
            [x if a is None else jax.lax.slice_in_dim(x, 0, count, axis=a) for x, a in pairs]
        )

    results, errors = {}, []
    for count in range(capacity + 1):
        try:
            results[count] = run_rows.eval_shape(count, xs)
        except NetError as error:
            errors.append(error)
    if not results:
        raise errors[-1]
    shapes = [[y.shape for y in ys] for ys, _ in results.values()]
    top_axes = _find_row_axes(shapes)
    padded_shapes = [max(variants) for variants in zip(*shapes, strict=True)]

    # Otherwise every branch stores residuals.
    @functools.partial(jax.checkpoint, static_argnums=0)
    def run_branch(count: int, xs: Arrays) -> Any:
        if count in results:
            ys, aux = run_rows(count, xs)
        else:
            ys, aux = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results[max(results)])
            ys = [y + jnp.nan if is_floating(y) else y for y in ys]
        sizes = [0 if a is None else y.shape[a] for y, a in zip(ys, top_axes, strict=True)]
        ys = [
            jax.lax.pad(
                y, y.dtype.type(0), [(0, n - m, 0) for n, m in zip(shape, y.shape, strict=True)]
            )
            for y, shape in zip(ys, padded_shapes, strict=True)
        ]
        return ys, aux, jnp.array(sizes, "int32")

    branches = [functools.partial(run_branch, count) for count in range(capacity + 1)]
    ys, aux, sizes = jax.lax.switch(first_padding.row_count, branches, xs)
    return (
        ys,
        aux,
        [
            None if axis is None else Padding(sizes[i], axis, first_padding.value)
            for i, axis in enumerate(top_axes)
        ],
    )


def _create_error(reason: str) -> NetError:
    return NetError(
        "under jax.jit, jax.vmap or lax.scan, and on several devices, its bottoms have padded "
        f"rows, and {reason}. Call the net eagerly, or choose outputs= ahead of this layer"
    )
