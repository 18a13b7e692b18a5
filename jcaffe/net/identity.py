"""The fingerprint of a net's layers, by which nets are compared."""

import secrets
from typing import Any

from jcaffe._utils.fingerprint import compute_fingerprint
from jcaffe.graph.ir import Node, Plan
from jcaffe.registry import Catalog
from jcaffe.schema import NetParameter


def compute_net_fingerprint(
    definition: NetParameter, plan: Plan, catalog: Catalog, options: Any
) -> str:
    """A digest of a net. It is random if a layer owns a mutable object, which no copy shares."""
    if any(map(has_mutable_config, plan.nodes)):
        return secrets.token_hex(32)
    calls = [(node.layer, node.cfg) for node in plan.nodes]
    # `Net.replace` can select the layers of another phase.
    other_layers = [
        catalog.list_variants(spec) for spec in definition.layer if spec.include or spec.exclude
    ]
    input_shapes = {name: plan.shapes[blob] for name, blob in plan.inputs.items()}
    return compute_fingerprint((definition, calls, other_layers, input_shapes, options))


def has_mutable_config(node: Node) -> bool:
    """Whether the node's ``cfg`` is a stateful object, such as a Python layer or a file writer."""
    has_value_equality = node.cfg is None or type(node.cfg).__eq__ is not object.__eq__
    return (node.layer.host or node.layer.data) and not has_value_equality


def traces_user_code(plan: Plan) -> bool:
    """Whether compiling ``plan`` reads a user's function, whose globals may be reassigned."""
    hooks = (
        hook
        for node in plan.nodes
        if not (node.layer.host or node.layer.data)
        for hook in (node.layer.forward, node.layer.backward, node.layer.init)
        if hook
    )
    return not all(
        str(getattr(hook, "__module__", "")).startswith("jcaffe.layers.") for hook in hooks
    )
