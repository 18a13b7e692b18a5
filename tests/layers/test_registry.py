"""Checks every registered layer, so that none can be added without a test case."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe import formats, registry
from jcaffe.backends import get_backend
from jcaffe.testing import check_layer, points
from jcaffe.testing.report import AUTODIFF, DIFFERENCES
from tests.layers import cases
from tests.layers.forks.cases import CASES as FORK_CASES
from tests.support.compare import assert_close

CASES = [*cases.CASES, *FORK_CASES]


def get_case_layer(case):
    spec = formats.parse_layer(case.text)
    spec = dataclasses.replace(
        spec, bottom=("x",) * len(case.bottoms), top=("y",) * (case.tops or 1)
    )
    return registry.get(spec.type, case.engine, spec)


def parametrize_cases(selected):
    return pytest.mark.parametrize("case", selected, ids=lambda case: get_case_layer(case).type)


# The detection layers' rows are compared under `jax.jit` and `jax.vmap` in their own tests.
COMPILED = [
    case for case in CASES if not (get_case_layer(case).host or get_case_layer(case).accepts_numpy)
]


def define_layer_with_tops(case):
    layer = get_case_layer(case)
    min_top_count = layer.tops if isinstance(layer.tops, int) else layer.tops[0]
    count = case.tops or (len(case.bottoms) if layer.pairwise else min_top_count)
    return case.text + "".join(f' top: "y{i}"' for i in range(count))


def get_bottom_shapes(case):
    return [np.shape(x) if hasattr(x, "dtype") else x for x in case.bottoms]


def build_case_net(case, producer_type="", **options):
    """The case's layer, preceded by a layer of ``producer_type`` for each bottom if that is set."""
    text, bottoms = "", ""
    for i, shape in enumerate(get_bottom_shapes(case)):
        text += f'input: "x{i}" input_shape {{ dim: {list(shape)} }} '
        bottoms += f' bottom: "x{i}"'
    for i in range(len(case.bottoms) if producer_type else 0):
        text += f'layer {{ type: "{producer_type}" bottom: "x{i}" top: "x{i}" }} '
    text += f'layer {{ name: "it" {define_layer_with_tops(case)} {bottoms} }}'
    options["engines"] = {"it": case.engine} if case.engine else {}
    return jcaffe.Net.from_string(text, "train" if case.train else "test", **options)


def sample_case_values(case, net, seed=0):
    """Valid ``(params, inputs), state, dy``, as numbers that bfloat16 holds exactly."""
    rng, node = np.random.default_rng(seed), net.plan.nodes[-1]
    trees = {"param": {}, "state": {}, "carry": {}}
    for ref in node.parameter_refs:
        values = rng.uniform(-0.5, 0.5, ref.shape) + (ref.kind == "state")
        trees[ref.kind][ref.name] = values
    random_xs = points.draw_random_bottoms(node, get_bottom_shapes(case), rng, np.float32)
    xs = [x if hasattr(x, "dtype") else random_xs[i] for i, x in enumerate(case.bottoms)]
    dy = {top: rng.standard_normal(net.shapes[top]) for top in node.tops}
    inputs = {f"x{i}": x for i, x in enumerate(xs)}
    values = ({"it": trees["param"]}, inputs), {"it": trees["state"] | trees["carry"]}, dy
    return jax.tree.map(lambda v: np.asarray(v).astype(jnp.bfloat16).astype(np.float32), values)


def run_forward_backward(net, primals, state, dy):
    def forward(params, inputs):
        return net.apply(params, state, inputs, key=jax.random.key(0))

    y, backward, state = jax.vjp(forward, *primals, has_aux=True)
    return y, state, backward({top: dy[top].astype(y[top].dtype) for top in y})


@functools.cache
def compile_case(case):
    net = build_case_net(case)
    return net, jax.jit(functools.partial(run_forward_backward, net))


@pytest.mark.fast
def test_every_built_in_layer_has_case():
    # A Python layer runs a user's class, so test_python.py covers it.
    unchecked = set(cases.list_built_in_layers()) - set(map(get_case_layer, CASES))
    writers = {"HDF5Output", "FLOWriter", "PFMWriter", "FloatWriter"}
    assert {layer.type for layer in unchecked} <= {"Python", *writers}


def test_every_differentiable_built_in_layer_has_its_own_backward():
    layers = cases.list_built_in_layers()
    assert [x.type for x in layers if x.differentiable and not x.backward] == []


@parametrize_cases(
    [case for case in CASES if get_case_layer(case).differentiable and get_case_layer(case).tops]
)
@pytest.mark.parametrize(
    ("dtype", "limit"), [pytest.param(np.float64, 1e-9, marks=pytest.mark.fast), (np.float32, 1e-4)]
)
def test_backward_agrees_with_autodiff_and_finite_differences(case, dtype, limit):
    options = {"train": case.train, "engine": case.engine, "dtype": dtype}
    (report,) = check_layer(define_layer_with_tops(case), *case.bottoms, **options).layers
    errors = {c.array: c.error for c in report.comparisons if c.reference == AUTODIFF}
    differenced = {c.array for c in report.comparisons if c.reference == DIFFERENCES}
    if not get_case_layer(case).host:
        assert max(errors.values()) <= limit
    if dtype == np.float64:  # In float32, rounding can leave finite differences inconclusive.
        assert differenced and differenced >= errors.keys()


@parametrize_cases(COMPILED)
def test_vmap_agrees_with_jit(case):
    net, run = compile_case(case)
    points = [sample_case_values(case, net, seed) for seed in (0, 1)]

    def stack_trees(*trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    unbatched = stack_trees(*(run(*point) for point in points))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(unbatched))
    assert_close(jax.jit(jax.vmap(run))(*stack_trees(*points)), unbatched, 1e-5)


@parametrize_cases(COMPILED)
def test_bfloat16_approximates_float32(case):
    net, run = compile_case(case)
    primals, state, dy = sample_case_values(case, net)
    bfloat16_primals = jax.tree.map(lambda value: value.astype(jnp.bfloat16), primals)
    actual = run(bfloat16_primals, state, dy)
    assert_close(actual, run(primals, state, dy), 5e-2)
    assert all(grad.dtype == jnp.bfloat16 for grad in jax.tree.leaves(actual[2]))


@parametrize_cases(COMPILED)
def test_both_passes_lower_for_gpu_and_tpu(case):
    net, run = compile_case(case)
    exported = jax.export.export(run, platforms=("cuda", "tpu"))(*sample_case_values(case, net))
    assert exported.platforms == ("cuda", "tpu")


@parametrize_cases(
    [
        case
        for case in COMPILED
        if any(size is cases.N for x in get_bottom_shapes(case) for size in x)
    ]
)
def test_forward_traces_with_symbolic_batch(case):
    net, (n,) = compile_case(case)[0], jax.export.symbolic_shape("n")
    (params, inputs), state, _ = sample_case_values(case, net)
    symbolic = {
        name: jax.ShapeDtypeStruct([n if size is cases.N else size for size in shape], "float32")
        for name, shape in zip(sorted(inputs), case.bottoms, strict=True)
    }
    out, _ = jax.eval_shape(net.apply, params, state, symbolic, key=jax.random.key(0))
    assert [y.ndim for y in out.values()] == [len(net.shapes[top]) for top in out]


# These need Caffe's order of the values, so a channels-last net transposes in front of them.
NEED_CHANNELS_FIRST = {"EuclideanLoss", "Flatten", "Im2col", "InnerProduct"}
NEED_CHANNELS_FIRST |= {"ArgMax", "Reduction", "Reshape", "Silence"}


@parametrize_cases(
    [case for case in COMPILED if any(len(shape) == 4 for shape in get_bottom_shapes(case)[:1])]
)
def test_channels_last_matches_unoptimized_plan(case):
    @jcaffe.layer("ChannelsLast", channels_last=True)
    def channels_last_identity(cfg, params, x, *, channel_axis=1):
        return x

    net = build_case_net(case, producer_type="ChannelsLast")
    if not any(
        node.name == "it" and node.call.channel_axis == -1
        for node in get_backend(platform="cpu").apply_passes(net.plan).nodes
    ):
        assert get_case_layer(case).type not in cases.list_caffe_types() - NEED_CHANNELS_FIRST
        return
    plain, values = build_case_net(case, optimise=False), sample_case_values(case, net)
    actual, expected = (
        jax.jit(functools.partial(run_forward_backward, n))(*values) for n in (net, plain)
    )
    assert_close(actual, expected, 1e-5)
