"""FlowNet's layers and its successors', against loops, JAX's own resizing and OpenCV 4."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates

from jcaffe import Net, dnn
from jcaffe.errors import JcaffeWarning, NetError, WeightsError
from jcaffe.testing import check_layer
from tests.onnx.models import assert_onnx_matches_layer
from tests.support.compare import assert_close
from tests.support.layer_passes import build_layer_net
from tests.support.one_layer import OneLayer, sample_normal

X, OTHER = sample_normal(2, 3, 6, 9), sample_normal(2, 3, 6, 9, seed=1)
FLOW = np.round(sample_normal(2, 2, 6, 9, seed=2) * 8) / 4  # Many points lie exactly on an edge.
POSITIONS = np.indices((6, 9), np.float32)[::-1]


def create_resample(fields, *bottoms):
    return OneLayer(f'type: "Resample" resample_param {{ {fields} }}', X, *bottoms)


@pytest.mark.parametrize(
    ("fields", "size", "method", "antialias"),
    [
        ("height: 10 width: 15 factor: 2", (10, 15), "linear", False),
        ("height: 2 width: 3 type: CUBIC", (2, 3), "cubic", True),
        ("height: 4 width: 6 antialias: false", (4, 6), "linear", False),
        ("factor: 2 type: NEAREST", (12, 18), "nearest", False),
    ],
)
def test_resample_with_equal_steps_matches_jax_resize(fields, size, method, antialias, tmp_path):
    layer = create_resample(fields)
    assert_close(layer.run_jcaffe(), jax.image.resize(X, (2, 3, *size), method, antialias), 1e-5)
    assert_onnx_matches_layer(tmp_path, layer)


def test_resample_antialiases_large_reduction():
    x = sample_normal(1, 2, 40, 60)
    actual = OneLayer('type: "Resample" resample_param { factor: 0.1 }', x).run_jcaffe()
    assert_close(actual, jax.image.resize(x, (1, 2, 4, 6), "linear"), 1e-5)


def test_resample_offsets_each_axis_by_other_axis_step(tmp_path):
    (s, t), (rows, columns) = (6 / 8, 9 / 4), np.indices((6, 9))
    linear, nearest = np.zeros((2, 2, 3, 8, 4))
    for i, j in np.ndindex(8, 4):
        row, column = s * i + (t - 1) / 2, t * j + (s - 1) / 2
        weights = (1 - abs(rows - row) / s).clip(0) * (1 - abs(columns - column) / t).clip(0)
        linear[..., i, j] = (X * weights).sum((2, 3)) / (weights.sum() or 1)
        nearest[..., i, j] = X[..., min(int(row + 0.5), 5), int(column + 0.5)]
    assert not linear[..., -1, :].any()  # The last row is beyond the kernel's radius.
    layer = create_resample("height: 1 width: 1", sample_normal(1, 1, 8, 4))
    assert_close(layer.run_jcaffe(), linear, 1e-5)
    assert_onnx_matches_layer(tmp_path, layer)
    assert_close(create_resample("height: 8 width: 4 type: NEAREST").run_jcaffe(), nearest, 0)


def test_downsample_excludes_nan_up_to_a_third_of_the_weight():
    x, (rows, columns) = np.where(OTHER > 0.7, np.nan, X), np.indices((6, 9))
    expected = np.zeros((2, 3, 3, 4))
    for n, c, i, j in np.ndindex(expected.shape):
        weights = (1 - abs(rows / 2.5 - i)).clip(0) * (1 - abs(columns * 3 / 8 - j)).clip(0)
        known = ~np.isnan(x[n, c])
        mean = np.average(x[n, c][known], weights=weights[known])
        expected[n, c, i, j] = mean if weights[~known].sum() <= weights[known].sum() / 2 else np.nan
    assert 0 < np.isnan(expected).mean() < 0.5
    layer = OneLayer('type: "Downsample"', x, sample_normal(1, 1, 3, 4))
    np.testing.assert_allclose(layer.run_jcaffe(), expected, atol=1e-5)

    def compute_gradient(net):
        return jax.jit(jax.grad(lambda x: jnp.nansum(net.apply({}, {}, x)[0]["y0"])))(layer.inputs)

    assert_close(
        compute_gradient(layer.net), compute_gradient(layer.net.replace(backward="auto")), 1e-5
    )


@pytest.mark.parametrize(
    ("fields", "bottom_count", "size"),
    [
        ("have_reference: true", 1, (7, 4)),
        ("size_divisible_by: 3 top_height: 20 top_width: 20", 2, (7, 9)),  # The width cannot grow.
        ("top_height: 8 top_width: 11", 2, (8, 11)),
    ],
)
def test_accum_concatenates_corner_aligned_bottoms(fields, bottom_count, size, tmp_path):
    def resize_linear(x):
        for axis, count in enumerate(size, 2):
            side = np.arange(x.shape[axis])
            positions = np.linspace(0, side[-1], count)
            x = np.apply_along_axis(functools.partial(np.interp, positions, side), axis, x)
        return x

    bottoms = X, sample_normal(2, 1, 7, 4)
    layer = OneLayer(f'type: "Accum" accum_param {{ {fields} }}', *bottoms)
    assert_close(
        layer.run_jcaffe(), np.hstack([resize_linear(x) for x in bottoms[:bottom_count]]), 1e-5
    )
    assert_onnx_matches_layer(tmp_path, layer)


def create_correlation(kind, fields, *bottoms):
    return OneLayer(f'type: "{kind}" correlation_param {{ {fields} }}', *bottoms)


@pytest.mark.parametrize(
    ("kind", "extra", "k", "radius", "pad", "stride", "down", "across"),
    [
        ("Correlation", "stride_2: 2", 1, 3, 3, 1, (-2, 0, 2), (-2, 0, 2)),
        ("Correlation", "correlation_type: SUBTRACT", 3, 1, 0, 2, (-1, 0, 1), (-1, 0, 1)),
        ("Correlation1D", "single_direction: -1", 1, 2, 2, 1, [0], (-3, -2, -1)),
        ("Correlation1D", "single_direction: 1 stride_2: 3", 3, 4, 6, 2, [0], (0, 3)),
    ],
)
def test_correlation_compares_shifted_patches(kind, extra, k, radius, pad, stride, down, across):
    a, b = (
        sample_normal(2, 3, 7, 71),
        sample_normal(2, 3, 7, 71, seed=1),
    )  # A row has tiles, the last one short.
    fields = f"kernel_size: {k} max_displacement: {radius} pad: {pad} stride_1: {stride} {extra}"
    actual = create_correlation(kind, fields, a, b).run_jcaffe()

    a, b = (np.pad(x, [(0, 0), (0, 0), (9, 9), (9, 9)]) for x in (a, b))
    margins = (radius - pad) * (kind == "Correlation"), radius - pad
    rows, columns = (
        range(9 + margin, 9 + side - margin - k + 1, stride)
        for side, margin in zip((7, 71), margins, strict=True)
    )
    expected = []
    for u, v, i, j in itertools.product(down, across, rows, columns):
        p, q = a[..., i : i + k, j : j + k], b[..., i + u : i + u + k, j + v : j + v + k]
        expected.append((abs(p - q) if "SUBTRACT" in extra else p * q).mean((1, 2, 3)))
    assert_close(actual, np.transpose(expected).reshape(2, -1, len(rows), len(columns)), 1e-5)


def test_correlation_gradient_with_multiple_tiles():
    fields = "kernel_size: 3 max_displacement: 1 pad: 1 stride_1: 2"
    check_layer(f'type: "Correlation" correlation_param {{ {fields} }}', *[(1, 2, 5, 71)] * 2)


def sample_bilinear(points, mode):
    """Sample X at each (column, row) of ``points``."""
    plane = jax.vmap(lambda x, at: map_coordinates(x, at[::-1], 1, mode), (0, None))
    return np.asarray(jax.jit(jax.vmap(plane))(X, points))


def test_warp_edge_handling_follows_each_fork(tmp_path):
    at, size = FLOW + POSITIONS, np.reshape([9, 6], (2, 1, 1))
    extended = sample_bilinear(at, "nearest")
    for text, inside, fill in [
        ('"FlowWarp"', at < size, 0),
        ('"FlowWarp" flow_warp_param { fill_value: NOT_A_NUMBER }', at < size, np.nan),
        ('"Warp"', at <= size - 1, 0),
    ]:
        layer = OneLayer(f"type: {text}", X, FLOW, engines={"Warp": "pwcnet"})
        expected = np.where((inside & (at >= 0)).all(axis=1, keepdims=True), extended, fill)
        np.testing.assert_allclose(layer.run_jcaffe(), expected, atol=1e-5)
        if fill == 0:
            assert_onnx_matches_layer(tmp_path, layer)


def test_warp_takes_points_in_a_net_with_a_grid():
    net = Net.from_string("""
        input: ["x", "flow"] input_shape { dim: [2, 3, 6, 9] } input_shape { dim: [2, 2, 6, 9] }
        layer { type: "Grid" bottom: "flow" top: "grid" }
        layer { type: "Eltwise" bottom: ["flow", "grid"] top: "points" }
        layer { type: "Warp" bottom: ["x", "points"] top: "y" }""")
    expected = sample_bilinear(FLOW + POSITIONS, "constant")
    assert_close(net.apply({}, {}, {"x": X, "flow": FLOW})[0]["y"], expected, 1e-5)
    alone = OneLayer('type: "Warp"', X, FLOW + POSITIONS, engines={"Warp": "liteflownet"})
    assert_close(alone.run_jcaffe(), expected, 1e-5)


def test_non_finite_flow_yields_fill_value():
    flow = np.resize(np.float32([np.nan, np.inf, -np.inf, 1e30]), FLOW.shape)
    assert not OneLayer('type: "FlowWarp"', X, flow).run_jcaffe().any()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"ChannelNorm"', np.linalg.norm(X, axis=1, keepdims=True)),
        ('"NegSquare"', -X * X),
        ('"NegReLU" relu_param { negative_slope: 0.25 }', np.where(X < 0, X, X / 4)),
        ('"ExpMax" expmax_param { base: 2 shift: 1 }', 2 ** (1 + X - X.max(1, keepdims=True))),
        ('"Eltwise" eltwise_param { coeff: 20 }', 20 * X),
        (
            '"DataAugmentation" augmentation_param { mean: [1, 2, 3] mean_per_pixel: false }',
            X - np.reshape([1, 2, 3], (3, 1, 1)),
        ),
    ],
)
def test_forward_matches_formula(text, expected, tmp_path):
    layer = OneLayer(f"type: {text}", X)
    assert_close(layer.run_jcaffe(), expected, 1e-5)
    assert_onnx_matches_layer(tmp_path, layer)


def test_channel_norm_has_no_gradient_at_zero():
    net = OneLayer('type: "ChannelNorm"', X).net
    assert not jax.jit(jax.grad(lambda x: net.apply({}, {}, {"x0": x})[0]["y0"].sum()))(0 * X).any()


def create_augmentation(fields, x=X):
    return OneLayer(f'type: "DataAugmentation" augmentation_param {{ {fields} }}', x)


def test_augmentation_crops_centre_and_blends_last_row():
    expected = (X[..., 2:6] + X[..., 3:7]) / 2
    expected[:, :, -1] = 0.95 * expected[:, :, -1] + 0.05 * expected[:, :, -2]
    assert_close(create_augmentation("crop_height: 6 crop_width: 4").run_jcaffe(), expected, 1e-5)


@pytest.mark.parametrize(("per_pixel", "axes"), [("true", 0), ("false", (0, 2, 3))])
def test_augmentation_averages_first_batches(per_pixel, axes):
    net = create_augmentation(f"recompute_mean: 2 mean_per_pixel: {per_pixel}").net
    (_, state), both = net.init(jax.random.key(0)), np.concatenate([X, OTHER])
    for x, seen in [(X, X), (OTHER, both), (X + 5, both)]:
        out, state = net.apply({}, state, {"x0": x})
        assert_close(out["y0"], x - seen.mean(axes, keepdims=True), 1e-5)
    assert_close(state["it"]["channel_mean"], both.mean((0, 2, 3), keepdims=True), 1e-5)


def test_stored_mean_adapts_to_input_size(tmp_path):
    path, trained = (
        tmp_path / "net.caffemodel",
        create_augmentation("recompute_mean: 9", X[..., :4, :5]),
    )
    blobs = trained.state["it"]
    blobs["count"] += 1000
    trained.net.save(path, {}, trained.state)
    for fields, mean in [
        ("mean_per_pixel: false", blobs["channel_mean"]),
        ("mean_per_pixel: true", blobs["pixel_mean"].mean((2, 3), keepdims=True)),
    ]:
        net = create_augmentation(f"recompute_mean: 9 {fields}").net
        assert_close(net.apply(*net.load(path), {"x0": X})[0]["y0"], X - mean, 1e-5)
    assert_close(trained.net.load(path)[1], trained.state, 0)
    with pytest.raises(WeightsError, match='"pixel_mean" is stored as 1 x 3 x 4 x 5'):
        create_augmentation("recompute_mean: 9", FLOW).net.load(path)


def test_recompute_mean_may_exceed_int32():
    net = create_augmentation("recompute_mean: 4000000000").net
    out, _ = net.apply(*net.init(jax.random.key(0)), {"x0": X})
    assert_close(out["y0"], X - X.mean(axis=0), 1e-5)


def test_a_diagonal_filler_scales_the_flow_and_needs_no_stored_weights(tmp_path):
    trained, files = OneLayer('type: "Scale"', X), (tmp_path / "net.txt", tmp_path / "net.bin")
    trained.net.save(files[1], trained.params, {})
    files[0].write_text(f"""{trained.text}
        layer {{ name: "rescale" type: "Convolution" bottom: "x0" top: "y" convolution_param {{
            num_output: 3 kernel_h: 1 kernel_w: 2
            weight_filler {{ type: "diagonal" diag_val: [0.5, 3] }} }} }}""")
    expected = (X[..., 1:] + X[..., :-1]) / 2 * np.reshape([0.5, 3, 1], (3, 1, 1))
    net, dnn_net = Net.from_prototxt(files[0]), dnn.readNetFromCaffe(*map(str, files))
    assert_close(net.apply(*net.load(files[1]), {"x0": X})[0]["y"], expected, 1e-5)
    dnn_net.setInput(X)
    assert_close(dnn_net.forward("rescale"), expected, 1e-5)


@pytest.mark.parametrize(
    ("text", "bottoms"),
    [
        ('"Resample" resample_param { type: NEAREST factor: 2 }', [X]),
        ('"FlowWarp"', [X, FLOW]),
        ('"Accum" accum_param { have_reference: true }', [X, sample_normal(2, 3, 12, 20)]),
        (
            '"Correlation" correlation_param '
            "{ kernel_size: 3 max_displacement: 4 pad: 5 stride_1: 2 stride_2: 2 }",
            [X, OTHER],
        ),
    ],
)
def test_forward_matches_opencv(text, bottoms, tmp_path):
    layer = OneLayer(f"type: {text}", *bottoms)
    assert_close(layer.run_opencv(tmp_path), layer.run_jcaffe(), 1e-5)


SEARCH = "kernel_size: 1 max_displacement"


@pytest.mark.parametrize(
    ("kind", "block", "others", "message"),
    [
        ("Resample", "resample_param { width: 3 }", [], "height and width"),
        ("Resample", "resample_param { factor: 0.5 }", [], "integer sizes"),
        ("Resample", "resample_param { factor: nan }", [], "integer sizes"),
        ("Resample", "resample_param { height: 1 width: 2000000000 }", [], "from 1 to"),
        ("Resample", "resample_param { factor: 2 type: AREA }", [], "AREA"),
        ("Downsample", "", [], "top_height"),
        ("Downsample", "downsample_param { top_height: 1 top_width: 3 }", [], "6 becomes 1"),
        ("Correlation", f"correlation_param {{ {SEARCH}: 1 }}", [FLOW], "same shape"),
        ("Correlation", f"correlation_param {{ {SEARCH}: 3 }}", [X], "is empty"),
        ("Correlation", f"correlation_param {{ {SEARCH}: 1 stride_2: 0 }}", [X], "stride_2"),
        ("Correlation", f"correlation_param {{ {SEARCH}: 99999 pad: 99999 }}", [X], "limit"),
        ("Correlation", f"correlation_param {{ {SEARCH}: 1 pad: 2000000000 }}", [X], "from 1 to"),
        ("Correlation", "correlation_param { kernel_size: 33 max_displacement: 0 }", [X], "most"),
        ("Correlation", "correlation_param { kernel_size: 2 max_displacement: 1 }", [X], "odd"),
        ("Correlation1D", f"correlation_param {{ {SEARCH}: 1 single_direction: 2 }}", [X], "-1, 0"),
        ("Accum", "accum_param { have_reference: true }", [], "2 bottoms"),
        ("Accum", "", [X[:1]], "same batch size"),
        ("FlowWarp", "", [X], "2 channels"),
        ("Warp", "", [FLOW[..., 1:]], "shape of the first"),
        ("DataAugmentation", "augmentation_param { crop_width: 3 }", [], "together"),
        ("DataAugmentation", "augmentation_param { crop_width: 3 crop_height: 7 }", [], "fit"),
        ("DataAugmentation", "augmentation_param { mean: [1, 2, 3] }", [], "mean_per_pixel"),
        ("DataAugmentation", "augmentation_param { translate { spread: 1 } }", [], "translate"),
    ],
)
def test_error_names_invalid_field(kind, block, others, message):
    with pytest.raises(NetError, match=message):
        OneLayer(f'type: "{kind}" {block}', X, *others, engines={"Warp": "pwcnet"})


@pytest.mark.parametrize("field", ["do_abs", "single_direction"])
def test_unused_flownet_field_warns(field):
    with pytest.warns(JcaffeWarning, match=f"{field} has no effect"):
        create_correlation("Correlation", f"{SEARCH}: 1 {field}: 1", X, X)


def test_correlation_rejects_mismatched_shapes_at_apply():
    text = 'type: "Correlation" correlation_param { kernel_size: 1 max_displacement: 1 pad: 1 }'
    net = build_layer_net(text, (1, 2, 4, 5), (1, 2, 4, 5))
    with pytest.raises(NetError, match="same shape"):
        net.apply({}, {}, {"x0": sample_normal(1, 2, 4, 6), "x1": sample_normal(1, 2, 4, 5)})
