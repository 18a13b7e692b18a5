"""Builds a plan from a net's definition, and validates each layer."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jcaffe import registry
from jcaffe.errors import (
    NetError,
    SourceLocation,
    add_error_location,
    emit_warning,
    format_suggestions,
)
from jcaffe.graph import shape_inference
from jcaffe.graph.coordinate_maps import BlobAligner
from jcaffe.graph.ir import Node, Plan, Shape, Value
from jcaffe.graph.names import make_unique_name
from jcaffe.graph.parameter_sharing import ParameterSharing
from jcaffe.graph.phase_rules import is_layer_included
from jcaffe.graph.type_inference import LayerTypes, infer_types
from jcaffe.registry import BoundLayer, Catalog, Evidence, Layer, invoke_hook
from jcaffe.registry.contract import Count
from jcaffe.registry.evidence import NetEvidence, StoredEvidence
from jcaffe.registry.signatures import check_signatures
from jcaffe.schema import LayerParameter, NetParameter, NetState, get_block_name
from jcaffe.schema.limits import check_shape

AUTOMATIC_TOP_NAME = "(automatic)"  # Caffe's name for the omitted top of a loss layer.


def build_plan(
    net: NetParameter,
    state: NetState,
    *,
    train: bool | None,
    root: Path,
    shapes: Mapping[str, Shape],
    engines: Mapping[str, str],
    catalog: Catalog,
    stored: StoredEvidence,
    configs: Mapping[str, Any] | None = None,
) -> Plan:
    """Build the plan of the layers that ``state`` includes.

    Args:
        net: The definition.
        state: The phase, level and stages.
        train: Whether layers run in training mode. None follows the phase.
        root: The directory against which relative paths are resolved.
        shapes: Shapes that override the declared ones, by input name.
        engines: Engine names, by layer name or by type. Any other layer selects its engine from
            ``net`` and ``stored``.
        catalog: The registered layers.
        stored: The layers of the weights file, as evidence for engine selection.
        configs: The ``cfg`` of each node that is not to be set up again, by node name.

    Returns:
        The plan, before any pass.

    Raises:
        NetError: If the definition is invalid.
    """
    included = []
    for spec in net.layer:
        location = SourceLocation(net.source, spec.line, spec.name, spec.type)
        with add_error_location(location):
            if is_layer_included(spec, state):
                included.append((spec, location))
    if not included:
        raise NetError(f"{net.source}: the net has no layers in the {state.phase} phase")
    valid_names = {name for spec in net.layer for name in (spec.name, spec.type)}
    for name in engines.keys() - valid_names - set(registry.list_types()):
        hint = format_suggestions(name, valid_names)
        raise NetError(f'{net.source}: engines names "{name}", which is not a layer or type.{hint}')
    builder = _Builder(
        state.phase == "TRAIN" if train is None else train,
        root,
        shapes,
        engines,
        [spec for spec, _ in included],
        catalog,
        NetEvidence(net.layer, str(state.phase), stored),
        configs or {},
    )
    for spec, location in included:
        with add_error_location(location):
            builder.add_layer(spec, location)
    for name in shapes.keys() - builder.inputs.keys():
        hint = (
            format_suggestions(name, builder.inputs)
            or f" The inputs are {', '.join(builder.inputs)}."
        )
        raise NetError(f'{net.source}: a shape is given for "{name}", which is not an input.{hint}')
    outputs = tuple(sorted(builder.unconsumed, key=str.encode))
    nodes = builder.sharing.resolve_shared_multipliers(builder.nodes.values())
    return Plan(nodes, builder.values, builder.inputs, outputs, net.force_backward, net.source)


class _Builder:
    def __init__(
        self,
        train: bool,
        root: Path,
        input_shapes: Mapping[str, Shape],
        engines: Mapping[str, str],
        specs: list[LayerParameter],
        catalog: Catalog,
        evidence: NetEvidence,
        configs: Mapping[str, Any],
    ) -> None:
        self.train, self.root, self.input_shapes, self.engines = train, root, input_shapes, engines
        self._specs, self._catalog, self._evidence = specs, catalog, evidence
        self._configs = configs
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Value] = {}
        self.inputs: dict[str, str] = {}
        self.unconsumed: set[str] = set()
        self.sharing = ParameterSharing()
        self._aligner = BlobAligner(self.values)
        self._heuristic_aligner = BlobAligner(self.values, is_heuristic=True)
        self._latest_versions: dict[str, str] = {}
        self._remaining_writes = collections.Counter(top for spec in specs for top in spec.top)
        self._declared_blobs = {top for spec in specs for top in spec.top}
        self._declared_layers = {spec.name for spec in specs}
        self._duplicate_counts: collections.Counter[str] = collections.Counter()
        self._type_cache: dict[Any, LayerTypes] = {}

    def add_layer(self, spec: LayerParameter, location: SourceLocation) -> None:
        layer = self._resolve_layer(spec)
        if not layer.is_builtin:
            check_signatures(layer)
        name = self._make_node_name(spec)
        bottoms = self._resolve_bottoms(spec)
        tops = self._define_tops(spec, name)
        if layer.loss and not tops:
            tops = (self._make_version_name(AUTOMATIC_TOP_NAME, name),)
        xs = tuple(jax.ShapeDtypeStruct(self.values[bottom].shape, "float32") for bottom in bottoms)
        _check_counts(layer, spec, xs, len(tops))

        train = spec.phase == "TRAIN" if spec.phase else self.train
        call = BoundLayer(layer, _get_config(layer, spec, location), train, len(tops))
        try:
            if name in self._configs:
                call = call._replace(cfg=self._configs[name])
            else:
                call = self._run_setup(call, spec, location, bottoms, xs)
            call, blob_types, top_values = self._infer_types(call, spec, bottoms)
        except (ValueError, TypeError) as error:
            if not xs or isinstance(error, NetError):
                raise
            message = str(error).rstrip(".")
            bottom_shapes = ", ".join(
                f'"{b}" {x.shape}' for b, x in zip(spec.bottom, xs, strict=True)
            )
            if xs[0].shape == () and bottoms[0] in self.inputs.values():
                bottom_shapes += ". Give that input a shape in the file, or with shapes= or --shape"
            raise NetError(
                f"{message}{' It' if message[-1:] == '?' else '; it'} reads {bottom_shapes}"
            ) from error
        for shape in [blob.shape for blob in blob_types.values()] + [y.shape for y in top_values]:
            check_shape(shape)
        _reject_nan_settings(layer, spec)

        self.values.update(zip(tops, top_values, strict=True))
        if layer.data:
            self.inputs.update(zip(spec.top, tops, strict=True))
        default_weights = (float(layer.loss), *[0.0] * len(tops))[: len(tops)]
        self.nodes[name] = Node(
            name,
            call,
            bottoms,
            tops,
            self.sharing.create_refs(
                name, _clear_fixed_multipliers(layer, spec, location), blob_types
            ),
            (*spec.loss_weight, *default_weights[len(spec.loss_weight) :]),
            frozenset(i for i, down in enumerate(spec.propagate_down) if not down),
            spec,
            location,
        )
        self._aligner.add_node(self.nodes[name])
        self._heuristic_aligner.add_node(self.nodes[name])

    def _resolve_layer(self, spec: LayerParameter) -> Layer:
        if not spec.type:
            raise ValueError(spec.parse_error or "type is missing")
        engine = self.engines.get(spec.name, self.engines.get(spec.type))
        pinned = None if engine else self._catalog.get_pinned(spec)
        layer = pinned or self._catalog.get_layer(spec, engine)
        if spec.parse_error:
            raise ValueError(spec.parse_error)
        if engine or pinned or layer.select_engine is None:
            return layer
        bottoms = self._resolve_bottoms(spec)
        evidence = Evidence(
            spec,
            self._evidence,
            tuple(self.values[bottom].shape for bottom in bottoms),
            lambda: self._heuristic_aligner.compute_offsets(bottoms),
        )
        return self._catalog.get_layer(spec, layer.select_engine(evidence))

    def _make_node_name(self, spec: LayerParameter) -> str:
        """The node's name. A generated name is never one that another layer declares."""
        unique = name = spec.name or spec.type
        while unique in self.nodes or (unique != spec.name and unique in self._declared_layers):
            self._duplicate_counts[name] += 1
            unique = f"{name}#{self._duplicate_counts[name] + 1}"
        return unique

    def _make_version_name(self, blob: str, writer: str) -> str:
        return make_unique_name(f"{blob}@{writer}", self._declared_blobs, self.values)

    def _resolve_bottoms(self, spec: LayerParameter) -> tuple[str, ...]:
        for bottom in spec.bottom:
            if bottom not in self._latest_versions:
                hint = format_suggestions(bottom, self._latest_versions)
                raise ValueError(f'bottom "{bottom}" is not a top of an earlier layer.{hint}')
        self.unconsumed.difference_update(spec.bottom)
        return tuple(self._latest_versions[bottom] for bottom in spec.bottom)

    def _define_tops(self, spec: LayerParameter, name: str) -> tuple[str, ...]:
        for i, top in enumerate(spec.top):
            in_place = spec.bottom[i : i + 1] == (top,) and top not in spec.top[:i]
            if top in self._latest_versions and not in_place:
                raise ValueError(
                    f'top "{top}" is already written. Rename it, or make it bottom {i} as well '
                    "to compute in place"
                )
            self._remaining_writes[top] -= 1
            self._latest_versions[top] = (
                self._make_version_name(top, name) if self._remaining_writes[top] else top
            )
        self.unconsumed.update(spec.top)
        return tuple(self._latest_versions[top] for top in spec.top)

    def _run_setup(
        self,
        call: BoundLayer,
        spec: LayerParameter,
        location: SourceLocation,
        bottoms: tuple[str, ...],
        xs: Any,
    ) -> BoundLayer:
        if call.layer.setup is None:
            return call
        arguments = {
            "spec": spec,
            "root": self.root,
            "warn": lambda text: emit_warning(f"{location}: {text}"),
        }
        arguments |= {
            "layers": self._specs,
            "align": lambda: self._aligner.compute_offsets(bottoms),
        }
        arguments |= {"cache": self._catalog.setup_cache}
        cfg = invoke_hook(
            call.layer.setup, call.cfg, call.layer.pack_bottoms(xs), **arguments, **call.keywords
        )
        return call if cfg is None else call._replace(cfg=cfg)

    def _infer_types(
        self, call: BoundLayer, spec: LayerParameter, bottoms: tuple[str, ...]
    ) -> LayerTypes:
        if call.layer.data:
            shapes = shape_inference.infer_data_shapes(call, spec.top, self.input_shapes, self.root)
            dtype = np.dtype(spec.top_dtype)
            return LayerTypes(call, {}, tuple(Value(shape, dtype) for shape in shapes))
        values = (self.values[bottom] for bottom in bottoms)
        xs = tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)
        # Deep nets repeat layers, and tracing dominates the build time.
        signature = (call.signature, xs)
        if signature not in self._type_cache:
            self._type_cache[signature] = infer_types(call, xs)
        types = self._type_cache[signature]
        return types._replace(call=types.call._replace(cfg=call.cfg))


def _get_config(layer: Layer, spec: LayerParameter, location: SourceLocation) -> Any:
    used_blocks = {get_block_name(cls) for cls in layer.blocks}
    for block in spec.blocks:
        if get_block_name(type(block)) not in used_blocks:
            emit_warning(
                f"{location}: {get_block_name(type(block))} has no effect on a {layer.type} layer"
            )
    blocks = tuple(spec.get_block(cls) for cls in layer.blocks)
    return blocks if isinstance(layer.config, tuple) else blocks[0] if blocks else None


def _clear_fixed_multipliers(
    layer: Layer, spec: LayerParameter, location: SourceLocation
) -> LayerParameter:
    """``spec`` without the ``lr_mult`` and ``decay_mult`` that the layer's fork overrides."""
    if not layer.fixed_multipliers:
        return spec
    for name, param in zip(layer.order or layer.params, spec.param, strict=False):
        if layer.get_blob_kind(name) == "param" and {param.lr_mult, param.decay_mult} - {None, 1}:
            emit_warning(
                f'{location}: as in its fork, lr_mult and decay_mult of "{name}" are always 1'
            )
    params = (dataclasses.replace(param, lr_mult=None, decay_mult=None) for param in spec.param)
    return dataclasses.replace(spec, param=tuple(params))


def _reject_nan_settings(layer: Layer, spec: LayerParameter) -> None:
    """Reject NaN in a built-in layer's settings. A user's layer may give NaN a meaning."""
    for block in spec.blocks:
        if type(block) in layer.blocks and type(block).__module__.startswith("jcaffe.layers."):
            for name, value in vars(block).items():
                values = value if isinstance(value, tuple) else (value,)
                if any(isinstance(item, float) and math.isnan(item) for item in values):
                    raise ValueError(f"{name} must be a number, not nan")


def _check_counts(layer: Layer, spec: LayerParameter, xs: Any, num_tops: int) -> None:
    if layer.pairwise:
        _check_count("bottom", len(xs), (1, None))
        _check_count("top", num_tops, len(xs))
        if len({x.shape for x in xs}) > 1:
            raise ValueError(f"every bottom must have one shape, not {[x.shape for x in xs]}")
    else:
        _check_count("bottom", len(xs), layer.bottoms)
        _check_count("top", num_tops, layer.tops)
    # A loss layer may omit loss_weight for the tops after its first.
    if len(spec.loss_weight) not in (0, num_tops, int(layer.loss)):
        raise ValueError(f"loss_weight is given {len(spec.loss_weight)} times, for {num_tops} tops")
    if len(spec.propagate_down) not in (0, len(xs)):
        flag_count = len(spec.propagate_down)
        raise ValueError(f"propagate_down is given {flag_count} times, for {len(xs)} bottoms")


def _check_count(field: str, actual: int, count: Count) -> None:
    low, high = (count, count) if isinstance(count, int) else count
    if actual < low or (high is not None and actual > high):
        allowed = low if low == high else f"at least {low}" if high is None else f"{low} to {high}"
        raise ValueError(
            f"takes {allowed} {field}{'' if (high or low) == 1 else 's'}, not {actual}"
        )
