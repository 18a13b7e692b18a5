"""Regression cases from Caffe's bug reports, through pycaffe."""

from pathlib import Path

import numpy as np
import pytest

import jcaffe.pycaffe as caffe
from jcaffe.errors import DataError, FormatError, JcaffeWarning, NetError, WeightsError

CASES = Path(__file__).parents[1] / "cases"


def load_case(case, weights=None):
    """Load the case's net, and fill its inputs with 1, 2, 3, ..."""
    directory = CASES / case
    path = weights and directory / f"{weights}.caffemodel"
    net = caffe.Net(directory / "net.prototxt", caffe.TEST, weights=path)
    for blob in map(net.blobs.get, net.inputs):
        blob.data.flat = np.arange(1, blob.count + 1)
    return net


def assert_values(array, expected):
    np.testing.assert_allclose(np.ravel(array), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "expected"),
    [("inplace-gradient", [0.58984, 0.31498, 0.13553]), ("no-force-backward", [1, 1, 1])],
)
def test_input_gradient_values(case, expected):
    net = load_case(case)
    y = net.forward()["y"]
    assert_values(net.backward(y=np.ones_like(y))["x"], expected)


@pytest.mark.filterwarnings("ignore:.*k has no effect")
@pytest.mark.parametrize(
    ("case", "weights", "expected"),
    [
        ("batchnorm-factor", "net", [0, 0.5, 0.25, 0.5]),
        ("ave-pool-edge", None, [3, 6, 8, 4.5]),
        ("lrn-within-channel", None, [0.16667, 0.13333, 0.21429, 0.09524, 0.06410, 0.09677]),
        ("crop-no-offset", None, [1, 2, 3, 6, 7, 8]),
    ],
)
def test_output_values(case, weights, expected):
    (output,) = load_case(case, weights).forward().values()
    assert_values(output, expected)


def test_bilinear_filler_is_symmetric():
    (blobs,) = load_case("bilinear-filler").params.values()
    assert_values(blobs[0].data, np.outer([0.5, 1, 0.5], [0.5, 1, 0.5]).ravel())


def test_renamed_layer_keeps_its_filler_with_a_warning():
    with pytest.warns(JcaffeWarning, match='no weights for "head_v2"; unused in the file: "head"'):
        net = load_case("renamed-layer", "net")
    assert net.params["body"][0].data.any() and not net.params["head_v2"][0].data.any()


def test_duplicate_layer_names_match_weights_in_order():
    with pytest.warns(JcaffeWarning, match="twin"):
        outputs = load_case("duplicate-layer-name", "net").forward()
    assert_values([outputs["a"], outputs["b"]], [3, 3, 15, 15])


@pytest.mark.parametrize(
    ("case", "weights", "error_type", "pattern"),
    [
        ("bias-count-mismatch", "net", WeightsError, "net.caffemodel.*proj.*1 blob.*2.*bias_term"),
        ("weight-shape-mismatch", "net", WeightsError, "scores.*7 x 3.*4 x 3.*rename"),
        ("bad-weights-file", "cut", FormatError, "cut.caffemodel.*truncated"),
        ("bad-weights-file", "pointer", FormatError, "pointer.caffemodel.*LFS"),
        ("bad-weights-file", "empty", FormatError, "empty.caffemodel.*empty"),
        ("unknown-field", None, NetError, "net.prototxt.*odd.*line 4.*sparkle_param.*fork"),
    ],
)
def test_bad_file_raises(case, weights, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        load_case(case, weights)


def test_label_out_of_range_raises():
    net = load_case("label-out-of-range")
    net.blobs["label"].data[...] = 3, 0
    with pytest.raises(DataError, match=r"cost.*label 3.*3 classes"):
        net.forward()


def test_forward_returns_live_views():
    net = load_case("forward-returns-view")
    first = net.forward()["y"]
    assert_values(first, [2, 4])
    net.forward(x=np.array([[10, 20]]))
    assert_values(first, [20, 40])
