"""caffe.io, Classifier and Detector, compared with Caffe's."""

import numpy as np
import pytest

import jcaffe.pycaffe as pycaffe
from jcaffe import Error, Net
from jcaffe.pycaffe import io
from tests.frontend.random_nets import (
    format_convolution,
    format_inner_product,
    format_input,
    format_layer,
    generate_random_weights,
)
from tests.support.compare import assert_close

skimage_data = pytest.importorskip("skimage.data")
Image = pytest.importorskip("PIL.Image")

# Caffe's Classifier and Detector were written for Python 2's division and for float indices.
PYTHON3_PATCH = """
import inspect
for module, changes in {
    caffe.classifier: {"len(predictions) / 10": "len(predictions) // 10"},
    caffe.detector: {
        "context_crop = im[": "box = box.astype(int); context_crop = im[",
        "import os": "import os; round = lambda x: int(x + 0.5)",
    },
}.items():
    text = inspect.getsource(module)
    for old, new in changes.items():
        text = text.replace(old, new)
    exec(text, vars(module))
caffe.Classifier, caffe.Detector = caffe.classifier.Classifier, caffe.detector.Detector
"""

SCRIPT = """
io, result = caffe.io, {}
for name in given["files"]:
    result[name] = [io.load_image(name), io.load_image(name, color=False)]
image = io.load_image("plain.png")
five = np.dstack([image, image[..., :2]])
result["resized"] = [
    io.resize_image(x, size)
    for x in (image, image[..., :1], five, (image * 255).astype(np.uint8), image * 0 + 3)
    for size in ((13, 17), (61, 45), (30, 40))
]
result["crops"] = io.oversample([image, image[::-1]], (11, 20))

settings = dict(raw_scale=255, input_scale=0.02, channel_swap=(1, 2, 0))
for kind, mean in (("channels", np.array([90.0, 110, 130])), ("pixels", given["mean"])):
    net = caffe.Classifier("net.prototxt", "net.caffemodel", (19, 23), mean=mean, **settings)
    prepared = net.transformer.preprocess("x", image)
    detector = caffe.Detector("net.prototxt", "net.caffemodel", mean, context_pad=2, **settings)
    windows = [("plain.png", np.array([[0, 0, 20, 30], [8, 9, 17, 25], [12, 22, 29, 39]]))]
    with_context = detector.detect_windows(windows)
    detector.configure_crop(None)
    result[kind] = [
        prepared,
        net.transformer.mean["x"],
        net.transformer.deprocess("x", prepared[None]),
        net.predict([image, image[::-1]]),
        net.predict([image, image[::-1]], oversample=False),
        [[d["window"], d["prediction"]] for d in with_context + detector.detect_windows(windows)],
    ]

blob = io.array_to_blobproto(given["mean"], diff=-given["mean"])
pixels = (image * 255).astype(np.uint8)
data = [io.array_to_datum(pixels, 7), io.array_to_datum(image)]
vector = io.arraylist_to_blobprotovector_str([image, image[0]])
old = io.caffe_pb2.BlobProto(num=1, channels=2, height=1, width=3, data=range(6))
arrays = [io.blobproto_to_array(blob, True), io.blobproto_to_array(old)]
arrays += [io.datum_to_array(d) for d in data] + io.blobprotovector_str_to_arraylist(vector)
result["arrays"] = arrays
result["exact"] = [m.SerializeToString() for m in [blob] + data] + [a.dtype.str for a in arrays]
result["exact"].append(vector)
"""


@pytest.fixture
def photo():
    return skimage_data.astronaut()[100:130, 200:240]


def test_results_match_caffe(caffe, photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, image, exif = np.random.default_rng(0), Image.fromarray(photo), Image.Exif()
    exif[274] = 6
    image.save("turned.jpg", exif=exif)
    modes = {"plain.png": "RGB", "plain.tif": "RGB", "ink.jpg": "CMYK", "grey.jpg": "L"}
    for name, mode in (modes | {"grey_alpha.png": "LA", "bits.png": "1"}).items():
        image.convert(mode).save(name)
    Image.fromarray(np.dstack([photo, photo[..., 0]])).save("alpha.png")
    Image.fromarray(photo[..., 0].astype(np.uint16) * 200).save("deep.png")
    files = sorted(path.name for path in tmp_path.iterdir())
    text = format_input(4, 3, 12, 12) + format_convolution("c", "x", "kernel_size: 3 stride: 3")
    text += format_layer("t", "TanH", ["c"]) + format_inner_product("y", "t")
    (tmp_path / "net.prototxt").write_text(text)
    net = Net.from_string(text)
    net.save("net.caffemodel", *generate_random_weights(net, rng))
    inputs = {"files": files, "mean": rng.uniform(80, 140, (3, 12, 12))}

    expected = caffe.run_python(PYTHON3_PATCH + SCRIPT, inputs, cwd=tmp_path)
    namespace = {"caffe": pycaffe, "np": np, "given": inputs}
    exec(SCRIPT, namespace)
    assert namespace["result"].pop("exact") == expected.pop("exact")
    assert_close(namespace["result"], expected, 1e-4)


def test_palette_images_load_as_rgb(photo, tmp_path):
    image = Image.fromarray(photo).convert("P")
    for name in ("a.png", "a.gif"):
        image.save(tmp_path / name)
        assert_close(io.load_image(tmp_path / name), np.asarray(image.convert("RGB")) / 255)


def test_unreadable_image_error_contains_filename(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>")
    for name, error_type in (
        ("page.jpg", Error),
        ("page.jpg", OSError),
        ("no.jpg", FileNotFoundError),
    ):
        with pytest.raises(error_type, match=name):
            io.load_image(str(tmp_path / name))


def test_grayscale_preprocess_copies_input_and_round_trips():
    transformer = io.Transformer({"x": (1, 1, 2, 3)})
    transformer.set_transpose("x", (2, 0, 1))
    transformer.set_raw_scale("x", 10)
    transformer.set_mean("x", np.array([4]))
    image = np.ones((2, 3, 1), np.float32)
    preprocessed = transformer.preprocess("x", image)
    assert_close([preprocessed, image], [np.full((1, 2, 3), 6), np.ones((2, 3, 1))])
    assert_close(transformer.deprocess("x", preprocessed), image)


def test_mean_is_resized_to_input_size():
    transformer = io.Transformer({"x": (1, 3, 4, 5)})
    transformer.set_mean("x", np.arange(3.0)[:, None, None] * np.ones((3, 9, 9)))
    assert_close(transformer.mean["x"], np.arange(3.0)[:, None, None] * np.ones((3, 4, 5)))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda t: t.set_mean("x", np.zeros(4)), r"mean of shape \(4,\)"),
        (lambda t: t.set_mean("x", np.zeros((1, 3, 4, 5))), "mean of shape"),
        (lambda t: t.set_channel_swap("x", (1, 0)), "3 channels"),
        (lambda t: t.set_transpose("x", (1, 0)), "3 axes"),
        (lambda t: t.preprocess("data", np.zeros((4, 5, 3))), 'no input "data"'),
        (lambda t: io.oversample([np.zeros((4, 5, 3))], (5, 5)), "does not fit"),
    ],
)
def test_invalid_arguments_raise(call, pattern):
    with pytest.raises(Error, match=pattern):
        call(io.Transformer({"x": (1, 3, 4, 5)}))
