"""Selects the layers of a weights file for a net that contains another net, or a changed one."""

import dataclasses
from collections.abc import Sequence

from jcaffe.errors import WeightsError, format_suggestions
from jcaffe.formats import StoredLayer
from jcaffe.graph import Plan


def _convert_names(names: str | Sequence[str], argument: str) -> list[str]:
    items = list(names) if isinstance(names, list | tuple | set) else [names]
    if not all(isinstance(item, str) for item in items):
        raise WeightsError(f"{argument} must be a string or a list of strings, got {names!r}")
    return list(dict.fromkeys(map(str, items)))


def select_stored_layers(
    plan: Plan,
    stored: Sequence[StoredLayer],
    prefix: str | Sequence[str],
    skip: str | Sequence[str],
) -> tuple[Plan, list[StoredLayer]]:
    """Apply the options ``prefix`` and ``skip`` of `jcaffe.Net.load`.

    Returns:
        The plan without the skipped layers, and the stored layers under their names in it.

    Raises:
        WeightsError: If a prefix or a name in ``skip`` matches no layer of the net.
    """
    prefixes = _convert_names(prefix, "prefix")
    layer_names = {node.spec.name for node in plan.nodes}
    for item in filter(None, prefixes):
        if not any(item + layer.name in layer_names for layer in stored):
            raise WeightsError(f'with prefix="{item}", no stored layer has a name in the net')
    skipped_names: set[str] = set()
    for name in _convert_names(skip, "skip"):
        if not (matches := layer_names & {item + name for item in ("", *prefixes)}):
            hint = format_suggestions(name, layer_names)
            raise WeightsError(f'skip names "{name}", which is not a layer of the net.{hint}')
        skipped_names |= matches
    skipped_owners = {
        ref.owner
        for node in plan.nodes
        if node.spec.name in skipped_names
        for ref in node.saved_refs
    }
    # A layer whose weights are all shared with a skipped one is skipped too.
    skipped_names.update(
        node.spec.name
        for node in plan.nodes
        if node.saved_refs and all(ref.owner in skipped_owners for ref in node.saved_refs)
    )
    nodes = tuple(node for node in plan.nodes if node.spec.name not in skipped_names)
    return dataclasses.replace(plan, nodes=nodes), [
        dataclasses.replace(layer, name=item + layer.name)
        for item in prefixes
        for layer in stored
        if item + layer.name not in skipped_names
    ]
