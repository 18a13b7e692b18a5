"""The layer contract, tested with user-defined layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.errors import JcaffeWarning, NetError

KEY = jax.random.key(0)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def build_net(*layers, **options):
    input_layer = (
        'name: "in" type: "Input" top: "x" top: "z" input_param { shape { dim: 2 dim: 3 } }'
    )
    return jcaffe.Net.from_string(
        "".join(f"layer {{ {t} }}\n" for t in (input_layer, *layers)), **options
    )


def compute_output(net, **options):
    return net.apply(*net.init(KEY), {"x": X}, outputs=["y"], **options)[0]["y"]


def test_custom_parameter_block_needs_no_proto_file():
    @jcaffe.config("times_param")
    class TimesParameter:
        factor: float
        offsets: tuple[int, ...] = ()

    @jcaffe.layer("Times", config=TimesParameter)
    def times(cfg, params, x):
        return cfg.factor * x + sum(cfg.offsets)

    layer_text = 'name: "t" type: "Times" bottom: "x" top: "y"'
    net = build_net(layer_text + " times_param { factor: 2 offsets: [1, 4] }")
    np.testing.assert_array_equal(compute_output(net), 2 * X + 5)
    assert times(TimesParameter(factor=3), {}, 2) == 6
    assert jcaffe.registry.get("Times") is times
    assert {"Times", "ReLU"} <= set(jcaffe.registry.list_types())
    with pytest.raises(NetError, match=r'layer "t" \(Times\).*factor'):
        build_net(layer_text)


def test_unknown_type_suggests_closest_match():
    with pytest.raises(NetError, match=r'"InerProduct"\. Did you mean "InnerProduct"'):
        build_net('type: "InerProduct" bottom: "x" top: "y"')


def test_legacy_type_name_resolves_to_layer():
    assert jcaffe.registry.get("MYMAXOUT") is jcaffe.registry.get("Maxout")


def test_misspelled_declaration_is_rejected():
    with pytest.raises(TypeError, match='Did you mean "bottoms"'):
        jcaffe.layer("A", bottom=2)


@pytest.mark.parametrize(
    ("declarations", "layer_text", "message"),
    [
        ({}, 'bottom: "x" bottom: "z" top: "y"', "takes 1 bottom, not 2"),
        ({"bottoms": (2, None)}, 'bottom: "x" top: "y"', "takes at least 2 bottoms, not 1"),
        ({"tops": (1, 2)}, 'bottom: "x" top: "a" top: "b" top: "c"', "takes 1 to 2 tops, not 3"),
        ({"pairwise": True}, 'bottom: "x" bottom: "z" top: "y"', "takes 2 tops, not 1"),
        ({"tops": 2}, 'bottom: "x" top: "a" top: "b"', "must return a tuple of arrays"),
        ({"params": ("w",)}, 'bottom: "x" top: "y"', "has no def_init"),
    ],
)
def test_declarations_are_enforced(declarations, layer_text, message):
    jcaffe.layer("Same", **declarations)(lambda cfg, params, x: x)
    with pytest.raises(NetError, match=message):
        build_net(f'type: "Same" {layer_text}')


def test_reregistration_affects_only_new_nets():
    layer_text = 'type: "Times" bottom: "x" top: "y"'
    doubling_layer = jcaffe.layer("Times")(lambda cfg, params, x: 2 * x)
    earlier_net = build_net(layer_text)
    doubling_layer.def_backward(lambda cfg, params, x, y, dy: ({}, 0 * dy))
    jcaffe.layer("Times")(lambda cfg, params, x: 3 * x)
    np.testing.assert_array_equal(compute_output(build_net(layer_text)), 3 * X)
    dx = jax.grad(lambda x: earlier_net.apply({}, {}, {"x": x}, outputs=["y"])[0]["y"].sum())(X)
    np.testing.assert_array_equal(dx, np.full((2, 3), 2))


def test_engines_are_selected_by_type_or_layer_name():
    jcaffe.layer("ReLU", engine="odd")(lambda cfg, params, x: x + 1)
    layers = ['name: "a" type: "ReLU" bottom: "x" top: "h"', 'type: "ReLU" bottom: "h" top: "y"']
    for engines, expected_offset in (({}, 0), ({"a": "odd"}, 1), ({"ReLU": "odd"}, 2)):
        np.testing.assert_array_equal(
            compute_output(build_net(*layers, engines=engines)), X + expected_offset
        )
    with pytest.raises(NetError, match=r'no engine "even".*odd'):
        build_net(*layers, engines={"ReLU": "even"})
    with pytest.raises(NetError, match=r'"Relu".*Did you mean "ReLU"'):
        build_net(*layers, engines={"Relu": "odd"})


def test_preferred_engine_is_default_for_new_nets():
    jcaffe.layer("ReLU", engine="odd")(lambda cfg, params, x: x + 1)
    layer_text = 'type: "ReLU" bottom: "x" top: "y"'
    earlier_net = build_net(layer_text)
    jcaffe.registry.prefer("ReLU", "odd")
    np.testing.assert_array_equal(compute_output(earlier_net), X)
    for engines in ({}, {"ReLU": "odd"}):
        np.testing.assert_array_equal(compute_output(build_net(layer_text, engines=engines)), X + 1)
    with pytest.raises(NetError, match='no engine "even"'):
        jcaffe.registry.prefer("ReLU", "even")


def test_prefer_accepts_type_alias():
    jcaffe.layer("Step", "Stair")(lambda cfg, params, x: x)
    jcaffe.layer("Step", "Stair", engine="odd")(lambda cfg, params, x: x + 1)
    jcaffe.registry.prefer("Stair", "odd")
    for layer_type in ("Step", "Stair"):
        np.testing.assert_array_equal(
            compute_output(build_net(f'type: "{layer_type}" bottom: "x" top: "y"')), X + 1
        )


def test_custom_loss_has_default_weight_without_top():
    jcaffe.layer("Total", loss=True)(lambda cfg, params, x: x.sum())
    net = build_net(
        'type: "Total" bottom: "x"', 'type: "Total" bottom: "z" top: "t" loss_weight: 2'
    )
    loss, (out, _) = net.loss({}, {}, {"x": X, "z": X})
    assert loss == 45
    assert list(out) == ["t"]


def test_nondifferentiable_layer_has_zero_gradient():
    jcaffe.layer("Sign", differentiable=False)(lambda cfg, params, x: x * x)
    net = build_net('type: "Sign" bottom: "x" top: "y" loss_weight: 1')
    dx = jax.grad(lambda x: net.loss({}, {}, {"x": x}, outputs=[])[0])(X)
    assert not dx.any()


def test_state_is_returned_separately_and_saved_in_declared_order(tmp_path):
    @jcaffe.layer(
        "Count", params=("gain",), state=("calls",), carry=("last",), order=("calls", "gain")
    )
    def count(cfg, params, x, *, state):
        return params["gain"] * x, {"calls": state["calls"] + 1, "last": x}

    @count.def_init
    def init(cfg, key, x):
        return {"gain": jnp.full(3, 2.0), "calls": jnp.zeros(1), "last": jnp.zeros(x.shape)}

    net = build_net('name: "c" type: "Count" bottom: "x" top: "y"')
    params, state = net.init(KEY)
    _, new_state = net.apply(params, state, {"x": X}, outputs=["y"])
    assert (state["c"]["calls"], new_state["c"]["calls"], list(params["c"])) == (0, 1, ["gain"])
    net.save(tmp_path / "w", params, new_state)
    stored = jcaffe.formats.read_weights(tmp_path / "w")[-1]
    assert [blob.data.tolist() for blob in stored.blobs] == [[1], [2, 2, 2]]
    assert not net.load(tmp_path / "w")[1]["c"]["last"].any()


def test_stochastic_layer_requires_key_and_is_invariant_to_pruning():
    jcaffe.layer("Noise")(lambda cfg, params, x, *, key: jax.random.normal(key, x.shape))
    net = build_net(*(f'name: "{t}" type: "Noise" bottom: "x" top: "{t}"' for t in "wy"))
    outputs, _ = net.apply({}, {}, {"x": X}, key=KEY, outputs=["w", "y"])
    np.testing.assert_array_equal(compute_output(net, key=KEY), outputs["y"])
    assert (outputs["w"] != outputs["y"]).all()
    with pytest.raises(NetError, match=r'layer "y".*pass key='):
        compute_output(net)


def test_parameter_block_of_other_type_warns():
    with pytest.warns(JcaffeWarning, match=r'"r".*power_param has no effect'):
        build_net('name: "r" type: "ReLU" bottom: "x" top: "y" power_param { scale: 2 }')


def test_train_parameter_need_not_be_keyword_only():
    @jcaffe.layer("Mode")
    def mode(cfg, params, x, train=False):
        return x + train

    text = 'input: "x" input_shape { dim: 1 } layer { type: "Mode" bottom: "x" top: "y" }'
    assert jcaffe.Net.from_string(text, "train").apply({}, {}, {"x": np.zeros(1)})[0]["y"] == 1


@pytest.mark.parametrize(
    ("type_name", "expects_suggestion"), [("Convolutoin", True), ("PwAttend", False)]
)
def test_only_similar_type_names_are_suggested(type_name, expects_suggestion):
    with pytest.raises(NetError, match="unknown layer type") as raised:
        jcaffe.registry.get(type_name)
    assert ("Did you mean" in str(raised.value)) == expects_suggestion
