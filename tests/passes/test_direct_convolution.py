"""Nets preserve the numerical guarantees of direct convolution, through every interface."""

import jax
import numpy as np
import pytest

import jcaffe
import jcaffe.pycaffe as caffe
from jcaffe import dnn
from jcaffe.compose import layers as L
from jcaffe.kernels.cpu import winograd
from jcaffe.kernels.window import Window
from jcaffe.passes.prune import prune_plan
from tests.support.compare import assert_close

SHAPE = (2, 64, 20, 20)
NO_DATA = np.finfo(np.float32).min


def convolve(x, name, kernel_size=3):
    return L.Convolution(
        x,
        name=name,
        num_output=SHAPE[1],
        kernel_size=kernel_size,
        pad=kernel_size // 2,
        weight_filler={"type": "gaussian", "std": 0.03},
    )


def apply_relu(x):
    return L.ReLU(x, in_place=True)


def make_input(name="x"):
    return L.Input(shape=SHAPE, name=name)


def make_letterboxed_images(background=0.0):
    images = np.full(SHAPE, background, np.float32)
    images[:, :, 8:11, 3:14] = np.random.default_rng(0).standard_normal((*SHAPE[:2], 3, 11))
    return images


def list_marked_nodes(plan, field):
    return "".join(node.name for node in plan.nodes if getattr(node.call, field))


def save_net(net, params, directory):
    paths = directory / "net.prototxt", directory / "net.caffemodel"
    paths[0].write_text(net.to_prototxt())
    net.save(paths[1], params, {})
    return [str(path) for path in paths]


def test_the_test_shape_selects_winograd():
    window = Window((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
    assert winograd.choose_tile(window, SHAPE[2:], SHAPE[0], SHAPE[1], SHAPE[1])


@pytest.mark.parametrize(
    "make_path",
    [
        lambda x: x,
        lambda x: L.Scale(L.BatchNorm(x)),
        lambda x: L.Concat(*L.Split(x, ntop=2)),
        lambda x: L.Pooling(L.Power(x, scale=0.5), kernel_size=2),
    ],
)
def test_only_the_first_convolution_after_an_input_is_direct(make_path):
    plan = jcaffe.Net.from_layers(convolve(convolve(make_path(make_input()), "a"), "b")).plan
    assert (
        list_marked_nodes(plan, "direct_forward")
        == list_marked_nodes(plan, "direct_backward")
        == "a"
    )
    assert list_marked_nodes(prune_plan(plan, ["a"], plan.outputs), "direct_backward") == "b"


@pytest.mark.parametrize(
    ("make_reader", "expected"),
    [
        (lambda x: L.Pooling(x, kernel_size=2), "a"),
        (lambda x: L.Pooling(x, kernel_size=2, ntop=2)[1], "abc"),
        (lambda x: convolve(L.Pooling(x, kernel_size=2, ntop=2)[0], "d"), "abc"),
        (lambda x: L.ArgMax(x), "abc"),
        (lambda x: L.ArgMax(x, axis=-1), "abc"),
        (lambda x: L.ArgMax(L.Softmax(x), axis=1), "ac"),
        (lambda x: L.ArgMax(L.Flatten(x), axis=1), "abc"),
        (lambda x: L.ArgMax(L.InnerProduct(x, num_output=3)), "a"),
        (lambda x: L.ArgMax(L.Pooling(x, global_pooling=True)), "a"),
        (lambda x: L.Threshold(x), "ac"),
    ],
)
def test_convolutions_before_a_mask_are_direct(make_reader, expected):
    x = convolve(apply_relu(convolve(convolve(make_input(), "a"), "b")), "c")
    plan = jcaffe.Net.from_layers(make_reader(x)).plan
    assert list_marked_nodes(plan, "direct_forward") == expected
    assert list_marked_nodes(plan, "direct_backward") == "a"


@pytest.fixture(scope="module")
def three_branches():
    """A net with a branch for each guarantee, and its parameters, inputs and plain results."""
    zeros = convolve(convolve(make_input("sparse"), "a", 1), "zeros")
    huge = convolve(L.Power(make_input("raster"), scale=0.5), "huge")
    features = convolve(apply_relu(convolve(convolve(make_input("flat"), "b", 1), "c")), "d")
    pooled = L.Pooling(features, kernel_size=2, stride=2, ntop=2, top=["pooled", "mask"])
    net = jcaffe.Net.from_layers(zeros, huge, *pooled, L.ArgMax(features, axis=3, name="index"))
    raster = make_letterboxed_images(1.0)
    raster[0, 0, 9, 9] = NO_DATA
    inputs = {
        "sparse": make_letterboxed_images(),
        "raster": raster,
        "flat": make_letterboxed_images(0.7),
    }
    params, _ = net.init(jax.random.key(0))
    return net, params, inputs, net.replace(optimise=False).apply(params, {}, inputs)[0]


@pytest.mark.parametrize("interface", ["apply", "predictor", "pycaffe", "dnn"])
def test_forward_matches_a_direct_convolution(three_branches, interface, tmp_path):
    net, params, inputs, expected = three_branches
    if interface == "apply":
        actual = net.apply(params, {}, inputs)[0]
    elif interface == "predictor":
        actual = net.predictor(params, {})(inputs)
    elif interface == "pycaffe":
        actual = caffe.Net(*save_net(net, params, tmp_path), caffe.TEST).forward(**inputs)
    else:
        facade = dnn.readNetFromCaffe(*save_net(net, params, tmp_path))
        for name, value in inputs.items():
            facade.setInput(value, name)
        zeros, huge, pooling, index = facade.forwardAndRetrieve(
            facade.getUnconnectedOutLayersNames()
        )
        actual = {"zeros": zeros[0], "huge": huge[0], "mask": pooling[1], "index": index[0]}
    np.testing.assert_array_equal(actual["zeros"] == 0, expected["zeros"] == 0)
    np.testing.assert_allclose(actual["huge"], expected["huge"], rtol=1e-5, atol=1e-5)
    for name in ("mask", "index"):
        assert np.mean(actual[name] != expected[name]) < 1e-3


def test_training_gradients_match_on_letterboxed_images(tmp_path):
    x = apply_relu(convolve(apply_relu(convolve(make_input(), "a")), "b"))
    loss = L.EuclideanLoss(x, make_input("target"))
    net = jcaffe.Net.from_layers(loss, phase="train")
    params, _ = net.init(jax.random.key(0))
    batch = {"x": make_letterboxed_images(), "target": np.ones(SHAPE, np.float32)}
    plain = net.replace(optimise=False, backward="auto")
    expected = jax.grad(lambda params: plain.loss(params, {}, batch)[0])(params)

    definition, weights = save_net(net, params, tmp_path)
    path = tmp_path / "solver.prototxt"
    path.write_text(f'net: "{definition}" base_lr: 1 lr_policy: "fixed"')
    solver = jcaffe.Solver.from_prototxt(path)
    updated = solver.step(solver.init(jax.random.key(0))._replace(params=params), batch)[0].params
    assert_close(jax.tree.map(np.subtract, params, updated), expected)

    facade = caffe.Net(definition, weights, caffe.TRAIN)
    facade.forward(**batch)
    facade.backward()
    diffs = {name: {"weight": w.diff, "bias": b.diff} for name, (w, b) in facade.params.items()}
    assert_close(diffs, expected)
