"""Converts 4-D blobs to the (N, H, W, C) layout, wherever their consumers support it."""

import dataclasses

from jcaffe.graph.ir import TRANSPOSE, Layout, Node, Plan, Value
from jcaffe.graph.names import make_unique_name
from jcaffe.registry import BoundLayer, get_keywords


def convert_to_channels_last(plan: Plan) -> Plan:
    """Convert nodes to channels-last, with a transpose only where two layouts meet."""
    values = dict(plan.values)
    defined = set(plan.inputs.values())
    written_channels_last: set[str] = set()
    transposed_names: dict[str, str] = {}
    nodes: list[Node] = []

    def get_transposed_name(blob: str) -> str:
        shape, dtype, _ = values[blob]
        if len(shape) != 4:
            return blob
        if blob not in transposed_names:
            name = transposed_names[blob] = make_unique_name(blob, values)
            values[name] = Value((shape[0], *shape[2:], shape[1]), dtype, Layout.CHANNELS_LAST)
        return transposed_names[blob]

    def convert_blob(blob: str, to_channels_last: bool) -> str:
        target = get_transposed_name(blob) if to_channels_last else blob
        if target not in defined:
            source = blob if to_channels_last else get_transposed_name(blob)
            call = BoundLayer(TRANSPOSE, (1, 3) if to_channels_last else (3, 1))
            nodes.append(Node(f"{blob}(layout)", call, (source,), (target,)))
            defined.add(target)
        return target

    for node in plan.nodes:
        prefers_last = node.layer.channels_last or not written_channels_last.isdisjoint(
            node.bottoms
        )
        is_channels_last = prefers_last and _supports_channels_last(plan, node)
        bottoms = tuple(convert_blob(bottom, is_channels_last) for bottom in node.bottoms)
        if is_channels_last:
            written_channels_last.update(top for top in node.tops if len(values[top].shape) == 4)
            call = node.call._replace(channel_axis=-1)
            tops = tuple(map(get_transposed_name, node.tops))
            node = dataclasses.replace(node, call=call, bottoms=bottoms, tops=tops)
        nodes.append(node)
        defined.update(node.tops)
    for output in plan.outputs:
        convert_blob(output, to_channels_last=False)
    return dataclasses.replace(plan, nodes=tuple(nodes), values=values)


def _supports_channels_last(plan: Plan, node: Node) -> bool:
    layer, xs = node.layer, plan.get_abstract_bottoms(node)
    if layer.host or not xs or xs[0].ndim != 4:
        return False
    if "channel_axis" not in get_keywords(layer.forward):
        has_equal_shapes = len({x.shape for x in xs}) == 1
        return (
            layer.elementwise
            and has_equal_shapes
            and not node.parameter_refs
            and "key" not in get_keywords(layer.forward)
        )
    predicate = layer.allows_channels_last
    return predicate is None or predicate(node.cfg, layer.pack_bottoms(xs))
