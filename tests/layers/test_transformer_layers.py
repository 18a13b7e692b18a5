"""The transformer layers' values, against Flax and NumPy, and their errors."""

import math

import jax
import numpy as np
import pytest
from flax import nnx

import jcaffe
from jcaffe import registry
from jcaffe.errors import NetError
from jcaffe.testing import check_layer
from tests.onnx.models import assert_onnx_matches_layer
from tests.support.compare import assert_close
from tests.support.layer_passes import build_layer_net, format_layer_net, run_layer_passes
from tests.support.one_layer import OneLayer, sample_normal

X, MEMORY, VALUES = sample_normal(2, 3, 8), sample_normal(2, 5, 6), sample_normal(2, 5, 7)
IMAGES = 3 * sample_normal(2, 6, 4, 5) + 1


def define_attention(fields=""):
    return f'type: "MultiHeadAttention" multi_head_attention_param {{ num_heads: 4 {fields} }}'


def create_attention(fields, *bottoms):
    layer = OneLayer(define_attention(fields), *bottoms)
    for i, (name, blob) in enumerate(layer.blobs.items()):
        layer.blobs[name] = sample_normal(*blob.shape, seed=i) / 3
    layer.params = {"it": layer.blobs}
    return layer


def sample_mask(*shape):
    """A mask of 0 and 1 whose first row is all 0."""
    mask = np.float32(sample_normal(*shape) > -0.5)
    mask[(0,) * (len(shape) - 1)] = 0
    return mask


def compute_attention_in_numpy(blobs, sources, allowed):
    query, key, value = (
        np.split(source @ blobs[f"{name}_weight"].T + blobs.get(f"{name}_bias", 0), 4, axis=2)
        for name, source in zip(("query", "key", "value"), sources, strict=True)
    )
    heads = np.zeros((4, *query[0].shape))
    allowed = np.broadcast_to(allowed, (2, 4, sources[0].shape[1], sources[1].shape[1]))
    for n, h, t in np.ndindex(allowed.shape[:3]):
        if (keys := np.flatnonzero(allowed[n, h, t])).size:
            powers = np.exp(key[h][n, keys] @ query[h][n, t] / math.sqrt(heads.shape[-1]))
            heads[h, n, t] = powers @ value[h][n, keys] / powers.sum()
    return np.concatenate(heads, axis=2) @ blobs["output_weight"].T + blobs.get("output_bias", 0)


@pytest.mark.parametrize(
    ("fields", "sequences", "mask_shape", "score_shape"),
    [
        ("", [X], None, None),
        ("causal: true bias_term: false", [X], (2, 3), (2, 1, 1, 3)),
        ("head_dim: 3 num_output: 5", [X, MEMORY], (1, 3, 5), (1, 1, 3, 5)),
        ("has_mask: true", [X], (2, 3, 3), (2, 1, 3, 3)),
        ("causal: true", [X, MEMORY, VALUES], (2, 4, 3, 5), (2, 4, 3, 5)),
    ],
)
def test_attention_matches_numpy_and_onnx(fields, sequences, mask_shape, score_shape, tmp_path):
    masks = [sample_mask(*mask_shape)] if mask_shape else []
    layer, sources = create_attention(fields, *sequences, *masks), (sequences + sequences[-1:] * 2)
    allowed = masks[0].reshape(score_shape) if masks else 1
    if "causal" in fields:
        allowed = allowed * np.tri(3, sources[1].shape[1])
    expected = compute_attention_in_numpy(layer.blobs, sources[:3], allowed)
    assert_close(assert_onnx_matches_layer(tmp_path, layer), expected, 1e-5)


def test_self_attention_backward_sums_projections_and_handles_fully_masked_rows():
    assert check_layer(define_attention("causal: true"), X.shape, sample_mask(2, 3)).ok


def test_boolean_mask_is_accepted_and_additive_mask_yields_nan():
    mask = sample_mask(2, 3)
    layer = create_attention("", X, mask)
    expected = layer.run_jcaffe()
    layer.inputs["x1"] = mask > 0
    assert_close(layer.run_jcaffe(), expected, 1e-6)
    layer.inputs["x1"] = np.float32(np.where(mask, 0, -1e9))
    assert np.isnan(layer.run_jcaffe()).all()


def test_default_fillers_give_every_attention_blob_a_gradient():
    gradients = run_layer_passes(define_attention(), X).dparams
    assert len(gradients) == 7 and all(np.abs(g).max() > 1e-2 for g in gradients.values())


@pytest.mark.parametrize(
    ("text", "module", "options"),
    [
        ('"LayerNorm"', nnx.LayerNorm, {"num_features": 5}),
        ('"LayerNorm" layer_norm_param { axis: 1 num_axes: 1 }', nnx.LayerNorm, {}),
        ('"RMSNorm" rms_norm_param { eps: 1e-5 }', nnx.RMSNorm, {"num_features": 5}),
        ('"GroupNorm" group_norm_param { num_groups: 3 }', nnx.GroupNorm, {"num_groups": 3}),
        ('"GroupNorm" group_norm_param { group_num: 2 }', nnx.GroupNorm, {"num_groups": 2}),
        ('"GroupNorm" group_norm_param { group_ratio: 6 }', nnx.GroupNorm, {"num_groups": 6}),
    ],
)
def test_normalization_matches_flax(text, module, options):
    layer, options = OneLayer(f"type: {text}", IMAGES), {"num_features": 6} | options
    assert bool(layer.blobs) == ("group_num" not in text and "group_ratio" not in text)
    reference = module(**options, epsilon=1e-5, rngs=nnx.Rngs(0))
    nnx.update(reference, layer.blobs)
    axis = IMAGES.shape.index(options["num_features"])
    expected = jax.jit(reference.__call__)(np.moveaxis(IMAGES, axis, -1))
    assert_close(layer.run_jcaffe(), np.moveaxis(expected, -1, axis), 1e-5)


def test_layer_norm_starts_as_standardization_and_is_accurate_for_a_large_mean():
    x = np.float64(IMAGES + np.float32(1e3))
    expected = (x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True)
    assert_close(run_layer_passes('type: "LayerNorm" layer_norm_param { axis: 2 }', x).y, expected)


def test_weights_without_blobs_select_per_item_layer_norm(tmp_path):
    text, path = format_layer_net('type: "LayerNorm"', IMAGES.shape), tmp_path / "fork.caffemodel"
    jcaffe.Net.from_string(text, engines={"LayerNorm": "per_item"}).save(path, {}, {})
    net = jcaffe.Net.from_string(text, weights=path)
    centered = IMAGES - IMAGES.mean((1, 2, 3), keepdims=True)
    expected = centered / centered.std((1, 2, 3), keepdims=True)
    assert_close(net.apply(*net.load(path), {"x0": IMAGES})[0]["y0"], expected, 1e-5)
    with pytest.raises(jcaffe.Error, match="Forks differ in the blobs of LayerNorm"):
        jcaffe.Net.from_string(text).load(path)


def test_group_norm_loads_blobs_with_four_axes(tmp_path):
    shape = (1, 6, 1, 1)
    stored = OneLayer(
        'type: "Scale" scale_param { axis: 0 num_axes: 4 bias_term: true }', np.ones(shape)
    )
    stored.net.save(tmp_path / "fork.caffemodel", stored.params, {})
    net = build_layer_net('type: "GroupNorm" group_norm_param { group: 3 }', IMAGES.shape)
    params, _ = net.load(tmp_path / "fork.caffemodel")
    assert_close(params, jax.tree.map(np.ravel, stored.params), 0)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_matches_flax(approximate):
    x, gelu = np.float32([*np.linspace(-8, 8, 101), -1e4, 1e4]), registry.get("GELU")
    actual = jax.jit(lambda x: gelu(gelu.config(approximate=approximate), {}, x))(x)
    np.testing.assert_allclose(
        actual, jax.jit(nnx.gelu, static_argnums=1)(x, approximate), 1e-6, 2e-6
    )


@pytest.mark.parametrize(
    ("fields", "shapes", "subscripts"),
    [
        ("transpose_b: true", [(2, 3, 4), (5, 4)], "nmk,pk->nmp"),
        ("transpose_a: true", [(2, 1, 4, 3), (6, 4, 5)], "nxkm,hkp->nhmp"),
    ],
)
def test_matmul_broadcasts_and_transposes(fields, shapes, subscripts):
    text, bottoms = (
        f'type: "MatMul" matmul_param {{ {fields} }}',
        [sample_normal(*s) for s in shapes],
    )
    assert_close(OneLayer(text, *bottoms).run_jcaffe(), np.einsum(subscripts, *bottoms), 1e-5)
    assert check_layer(text, *shapes).ok


@pytest.mark.parametrize(
    ("text", "shapes", "message"),
    [
        (define_attention(), [(2, 3, 6)], "num_heads 4 must divide the 6 features"),
        (define_attention(), [(3, 8)], r"bottom 0 must be \(batch, length, features\)"),
        (define_attention(), [(2, 3, 8), (2, 3, 3)], "could be a mask or a sequence"),
        (define_attention(), [(2, 3, 8), (3, 3)], r"the mask \(3, 3\) must broadcast"),
        (define_attention(), [(2, 3, 8), (4, 5, 8)], "need one batch size"),
        (define_attention("has_mask: true"), [(2, 3, 8)], "leaves 0 sequences"),
        (define_attention("head_dim: 0"), [(2, 3, 8)], "head_dim must be positive"),
        ('type: "GroupNorm"', [(2, 6)], "needs num_groups"),
        ('type: "GroupNorm" group_norm_param { num_groups: 4 }', [(2, 6)], "divide the 6 channels"),
        ('type: "LayerNorm" layer_norm_param { num_axes: 2 }', [(2, 6)], "num_axes must be"),
        ('type: "RMSNorm" rms_norm_param { eps: -1 }', [(2, 6)], "eps must be at least 0"),
        ('type: "MatMul"', [(2, 3), (4, 5)], "inner sizes 3 and 4"),
        ('type: "MatMul"', [(2, 3, 4), (3, 4, 5)], "do not broadcast"),
        ('type: "MatMul"', [(3,), (3, 4)], "at least 2 axes"),
    ],
)
def test_invalid_setting_is_rejected(text, shapes, message):
    with pytest.raises(jcaffe.Error, match=f'layer "it".*{message}'):
        build_layer_net(text, *shapes)


def test_two_axis_mask_is_ambiguous_if_the_batch_size_equals_the_query_count():
    x, mask = sample_normal(3, 3, 8), sample_mask(3, 3)
    with pytest.raises(NetError, match=r"set padding_mask to true.*shape \(1, 3, 3\)"):
        create_attention("", x, mask)
    padded = create_attention("padding_mask: true", x, mask)
    resized = create_attention("", x[:2], mask[:2])
    resized.inputs = padded.inputs
    np.testing.assert_array_equal(resized.run()[0], padded.run()[0])
