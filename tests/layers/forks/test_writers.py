"""The files that FlowNet's writers create, as OpenCV reads them."""

import numpy as np
import pytest

from jcaffe.errors import Error, JcaffeWarning, NetError
from tests.support.layer_passes import build_layer_net
from tests.support.one_layer import OneLayer, sample_normal

cv2 = pytest.importorskip("cv2")


def create_writer(layer_type, fields, x, root):
    return OneLayer(f'type: "{layer_type}" writer_param {{ {fields} }}', x, tops=0, root=root)


def test_each_item_of_each_pass_gets_a_flo_file(tmp_path):
    x = sample_normal(2, 2, 3, 5)
    layer = create_writer("FLOWriter", 'folder: "out/flow" prefix: "a-" suffix: "-b"', x, tmp_path)
    assert not any(tmp_path.iterdir())
    layer.run(), layer.run()
    paths = sorted((tmp_path / "out/flow").iterdir())
    assert [path.name for path in paths] == [
        f"a-000000{i}(00{n})-b.flo" for i in "01" for n in "01"
    ]
    np.testing.assert_array_equal(cv2.readOpticalFlow(str(paths[3])), x[1].transpose(1, 2, 0))


@pytest.mark.parametrize("channels", [1, 3])
def test_pfm_file_stores_negated_values(channels, tmp_path):
    x = sample_normal(1, channels, 3, 5)
    create_writer("PFMWriter", "", x, tmp_path).run()
    actual = cv2.imread(str(tmp_path / "0000000.pfm"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(np.atleast_3d(actual)[..., ::-1], -x[0].transpose(1, 2, 0))


def test_float3_file_stores_blob_in_row_major_order(tmp_path):
    x = sample_normal(1, 4, 3, 5)
    with pytest.warns(JcaffeWarning, match="scale have no effect"):
        create_writer("FloatWriter", 'file: "x.bin" scale: 2', x, tmp_path).run()
    assert (tmp_path / "x.bin").read_bytes() == b"float\n3\n5\n3\n4\n" + x.tobytes()


@pytest.mark.parametrize(
    ("layer_type", "fields", "message"),
    [
        ("FLOWriter", "", "2 channels, not 4"),
        ("PFMWriter", "", "1 or 3 channels"),
        ("FloatWriter", 'file: "x"', "one item, not 2"),
    ],
)
def test_writer_rejects_unsupported_shape(layer_type, fields, message, tmp_path):
    with pytest.raises(NetError, match=message):
        create_writer(layer_type, fields, sample_normal(2, 4, 3, 5), tmp_path)
    text, channel_count = (
        f'type: "{layer_type}" writer_param {{ {fields} }}',
        2 if layer_type == "FLOWriter" else 1,
    )
    net = build_layer_net(text, (1, channel_count, 3, 5), tops=0, root=tmp_path)
    with pytest.raises(NetError, match=message):
        net.apply({}, {}, {"x0": sample_normal(2, 4, 3, 5)})
    assert not any(tmp_path.iterdir())


def test_directory_creation_error_names_path(tmp_path):
    (tmp_path / "taken").write_text("kept")
    with pytest.raises(Error, match="taken"):
        create_writer("FLOWriter", 'folder: "taken"', sample_normal(1, 2, 3, 5), tmp_path).run()
    assert (tmp_path / "taken").read_text() == "kept"
