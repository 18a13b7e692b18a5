"""The plan, which is the intermediate representation of a net, and its analyses."""

from jcaffe.graph.ir import Node, ParameterRef, ParameterTree, Plan, Shape
from jcaffe.graph.printer import format_plan
from jcaffe.graph.verifier import verify_plan

__all__ = ["Node", "ParameterRef", "ParameterTree", "Plan", "Shape", "format_plan", "verify_plan"]
