from xml.etree import ElementTree

import pytest

import jcaffe
from jcaffe.cli import main
from jcaffe.compose import layers as L

MARKUP_NAME = '<b>"x" \\N &amp; é</b>"]; evil ['


@pytest.fixture
def net_file(tmp_path):
    net = jcaffe.Net.from_layers(L.ReLU(L.Input(shape=(2, 3), name="data"), name=MARKUP_NAME))
    (tmp_path / "net.prototxt").write_text(net.to_prototxt())
    return str(tmp_path / "net.prototxt")


@pytest.mark.usefixtures("graphviz")
def test_svg_escapes_layer_names(net_file, tmp_path):
    assert main(["draw", net_file, str(tmp_path / "net.svg")]) == 0
    texts = [
        element.text for element in ElementTree.parse(tmp_path / "net.svg").findall(".//{*}text")
    ]
    assert texts.count(MARKUP_NAME) == 1
    assert {"Input", "ReLU"} < set(texts)


@pytest.mark.usefixtures("graphviz")
def test_png_output_and_notebook_image(net_file, tmp_path):
    assert main(["draw", net_file, str(tmp_path / "net.png")]) == 0
    assert (tmp_path / "net.png").read_bytes().startswith(b"\x89PNG")
    assert jcaffe.Net.from_prototxt(net_file)._repr_html_().startswith("<img")


def test_dot_output_and_html_table_work_without_graphviz(net_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["draw", net_file, str(tmp_path / "net.dot")]) == 0
    assert "n0 -> n1" in (tmp_path / "net.dot").read_text()
    assert main(["draw", net_file, str(tmp_path / "net.svg")]) == 1
    assert "install graphviz" in capsys.readouterr().err
    html = jcaffe.Net.from_prototxt(net_file)._repr_html_()
    assert "<table" in html
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ('type: "HDF5Data" hdf5_data_param { source: "gone" batch_size: 1 }', "gone"),
        ('type: "AnnotatedData" annotated_data_param { }', "unknown layer type"),
    ],
)
def test_unbuildable_net_is_drawn_without_shapes(layer, reason, tmp_path, capsys):
    (tmp_path / "net").write_text(f"""
        layer {{ name: "source" top: "x" {layer} }}
        layer {{ name: "kept" type: "ReLU" bottom: "x" top: "y" }}
        layer {{ name: "other" type: "ReLU" bottom: "x" top: "z" include {{ phase: TRAIN }} }}""")
    assert main(["draw", str(tmp_path / "net"), str(tmp_path / "net.dot")]) == 0
    assert reason in capsys.readouterr().err
    graph = (tmp_path / "net.dot").read_text()
    assert "n0 -> n1" in graph
    assert "other" not in graph
