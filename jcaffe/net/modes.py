"""Decides what a plan shares with the plan of the same net in its other mode."""

from typing import Any

from jcaffe.graph.ir import Node, Plan
from jcaffe.layers.python import Instance
from jcaffe.registry import get_keywords


def collect_shared_configs(plan: Plan) -> dict[str, Any]:
    """The ``cfg`` of each node that needs no second set-up when ``train`` changes, by node name."""
    return {node.name: node.cfg for node in plan.nodes if not _is_set_up_for_mode(node)}


def _is_set_up_for_mode(node: Node) -> bool:
    if node.layer.data or node.spec.phase or node.layer.setup is None:
        return False
    if isinstance(node.cfg, Instance):
        return node.cfg.has_fixed_phase
    return "train" in get_keywords(node.layer.setup)
