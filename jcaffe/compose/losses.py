"""Moves the default loss weight from loss layers to the expression that combines them.

The calls and tops are those of `jcaffe.compose.calls`, which imports this module.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jcaffe import registry
from jcaffe.compose.fields import list_default_variants
from jcaffe.compose.inference import Unknown
from jcaffe.errors import NetError

_ADVICE = (
    "Mark the objective with loss_weight=1, as in Power(expression, loss_weight=1), or a metric "
    "with loss_weight=0, as in Lambda(loss, fn=jnp.exp, loss_weight=0)"
)


def assign_loss_weights(
    calls: Sequence[Any], outputs: Iterable[Any] = ()
) -> dict[Any, tuple[float, ...]]:
    """Find the loss weights that make each expression of loss layers a term of the net's loss.

    Args:
        calls: The net's calls, in topological order.
        outputs: The tops that the user listed, in order.

    Returns:
        The ``loss_weight`` of each call whose default it replaces.

    Raises:
        NetError: If more than one objective is plausible.
    """
    if not any(map(_is_expression, calls)):
        return {}
    terms = _find_expressions(calls)
    explicit_losses = {
        loss for top, losses in terms.items() if _get_explicit_weight(top) for loss in losses
    }
    roots = [top for top in terms if not _get_explicit_weight(top)]
    roots = [top for top in roots if explicit_losses.isdisjoint(terms[top])]
    use_counts = collections.Counter(loss for top in roots for loss in terms[top])
    for loss in (loss for loss, count in use_counts.items() if count > 1):
        raise NetError(f"{loss!r} is in several expressions that could be the loss. {_ADVICE}")
    output_indices = {top: index for index, top in enumerate(outputs)}
    for root in roots:
        _check_operands(root, output_indices)
    weights = {loss.fn: (0.0,) * loss.fn.ntop for loss in (*explicit_losses, *use_counts)}
    return weights | {top.fn: tuple(float(t is top) for t in top.fn.tops) for top in roots}


def _is_expression(call: Any) -> bool:
    return call.is_expression or bool(call.spec and call.spec.has_implied_loss_weight)


def _get_explicit_weight(top: Any) -> float | None:
    spec = top.fn.spec
    if spec and spec.has_implied_loss_weight:
        return None
    weights = np.ravel(spec.loss_weight if spec else top.fn.params.get("loss_weight", ()))
    return float(weights[top.n]) if top.n < len(weights) else None


def _is_default_loss(top: Any) -> bool:
    call = top.fn
    if top.n or _get_explicit_weight(top) is not None:
        return False
    if call.layer:
        return call.layer.loss
    is_registered = call.type_name in registry.list_types()
    return is_registered and any(layer.loss for layer in list_default_variants(call.type_name))


def _can_be_loss(top: Any) -> bool:
    value = top.fn.values[top.n]
    is_float = isinstance(value, Unknown) or value.dtype.kind == "f"
    return is_float and _get_explicit_weight(top) != 0


def _find_expressions(calls: Sequence[Any]) -> dict[Any, list[Any]]:
    """The last top of each expression, and the loss tops with a default weight that it reads.

    As in Caffe, a computation with no operator and no Lambda does not change a loss's weight.
    """
    terms: dict[Any, list[Any]] = {}
    expressions, consumed = set[Any](), set[Any]()
    for call in calls:
        operands = [top for top in call.inputs if top in terms and not _get_explicit_weight(top)]
        losses = list(dict.fromkeys(loss for top in operands for loss in terms[top]))
        for top in filter(_can_be_loss, call.tops):
            if _is_default_loss(top):
                terms[top] = [*losses, top]
            elif operands:
                terms[top] = losses
            if operands:
                consumed.update(operands)
                if _is_expression(call) or not expressions.isdisjoint(operands):
                    expressions.add(top)
    return {top: terms[top] for top in terms if top in expressions and top not in consumed}


def _check_operands(root: Any, output_indices: dict[Any, int]) -> None:
    """Reject an operand that has its own weight, or of which ``root`` could be a mere metric."""
    stack, visited = [(root, True)], set()
    while stack:
        top, is_only_operand = stack.pop()
        if top in visited:
            continue
        visited.add(top)
        if weight := _get_explicit_weight(top):
            raise NetError(
                f"{top!r} has loss_weight={weight:g} and is an operand of the loss {root!r}, so "
                "it would count twice. Remove its loss_weight, and multiply it in the expression"
            )
        if top is not root and top in output_indices:
            is_listed_first = output_indices[top] < output_indices.get(root, 0)
            if is_only_operand or (is_listed_first and _is_default_loss(top)):
                raise NetError(f"either {top!r} or {root!r} could be the loss. {_ADVICE}")
        if top is root or (top.fn.is_expression and not _is_default_loss(top)):
            operands = dict.fromkeys(t for t in top.fn.inputs if t.fn.type_name != "Constant")
            stack += [(t, is_only_operand and len(operands) == 1) for t in operands]
