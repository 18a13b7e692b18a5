import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jcaffe
from jcaffe.errors import NetError


def build_maxout_net(shape, num_output, type="MyMaxout"):
    block = "" if num_output is None else f"my_maxout_param {{ num_output: {num_output} }}"
    return jcaffe.Net.from_string(
        f"""layer {{ type: "Input" top: "a" top: "b" input_param {{ shape {{ dim: {shape} }} }} }}
        layer {{ name: "max" type: "{type}" bottom: ["a", "b"] top: ["ya", "yb"]
                 loss_weight: [1, 2] {block} }}"""
    )


@given(
    st.integers(1, 3), st.integers(1, 3), st.lists(st.integers(1, 2), max_size=2), st.integers(0, 9)
)
def test_maxout_selects_first_maximum_for_each_bottom(groups, size, rest, seed):
    shape = [2, groups * size, *rest]
    rng = np.random.default_rng(seed)
    inputs = {name: rng.integers(0, 3, shape).astype(np.float32) for name in "ab"}
    net = build_maxout_net(shape, groups, "Maxout")
    grads, (out, _) = jax.jit(jax.grad(net.loss, 2, has_aux=True))({}, {}, inputs)
    for name, weight in (("a", 1), ("b", 2)):
        x, dx = inputs[name], np.zeros(shape)
        for n, group, *at in np.ndindex(2, groups, *rest):
            channels = range(group * size, (group + 1) * size)
            first = max(channels, key=lambda c: x[n, c, *at])
            assert np.asarray(out[f"y{name}"])[n, group, *at] == x[n, first, *at]
            dx[n, first, *at] = weight
        np.testing.assert_array_equal(grads[name], dx)


@pytest.mark.parametrize("num_output", [None, 0, -2, 4])
def test_num_output_is_required_positive_and_divides(num_output):
    with pytest.raises(NetError, match=r'layer "max".*num_output'):
        build_maxout_net([2, 6], num_output)
