"""Random layers draw independent values for every implementation of JAX's keys."""

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe.solvers.stepping import Run, derive_pass_key

IMPLEMENTATIONS = ["threefry2x32", "rbg", "unsafe_rbg"]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("type", ["Dropout", "SpatialDropout"])
def test_mask_elements_are_uncorrelated(type, implementation):
    text = 'input: "x" input_shape { dim: [64, 512] }'
    text += f'layer {{ type: "{type}" bottom: "x" top: "y" }}'
    net, key = jcaffe.Net.from_string(text, "train"), jax.random.key(3, impl=implementation)
    signs = np.asarray(net.apply({}, {}, {"x": np.ones((64, 512))}, key=key)[0]["y"]).ravel() - 1
    assert abs(signs.mean()) < 0.03  # 5.4 standard deviations
    for lag in (*range(1, 17), 512):
        assert abs(np.mean(signs[lag:] * signs[:-lag])) < 0.03


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_each_pass_of_each_iteration_has_its_own_key(implementation):
    run = Run({}, {}, None, jax.random.key(3, impl=implementation), 0)
    keys = [derive_pass_key(run._replace(iter=i), index) for i in range(3) for index in range(3)]
    assert len({jax.random.key_data(key).tobytes() for key in keys}) == 9
