import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jcaffe.data import Transform
from jcaffe.errors import DataError
from tests.support.datasets import generate_images

IMAGE = generate_images(1, (2, 4, 7))[0]


@given(st.integers(1, 4), st.booleans(), st.sampled_from([(), (2,), (2, 4, 7)]))
def test_the_mean_is_cropped_and_flipped_with_the_image(size, flip, mean_shape):
    mean = np.random.default_rng(0).uniform(0, 255, mean_shape).astype(np.float32)
    transform = Transform(crop_size=size, mean=mean, scale=0.25, mirror=True)
    centred = (IMAGE - (mean.reshape(2, 1, 1) if mean.ndim == 1 else mean)) / 4
    expected = centred[:, (4 - size) // 2 :, (7 - size) // 2 :][:, :size, :size]
    result = transform(IMAGE, (0.9, 0.1, 0.2 if flip else 0.7))
    np.testing.assert_equal(result, expected[:, :, ::-1] if flip else expected)


def test_training_crops_and_flips_are_uniform():
    image = np.arange(20).reshape(1, 4, 5)
    transform = Transform(crop_size=3, train=True, mirror=True)
    top_rows = [
        tuple(transform(image, uniforms)[0, 0]) for uniforms in transform.draw_uniforms(0, 0, 2400)
    ]
    counts = np.unique(top_rows, axis=0, return_counts=True)[1]
    assert len(counts) == 2 * 3 * 2 and counts.min() > 150 and counts.max() < 250


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"crop_size": 5}, "crop_size 5 exceeds"),
        ({"mean": [1, 2, 3]}, "3 values, for 2 channels"),
        ({"mean": np.ones((2, 3, 3)), "crop_size": 3}, "before cropping"),
        ({"mean": np.ones((2, 2, 4, 7))}, "one image"),
    ],
)
def test_incompatible_settings_raise(settings, message):
    with pytest.raises(DataError, match=message):
        Transform(**settings)(IMAGE)
