"""A net may use any name, including those that jcaffe generates."""

import jax
import numpy as np
import pytest

import jcaffe
import jcaffe.pycaffe as caffe
from jcaffe.backends import get_backend
from jcaffe.compose import layers as L
from jcaffe.passes.perturbations import add_perturbations
from jcaffe.passes.prune import prune_plan
from jcaffe.passes.total_loss import add_total_loss
from jcaffe.pycaffe.blob_graph import BlobGraph
from jcaffe.runtime.compiler import compile_plan
from jcaffe.runtime.dynamic_shapes.input_padding import PaddedPlan
from jcaffe.runtime.dynamic_shapes.tiling import TileSchedule
from tests.support.compare import assert_close

SHAPE = (1, 2, 6, 6)
BODY = """
layer { name: "conv" type: "Convolution" bottom: "x" top: "a"
        convolution_param { num_output: 2 kernel_size: 3 pad: 1 weight_filler { type: "msra" } } }
layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
layer { name: "max" type: "Pooling" bottom: "a" top: "b" pooling_param { kernel_size: 2 } }
layer { name: "mean" type: "Pooling" bottom: "b" top: "c"
        pooling_param { pool: AVE kernel_size: 3 pad: 1 } }
layer { name: "slice" type: "Slice" bottom: "c" top: "d" top: "e" }
layer { name: "sum" type: "Eltwise" bottom: "d" bottom: "e" bottom: "d" top: "y" }
"""
LOSS_LAYER = 'layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "e" }'


def format_net(extra_inputs, body):
    """A net whose blob "joined" concatenates "x" and ``extra_inputs``."""
    names = ["x", *extra_inputs]
    inputs = "".join(f'input: "{name}" input_shape {{ dim: {list(SHAPE)} }}\n' for name in names)
    bottoms = " ".join(f'bottom: "{name}"' for name in names)
    return f'{inputs}{body}layer {{ name: "join" type: "Concat" {bottoms} top: "joined" }}'


def list_generated_names(text):
    plan = jcaffe.Net.from_string(text).plan
    pruned = prune_plan(add_total_loss(plan), ("x", "d"), ("y", "joined"))
    blob_graph = BlobGraph(plan)
    names = {
        *get_backend(platform="cpu").apply_passes(add_perturbations(pruned, {"b"})).shapes,
        *PaddedPlan(prune_plan(plan, (), ("c",)), spatial=True).prefix.shapes,
        *blob_graph.names,
        *blob_graph.names.values(),
    }
    return sorted(names - {top for node in plan.nodes for top in node.spec.top})


@pytest.fixture(scope="module")
def inputs():
    """An array for "x", and one for each name that the passes generate for `BODY`."""
    names = list_generated_names(format_net([], BODY + LOSS_LAYER))
    assert {"x'", "a@conv", "(loss)", "(sizes)", "d(unused)", "b(nudge)"} < set(names)
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(SHAPE, np.float32) for name in ("x", *names)}


def test_loss_and_nudges_ignore_blobs_with_generated_names(inputs):
    def run_net(names):
        net = jcaffe.Net.from_string(format_net(names, BODY + LOSS_LAYER))
        params, state = net.init(jax.random.key(0))
        blobs = {name: inputs[name] for name in ("x", *names)} | {"d": np.ones((1, 1, 5, 5))}

        def compute_loss(nudge):
            outputs = ["joined", *names]
            return net.loss(params, state, blobs, outputs=outputs, nudges={"b": nudge})

        (loss, (outputs, _)), gradient = jax.value_and_grad(compute_loss, has_aux=True)(0.5)
        assert_close(outputs.pop("joined"), np.hstack([inputs[n] for n in ("x", *names)]), 0)
        assert_close(outputs, {name: inputs[name] for name in names}, 0)
        return loss, gradient

    assert_close(run_net(list(inputs)[1:]), run_net([]), 1e-6)


def test_pycaffe_ignores_blobs_with_generated_names(inputs, tmp_path):
    def run_net(names):
        path = tmp_path / f"{len(names)}.prototxt"
        path.write_text("force_backward: true " + format_net(names, BODY + LOSS_LAYER))
        net = caffe.Net(str(path), caffe.TEST)
        net.params["conv"][0].data[...] = np.linspace(-1, 1, 36).reshape(2, 2, 3, 3)
        blobs = {name: inputs[name] for name in ("x", *names)}
        assert_close(net.forward(**blobs)["joined"], np.hstack(list(blobs.values())), 0)
        return net.blobs["y"].data.copy(), net.backward(diffs=["b"])["b"].copy()

    # Caffe itself gives a loss layer's missing top this name.
    assert_close(
        run_net([name for name in inputs if name not in ("x", "(automatic)")]), run_net([]), 1e-6
    )


def test_padded_buckets_ignore_blobs_with_generated_names(inputs):
    net = jcaffe.Net.from_string(format_net(list(inputs)[1:], BODY))
    params, state = net.init(jax.random.key(0))
    padded_plan = PaddedPlan(prune_plan(net.plan, (), net.outputs), spatial=True)
    program = compile_plan(padded_plan.prefix, net.mode)
    schedule = TileSchedule(padded_plan, (1, 6, 6), (1, 8, 9))
    actual = schedule.run_tiles(lambda blobs: program(params, state, blobs, None).blobs, inputs)
    assert_close(actual, net.apply(params, state, inputs)[0], 1e-6)


def test_generated_layer_names_skip_declared_names():
    names = ["a", "a", "a#2", "", "Power"]
    net = jcaffe.Net.from_string(
        'input: "x" input_shape { dim: 1 }'
        + "".join(f'layer {{ name: "{n}" type: "Power" bottom: "x" top: "x" }}' for n in names)
    )
    assert [node.name for node in net.plan.nodes[1:]] == ["a", "a#3", "a#2", "Power#2", "Power"]


def test_composed_in_place_layer_skips_declared_names():
    x = L.Input(shape=(2,), name="x")
    negated = L.Power(x, scale=-1, name="x_relu")
    net = jcaffe.Net.from_layers(
        L.Concat(L.ReLU(x, in_place=True, name="relu"), negated, x, axis=0)
    )
    (y,) = net.apply({}, {}, {"x": np.array([-1.0, 2.0])})[0].values()
    assert y.tolist() == [0, 2, 1, -2, -1, 2]
