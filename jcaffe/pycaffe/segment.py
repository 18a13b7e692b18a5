"""A sequence of layers whose forward and backward passes each compile to one program."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe._utils.cached_jit import CachedJit
from jcaffe._utils.fork_guard import check_not_forked
from jcaffe.errors import NetError
from jcaffe.frontend import Runner
from jcaffe.graph import ParameterTree, Shape
from jcaffe.graph.ir import Node
from jcaffe.layers.python import Blob
from jcaffe.layers.python.memory import Memory
from jcaffe.net import Net
from jcaffe.passes.perturbations import add_perturbations, get_perturbation_name
from jcaffe.passes.prune import prune_plan
from jcaffe.pycaffe.blob_graph import VIEW_TYPES, BlobGraph
from jcaffe.pycaffe.buffer_reuse import REFERENCED_PARAMS
from jcaffe.pycaffe.lazy_results import LazyResults, select_eager_versions
from jcaffe.pycaffe.weights import Weights
from jcaffe.registry import as_blob, flatten_blobs, replace_blobs
from jcaffe.runtime.cache import ProgramCache
from jcaffe.runtime.compiler import compile_plan

Arrays = dict[str, Any]


class ForwardRecord:
    """The weights, inputs and key of a segment's forward pass, from which it can be repeated.

    ``key`` is an array, or a function that returns one.
    """

    def __init__(
        self,
        segment: "Segment",
        params: ParameterTree,
        state: ParameterTree,
        inputs: Arrays,
        key: Any,
    ) -> None:
        self.params, self.state, self.inputs = params, state, inputs
        self.get_key = get_key = key if callable(key) else lambda: key
        self._get_shape = segment.make_shape_getter({name: x.shape for name, x in inputs.items()})
        runner = segment.runner
        # The closure avoids `self`, so that reference counting frees the record's weights.
        self.results = LazyResults(
            lambda versions: runner(params, state, inputs, versions, get_key())[0],
            segment.versions,
            {},
        )
        REFERENCED_PARAMS[self.results] = params

    def get_value(self, version: str) -> Any:
        return self.inputs[version] if version in self.inputs else self.results[version]

    def get_shape(self, version: str) -> Shape:
        cached = self.results.cached.get(version)
        return self._get_shape(version) if cached is None else cached.shape


class Segment:
    """Consecutive layers, none of them a data or Python layer; or a single other host layer."""

    def __init__(
        self, net: Net, blob_graph: BlobGraph, weights: Weights, nodes: Sequence[Node]
    ) -> None:
        self.nodes, self._blob_graph, self._weights = tuple(nodes), blob_graph, weights
        self._is_on_host = nodes[0].layer.splits_program
        get_source, blobs = blob_graph.get_source_version, blob_graph.blobs
        tops = [top for node in nodes for top in node.tops]
        consumed = {bottom for node in nodes if node.tops for bottom in node.bottoms}
        bottoms = [bottom for node in nodes for bottom in node.bottoms]
        self._input_versions = sorted(set(bottoms).difference(tops))
        self._all_versions = [*self._input_versions, *tops]
        self._output_versions = [top for top in tops if top not in consumed]
        # A loss that a later layer consumes without a Split keeps its own loss weight.
        self._consumed_losses = {
            v: w for v, w in blob_graph.plan.loss_weights.items() if v in consumed
        }
        self.versions = {top for top in tops if top not in blob_graph.split_sources}
        self._required = self.versions.intersection(map(get_source, self._output_versions))
        self._top_blobs = [(blobs[top], get_source(top)) for top in tops]
        self._input_blobs = {get_source(entry): blobs[entry] for entry in self._input_versions}

        # Among versions that share memory, `data` exposes the last and `diff` the first.
        exposed: dict[Memory, str] = {}
        for node in nodes:
            for top in self.versions.intersection(node.tops):
                if node.layer.type not in VIEW_TYPES or blobs[top].values in exposed:
                    exposed[blobs[top].values] = top
        self._data_bindings = list(exposed.items())
        self._diff_bindings = list({blobs[b].gradients: b for b in reversed(bottoms)}.items())
        self._accessed: Collection[str] = ()
        self._accessed_diffs: Collection[str] = ()

        names = {node.name for node in nodes}
        unsplit_nodes = tuple(node for node in net.plan.nodes if node.name in names)
        inputs = {version: version for version in self._input_blobs}
        subplan = dataclasses.replace(
            net.plan, nodes=unsplit_nodes, inputs=inputs, outputs=tuple(sorted(self._required))
        )
        self.runner = Runner(net, subplan)
        self._gradient_programs = ProgramCache[Callable[..., Any]]()

    def make_shape_getter(self, input_shapes: dict[str, Shape]) -> Callable[[str], Shape]:
        """Return a function that lazily infers the shape of a version from ``input_shapes``."""
        runner, versions, declared_shapes = self.runner, self.versions, self.runner.plan.shapes
        if all(declared_shapes[version] == shape for version, shape in input_shapes.items()):
            return declared_shapes.__getitem__
        cached = dict(input_shapes)

        def get_shape(version: str) -> Shape:
            if version not in cached:
                cached.update(runner.infer_shapes(input_shapes, sorted(versions)))
            return cached[version]

        return get_shape

    def reshape(self) -> None:
        """Update the shapes of the tops from the shapes of the bottoms."""
        self._set_shapes(
            self.make_shape_getter({name: blob.shape for name, blob in self._input_blobs.items()})
        )

    def _set_shapes(self, get_shape: Callable[[str], Shape]) -> None:
        for blob, version in self._top_blobs:
            blob.dims = functools.partial(get_shape, version)

    def read_inputs(self) -> Arrays:
        """Return the current values of the segment's input blobs."""
        return {version: blob.read() for version, blob in self._input_blobs.items()}

    def forward(self, key: Any, requested: Collection[Blob]) -> ForwardRecord:
        """Compute the ``requested`` blobs and those that later layers may consume."""
        params, state = self._weights.get_trees()
        record = ForwardRecord(self, params, state, self.read_inputs(), key)
        versions = self._required | select_eager_versions(
            self._data_bindings, [blob.values for blob in requested], self._accessed
        )
        if versions or self._is_on_host:
            outputs = None if self._is_on_host else tuple(sorted(versions))
            record.results.cached, new_state = self.runner(
                params, state, record.inputs, outputs, key
            )
            if new_state is not state:
                self._weights.set_trees(params, new_state)
        self.publish_data(record)
        return record

    def publish_data(self, record: ForwardRecord) -> None:
        """Bind the shapes and data of the tops to ``record``."""
        self._set_shapes(record.get_shape)
        record.results.publish(self._data_bindings)
        self._accessed = record.results.accessed

    def read_seeds(self) -> Arrays:
        """Return the nonzero diffs of the segment's outputs, which seed the backward pass."""
        blobs = {version: self._blob_graph.blobs[version] for version in self._output_versions}
        diffs = {
            version: blob.gradients.read(blob.shape)
            for version, blob in blobs.items()
            if blob.gradients.fill or not blob.gradients.is_untouched
        }
        return {version: diff for version, diff in diffs.items() if np.asarray(diff).any()}

    def get_loss_seeds(self) -> Arrays | None:
        """Return the loss weights as seeds, or None if a script has written other output diffs."""
        seeds = {}
        for version in self._output_versions:
            blob = self._blob_graph.blobs[version]
            memory = blob.gradients
            if not memory.is_untouched and np.any(memory.read(blob.shape) != memory.fill):
                return None
            if memory.fill:
                seeds[version] = memory.fill
        return seeds

    def backward(self, record: ForwardRecord, requested: Collection[Blob]) -> None:
        """Backpropagate through ``record``, and accumulate into the parameters' diffs."""
        seeds = self.read_seeds()
        if not seeds and not self._consumed_losses:
            for memory, _ in self._diff_bindings:
                memory.clear()
            return
        compute_gradients = self._make_gradient_function(
            record, seeds, self._get_backward_inputs(record)
        )
        requested_versions = select_eager_versions(
            self._diff_bindings, [blob.gradients for blob in requested], self._accessed_diffs
        )
        requested_versions.update(self._blob_graph.computed.intersection(self._input_versions))
        grads, cached = compute_gradients(tuple(sorted(requested_versions)), True)
        self._weights.add_diffs(grads)
        self._publish_lazy_diffs(compute_gradients, cached)

    def publish_diffs(self, record: ForwardRecord, seeds: Arrays) -> None:
        """Bind the diffs of the bottoms to the backward pass of a solver step."""
        self._publish_lazy_diffs(self._make_gradient_function(record, seeds, record.inputs), {})

    def _publish_lazy_diffs(self, compute_gradients: Callable[..., Any], cached: Arrays) -> None:
        versions = [version for _, version in self._diff_bindings]
        results = LazyResults(
            lambda requested_versions: compute_gradients(requested_versions, False)[1],
            {*versions, *cached},
            cached,
        )
        results.publish(self._diff_bindings)
        self._accessed_diffs = results.accessed

    def _get_backward_inputs(self, record: ForwardRecord) -> Arrays:
        inputs = {version: record.get_value(version) for version in self._input_blobs}
        for node in self.nodes:
            for i, version in enumerate(map(self._blob_graph.get_source_version, node.bottoms)):
                # A script may write labels after the forward pass, and Caffe then reads those.
                if node.layer.is_label(i, len(node.bottoms)) and version in self._input_blobs:
                    blob = self._input_blobs[version]
                    if version in record.inputs and blob.shape == inputs[version].shape:
                        inputs[version] = blob.read()
        return inputs

    def _make_gradient_function(
        self, record: ForwardRecord, seeds: Arrays, inputs: Arrays
    ) -> Callable[..., Any]:
        get_source = self._blob_graph.get_source_version

        def compute_gradients(requested_versions: tuple[str, ...], include_params: bool) -> Any:
            for version, seed in seeds.items():
                if not np.isscalar(seed) and seed.shape != record.get_shape(get_source(version)):
                    raise NetError(
                        f'the diff of "{self._blob_graph.names[version]}" has the shape '
                        f"{seed.shape}, but the last forward pass produced "
                        f"{record.get_shape(get_source(version))}. Call forward() again"
                    )
            shapes = tuple(record.get_shape(get_source(version)) for version in self._all_versions)
            request = tuple(seeds), requested_versions, include_params, shapes
            run = self._gradient_programs.get_or_create(
                request, lambda: self._compile_gradient(*request)
            )
            check_not_forked()
            return run(record.params, record.state, inputs, record.get_key(), seeds)

        return compute_gradients

    def _compile_gradient(
        self,
        seeded: tuple[str, ...],
        perturbed: tuple[str, ...],
        include_params: bool,
        sizes: tuple[Shape, ...],
    ) -> Callable[..., Any]:
        blob_graph, mode = self._blob_graph, self.runner.net.mode
        shapes = dict(zip(self._all_versions, sizes, strict=True))
        losses = self._consumed_losses
        plan = dataclasses.replace(blob_graph.plan, nodes=self.nodes).replace_shapes(shapes)
        pruned = prune_plan(plan, self._input_versions, sorted({*seeded, *losses}))
        plan = add_perturbations(pruned, perturbed)
        program = compile_plan(plan, mode)
        refs = (ref for node in plan.nodes for ref in node.parameter_refs if ref.kind == "param")
        owners = {s.owner for s in refs if include_params and (s.lr_mult or mode.force_backward)}
        sources = {v: blob_graph.get_source_version(v) for v in self._input_versions}

        def compute_gradients(
            params: ParameterTree, state: ParameterTree, inputs: Arrays, key: Any, seeds: Arrays
        ) -> Any:
            def apply_forward(
                trained: dict[tuple[str, str], jax.Array], perturbations: Arrays
            ) -> Arrays:
                merged_params = dict(params)
                for (layer, name), value in trained.items():
                    merged_params[layer] = replace_blobs(merged_params[layer], {name: value})
                blobs = {v: jnp.asarray(inputs[source]) for v, source in sources.items()}
                blobs.update(
                    {get_perturbation_name(pruned, v): zero for v, zero in perturbations.items()}
                )
                tops = program(merged_params, state, blobs, key).blobs
                return {version: as_blob(y) for version, y in tops.items()}

            trained = {(layer, name): flatten_blobs(params[layer])[name] for layer, name in owners}
            zeros = {version: jnp.zeros(shapes[version], jnp.float32) for version in perturbed}
            ys, pullback = jax.vjp(apply_forward, trained, zeros)
            return pullback(
                {v: seeds.get(v, 0) + jnp.full_like(y, losses.get(v, 0)) for v, y in ys.items()}
            )

        return compute_gradients if self._is_on_host else CachedJit(compute_gradients)
