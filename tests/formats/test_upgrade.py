"""Reading legacy nets and solvers, and rewriting them with `upgrade_file`."""

import pytest
from google.protobuf import text_format

from jcaffe import formats, registry
from jcaffe.errors import FormatError, JcaffeWarning
from jcaffe.formats import parse_net, parse_solver
from jcaffe.schema import get_message_class
from jcaffe.schema.declare import get_fields
from jcaffe.schema.legacy import V1LayerParameter

V0 = """
input: "x" input_dim: 1 input_dim: 2 input_dim: 5 input_dim: 6
layers { layer { name: "d" type: "images" source: "l" batchsize: 4 shuffle_images: true
                 scale: 0.5 meanfile: "m" cropsize: 3 mirror: true } top: "d" }
layers { layer { name: "w" type: "window_data" det_fg_threshold: 0.7 } top: "w" }
layers { layer { name: "pad" type: "padding" pad: 2 } bottom: "x" top: "padded" }
layers { layer { name: "c" type: "conv" num_output: 4 kernelsize: 3 stride: 2 biasterm: false
                 weight_filler { type: "xavier" } blobs_lr: 2 weight_decay: 0 }
         bottom: "padded" top: "c" }
layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 2 } bottom: "c" top: "p" }
layers { layer { name: "n" type: "lrn" local_size: 3 alpha: 0.1 } bottom: "p" top: "n" }
layers { layer { name: "f" type: "innerproduct" num_output: 3 } bottom: "n" top: "f" }
layers { layer { name: "l" type: "softmax_loss" } bottom: "f" bottom: "d" }
"""
V0_UPGRADED = """
layer { name: "input" type: "Input" top: "x" input_param { shape { dim: [1, 2, 5, 6] } } }
layer { name: "d" type: "ImageData" top: "d"
        image_data_param { source: "l" batch_size: 4 shuffle: true }
        transform_param { scale: 0.5 mean_file: "m" crop_size: 3 mirror: true } }
layer { name: "w" type: "WindowData" top: "w" window_data_param { fg_threshold: 0.7 } }
layer { name: "c" type: "Convolution" bottom: "x" top: "c" param { lr_mult: 2 decay_mult: 0 }
        convolution_param { num_output: 4 kernel_size: 3 stride: 2 pad: 2 bias_term: false
                            weight_filler { type: "xavier" } } }
layer { name: "p" type: "Pooling" bottom: "c" top: "p" pooling_param { pool: AVE kernel_size: 2 } }
layer { name: "n" type: "LRN" bottom: "p" top: "n" lrn_param { local_size: 3 alpha: 0.1 } }
layer { name: "f" type: "InnerProduct" bottom: "n" top: "f" inner_product_param { num_output: 3 } }
layer { name: "l" type: "SoftmaxWithLoss" bottom: "f" bottom: "d" }
"""
V1 = """
layers { name: "d" type: DATA top: "d" include { phase: TRAIN }
         data_param { source: "db" batch_size: 2 scale: 0.5 mirror: true } }
layers { inner_product_param { num_output: 2 weight_filler { type: "xavier" } } type: 14
         param: "w" blob_share_mode: PERMISSIVE blobs_lr: 1 blobs_lr: 2 weight_decay: 0
         name: "f" bottom: "d" top: "f" loss_weight: 3 }
input: "a" input_shape { dim: 2 } input: "b" input_shape { dim: 3 dim: 4 }
"""
V1_UPGRADED = """
layer { name: "input" type: "Input" top: "a" top: "b"
        input_param { shape { dim: 2 } shape { dim: 3 dim: 4 } } }
layer { name: "d" type: "Data" top: "d" include { phase: TRAIN }
        data_param { source: "db" batch_size: 2 } transform_param { scale: 0.5 mirror: true } }
layer { name: "f" type: "InnerProduct" bottom: "d" top: "f" loss_weight: 3
        param { name: "w" share_mode: PERMISSIVE lr_mult: 1 decay_mult: 0 } param { lr_mult: 2 }
        inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
"""
EVERY_V1_TYPE = "".join(
    f"layers {{ type: {token} }}\n" for token in get_fields(V1LayerParameter)["type"].values[1:]
)
LEGACY_FORMATS = pytest.mark.parametrize(
    ("legacy", "current"), [(V0, V0_UPGRADED), (V1, V1_UPGRADED)], ids=[0, 1]
)


def parse_message(text, name="NetParameter"):
    return text_format.Parse(text, get_message_class(name)())


def upgrade_text(text, directory):
    (directory / "old").write_text(text)
    assert formats.upgrade_file(directory / "old", directory / "new")
    return (directory / "new").read_text()


@LEGACY_FORMATS
def test_legacy_net_is_parsed_into_current_format(legacy, current):
    assert not any(layer.parse_error for layer in parse_net(current).layer)
    assert parse_net(legacy) == formats.net_from_proto(parse_message(legacy)) == parse_net(current)


@LEGACY_FORMATS
def test_legacy_net_is_rewritten(legacy, current, tmp_path):
    assert parse_message(upgrade_text(legacy, tmp_path)) == parse_message(current)


@LEGACY_FORMATS
def test_solver_and_inline_net_are_upgraded(legacy, current, tmp_path):
    legacy = f"solver_type: ADAGRAD net_param {{ {legacy} }}"
    current = f'type: "AdaGrad" net_param {{ {current} }}'
    from_message = formats.solver_from_proto(parse_message(legacy, "SolverParameter"))
    assert parse_solver(legacy) == from_message == parse_solver(current)
    assert parse_message(upgrade_text(legacy, tmp_path), "SolverParameter") == parse_message(
        current, "SolverParameter"
    )


@pytest.mark.parametrize("legacy", [V0, V1, EVERY_V1_TYPE], ids=["V0", "V1", "types"])
def test_upgrade_matches_caffe(legacy, caffe, tmp_path):
    actual = upgrade_text(legacy, tmp_path)
    caffe.run_tool("upgrade_net_proto_text", tmp_path / "old", tmp_path / "reference")
    assert parse_message(actual) == parse_message((tmp_path / "reference").read_text())


def test_every_v1_type_is_registered():
    assert {layer.type for layer in parse_net(EVERY_V1_TYPE).layer} <= set(registry.list_types())


def test_v1_type_resolves_to_registered_layer_and_block():
    (layer,) = parse_net("layers { my_maxout_param { num_output: 2 } type: MYMAXOUT }").layer
    assert registry.get(layer.type) is registry.get("MyMaxout")
    assert layer.blocks[0].num_output == 2


def test_inapplicable_v0_field_warns():
    with pytest.warns(JcaffeWarning, match='"r": kernelsize'):
        net = parse_net('layers { layer { name: "r" type: "relu" kernelsize: 3 } }')
    assert net == parse_net('layer { name: "r" type: "ReLU" }')


def test_shapeless_input_is_kept_unless_layer_produces_it():
    net = parse_net('input: "a" input: "b" layer { top: "b" } layer { bottom: "a" top: "a" }')
    assert (net.layer[0].top, net.layer[0].blocks) == (("a",), ())


def test_upgrade_preserves_comments_and_fork_layers(tmp_path):
    fork_layer = 'layer {  # Mine.\n  type: "Odd" odd_param { input: "x" }\n}\n'
    text = upgrade_text(f'# A net.\ninput: "x"\ninput_dim: [1, 2, 3, 4]\n{fork_layer}', tmp_path)
    assert text.startswith('# A net.\nlayer {\n  name: "input"\n')
    assert text.endswith("}\n" + fork_layer)
    assert parse_net(text) == formats.read_net(tmp_path / "old")


@LEGACY_FORMATS
def test_upgrade_preserves_every_comment(legacy, current, tmp_path):
    tokens = legacy.split()
    text = upgrade_text("".join(f"{token}  # <{i}>\n" for i, token in enumerate(tokens)), tmp_path)
    assert [i for i in range(len(tokens)) if text.count(f"# <{i}>") != 1] == []
    assert parse_net(text) == parse_net(current)


def test_comment_stays_attached_to_its_line(tmp_path):
    legacy = """layers {
      type: LRN blobs_lr: 1  # Why.
      lrn_param {
        # Wide.
        local_size: 7
        alpha: 2.5 # Strong.
      }
    }"""
    text = upgrade_text(legacy, tmp_path)
    assert text.startswith("layer {\n  # type: LRN blobs_lr: 1  # Why.\n")
    assert "    # Wide.\n    local_size: 7\n    alpha: 2.5  # Strong.\n" in text


@pytest.mark.parametrize(
    "legacy",
    [
        "\ufeffsolver_type: ADAM",
        "# Old.\rsolver_type: ADAM\r",
        f"net_param {{ {EVERY_V1_TYPE * 20} }}\nsolver_type: ADAM",
    ],
    ids=["BOM", "CR", "long net first"],
)
def test_upgrade_detects_solver_in_text_variants(legacy, tmp_path):
    assert parse_solver(upgrade_text(legacy, tmp_path)).type == "Adam"


def test_upgrade_rejects_v1_layer_with_unknown_field(tmp_path):
    with pytest.raises(FormatError, match=r'"kernel_depth".*C3D'):
        upgrade_text("layers { type: POOLING pooling_param { kernel_depth: 2 } }", tmp_path)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("layer { } layers { }", "mixes"),
        ('input: "a" input: "b" input_dim: 1', "four input_dim each, got 1"),
        ('input: "a" input: "b" input_shape { }', "one input_shape each, got 1"),
        ('input: "a" input_dim: 1 input_shape { }', "both set"),
        (V0.replace('"conv"', '"relu"'), '"c" reads a padding layer'),
    ],
    ids=["formats", "dims", "shapes", "both", "padding"],
)
def test_ambiguous_legacy_net_is_rejected(text, expected):
    with pytest.raises(FormatError, match=f"^old: .*{expected}"):
        parse_net(text, "old")


def test_type_with_solver_type_is_rejected():
    with pytest.raises(FormatError, match="both set"):
        parse_solver('type: "SGD" solver_type: SGD')
