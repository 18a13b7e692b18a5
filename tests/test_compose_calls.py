"""Shapes, errors, signatures, Lambda and initial values of composed layers."""

import inspect
import pickle

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers

import jcaffe
import jcaffe.pycaffe as caffe
from jcaffe import Net
from jcaffe.compose import layers as L
from jcaffe.errors import NetError
from tests.support.compare import assert_close

pytestmark = pytest.mark.fast
KEY = jax.random.key(0)


def create_input(*shape, name="x"):
    return L.Input(shape=shape, name=name)


def test_top_has_shape_dtype_and_repr():
    top = L.Convolution(create_input(2, 3, 8, 6), num_output=4, kernel_size=3, name="conv")
    assert (top.shape, top.dtype, top.ndim) == ((2, 4, 6, 4), np.float32, 4)
    assert repr(top) == '<Top "conv" float32[2, 4, 6, 4] of Convolution>'


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: L.Conv(x), 'unknown layer type "Conv". Did you mean "Convolution"'),
        (lambda x: L.relu(x), 'Did you mean "ReLU"'),
        (lambda x: L.InnerProduct(x, features=3), 'features: unknown field. Did you mean "num_out'),
        (lambda x: L.InnerProduct(x), "^InnerProduct: num_output must be given"),
        (lambda x: L.InnerProduct(x, 10), "bottom 1 is 10, not a Top; pass fields by keyword"),
        (lambda x: L.Concat([x, x]), r"as in Concat\(\*tops\)"),
        (lambda x: L.Input(shape=(None, 3)), "not None"),
        (lambda x: L.Reshape(x, shape=(5,), name="r"), r'^layer "r" \(Reshape\): .* "x" \(2, 3\)'),
        (lambda x: L.Eltwise(x, L.Flatten(x, axis=0)), r"\(2, 3\) and bottom 1 is \(6,\)"),
        (lambda x: L.Pooling(x, pool="avg"), 'pool: "avg" is not one of MAX, AVE'),
        (lambda x: L.Split(x, ntop=-1), "ntop must be"),
        (lambda x: L.Lambda(x), "fn must be a function"),
        (lambda x: L.Lambda(x, fn=lambda a: a @ a), "^Lambda: dot_general"),
        (lambda x: L.Lambda(x, fn=lambda a: {"a": a}), "fn must return an array"),
        (lambda x: L.Bias(x, filler=initializers.he_normal), "call it, as in he_normal"),
        (lambda x: x + np.ones(2), "do not broadcast"),
        (lambda x: x @ x, "inner sizes"),
        (lambda x: np.asarray(x), "Lambda"),
    ],
)
def test_invalid_call_raises_one_error(call, message):
    with pytest.raises(NetError, match=message) as caught:
        call(create_input(2, 3))
    error = caught.value
    assert error.__cause__ is None
    assert error.__context__ is None or error.__suppress_context__


def test_top_count_is_inferred():
    x, cont = create_input(4, 2, 6), create_input(4, 2, name="cont")
    hidden = create_input(1, 2, 5, name="hidden")
    assert [top.shape[2] for top in L.Slice(x, axis=2, slice_point=[1, 3])] == [1, 2, 3]
    assert len(L.MemoryData(batch_size=2, channels=1, height=3, width=3)) == 2
    assert [top.shape for top in L.Input(shape=[(2, 3), (2,)])] == [(2, 3), (2,)]
    assert len(L.LSTM(x, cont, hidden, hidden, num_output=5, expose_hidden=True)) == 3
    assert len(L.Convolution(x, x, num_output=2, kernel_size=1)) == 2
    assert Net.from_layers(L.Silence(x)).outputs == ()


def test_data_layer_defers_to_root_and_shapes(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.ones((4, 3), np.float32)
    (tmp_path / "list.txt").write_text("data.h5\n")
    for x in (L.HDF5Data(source="list.txt", batch_size=2, name="x"), L.Input(name="x")):
        y = L.InnerProduct(x * np.arange(3) + x, num_output=5, name="y")
        with pytest.raises(NetError, match="unknown until the net is built"):
            _ = y.shape
        assert Net.from_layers(y, shapes={"x": (7, 3)}).shapes["y"] == (7, 5)
    y = L.ReLU(L.HDF5Data(source="list.txt", batch_size=2, name="x"), name="y")
    assert Net.from_layers(y, root=tmp_path).shapes["y"] == (2, 3)


def test_shape_defers_to_engine():
    jcaffe.layer("Resize")(lambda cfg, params, x: x[:, :1])
    jcaffe.layer("Resize", engine="wide")(lambda cfg, params, x: x[:, :2])
    y = L.Eltwise(L.Resize(create_input(2, 3)), create_input(2, 2, name="z"), name="y")
    assert Net.from_layers(y, engines={"Resize": "wide"}).shapes["y"] == (2, 2)


def test_each_call_traces_only_its_own_layer():
    traces = []
    jcaffe.layer("Counted")(lambda cfg, params, x: traces.append(x) or x)
    top = L.Counted(create_input(2))
    traces_per_call = len(traces)
    for _ in range(9):
        top = L.Counted(top)
    assert len(traces) == 10 * traces_per_call > 0


def test_pycaffe_layers_stay_lazy_with_caffe_defaults():
    top = caffe.layers.InnerProduct(caffe.layers.NotRegistered(), num_output=2)
    assert "filler" not in str(top.to_proto())
    assert top.to_proto().layer[0].type == "NotRegistered"


def test_signature_and_help_list_fields_with_defaults():
    parameters = inspect.signature(L.Convolution).parameters
    assert (parameters["group"].default, parameters["bias_term"].default) == (1, True)
    assert parameters["weight_filler"].default == {"type": "xavier"}
    assert 'pool: one of "MAX", "AVE", "STOCHASTIC". Default: ' in L.Pooling.__doc__
    for type_name in dir(L):
        assert "name" in inspect.signature(getattr(L, type_name)).parameters


def test_lambda_has_several_tops_and_gradients():
    def combine(a, b):
        return jnp.sin(a) * b, (a + b).sum(1)

    tops = L.Lambda(create_input(2, 3), create_input(3, name="b"), fn=combine, name="y")
    assert [top.shape for top in tops] == [(2, 3), (2,)]
    net, a, b = Net.from_layers(*tops), np.arange(6.0).reshape(2, 3), np.arange(3.0)
    gradient = jax.grad(lambda a: net.apply({}, {}, {"x": a, "b": b})[0]["y"].sum())(a)
    assert_close(gradient, np.cos(a) * b)
    with pytest.raises(NetError, match=r'layer "y" \(Lambda\): .* function combine'):
        net.to_prototxt()


def test_lambda_receives_the_dtypes_of_its_tops():
    x = create_input(2, 3)
    indices = L.Lambda(x, fn=lambda a: a.argmax(1))
    assert (indices.dtype, (indices * 0.5).dtype) == (np.int32, np.float32)
    net = Net.from_layers(L.Lambda(x, indices, fn=lambda a, i: a[0, i] - 10, name="y"))
    pixels = np.uint8([[1, 2, 3], [6, 5, 4]])
    assert_close(net.apply({}, {}, {"x": pixels})[0]["y"], np.float32([-7, -9]), 0)


def test_solver_trains_and_resumes_net_with_python_objects(tmp_path):
    hidden = L.InnerProduct(
        create_input(8, 4), num_output=8, weight_filler=initializers.he_normal()
    )
    scores = L.InnerProduct(L.Lambda(hidden, fn=jnp.sin) * np.arange(8) / 4, num_output=2)
    net = Net.from_layers(L.SoftmaxWithLoss(scores, create_input(8, name="label")), phase="train")
    batch = {"x": np.random.default_rng(0).normal(size=(8, 4)), "label": np.arange(8) % 2}
    solver = jcaffe.Solver(
        net_param=pickle.loads(pickle.dumps(net)).definition,
        base_lr=0.1,
        lr_policy="fixed",
        max_iter=40,
        display=10,
        snapshot_prefix=str(tmp_path / "run"),
    )
    run = solver.solve(solver.init(KEY), batches=[batch], show=None)
    assert solver.history.train[-1].loss < solver.history.train[0].loss / 2
    assert_close(solver.restore(tmp_path / "run_iter_40.solverstate").params, run.params, 0)
    assert_close(net.load(tmp_path / "run_iter_40.caffemodel")[0], run.params, 0)


FAN_IN_CASES = [
    ("InnerProduct", (2, 200), {"num_output": 20}, 200),
    ("InnerProduct", (2, 200), {"num_output": 20, "transpose": True}, 200),
    ("Convolution", (1, 64, 3, 3), {"num_output": 16, "kernel_size": 3, "group": 2}, 288),
    ("Deconvolution", (1, 64, 3, 3), {"num_output": 8, "kernel_size": 3}, 576),
    ("Deconvolution", (1, 64, 3, 3), {"num_output": 16, "kernel_size": 3, "group": 2}, 288),
]


@pytest.mark.parametrize(("type_name", "shape", "fields", "fan_in"), FAN_IN_CASES)
def test_default_filler_survives_prototxt_with_unit_gain(type_name, shape, fields, fan_in):
    net = Net.from_layers(getattr(L, type_name)(create_input(*shape), name="y", **fields))
    weight = Net.from_string(net.to_prototxt()).init(KEY)[0]["y"]["weight"]
    assert np.var(np.asarray(weight)) * fan_in == pytest.approx(1, rel=0.1)


def fill_with_indices(key, shape, dtype):
    return np.linspace(0, 1, np.prod(shape), dtype=dtype).reshape(shape)


@pytest.mark.parametrize(("type_name", "shape", "fields", "fan_in"), FAN_IN_CASES)
def test_initializer_gets_flax_layout(type_name, shape, fields, fan_in):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    top = getattr(L, type_name)(
        create_input(*shape), weight_filler=fill_with_indices, name="y", **fields
    )
    net, group = Net.from_layers(top), fields.get("group", 1)
    kernel_shape = (*shape[2:], shape[1] // group, fields["num_output"])
    kernel = fill_with_indices(None, kernel_shape, np.float32)
    assert np.prod(kernel_shape[:-1]) == fan_in
    if type_name == "InnerProduct":
        expected = x @ kernel
    else:
        is_transposed = type_name == "Deconvolution"
        expected = jax.lax.conv_general_dilated(
            x,
            kernel[::-1, ::-1] if is_transposed else kernel,
            (1, 1),
            [(2 * is_transposed,) * 2] * 2,
            dimension_numbers=("NCHW", "HWIO", "NCHW"),
            feature_group_count=group,
        )
    assert_close(net.apply(*net.init(KEY), {"x": x})[0]["y"], expected)


def test_initializer_layouts_of_embed_lstm_and_bias():
    options = {"num_output": 3, "weight_filler": fill_with_indices}
    tokens = create_input(4, 2)
    h = L.LSTM(
        L.Embed(tokens, input_dim=5, name="embed", **options), tokens, name="lstm", **options
    )
    h = L.Bias(h, num_axes=2, bias_param={"filler": fill_with_indices}, name="bias")
    params, _ = Net.from_layers(h).init(KEY)
    assert_close(params["embed"]["weight"], fill_with_indices(None, (5, 3), "f4"), 0)
    assert_close(params["lstm"]["hidden_weight"].T, fill_with_indices(None, (3, 12), "f4"), 0)
    assert_close(params["bias"]["bias"], fill_with_indices(None, (2, 3), "f4"), 0)


def test_prototxt_has_filler_with_moments_of_initializer():
    fillers = {"weight_filler": initializers.he_uniform(), "bias_filler": initializers.ones}
    net = Net.from_layers(L.InnerProduct(create_input(2, 50), num_output=4, **fillers))
    (block,) = Net.from_string(net.to_prototxt()).definition.layer[1].blocks
    assert (block.weight_filler.type, block.weight_filler.mean) == ("gaussian", 0)
    assert block.weight_filler.std == pytest.approx((2 / 50) ** 0.5, rel=0.02)
    assert (block.bias_filler.type, block.bias_filler.value) == ("constant", 1)


def test_fields_go_to_the_block_of_a_layer_that_replaces_a_built_in_one():
    @jcaffe.config("own_norm_param")
    class OwnNormParameter:
        eps: float = 1.0

    jcaffe.layer("LayerNorm", config=OwnNormParameter)(lambda cfg, params, x: x + cfg.eps)
    net = jcaffe.Net.from_layers(L.LayerNorm(L.Input(shape=(1, 2), name="x"), eps=3, name="y"))
    assert net.apply({}, {}, {"x": np.zeros((1, 2))})[0]["y"].tolist() == [[3, 3]]
