"""Operators on tops agree with NumPy's, in jcaffe and in Caffe."""

import operator

import jax
import numpy as np
import pytest

from jcaffe import Net
from jcaffe.compose import layers as L
from tests.support.compare import assert_close

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
X = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4)).astype(np.float32)
MATRIX = np.arange(20, dtype=np.float32).reshape(4, 5)


def build_outputs(tops):
    return Net.from_layers(*(L.Split(top, name=f"y{i}") for i, top in enumerate(tops)))


def name_outputs(arrays):
    return {f"y{i}": array for i, array in enumerate(arrays)}


def apply_stock_operators(x, y):
    """Expressions of ``x``, (2, 3, 4), and ``y``, (2, 1, 4), that Caffe's layers can compute."""
    return [
        *(op(x, 3) for op in OPERATORS),
        *(op(np.float32(3), x) for op in OPERATORS),
        *(op(y, x) for op in OPERATORS),
        *(x - x * x, abs(-x), (-x) ** 3, x**0.5, 2**x, sum([x, x])),
        *(x * X[0, :, :1], X[:1, :1] - y, y + X[0, :, :1], x @ MATRIX, x @ MATRIX[:, 0]),
    ]


def create_stock_case():
    inputs = {"x": X, "y": X[:, :1] + 1}
    tops = apply_stock_operators(*(L.Input(shape=a.shape, name=n) for n, a in inputs.items()))
    return build_outputs(tops), inputs, name_outputs(apply_stock_operators(*inputs.values()))


@pytest.mark.fast
def test_stock_operators_match_numpy_and_add_no_weights():
    net, inputs, expected = create_stock_case()
    assert net.init(jax.random.key(0)) == ({}, {})
    assert_close(net.apply({}, {}, inputs)[0], expected)


def test_stock_operators_run_in_real_caffe(caffe, tmp_path):
    net, inputs, expected = create_stock_case()
    (tmp_path / "net.prototxt").write_text(net.to_prototxt())
    net.save(tmp_path / "w", {}, {})
    code = """
    net = caffe.Net("net.prototxt", "w", caffe.TEST)
    result = {name: blob.copy() for name, blob in net.forward(**given).items()}
    """
    assert_close(caffe.run_python(code, inputs, tmp_path), expected)


@pytest.mark.fast
def test_random_shapes_broadcast_as_in_numpy():
    rng, inputs, tops, expected = np.random.default_rng(1), {}, [], []
    for index in range(16):
        operands, arrays = [], []
        for side in "ab":
            shape = np.where(rng.random(4) < 0.4, 1, (2, 3, 4, 5))[rng.integers(5) :]
            arrays.append(rng.uniform(0.5, 2, shape).astype(np.float32))
            if side == "ab"[index % 2] and index % 3 == 0:
                operands.append(arrays[-1])
            else:
                inputs[f"{side}{index}"] = arrays[-1]
                operands.append(L.Input(shape=[list(shape)], name=f"{side}{index}"))
        op = OPERATORS[rng.integers(4)]
        tops.append(op(*operands))
        expected.append(op(*arrays))
        assert tops[-1].shape == expected[-1].shape
    assert_close(build_outputs(tops).apply({}, {}, inputs)[0], name_outputs(expected))


@pytest.mark.fast
def test_matmul_and_power_match_numpy():
    def apply_operators(x, y):
        return [x @ y, MATRIX[0, :3] @ x, MATRIX[:, :3] @ x, (-x) ** (x * 0 + 2), 0**x, x ** X[0]]

    tops = apply_operators(L.Input(shape=X.shape, name="x"), L.Input(shape=(4, 5), name="y"))
    outputs, _ = build_outputs(tops).apply({}, {}, {"x": X, "y": MATRIX})
    assert_close(outputs, name_outputs(apply_operators(X, MATRIX)))


@pytest.mark.fast
def test_broadcast_built_for_one_item_runs_on_a_batch():
    x = L.Input(shape=(1, 3, 4), name="x")
    means = L.Reshape(L.Reduction(x, axis=2, operation="MEAN"), shape=(0, 0, 1))
    outputs, _ = build_outputs([X[:1] - x, means * x]).apply({}, {}, {"x": X})
    assert_close(outputs, name_outputs([X[:1] - X, X.mean(2, keepdims=True) * X]))
