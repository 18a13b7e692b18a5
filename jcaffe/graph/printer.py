"""Prints a plan as text, one node on each line."""

from jcaffe.graph.ir import Layout, Node, Plan

_FLAGS = ("direct_forward", "direct_backward", "materialize_tops", "materialize_gradients")


def format_plan(plan: Plan) -> str:
    """Format a plan.

    Args:
        plan: Any plan, such as ``net.plan`` or the result of a pass.

    Returns:
        A line for each input, each node and the outputs. A node's line has its tops with their
        types, its layer type, its bottoms, and the flags that passes have set.

    >>> import jcaffe
    >>> net = jcaffe.Net.from_string('''input: "x" input_shape { dim: [2, 3] }
    ...     layer { name: "act" type: "ReLU" bottom: "x" top: "y" }''')
    >>> print(format_plan(net.plan))
    x: float32[2,3] = Input()
    y: float32[2,3] = ReLU(x)
    return y
    """
    written = {top for node in plan.nodes for top in node.tops}
    inputs = [blob for blob in plan.inputs.values() if blob not in written]
    lines = [f"input {_format_value(plan, blob)}" for blob in inputs]
    lines += [_format_node(plan, node) for node in plan.nodes]
    return "\n".join([*lines, f"return {', '.join(plan.outputs)}"])


def _format_value(plan: Plan, blob: str) -> str:
    shape, dtype, layout = plan.values[blob]
    suffix = " NHWC" if layout is Layout.CHANNELS_LAST else ""
    return f"{blob}: {dtype}[{','.join(map(str, shape))}]{suffix}"


def _format_node(plan: Plan, node: Node) -> str:
    tops = ", ".join(_format_value(plan, top) for top in node.tops)
    flags = [flag for flag in _FLAGS if getattr(node.call, flag)]
    text = f"{node.layer.type}({', '.join(node.bottoms)})"
    return (f"{tops} = " if tops else "") + text + (f" [{', '.join(flags)}]" if flags else "")
