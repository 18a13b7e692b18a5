"""The data layers in a net."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import h5py
import jax
import numpy as np
import pytest

import jcaffe
from jcaffe import Net
from jcaffe.errors import DataError, JcaffeWarning
from jcaffe.layers.data import dummy, memory
from tests.support import datasets
from tests.support.datasets import concatenate_batches, format_data_layer, generate_images

MISSING_SOURCE = 'source: "missing" batch_size: 2'
SHAPES = {"data": (2, 3, 4, 4), "label": (2,)}


@pytest.mark.parametrize("layer_type", ["Data", "ImageData", "HDF5Data", "WindowData"])
def test_net_with_missing_source_builds_from_shapes_but_batches_raises(layer_type):
    text = format_data_layer(
        layer_type,
        MISSING_SOURCE,
        None if layer_type == "HDF5Data" else 'crop_size: 4 mean_file: "missing"',
    )
    with pytest.raises(DataError, match=rf'"in" \({layer_type}\): .*missing.*shapes='):
        Net.from_string(text)
    net = Net.from_string(text, shapes={"data": SHAPES["data"]})
    assert net.inputs == SHAPES
    with pytest.raises(DataError, match=rf'"in" \({layer_type}\): .*missing'):
        net.batches()


@pytest.mark.parametrize(
    "layer_type, fields, transform, message",
    [
        ("Data", 'source: "db"', "", "batch_size"),
        ("Data", MISSING_SOURCE, 'mean_file: "m" mean_value: 1', "not both"),
        ("Data", MISSING_SOURCE, "force_color: true force_gray: true", "not both"),
        ("ImageData", MISSING_SOURCE + " new_height: 3", "", "new_height and new_width"),
        ("HDF5Data", MISSING_SOURCE, "", "no transform_param"),
        ("WindowData", MISSING_SOURCE, "", "crop_size"),
        ("WindowData", MISSING_SOURCE + " context_pad: 2", "crop_size: 4", "context_pad"),
        ("WindowData", MISSING_SOURCE + " fg_fraction: 2", "crop_size: 4", "fg_fraction"),
        ("WindowData", MISSING_SOURCE + ' crop_mode: "round"', "crop_size: 4", "crop_mode"),
        ("MemoryData", "batch_size: 2", None, "must all be set"),
        ("DummyData", "shape {} " * 3, None, "shape is given 3 times, for 2 tops"),
        ("DummyData", "shape { dim: 1 } num: 1", None, "not both"),
        ("DummyData", "num: 1", None, "channels is given 0 times"),
        ("DummyData", 'shape { dim: 1 } data_filler { type: "gauss" }', None, "gaussian"),
    ],
)
def test_invalid_settings_raise_at_net_construction(layer_type, fields, transform, message):
    with pytest.raises(jcaffe.Error, match=f'layer "in" .*{message}'):
        Net.from_string(format_data_layer(layer_type, fields, transform))


@pytest.mark.parametrize(
    "layer_type, fields, transform, message",
    [
        ("Data", "scale: 0.5", "", "scale in data_param"),
        ("Data", "rand_skip: 3", "", "rand_skip"),
        ("Data", "force_encoded_color: true", "", "force_encoded_color"),
        ("ImageData", "mirror: true", "", "mirror in image_data_param"),
        ("WindowData", "crop_size: 3", "crop_size: 4", "crop_size in window_data_param"),
        ("WindowData", "", "crop_size: 4 scale: 2", "scale in transform_param"),
    ],
)
def test_fields_ignored_by_caffe_warn(layer_type, fields, transform, message):
    with pytest.warns(JcaffeWarning, match=f'layer "in" .*{message}.* no effect'):
        Net.from_string(
            format_data_layer(layer_type, f"{MISSING_SOURCE} {fields}", transform), shapes=SHAPES
        )


def test_paths_are_relative_to_root_and_error_names_layer(monkeypatch, tmp_path):
    images = generate_images(3)
    Path("files").mkdir()
    datasets.write_image_list(images, pattern="files/im{}.png")
    Path("list.txt").write_text("0.png 0\n1.png 1\n9.png 2\n")
    monkeypatch.chdir("files")
    text = format_data_layer("ImageData", 'source: "list.txt" root_folder: "files/im"')
    stream = Net.from_string(text, root=tmp_path).batches()
    np.testing.assert_equal(concatenate_batches(stream, 2), [images[:2], [0, 1]])
    with pytest.raises(DataError, match=r'"in" \(ImageData\): .*list.txt:3: .*im9.png'):
        next(stream)


def test_dummy_data_refills_only_its_random_tops():
    fields = "num: 2 num: 50 channels: 1 height: 3 width: 4 "
    fields += 'data_filler { value: 7 } data_filler { type: "gaussian" }'
    net = Net.from_string(format_data_layer("DummyData", fields))
    assert net.inputs == {"data": (2, 1, 3, 4), "label": (50, 1, 3, 4)}
    assert dummy.find_constant_tops(net.plan.nodes[0].cfg, 2) == (True, False)
    constant, random = concatenate_batches(net.batches(), 2)
    assert (constant == 7).all() and (random[:50] != random[50:]).all()
    assert 0.9 < random.std() < 1.1


def test_memory_data_is_fed_by_the_caller():
    net = Net.from_string(
        format_data_layer("MemoryData", "batch_size: 2 channels: 3 height: 4 width: 4")
    )
    assert net.inputs == SHAPES and next(net.batches()) == {}
    cfg, images, labels = net.plan.nodes[0].cfg, generate_images(4, (3, 4, 4)), np.arange(4.0)
    stream = memory.iterate_batches(cfg, images, labels)
    labels += 1
    expected = [images[[0, 1, 2, 3, 0, 1]], np.reshape([1, 2, 3, 4, 1, 2], (6, 1, 1, 1))]
    np.testing.assert_equal(concatenate_batches(stream, 3), expected)
    for invalid_arrays in ((images[:3], labels[:3]), (images, labels[:2]), (images[:, :1], labels)):
        with pytest.raises(DataError):
            memory.iterate_batches(cfg, *invalid_arrays)


def test_hdf5_output_replaces_its_file_at_the_first_pass_then_appends(monkeypatch):
    Path("out.h5").write_text("an earlier result")
    net = Net.from_string("""
        input: "x" input_shape { dim: 2 dim: 3 } input: "label" input_shape { dim: 2 }
        layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" loss_weight: 1
                inner_product_param { num_output: 4 weight_filler { value: 1 } } }
        layer { name: "out" type: "HDF5Output" bottom: "y" bottom: "label"
                hdf5_output_param { file_name: "out.h5" } }""")
    assert Path("out.h5").read_text() == "an earlier result"
    params, state = net.init(jax.random.key(0))
    net.apply(params, state, {"x": np.ones((2, 3)), "label": np.array([1, 2])})
    batch = {"x": np.full((2, 3), 2), "label": np.array([3, 4])}
    grads, _ = jax.grad(net.loss, has_aux=True)(params, state, batch)
    assert (grads["fc"]["weight"] == 4).all()
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=1e9, free=1000))
    with pytest.raises(DataError, match=r"out\.h5: .*the disk has 1,000 of"):
        net.apply(params, state, batch)
    with h5py.File("out.h5") as file:
        assert file["data"].shape == (4, 4, 1, 1) and file["label"].shape == (4, 1, 1, 1)
        assert file["data"][:, 0, 0, 0].tolist() == [3, 3, 6, 6]
        assert file["label"][:].ravel().tolist() == [1, 2, 3, 4]


def test_custom_data_layer_supports_start_and_shard():
    @jcaffe.layer("Counting", data=True)
    def generate_batches(cfg):
        for i in itertools.count():
            yield np.full((2, 3), i), np.full(2, -i)

    net = Net.from_string('layer { name: "in" type: "Counting" top: "x" top: "y" }')
    assert net.inputs == {"x": (2, 3), "y": (2,)}
    assert concatenate_batches(net.batches(start=2, shard=(1, 3)), 2)[1].tolist() == [
        -7,
        -7,
        -10,
        -10,
    ]
