"""Finds the axes along which a node combines values. Any other axis can be padded or split."""

from jcaffe.graph.ir import Node, Plan


def find_mixed_axes(plan: Plan, node: Node) -> frozenset[int] | None:
    """The axes of its first bottom along which a node combines values.

    Returns None for a layer that has no declaration, is stochastic, updates its state, or has
    indices whose errors must be reported for the entire bottom.
    """
    return (
        None if node.layer.indices else node.call.find_mixed_axes(plan.get_abstract_bottoms(node))
    )


def changes_state(plan: Plan) -> bool:
    """Whether a forward pass can modify ``state``."""
    stateful = (
        node for node in plan.nodes if any(ref.kind != "param" for ref in node.parameter_refs)
    )
    return any(find_mixed_axes(plan, node) is None for node in stateful)
