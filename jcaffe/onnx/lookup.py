"""The registry of rules, each of which converts one layer to ONNX operators."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jcaffe.errors import Error
from jcaffe.graph import Node
from jcaffe.layers.python import PythonParameter
from jcaffe.registry import Layer
from jcaffe.registry.contract import Function


class ExportError(Error, ValueError):
    """A net cannot be converted to ONNX, or the model's outputs differ from the net's."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """A rule's export function and its declarations, which `rule` documents."""

    function: Callable[..., Any]
    sharp: bool | Callable[[Node], bool] = False
    varies: int | None = None
    ranked: bool = False
    time_first: bool = False

    def is_sharp(self, node: Node) -> bool:
        return self.sharp(node) if callable(self.sharp) else self.sharp


# Keyed by name or by forward function, so that an overriding layer does not inherit a rule.
_RULES: dict[Any, Rule] = {}

UNSUPPORTED_REASONS = {
    "Python": "ONNX cannot contain Python code",
    "Lambda": "ONNX cannot contain a JAX function",
    **dict.fromkeys(
        ("HDF5Output", "FLOWriter", "PFMWriter", "FloatWriter"), "an ONNX model cannot write files"
    ),
}


def rule(*layers: Layer | str, **declarations: Any) -> Callable[[Function], Function]:
    """Register ``function(g, cfg, params, x) -> y`` as the ONNX exporter of ``layers``.

    ``g`` is the `Graph`, and ``params`` holds all of the layer's blobs, including its state, as
    NumPy arrays in the structure that ``init`` returns. ``x`` and ``y`` are structured as in the
    forward, but contain `Value` objects. The function receives the keywords ``train`` and
    ``num_tops`` if it declares them.

    Args:
        *layers: Each is a layer, its type name, or the class name of a Python layer.
        **declarations: The keywords below.

    Keyword Args:
        sharp: Whether a rounding error in a bottom can cause a large change in the tops, as in an
            argmax. The check then compares the bottoms too, and passes the same ones to both
            implementations. A bool, or a predicate of the plan's node.
        varies: The axis of the tops whose size depends on the data.
        ranked: Whether the tops' rows are sorted by a computed score, so that rows with nearly
            equal scores may be reordered.
        time_first: Whether the bottoms have the shape (time, batch, ...).

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        TypeError: ``layers`` is empty, or an item is neither a layer nor a string.
    """
    if not layers or not all(isinstance(layer, Layer | str) for layer in layers):
        raise TypeError('a rule needs a layer or its type name, as in @jcaffe.onnx.rule("MyLayer")')

    def register_rule(function: Function) -> Function:
        for layer in layers:
            _RULES[layer if isinstance(layer, str) else layer.forward] = Rule(
                function, **declarations
            )
        return function

    return register_rule


def find_rule(layer: Layer, name: str = "") -> Rule | None:
    """Return a layer's rule, or None. A rule that is registered by name takes precedence."""
    return _RULES.get(name) or _RULES.get(layer.type) or _RULES.get(layer.forward)


def get_rule(node: Node) -> Rule:
    """Return a node's rule, or raise a `ValueError` that explains how to register one."""
    layer_type = node.layer.type
    name = node.spec.get_block(PythonParameter).layer if layer_type == "Python" else node.spec.type
    if layer_rule := find_rule(node.layer, name):
        return layer_rule
    reason = (
        f", since {UNSUPPORTED_REASONS[layer_type]}" if layer_type in UNSUPPORTED_REASONS else ""
    )
    raise ValueError(
        f'it has no ONNX rule{reason}. Register one with @jcaffe.onnx.rule("{name}"); on the '
        "command line, load that file with --import"
    )
