import h5py
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jcaffe import Net
from jcaffe.errors import FormatError, JcaffeWarning
from jcaffe.formats import StoredBlob, StoredLayer, read_weights, upgrade_file, write_weights
from jcaffe.schema import get_message_class
from tests.support.compare import assert_close

BOTH_FORMATS = pytest.mark.parametrize("name", ["w.caffemodel", "w.caffemodel.h5"])
NET = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }
layer { name: "a" type: "InnerProduct" bottom: "x" top: "a" param { name: "tied" }
        inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "slope" type: "PReLU" bottom: "a" top: "a" prelu_param { channel_shared: true } }
layer { name: "b" type: "InnerProduct" bottom: "a" top: "b" param { name: "tied" }
        inner_product_param { num_output: 3 bias_filler { type: "gaussian" } } }
"""
LEGACY_BLOB = {"num": 1, "channels": 1, "height": 1, "width": 2, "data": [1, 2]}


def list_blob_values(layers):
    return [
        (layer.name, [blob.data.tolist() for blob in layer.blobs])
        for layer in layers
        if layer.blobs
    ]


def make_layers(*names):
    return [StoredLayer(name, [StoredBlob(np.float32([i]))]) for i, name in enumerate(names)]


def parse_net_message(content):
    return get_message_class("NetParameter").FromString(content)


def serialize_net(**fields):
    return get_message_class("NetParameter")(**fields).SerializeToString()


@BOTH_FORMATS
def test_blobs_keep_their_order_dtype_and_diff(name, tmp_path):
    arrays = [np.full((1 + i % 3,) * (i % 4), i + 0.1, ["f4", "f8"][i % 2]) for i in range(12)]
    write_weights(tmp_path / name, [StoredLayer("l", [StoredBlob(a, diff=-a) for a in arrays])])
    for source in (tmp_path / name, (tmp_path / name).read_bytes()):
        (layer,) = read_weights(source)
        for blob, array in zip(layer.blobs, arrays, strict=True):
            np.testing.assert_array_equal(blob.data, array, strict=True)
        np.testing.assert_array_equal(layer.blobs[1].diff, -arrays[1])


@BOTH_FORMATS
@pytest.mark.filterwarnings("ignore:.*Caffe would skip")
@given(names=st.lists(st.text("a0/.~é ", max_size=4), min_size=1, max_size=6))
def test_arbitrary_and_duplicate_names_round_trip_in_order(name, names, tmp_path):
    layers = make_layers(*names, *names)
    write_weights(tmp_path / name, layers)
    assert sorted(
        list_blob_values(read_weights(tmp_path / name)), key=lambda layer: layer[0]
    ) == sorted(list_blob_values(layers), key=lambda layer: layer[0])


def test_slash_in_name_nests_groups_and_warns(tmp_path):
    with pytest.warns(JcaffeWarning, match='Caffe would skip the layers "conv/1x1"'):
        write_weights(tmp_path / "w.h5", make_layers("conv", "conv/1x1"))
    with h5py.File(tmp_path / "w.h5") as file:
        assert file["data/conv/1x1/0"][0] == 1


def test_weights_interoperate_with_caffe(caffe, tmp_path):
    (tmp_path / "net").write_text(NET)
    net = Net.from_string(NET)
    params, state = net.init(jax.random.key(0))
    for name in ("from_jcaffe", "from_jcaffe.h5"):
        net.save(tmp_path / name, params, state)
    code = """
        result = []
        for name in ("from_jcaffe", "from_jcaffe.h5"):
            net = caffe.Net("net", caffe.TEST, weights=name)
            result.append([blob.data.copy() for blob in net.params["b"]])
        net.save("from_caffe")
        net.save_hdf5("from_caffe.h5")
    """
    for caffe_blobs in caffe.run_python(code, cwd=tmp_path):
        assert_close(caffe_blobs, [params["a"]["weight"], params["b"]["bias"]], 0)
    for name in ("from_caffe", "from_caffe.h5"):
        assert_close(net.load(tmp_path / name)[0], params, 0)


@pytest.mark.parametrize(
    "legacy",
    [
        {"name": "f", "type": "INNER_PRODUCT", "blobs": [LEGACY_BLOB]},
        {"layer": {"name": "f", "type": "innerproduct", "blobs": [LEGACY_BLOB]}},
    ],
    ids=["V1", "V0"],
)
def test_legacy_weights_are_read_and_upgraded(legacy, tmp_path):
    (tmp_path / "old").write_bytes(serialize_net(name="n", layers=[legacy]))
    (layer,) = read_weights(tmp_path / "old")
    assert layer.name == "f"
    assert layer.blobs[0].matches_shape((2,))
    assert upgrade_file(tmp_path / "old", tmp_path / "new")
    expected = serialize_net(
        name="n", layer=[{"name": "f", "type": "InnerProduct", "blobs": [LEGACY_BLOB]}]
    )
    assert parse_net_message((tmp_path / "new").read_bytes()) == parse_net_message(expected)


@pytest.mark.parametrize(
    "setting",
    [b"\x52\x02\xff\xff", b"\xea\x02\x02\x08\x01", b"\x52\x03\xf8\x07\x02", b"\x28\x63"],
    ids=["a stock number", "a new block", "a new field", "a new type"],
)
def test_fork_fields_are_ignored_on_read_and_prevent_upgrade(setting, tmp_path):
    layer = get_message_class("V1LayerParameter")(name="f", blobs=[LEGACY_BLOB]).SerializeToString()
    layer += setting
    (tmp_path / "old").write_bytes(b"\x12" + bytes([len(layer)]) + layer)
    with pytest.raises(FormatError, match="upgrading would lose"):
        upgrade_file(tmp_path / "old", tmp_path / "old")
    assert list_blob_values(read_weights(tmp_path / "old")) == [("f", [[[[[1, 2]]]]])]


def test_upgrade_converts_raw_data_to_data(tmp_path):
    net = get_message_class("NetParameter")(layer=[{"name": "f", "type": "Bias", "blobs": [{}]}])
    net.layer[0].blobs[0].MergeFromString(b"\x50\x02\x62\x02" + np.float16(1.5).tobytes())
    (tmp_path / "old").write_bytes(net.SerializeToString())
    assert upgrade_file(tmp_path / "old", tmp_path / "new")
    expected = serialize_net(layer=[{"name": "f", "type": "Bias", "blobs": [{"data": [1.5]}]}])
    assert parse_net_message((tmp_path / "new").read_bytes()) == parse_net_message(expected)


def add_external_link(group, other_path):
    group["0"] = h5py.ExternalLink(other_path, "data/a/0")


def add_external_dataset(group, other_path):
    group.create_dataset("0", (4,), "f4", external=[(other_path, 0, 16)])


def add_group_cycle(group, other_path):
    group["cycle"] = group


@pytest.mark.parametrize(
    ("populate", "expected"),
    [
        (add_external_link, "is a link"),
        (add_external_dataset, "another file"),
        (add_group_cycle, "groups repeat"),
        (lambda group, _: group.create_dataset("0", (2**30,), "f4"), "but 0 bytes"),
        (lambda group, _: group.create_dataset("0", (2**20, 2**20), "f4"), "exceeds the limit"),
        (lambda group, _: group.create_dataset("0", data="text"), "non-numeric"),
    ],
)
def test_invalid_hdf5_structure_is_rejected(populate, expected, tmp_path):
    write_weights(tmp_path / "other.h5", make_layers("a"))
    with h5py.File(tmp_path / "w.h5", "w") as file:
        populate(file.create_group("data/a"), str(tmp_path / "other.h5"))
    with pytest.raises(FormatError, match=rf"w\.h5: .*{expected}"):
        read_weights(tmp_path / "w.h5")


def test_invalid_blob_error_names_layer():
    with pytest.raises(FormatError, match=r'layer "f": .*exceeds the limit'):
        read_weights(serialize_net(layer=[{"name": "f", "blobs": [{"shape": {"dim": [2**40]}}]}]))
