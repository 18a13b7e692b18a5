"""Checks the invariants that every pass must preserve."""

from jcaffe.errors import NetError
from jcaffe.graph.ir import Layout, Node, Plan


def verify_plan(plan: Plan) -> None:
    """Check that a plan is well formed.

    Every blob has a value, and is written once and before it is read. A node's 4-D blobs have the
    layout of its ``channel_axis``, and the inputs and outputs have Caffe's layout.

    Args:
        plan: Any plan.

    Raises:
        NetError: For the first violation, which is a bug in the pass that produced the plan.
    """
    from_data_layers = {top for node in plan.nodes if node.layer.data for top in node.tops}
    defined = set(plan.inputs.values()) - from_data_layers
    for node in plan.nodes:
        if violation := _find_violation(plan, node, defined):
            raise NetError(f'{plan.source}: invalid plan: node "{node.name}" {violation}')
    for blob in (*plan.inputs.values(), *plan.outputs):
        if blob not in defined or blob not in plan.values:
            raise NetError(f'{plan.source}: invalid plan: "{blob}" is undefined')
        if plan.values[blob].layout is not Layout.CHANNELS_FIRST:
            raise NetError(f'{plan.source}: invalid plan: "{blob}" is not in Caffe\'s layout')


def _find_violation(plan: Plan, node: Node, defined: set[str]) -> str | None:
    """The first violation in ``node``. Adds its tops to ``defined``."""
    for bottom in node.bottoms:
        if bottom not in defined:
            return f'reads "{bottom}" before it is written'
    for top in node.tops:
        if top in defined:
            return f'writes "{top}" a second time'
        defined.add(top)
    layout = Layout.CHANNELS_LAST if node.call.channel_axis == -1 else Layout.CHANNELS_FIRST
    for blob in (*node.bottoms, *node.tops):
        if (value := plan.values.get(blob)) is None:
            return f'uses "{blob}", which has no value'
        if len(value.shape) == 4 and value.layout is not layout and not node.is_transpose:
            return f'has channel_axis={node.call.channel_axis}, but "{blob}" is {value.layout}'
    return None
