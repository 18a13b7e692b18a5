from pathlib import Path
from xml.etree import ElementTree

import pytest

import jcaffe
from jcaffe import Net, summary
from jcaffe.cli import main

CASES = Path(__file__).parent / "cases"


def build_net(shape, *layers):
    text = (
        f'layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: {shape} }} }} }}'
    )
    return Net.from_string(text + "".join(f"layer {{ {layer} }}" for layer in layers))


@pytest.mark.parametrize(
    ("layer_type", "settings", "parameters", "multiply_adds"),
    [
        ("Convolution", "kernel_size: 3 pad: 1", 32 * 16 * 9 + 32, 2 * 20 * 24 * 32 * 16 * 9),
        ("Convolution", "kernel_size: 2 stride: 2 group: 16", 160, 2 * 10 * 12 * 32 * 4),
        ("Deconvolution", "kernel_size: 4 stride: 2 group: 2", 4128, 2 * 20 * 24 * 16 * 16 * 16),
        ("Deconvolution", "kernel_size: 3", 32 * 16 * 9 + 32, 2 * 20 * 24 * 32 * 16 * 9),
    ],
)
def test_convolution_parameter_and_multiply_add_counts(
    layer_type, settings, parameters, multiply_adds
):
    block = f"convolution_param {{ num_output: 32 {settings} }}"
    layer = f'type: "{layer_type}" bottom: "x" top: "y" {block}'
    row = summary.rows(build_net([2, 16, 20, 24], layer).plan)[1]
    assert (row.parameters, row.multiply_adds) == (parameters, multiply_adds)


def test_recurrent_layer_counts_every_time_step():
    net = build_net(
        [5, 2, 3],
        'type: "Input" top: "cont" input_param { shape { dim: [5, 2] } }',
        'type: "LSTM" bottom: "x" bottom: "cont" top: "h" recurrent_param { num_output: 7 }',
    )
    row = summary.rows(net.plan)[2]
    assert (row.parameters, row.multiply_adds) == (28 * (3 + 1 + 7), 5 * 2 * 28 * (3 + 7))


def test_custom_layer_and_shared_parameter_counts():
    jcaffe.layer("Gram")(lambda cfg, params, x: x @ x.T)
    shared_layer = 'type: "InnerProduct" param { name: "w" } inner_product_param { num_output: 3 }'
    net = build_net(
        [2, 3],
        f'{shared_layer} bottom: "x" top: "a"',
        f'{shared_layer} bottom: "a" top: "b"',
        'type: "Gram" bottom: "b" top: "g"',
    )
    assert [row[2:6] for row in summary.rows(net.plan)[1:]] == [
        ({"a": (2, 3)}, 12, 18, 24),
        ({"b": (2, 3)}, 3, 18, 24),
        ({"g": (2, 2)}, 0, 12, 16),
    ]
    assert " ".join(repr(net).split()).endswith("Total 4 layers 15 48 88 B")


def test_table_escapes_layer_names():
    net = build_net([2], r'name: "<b>&\033[2J\n" type: "ReLU" bottom: "x" top: "y"')
    html_tree = ElementTree.fromstring(summary.build_table(net.plan, "<i>").to_html())
    cells = [cell.text for cell in html_tree.iter("td")]
    assert r"<b>&\x1b[2J\n" in cells
    assert r"<b>&\x1b[2J\n" in repr(net)


def test_summary_command_prints_weight_statistics(capsys):
    case = CASES / "renamed-layer"
    weights = ["--weights", str(case / "net.caffemodel")]
    assert main(["summary", str(case / "trained.prototxt"), "--shape", "x=5,3", *weights]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "head InnerProduct y (5, 2) 6 20 40 B 2 0" in lines
    assert main(["summary", str(case / "net.prototxt"), *weights]) == 1
    assert 'no weights for "head_v2"' in capsys.readouterr().err
