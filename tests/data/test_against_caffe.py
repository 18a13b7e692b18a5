"""Compares the data layers and tools with real Caffe's. Pixels must be exactly equal."""

from pathlib import Path

import jax
import numpy as np
import pytest

from jcaffe import Net, cli, formats, sample
from tests.support import datasets
from tests.support.datasets import (
    concatenate_batches,
    format_data_layer,
    generate_images,
    read_raw_records,
)

cv2 = pytest.importorskip("cv2")
pytest.importorskip("lmdb")

FORWARD_SCRIPT = """
result = []
for text, phase, count in given:
    open("net.prototxt", "w").write(text)
    net = caffe.Net("net.prototxt", caffe.TRAIN if phase == "train" else caffe.TEST)
    passes = [net.forward() and [b.data.copy() for b in net.blobs.values()] for _ in range(count)]
    result.append([np.concatenate(arrays) for arrays in zip(*passes)])
    del net
"""


def read_batches_from_both(caffe, texts, phase="test", count=4):
    expected = caffe.run_python(FORWARD_SCRIPT, [(text, phase, count) for text in texts])
    actual = [concatenate_batches(Net.from_string(text, phase).batches(), count) for text in texts]
    return zip(texts, actual, expected, strict=True)


def write_images():
    """Write PNG and JPEG files of several sizes, and list them in list.txt.

    The JPEGs are gray, because libjpeg 9, in this build of Caffe, and libjpeg-turbo, in OpenCV's
    wheels, upsample subsampled colour differently.
    """
    images = [generate_images(1, (1 if i == 3 else 3, 12 + i, 20 - i), i)[0] for i in range(5)]
    lines = [
        Path(datasets.write_image_list(group, pattern=f"im {{}}.{extension}")).read_text()
        for extension, group in (("png", images), ("jpg", [image[:1] for image in images]))
    ]
    Path("list.txt").write_text("".join(lines))


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_batches_match_caffe(caffe):
    write_images()
    resize = ["-resize_height=9", "-resize_width=11"]
    caffe.run_tool("convert_imageset", *resize, "./", "list.txt", "raw")
    caffe.run_tool("convert_imageset", "-encoded", "./", "list.txt", "files")
    caffe.run_tool("compute_image_mean", "raw", "mean")
    datasets.create_database("jcaffe_db", generate_images(5))
    datasets.create_database("floats", generate_images(5).astype(np.float32) / 7)
    datasets.create_database(
        "alpha", [cv2.imencode(".png", generate_images(1, (5, 6, 4))[0])[1].tobytes()]
    )
    datasets.write_hdf5_file("a.h5", data=np.arange(10).reshape(5, 2), label=np.ones((5, 1, 3)) / 3)
    datasets.write_hdf5_file("b.h5", data=np.ones((2, 2), "f4"), label=np.zeros((2, 1, 3), "i2"))
    Path("h5.txt").write_text("a.h5 b.h5\n")
    Path("sample.txt").write_text(str(sample.TEST))

    def make_lmdb_layer(source, transform, extra_fields="", **options):
        fields = f'source: "{source}" backend: LMDB batch_size: 3 {extra_fields}'
        return format_data_layer("Data", fields, transform, **options)

    list_fields = 'source: "list.txt" batch_size: 3 '
    texts = [
        make_lmdb_layer("raw", 'mean_file: "mean" crop_size: 4 scale: 0.017'),
        make_lmdb_layer(
            "raw", "mean_value: 104 mean_value: 117.3 mean_value: 123 force_gray: true"
        ),
        make_lmdb_layer("raw", None, "scale: 2 crop_size: 3 mirror: true rand_skip: 4"),
        make_lmdb_layer("files", "crop_size: 7 force_color: true mean_value: 3"),
        make_lmdb_layer("files", "crop_size: 8 force_gray: true"),
        make_lmdb_layer("jcaffe_db", 'mean_file: "mean"', tops=["data"]),
        make_lmdb_layer("floats", "scale: 3"),
        make_lmdb_layer("alpha", ""),
        format_data_layer(
            "ImageData", list_fields + "new_height: 9 new_width: 11", 'mean_file: "mean"'
        ),
        format_data_layer(
            "ImageData", list_fields + "new_height: 31 new_width: 24 is_color: false"
        ),
        format_data_layer(
            "ImageData", list_fields + 'root_folder: "./"', "crop_size: 9 scale: 0.1"
        ),
        format_data_layer("HDF5Data", 'source: "h5.txt" batch_size: 3'),
        format_data_layer("HDF5Data", 'source: "sample.txt" batch_size: 300'),
        format_data_layer("DummyData", "num: 2 num: 3 channels: 1 height: 2 width: 4"),
        format_data_layer("DummyData", "shape { dim: 2 dim: 3 } data_filler { value: 4 }"),
    ]
    for text, actual, expected in read_batches_from_both(caffe, texts):
        for a, b in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(a, b, text, strict=True)


def test_leveldb_is_interoperable_with_caffe(caffe):
    datasets.create_database(
        "jcaffe_db", generate_images(1500, (3, 30, 40)), "leveldb"
    )  # Tables, and a log.
    write_images()
    caffe.run_tool("convert_imageset", "-backend=leveldb", "-gray", "./", "list.txt", "caffe_db")
    texts = [
        format_data_layer("Data", f'source: "{source}" batch_size: 400', "crop_size: 5")
        for source in ("jcaffe_db", "caffe_db")
    ]
    before_log_replay = concatenate_batches(Net.from_string(texts[1]).batches(), 4)
    for _, actual, expected in read_batches_from_both(caffe, texts):
        np.testing.assert_equal(actual, expected)
    np.testing.assert_equal(before_log_replay, expected)


def test_random_layers_sample_same_images_as_caffe(caffe):
    datasets.create_database("db", generate_images(1, (3, 6, 7)))
    formats.write_blob("small", generate_images(1, (3, 6, 7), 1).astype("f4"), legacy=True)
    formats.write_blob("large", generate_images(1, (3, 17, 17), 1).astype("f4"), legacy=True)
    rng = np.random.default_rng(0)
    corners = np.sort(rng.integers(0, (30, 24), (12, 2, 2)), axis=1).reshape(12, 4).tolist()
    boxes = [*corners, (0, 0, 29, 23), (0, 2, 3, 22)]
    windows = [(i + 1, 0.2 + i % 2 / 2, *box) for i, box in enumerate(boxes)]
    datasets.write_window_file(generate_images(1, (3, 24, 30))[0], windows)
    fields = 'source: "windows.txt" batch_size: 300 fg_fraction: 0.499 '
    texts = [
        format_data_layer(
            "Data",
            'source: "db" backend: LMDB batch_size: 300',
            'crop_size: 4 mirror: true mean_file: "small"',
        ),
        *(
            format_data_layer(
                "WindowData", fields + extra_fields, f"crop_size: 14 mirror: true {mean}"
            )
            for extra_fields, mean in [
                ("scale: 0.3", "mean_value: 1 mean_value: 2 mean_value: 3"),
                ("context_pad: 3", 'mean_file: "large"'),
                ('crop_mode: "square"', "mean_value: 9"),
                ('crop_mode: "square" context_pad: 2', ""),
            ]
        ),
    ]
    for text, actual, expected in read_batches_from_both(caffe, texts, "train", 2):
        samples = [
            {(x.tobytes(), y) for x, y in zip(*batch, strict=True)} for batch in (actual, expected)
        ]
        assert len(samples[0]) > 20 and not samples[0] ^ samples[1], text
        np.testing.assert_equal(actual[1] > 0, expected[1] > 0)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-gray --resize_height 7 --resize_width=30 -check_size",
        "--encoded=true --nogray",
        "-encode_type bmp -resize_height 8 -resize_width 9",
    ],
)
def test_tool_outputs_are_byte_identical_to_caffe(caffe, capsys, flags):
    write_images()
    Path("list.txt").write_text("missing.png 3\n" + Path("list.txt").read_text())
    caffe.run_tool("convert_imageset", *flags.split(), "./", "list.txt", "caffe_db")
    arguments = ["--skip_unreadable", *flags.split(), "./", "list.txt", "jcaffe_db"]
    assert cli.main(["convert_imageset", *arguments]) == 0
    assert read_raw_records("jcaffe_db") == read_raw_records("caffe_db")
    if "resize" in flags:
        log = caffe.run_tool("compute_image_mean", "jcaffe_db", "caffe mean").stderr
        assert cli.main(["compute_image_mean", "-backend", "lmdb", "caffe_db", "jcaffe mean"]) == 0
        assert Path("jcaffe mean").read_bytes() == Path("caffe mean").read_bytes()
        means = [
            [float(line.split()[-1]) for line in text.splitlines() if "mean_value channel" in line]
            for text in (capsys.readouterr().err, log)
        ]
        assert means[0] and means[0] == pytest.approx(means[1], rel=2e-5)


def test_extract_features_matches_caffe(caffe):
    datasets.create_database("db", generate_images(5))
    Path("net").write_text(
        format_data_layer("Data", 'source: "db" backend: LMDB batch_size: 3', "scale: 0.01")
        + """layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
                     inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }"""
    )
    net = Net.from_prototxt("net")
    net.save("weights", *net.init(jax.random.key(0)))
    caffe.run_tool("extract_features", "weights", "net", "fc,label,data", "t0,t1,t2", 2, "lmdb")
    arguments = ["weights", "net", "fc,label,data", "o0,o1,o2", "2", "lmdb", "CPU"]
    assert cli.main(["extract_features", *arguments]) == 0
    assert read_raw_records("o1") == read_raw_records("t1") and read_raw_records(
        "o2"
    ) == read_raw_records("t2")
    for (key, actual), (expected_key, expected) in zip(
        read_raw_records("o0"), read_raw_records("t0"), strict=True
    ):
        assert key == expected_key
        a, b = formats.decode_datum(actual)[0], formats.decode_datum(expected)[0]
        np.testing.assert_allclose(a, b, atol=1e-5, strict=True)
