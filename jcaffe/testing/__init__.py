"""Cross-checks gradients: the hand-written backward, `jax.grad` and finite differences."""

from jcaffe.testing.checks import check_layer, check_net
from jcaffe.testing.cost import Cost
from jcaffe.testing.report import Comparison, GradientCheckError, LayerReport, Report

__all__ = [
    "Comparison",
    "Cost",
    "GradientCheckError",
    "LayerReport",
    "Report",
    "check_layer",
    "check_net",
]
