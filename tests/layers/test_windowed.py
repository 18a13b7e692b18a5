"""The convolution, pooling and normalisation layers in complete nets, against real Caffe."""

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe.errors import JcaffeWarning, NetError
from tests.support.compare import assert_close

BLOCKS = {
    "Convolution": "convolution",
    "Deconvolution": "convolution",
    "Im2col": "convolution",
    "BatchNorm": "batch_norm",
}
IMAGES = (2, 4, 7, 9)


def define_net(kind, settings, *shapes, tops=("y",)):
    names = "xz"[: len(shapes)]
    inputs = "".join(
        f'input: "{name}" input_shape {{ dim: {list(shape)} }} '
        for name, shape in zip(names, shapes, strict=True)
    )
    block = f"{BLOCKS.get(kind, kind.lower())}_param {{ {settings} }}"
    connections = f"bottom: {list(names)} top: {list(tops)}"
    return (
        f'force_backward: true {inputs} layer {{ name: "it" type: "{kind}" {connections} {block} }}'
    )


def run_passes(net, params, state, inputs, dy):
    def forward(params, inputs):
        out, new = net.apply(params, state, inputs, key=jax.random.key(1))
        return out["y"], (out, new)

    def run_forward_backward(params, inputs):
        _, pullback, (out, new) = jax.vjp(forward, params, inputs, has_aux=True)
        return out, new, *pullback(dy)

    return jax.jit(run_forward_backward)(params, inputs)


def make_random_case(definition):
    net, rng = jcaffe.Net.from_string(definition, "train"), np.random.default_rng(0)
    trees = {"param": {}, "state": {}}
    for ref in net.plan.parameter_refs:
        trees[ref.kind].setdefault("it", {})[ref.name] = rng.random(ref.shape, np.float32)
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in net.inputs.items()}
    dy = rng.standard_normal(net.shapes["y"], np.float32)
    return net, trees["param"], trees["state"], inputs, dy


CASES = [
    define_net("Convolution", "num_output: 6 kernel_h: 3 kernel_w: 2 pad_h: 1 group: 2", IMAGES),
    define_net("Convolution", "num_output: 3 kernel_size: 2 stride: 2 dilation: 3 axis: 2", IMAGES),
    define_net(
        "Deconvolution", "num_output: 6 kernel_size: [4, 3] stride: 2 pad: 1 group: 2", IMAGES
    ),
    define_net("Im2col", "kernel_size: [2, 3] stride: [2, 1] pad: 1 dilation: 2", IMAGES),
    define_net("Pooling", "kernel_size: 2 stride: 2", IMAGES, tops=("y", "mask")),
    define_net("Pooling", "pool: AVE kernel_h: 3 kernel_w: 4 stride: 3 pad_h: 2 pad_w: 0", IMAGES),
    define_net("Pooling", "pool: AVE global_pooling: true", IMAGES),
    define_net("SPP", "pyramid_height: 2", IMAGES),
    define_net("SPP", "pyramid_height: 1 pool: AVE", IMAGES),
    define_net("LRN", "local_size: 3 k: 2", IMAGES),
    define_net("LRN", "norm_region: WITHIN_CHANNEL beta: 0.6", IMAGES),
    define_net("BatchNorm", "moving_average_fraction: 0.9", IMAGES),
    define_net("BatchNorm", "use_global_stats: true", (5, 3)),
    define_net("Scale", "bias_term: true num_axes: 2", IMAGES),
    define_net("Scale", "axis: 0", IMAGES, (2, 4)),
    define_net("Bias", "axis: -2 num_axes: -1", IMAGES),
]


def test_windowed_layers_match_caffe(caffe, tmp_path):
    cases, given = [make_random_case(definition) for definition in CASES], []
    for i, (net, params, state, inputs, dy) in enumerate(cases):
        (tmp_path / f"{i}.prototxt").write_text(CASES[i].replace("'", '"'))
        given.append(([ref.read(params, state) for ref in net.plan.parameter_refs], inputs, dy))
    code = """
        result = []
        for i, (blobs, inputs, dy) in enumerate(given):
            net = caffe.Net("%d.prototxt" % i, caffe.TRAIN)
            for blob, value in zip(net.layer_dict["it"].blobs, blobs):
                blob.data[...] = value
            out = {name: value.copy() for name, value in net.forward(**inputs).items()}
            net.blobs["y"].diff[...] = dy
            dx = {name: value.copy() for name, value in net.backward().items()}
            blobs = [(b.data.copy(), b.diff.copy()) for b in net.layer_dict["it"].blobs]
            result.append((out, dx, blobs))
    """
    results = caffe.run_python(code, given, cwd=tmp_path)
    for definition, case, (out, dx, blobs) in zip(CASES, cases, results, strict=True):
        actual_out, state, dparams, actual_dx = run_passes(*case)
        refs = case[0].plan.parameter_refs
        expected = [blob[ref.kind == "param"] for ref, blob in zip(refs, blobs, strict=True)]
        actual = actual_out, actual_dx, [ref.read(dparams, state) for ref in refs]
        assert_close(actual, (out, dx, expected), 1e-5, definition)


@pytest.mark.parametrize("phase", ["train", "test"])
def test_stochastic_pooling_mean_and_gradient(phase):
    settings = "pool: STOCHASTIC kernel_h: 1 kernel_w: 3 stride_h: 1 stride_w: 2"
    net = jcaffe.Net.from_string(define_net("Pooling", settings, (2, 2, 900, 4)), phase)
    x = np.broadcast_to(np.float32([1, 0, 3, 2]), (2, 2, 900, 4))
    case = {}, {}, {"x": x}, np.random.default_rng(0).random(net.shapes["y"], np.float32)
    custom = run_passes(net, *case)
    y = np.asarray(custom[0]["y"])
    np.testing.assert_allclose(y.mean((0, 1, 2)), [10 / 4, 13 / 5], atol=0.05)
    assert len(np.unique(y[..., 0])) == (2 if phase == "train" else 1)
    assert_close(custom, run_passes(net.replace(backward="auto"), *case), 1e-6)


def test_batch_norm_with_its_own_scale_stores_averages():
    net, params, state, inputs, dy = make_random_case(
        define_net("BatchNorm", "scale_bias: true moving_average_fraction: 0.75", (6, 3))
    )
    state["it"]["factor"] = np.ones(1, np.float32)
    custom, x, layer_params = run_passes(net, params, state, inputs, dy), inputs["x"], params["it"]
    y = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * layer_params["scale"] + layer_params["bias"]
    assert_close(custom[0]["y"], y, 1e-5)
    assert_close(custom[1]["it"]["mean"], 0.75 * state["it"]["mean"] + 0.25 * x.mean(0), 1e-5)
    assert custom[1]["it"]["factor"] == 1
    assert_close(custom, run_passes(net.replace(backward="auto"), params, state, inputs, dy), 1e-5)


@pytest.mark.parametrize(
    ("settings", "size"),
    [("", (4, 5)), ("round_mode: FLOOR", (3, 4)), ("ceil_mode: false", (3, 4)), ("pad: 1", (4, 5))],
)
def test_pooled_size_rounds_up_by_default(settings, size):
    net = jcaffe.Net.from_string(
        define_net("Pooling", f"kernel_size: 2 stride: 2 {settings}", IMAGES)
    )
    assert net.shapes["y"][2:] == size


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Convolution", "kernel_size: 1", "num_output must be given"),
        ("Convolution", "num_output: 2", "kernel_size must be given"),
        ("Convolution", "num_output: 3 kernel_size: 1 group: 2", "group 2 must divide"),
        ("Convolution", "num_output: 2 kernel_size: 8 stride: 3", "the kernel spans"),
        ("Convolution", "num_output: 2 kernel_size: 1 stride_h: 2", "given together"),
        ("Convolution", "num_output: 2 kernel_size: 1 stride: 0", "stride must be positive"),
        ("Convolution", "num_output: 2 kernel_size: [1, 1, 1]", "given 3 times"),
        ("Convolution", "num_output: 2 kernel_size: 1 kernel_h: 1 kernel_w: 1", "not both"),
        ("Deconvolution", "num_output: 2 kernel_size: 1 pad: 4", "pad is too large"),
        ("Pooling", "kernel_size: 1 stride: 5", "round_mode: FLOOR"),
        ("Pooling", "kernel_size: 2 pad: 2", "smaller than the kernel"),
        ("Pooling", "kernel_size: 9", "too large"),
        ("Pooling", "kernel_size: 2 global_pooling: true", "takes no kernel_size"),
        ("SPP", "pyramid_height: 4", "pyramid_height 4 is too large"),
        ("LRN", "local_size: 4", "must be odd"),
        ("Scale", "axis: 3 num_axes: 2", "do not fit"),
    ],
)
def test_invalid_config_error_names_layer(kind, settings, message):
    with pytest.raises(NetError, match=f'layer "it".*{message}'):
        jcaffe.Net.from_string(define_net(kind, settings, IMAGES))


def test_k_within_channel_is_ignored_with_warning():
    with pytest.warns(JcaffeWarning, match="k has no effect"):
        jcaffe.Net.from_string(define_net("LRN", "norm_region: WITHIN_CHANNEL k: 2", IMAGES))
