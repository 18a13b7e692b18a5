"""Turns an existing net's layers into calls, on its own inputs or on other tops."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jcaffe.compose.calls import Origin, Top, create_call
from jcaffe.compose.inference import create_input_spec
from jcaffe.errors import NetError, describe_value
from jcaffe.graph import Node, Plan
from jcaffe.registry import get_keywords
from jcaffe.runtime.blob_arguments import validate_blob_name
from jcaffe.schema import LayerParameter


def _detach_spec(node: Node, is_inference: bool) -> LayerParameter:
    """The node's definition, without its bottoms and its phase rules."""
    spec = dataclasses.replace(node.spec, bottom=(), include=(), exclude=(), line=None)
    hooks = filter(None, (node.layer.forward, node.layer.backward, node.layer.setup))
    if is_inference and not spec.phase and any("train" in get_keywords(hook) for hook in hooks):
        return dataclasses.replace(spec, phase="TEST")
    return spec


def create_tops(plan: Plan, reshaped_tops: Collection[str], is_inference: bool) -> dict[str, Top]:
    """Return a `Top` for each blob. A data layer with a top in ``reshaped_tops`` becomes Input.

    With ``is_inference``, the layers keep their test behavior in any net.
    """
    tops: dict[str, Top] = {}
    for node in plan.nodes:
        spec, values = _detach_spec(node, is_inference), [plan.values[top] for top in node.tops]
        is_replaced = node.layer.data and not set(spec.top).isdisjoint(reshaped_tops)
        if is_replaced:
            shapes = [value.shape for value in values]
            spec = create_input_spec(spec.name, spec.top, shapes, spec.top_dtype)
        bottoms = [tops[bottom] for bottom in node.bottoms]
        call = create_call(
            spec, bottoms, len(spec.top), None if is_replaced else node.layer, values
        )
        call.node = node
        tops.update(zip(node.tops, call.tops, strict=False))
    return tops


def apply_plan(
    plan: Plan,
    positional_tops: Sequence[Top],
    named_tops: Mapping[str, Top],
    prefix: str,
    shared: bool,
    outputs: str | Sequence[str] | None,
    is_inference: bool,
) -> Any:
    """Apply a plan's layers to other tops. `jcaffe.Net.__call__` documents the arguments."""
    for top in (*positional_tops, *named_tops.values()):
        if not isinstance(top, Top):
            raise NetError(
                f"calling a net takes tops of jcaffe.compose, got {describe_value(top)}; "
                "to run it on arrays, use net.apply(params, state, inputs)"
            )
    if not isinstance(prefix, str):
        raise NetError(f"prefix must be a string, got {prefix!r}")
    names = plan.outputs if outputs is None else [outputs] if isinstance(outputs, str) else outputs
    output_blobs = [validate_blob_name(plan, name) for name in names]
    tops = {
        plan.inputs.get(name) or validate_blob_name(plan, name): top
        for name, top in named_tops.items()
    }
    nodes, required_blobs = _select_nodes(plan, output_blobs, tops)
    inputs = {name: blob for name, blob in plan.inputs.items() if blob in required_blobs}
    if len(inputs) != len(positional_tops):
        raise NetError(
            f"the outputs {list(names)} need a top for each of the inputs {list(inputs)}, but "
            f"got {len(positional_tops)}; outputs= selects other blobs"
        )
    tops.update(zip(inputs.values(), positional_tops, strict=True))
    application = object()
    for node in nodes:
        spec, bottoms = (
            _add_prefix(node, prefix, is_inference),
            [tops[blob] for blob in node.bottoms],
        )
        is_unchanged = all(
            top.fn.values[top.n] == plan.values[blob]
            for top, blob in zip(bottoms, node.bottoms, strict=True)
        )
        values = [plan.values[top] for top in node.tops] if is_unchanged else None
        call = create_call(spec, bottoms, len(node.tops), node.layer, values)
        scope = plan, None if shared else prefix
        call.origin = Origin(
            application,
            tuple((scope, ref.owner) for ref in node.saved_refs),
            tuple(ref.kind == "state" for ref in node.saved_refs),
            (scope, node.spec.sharing_group or node.name),
        )
        for blob, top in zip(node.tops, call.tops, strict=True):
            tops.setdefault(blob, top)
    results = tuple(tops[blob] for blob in output_blobs)
    is_single = isinstance(outputs, str) or (outputs is None and len(results) == 1)
    return results[0] if is_single else results


def _select_nodes(
    plan: Plan, output_blobs: Sequence[str], given_blobs: Collection[str]
) -> tuple[list[Node], set[str]]:
    """The nodes between the given blobs and the outputs, and the other blobs that they need."""
    nodes, required_blobs = [], set(output_blobs).difference(given_blobs)
    for node in reversed(plan.nodes):
        if not node.layer.data and not required_blobs.isdisjoint(node.tops):
            nodes.append(node)
            required_blobs.update(blob for blob in node.bottoms if blob not in given_blobs)
    return nodes[::-1], required_blobs


def _add_prefix(node: Node, prefix: str, is_inference: bool) -> LayerParameter:
    spec = _detach_spec(node, is_inference)
    params = (
        dataclasses.replace(param, name=prefix + param.name) if param.name else param
        for param in spec.param
    )
    return dataclasses.replace(
        spec,
        name=prefix + (spec.name or node.name),
        top=tuple(prefix + top for top in spec.top or [node.name]),
        param=tuple(params),
    )
