"""A net as a block of another, replaced and inserted layers, and selective loading."""

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe import Net
from jcaffe.compose import layers as L
from jcaffe.errors import JcaffeWarning, NetError, WeightsError
from tests.support.compare import assert_close

X, Z = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
TEXT = """
    layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [5, 3] } } }
    layer { name: "fc" type: "InnerProduct" bottom: "x" top: "h" param { name: "w" }
            inner_product_param { num_output: 4 weight_filler { type: "gaussian" } } }
    layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }
    layer { name: "double" type: "Power" bottom: "h" top: "h" power_param { scale: 2 }
            include { phase: TRAIN } }
    layer { name: "head" type: "InnerProduct" bottom: "h" top: "y"
            inner_product_param { num_output: 2 weight_filler { type: "gaussian" } } }"""


@pytest.fixture
def base():
    return Net.from_string(TEXT)


@pytest.fixture
def params(base):
    return jax.tree.map(np.asarray, base.init(jax.random.key(3))[0])


@pytest.fixture
def path(base, params, tmp_path):
    base.save(tmp_path / "base.caffemodel", params, {})
    return tmp_path / "base.caffemodel"


def relu(x):
    return np.maximum(x, 0)


def compute_expected(params, x, activate=relu):
    return activate(x @ params["fc"]["weight"].T) @ params["head"]["weight"].T


def build_siamese(base, prefixes, **options):
    left, right = (
        base(L.Input(shape=X.shape, name=name), prefix=prefix, **options)
        for name, prefix in zip("xz", prefixes, strict=True)
    )
    return Net.from_layers(L.Eltwise(left, right, coeff=[1, -2], name="out"))


@pytest.mark.fast
@pytest.mark.parametrize(
    ("prefixes", "shared", "loaded", "owners"),
    [
        (("l/", "r/"), False, ["l/", "r/"], {"l/fc", "l/head", "r/fc", "r/head"}),
        (("l/", "r/"), True, "r/", {"l/fc", "l/head"}),
        (("", ""), False, "", {"fc", "head"}),
    ],
)
def test_applied_net_loads_under_prefix(base, params, path, prefixes, shared, loaded, owners):
    net = build_siamese(base, prefixes, shared=shared)
    weights = net.load(path, prefix=loaded)
    assert set(weights[0]) == owners
    expected = compute_expected(params, X) - 2 * compute_expected(params, Z)
    assert_close(net.apply(*weights, {"x": X, "z": Z})[0]["out"], expected)


def test_shared_block_with_batch_norm_runs_in_real_caffe(base, caffe, tmp_path):
    block = base.insert_layers(lambda x: L.BatchNorm(x, eps=1), after="fc")
    net = build_siamese(block.replace_layers("ReLU", lambda x: x * L.Sigmoid(x)), "lr", shared=True)
    weights = net.init(jax.random.key(0))
    (tmp_path / "net.prototxt").write_text(net.to_prototxt())
    net.save(tmp_path / "w", *weights)
    code = """
    net = caffe.Net("net.prototxt", "w", caffe.TEST)
    result = {"out": net.forward(**given)["out"].copy()}
    """
    inputs = {"x": X, "z": Z}
    assert_close(net.apply(*weights, inputs)[0], caffe.run_python(code, inputs, tmp_path))


@pytest.mark.fast
def test_application_selects_blobs_and_infers_new_shapes(base):
    hidden, y = base(L.Input(shape=(7, 3)), outputs=["h", "y"])
    assert (hidden.shape, y.shape) == ((7, 4), (7, 2))
    net = Net.from_layers(base(h=L.Input(shape=(1, 4)), prefix="p/"))
    assert [node.name for node in net.plan.nodes] == ["Input1", "p/head"]
    with pytest.raises(NetError, match=r"inputs \['x'\], but got 2"):
        base(y, y)
    with pytest.raises(NetError, match=r"use net\.apply"):
        base(X)
    with pytest.raises(NetError, match='two layers are named "fc"'):
        Net.from_layers(Net.from_string(TEXT)(y))


@pytest.mark.fast
def test_prefix_leaves_other_layers_to_partial(base, params, path):
    net = build_siamese(base, ("l/", "r/"))
    with pytest.raises(WeightsError, match='no weights for "r/fc"'):
        net.load(path, prefix="l/")
    with pytest.raises(WeightsError, match='prefix="left/"'):
        net.load(path, prefix="left/")
    with pytest.warns(JcaffeWarning, match="r/fc"):
        loaded, _ = net.load(path, prefix="l/", partial=True)
    assert_close(loaded["l/fc"], params["fc"], 0)


@pytest.mark.fast
def test_load_skips_resized_head(base, params, path):
    net = base.replace_layers("head", lambda x: L.InnerProduct(x, num_output=6))
    with pytest.raises(WeightsError, match="skip="):
        net.load(path, partial=True)
    with pytest.raises(WeightsError, match='Did you mean "head"'):
        net.load(path, skip="haed")
    loaded, _ = net.load(path, skip="head")
    assert_close(loaded["fc"], params["fc"], 0)
    assert loaded["head"]["weight"].shape == (6, 4)


def compute_swish(x):
    return x / (1 + np.exp(-x))


@pytest.mark.fast
@pytest.mark.parametrize(
    ("edit", "activate", "train_factor"),
    [
        (lambda net: net.replace_layers("ReLU", L.Swish), compute_swish, 2),
        (lambda net: net.replace_layers(L.ReLU, lambda x: L.Sigmoid(x) * x), compute_swish, 2),
        (lambda net: net.replace_layers(lambda s: s.name == "relu", lambda x: x), lambda x: x, 2),
        (lambda net: net.replace_layers("double", lambda x: x + x + x), relu, 3),
        (lambda net: net.insert_layers(lambda x: x + x, after="double"), relu, 4),
        (lambda net: net.insert_layers(lambda x: x - 1, after="fc"), lambda x: relu(x - 1), 2),
        (lambda net: net.insert_layers(lambda x: x - 1, before="relu"), lambda x: relu(x - 1), 2),
        (lambda net: net.insert_layers(lambda x: x - 1, after="relu"), lambda x: relu(x) - 1, 2),
        (lambda net: net.insert_layers(lambda x: x, before="fc"), relu, 2),
        (lambda net: net.insert_layers(lambda x: -x, before="fc"), lambda x: relu(-x), 2),
    ],
)
def test_edit_keeps_weights_blob_names_and_phases(base, params, edit, activate, train_factor):
    net = edit(base)
    for phase, factor in (("test", 1), ("train", train_factor)):
        outputs, _ = net.replace(phase=phase).apply(params, {}, {"x": X}, outputs=["h", "y"])
        assert_close(outputs["y"], factor * compute_expected(params, X, activate))
        assert_close(outputs["h"], factor * activate(X @ params["fc"]["weight"].T))
    assert (net.outputs, net.inputs) == (base.outputs, base.inputs)


@pytest.mark.fast
def test_replacement_of_in_place_layer_keeps_input_name():
    x = L.ReLU(L.Input(shape=X.shape, name="x"), in_place=True)
    net = Net.from_layers(L.Power(x, shift=1, name="y")).replace_layers("ReLU", lambda x: x * x)
    assert_close(net.apply({}, {}, {"x": X})[0]["y"], X * X + 1)


@pytest.mark.fast
def test_builder_sees_new_shapes_and_heir_keeps_name(base):
    def widen(x, spec):
        return L.Scale(L.InnerProduct(x, num_output=x.shape[1] + len(spec.name)))

    net = base.replace_layers("InnerProduct", widen)
    assert net.shapes["y"] == (5, 3 + 2 + 4)
    assert set(net.lr_mult) == {"fc", "fc/Scale1", "head", "head/Scale1"}


@pytest.mark.fast
def test_edit_keeps_implementations_and_reports_bad_arguments(base):
    jcaffe.layer("Times")(lambda cfg, params, x: 2 * x)
    net = Net.from_layers(L.ReLU(L.Times(L.Input(shape=X.shape, name="x")), name="y"))
    jcaffe.layer("Times")(lambda cfg, params, x: 3 * x)
    edited = net.insert_layers(lambda x: x + 1, after="Times")
    assert_close(edited.apply({}, {}, {"x": X})[0]["y"], relu(2 * X + 1))
    with pytest.raises(NetError, match=r'name or type "RELU"\. Did you mean'):
        base.replace_layers("RELU", L.Swish)
    with pytest.raises(NetError, match=r'"relu" \(ReLU\): build must return 1 top'):
        base.replace_layers("ReLU", lambda x: None)
    with pytest.raises(NetError, match="exactly one"):
        base.insert_layers(L.Swish)


@pytest.mark.fast
def test_builder_reuses_tops_and_shared_blocks(base, params):
    offset = L.Input(shape=(5, 1), name="offset")
    net = base.insert_layers(lambda x: x + offset, after="InnerProduct")
    net = net.insert_layers(lambda y: y + L.Slice(net.top("h"), ntop=2)[0], after="head")
    hidden = relu(X @ params["fc"]["weight"].T + Z[:, :1])
    expected = hidden @ params["head"]["weight"].T + Z[:, :1] + hidden[:, :2]
    assert_close(net.apply(params, {}, {"x": X, "offset": Z[:, :1]})[0]["y"], expected)
    block = Net.from_layers(L.Scale(L.Input(shape=(5, 4)), name="gain"))
    net = base.insert_layers(lambda x: block(x, shared=True), after=["fc", "relu"])
    assert set(net.lr_mult) == {"fc", "head", "gain"}


def create_siamese_net():
    hidden = L.InnerProduct(L.Input(shape=X.shape), num_output=3, name="fc")
    block = Net.from_layers(L.ReLU(hidden, name="relu"))
    left, right = (block(L.Input(shape=X.shape, name=s), prefix=f"{s}/", shared=True) for s in "lr")
    return Net.from_layers(left - right)


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net.replace_layers("InnerProduct", lambda x: L.InnerProduct(x, num_output=5)),
        lambda net: net.replace_layers("l/fc", lambda x: L.InnerProduct(x, num_output=3)),
        lambda net: net.replace_layers("InnerProduct", lambda x: L.PReLU(L.LayerNorm(x))),
        lambda net: net.replace_layers("ReLU", L.Swish).replace_layers("Swish", L.PReLU),
        lambda net: Net.from_string(net.to_prototxt()).insert_layers(
            L.BatchNorm, after="InnerProduct"
        ),
    ],
)
def test_edit_keeps_the_branches_of_a_siamese_net_shared(edit):
    net = edit(create_siamese_net())
    params, state = jax.eval_shape(net.init, jax.random.key(0))
    assert params and all(name.startswith("l/") for name in (*params, *state))


def test_edit_of_one_shared_layer_requires_param_names():
    net = create_siamese_net()
    with pytest.raises(NetError, match='shares its weights with "r/fc"'):
        net.replace_layers("l/fc", L.PReLU)
    separate = net.replace_layers("l/fc", lambda x: L.PReLU(x, param={"name": "slope"}))
    assert set(separate.lr_mult) == {"l/fc", "r/fc"}


@pytest.mark.parametrize("train", [None, False])
def test_block_with_train_false_keeps_its_test_behavior(train):
    x = L.Input(shape=X.shape, name="x")
    block = Net.from_layers(L.Dropout(L.BatchNorm(x, name="bn"), name="y"), train=train)
    key = jax.random.key(0)
    params, state = block.init(key)
    for top in block(x), block.top("y"):
        outputs, new_state = Net.from_layers(top, phase="train").apply(
            params, state, {"x": X}, key=key
        )
        is_unchanged = jax.tree.all(jax.tree.map(np.array_equal, state, new_state))
        assert is_unchanged == bool(np.all(outputs["y"])) == (train is False)


def test_parameter_takes_a_filler():
    fillers = {"a": None, "b": {"value": 2}, "c": jax.nn.initializers.constant(3)}
    net = Net.from_layers(*(L.Parameter(shape=(2,), filler=f, name=n) for n, f in fillers.items()))
    for each in net, Net.from_string(net.to_prototxt()):
        params, _ = each.init(jax.random.key(0))
        assert [params[name]["value"].tolist() for name in fillers] == [[0, 0], [2, 2], [3, 3]]
