"""The text readers' Transpose, Reverse, Lstm and ContinuationIndicator, and Flip."""

import jax
import numpy as np
import pytest

from jcaffe import Net
from jcaffe.errors import NetError
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

X = sample_normal(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('type: "Transpose" transpose_param { dim: [3, 2, 0, 1] }', X.transpose(3, 2, 0, 1)),
        ('type: "Reverse"', X[::-1]),
        ('type: "Reverse" reverse_param { axis: 2 }', X[:, :, ::-1]),
        ('type: "Flip"', X[..., ::-1]),
        ('type: "Flip" flip_param { flip_height: true flip_width: false }', X[:, :, ::-1]),
    ],
)
def test_axis_reordering_matches_numpy(text, expected):
    assert_close(OneLayer(text, X).run_jcaffe(), expected, 0)


def test_lstm():
    text, x = 'type: "Lstm" lstm_param { num_output: 2 clipping_threshold: 1 }', X[0] / 3
    layer = OneLayer(text, x)
    weight, hidden_weight, bias = (layer.blobs[ref.name] for ref in layer.net.plan.parameter_refs)
    h, c, expected = np.zeros((4, 2)), 0, []
    for step in x:
        z = step @ weight.T + h @ hidden_weight.T + bias
        i, f, o = np.split(1 / (1 + np.exp(-z[:, :6])), 3, axis=1)
        c = f * c + i * np.tanh(z[:, 6:])
        expected.append(h := o * np.tanh(c))
    assert_close(layer.run_jcaffe(), np.array(expected), 1e-6)
    with pytest.raises(NetError, match="clipping_threshold"):
        OneLayer(text, x, phase="train")


def test_continuation_indicator_starts_each_sequence_once():
    text = """
        input: "x" input_shape { dim: [3, 2, 5] }
        layer { type: "ContinuationIndicator" top: "cont"
                continuation_indicator_param { time_step: 3 batch_size: 2 } }
        layer { name: "lstm" type: "LSTM" bottom: "x" bottom: "cont" top: "y"
                recurrent_param { num_output: 4 weight_filler { type: "xavier" } } }"""
    net, inputs = Net.from_string(text), {"x": sample_normal(3, 2, 5)}
    params, state = net.init(jax.random.key(0))
    first, state = net.apply(params, state, inputs, outputs=["cont", "y"])
    assert first["cont"].tolist() == [[0, 0], [1, 1], [1, 1]]
    assert_close(net.apply(params, state, inputs)[0]["y"], first["y"], 1e-6)
    with pytest.raises(NetError, match="time_step and batch_size must be given"):
        Net.from_string(text.replace("time_step: 3", ""))
