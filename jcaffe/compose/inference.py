"""Infers the number and the types of one layer's tops, before there is a net."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jcaffe import registry
from jcaffe.compose.fields import list_default_variants
from jcaffe.compose.python_values import FunctionValue, call_function
from jcaffe.errors import Error, JcaffeWarning, NetError, SourceLocation
from jcaffe.graph import Plan, Shape
from jcaffe.graph.builder import build_plan
from jcaffe.graph.ir import Value
from jcaffe.graph.names import make_unique_name
from jcaffe.graph.shape_inference import MAX_CACHED_SHAPES
from jcaffe.layers.input import InputParameter
from jcaffe.registry import Catalog, Layer, get_keywords
from jcaffe.registry.evidence import StoredEvidence
from jcaffe.schema import BlobShape, LayerParameter, NetParameter, NetState

# A hook that names one of these depends on the net's options or on its other layers.
_NET_KEYWORDS = frozenset({"root", "layers", "cache"})


class Unknown(NamedTuple):
    """The type of a top that only the complete net determines."""

    reason: str


class Bottom(NamedTuple):
    """A bottom's name, for error messages, and its type."""

    name: str
    value: Value | Unknown


def count_tops(spec: LayerParameter, bottoms: Sequence[Bottom]) -> int:
    """Return the number of tops that the definition implies, or else the layer's minimum."""
    if spec.top:
        return len(spec.top)
    values = [bottom.value for bottom in bottoms]
    if isinstance(spec.python_value, FunctionValue) and not _find_unknown(values):
        xs: Any = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in values if isinstance(v, Value)]
        return len(jax.eval_shape(functools.partial(call_function, spec.python_value, {}), xs))
    layer = list_default_variants(spec.type)[-1]
    settings = {name: value for block in spec.blocks for name, value in vars(block).items()}
    if layer.pairwise:
        return max(len(bottoms), 1)
    if isinstance(layer.tops, int):
        return layer.tops
    if layer.type == "Slice":
        return len(settings.get("slice_point", ())) + 1
    if layer.type == "Filter":
        return max(len(bottoms) - 1, 1)
    if layer.type in ("Input", "DummyData"):
        return max(1, *(len(settings.get(name, ())) for name in ("shape", "num", "data_filler")))
    if settings.get("expose_hidden"):
        return 1 + len(layer.carry)
    return max(layer.tops[0], 1)


def _find_unknown(values: Sequence[Value | Unknown]) -> Unknown | None:
    return next((value for value in values if isinstance(value, Unknown)), None)


def infer_tops(
    spec: LayerParameter, bottoms: Sequence[Bottom], top_count: int, layer: Layer | None = None
) -> list[Value | Unknown]:
    """Infer the types of a layer's tops.

    Args:
        spec: The definition. Its ``bottom`` lists only the blobs that are not in ``bottoms``.
        bottoms: The layer's bottoms.
        top_count: The number of tops.
        layer: The implementation, if it is not to be looked up by type.

    Returns:
        The type of each top.

    Raises:
        NetError: If the layer is invalid in any net that could contain it.
    """
    subject = f'"{spec.name}" ({spec.type})' if spec.name else spec.type
    unknown = _find_unknown([bottom.value for bottom in bottoms])
    if spec.bottom:
        unknown = Unknown(f"{subject} names a bottom in its bottom field")
    if unknown:
        return [unknown] * top_count
    layer = spec.python_value.layer if spec.python_value else layer
    variants = [layer] if layer else registry.list_variants(spec.type)
    try:
        results = _infer_with_cache(spec, bottoms, top_count, tuple(variants), layer)
    except (Error, ImportError) as error:
        if not any(map(_depends_on_net, variants)):
            raise
        return [Unknown(f"{subject} cannot be set up outside a net: {error}")] * top_count
    if len(results) > 1:
        return [Unknown(f"the engines of {subject} differ in their shapes")] * top_count
    return list(next(iter(results)))


def infer_state_flags(spec: LayerParameter, bottoms: Sequence[Bottom]) -> tuple[bool, ...] | None:
    """Return whether each stored blob of a layer is state, or None if a bottom is unknown."""
    if _find_unknown([bottom.value for bottom in bottoms]):
        return None
    definition = _create_single_layer_net(spec, bottoms, len(spec.top))
    node = _build_plan(definition, False, None, Catalog()).nodes[-1]
    return tuple(ref.kind == "state" for ref in node.saved_refs)


def _depends_on_net(layer: Layer) -> bool:
    if layer.data and layer.shapes is None:  # `shapes=` makes its source optional.
        return True
    hooks = (hook for hook in (layer.setup, layer.shapes) if hook)
    return any(get_keywords(hook) & _NET_KEYWORDS for hook in hooks)


def _infer_with_cache(
    spec: LayerParameter,
    bottoms: Sequence[Bottom],
    top_count: int,
    variants: tuple[Layer, ...],
    pinned: Layer | None,
) -> set[tuple[Value, ...]]:
    """Deep nets repeat their layers. A user's layer is not cached, since its code can change."""
    is_built_in = all(variant.is_builtin for variant in variants)
    if is_built_in and bottoms and not spec.blobs and not any(map(_depends_on_net, variants)):
        # After an error, or for an unhashable setting, the call below uses the real names.
        with contextlib.suppress(Error, TypeError):
            anonymous_spec = dataclasses.replace(spec, name="", top=())
            anonymous_bottoms = tuple(Bottom("x", bottom.value) for bottom in bottoms)
            return _infer_memoized(anonymous_spec, anonymous_bottoms, top_count, variants, pinned)
    return _infer_for_each_engine(spec, bottoms, top_count, variants, pinned)


def _infer_for_each_engine(
    spec: LayerParameter,
    bottoms: Sequence[Bottom],
    top_count: int,
    variants: Sequence[Layer],
    pinned: Layer | None,
) -> set[tuple[Value, ...]]:
    """The distinct results of the engines that accept the layer, since the net selects one."""
    engines = [None] if pinned else dict.fromkeys([None, *(v.engine for v in variants)])
    definition = _create_single_layer_net(spec, bottoms, top_count)
    catalog, spec = Catalog(), definition.layer[-1]
    if pinned:
        catalog.pin_layer(spec, pinned)
    results, errors = set(), []
    for train in (False, True):  # A layer may be valid in one mode only.
        for engine in engines:
            try:
                plan = _build_plan(definition, train, engine, catalog)
            except Error as error:
                errors.append(error)
                continue
            results.add(values := tuple(plan.values[top] for top in spec.top))
            if values == tuple(bottom.value for bottom in bottoms[:1]):
                break  # If one engine preserves the shape, as a normalization does, all do.
        if results:
            return results
    location = SourceLocation(layer=spec.name, type=spec.type)
    raise NetError(str(errors[0]).removeprefix(f"{location}: "))


_infer_memoized = functools.lru_cache(MAX_CACHED_SHAPES)(_infer_for_each_engine)


def _build_plan(definition: NetParameter, train: bool, engine: Any, catalog: Catalog) -> Plan:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JcaffeWarning)  # The complete net issues them.
        return build_plan(
            definition,
            NetState(phase="TRAIN" if train else "TEST"),
            train=train,
            root=Path.cwd(),
            shapes={},
            engines={definition.layer[-1].name: engine} if engine else {},
            catalog=catalog,
            stored=StoredEvidence(),
        )


def _create_single_layer_net(
    spec: LayerParameter, bottoms: Sequence[Bottom], top_count: int
) -> NetParameter:
    name = spec.name or spec.type
    sources: dict[str, LayerParameter] = {}
    for index, (blob, value) in enumerate(bottoms):
        assert isinstance(value, Value)
        if blob in sources or blob == name:
            blob = make_unique_name(f"{blob} (bottom {index})", sources)
        sources[blob] = create_input_spec(blob, (blob,), [value.shape], value.dtype.name)
    tops = spec.top or [f"{name}_{n}" if n else name for n in range(top_count)]
    spec = dataclasses.replace(
        spec,
        name=name,
        bottom=tuple(sources),
        top=tuple(make_unique_name(top, sources) for top in tops),
        include=(),
        exclude=(),
    )
    return NetParameter(layer=(*sources.values(), spec), source="")


def create_input_spec(
    name: str, tops: tuple[str, ...], shapes: Sequence[Shape], dtype: str
) -> LayerParameter:
    """Return the definition of an Input layer with one of ``shapes`` for each of ``tops``."""
    block = InputParameter(shape=tuple(BlobShape(dim=shape) for shape in shapes))
    return LayerParameter(name=name, type="Input", top=tops, blocks=(block,), top_dtype=dtype)
