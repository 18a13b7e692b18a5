"""`check_layer` and `check_net`."""

import contextlib
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jcaffe._utils.fork_guard import check_not_forked
from jcaffe.errors import NetError, add_error_location, describe_value
from jcaffe.graph import Node, ParameterTree, Plan
from jcaffe.net import Net, check_is_net
from jcaffe.registry import Catalog, Layer, get_keywords
from jcaffe.registry.values import is_floating
from jcaffe.runtime.call_arguments import check_train, check_weights
from jcaffe.runtime.executor import get_node_blobs
from jcaffe.testing import points
from jcaffe.testing.compilation import run_check
from jcaffe.testing.compiled import CompiledLayer, accepts_channels_last
from jcaffe.testing.end_to_end import Arguments, compare_with_plain_plan, make_generic_weights
from jcaffe.testing.inputs import draw_inputs, run_random_forward
from jcaffe.testing.layer_arguments import LayerUnderTest
from jcaffe.testing.node_check import NodeCheck
from jcaffe.testing.reference import compile_reference
from jcaffe.testing.reference_check import ReferenceCheck
from jcaffe.testing.report import LayerReport, Report
from jcaffe.testing.samples import Sample, generate_edge_samples
from jcaffe.testing.tolerances import ToleranceOverrides

# Elements per array that central differences perturb individually, besides random directions.
LAYER_ELEMENT_COUNT = 128
HOST_ELEMENT_COUNT = 16


@contextlib.contextmanager
def _use_precision(dtype: DTypeLike) -> Iterator[None]:
    with jax.enable_x64(np.dtype(dtype) == np.float64), jax.default_matmul_precision("highest"):
        yield


def check_layer(
    layer: Layer | str | Callable[..., Any],
    /,
    *bottoms: Sequence[int] | ArrayLike,
    config: Any = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    step_size: float | None = None,
    train: bool | None = None,
    engine: str | None = None,
    dtype: DTypeLike = np.float64,
    seed: int = 0,
    **fields: Any,
) -> Report:
    """Compare a layer's backward with `jax.grad` of its forward and with finite differences.

    The layer runs in each layout that it accepts, and its declarations are verified.

    >>> check_layer("InnerProduct", (2, 5), num_output=3).ok
    True

    Args:
        layer: A layer object, a type name, a constructor in `jcaffe.compose.layers`, or the
            prototxt fields inside a ``layer { }`` block.
        *bottoms: A shape or an array for each bottom. A shape is filled with random values at
            several scales, with zeros and ties.
        config: An instance of the layer's config class, or a tuple of them.
        reference: A NumPy, PyTorch or JAX function with the forward's signature. Its values are
            compared too, as are its gradients: by finite differences for NumPy, else by autodiff.
        rtol: The error allowed in each comparison, relative to the largest element of the array.
            The default depends on the reference and the dtype.
        atol: The absolute error allowed in each element, in addition to ``rtol``.
        step_size: The step of finite differences, relative to the mean magnitude of the array.
        train: The phase to check. By default, a layer that reads ``train`` is checked in both.
        engine: The registered engine of the layer to check.
        dtype: The dtype of the bottoms and the parameters: float64 or float32.
        seed: The seed of all random values.
        **fields: Fields of the layer or its config, as in `jcaffe.compose.layers`.

    Returns:
        A report with one `LayerReport` per phase.

    Raises:
        GradientCheckError: If the check fails. It is an `AssertionError`. For a mismatch, the
            message names the array, the element with the largest error, and both values.
        NetError: If an argument is invalid.
    """
    check_not_forked()
    overrides, rng = ToleranceOverrides(rtol, atol, step_size), _create_generator(seed)
    _check_dtype(dtype)
    check_train(train)
    target = LayerUnderTest(layer, bottoms, engine, config, fields)
    functions = filter(None, (target.layer.forward, target.layer.backward))
    has_phases = train is None and any("train" in get_keywords(function) for function in functions)

    reports = []
    for phase in ("train", "test") if has_phases else ("train" if train else "test",):
        net = target.build_net(phase)
        with _use_precision(dtype):
            arguments = net, target.arrays, reference, overrides, dtype, seed, rng
            report = run_check(functools.partial(_check_last_node, *arguments), _has_failed, rng)
        name = f"{report.name}, {phase}" if has_phases else report.name
        reports.append(dataclasses.replace(report, name=name))
    result = Report(tuple(reports))
    result.raise_if_failed()
    return result


def _has_failed(report: LayerReport) -> bool:
    return bool(report.error_messages)


def _create_generator(seed: Any) -> np.random.Generator:
    if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**63):
        raise NetError(f"seed must be a non-negative int, not {describe_value(seed)}")
    return np.random.default_rng(int(seed))


def _check_dtype(dtype: Any) -> None:
    with contextlib.suppress(TypeError):
        if (dtype := np.dtype(dtype)) in (np.float64, np.float32):
            return
    raise NetError(f"check_layer: dtype must be float64 or float32, not {dtype}")


def _check_last_node(
    net: Net,
    arrays: Mapping[int, np.ndarray],
    reference: Callable[..., Any] | None,
    overrides: ToleranceOverrides,
    dtype: DTypeLike,
    seed: int,
    rng: np.random.Generator,
) -> LayerReport:
    """Check the net's last layer at random bottoms, except for ``arrays``, by bottom index."""
    node = net.plan.nodes[-1]
    blobs = get_node_blobs(node, *net.init(jax.random.key(seed), dtype))
    params, state = (points.randomize_constants(each, rng) for each in blobs)
    raw = [rng.standard_normal(net.plan.shapes[bottom]).astype(dtype) for bottom in node.bottoms]
    valid = points.make_valid_bottoms(node, raw, rng)
    xs = points.cast_bottoms(node, [arrays.get(i, x) for i, x in enumerate(valid)], dtype)
    base = Sample(params, xs, state, _draw_key(node, rng))
    check = NodeCheck(
        node,
        CompiledLayer(node.call),
        [i for i, x in arrays.items() if not is_floating(x)],
        accepts_channels_last(net.plan, node),
        LAYER_ELEMENT_COUNT,
        overrides,
        rng,
    )
    if reference is not None:
        compiled = compile_reference(reference, node.call, base)
        check.reference = ReferenceCheck(compiled, LAYER_ELEMENT_COUNT, overrides, rng)
    free_indices = _list_value_indices(node) - arrays.keys()
    return check.run(base, generate_edge_samples(node, base, raw, free_indices, rng), arrays.keys())


def _draw_key(node: Node, rng: np.random.Generator) -> jax.Array | None:
    """Return a key if the forward has a ``key`` parameter, as the executor does."""
    return (
        jax.random.key(rng.integers(2**31)) if "key" in get_keywords(node.layer.forward) else None
    )


def _list_value_indices(node: Node) -> set[int]:
    """Return the indices of the bottoms that are neither labels nor integers."""
    count, integer_indices = len(node.bottoms), dict(node.call.bottom_dtypes).keys()
    return {i for i in range(count) if not node.layer.is_label(i, count)} - integer_indices


def check_net(
    net: Net,
    params: ParameterTree | None = None,
    state: ParameterTree | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    step_size: float | None = None,
    seed: int = 0,
    progress: Callable[[list[Node]], Any] = iter,
) -> Report:
    """Check each layer in isolation, then compare the compiled net with the unoptimised plan.

    An incorrect backward fails only its own layer. If all layers pass but the net differs from
    ``net.replace(optimise=False, backward="auto")``, the first layer that differs fails.

    Args:
        net: The net to check.
        params: The learnable blobs. By default they are initialised by the fillers.
        state: The non-learnable blobs. By default they are initialised by the fillers.
        inputs: Arrays by input name. Each layer is then also checked at its actual bottoms.
        rtol, atol, step_size: As in `check_layer`. ``rtol`` and ``atol`` can loosen the comparison
            of the whole net, but not tighten it.
        seed: The seed of all random values.
        progress: A function that wraps the list of layers in an iterator, such as ``tqdm``.

    Returns:
        A report with one `LayerReport` for each layer except the data layers.
    """
    check_not_forked()
    check_is_net(net)
    overrides, rng = ToleranceOverrides(rtol, atol, step_size), _create_generator(seed)
    plan, key = net.plan, jax.random.key(seed)
    from_fillers = params is None
    if params is None or state is None:
        new_params, new_state = net.init(key)
        params, state = (
            (new_params if params is None else params),
            (state or new_state),
        )
    check_weights(plan, params, state)
    blobs: dict[str, Any] = {}
    if inputs is not None:
        blobs = net.apply(params, state, inputs, key=key, outputs=list(plan.shapes))[0]
    elif net.on_host:
        blobs = run_random_forward(plan, params, state, key, rng)

    checker = _LayerChecker(
        plan, params, state, from_fillers, blobs, inputs is not None, overrides, rng
    )
    nodes = [node for node in plan.nodes if not node.layer.data]
    report = Report(tuple(checker.check_node(node) for node in progress(nodes)))
    if not report.ok:
        return report

    # Real inputs have ties, so their gradient depends on how a layer resolves one. A host layer
    # need not be able to differentiate an input.
    differentiated_inputs: list[str] = []
    if inputs is None and net.on_host:
        inputs = {blob: blobs[blob] for blob in plan.inputs.values()}
    elif inputs is None:
        inputs = draw_inputs(plan, plan.shapes, rng)
        differentiated_inputs = sorted(inputs.keys() - checker.list_undifferentiated_blobs())
    arrays = {
        name: np.asarray(
            value, None if plan.inputs.get(name, name) in plan.dtype_preserving_blobs else float
        )
        for name, value in inputs.items()
    }
    arguments = Arguments(*make_generic_weights(params, state, from_fillers, rng), arrays)
    net = _keep_backwards(net, checker.list_nodes_without_autodiff())
    verdict = compare_with_plain_plan(net, arguments, differentiated_inputs, key, rng, overrides)
    layers = (
        dataclasses.replace(layer, problem=verdict.difference)
        if verdict.node and layer.name == verdict.node.name
        else layer
        for layer in report.layers
    )
    return Report(tuple(layers), verdict.summary)


def _keep_backwards(net: Net, nodes: Sequence[Node]) -> Net:
    """Return a net in which ``nodes`` run their own backward even with ``backward="auto"``."""
    catalog = Catalog(net.catalog)
    for node in nodes:
        catalog.pin_layer(node.spec, dataclasses.replace(node.layer, surrogate=True))
    return net.replace(catalog=catalog) if nodes else net


@dataclasses.dataclass
class _LayerChecker:
    """Checks the layers of one plan. Equal layers share their compilations.

    ``blobs`` holds the results of a forward pass, or is empty. ``has_inputs`` is true if the pass
    used the caller's inputs.
    """

    plan: Plan
    params: ParameterTree
    state: ParameterTree
    from_fillers: bool
    blobs: Mapping[str, Any]
    has_inputs: bool
    overrides: ToleranceOverrides
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self._compiled: dict[Any, CompiledLayer] = {}
        self._passed: dict[Any, LayerReport] = {}
        self._trained_blobs: set[str] = set()
        for node in self.plan.nodes:
            is_trained = any(ref.lr_mult for ref in node.parameter_refs)
            if is_trained or not self._trained_blobs.isdisjoint(node.bottoms):
                self._trained_blobs.update(node.tops)

    def check_node(self, node: Node) -> LayerReport:
        """Check a node, unless one with equal settings, shapes and distributions has passed."""
        is_random = not self.blobs and (self.from_fillers or not node.parameter_refs)
        signature = self._get_signature(node) if is_random else node
        if first := self._passed.get(signature):
            return dataclasses.replace(
                first, name=node.name, type=node.spec.type, same_as=first.name
            )
        with _use_precision(np.float64), add_error_location(node.location):
            report = run_check(lambda: self._run_check(node), _has_failed, self.rng)
        if not report.error_messages:
            self._passed[signature] = report
        return report

    def list_undifferentiated_blobs(self) -> set[str]:
        """Return the bottoms for which a backward returned None, and their dependencies."""
        blobs: set[str] = set()
        for node in reversed(self.plan.nodes):
            if not blobs.isdisjoint(node.tops):
                blobs.update(node.bottoms)
            elif compiled := self._compiled.get(self._get_signature(node)):
                blobs.update(b for i, b in enumerate(node.bottoms) if i in compiled.omitted_indices)
        return blobs

    def list_nodes_without_autodiff(self) -> list[Node]:
        """Return the checked nodes whose forward JAX cannot differentiate."""
        failed = {key for key, compiled in self._compiled.items() if compiled.autodiff_error}
        return [node for node in self.plan.nodes if self._get_signature(node) in failed]

    def _get_signature(self, node: Node) -> Any:
        return node.call.signature, self.plan.get_abstract_bottoms(node)

    def _run_check(self, node: Node) -> LayerReport:
        layer, rng, fixed_indices = node.layer, self.rng, set[int]()
        if layer.host and not self.plan.force_backward:
            # As in Caffe, such a layer need not be able to differentiate its other bottoms.
            untrained = (i for i, b in enumerate(node.bottoms) if b not in self._trained_blobs)
            fixed_indices = set(untrained) - {0} | node.no_gradient
        free_indices = _list_value_indices(node) - fixed_indices

        blobs = get_node_blobs(node, self.params, self.state)
        params, state = points.cast_floats(blobs, float)
        if self.from_fillers:
            params, state = (points.randomize_constants(each, rng) for each in (params, state))
        base, real_samples = Sample(params, (), state, _draw_key(node, rng)), []
        if self.has_inputs or layer.host:
            raw = [np.asarray(self.blobs[bottom], float) for bottom in node.bottoms]
            base = base._replace(xs=points.cast_bottoms(node, raw, float))
            if not layer.host:
                description = "the values from the given inputs"
                real_samples.append(base._replace(description=description, has_ties=True))
                base = base.replace_leaves(
                    {(1, i): points.break_ties(raw[i], rng) for i in free_indices}
                )
        else:
            shapes = {name: np.shape(blob) for name, blob in self.blobs.items()} or self.plan.shapes
            raw = [rng.standard_normal(shapes[bottom]) for bottom in node.bottoms]
            valid = points.make_valid_bottoms(node, raw, rng)
            base = base._replace(xs=points.cast_bottoms(node, valid, float))

        if (signature := self._get_signature(node)) not in self._compiled:
            self._compiled[signature] = CompiledLayer(node.call)
        check = NodeCheck(
            node,
            self._compiled[signature],
            fixed_indices,
            accepts_channels_last(self.plan, node),
            HOST_ELEMENT_COUNT if layer.host else 0,
            self.overrides,
            rng,
        )
        edge_samples = generate_edge_samples(node, base, raw, free_indices, rng)
        return check.run(base, itertools.chain(real_samples, edge_samples))
