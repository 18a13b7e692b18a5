"""convert_imageset, compute_image_mean and extract_features, from the command line."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe import cli, data, formats
from jcaffe.data import backends
from tests.support import datasets
from tests.support.datasets import format_data_layer, generate_images, read_raw_records

pytest.importorskip("lmdb")

pytestmark = pytest.mark.filterwarnings("always::jcaffe.errors.JcaffeWarning")
ENV = os.environ | {"PYTHONPATH": str(Path(jcaffe.__file__).parent.parent)}


def test_unreadable_images_are_skipped_and_counted(capsys):
    images = generate_images(3)
    datasets.write_image_list(images)
    Path("im 1.png").unlink()
    assert cli.main(["convert_imageset", "--skip_unreadable", "./", "list.txt", "db"]) == 0
    stderr = capsys.readouterr().err
    assert "list.txt:2: ./im 1.png" in stderr and "Processed 2 files. Skipped 1" in stderr
    assert [key for key, _ in read_raw_records("db")] == [
        b"00000000_im 0.png",
        b"00000002_im 2.png",
    ]
    np.testing.assert_equal(next(data.from_database("db", 2)), (images[::2], [0, 2]))


@pytest.mark.parametrize(
    "flag, is_shuffled", [("-shuffle", True), ("--shuffle=1", True), ("--shuffle=False", False)]
)
def test_shuffle_keeps_each_image_with_its_label(flag, is_shuffled):
    images = generate_images(9, (3, 80, 90))
    assert cli.main(["convert_imageset", flag, "", datasets.write_image_list(images), "db"]) == 0
    stored, labels = next(data.from_database("db", 9))
    np.testing.assert_equal(stored, images[labels.astype(int)])
    assert sorted(labels) == list(range(9)) and (sorted(labels) != list(labels)) == is_shuffled


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("convert_imageset . list.txt db", 'none of the 2 images.*trailing "/"'),
        ("convert_imageset ./ gaps.txt db", "2 of the 3 images .*skip_unreadable.*gaps.txt:1: "),
        (
            "convert_imageset -skip_unreadable x/ list.txt db",
            "none of .*No such file or directory$",
        ),
        ("convert_imageset ./ list.txt list.txt", "already exists"),
        ("compute_image_mean mixed mixed/data.mdb", "would overwrite the input"),
        ("convert_imageset -check_size ./ list.txt db", "list.txt:2: .*the first image"),
        ("convert_imageset -resize_width 4 ./ list.txt db", "must both be set"),
        (
            "convert_imageset -encode_type pnj ./ list.txt db",
            '"pnj" is not a writable image format',
        ),
        ("convert_imageset -backend mysql ./ list.txt db", "lmdb or leveldb"),
        ("convert_imageset ./ list.txt mixed", "already exists"),
        ("convert_imageset ./ list.txt missing/db", "missing does not exist"),
        ("compute_image_mean mixed mean", r'key "00001": the image shape is \(3, 4, 4\)'),
        ("compute_image_mean mixed missing/mean", "missing does not exist"),
        ("extract_features weights net fc,data a 1 lmdb", "a database of its own"),
        ("extract_features weights net fc1 a 1 lmdb", 'Did you mean "fc"'),
        ("extract_features weights net fc,data a,b 1 lmdb", 'key "00001"'),
    ],
)
def test_failure_prints_error_and_creates_no_file(capsys, arguments, message):
    images = [generate_images(1)[0], generate_images(1, (3, 4, 4))[0]]
    datasets.write_image_list(images)
    datasets.create_database("mixed", images)
    Path("gaps.txt").write_text("absent.png 0\nim 0.png 1\nlist.txt 2\n")
    if "extract" in arguments:
        write_model("mixed")
    before = sorted(os.listdir())
    assert cli.main(arguments.split()) == 1
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])
    assert sorted(os.listdir()) == before


def write_model(source):
    Path("net").write_text(
        format_data_layer("Data", f'source: "{source}" backend: LMDB batch_size: 2')
        + """layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
                     inner_product_param { num_output: 2 weight_filler { value: 1 } } }"""
    )
    net = jcaffe.Net.from_prototxt("net")
    net.save("weights", *net.init(jax.random.key(0)))


def test_extract_features_writes_one_record_per_image():
    images = generate_images(3)
    write_model(datasets.create_database("db", images))
    assert cli.main(["extract_features", "weights", "net", "fc", "out", "2", "lmdb"]) == 0
    assert [key for key, _ in read_raw_records("out")] == [b"000000000%d" % i for i in range(4)]
    features = next(data.from_database("out", 4))[0]
    assert features.shape == (4, 2, 1, 1)
    np.testing.assert_equal(features[:, 1, 0, 0], images.sum(axis=(1, 2, 3))[[0, 1, 2, 0]])


def test_mean_is_accumulated_in_float64(capsys):
    values = np.float32([2**25, *[1] * 2000, -(2**25)])
    datasets.create_database("db", values.reshape(-1, 1, 1, 1))
    assert cli.main(["compute_image_mean", "db", "mean"]) == 0
    assert formats.read_blob("mean").tolist() == [[[[np.float32(2000 / 2002)]]]]
    assert "mean_value channel [0]: 0.999001" in capsys.readouterr().err


@pytest.mark.parametrize("backend", list(datasets.LIBRARIES))
def test_mean_can_be_written_to_database_directory_but_not_over_its_files(backend):
    images = generate_images(2)
    datasets.create_database("db", images, backend)
    for file in [file for file in Path("db").iterdir() if file.name != "LOG"]:
        Path(f"link to {file.name}").symlink_to(file)
        assert cli.main(["compute_image_mean", "db", f"link to {file.name}"]) == 1
    for _ in range(2):
        assert cli.main(["compute_image_mean", "db", "db/mean.binaryproto"]) == 0
    np.testing.assert_equal(formats.read_blob("db/mean.binaryproto")[0], images.mean(axis=0))


def test_multi_label_records_allow_mean_but_reject_label_reads():
    images = generate_images(3)
    with backends.create_database("db", "lmdb") as write:
        second_label = b"\x28\x09"
        write([(b"%d" % i, formats.encode_datum(images[i], i) + second_label) for i in range(3)])
    np.testing.assert_allclose(data.compute_image_mean("db"), images.mean(axis=0), rtol=1e-6)
    with pytest.raises(jcaffe.Error, match=r'key "0": .*2 values for "label"'):
        next(data.from_database("db", 3))


def test_sigterm_during_the_import_of_opencv_stops_compute_image_mean():
    image_file = pytest.importorskip("cv2").imencode(".png", generate_images(1)[0, 0])[1].tobytes()
    datasets.create_database("db", [image_file])
    Path("cv2.py").write_text("""
import signal, time
try:
    signal.raise_signal(signal.SIGTERM)
except BaseException:  # As OpenCV's loader does.
    pass
for _ in range(6000):
    time.sleep(0.01)
""")
    command = [sys.executable, "-m", "jcaffe", "compute_image_mean", "db", "mean"]
    assert subprocess.run(command, env=ENV, timeout=50).returncode == 128 + signal.SIGTERM
    assert not list(Path().glob("*mean*"))


def test_mean_of_saturated_images_does_not_overflow():
    datasets.create_database("db", np.full((1500, 1, 2, 2), 255, np.uint8))
    assert data.compute_image_mean("db").tolist() == [[[255, 255], [255, 255]]]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_no_database(signal_number):
    datasets.write_image_list(generate_images(1))
    os.mkfifo("never written")
    Path("list.txt").write_text("im 0.png 0\nnever written 1\n")
    command = [sys.executable, "-m", "jcaffe", "convert_imageset", "./", "list.txt", "db"]
    with subprocess.Popen(command, env=ENV) as child:
        while child.poll() is None and not list(Path().glob(".db*/data.mdb")):
            time.sleep(0.02)
        child.send_signal(signal_number)
        try:
            assert child.wait(60) in (128 + signal_number, -signal.SIGKILL)
        finally:
            child.kill()  # Otherwise `Popen.__exit__` blocks after a failure.
    assert not Path("db").exists()
    assert signal_number == signal.SIGKILL or not list(Path().glob(".db*"))


def test_convert_imageset_and_compute_image_mean_do_not_import_jax():
    datasets.write_image_list(generate_images(1))
    code = """
import sys
from jcaffe.cli import main
assert main("convert_imageset ./ list.txt db".split()) == 0
assert main("compute_image_mean db m".split()) == 0
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], env=ENV, check=True, timeout=120)
