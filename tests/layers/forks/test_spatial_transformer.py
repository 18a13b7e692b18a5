"""SpatialTransformer against a loop."""

import jax
import numpy as np

from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

X, THETA = sample_normal(2, 3, 5, 8), sample_normal(2, 4, seed=1)
FIELDS = "output_H: 4 output_W: 7 theta_1_2: 0.25 theta_2_3: -0.5"


def create_transformer(fields, theta=THETA):
    return OneLayer(f'type: "SpatialTransformer" st_param {{ {fields} }}', X, theta)


def test_forward_matches_bilinear_reference():
    expected = np.zeros((2, 3, 4, 7))
    for n, s, t, i, j in np.ndindex(2, 4, 7, 5, 8):
        a, b, c, d = THETA[n]
        point = np.array([[a, 0.25, b], [c, d, -0.5]]) @ [2 * s / 4 - 1, 2 * t / 7 - 1, 1]
        distances = abs((point + 1) / 2 * [5, 8] - [i, j])
        expected[n, :, s, t] += np.maximum(1 - distances, 0).prod() * X[n, :, i, j]
    assert 0 < (expected == 0).mean() < 0.9  # Some points lie outside the image.
    assert_close(create_transformer(FIELDS).run_jcaffe(), expected, 1e-5)


def test_identity_transform_preserves_image():
    assert_close(create_transformer("", np.float32([[1, 0, 0, 0, 1, 0]] * 2)).run_jcaffe(), X, 1e-5)


def test_without_to_compute_du_only_theta_gets_a_gradient():
    layer = create_transformer(f"{FIELDS} to_compute_dU: false")
    grads = jax.jit(jax.grad(lambda x: layer.net.apply({}, {}, x)[0]["y0"].sum()))(layer.inputs)
    assert not grads["x0"].any() and grads["x1"].any()
