"""Selects the layers that exist in a given phase, level and set of stages."""

from jcaffe.schema import LayerParameter, NetState, NetStateRule


def is_layer_included(spec: LayerParameter, state: NetState) -> bool:
    """Whether the layer's ``include`` or ``exclude`` rules select it in ``state``."""
    if spec.include and spec.exclude:
        raise ValueError("give include rules or exclude rules, not both")
    if spec.include:
        return any(_matches_rule(rule, state) for rule in spec.include)
    return not any(_matches_rule(rule, state) for rule in spec.exclude)


def _matches_rule(rule: NetStateRule, state: NetState) -> bool:
    level = state.level or 0
    return (
        rule.phase in (None, state.phase)
        and (rule.min_level is None or rule.min_level <= level)
        and (rule.max_level is None or level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )
