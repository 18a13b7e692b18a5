import jax
import numpy as np
import pytest

from jcaffe.fillers import BLOCK_SIZE, FILLERS, fill
from jcaffe.schema import FillerParameter

SHAPE = (60, 40, 5, 5)  # fan_in is 1000 and fan_out is 1500.

# (filler fields, expected mean, expected standard deviation)
CASES = [
    ({"value": 2}, 2, 0),
    ({"type": "uniform", "min": -1, "max": 5}, 2, 3**0.5),
    ({"type": "gaussian", "mean": 1, "std": 3}, 1, 3),
    ({"type": "gaussian", "sparse": 15}, 0, 0.5),
    ({"type": "positive_unitball"}, 1e-3, 1e-3 / 3**0.5),
    ({"type": "xavier"}, 0, 1000**-0.5),
    ({"type": "xavier", "variance_norm": "FAN_OUT"}, 0, 1500**-0.5),
    ({"type": "msra"}, 0, 500**-0.5),
    ({"type": "msra", "variance_norm": "AVERAGE"}, 0, 625**-0.5),
]


def fill_array(shape=SHAPE, **fields):
    return np.asarray(fill(FillerParameter(**fields), jax.random.key(0), shape), float)


def assert_moments(values, mean, std):
    assert values.mean() == pytest.approx(mean, abs=0.02 * std)
    assert values.std() == pytest.approx(std, rel=0.03)


@pytest.mark.parametrize(("fields", "mean", "std"), CASES)
def test_mean_and_standard_deviation_match_formula(fields, mean, std):
    assert_moments(fill_array(**fields), mean, std)


def test_moments_match_real_caffe(caffe):
    code = """
    import tempfile
    caffe.set_random_seed(0)
    result = []
    for fields in given:
        if "variance_norm" in fields:
            fields["variance_norm"] = getattr(caffe.params.Filler, fields["variance_norm"])
        top = caffe.layers.DummyData(shape=dict(dim=[60, 40, 5, 5]), data_filler=fields)
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(str(top.to_proto()))
            file.flush()
            net = caffe.Net(file.name, caffe.TEST)
        result.append(net.forward()["DummyData1"].astype(float))
    """
    for values, (_, mean, std) in zip(
        caffe.run_python(code, [c[0] for c in CASES]), CASES, strict=True
    ):
        assert_moments(values, mean, std)


def test_positive_unitball_sums_to_one_along_each_row():
    np.testing.assert_allclose(fill_array(type="positive_unitball").sum((1, 2, 3)), 1, rtol=1e-5)


@pytest.mark.parametrize("kernel_1d", [[0.5, 0.5], [0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear_is_centred_in_every_plane(kernel_1d):
    shape = (2, 3, len(kernel_1d), len(kernel_1d))
    np.testing.assert_allclose(
        fill_array(shape, type="bilinear"), np.outer(kernel_1d, kernel_1d) * np.ones(shape)
    )


@pytest.mark.parametrize(
    "fields", [{"type": "xavier", "sparse": 1}, {"type": "bilinear"}, {"type": "uniform", "min": 2}]
)
def test_invalid_settings_are_rejected(fields):
    with pytest.raises(ValueError, match="filler"):
        fill_array((2, 3), **fields)


@pytest.mark.parametrize("filler_type", FILLERS)
def test_jit_matches_eager_values(filler_type):
    def fill_with_key(key):
        return fill(FillerParameter(type=filler_type, value=2), key, SHAPE)

    key = jax.random.key(0)
    np.testing.assert_allclose(
        jax.jit(fill_with_key)(key), fill_with_key(key), rtol=1e-5, atol=1e-7
    )


def test_random_blocks_are_uncorrelated():
    first, second = fill_array((2, BLOCK_SIZE), type="gaussian")
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
