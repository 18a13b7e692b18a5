"""Removes the nodes that the requested outputs do not depend on."""

import dataclasses
from collections.abc import Collection, Iterable

from jcaffe.graph.ir import Plan
from jcaffe.graph.names import make_unique_name
from jcaffe.passes.direct_convolution import mark_input_readers


def prune_plan(
    plan: Plan, fed: Collection[str], outputs: Iterable[str], *, keep_sink_nodes: bool = False
) -> Plan:
    """Keep the nodes between the ``fed`` blobs and ``outputs``.

    With ``keep_sink_nodes``, nodes that have no tops are kept too.

    The result's ``inputs`` are all the blobs that it reads and does not write, fed or not. A
    convolution that reads a ``fed`` blob is marked as direct, like one that reads a net input.
    """
    plan, outputs = mark_input_readers(plan, fed), tuple(outputs)
    needed, kept = set(outputs), []
    # A top that the caller feeds is computed under another name, and never read.
    unused = {blob: make_unique_name(f"{blob}(unused)", plan.values) for blob in fed}
    for node in reversed(plan.nodes):
        is_needed = any(top in needed and top not in fed for top in node.tops)
        if not node.layer.data and (is_needed or (keep_sink_nodes and not node.tops)):
            tops = tuple(unused.get(top, top) for top in node.tops)
            kept.append(dataclasses.replace(node, tops=tops))
            needed.update(node.bottoms)
    written = {top for node in kept for top in node.tops}
    inputs = {blob: blob for blob in sorted(needed - written)}
    values = {**plan.values, **{unused[blob]: plan.values[blob] for blob in fed}}
    nodes = tuple(reversed(kept))
    return dataclasses.replace(plan, nodes=nodes, values=values, inputs=inputs, outputs=outputs)
