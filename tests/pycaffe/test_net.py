"""caffe.Net, against NumPy."""

import gc
import weakref

import h5py
import jax
import numpy as np
import pytest

import jcaffe.pycaffe as caffe
from jcaffe.errors import DataError, NetError, WeightsError
from jcaffe.frontend import Runner, process
from tests.support.compare import assert_close

NET = """
input: "x" input_shape { dim: 2 dim: 3 }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "h"
        inner_product_param { num_output: 4 weight_filler { type: "gaussian" } } }
layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }
layer { name: "twice" type: "Power" bottom: "h" top: "t" power_param { scale: 2 } }
layer { name: "sum" type: "Eltwise" bottom: "h" bottom: "t" top: "y" }
"""
DROPOUT = """
input: "x" input_shape { dim: 4 dim: 8 }
layer { name: "drop" type: "Dropout" bottom: "x" top: "kept" }
layer { name: "twice" type: "Power" bottom: "kept" top: "y" power_param { scale: 2 } }
"""
X = np.array([[1, -2, 3], [0, 5, -1]])


def compute_hidden(net, x=X):
    weight, bias = (blob.data for blob in net.params["fc"])
    return np.maximum(x @ weight.T + bias, 0)


def test_names_include_inserted_splits(make_net):
    net, split = make_net(NET), "h_relu_0_split"
    assert net._layer_names == ["input", "fc", "relu", split, "twice", "sum"]
    assert [layer.type for layer in net.layers][:4] == ["Input", "InnerProduct", "ReLU", "Split"]
    assert list(net.blobs) == ["x", "h", f"{split}_0", f"{split}_1", "t", "y"]
    assert net.bottom_names["sum"] == [f"{split}_1", "t"]
    assert (net._bottom_ids(5), net._top_ids(5)) == ([3, 4], [5])
    assert (net.inputs, net.outputs, list(net.params)) == (["x"], ["y"], ["fc"])
    assert isinstance(net.params["fc"], caffe._caffe.BlobVec)
    assert np.shares_memory(net.blobs["h"].data, net.blobs[f"{split}_1"].data)


def test_consumed_loss_gets_split(make_net):
    net = make_net(NET.replace('top: "t"', 'top: "t" loss_weight: 3'))
    assert net.outputs == ["t_twice_0_split_0", "y"]
    assert net.blob_loss_weights["t_twice_0_split_0"] == 3
    net.forward(x=X)
    net.backward()
    assert_close(net.params["fc"][1].diff, 6 * (compute_hidden(net) > 0).sum(axis=0))


def test_consumed_loss_keeps_its_gradient(make_net):
    net = make_net(
        NET
        + """
        layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "t" top: "loss" }
        layer { name: "root" type: "Power" bottom: "loss" top: "rms" power_param { power: 0.5 } }"""
    )
    net.forward(x=X)
    net.backward()
    assert_close(net.params["fc"][1].diff, compute_hidden(net).mean(axis=0))


def test_lazy_blob_ignores_writes_after_forward(make_net):
    net = make_net(NET)
    net.forward(x=X)
    expected = compute_hidden(net)
    net.blobs["x"].data[...] = 9
    net.params["fc"][0].data[...] = 0
    assert_close(net.blobs["t"].data, 2 * expected)
    assert_close(net.blobs["h"].data, expected)


def test_accessed_blob_is_computed_eagerly_in_later_passes(make_net, monkeypatch):
    net, calls, call = make_net(NET), [], Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda *a: calls.append(a[4]) or call(*a))
    for _ in range(3):
        net.forward(x=X)
        assert_close(net.blobs["h"].data, compute_hidden(net))
    assert calls == [("y",), ("h", "y"), ("h", "y"), ("h", "y")]


def test_only_changed_weights_are_copied(make_net, uploaded_shapes):
    net = make_net(NET)
    net.forward(x=X)
    trees, view = net._executor.weights.get_trees(), net.params["fc"][1].data
    uploaded_shapes.clear()
    net.params["fc"][0].data.sum()
    net.forward()
    assert net._executor.weights.get_trees()[0] is trees[0] and not uploaded_shapes
    view += 1
    del view
    assert_close(net.forward()["y"], 3 * compute_hidden(net))
    assert uploaded_shapes == [(4,)]


def test_old_weights_are_freed_without_the_garbage_collector(make_net):
    net = make_net(NET, caffe.TRAIN)
    net.forward(x=X)
    old = weakref.ref(net._executor.weights.get_trees()[0]["fc"]["weight"])
    gc.disable()
    try:
        net.params["fc"][0].data[...] = 1
        net.forward()
        assert old() is None
    finally:
        gc.enable()


def test_deleted_net_is_freed_before_creating_another(make_net, monkeypatch):
    monkeypatch.setattr(process, "GC_THRESHOLD_BYTES", 0)
    net = make_net(NET)
    net.forward()
    weight = weakref.ref(net._executor.weights.get_trees()[0]["fc"]["weight"])
    gc.disable()
    try:
        del net
        make_net(NET)
        assert weight() is None
    finally:
        gc.enable()


def test_lazy_blobs_and_backward_reuse_dropout_mask(make_net):
    caffe.set_random_seed(1)
    net, ones = make_net(DROPOUT, caffe.TRAIN), np.ones((4, 8))
    first = net.forward(x=ones)["y"].copy()
    assert_close(2 * net.blobs["kept"].data, first)
    assert_close(net.backward(y=ones)["x"], first)
    assert (net.forward()["y"] != first).any()
    caffe.set_random_seed(1)
    assert_close(make_net(DROPOUT, caffe.TRAIN).forward(x=ones)["y"], first)


def test_seed_makes_fillers_reproducible(make_net):
    def create_weights(seed):
        caffe.set_random_seed(seed)
        return make_net(NET).params["fc"][0].data

    assert (create_weights(1) == create_weights(1)).all() and (
        create_weights(1) != create_weights(2)
    ).all()


def test_shapes_propagate_only_on_net_reshape(make_net):
    net = make_net(NET)
    net.blobs["x"].reshape(np.int64(5), 1, 1, 3)
    assert net.blobs["y"].shape == (2, 4)
    net.reshape()
    assert net.blobs["y"].data.shape == (5, 4)
    x = np.arange(15).reshape(5, 1, 1, 3)
    assert_close(net.forward(x=x)["y"], 3 * compute_hidden(net, x[:, 0, 0]))
    assert net.backward(y=np.ones((5, 4)))["x"].shape == x.shape


def test_in_place_layer_overwrites_input(make_net):
    net = make_net(
        """input: "x" input_shape { dim: 2 dim: 3 }
        layer { name: "a" type: "Power" bottom: "x" top: "x" power_param { scale: 2 } }
        layer { name: "b" type: "Power" bottom: "x" top: "y" power_param { shift: 1 } }"""
    )
    assert_close(net.forward(x=X)["y"], 2 * X + 1)
    assert_close(net.forward(start="b")["y"], 2 * X + 1)
    assert_close(net.forward()["y"], 4 * X + 1)


def test_backward_reads_labels_that_were_written_after_forward(make_net):
    net = make_net(
        """input: "x" input_shape { dim: 1 dim: 2 } input: "label" input_shape { dim: 1 }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "x" bottom: "label" }"""
    )
    assert net.forward() == {} and net.blobs["(automatic)"].data.shape == ()
    net.blobs["label"].data[0] = 1
    assert_close(net.backward()["x"], np.array([[0.5, -0.5]]))


def test_host_layer_top_shapes_depend_on_values(make_net):
    net = make_net(
        """input: "x" input_shape { dim: 2 dim: 3 } input: "keep" input_shape { dim: 2 dim: 1 }
        layer { name: "filter" type: "Filter" bottom: "x" bottom: "keep" top: "kept" }
        layer { name: "twice" type: "Power" bottom: "kept" top: "y" power_param { scale: 2 } }"""
    )
    assert_close(net.forward(x=X, keep=np.array([[0], [1]]))["y"], 2 * X[1:])
    assert_close(net.backward(y=np.ones((1, 3)))["x"], np.array([[0, 0, 0], [2, 2, 2]]))


def test_data_layers_advance_once_per_pass_and_keep_constants(make_net, tmp_path):
    net = make_net(
        f"""layer {{ name: "d" type: "DummyData" top: "data" top: "label" dummy_data_param {{
                shape {{ dim: 2 dim: 1 }} data_filler {{ type: "gaussian" }}
                data_filler {{ value: 7 }} }} }}
        layer {{ name: "out" type: "HDF5Output" bottom: "data" bottom: "label"
                hdf5_output_param {{ file_name: "{tmp_path}/out.h5" }} }}"""
    )
    assert (net.blobs["label"].data == 7).all()
    net.blobs["label"].data[...] = 3
    batches = [net.forward(["data"])["data"].copy() for _ in range(2)]
    with h5py.File(tmp_path / "out.h5") as file:
        assert_close(file["data"][:].ravel(), np.ravel(batches))
        assert (file["label"][:] == 3).all() and (batches[0] != batches[1]).all()


def test_forward_all_pads_trims_and_copies(make_net):
    net, x = make_net(NET), np.arange(15, dtype=np.uint8).reshape(5, 3)
    outputs = net.forward_all(["t"], x=x)
    net.forward(x=X)
    assert_close(outputs, {"y": 3 * compute_hidden(net, x), "t": 2 * compute_hidden(net, x)})


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_loading_writes_into_existing_memory(make_net, tmp_path, save):
    first, second = make_net(NET), make_net(NET)
    view = second.params["fc"][0].data
    getattr(first, save)(tmp_path / "weights")
    second.copy_from(tmp_path / "weights")
    assert (view == first.params["fc"][0].data).all()
    assert h5py.is_hdf5(tmp_path / "weights") == (save == "save_hdf5")


def test_share_with_aliases_both_ways(make_net):
    first, second = make_net(NET), make_net(NET)
    second.forward(x=X)
    second.share_with(first)
    first.params["fc"][1].data[...] = 2
    second.params["fc"][0].data[...] = 0
    assert (first.forward(x=X)["y"] == 6).all() and (second.forward()["y"] == 6).all()
    with pytest.raises(WeightsError, match=r'"fc".*\(5, 3\).*\(4, 3\)'):
        make_net(NET.replace("num_output: 4", "num_output: 5")).share_with(first)


def test_assigned_param_blob_is_shared(make_net):
    first, second = make_net(NET), make_net(NET)
    second.forward(x=X)
    second.params["fc"][0] = first.params["fc"][0]
    first.params["fc"][0].data[0] = 1
    assert_close(second.forward()["y"], 3 * compute_hidden(first))
    with pytest.raises(TypeError, match=r"\[1\]\.data"):
        second.params["fc"][1] = np.ones(4)


def test_paths_may_be_bytes(make_net, tmp_path):
    net, weights = make_net(NET), bytes(tmp_path / "weights")
    net.save(weights)
    reloaded = caffe.Net(bytes(tmp_path / "net0.prototxt"), weights, caffe.TEST)
    assert_close(compute_hidden(reloaded), compute_hidden(net))


def test_missing_file_raises_runtime_error(make_net):
    with pytest.raises(RuntimeError, match=r"absent\.prototxt"):
        caffe.Net("absent.prototxt", caffe.TEST)
    with pytest.raises(RuntimeError, match=r"absent\.caffemodel"):
        make_net(NET, weights="absent.caffemodel")


@pytest.mark.parametrize(
    ("invalid_call", "pattern"),
    [
        (lambda net: net.forward(end="y"), 'no layer "y". It is a blob\'s name'),
        (lambda net: net.forward(z=X), r"all of the inputs, \['x'\]"),
        (lambda net: net.forward(x=X[:1]), r'"x" has the shape \(2, 3\), but was given \(1, 3\)'),
        (lambda net: net.forward_all(), "number of items"),
        (lambda net: net.set_input_arrays(X, X), "MemoryData"),
        (lambda net: (net.blobs["x"].reshape(2, 5), net.forward()), r'"fc".*5'),
        (lambda net: net.blobs["x"].reshape(-1, 3), "negative size"),
    ],
)
def test_invalid_calls_raise(make_net, invalid_call, pattern):
    with pytest.raises(NetError, match=pattern):
        invalid_call(make_net(NET))


def test_memory_data_requires_input_arrays(make_net):
    net = make_net(
        """layer { name: "m" type: "MemoryData" top: "x" top: "label"
        memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 } }"""
    )
    with pytest.raises(DataError, match="set_input_arrays"):
        net.forward()
    net.set_input_arrays(np.zeros((4, 1, 1, 1)), np.arange(4))
    assert [net.forward()["label"].ravel().tolist() for _ in range(3)] == [[0, 1], [2, 3], [0, 1]]


def test_set_mode_selects_available_device(make_net):
    net = make_net(NET)
    try:
        caffe.set_mode_cpu()
        assert_close(net.forward(x=X)["y"], 3 * compute_hidden(net))
        assert net._executor.weights.get_trees()[0]["fc"]["weight"].device.platform == "cpu"
    finally:
        caffe.set_device(7)
        caffe.set_mode_gpu()
        caffe.set_device(0)
    assert_close(net.forward()["y"], 3 * compute_hidden(net))
    assert net._executor.weights.get_trees()[0]["fc"]["weight"].device == jax.local_devices()[0]
