import pytest

from jcaffe import Net
from jcaffe.errors import FormatError, NetError
from jcaffe.formats import parse_layer, parse_net, parse_solver, read_net, read_solver, to_text
from jcaffe.schema import limits

NET = """name: "réseau # 1 {"
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 3 } } }
layer {
  name: "全 connect"  # a comment }
  type: "InnerProduct"
  bottom: "x"
  top: "y"
  inner_product_param { num_output: 2 weight_filler { type: "gaussian" std: 0.1 } }
}
"""


def test_parse_net_reads_names_lines_and_blocks():
    net = parse_net(NET, "net.prototxt")
    assert (net.name, net.source) == ("réseau # 1 {", "net.prototxt")
    assert [(layer.name, layer.line) for layer in net.layer] == [("x", 2), ("全 connect", 3)]
    assert net.layer[1].blocks[0].weight_filler.std == 0.1
    assert parse_net(to_text(net)) == net


TEXT_VARIANTS = {
    "byte-order mark": b"\xef\xbb\xbf" + NET.encode(),
    "CRLF": NET.replace("\n", "\r\n").encode(),
    "CR": NET.replace("\n", "\r").encode(),
    "tabs": NET.replace("  ", "\t").replace(": ", ":\t").encode(),
    "blank lines": NET.replace("\n", "\n\n \n").encode(),
    "no last newline": NET.strip().encode(),
    "GBK comment": "# 卷积层 \\\n".encode("gbk") + NET.encode(),
    "Latin-1 comment": NET.encode().replace(b"a comment", "l'été".encode("latin-1")),
    "C++ comment": NET.replace("# a", "// a").encode(),
    "single quotes": NET.replace('"', "'").encode(),
    "colons": NET.replace("layer {", "layer: {").replace("param {", "param : {").encode(),
    "brace below": NET.replace("layer {", "layer # note\n{").encode(),
    "list": (NET.replace("layer {", "layer: [{", 1).replace("\nlayer {", ", {") + "]").encode(),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_encoding_and_syntax_variants_parse_identically(variant, tmp_path):
    path = tmp_path / "mon réseau.prototxt.txt"
    path.write_bytes(TEXT_VARIANTS[variant])
    assert read_net(path) == parse_net(NET)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('top: "y"', 'top "y"', r'7:7: top must be followed by ":", not "y"'),
        ('top: "y"', 'top\uff1a"y"', "7:6: top must be followed by .*, not U.FF1A FULLWIDTH COLON"),
        ('top: "y"', "top: “y”", "7:8: top takes a string in ASCII quotes, not U.201C LEFT DOUBLE"),
        ('top: "y"', '\u200btop: "y"', "7:3: expected a field name, not U.200B ZERO"),
        (
            '"InnerProduct"',
            "INNER_PRODUCT",
            '5:9: type takes a string .* legacy format, "layers {"',
        ),
        ('top: "y"', 'param: "w"', '7:10: param takes a block in braces, not "w"'),
        (
            'top: "y"',
            "include { phase: 'TEST' }",
            "7:20: phase must be one of TRAIN, TEST, with no",
        ),
        ('top: "y"', r'top: "C:\Users"', r"7:\d+: top: a backslash starts an escape"),
        ("num_output: 2", "num_output: $N$", "8:37: this looks like a template placeholder"),
        ("num_output: 2", "num_output: {{ n }}", "8:38: this looks like a template placeholder"),
        ("layer {\n", "/* fc */ layer {\n", '3:1: a comment starts with "#"'),
        ("layer {\n", "<<<<<<< a\n=======\n>>>>>>> b\nlayer {", "3:1: this is a merge conflict"),
        ('sian" std: 0.1 } }\n}\n', "", '8:53: "weight_filler {" is never closed.* truncated'),
        ("0.1 } }", '0.1 } } top: "z }', "8:.*: unterminated string literal"),
        ('bottom: "x"', 'bottom: "x', "6:11: unterminated string literal"),
        ("num_output: 2", "num_output: =", "8:37: "),
        ("0.1 } }", "0.1 }", '3:7: "layer {" is never closed'),
        ("0.1 } }", "0.1 } } }", '9:1: unmatched "}"'),
        ('name: "r', 'nme: "r', '1:1: NetParameter has no field "nme". Did you mean "name"'),
        ("全", "\udce9", "4:10: this character is not UTF-8"),
        ('top: "y"', "phase: \udce9", "7:10: this character is not UTF-8"),
    ],
)
def test_syntax_error_has_file_line_and_column(old, new, expected):
    with pytest.raises(FormatError, match=rf"^net\.prototxt:{expected}"):
        parse_net(NET.replace(old, new), "net.prototxt")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("inner_product_param { num_ouput: 1 }", ["column 23", '"num_output"?', "again"]),
        ("multibox_loss_param { a: B }", ["column 1", "SSD", 'config("multibox_loss_param")']),
        ("loss_param { normalization: PRE_FIXED }", ["FULL, VALID", "R-FCN"]),
        ("inner_product_param { num_output: -1 }", ["column 35: num_output", "out of range"]),
        ("convolution_param { pad: [1, 1.5] }", ["column 30: pad", "1.5"]),
        ("blobs_lr: 1", ["the legacy format", "param { lr_mult"]),
        ("layer { }", ["column 1", "a closing brace is missing"]),
        ("inner_product_param { axis: 1 axis: 2 }", ["axis is set twice"]),
    ],
)
def test_invalid_field_raises_only_in_phase_that_includes_layer(body, expected):
    text = f'{NET}layer {{ name: "odd" type: "InnerProduct"\n{body}\ninclude {{ phase: TRAIN }} }}'
    assert Net.from_string(text).outputs == ("y",)
    with pytest.raises(NetError) as raised:
        Net.from_string(text, "train")
    for part in ['"odd"', "line 11", *expected]:
        assert part in str(raised.value)


def test_param_block_in_v1_layer_error_names_current_format():
    with pytest.raises(
        FormatError, match=r"param takes a value here, not a block.* current format"
    ):
        parse_net("layers { type: RELU param { lr_mult: 1 } }")


def test_ignorable_fork_fields_are_accepted():
    text = "default_forward_type: FLOAT16 default_backward_math: FLOAT\n" + NET
    text = text.replace('top: "y"', 'top: "y" forward_type: FLOAT16 engine: "MKL2017"')
    assert Net.from_string(text).outputs == ("y",)
    assert parse_net(text) == parse_net(NET)
    layer = parse_layer('name: "forward_math: 1" forward_math: FLOAT relu_param { engine: MKLDNN }')
    assert (layer.name, layer.parse_error) == ("forward_math: 1", None)
    assert parse_solver("solver_data_type: FLOAT max_iter: 3").max_iter == 3


@pytest.mark.parametrize(("field", "fork"), [("larc: true", "NVCaffe"), ("eval_type: 'x'", "SSD")])
def test_unsupported_fork_solver_field_is_rejected(field, fork):
    with pytest.raises(FormatError, match=rf"solver\.prototxt:2:1: .*{fork}"):
        parse_solver(f"base_lr: 1\n{field}", "solver.prototxt")


def test_solver_with_inline_nets_round_trips(tmp_path):
    path = tmp_path / "solver.prototxt"
    path.write_text(f"base_lr: 0.01\nnet_param {{ {NET} }} test_net_param {{ }}", "utf-8")
    solver = read_solver(path)
    assert (solver.base_lr, solver.solver_mode, solver.source) == (0.01, None, str(path))
    assert (solver.net_param, solver.test_net_param) == (parse_net(NET), (parse_net(""),))
    assert solver.net_param.layer[1].line == 4
    assert parse_solver(to_text(solver)) == solver
    assert parse_solver("solver_mode: GPU").solver_mode == "GPU"


def test_nesting_depth_limit():
    with pytest.raises(FormatError, match=f"nesting exceeds the limit of {limits.MAX_NESTING}"):
        parse_net("layer {" + "a {" * 100_000)


def test_file_size_limit(tmp_path):
    path = tmp_path / "net.prototxt"
    with open(path, "w") as file:
        file.write("layer { }\n" * 2000)
        file.truncate(limits.MAX_PROTOTXT_BYTES + 1)
    with pytest.raises(FormatError, match="exceeds the limit of 67,108,864 bytes"):
        read_net(path)


@pytest.mark.parametrize(("old", "new"), [("dim: 1", "dim: 9999999999"), ("t: 2", "t: 2000000000")])
def test_oversized_shape_is_rejected_before_allocation(old, new):
    with pytest.raises(NetError, match="exceeds the limit"):
        Net.from_string(NET.replace(old, new))
