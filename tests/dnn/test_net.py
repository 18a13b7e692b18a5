"""`jcaffe.dnn.Net`, compared with OpenCV 4 and with hand-computed values."""

from pathlib import Path

import numpy as np
import pytest

from jcaffe import dnn
from jcaffe.errors import Error
from tests.dnn.saved import BRANCHES, SSD, save_model
from tests.frontend.random_nets import format_convolution, format_input, format_layer
from tests.support.compare import assert_close

rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("branches"), BRANCHES)


def read_net_from_text(module, text):
    return module.readNetFromCaffe(bufferProto=text.encode())


def test_layer_listing_matches_opencv(opencv4, files):
    def describe_layers(net):
        names = net.getLayerNames()
        return [
            (names, net.getUnconnectedOutLayersNames(), net.getLayerTypes(), net.empty()),
            repr(net.getUnconnectedOutLayers()),
            [net.getLayerId(name) for name in (*names, "_input", "x", "conv", "none")],
            [(net.getLayer(i).name, net.getLayer(i).type) for i in range(len(names) + 1)],
            [[blob.tolist() for blob in net.getLayer(name).blobs] for name in names],
            net.getParam("features", 1).tolist(),
            net.getLayersCount("ReLU"),
        ]

    assert describe_layers(dnn.readNetFromCaffe(*files)) == describe_layers(
        opencv4.readNetFromCaffe(*files)
    )


def test_forward_outputs_match_opencv(opencv4, files):
    image = rng.uniform(0, 255, (2, 8, 8, 3))
    feeds = [
        ((image.transpose(0, 3, 1, 2), "x", 0.01, (90, 100, 110)), {}),
        ((image[:, :7].astype(np.float32).transpose(0, 3, 1, 2) / 100,), {"mean": 2}),
        # uint8 is last: OpenCV reapplies the mean to a float32 input on every further pass.
        ((image[:1].astype(np.uint8).transpose(0, 3, 1, 2),), {"scalefactor": 0.01}),
    ]

    def run_passes(net):
        results = []
        for args, keywords in feeds:
            net.setInput(*args, **keywords)
            results.append(net.forward(["prob", "relu", "features", "twin_1", "halves"]))
        return [*results, net.forward(), net.forward("twin"), net.forwardAndRetrieve(["halves"])]

    assert_close(
        run_passes(dnn.readNetFromCaffe(*files)), run_passes(opencv4.readNetFromCaffe(*files))
    )


def test_detections_have_opencvs_order_and_padding(opencv4, tmp_path):
    x, nets = rng.standard_normal((2, 3, 24, 32), np.float32), []
    for module in (dnn, opencv4):
        nets.append(net := module.readNetFromCaffe(*save_model(tmp_path, SSD)))
        net.setInput(x)
    actual, expected = (net.forward() for net in nets)
    assert 0 < np.count_nonzero(expected[0, 0, :, 2]) < expected.shape[2]
    assert_close(actual, expected)

    for net in nets:  # Make the background class score highest everywhere.
        net.getLayer("conf").blobs = [np.zeros((9, 4, 3, 3), "f"), np.float32([[9], [0], [0]] * 3)]
    assert_close(nets[0].forward(), np.zeros((1, 1, 80, 7)))


def test_readers_accept_all_argument_forms(files):
    prototxt, weights = files
    text, binary = (np.fromfile(name, np.uint8) for name in files)
    expected = dnn.readNetFromCaffe(prototxt, weights).getParam("features")
    for net in (
        dnn.readNetFromCaffe(caffeModel=Path(weights), prototxt=Path(prototxt)),
        dnn.readNetFromCaffe(text, binary),
        dnn.readNetFromCaffe(bufferProto=text.tobytes(), bufferModel=binary.tobytes()),
        dnn.readNet(prototxt, weights),
        dnn.readNet(Path(weights), config=Path(prototxt)),
        dnn.readNet(weights, prototxt, "Caffe"),
        dnn.readNet("caffe", binary, text),
        dnn.readNet("caffe", bufferModel=binary, bufferConfig=text),
        dnn.readNet(framework="caffe", bufferModel=binary, bufferConfig=text),
    ):
        assert_close(net.getParam("features"), expected, 0)


def test_reader_checks_encoding_and_argument_order(files, tmp_path):
    def read_layer_names(encoding):
        (tmp_path / "net").write_text(BRANCHES, encoding, newline="\r\n")
        return dnn.readNetFromCaffe(tmp_path / "net").getLayerNames()

    assert read_layer_names("utf-8-sig") == dnn.readNetFromCaffe(files[0]).getLayerNames()
    with pytest.raises(Error, match="UTF-16"):
        read_layer_names("utf-16")
    with pytest.raises(Error, match="swapped"):
        dnn.readNetFromCaffe(*reversed(files))


def test_other_formats_and_attributes_delegate_to_opencv(cv2, tmp_path):
    with pytest.raises(cv2.error) as caught:
        dnn.readNet(str(tmp_path / "absent.onnx"))
    assert not isinstance(caught.value, Error)
    assert dnn.blobFromImage is cv2.dnn.blobFromImage


def test_forward_accepts_blob_names_and_prefetches_outputs(files, monkeypatch):
    net, passes = dnn.readNetFromCaffe(*files), []
    net.setPreferableBackend(5), net.setPreferableTarget(6)
    net.setInput(rng.standard_normal((1, 3, 8, 8)))
    before, after, side = net.forward(["conv", "relu", "side"])
    assert before.min() < 0
    assert_close([after, side], [np.maximum(before, 0), 1 / (1 + np.exp(-after[:, :2]))])

    run = net._compiled.run_forward
    monkeypatch.setattr(net._compiled, "run_forward", lambda *args: passes.append(1) or run(*args))
    net.setInput(np.zeros((1, 3, 8, 8)))
    assert net.forward("prob").shape == (1, 5)
    assert_close(net.forward("conv")[0, :, 0, :1], net.getParam("features", 1))
    assert len(passes) == 1
    net.forward("prob")  # A script that times `forward` in a loop must time real passes.
    assert len(passes) == 2


def test_profile_has_one_entry_per_layer(cv2):
    net = read_net_from_text(
        dnn,
        format_input(1, 2) + format_layer("a", "ReLU", ["x"]) + format_layer("b", "TanH", ["a"]),
    )
    net.setInput(np.ones((1, 2)))
    start = cv2.getTickCount()
    net.forward()
    total, by_layer = net.getPerfProfile()
    assert 0 < total == by_layer.sum() <= cv2.getTickCount() - start
    assert by_layer.shape == (2,)


def test_assigned_blobs_replace_weights():
    text = 'input: "x"\n' + format_layer("sharpen", "Scale", ["x"])
    text += format_convolution("ab", "sharpen", "kernel_size: 1", outputs=2)
    net = read_net_from_text(dnn, text + 'layer { name: "Silence" type: "Silence" bottom: "ab" }')
    net.setInput(np.ones((1, 3, 1, 1)))
    with pytest.raises(Error, match='no weights for "sharpen", "ab"'):
        net.forward()
    net.getLayer(net.getLayerId("ab")).blobs = [np.arange(6.0).reshape(2, 3, 1, 1)]
    net.getLayer("sharpen").blobs = [np.full([1, 3], 2.0)]
    assert net.forward().ravel().tolist() == [6, 24]
    net.setParam("sharpen", 0, np.ones(3))
    assert net.forward("ab").ravel().tolist() == [3, 12]
    net.getLayer("ab").blobs = [np.ones((3, 2, 1, 1))]
    with pytest.raises(Error, match="3 x 2 x 1 x 1"):
        net.forward()


def test_registered_class_replaces_builtin_layer():
    class CentreCrop:
        def __init__(self, params, blobs):
            constructor_args.append((params, blobs))

        def getMemoryShapes(self, inputs):
            self.start, self.size = (inputs[0][3] - inputs[1][3]) // 2, inputs[1][3]
            return [[*inputs[0][:3], self.size]]

        def forward(self, inputs):
            return [inputs[0][..., self.start : self.start + self.size]]

    constructor_args = []
    blocks = "crop_param { axis: 2 offset: [0, 0] } scale_param { filler { std: 0.5 } }"
    text = format_input(1, 1, 1, 5) + format_input(1, 1, 1, 1, name="like")
    text += format_layer("crop", "Crop", ["x", "like"], blocks) + format_layer(
        "y", "AbsVal", ["crop"]
    )
    dnn.registerLayer("Crop", CentreCrop)
    try:
        net = read_net_from_text(dnn, text)
        net.setInput(np.zeros((1, 1, 1, 1)), "like")
        for width in (5, 9):
            net.setInput(-np.arange(width).reshape(1, 1, 1, -1))
            assert net.forward().ravel().tolist() == [width // 2]
    finally:
        dnn.unregisterLayer("Crop")
    assert constructor_args == [({"axis": 2, "offset": (0, 0), "std": 0.5}, ())]


@pytest.mark.parametrize(
    ("invalid_call", "pattern"),
    [
        (lambda net: net.forward(), "call setInput before"),
        (lambda net: net.setInput(np.ones(2), "z"), 'no input "z"'),
        (lambda net: net.setInput(None), "needs an array"),
        (lambda net: net.getLayer("summ"), 'no layer .summ.*"sum"'),
        (lambda net: net.getParam("sum"), "no blob with index 0"),
        (lambda net: (net.setInput(np.ones((1, 2))), net.forward()), 'setInput for the input "y"'),
        (lambda net: (net.setInput(np.ones((1, 2))), net.forward("no")), 'no layer or blob "no"'),
        (lambda net: dnn.readNetFromCaffe("absent.prototxt"), r"absent\.prototxt: No such file"),
        (lambda net: dnn.readNet("alone.caffemodel"), "needs a prototxt"),
    ],
)
def test_invalid_calls_raise_cv2_error(cv2, invalid_call, pattern):
    net = read_net_from_text(
        dnn,
        format_input(1, 2) + format_input(1, 2, name="y") + format_layer("sum", "Eltwise", "xy"),
    )
    with pytest.raises(cv2.error, match=pattern) as caught:
        invalid_call(net)
    assert isinstance(caught.value, Error)
