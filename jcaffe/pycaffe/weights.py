"""Synchronizes a net's mutable parameter blobs with its ``params`` and ``state`` trees."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jcaffe.errors import WeightsError
from jcaffe.graph import ParameterTree, Plan
from jcaffe.graph.ir import Node, ParameterRef
from jcaffe.graph.weights import flatten_by_owner
from jcaffe.layers.python import Blob, BlobVec, Instance
from jcaffe.pycaffe import settings

Owner = tuple[str, str]


class Weights:
    """``layers`` maps node names to blobs. ``owners`` contains each shared blob once."""

    _trees: tuple[ParameterTree, ParameterTree]
    _values: list[jax.Array]  # Their leaves, in the order of `_slots`.

    def __init__(self, plan: Plan, params: ParameterTree, state: ParameterTree) -> None:
        self._plan, self._nodes = plan, plan.nodes
        self.layers: dict[str, BlobVec] = {}
        self.owners: dict[Owner, Blob] = {}
        for node in plan.nodes:
            if isinstance(node.cfg, Instance):
                self.layers[node.name] = node.cfg.layer.blobs
            else:
                self.layers[node.name] = BlobVec(Blob(ref.shape) for ref in node.saved_refs)
            for ref, blob in self._pair_slots_with_blobs(node):
                if ref.dtype is not None:
                    blob.values.dtype = ref.dtype
                owner = self.owners.setdefault(ref.owner, blob)
                blob.values, blob.gradients = owner.values, owner.gradients
        self._slots = [(s, self.owners[s.owner]) for s in plan.saved_refs]
        self.learned = {ref.owner: blob for ref, blob in self._slots if ref.kind == "param"}
        self._device = settings.resolve_device()
        self.set_trees(params, state)

    def _pair_slots_with_blobs(self, node: Node) -> list[tuple[ParameterRef, Blob]]:
        return list(zip(node.saved_refs, self.layers[node.name], strict=True))

    def get_trees(self) -> tuple[ParameterTree, ParameterTree]:
        """Return ``params`` and ``state``, which are identical objects until a blob changes."""
        if settings.resolve_device() != self._device:
            self._device = settings.resolve_device()
            for blob in self.owners.values():
                blob.values.write(np.asarray(blob.values.read(blob.shape)))
        values = [
            blob.values.read_device_array(blob.shape)
            if (cached := blob.values.cached_array) is None
            else cached
            for _, blob in self._slots
        ]
        if not all(map(operator.is_, values, self._values)):
            leaves = flatten_by_owner(*self._trees)  # It includes the carries, which have no blobs.
            leaves.update(zip((ref.owner for ref, _ in self._slots), values, strict=True))
            params, state = self._plan.build_trees(leaves)
            # A solver's state also has the private blobs of its test nets.
            self._trees, self._values = (params, self._trees[1] | state), values
        return self._trees

    def set_trees(self, params: ParameterTree, state: ParameterTree) -> None:
        """Replace the weights with ``params`` and ``state``."""
        self._trees = params, state
        self._values = [ref.read(params, state) for ref, _ in self._slots]
        for (_, blob), value in zip(self._slots, self._values, strict=True):
            if value is not blob.values.cached_array:
                blob.values.write_device_array(value)

    def overwrite(self, values: Mapping[Owner, np.ndarray]) -> None:
        """Copy ``values`` into the existing blobs."""
        for owner, value in values.items():
            blob = self.owners[owner]
            blob.values.write(value.astype(blob.values.dtype, copy=False).reshape(blob.shape))

    def share_with(self, other: "Weights") -> None:
        """Share memory with the layers of ``other`` that have matching names."""
        other_layers: dict[str, list[BlobVec]] = {}
        for node in other._nodes:
            if other.layers[node.name]:
                other_layers.setdefault(node.spec.name, []).append(other.layers[node.name])
        shared: dict[Owner, Blob] = {}
        for node in self._nodes:
            if self.layers[node.name] and other_layers.get(node.spec.name):
                blobs = other_layers[node.spec.name].pop(0)
                expected, actual = ([b.shape for b in v] for v in (self.layers[node.name], blobs))
                if expected != actual:
                    raise WeightsError(
                        f"{node.location}: its blobs have the shapes {expected}, but the layer "
                        f"with the same name in the other net has {actual}"
                    )
                shared.update(zip((ref.owner for ref in node.saved_refs), blobs, strict=True))
        for node in self._nodes:
            for ref, blob in self._pair_slots_with_blobs(node):
                blob.values = shared.get(ref.owner, blob).values

    def read_diffs(self) -> ParameterTree:
        """Return the parameters' diffs, in a tree with the structure of ``params``."""
        diffs = {owner: blob.gradients.read(blob.shape) for owner, blob in self.learned.items()}
        return self._plan.build_trees(diffs)[0]

    def add_diffs(self, grads: Mapping[Owner, jax.Array]) -> None:
        """Add gradients to the parameters' diffs."""
        blobs = {owner: self.owners[owner] for owner in grads}
        previous_diffs = {
            o: b.gradients.read(b.shape) for o, b in blobs.items() if not b.gradients.is_untouched
        }
        sums = (
            _add_trees(previous_diffs, {owner: grads[owner] for owner in previous_diffs})
            if previous_diffs
            else {}
        )
        for owner, blob in blobs.items():
            blob.gradients.write(sums.get(owner, grads[owner]))

    def clear_diffs(self) -> None:
        """Set every diff to zero."""
        for blob in self.owners.values():
            blob.gradients.clear()


@jax.jit
def _add_trees(a: Any, b: Any) -> Any:
    return jax.tree.map(operator.add, a, b)
