"""A net as a table of layers, shapes, parameters, multiply-adds and activation memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np

from jcaffe._utils.tables import Table
from jcaffe.graph import Node, ParameterTree, Plan, Shape
from jcaffe.kernels.dispatch import XLA, force_platform
from jcaffe.layers.convolution import deconvolution

__all__ = ["Row", "rows"]

_HEADINGS = ("Layer", "Type", "Tops", "Parameters", "Multiply-adds", "Activations")


class Row(NamedTuple):
    """One layer's statistics, for one forward pass at the shapes that the net was built with.

    Attributes:
        name: The layer's name.
        type: The layer's type.
        tops: The shape of each top, by name.
        parameters: The number of values in the layer's saved blobs. A shared blob is counted once.
        multiply_adds: The number of multiply-adds in its matrix products and convolutions.
        activation_bytes: The size of its tops, with floats as float32.
        weight_rms: The root mean square of each saved blob, if weights were passed.
    """

    name: str
    type: str
    tops: dict[str, Shape]
    parameters: int
    multiply_adds: int
    activation_bytes: int
    weight_rms: tuple[float, ...] = ()


def rows(plan: Plan, weights: tuple[ParameterTree, ParameterTree] | None = None) -> list[Row]:
    """Compute per-layer statistics.

    Args:
        plan: A net's ``plan`` attribute.
        weights: ``(params, state)``, to compute ``weight_rms``.

    Returns:
        One `Row` per layer, in execution order.
    """
    layers = []
    multiply_add_cache: dict[Any, int] = {}  # Avoids retracing identical layers.
    for node in plan.nodes:
        shapes = [plan.shapes[top] for top in node.tops]
        saved_parameters = [ref for ref in node.saved_refs if not ref.is_alias]
        xs = plan.get_abstract_bottoms(node)
        signature = (node.layer, node.spec.blocks, node.call.train, xs, tuple(shapes))
        if signature not in multiply_add_cache:
            multiply_add_cache[signature] = _count_multiply_adds(node, xs)
        layers.append(
            Row(
                node.name,
                node.spec.type,
                dict(zip(node.spec.top or node.tops, shapes, strict=True)),
                sum(math.prod(ref.shape) for ref in saved_parameters),
                multiply_add_cache[signature],
                sum(
                    math.prod(plan.shapes[top]) * plan.values[top].dtype.itemsize
                    for top in node.tops
                ),
                tuple(_compute_rms(ref.read(*weights)) for ref in saved_parameters)
                if weights
                else (),
            )
        )
    return layers


def build_table(
    plan: Plan, title: str, weights: tuple[ParameterTree, ParameterTree] | None = None
) -> Table:
    """Return a table of the per-layer statistics and their totals."""
    layers = rows(plan, weights)
    total = Row(
        "Total",
        f"{len(layers)} layer{'s' * (len(layers) != 1)}",
        {},
        sum(row.parameters for row in layers),
        sum(row.multiply_adds for row in layers),
        sum(row.activation_bytes for row in layers),
    )
    cells = [[*_HEADINGS, "Weight RMS"]]
    for row in (*layers, total):
        tops = ", ".join(f"{name} {shape}" for name, shape in row.tops.items())
        counts = (
            f"{n:,}" if n or row is total else "" for n in (row.parameters, row.multiply_adds)
        )
        rms = " ".join(f"{value:.3g}" for value in row.weight_rms)
        cells.append(
            [row.name, row.type, tops, *counts, _format_byte_count(row.activation_bytes), rms]
        )
    header, *body = cells if weights else [line[:-1] for line in cells]
    return Table(header, body, numeric=(3, 4, 5), title=title)


def _format_byte_count(byte_count: int) -> str:
    for unit, unit_size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= unit_size:
            return f"{byte_count / unit_size:.1f} {unit}"
    return f"{byte_count} B"


def _compute_rms(blob: Any) -> float:
    values = np.ravel(blob)
    return math.sqrt(np.einsum("i,i", values, values, dtype=float) / max(values.size, 1))


def _count_multiply_adds(node: Node, xs: Any) -> int:
    """Count multiply-adds in the layer's jaxpr, which also works for user-defined layers."""
    if node.layer.host or node.layer.data:
        return 0
    if node.layer.forward is deconvolution.forward:
        # The kernel is applied per input element. At stride 1, the jaxpr does not reveal this.
        return math.prod(node.parameter_refs[0].shape[1:]) * sum(x.size for x in xs)
    params: dict[str, Any] = {}
    state: dict[str, Any] = {}
    for ref in node.parameter_refs:
        tree = params if ref.kind == "param" else state
        tree[ref.name] = jax.ShapeDtypeStruct(ref.shape, "float32")

    def forward(params: Any, state: Any, xs: Any) -> Any:
        return node.call(params, state, xs, jax.random.key(0), use_custom_backward=False)

    # CPU kernels change the multiplication count. XLA's operators have the conventional one.
    with force_platform(XLA):
        return sum(_iterate_multiply_add_counts(jax.make_jaxpr(forward)(params, state, xs).jaxpr))


def _iterate_multiply_add_counts(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        if name == "dot_general":
            (contracted_axes, _), _ = settings["dimension_numbers"]
            lhs_shape = equation.invars[0].aval.shape
            yield equation.outvars[0].aval.size * math.prod(
                lhs_shape[axis] for axis in contracted_axes
            )
        elif name == "conv_general_dilated":
            (x, weight), (y,), axes = (
                equation.invars,
                equation.outvars,
                settings["dimension_numbers"],
            )
            # A transposed convolution applies its kernel per input element, skipping the zeros.
            is_transposed = max(settings["lhs_dilation"], default=1) > 1
            image, order = (x, axes.lhs_spec) if is_transposed else (y, axes.out_spec)
            yield weight.aval.size * math.prod(image.aval.shape[a] for a in (order[0], *order[2:]))
        else:
            nested_counts = [
                sum(_iterate_multiply_add_counts(subjaxpr))
                for subjaxpr in jax.extend.core.jaxprs_in_params(settings)
            ]
            yield max(nested_counts, default=0) * (settings["length"] if name == "scan" else 1)
