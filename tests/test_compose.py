import jax
import numpy as np
import pytest

import jcaffe
from jcaffe.compose import layers as L
from jcaffe.errors import JcaffeWarning, NetError
from tests.support.compare import assert_close

X = np.random.default_rng(0).normal(size=(2, 3, 8, 6)).astype(np.float32)
GAUSSIAN = {"type": "gaussian", "std": 0.3}


def build_small_net():
    x = L.Input(shape=X.shape, name="data")
    h = L.Convolution(x, num_output=4, kernel_size=3, weight_filler=GAUSSIAN, name="conv")
    h = L.Pooling(L.ReLU(h, in_place=True), pool="AVE", kernel_size=2, stride=2, name="pool")
    a, b = L.Slice(h, ntop=2, name="half")
    y = L.InnerProduct(
        L.Eltwise(a, b, coeff=[1, -2]),
        num_output=5,
        weight_filler=GAUSSIAN,
        param=[{"lr_mult": 0}],
        name="fc",
    )
    return jcaffe.Net.from_layers(y, name='a "small" net')


def test_prototxt_round_trip_preserves_net():
    net = build_small_net()
    parsed = jcaffe.Net.from_string(net.to_prototxt())
    assert (parsed.shapes, parsed.lr_mult, parsed.name) == (net.shapes, net.lr_mult, net.name)
    assert {"conv", "pool", "half", "half_1", "Eltwise1"} < set(net.shapes)


def test_composed_net_matches_real_caffe(caffe, tmp_path):
    net = build_small_net()
    params, state = net.init(jax.random.key(0))
    (tmp_path / "net.prototxt").write_text(net.to_prototxt())
    net.save(tmp_path / "w", params, state)
    code = """
    net = caffe.Net("net.prototxt", "w", caffe.TEST)
    result = {"fc": net.forward(data=given)["fc"].copy()}
    """
    assert_close(net.apply(params, state, {"data": X})[0], caffe.run_python(code, X, tmp_path))


def test_new_head_on_trained_net_preserves_backbone(tmp_path):
    base_net = build_small_net()
    trained = base_net.init(jax.random.key(1))
    base_net.save(tmp_path / "w", *trained)
    net = jcaffe.Net.from_layers(
        L.InnerProduct(L.ReLU(base_net.top("pool")), num_output=2, name="head")
    )
    names = ["data", "conv", "ReLU1", "pool", "ReLU2", "head"]
    assert [node.name for node in net.plan.nodes] == names
    with pytest.warns(JcaffeWarning, match='"head"'):
        weights = net.load(tmp_path / "w", partial=True)
    before, after = (
        n.apply(*w, {"data": X}, outputs=["pool"])[0]
        for n, w in ((base_net, trained), (net, weights))
    )
    assert_close(after, before, 0)


def test_to_proto_handles_depth_beyond_recursion_limit():
    top = L.Input(shape=(1, 2))
    for _ in range(2000):
        top = L.ReLU(top)
    assert len(top.to_proto().layer) == 2001


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_outputs": 3}, 'num_outputs: unknown field. Did you mean "num_output"'),
        ({"weight_filler": {"typ": "x"}}, 'FillerParameter has no "typ"'),
        ({"weight_filler": "xavier"}, "must be a dict"),
        ({"num_output": "three"}, r'"fc" \(InnerProduct\): num_output'),
    ],
)
def test_invalid_field_error_names_field(fields, message):
    with pytest.raises(NetError, match=message):
        jcaffe.Net.from_layers(L.InnerProduct(L.Input(shape=(1, 2)), name="fc", **fields))


def test_in_place_layer_preserves_blob_with_later_consumer():
    x = L.Power(L.Input(shape=X.shape, name="data"), name="x")
    chain = L.Power(L.ReLU(x, in_place=True, name="relu"), shift=1, in_place=True)
    base_net = jcaffe.Net.from_layers(chain)
    assert base_net.outputs == ("x",)
    for before, after in ((x, chain), (base_net.top("x@x"), base_net.top("x"))):
        net = jcaffe.Net.from_layers(L.Concat(before, after, name="both"))
        concatenated = net.apply({}, {}, {"data": X})[0]["both"]
        assert_close(concatenated, np.concatenate([X, np.maximum(X, 0) + 1], axis=1))


def test_from_layers_rejects_list_of_tops():
    with pytest.raises(NetError, match="must be a Top"):
        jcaffe.Net.from_layers([L.Input(shape=(1, 2))])
