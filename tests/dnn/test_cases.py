"""The regression cases in ``tests/cases``, through `jcaffe.dnn`."""

import numpy as np
import pytest

from jcaffe import dnn
from jcaffe.errors import JcaffeWarning
from tests.test_cases import (
    CASES,
    RENAMED_LAYER_MESSAGE,
    assert_values,
    get_weights_path,
    load_case_net,
    make_sequential_inputs,
)


def load_net_with_inputs(case):
    weights = get_weights_path(case) if get_weights_path(case).exists() else ""
    net = dnn.readNetFromCaffe(CASES / case / "net.prototxt", weights)
    for name, value in make_sequential_inputs(load_case_net(case)).items():
        net.setInput(value, name)
    return net


@pytest.mark.filterwarnings("ignore::jcaffe.errors.JcaffeWarning")
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("batchnorm-factor", [0, 0.5, 0.25, 0.5]),
        ("ave-pool-edge", [3, 6, 8, 4.5]),
        ("lrn-within-channel", [0.16667, 0.13333, 0.21429, 0.09524, 0.0641, 0.09677]),
        ("crop-no-offset", [1, 2, 3, 6, 7, 8]),
    ],
)
def test_output_values(case, expected):
    assert_values(load_net_with_inputs(case).forward(), expected)


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("renamed-layer", RENAMED_LAYER_MESSAGE + r"\. Assign"),
        ("bias-count-mismatch", 'net.caffemodel.*"proj".*1 blob stored, but 2 expected.*bias_term'),
        ("weight-shape-mismatch", '"scores".*stored as 7 x 3.*expects 4 x 3.*rename'),
    ],
)
def test_first_forward_rejects_mismatched_weights(cv2, case, pattern):
    net = load_net_with_inputs(case)
    with pytest.raises(cv2.error, match=pattern):
        net.forward()


@pytest.mark.parametrize(
    ("name", "cause"), [("cut", "truncated"), ("pointer", "Git LFS"), ("empty", "empty file")]
)
def test_invalid_weights_file_raises(cv2, name, cause):
    with pytest.raises(cv2.error, match=rf"{name}\.caffemodel: .*{cause}"):
        dnn.readNet(
            CASES / "bad-weights-file/net.prototxt", get_weights_path("bad-weights-file", name)
        )


def test_reader_rejects_unknown_field(cv2):
    with pytest.raises(cv2.error, match=r'net\.prototxt.*"odd".*line 4.*"sparkle_param".*a fork'):
        dnn.readNetFromCaffe(CASES / "unknown-field/net.prototxt")


def test_duplicate_layer_names_match_weights_in_order():
    with pytest.warns(JcaffeWarning, match='"twin"'):
        assert_values(
            load_net_with_inputs("duplicate-layer-name").forward(["twin", "twin_1"]), [3, 3, 15, 15]
        )


def test_label_out_of_range_raises(cv2):
    net = load_net_with_inputs("label-out-of-range")
    net.setInput(np.array([3, 0]), "label")
    with pytest.raises(cv2.error, match=r'"cost".*label 3 is out of range for 3 classes'):
        net.forward()


def test_inputs_and_outputs_are_copied():
    net, x = load_net_with_inputs("forward-returns-view"), np.float32([[10, 20]])
    first = net.forward()
    net.setInput(x)
    x[:] = 0
    second = net.forward()
    second += 1
    assert_values([first, second, net.forward()], [2, 4, 21, 41, 20, 40])
