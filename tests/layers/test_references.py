"""NumPy references and statistical tests, where Caffe 1.0 cannot be the reference."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jcaffe import formats
from jcaffe.errors import JcaffeWarning, NetError
from jcaffe.kernels.dispatch import force_platform
from jcaffe.layers.recurrent import MAX_SMALL_BATCH_SIZE
from jcaffe.testing import check_layer
from tests.support.compare import assert_close
from tests.support.layer_passes import build_layer_net, name_inputs, run_layer_passes

quick_settings = settings(max_examples=6)
seeds = st.integers(0, 2**16)
quarters = st.integers(-8, 8).map(lambda n: n / 4)


def sample_tied_values(seed, *shape):
    """Values that often equal each other, and the bounds drawn from `quarters`."""
    return np.random.default_rng(seed).integers(-8, 9, shape) / 4


@quick_settings
@given(quarters, quarters, seeds)
def test_clip_matches_numpy(low, high, seed):
    x = sample_tied_values(seed, 40)
    passes = run_layer_passes(f'type: "Clip" clip_param {{ min: {low} max: {high} }}', x)
    assert passes.y.tolist() == [max(low, min(value, high)) for value in x]
    assert passes.dx.tolist() == [low <= value <= high for value in x]


@quick_settings
@given(quarters, seeds)
def test_swish_matches_numpy(beta, seed):
    def swish(x):
        return x / (1 + np.exp(-beta * x))

    x = sample_tied_values(seed, 3, 7)
    passes = run_layer_passes(f'type: "Swish" swish_param {{ beta: {beta} }}', x)
    assert_close([passes.y, passes.dx], [swish(x), (swish(x + 1e-6) - swish(x - 1e-6)) / 2e-6])


@quick_settings
@given(st.integers(1, 4), st.integers(-1, 3), seeds)
def test_accuracy_with_ties(top_k, ignore, seed):
    scores, labels = (
        np.sign(sample_tied_values(seed, 5, 4, 3)),
        np.random.default_rng(seed).integers(4, size=(5, 3)),
    )
    correct, counted = np.zeros(4), np.zeros(4)
    for (n, i), label in np.ndenumerate(labels):
        if label != ignore:
            others = np.delete(scores[n, :, i], label)
            correct[label] += sum(others >= scores[n, label, i]) < top_k
            counted[label] += 1
    text = f'type: "Accuracy" accuracy_param {{ top_k: {top_k} ignore_label: {ignore} }}'
    expected = [correct.sum() / counted.sum(), correct / np.maximum(counted, 1)]
    assert_close(run_layer_passes(text, scores, labels, tops=2).ys, expected)


@quick_settings
@given(
    st.sampled_from(["MAX", "AVE"]), st.integers(2, 4), st.integers(1, 3), st.integers(0, 1), seeds
)
def test_floor_pooling_matches_numpy(pool, kernel, stride, pad, seed):
    x = sample_tied_values(seed, 1, 1, 6, 7)
    padded = np.pad(x[0, 0], pad, constant_values=-np.inf if pool == "MAX" else 0)
    starts = [range(0, size - kernel + 1, stride) for size in padded.shape]
    windows = [padded[i : i + kernel, j : j + kernel] for i, j in itertools.product(*starts)]
    expected = np.reshape(
        [w.max() if pool == "MAX" else w.mean() for w in windows], [*map(len, starts)]
    )
    block = f"pool: {pool} kernel_size: {kernel} stride: {stride} pad: {pad} round_mode: FLOOR"
    assert_close(
        run_layer_passes(f'type: "Pooling" pooling_param {{ {block} }}', x).y[0, 0], expected
    )


@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.97])
def test_dropout_mask_is_independent_and_preserves_mean(ratio):
    text = f'type: "Dropout" dropout_param {{ dropout_ratio: {ratio} }}'
    first, second = (
        run_layer_passes(text, np.ones((301, 303)), phase="train", seed=seed) for seed in (0, 1)
    )
    assert_close(np.unique(first.y), np.array([0, 1 / (1 - ratio)]))
    assert_close(first.dx, first.y, 0)
    dropped, limit = first.y == 0, 4 / np.sqrt(first.y.size)
    assert abs(dropped.mean() - ratio) < limit * np.sqrt(ratio * (1 - ratio))
    shifted = [np.roll(dropped, shift, axis) for shift, axis in ((1, 0), (1, 1), (2, 1), (4, 1))]
    for unrelated in (second.y == 0, *shifted):
        assert abs(np.corrcoef(dropped.ravel(), unrelated.ravel())[0, 1]) < limit


def test_dropout_requires_key_only_when_sampling():
    def apply_net(settings, phase):
        net = build_layer_net(f'type: "Dropout" dropout_param {{ {settings} }}', (2,), phase=phase)
        return net.apply({}, {}, name_inputs([1, 2]))[0]["y0"].tolist()

    assert apply_net("", "test") == apply_net("dropout_ratio: 0", "train") == [1, 2]
    with pytest.raises(NetError, match="pass key="):
        apply_net("", "train")


def test_dropout_scale_train_and_sample_weights_test():
    def get_unique_outputs(settings, phase):
        text = f'type: "Dropout" dropout_param {{ dropout_ratio: 0.75 {settings} }}'
        return np.unique(run_layer_passes(text, np.ones((1, 99)), phase=phase).y).tolist()

    assert get_unique_outputs("scale_train: false", "train") == [0, 1]
    assert get_unique_outputs("scale_train: false", "test") == [0.25]
    assert get_unique_outputs("sample_weights_test: true", "test") == [0, 4]


@pytest.mark.parametrize("kind", ["RNN", "LSTM"])
def test_hidden_state_carries_into_next_call(kind):
    filler = 'weight_filler { type: "gaussian" }'
    net = build_layer_net(
        f'type: "{kind}" recurrent_param {{ num_output: 3 {filler} }}', (2, 2, 5), (2, 2)
    )
    params, initial_state = net.init(jax.random.key(0))
    x, cont = sample_tied_values(0, 4, 2, 5), np.array([[0, 0], [1, 1], [1, 0], [1, 1]])

    def apply_net(state, *bottoms):
        out, state = net.apply(params, state, name_inputs(*bottoms))
        return np.asarray(out["y0"]), state

    first, carried = apply_net(initial_state, x[:2], cont[:2])
    second, restarted = (apply_net(state, x[2:], cont[2:])[0] for state in (carried, initial_state))
    assert_close(np.concatenate([first, second]), apply_net(initial_state, x, cont)[0], 1e-5)
    assert not np.allclose(second[:, 0], restarted[:, 0], atol=1e-3)
    # A batch of another size starts from zeros.
    assert_close(apply_net(carried, x[2:, :1], cont[2:, :1])[0], restarted[:, :1], 1e-5)


@pytest.mark.parametrize("kind", ["RNN", "LSTM"])
def test_large_batch_matches_small_batch(kind):
    text = f'type: "{kind}" recurrent_param {{ num_output: 5 weight_filler {{ type: "msra" }} }}'
    x = np.random.default_rng(0).normal(size=(3, MAX_SMALL_BATCH_SIZE + 1, 4))
    large_batch, small_batch = (
        run_layer_passes(text, x[:, :n], x[:, :n, 0] > -1) for n in (MAX_SMALL_BATCH_SIZE + 1, 2)
    )
    assert_close(
        (large_batch.y[:, :2], large_batch.dx[:, :2]), (small_batch.y, small_batch.dx), 1e-5
    )


def test_hidden_state_is_not_saved_with_weights(tmp_path):
    net = build_layer_net('type: "LSTM" recurrent_param { num_output: 3 }', (2, 1, 5), (2, 1))
    net.save(tmp_path / "weights", *net.init(jax.random.key(0)))
    shapes = [blob.data.shape for blob in formats.read_weights(tmp_path / "weights")[-1].blobs]
    assert shapes == [(12, 5), (12,), (12, 3)]


def test_infogain_loss_reads_its_matrix_from_file(tmp_path):
    scores, labels, matrix = sample_tied_values(0, 2, 3), [2, 0], sample_tied_values(1, 3, 3)
    formats.write_blob(tmp_path / "h.binaryproto", np.float32(matrix), legacy=True)
    text = 'type: "InfogainLoss" infogain_loss_param { source: "h.binaryproto" }'
    log_p = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    from_file = run_layer_passes(text, scores, labels, root=tmp_path)
    assert_close(from_file.y, -(matrix[labels] * log_p).sum() / 2)
    with pytest.warns(JcaffeWarning, match="source is ignored"):
        assert_close(run_layer_passes(text, scores, labels, 2 * matrix).dx, 2 * from_file.dx)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_inner_product_matches_numpy_on_each_platform(platform):
    x, weight = sample_tied_values(0, 2, 7), sample_tied_values(1, 5, 7)
    text = 'type: "InnerProduct" inner_product_param { num_output: 5 }'
    with force_platform(platform):
        assert_close(run_layer_passes(text, x, blobs={"weight": weight}).y, x @ weight.T)
        assert check_layer(text, x.shape).ok


@pytest.mark.parametrize(
    ("text", "y"),
    [
        ('type: "BNLL"', [0, 1e4]),
        ('type: "Sigmoid"', [0, 1]),
        ('type: "Softmax"', [0, 1]),
        ('type: "Swish"', [0, 1e4]),
        ('type: "ELU"', [-1, 1e4]),
    ],
)
def test_large_inputs_do_not_overflow(text, y):
    passes = run_layer_passes(text, [[-1e4, 1e4]])
    assert passes.y.tolist() == [y] and np.isfinite(passes.dx).all()


def test_indices_and_sums_stay_exact_under_bfloat16():
    x = np.ones((1, 1001), "bfloat16")
    for text, expected in (('type: "ArgMax"', 1000), ('type: "Reduction"', 1001)):
        assert build_layer_net(text, x.shape).apply({}, {}, {"x0": x})[0]["y0"].item() == expected
