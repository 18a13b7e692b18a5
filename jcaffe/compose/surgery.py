"""Replaces and inserts layers in a definition, which keeps the layers of every phase."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jcaffe.compose.calls import Function, Origin, Top, assign_names, create_call
from jcaffe.compose.definition import (
    get_call_spec,
    set_implied_loss_weight,
    sort_upstream_calls,
    tie_weights,
)
from jcaffe.compose.inference import Unknown
from jcaffe.compose.losses import assign_loss_weights
from jcaffe.compose.sharing import Addition, share_added_layers
from jcaffe.errors import NetError, SourceLocation, add_error_location, format_suggestions
from jcaffe.graph import Plan
from jcaffe.graph.ir import Value
from jcaffe.graph.names import make_unique_name
from jcaffe.registry import Catalog, Layer
from jcaffe.schema import LayerParameter, NetParameter

Selector = str | Collection[str] | Callable[[LayerParameter], bool]
Builder = Callable[..., Any]

# Caffe computes these correctly in place. Eltwise and Power, for example, it does not.
_IN_PLACE_TYPES = {"BatchNorm", "Dropout", "ELU", "PReLU", "ReLU", "Sigmoid", "Swish", "TanH"}


def replace_layers(
    definition: NetParameter, plan: Plan, catalog: Catalog, select: Selector, build: Builder
) -> dict[str, Any]:
    """Return the arguments of ``Net.replace`` for `jcaffe.Net.replace_layers`."""
    editor = _Editor(definition, plan, build)
    return editor.edit_layers(select, editor.replace_layer, catalog)


def insert_layers(
    definition: NetParameter,
    plan: Plan,
    catalog: Catalog,
    build: Builder,
    after: Selector | None,
    before: Selector | None,
) -> dict[str, Any]:
    """Return the arguments of ``Net.replace`` for `jcaffe.Net.insert_layers`."""
    editor = _Editor(definition, plan, build)
    if before is None and after is not None:
        return editor.edit_layers(after, editor.insert_after, catalog)
    if after is None and before is not None:
        return editor.edit_layers(before, editor.insert_before, catalog)
    raise NetError("pass exactly one of after= and before=")


def _select_indices(specs: Sequence[LayerParameter], select: Selector) -> set[int]:
    if callable(select):
        if hasattr(select, "__signature__"):  # A constructor of `layers` stands for its type.
            return _select_indices(specs, select.__name__)
        if not (indices := {i for i, spec in enumerate(specs) if select(spec)}):
            raise NetError("the predicate selects no layer")
        return indices
    names = list(select) if isinstance(select, list | tuple | set) else [select]
    known_names = {name for spec in specs for name in (spec.name, spec.type)}
    for name in names:
        if not isinstance(name, str) or name not in known_names:
            hint = format_suggestions(str(name), known_names)
            raise NetError(f'no layer has the name or type "{name}".{hint}')
    return {i for i, spec in enumerate(specs) if spec.name in names or spec.type in names}


@dataclasses.dataclass
class _Entry:
    """A layer of the edited definition."""

    spec: LayerParameter
    layer: Layer | None = None  # The implementation, if a plan has selected it.
    is_active: bool = True  # Whether the net's phase includes the layer.
    origin: Origin | None = None
    addition: Addition | None = None  # For a layer that the edit adds.


def _rename_blob(entries: Sequence[_Entry], old_name: str, new_name: str) -> None:
    for entry in entries:
        if old_name in entry.spec.bottom or old_name in entry.spec.top:
            bottoms, tops = (
                tuple(new_name if blob == old_name else blob for blob in blobs)
                for blobs in (entry.spec.bottom, entry.spec.top)
            )
            entry.spec = dataclasses.replace(entry.spec, bottom=bottoms, top=tops)


class _Editor:
    """Copies a definition's layers in order, and tracks the type of each blob."""

    def __init__(self, definition: NetParameter, plan: Plan, build: Builder) -> None:
        if not callable(build):
            raise NetError(f"build must be a function of tops, such as layers.Swish, got {build!r}")
        self._definition, self._plan, self._build = definition, plan, build
        self._nodes = {id(node.spec): node for node in plan.nodes}
        self._entries: list[_Entry] = []
        self._pending: list[_Entry] = []  # The remaining layers, last first.
        self._values: dict[str, Value | Unknown] = {}
        self._blob_names: dict[Top, str] = {}  # For the tops of the calls that were appended.
        self._used_names = {name for spec in definition.layer for name in (spec.name, *spec.top)}

    def edit_layers(
        self, select: Selector, edit: Callable[[_Entry], None], catalog: Catalog
    ) -> dict[str, Any]:
        specs = self._definition.layer
        indices = _select_indices(specs, select)
        nodes = [self._nodes.get(id(spec)) for spec in specs]
        self._pending = [
            _Entry(spec, node.layer if node else None, node is not None)
            for spec, node in zip(specs, nodes, strict=True)
        ][::-1]
        for index, node in enumerate(nodes):
            entry = self._pending.pop()
            if index in indices:
                location = SourceLocation(layer=entry.spec.name, type=entry.spec.type)
                with add_error_location(f"editing {location}"):
                    edit(entry)
            elif node and [self._values.get(blob) for blob in entry.spec.bottom] == [
                self._plan.values[blob] for blob in node.bottoms
            ]:
                self._append_entry(entry, [self._plan.values[top] for top in node.tops])
            else:
                self._append_entry(entry)
        new_catalog, entries = Catalog(catalog), self._entries
        added = [(entry, entry.addition) for entry in entries if entry.addition]
        shared = share_added_layers(specs, indices, [(e.spec, addition) for e, addition in added])
        for (entry, _), (spec, origin) in zip(added, shared, strict=True):
            entry.spec, entry.origin = spec, origin
        for entry in entries:
            if entry.layer:
                new_catalog.pin_layer(entry.spec, entry.layer)
        layers = tuple(tie_weights([e.spec for e in entries], [e.origin for e in entries]))
        return {
            "definition": dataclasses.replace(self._definition, layer=layers),
            "catalog": new_catalog,
        }

    def replace_layer(self, entry: _Entry) -> None:
        self._splice_layers(entry, entry.spec.bottom, entry.spec.top, is_replacement=True)

    def insert_after(self, entry: _Entry) -> None:
        if not (entry.spec.bottom and entry.spec.top) and entry.spec.type != "Parameter":
            raise NetError("after= needs a layer with a bottom and a top; use before=")
        blob = entry.spec.top[0]
        if blob in entry.spec.bottom:
            self._append_entry(entry)
            self._splice_layers(entry, [blob], [blob])
            return
        intermediate = self._make_name(f"{entry.spec.name}/output")
        top_names = (intermediate, *entry.spec.top[1:])
        spec = dataclasses.replace(entry.spec, top=top_names)
        # The new layers are an expression of the loss, so they take over its default weight.
        weights = spec.loss_weight if spec.has_implied_loss_weight else ()
        if not spec.loss_weight and entry.layer and entry.layer.loss:
            weights = (1.0,)
        if any(weights):
            spec = set_implied_loss_weight(spec, (0.0,) * len(top_names))
        self._append_entry(dataclasses.replace(entry, spec=spec))
        self._splice_layers(entry, [intermediate], [blob])
        if any(weights):
            last = self._entries[-1]
            weights = tuple(float(top == blob) for top in last.spec.top)
            last.spec = set_implied_loss_weight(last.spec, last.spec.loss_weight or weights)

    def insert_before(self, entry: _Entry) -> None:
        if not entry.spec.bottom:
            raise NetError("before= needs a layer with a bottom")
        blob = entry.spec.bottom[0]
        self._pending.append(entry)  # A renaming of the later layers' blobs includes this one's.
        if blob in entry.spec.top:
            self._splice_layers(entry, [blob], [blob])
        else:
            intermediate = self._make_name(f"{entry.spec.name}/input")
            self._splice_layers(entry, [blob], [intermediate])
            entry.spec = dataclasses.replace(
                entry.spec, bottom=(intermediate, *entry.spec.bottom[1:])
            )
        self._append_entry(self._pending.pop())

    def _make_name(self, name: str) -> str:
        name = make_unique_name(name, self._used_names)
        self._used_names.add(name)
        return name

    def _create_placeholder(self, blob: str) -> Top:
        value = self._values.get(blob, Unknown(f'"{blob}" is not in the phase of the net'))
        spec = LayerParameter(name=blob, type="Input", top=(blob,))
        return create_call(spec, (), 1, values=[value]).tops[0]

    def _append_entry(self, entry: _Entry, values: Sequence[Value | Unknown] | None = None) -> None:
        """Append a layer, and record the types of its tops: ``values``, or else inferred."""
        self._entries.append(entry)
        if not entry.is_active:
            return
        spec = entry.spec
        if values is None:
            bottoms = [self._create_placeholder(blob) for blob in spec.bottom]
            detached = dataclasses.replace(spec, bottom=())
            values = create_call(detached, bottoms, len(spec.top), entry.layer).values
        self._values.update(zip(spec.top, values, strict=False))

    def _call_builder(self, spec: LayerParameter, inputs: Sequence[Top], count: int) -> list[Top]:
        takes_spec = "spec" in inspect.signature(self._build).parameters
        result = self._build(*inputs, **({"spec": spec} if takes_spec else {}))
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if len(outputs) != count or not all(isinstance(top, Top) for top in outputs):
            raise NetError(f"build must return {count} top{'s' * (count != 1)}, got {result!r}")
        return outputs

    def _splice_layers(
        self,
        anchor: _Entry,
        bottoms: Sequence[str],
        tops: Sequence[str],
        *,
        is_replacement: bool = False,
    ) -> None:
        """Append the layers that ``build`` creates, which compute ``tops`` from ``bottoms``."""
        old = anchor.spec
        placeholders = {blob: self._create_placeholder(blob) for blob in bottoms}
        inputs = [placeholders[blob] for blob in bottoms]
        outputs = self._call_builder(old, inputs, len(tops) or 1)
        names = self._blob_names
        names.update(zip(inputs, bottoms, strict=True))
        results: dict[Top, str] = {}
        for top, blob in zip(outputs, tops or [self._make_name(f"{old.name}/top")], strict=True):
            if top is not placeholders.get(blob):
                # Only a layer can give a blob a second name.
                is_named = top in results or self._is_defined(top.fn)
                results[top._add_layer("Split") if is_named else top] = blob
        calls = sort_upstream_calls(results)
        new_calls = [call for call in calls if not self._is_defined(call)]
        for top in (top for call in new_calls for top in call.inputs if top not in names):
            if self._is_defined(top.fn):
                names[top] = self._get_existing_blob(top)
        is_in_place = (
            len(new_calls) == 1
            and len(new_calls[0].inputs) == len(inputs) == 1
            and (new_calls[0].in_place or new_calls[0].type_name in _IN_PLACE_TYPES)
        )
        for top, blob in results.items():
            names[top] = blob
            if blob in bottoms and not (is_in_place and set(top.fn.inputs) == set(inputs)):
                readers = [t for call in new_calls for t in call.inputs if t not in results]
                readers = [t for t in readers if names.get(t) == blob]
                before, names[top] = self._split_blob(blob, old)
                names.update(dict.fromkeys(readers, before))

        same_type_calls = [call for call in new_calls if call.type_name == old.type]
        heirs = (same_type_calls if len(same_type_calls) == 1 else new_calls)[-1:]
        wirings = dict(zip(calls, assign_names(calls, {}), strict=True))
        loss_weights = assign_loss_weights(new_calls)
        for call_index, call in enumerate(new_calls):
            name = wirings[call].name
            if is_replacement and call in heirs and call.declared_name in ("", old.name):
                name = old.name
            elif call.declared_name and name not in self._used_names:
                self._used_names.add(name)
            else:
                name = self._make_name(f"{old.name}/{name}")
            for top in (top for top in call.tops if top not in names):
                is_first = top.n == 0 and name != old.name
                names[top] = name if is_first else self._make_name(f"{name}/top{top.n}")
            spec = set_implied_loss_weight(get_call_spec(call, name), loss_weights.get(call, ()))
            has_old_tops = is_replacement and set(call.tops) == set(outputs)
            has_own_weight = spec.loss_weight and not spec.has_implied_loss_weight
            weighted = old if has_old_tops and old.loss_weight and not has_own_weight else spec
            spec = dataclasses.replace(
                spec,
                name=name,
                bottom=(*(names[top] for top in call.inputs), *spec.bottom),
                top=tuple(names[top] for top in call.tops),
                include=old.include,
                exclude=old.exclude,
                loss_weight=weighted.loss_weight,
                has_implied_loss_weight=weighted.has_implied_loss_weight,
            )
            addition = Addition(old, call_index, call, is_replacement)
            entry = _Entry(spec, call.layer, anchor.is_active, addition=addition)
            self._append_entry(entry, call.values)

    def _is_defined(self, call: Function) -> bool:
        """Whether the definition has the call's layer already."""
        is_own_node = call.node is not None and self._nodes.get(id(call.node.spec)) is call.node
        return is_own_node or any(top in self._blob_names for top in call.tops[:1])

    def _get_existing_blob(self, top: Top) -> str:
        """The name of a blob that ``Net.top`` returned, if it is readable at this layer."""
        assert top.fn.node is not None
        blob = top.fn.node.tops[top.n]
        if blob not in self._values or any(
            blob in e.spec.top for e in self._pending if e.is_active
        ):
            raise NetError(f'the blob "{blob}" is computed later, or is overwritten in place')
        return blob

    def _split_blob(self, blob: str, anchor: LayerParameter) -> tuple[str, str]:
        """Give separate names to a blob's values before and after an in-place write.

        The later value keeps the name, as in ``Net.shapes``, unless that would rename an input.
        """
        writer = next(entry.spec for entry in self._entries if blob in entry.spec.top)
        if writer.bottom:
            before, after = self._make_name(f"{anchor.name}/input"), blob
            _rename_blob(self._entries, blob, before)
            self._values[before] = self._values.get(blob) or Unknown("it is in another phase")
        else:
            before, after = blob, self._make_name(f"{anchor.name}/output")
            _rename_blob(self._pending, blob, after)
        rules = anchor.include, anchor.exclude
        if any(rules) and rules != (writer.include, writer.exclude):
            # The phases that exclude the new layers still need the blob under its later name.
            bypass = LayerParameter(
                name=self._make_name(f"{anchor.name}/bypass"),
                type="Split",
                bottom=(before,),
                top=(after,),
                include=anchor.exclude,
                exclude=anchor.include,
            )
            self._entries.append(_Entry(bypass, is_active=False))
            self._values.setdefault(after, self._values.get(before) or Unknown("it is excluded"))
        return before, after
