"""Converts a graph of layer calls to a net's definition."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from jcaffe import formats, schema
from jcaffe.compose import fields
from jcaffe.compose.calls import Function, Origin, Top, Wiring, assign_names, collect_upstream_calls
from jcaffe.compose.losses import assign_loss_weights
from jcaffe.errors import NetError, add_error_location, describe_value
from jcaffe.graph.names import make_unique_name
from jcaffe.registry import Catalog
from jcaffe.schema import LayerParameter, NetParameter, ParamSpec


def build_definition(
    tops: Iterable[Top | Function], name: str = "", catalog: Catalog | None = None
) -> NetParameter:
    """Return the definition of the layers that ``tops`` depend on, in creation order.

    The implementations that existing nets selected for their layers are pinned in ``catalog``.
    """
    tops = list(tops)
    if not tops:
        raise NetError("pass the tops that the net computes, as in Net.from_layers(loss)")
    for top in tops:
        if not isinstance(top, Top | Function):
            hint = "; unpack it with *" if isinstance(top, list | tuple) else ""
            raise NetError(
                f"each positional argument must be a Top, got {describe_value(top)}{hint}"
            )
    calls = sort_upstream_calls(tops)
    specs = _create_layer_specs(calls, tops)
    for call, spec in zip(calls, specs, strict=True):
        if call.layer and catalog:
            catalog.pin_layer(spec, call.layer)
    return NetParameter(name=name, layer=tuple(specs), source="<layers>")


def sort_upstream_calls(outputs: Iterable[Top | Function]) -> list[Function]:
    """Return the calls that ``outputs`` depend on, in creation order."""
    calls = collect_upstream_calls(top.fn if isinstance(top, Top) else top for top in outputs)
    return sorted(calls, key=lambda fn: fn.creation_index)


def _create_layer_specs(
    calls: Sequence[Function], outputs: Sequence[Top | Function]
) -> list[LayerParameter]:
    """Return the definition of each call, with its name, bottoms and tops.

    A layer's ``name`` also names its top, or its tops as ``name``, ``name_1``, ...; a ``top`` field
    names them explicitly. An in-place layer whose bottom has a later consumer writes to
    ``<blob>_<layer>`` instead.
    """
    wirings = assign_names(calls, _collect_top_names(calls))
    _preserve_live_blobs(wirings, calls, outputs)
    specs, loss_weights = [], assign_loss_weights(calls, outputs)
    for call, (name, bottoms, tops) in zip(calls, wirings, strict=True):
        spec = set_implied_loss_weight(get_call_spec(call, name), loss_weights.get(call, ()))
        tops += spec.top[len(tops) :]
        specs.append(
            dataclasses.replace(spec, name=name, bottom=(*bottoms, *spec.bottom), top=tuple(tops))
        )
    _rename_applied_layers(specs, calls)
    return tie_weights(specs, [call.origin for call in calls])


def get_call_spec(call: Function, name: str) -> LayerParameter:
    """Return the call's definition. For a pycaffe call, errors name the layer as ``name``."""
    if call.spec:
        return call.spec
    net = schema.get_message_class("NetParameter")()
    with add_error_location(f'layer "{name}" ({call.type_name})'):
        fields.assign_fields(net.layer.add(type=call.type_name), call.params)
    return formats.net_from_proto(net, "<layers>").layer[0]


def set_implied_loss_weight(spec: LayerParameter, weights: tuple[float, ...]) -> LayerParameter:
    """Return ``spec`` with the weights that an expression implies, instead of any earlier ones."""
    if not (weights or spec.has_implied_loss_weight):
        return spec
    return dataclasses.replace(spec, loss_weight=weights, has_implied_loss_weight=bool(weights))


def _add_numeric_suffix(name: str, use_counts: collections.Counter[str]) -> str:
    """Return ``name``, or ``name#2``, ... if it is in ``use_counts``, and count the result."""
    unique = name
    while unique in use_counts:
        use_counts[name] += 1
        unique = f"{name}#{use_counts[name]}"
    use_counts[unique] = 1
    return unique


def _collect_top_names(calls: Sequence[Function]) -> dict[Top, str]:
    """The declared names. Those from an applied net get a suffix if another blob has them."""
    names: dict[Top, str] = {}
    used_names = collections.Counter(
        {name for fn in calls if not fn.origin for name in fn.declared_top_names}
    )
    renamed: dict[tuple[object, str], str] = {}
    for fn in calls:
        for top, name in zip(fn.tops, fn.declared_top_names, strict=False):
            if fn.origin and (key := (fn.origin.application, name)) not in renamed:
                renamed[key] = _add_numeric_suffix(name, used_names)
            names[top] = renamed[fn.origin.application, name] if fn.origin else name
    return names


def _preserve_live_blobs(
    wirings: Sequence[Wiring], calls: Sequence[Function], outputs: Iterable[Any]
) -> None:
    """Rename in-place tops that would overwrite a blob with a later consumer."""
    last_use_index = {top: i for i, fn in enumerate(calls) for top in fn.inputs}
    last_use_index |= dict.fromkeys(outputs, len(calls))
    blob_names: dict[Top, str] = {}
    used_names = {top for wiring in wirings for top in wiring.tops}
    for i, (fn, (name, bottoms, tops)) in enumerate(zip(calls, wirings, strict=True)):
        for n, bottom in enumerate(fn.inputs):
            in_place = tops[n : n + 1] == [bottoms[n]]
            bottoms[n] = blob = blob_names.get(bottom, bottoms[n])
            if in_place:
                if last_use_index[bottom] != i:
                    blob = make_unique_name(f"{blob}_{name}", used_names)
                    used_names.add(blob)
                tops[n] = blob
        blob_names.update(zip(fn.tops, tops, strict=False))


def _rename_applied_layers(specs: list[LayerParameter], calls: Sequence[Function]) -> None:
    """Add a suffix to an applied net's layer if another has its name and no weights are lost."""
    used_names = collections.Counter(
        {spec.name for spec, fn in zip(specs, calls, strict=True) if not fn.origin}
    )
    applications: dict[str, object] = {}
    seen_keys: set[Any] = set()
    for index, (spec, fn) in enumerate(zip(specs, calls, strict=True)):
        if not fn.origin:
            continue
        application, keys, *_ = fn.origin
        is_taken = spec.name in used_names and applications.get(spec.name) is not application
        if is_taken and not seen_keys.issuperset(keys):
            raise NetError(
                f'two layers are named "{spec.name}"; apply the net that has it with another prefix'
            )
        name = _add_numeric_suffix(spec.name, used_names) if is_taken else spec.name
        specs[index], applications[name] = dataclasses.replace(spec, name=name), application
        used_names.setdefault(name, 1)
        seen_keys.update(keys)


def tie_weights(
    specs: Sequence[LayerParameter], origins: Sequence[Origin | None]
) -> list[LayerParameter]:
    """Return ``specs`` with one ``param`` name for the blobs that have equal keys.

    Layers with equal keys get one ``sharing_group``.
    """
    copy_counts = collections.Counter(origin.layer_key for origin in origins if origin)
    group_names: dict[Any, str] = {}
    counts = collections.Counter(key for origin in origins if origin for key in origin.weight_keys)
    shared_names: dict[Any, str] = {}

    def name_params(spec: LayerParameter, origin: Origin | None) -> LayerParameter:
        if origin:
            is_copy = copy_counts[origin.layer_key] > 1
            group = group_names.setdefault(origin.layer_key, spec.name) if is_copy else ""
            spec = dataclasses.replace(spec, sharing_group=group)
        if not origin or all(counts[key] == 1 for key in origin.weight_keys):
            return spec
        params = [*spec.param, *[ParamSpec()] * (len(origin.weight_keys) - len(spec.param))]
        for n, key in enumerate(origin.weight_keys):
            name = shared_names.setdefault(key, params[n].name or f"{spec.name}:{n}")
            # Caffe's BatchNorm rejects a `param` for its statistics unless lr_mult is 0.
            lr_mult = 0.0 if origin.state_flags[n] else params[n].lr_mult
            params[n] = dataclasses.replace(params[n], name=name, lr_mult=lr_mult)
        return dataclasses.replace(spec, param=tuple(params))

    return list(map(name_params, specs, origins))
