"""Shares the weights of the layers that an edit adds to each copy of a shared layer."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jcaffe.compose.calls import Function, Origin, describe_bottoms
from jcaffe.compose.fields import list_variants
from jcaffe.compose.inference import infer_state_flags
from jcaffe.errors import NetError
from jcaffe.schema import LayerParameter, ParamSpec


class Addition(NamedTuple):
    """A layer that an edit adds.

    Attributes:
        anchor: The selected layer.
        call_index: The index among the layers that were added for ``anchor``.
        call: The new layer's call.
        is_replacement: Whether ``anchor`` is removed.
    """

    anchor: LayerParameter
    call_index: int
    call: Function
    is_replacement: bool


def _list_param_names(spec: LayerParameter) -> list[str]:
    return [param.name or "" for param in spec.param]


def _get_group(spec: LayerParameter) -> Any:
    """A key that is equal for the copies of one layer, or None if it can have no copy."""
    names = _list_param_names(spec)
    return (spec.type, *names) if any(names) else spec.sharing_group or None


def share_added_layers(
    old_specs: Sequence[LayerParameter],
    selected_indices: Collection[int],
    additions: Sequence[tuple[LayerParameter, Addition]],
) -> list[tuple[LayerParameter, Origin | None]]:
    """Return the definition of each added layer, and the origin by which `tie_weights` ties it.

    Raises:
        NetError: If the edit would separate weights that were shared.
    """
    name_counts = collections.Counter(name for s in old_specs for name in _list_param_names(s))
    group_counts = collections.Counter(map(_get_group, old_specs))
    unselected = {_get_group(s): s for i, s in enumerate(old_specs) if i not in selected_indices}
    keys: list[Any] = []
    flags_by_key: dict[Any, tuple[bool, ...] | None] = {}
    for spec, (anchor, index, call, _) in additions:
        group = _get_group(anchor)
        has_shared_name = any(name_counts[name] > 1 for name in _list_param_names(anchor) if name)
        is_shared = group and (group_counts[group] > 1 or has_shared_name)
        is_explicit = call.origin or any(_list_param_names(spec))
        keys.append(key := (group, index, spec.type) if is_shared and not is_explicit else None)
        if key and flags_by_key.get(key) is None:  # A copy in another phase has no shapes.
            has_blobs = not spec.python_value and any(v.init for v in list_variants(spec.type))
            bottoms = describe_bottoms(call.inputs)
            flags_by_key[key] = infer_state_flags(spec, bottoms) if has_blobs else ()

    results: list[tuple[LayerParameter, Origin | None]] = []
    for key, (spec, (anchor, _, call, is_replacement)) in zip(keys, additions, strict=True):
        if key is None:
            results.append((spec, call.origin))
            continue
        if (flags := flags_by_key[key]) is None:
            raise NetError(
                f'layer "{anchor.name}" shares its weights, but the shapes of "{spec.name}" are '
                "unknown; edit the net in a phase that includes it, or set its param names"
            )
        is_heir = is_replacement and (spec.name, spec.type) == (anchor.name, anchor.type)
        weight_keys: list[Any] = [(key, n) for n in range(len(flags))]
        if is_heir and any(names := _list_param_names(anchor)):
            spec = _set_param_names(spec, names, flags)
            if not anchor.sharing_group:  # A blob without a name was not shared.
                weight_keys = [object() for _ in flags]
        elif flags and is_replacement and anchor.param and key[0] in unselected:
            raise NetError(
                f'layer "{anchor.name}" shares its weights with "{unselected[key[0]].name}"; '
                "select both, or set the new layer's param names to keep it separate"
            )
        results.append((spec, Origin(None, tuple(weight_keys), flags, key)))
    return results


def _set_param_names(
    spec: LayerParameter, names: Sequence[str], state_flags: Sequence[bool]
) -> LayerParameter:
    padded = itertools.chain(spec.param, itertools.repeat(ParamSpec()))
    params = [
        # Caffe's BatchNorm rejects a `param` for its statistics unless lr_mult is 0.
        dataclasses.replace(param, name=name, lr_mult=0.0 if is_state else param.lr_mult)
        for name, is_state, param in zip(names, state_flags, padded, strict=False)
    ]
    return dataclasses.replace(spec, param=(*params, *spec.param[len(params) :]))
