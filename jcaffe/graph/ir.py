"""Defines the plan: a net as an immutable list of nodes, in single-assignment form.

An in-place layer only rebinds a name. The last value keeps the name, and an earlier one is called
``<blob>@<the layer that wrote it>``. `make_unique_name` keeps such names distinct.
"""

import dataclasses
import enum
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jcaffe.errors import SourceLocation
from jcaffe.registry import BoundLayer, Layer, flatten_blobs
from jcaffe.registry.trees import nest_blobs
from jcaffe.schema import LayerParameter

Shape = tuple[int, ...]
ParameterTree = dict[str, Any]  # By layer name: a dict of arrays, or any other pytree.


class Layout(enum.StrEnum):
    """The order of a 4-D blob's axes. Blobs of other ranks always have Caffe's order."""

    CHANNELS_FIRST = "NCHW"
    CHANNELS_LAST = "NHWC"


class Value(NamedTuple):
    """A blob's type when the net is fed float32 inputs of the shapes that it was built with."""

    shape: Shape
    dtype: np.dtype = np.dtype(np.float32)
    layout: Layout = Layout.CHANNELS_FIRST


class ParameterRef(NamedTuple):
    """A layer's reference to one array of ``params`` or ``state``.

    Attributes:
        name: The blob's name in this layer. In a nested pytree it is the path, as in ``mlp/0/w``.
        kind: "param" is in ``params``. "state" and "carry" are in ``state``, and a carry is omitted
            from weights files.
        shape: The shape that this layer uses.
        owner: The names of the layer and the blob under which the array is stored.
        lr_mult: The multiplier of the learning rate.
        decay_mult: The multiplier of the weight decay.
        is_alias: Whether this refers to a shared array that an earlier reference owns.
        dtype: The dtype of integer or boolean state. None for floats, which have the net's dtype.
    """

    name: str
    kind: Literal["param", "state", "carry"]
    shape: Shape
    owner: tuple[str, str]
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    is_alias: bool = False
    dtype: np.dtype | None = None

    def read(self, params: ParameterTree, state: ParameterTree) -> jax.Array:
        """The array, in the shape in which its owner stores it."""
        layer, blob = self.owner
        tree, tree_name = (params, "params") if self.kind == "param" else (state, "state")
        blobs = flatten_blobs(tree.get(layer))
        if blob not in blobs:
            raise ValueError(
                f'{tree_name} has no ["{layer}"]["{blob}"]'
                + (f"; the arrays of that layer are {list(blobs)}" if blobs else "")
            )
        return blobs[blob]

    def read_reshaped(self, params: ParameterTree, state: ParameterTree) -> jax.Array:
        """The array in this layer's shape, which may differ under ``share_mode: PERMISSIVE``."""
        value = self.read(params, state)
        if self.kind == "carry" or value.shape == self.shape:  # A carry follows the batch size.
            return value
        if not self.is_alias or value.size != math.prod(self.shape):
            raise ValueError(f'"{self.name}" needs the shape {self.shape}, not {value.shape}')
        return value.reshape(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One layer of a plan. ``name`` is unique: a second layer with that name is ``name#2``."""

    name: str
    call: BoundLayer
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    parameter_refs: tuple[ParameterRef, ...] = ()
    loss_weights: tuple[float, ...] = ()
    no_gradient: frozenset[int] = frozenset()  # Bottoms with `propagate_down: false`.
    spec: LayerParameter = dataclasses.field(default_factory=LayerParameter)
    location: SourceLocation = dataclasses.field(default_factory=SourceLocation)

    @property
    def layer(self) -> Layer:
        return self.call.layer

    @property
    def cfg(self) -> Any:
        return self.call.cfg

    def derive_key(self, key: jax.Array) -> jax.Array:
        """The node's PRNG key. It depends on the name only, so pruning does not change it."""
        return jax.random.fold_in(key, zlib.crc32(self.name.encode()))

    @property
    def is_transpose(self) -> bool:
        """Whether the node converts between the two layouts."""
        return self.layer is TRANSPOSE

    @property
    def owned_refs(self) -> list[ParameterRef]:
        """The references whose arrays are stored under this layer."""
        return [ref for ref in self.parameter_refs if not ref.is_alias]

    @property
    def saved_refs(self) -> list[ParameterRef]:
        """The references that a weights file stores for this layer: all except the carries."""
        return [ref for ref in self.parameter_refs if ref.kind != "carry"]


def _move_axis(axes: tuple[int, int], params: Any, x: jax.Array) -> jax.Array:
    return jax.numpy.moveaxis(x, *axes)


TRANSPOSE = Layer(
    type="Transpose", forward=_move_axis, accepts_integers=True, mixed_axes=lambda cfg, x: (1, 2, 3)
)


def create_node(
    name: str,
    forward: Callable[..., Any],
    bottoms: tuple[str, ...],
    top: str,
    cfg: Any = None,
    **declared: Any,
) -> Node:
    """Create a node for a pass, with ``forward(cfg, params, xs) -> y`` under autodiff.

    ``declared`` holds further fields of its `Layer`.
    """
    return Node(
        name, BoundLayer(_create_unregistered_layer(forward, **declared), cfg), bottoms, (top,)
    )


@functools.cache
def _create_unregistered_layer(forward: Callable[..., Any], **declared: Any) -> Layer:
    return Layer(type=forward.__name__.lstrip("_"), forward=forward, bottoms=(0, None), **declared)


class _ShapeView(Mapping[str, Shape]):
    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = values

    def __getitem__(self, blob: str) -> Shape:
        return self._values[blob].shape

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The intermediate representation of a net.

    Attributes:
        nodes: The nodes, in execution order.
        values: The type of every blob.
        inputs: Maps each name that a caller feeds to its blob.
        outputs: The blobs that a call returns.
        force_backward: The definition's ``force_backward``.
        source: The path of the definition, for error messages.
    """

    nodes: tuple[Node, ...]
    values: Mapping[str, Value]
    inputs: Mapping[str, str]
    outputs: tuple[str, ...]
    force_backward: bool = False
    source: str = ""

    @functools.cached_property
    def shapes(self) -> Mapping[str, Shape]:
        """The shape of each of the `values`."""
        return _ShapeView(self.values)

    def replace_shapes(self, shapes: Mapping[str, Shape]) -> "Plan":
        """This plan, with other shapes for some of its blobs."""
        values = {blob: self.values[blob]._replace(shape=shape) for blob, shape in shapes.items()}
        return dataclasses.replace(self, values={**self.values, **values})

    @functools.cached_property
    def parameter_refs(self) -> tuple[ParameterRef, ...]:
        """One reference for each array of ``params`` and ``state``, in layer order."""
        return tuple(ref for node in self.nodes for ref in node.owned_refs)

    @functools.cached_property
    def saved_refs(self) -> tuple[ParameterRef, ...]:
        """`parameter_refs` without the carries, which is Caffe's list of learnable blobs."""
        return tuple(ref for node in self.nodes for ref in node.saved_refs if not ref.is_alias)

    @functools.cached_property
    def loss_weights(self) -> dict[str, float]:
        """The nonzero loss weights, by blob."""
        pairs = (zip(node.tops, node.loss_weights, strict=False) for node in self.nodes)
        return {top: weight for weighted in pairs for top, weight in weighted if weight}

    @functools.cached_property
    def dtype_preserving_blobs(self) -> frozenset[str]:
        """The blobs that some layer receives as integers or booleans, if they are fed so."""
        return frozenset(
            bottom
            for node in self.nodes
            if node.layer.labels or node.layer.accepts_integers
            for index, bottom in enumerate(node.bottoms)
            if node.call.keeps_dtype(index, self.get_abstract_bottoms(node))
        )

    @functools.cached_property
    def float_function_inputs(self) -> frozenset[str]:
        """The inputs that a layer receives as floats, but would as integers if declared so."""
        nodes = (node for node in self.nodes if node.layer.accepts_integers == "declared")
        bottoms = {b for node in nodes for b in node.bottoms if self.values[b].dtype.kind == "f"}
        return frozenset(bottoms.intersection(self.inputs.values()))

    def build_trees(
        self, values: Mapping[tuple[str, str], Any]
    ) -> tuple[ParameterTree, ParameterTree]:
        """``params`` and ``state``, in the structure that each layer's ``init`` returned.

        ``values`` has the leaves, by `ParameterRef.owner`. A leaf that it lacks, or that another
        layer owns, is None. An entry of a layer's dict is omitted if all its leaves are.
        """
        params: ParameterTree = {}
        state: ParameterTree = {}
        for node in self.nodes:
            refs = [ref for ref in node.owned_refs if ref.owner in values]
            for tree, structure in (
                (params, node.call.params_structure),
                (state, node.call.state_structure),
            ):
                selected = (ref for ref in refs if (ref.kind == "param") == (tree is params))
                if blobs := {ref.name: values[ref.owner] for ref in selected}:
                    nested = nest_blobs(structure, blobs)
                    if structure and len(blobs) < structure.num_leaves and type(nested) is dict:
                        nested = {k: entry for k, entry in nested.items() if jax.tree.leaves(entry)}
                    tree[node.name] = nested
        return params, state

    def get_abstract_bottoms(self, node: Node) -> tuple[Any, ...]:
        """A `jax.ShapeDtypeStruct` for each of the node's bottoms, at the build-time shapes."""
        values = (self.values[name] for name in node.bottoms)
        return tuple(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)
