"""Comparisons of tops, and integer and boolean inputs."""

import operator
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from jcaffe import Net
from jcaffe.compose import layers as L
from jcaffe.errors import NetError

X, IDS = np.float32([0, 1, 2]), np.int32([2**24 + 1, 2**24, 3])


def run_top(top, **inputs):
    (output,) = Net.from_layers(top).apply({}, {}, inputs)[0].values()
    return np.asarray(output).tolist()


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparison_matches_numpy(name):
    compare = getattr(operator, name)

    def compute(x):
        return (x + 1) * compare(x, 1) + 8 * compare(X[::-1], x) + 16 * compare(x, x * x)

    assert run_top(compute(L.Input(shape=(3,), name="x")), x=X) == compute(X).tolist()


def test_comparison_has_no_truth_value_but_lists_find_tops():
    x, y, z = (L.Input(shape=(size,)) for size in (3, 3, 4))
    assert [z, y, x].index(x) == 2 and x != y
    for comparison in x == 0, x < y:
        with pytest.raises(NetError, match="no truth value"):
            bool(comparison)
    with pytest.raises(NetError, match="do not broadcast"):
        x * (x != z)


def test_lambda_receives_the_declared_dtype():
    ids = L.Input(shape=(3,), dtype=jnp.int32, name="ids")
    mask = L.Input(shape=(3,), dtype=bool, name="mask")
    assert run_top(L.Lambda(ids, fn=lambda i: jnp.arange(5.0, 7)[i % 2]), ids=IDS) == [6, 5, 6]
    assert run_top(ids == IDS[:1], ids=IDS) == [True, False, False]
    assert run_top(L.Lambda(mask, fn=operator.invert), mask=X > 0) == [True, False, False]
    assert run_top(ids / 2, ids=np.arange(3)) == [0, 0.5, 1]
    net = pickle.loads(pickle.dumps(Net.from_layers(ids != 3))).replace(shapes={"ids": (2,)})
    assert net.top("ids").dtype == np.int32
    assert "dtype" not in Net.from_layers(ids / 2).to_prototxt()


def test_undeclared_dtype_is_named_in_the_error():
    x = L.Input(shape=(3,), name="x")
    for function in operator.invert, lambda i: jnp.ones(5)[i]:
        with pytest.raises(NetError, match="set the Input's dtype="):
            L.Lambda(x, fn=function)
    with pytest.raises(NetError, match="cannot represent the value 16777217"):
        run_top(L.Lambda(x, fn=lambda i: i % 2), x=IDS)
    with pytest.raises(NetError, match="dtype must be"):
        L.Input(shape=(3,), dtype=jnp.bfloat16)
