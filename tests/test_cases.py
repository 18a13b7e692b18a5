"""Regression tests for bugs reported in Caffe and its ports, through `Net` and the command line.

Each directory in ``cases/`` contains a minimal net that reproduces one bug.
"""

import math
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

from jcaffe import Net
from jcaffe.cli import main
from jcaffe.errors import DataError, FormatError, JcaffeWarning, NetError, WeightsError

CASES = Path(__file__).parent / "cases"
RENAMED_LAYER_MESSAGE = 'no weights for "head_v2"; unused in the file: "head"'


def load_case_net(case, name="net"):
    return Net.from_prototxt(CASES / case / f"{name}.prototxt")


def get_weights_path(case, name="net"):
    return CASES / case / f"{name}.caffemodel"


def make_sequential_inputs(net):
    """Return an array of 1, 2, 3, ... for each input of ``net``."""
    return {
        name: np.arange(1.0, math.prod(shape) + 1).reshape(shape)
        for name, shape in net.inputs.items()
    }


def run_forward(net, weights=None, **inputs):
    return net.apply(*weights or net.init(jax.random.key(0)), make_sequential_inputs(net) | inputs)[
        0
    ]


def compute_input_gradient(net):
    return jax.grad(lambda x: run_forward(net, x=x)["y"].sum())(make_sequential_inputs(net)["x"])


def assert_values(array, expected):
    np.testing.assert_allclose(np.ravel(array), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["net", "separate"])
def test_in_place_and_separate_blobs_have_equal_gradients(name):
    assert_values(
        compute_input_gradient(load_case_net("inplace-gradient", name)), [0.58984, 0.31498, 0.13553]
    )


def test_input_gradient_does_not_require_force_backward():
    assert_values(compute_input_gradient(load_case_net("no-force-backward")), [1, 1, 1])


def test_batch_norm_divides_statistics_by_scale_factor():
    net = load_case_net("batchnorm-factor")
    params, state = net.load(get_weights_path("batchnorm-factor"))
    assert_values(run_forward(net, (params, state))["y"], [0, 0.5, 0.25, 0.5])

    state = jax.tree.map(lambda blob: blob * (blob.size > 1), state)
    assert_values(run_forward(net, (params, state))["y"] * math.sqrt(1e-5), [1, 2, 3, 4])


def test_load_rejects_renamed_layer(capsys):
    net, weights = load_case_net("renamed-layer"), get_weights_path("renamed-layer")
    with pytest.raises(WeightsError, match=RENAMED_LAYER_MESSAGE):
        net.load(weights)
    assert main(["test", "-model", net.definition.source, "-weights", str(weights)]) == 1
    assert RENAMED_LAYER_MESSAGE in capsys.readouterr().err


def test_partial_load_accepts_renamed_layer(tmp_path, capsys):
    net, weights = load_case_net("renamed-layer"), get_weights_path("renamed-layer")
    with pytest.warns(JcaffeWarning, match=RENAMED_LAYER_MESSAGE):
        params, _ = net.load(weights, partial=net.init(jax.random.key(0)))
    assert_values(params["body"]["weight"], [1] * 6)
    assert_values(params["head_v2"]["weight"], [0] * 4)

    layers = Path(net.definition.source).read_text().replace('top: "y"', 'top: "y" loss_weight: 1')
    layers = layers.replace('"Input"', '"DummyData"').replace("input_param", "dummy_data_param")
    solver = tmp_path / "solver.prototxt"
    solver.write_text(f'base_lr: 0.1 lr_policy: "fixed" max_iter: 1 net_param {{ {layers} }}')
    assert main(["train", "-solver", str(solver), "-weights", str(weights)]) == 0
    assert RENAMED_LAYER_MESSAGE in capsys.readouterr().err


def test_duplicate_layer_names_load_weights_in_order():
    with pytest.warns(JcaffeWarning, match='"twin"'):
        net = load_case_net("duplicate-layer-name")
        out = run_forward(net, net.load(get_weights_path("duplicate-layer-name")))
    assert_values([out["a"], out["b"]], [3, 3, 15, 15])


@pytest.mark.parametrize(
    "names", [("", ""), [f'name: "twin" include {{ phase: {p} }}' for p in ("TRAIN", "TEST")]]
)
def test_unnamed_layers_and_cross_phase_duplicates_do_not_warn(names, tmp_path):
    text = (CASES / "duplicate-layer-name/net.prototxt").read_text()
    with warnings.catch_warnings(action="error", category=JcaffeWarning):
        net = Net.from_string(
            text.replace('name: "twin"', names[0], 1).replace(
                'name: "twin" type', f"{names[1]} type"
            )
        )
        net.save(tmp_path / "weights", *net.init(jax.random.key(0)))
        net.load(tmp_path / "weights")


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("bias-count-mismatch", '"proj".*1 blob stored, but 2 expected.*bias_term'),
        ("weight-shape-mismatch", '"scores".*stored as 7 x 3.*expects 4 x 3.*rename'),
    ],
)
def test_load_rejects_mismatched_blobs(case, expected):
    with pytest.raises(WeightsError, match=rf"net\.caffemodel: layer {expected}"):
        load_case_net(case).load(get_weights_path(case))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("cut", "truncated.* {size} bytes"), ("pointer", "Git LFS pointer"), ("empty", "empty file")],
)
def test_load_reports_cause_of_invalid_file(name, cause):
    path = get_weights_path("bad-weights-file", name)
    cause = cause.format(size=path.stat().st_size)
    with pytest.raises(FormatError, match=rf"{name}\.caffemodel: .*{cause}"):
        load_case_net("bad-weights-file").load(path)


def test_load_detects_truncation_at_every_offset(tmp_path):
    net = load_case_net("renamed-layer", "trained")
    content = get_weights_path("renamed-layer").read_bytes()
    for size in range(content.index(b"body"), len(content)):  # One size ends on a layer boundary.
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises((FormatError, WeightsError), match=r"cut: .*truncated"):
            net.load(tmp_path / "cut")


@pytest.mark.filterwarnings("ignore::jcaffe.errors.JcaffeWarning")
@pytest.mark.parametrize(
    ("case", "shape", "expected"),
    [
        ("ave-pool-edge", (1, 1, 1, 4), [3, 6, 8, 4.5]),
        ("lrn-within-channel", (1, 2, 1, 3), [0.16667, 0.13333, 0.21429, 0.09524, 0.0641, 0.09677]),
        ("crop-no-offset", (1, 1, 2, 3), [1, 2, 3, 6, 7, 8]),
        ("bilinear-filler", (1, 1, 3, 3), [0.25, 0.5, 0.25, 0.5, 1, 0.5, 0.25, 0.5, 0.25]),
    ],
)
def test_edge_case_outputs_match_caffe(case, shape, expected):
    y = run_forward(load_case_net(case))["y"]
    assert y.shape == shape
    assert_values(y, expected)


def test_out_of_range_label_raises_unless_ignored():
    net, label = load_case_net("label-out-of-range"), np.array([3, 0])
    with pytest.raises(DataError, match=r'"cost".*label 3 is out of range for 3 classes'):
        run_forward(net, label=label)

    text = Path(net.definition.source).read_text()
    net = Net.from_string(text.replace('top: "loss"', 'top: "loss" loss_param { ignore_label: 3 }'))
    assert_values(run_forward(net, label=label)["loss"], [math.log(1 + math.e + math.e**2)])


def test_unknown_field_error_includes_location():
    with pytest.raises(NetError, match=r'net\.prototxt.*"odd".*line 4.*"sparkle_param".*a fork'):
        load_case_net("unknown-field")


def test_later_forward_does_not_overwrite_earlier_outputs():
    net, x = load_case_net("forward-returns-view"), np.float32([[1, 2]])
    first = run_forward(net, x=x)["y"]
    x *= 10
    assert_values([first, run_forward(net, x=x)["y"]], [2, 4, 20, 40])
