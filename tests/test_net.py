"""Building and running nets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jcaffe
from jcaffe.errors import DataError, JcaffeWarning, NetError, WeightsError
from tests.support.compare import assert_close

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
INPUT = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 4 dim: 3 } } }\n'


def make_fc_layer(name, bottom, top, fields="", width=3):
    return f"""layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{top}" {fields}
        inner_product_param {{ num_output: {width} weight_filler {{ type: "gaussian" }} }} }}\n"""


def build_net(*layers, **options):
    net = jcaffe.Net.from_string(INPUT + "".join(layers), **options)
    return net, *net.init(KEY)


def compute_gradients(net, params):
    return jax.grad(lambda p, x: net.loss(p, {}, {"x": x})[0], (0, 1))(params, X)


@pytest.mark.parametrize(
    ("rules", "options", "is_included"),
    [
        ("include { phase: TRAIN }", {}, False),
        ("include { phase: TRAIN }", {"phase": "train"}, True),
        ("exclude { phase: TEST }", {}, False),
        ("include { phase: TRAIN } include { min_level: 2 }", {"level": 2}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 3}, False),
        ('include { stage: "a" stage: "b" }', {"stages": ["a"]}, False),
        ('include { stage: "a" stage: "b" }', {"stages": ["b", "a"]}, True),
        ('include { not_stage: "a" }', {"stages": ["a"]}, False),
        ("phase: TRAIN", {}, True),
    ],
)
def test_include_and_exclude_rules_select_layers(rules, options, is_included):
    assert (
        "y" in build_net(make_fc_layer("fc", "x", "y", rules), **options)[0].outputs
    ) == is_included


def test_definition_stages_are_merged_and_phase_is_overridden():
    rules = 'include { phase: TEST stage: "a" stage: "b" }'
    net, *_ = build_net(
        'state { phase: TRAIN stage: "a" }', make_fc_layer("fc", "x", "y", rules), stages=["b"]
    )
    assert net.outputs == ("y",)


def test_layer_phase_overrides_net_phase():
    net, *_ = build_net('layer { type: "Dropout" bottom: "x" top: "y" phase: TRAIN }')
    assert not net.apply({}, {}, {"x": X}, key=KEY)[0]["y"].all()


def test_in_place_layer_preserves_earlier_blob_versions():
    net, params, _ = build_net(
        make_fc_layer("fc", "x", "h"),
        'layer { name: "copy" type: "Power" bottom: "h" top: "before" }',
        'layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }',
    )
    out, _ = net.apply(params, {}, {"x": X}, outputs=["before", "h@fc", "h"])
    linear = X @ np.asarray(params["fc"]["weight"]).T
    assert_close(out, {"before": linear, "h@fc": linear, "h": np.maximum(linear, 0)})
    assert net.outputs == ("before", "h")


def test_in_place_layer_accepts_input_blob():
    net, *_ = build_net('layer { type: "Power" bottom: "x" top: "x" power_param { scale: 2 } }')
    assert_close(net.apply({}, {}, {"x": X})[0], {"x": 2 * X})


def test_intermediate_blob_can_be_fed_and_differentiated():
    net, params, _ = build_net(
        make_fc_layer("a", "x", "h"), make_fc_layer("b", "h", "y", "loss_weight: 2")
    )
    w = np.asarray(params["b"]["weight"])
    assert_close(net.apply(params, {}, {"h": X})[0]["y"], X @ w.T)
    zeros = {"h": jnp.zeros((4, 3)), "x": jnp.zeros((4, 3))}
    grads = jax.grad(lambda n: net.loss(params, {}, {"x": X}, nudges=n)[0])(zeros)
    dh = np.full((4, 3), 2) @ w
    assert_close(grads, {"h": dh, "x": dh @ np.asarray(params["a"]["weight"])})


def test_shared_parameters_are_stored_once_and_accumulate_gradients():
    shared = 'param { name: "w" } param { name: "b" }'
    net, params, _ = build_net(
        make_fc_layer("a", "x", "h", shared),
        make_fc_layer("b", "h", "y", shared + " loss_weight: 1"),
    )
    assert list(params) == ["a"]

    def compute_reference_loss(p):
        return ((X @ p["weight"].T + p["bias"]) @ p["weight"].T + p["bias"]).sum()

    assert_close(
        compute_gradients(net, params)[0]["a"], jax.grad(compute_reference_loss)(params["a"])
    )


def test_permissive_sharing_reshapes_parameter_and_shares_lr_mult():
    net, params, _ = build_net(
        make_fc_layer("a", "x", "h", 'param { name: "w" }', width=2),
        make_fc_layer("b", "h", "y", 'param { name: "w" share_mode: PERMISSIVE lr_mult: 5 }'),
    )
    w = np.asarray(params["a"]["weight"])
    assert_close(net.apply(params, {}, {"x": X})[0]["y"], X @ w.T @ w.reshape(3, 2).T)
    assert net.lr_mult == {"a": {"weight": 5, "bias": 1}, "b": {"bias": 1}}


@pytest.mark.parametrize("force_backward", [False, True])
def test_force_backward_overrides_lr_mult_and_propagate_down(force_backward):
    net, params, _ = build_net(
        f"force_backward: {str(force_backward).lower()}\n",
        make_fc_layer("a", "x", "h"),
        make_fc_layer("b", "h", "y", "param { lr_mult: 0 } propagate_down: false loss_weight: 1"),
    )
    dparams, dx = compute_gradients(net, params)
    assert dparams["b"]["bias"].all()
    assert [g.any() for g in (dparams["b"]["weight"], dparams["a"]["weight"], dx)] == [
        force_backward
    ] * 3


def test_lr_mult_masks_optax_optimizer():
    net, params, _ = build_net(make_fc_layer("a", "x", "y", "param { lr_mult: 0 } loss_weight: 1"))
    adamw = optax.masked(optax.adamw(0.1, weight_decay=0.5), jax.tree.map(bool, net.lr_mult))
    updates, _ = adamw.update(compute_gradients(net, params)[0], adamw.init(params), params)
    assert not updates["a"]["weight"].any()
    assert updates["a"]["bias"].all()


def test_consumed_loss_top_is_counted_once():
    net, *_ = build_net(
        'layer { type: "Power" bottom: "x" top: "h" loss_weight: 2 }',
        'layer { type: "Power" bottom: "h" top: "y" loss_weight: 0.5 }',
    )
    assert_close(net.loss({}, {}, {"x": X})[0], 2.5 * X.sum())


def test_net_runs_in_float64(float64):
    net, *_ = build_net(make_fc_layer("fc", "x", "y"))
    params, state = net.init(KEY, jnp.float64)
    y = net.apply(params, state, {"x": X.astype(float) / 3})[0]["y"]
    assert_close(y, X.astype(float) / 3 @ np.asarray(params["fc"]["weight"]).T, 1e-14)


CLASSIFIER = (
    'layer { type: "Input" top: "label" input_param { shape { dim: 4 } } }',
    'layer { type: "Reshape" bottom: "label" top: "rows" reshape_param { shape { dim: [4, 1] } } }',
    make_fc_layer("fc", "x", "y", width=1000),
    'layer { name: "cost" type: "SoftmaxWithLoss" bottom: "y" bottom: "rows" top: "loss" }',
)


def test_bfloat16_keeps_weights_losses_and_labels_exact():
    net, params, _ = build_net(*CLASSIFIER, compute_dtype="bfloat16")
    batch = {"x": X, "label": np.array([999, 997, 257, 3])}
    (loss, (out, _)), grads = jax.value_and_grad(net.loss, has_aux=True)(
        params, {}, batch, outputs=["y"]
    )
    assert (out["y"].dtype, loss.dtype) == (jnp.bfloat16, jnp.float32)
    assert grads["fc"]["bias"].dtype == jnp.float32
    assert sorted(np.flatnonzero(grads["fc"]["bias"] < 0)) == [3, 257, 997, 999]


def test_out_of_range_label_raises_eagerly_and_returns_nan_under_jit():
    net, params, _ = build_net(*CLASSIFIER)
    batch = {"x": X, "label": np.array([1, 1000, 2, 3])}
    for loss_fn in (net.loss, jax.grad(net.loss, has_aux=True)):
        with pytest.raises(DataError, match=r'"cost".*label 1000 is out of range for 1000 classes'):
            loss_fn(params, {}, batch)
    assert np.isnan(jax.jit(net.loss)(params, {}, batch)[0])


FILTERED = (
    'layer { type: "Input" top: "keep" input_param { shape { dim: 4 } } }',
    make_fc_layer("a", "x", "h"),
    'layer { name: "rows" type: "Filter" bottom: "h" bottom: "keep" top: "kept" }',
    make_fc_layer("b", "kept", "y", "loss_weight: 1"),
)


@pytest.mark.parametrize("keep", [[0, 1, 0, 1], [1, 1, 1, 0], [0, 0, 0, 0]])
def test_gradient_propagates_through_filter_layer(keep):
    net, params, _ = build_net(*FILTERED)
    reference_net, *_ = build_net(
        make_fc_layer("a", "x", "h"), make_fc_layer("b", "h", "y", "loss_weight: 1")
    )
    rows = X[np.array(keep, bool)]
    actual = jax.grad(net.loss, has_aux=True)(params, {}, {"x": X, "keep": np.array(keep)})
    assert_close(actual, jax.grad(reference_net.loss, has_aux=True)(params, {}, {"x": rows}))


def test_shapes_option_replaces_missing_data_source():
    text = """layer { name: "db" type: "HDF5Data" top: "x" top: "label"
                      hdf5_data_param { source: "gone.txt" batch_size: 8 } }"""
    with pytest.raises(DataError, match=r'"db".*gone\.txt.*shapes= or --shape'):
        jcaffe.Net.from_string(text)
    assert jcaffe.Net.from_string(text, shapes={"x": (2, 5)}).inputs == {"x": (2, 5), "label": (2,)}


def test_batch_size_may_vary_but_feature_mismatch_raises():
    net, params, _ = build_net(make_fc_layer("fc", "x", "y"))
    assert net.apply(params, {}, {"x": X[:1]})[0]["y"].shape == (1, 3)
    with pytest.raises(NetError, match=r'"fc" \(InnerProduct\): weight expects 3 inputs.*gives 2'):
        net.apply(params, {}, {"x": X[:, :2]})


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([make_fc_layer("a", "ex", "y")], r'<string>:2: layer "a".*bottom "ex".*Did you mean "x"'),
        (
            [make_fc_layer("a", "x", "y"), make_fc_layer("b", "x", "y")],
            r'"b".*top "y" is already written',
        ),
        ([make_fc_layer("a", "x", "y", width=0)], r'num_output.*it reads "x" \(4, 3\)'),
        (
            [make_fc_layer("a", "x", "y", "param {} param {} param {}")],
            "param is given 3 times, for 2 blobs",
        ),
        (
            [make_fc_layer("a", "x", "y", "loss_weight: [1, 2]")],
            "loss_weight is given 2 times, for 1",
        ),
        (
            [make_fc_layer("a", "x", "y", "propagate_down: [true, true]")],
            "propagate_down is given 2",
        ),
        ([make_fc_layer("a", "x", "y", "include {} exclude {}")], "not both"),
        (
            [make_fc_layer(n, "x", n, 'param { name: "w" }', len(n)) for n in ("a", "bb")],
            r"\(1, 3\), not \(2",
        ),
        (
            [make_fc_layer(f"m{i}", "x", i, f'param {{ name: "w" lr_mult: {i} }}') for i in "12"],
            "lr_mult is 1",
        ),
        ([make_fc_layer("a", "x", "y").replace("gaussian", "gausian")], 'Did you mean "gaussian"'),
    ],
)
def test_invalid_definition_raises_at_build_time(layers, message):
    with pytest.raises(NetError, match=message):
        jcaffe.Net.from_string(INPUT + "".join(layers))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({}, {}, 'inputs has no "x"'),
        ({"xx": X}, {}, 'no blob "xx". Did you mean "x"'),
        ({"x": X}, {"outputs": ["why"]}, 'no blob "why"'),
        (X, {}, "must be a dict"),
        ({"x": X * 1j}, {}, '"x" must hold real numbers'),
        ({"x": np.array([["a"]])}, {}, '"x" must hold real numbers'),
        ({"x": None}, {}, '"x": None'),
        ({"x": X}, {"nudges": {"y": np.zeros((5, 1, 1))}}, 'the nudge of "y"'),
    ],
)
def test_invalid_apply_arguments_raise(inputs, options, message):
    net, params, _ = build_net(make_fc_layer("a", "x", "y"))
    with pytest.raises(NetError, match=message):
        net.apply(params, {}, inputs, **options)


def test_invalid_argument_types_raise():
    net, params, state = build_net(make_fc_layer("a", "x", "y"))
    with pytest.raises(NetError, match="two dicts"):
        net.apply((params, state), state, {"x": X})
    with pytest.raises(NetError, match="must be integers"):
        net.replace(shapes={"x": (None, 3)})
    with pytest.raises(NetError, match="from_prototxt"):
        jcaffe.Net("net.prototxt")


def test_big_endian_input_matches_little_endian():
    net, params, state = build_net(make_fc_layer("a", "x", "y"))
    big, little = (net.apply(params, state, {"x": np.asarray(X, t)}) for t in (">f4", "<f4"))
    assert_close(big, little, 0)


@pytest.mark.parametrize("name", ["w.caffemodel", "w.caffemodel.h5"])
def test_weights_round_trip_with_sharing_and_state(tmp_path, name):
    net, params, state = build_net(
        make_fc_layer("a", "x", "h", 'param { name: "w" }'),
        'layer { name: "bn" type: "BatchNorm" bottom: "h" top: "h" }',
        make_fc_layer("b", "h", "y", 'param { name: "w" }'),
        phase="train",
    )
    state = net.apply(params, state, {"x": X})[1]
    net.save(tmp_path / name, params, state)
    assert_close(net.load(tmp_path / name), (params, state), 0)


def test_partial_load_keeps_initial_values_of_new_layers(tmp_path):
    base_net, trained, _ = build_net(make_fc_layer("a", "x", "h"), make_fc_layer("head", "h", "y"))
    base_net.save(tmp_path / "w", trained, {})
    net, *_ = build_net(make_fc_layer("a", "x", "h"), make_fc_layer("new", "h", "y"))
    initial_weights = net.init(jax.random.key(1))
    with pytest.warns(JcaffeWarning, match='no weights for "new"; unused in the file: "head"'):
        params, _ = net.load(tmp_path / "w", partial=initial_weights)
    assert_close(params, {"a": trained["a"], "new": initial_weights[0]["new"]}, 0)
    with pytest.raises(WeightsError, match="No layer matches"):
        build_net(make_fc_layer("other", "x", "y"))[0].load(tmp_path / "w", partial=True)


def test_save_rejects_mismatched_shape(tmp_path):
    net, params, _ = build_net(make_fc_layer("a", "x", "y", width=2))
    params["a"]["weight"] = params["a"]["weight"].T
    with pytest.raises(WeightsError, match=r'"weight" needs the shape \(2, 3\)'):
        net.save(tmp_path / "w", params, {})
    assert not list(tmp_path.iterdir())


def test_inline_blobs_override_fillers():
    blobs = "blobs { shape { dim: [1, 3] } data: [1, 2, 3] } blobs { shape { dim: 1 } data: 4 }"
    _, params, _ = build_net(make_fc_layer("a", "x", "y", blobs, width=1))
    assert_close(params["a"], {"weight": np.array([[1, 2, 3]]), "bias": np.array([4])}, 0)


def test_predictor_matches_apply():
    net, params, state = build_net(make_fc_layer("a", "x", "h"), make_fc_layer("b", "h", "y"))
    predict = net.predictor(params, state, outputs=["h", "y"])
    assert_close(predict({"x": X}), net.apply(params, state, {"x": X}, outputs=["h", "y"])[0])


def test_unsupported_dtype_is_rejected():
    net = jcaffe.Net.from_string('layer { name: "p" type: "Parameter" top: "p" }')
    for dtype, message in (("float64", "enable_x64"), ("int32", "float type")):
        with pytest.raises(NetError, match=message):
            net.init(jax.random.key(0), dtype)
    with pytest.raises(NetError, match="compute_dtype"):
        net.replace(compute_dtype="int8")


def test_aliased_initial_blobs_can_be_donated():
    net = jcaffe.Net.from_string(
        'input: "x" input_shape { dim: [2, 3] } layer { name: "it" type: "LSTM" bottom: "x" '
        'bottom: "x" top: "h" recurrent_param { num_output: 2 } }'
    )
    _, state = net.init(jax.random.key(0))
    updated = jax.jit(lambda tree: jax.tree.map(jnp.cos, tree), donate_argnums=0)(state)
    assert_close(updated, {"it": {"h": np.ones((3, 2)), "c": np.ones((3, 2))}})


def test_error_names_input_without_shape():
    text = """layer { name: "in" type: "Input" top: "x" }
              layer { name: "prob" type: "Softmax" bottom: "x" top: "y" }"""
    with pytest.raises(NetError, match=r'"x" \(\)\. Give that input a shape'):
        jcaffe.Net.from_string(text)
    assert jcaffe.Net.from_string(text, shapes={"x": (2, 3)}).shapes["y"] == (2, 3)
