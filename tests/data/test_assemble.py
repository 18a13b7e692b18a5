"""Batches are decoded on threads, and transformed identically on the host and on the device."""

import os

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jcaffe import Net, formats
from jcaffe.data import Transform, backends, from_database, from_image_list, workers
from jcaffe.data.database import decode_record
from jcaffe.data.order import make_rng
from jcaffe.errors import DataError, FormatError
from jcaffe.runtime.preprocessing import transform_on_device
from jcaffe.solvers import feeds
from tests.support.datasets import create_database, generate_images, write_image_list
from tests.support.training import start_python


@pytest.fixture(autouse=True)
def use_four_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4), raising=False)
    monkeypatch.setattr(workers, "MIN_THREADED_IMAGE_SIZE", 1)


def transform_in_loop(images, transform, seed, position):
    """The documented transform, with the random numbers that snapshots rely on to resume."""
    uniforms, results = make_rng(seed, "transform", position).random((len(images), 3)), []
    for image, (u, v, w) in zip(images, uniforms, strict=True):
        values = np.float32(image) - transform.offset
        if size := transform.crop_size:
            rows, columns = image.shape[1] - size, image.shape[2] - size
            y, x = rows // 2, columns // 2
            if transform.train:
                y, x = int(u * (rows + 1)), int(v * (columns + 1))
            values = values[:, y : y + size, x : x + size]
        values = values[..., ::-1] if transform.mirror and w < 0.5 else values
        results.append(values * np.float32(transform.scale))
    return np.array(results)


UNIFORM = list(generate_images(7, (3, 9, 11)))
VARYING = [generate_images(1, (3, 8 + index % 3, 9 + index))[0] for index in range(7)]
WITH_FLOATS = [*UNIFORM[:3], np.float32(UNIFORM[3]) / 7, *UNIFORM[4:]]
MEAN_IMAGE = np.random.default_rng(0).uniform(0, 255, (3, 9, 11))
AUGMENT = {"train": True, "mirror": True, "scale": 1 / 58}


@pytest.mark.parametrize(
    ("images", "is_encoded", "options"),
    [
        (UNIFORM, False, {"scale": 0.1}),
        (UNIFORM, False, {"crop_size": 8, "mean": (1.1, 2.2, 3.3), **AUGMENT}),
        (UNIFORM, False, {"crop_size": 3, **AUGMENT}),
        (UNIFORM, False, {"crop_size": 3, "mean": MEAN_IMAGE, "mirror": True}),
        (UNIFORM, True, {"crop_size": 8, "mean": MEAN_IMAGE, **AUGMENT}),
        (UNIFORM, True, {"mean": MEAN_IMAGE, **AUGMENT}),
        (VARYING, True, {"crop_size": 7, "mean": 100.5, **AUGMENT}),
        (VARYING, False, {"crop_size": 7}),
        (WITH_FLOATS, False, {"crop_size": 8, **AUGMENT}),
    ],
)
def test_host_and_device_transforms_are_bit_identical_to_a_loop(images, is_encoded, options):
    transform = Transform(**options)
    source = write_image_list(images) if is_encoded else create_database("db", images)
    open_stream = from_image_list if is_encoded else from_database
    on_host, deferred = (
        open_stream(source, 3, transform=transform, seed=5, start=1, defer_transform=is_deferred)
        for is_deferred in (False, True)
    )
    signatures = set()
    for position in range(3, 24, 3):
        indices = np.arange(position, position + 3) % 7
        expected = transform_in_loop([images[i] for i in indices], transform, 5, position), indices
        np.testing.assert_equal(next(on_host), expected)
        raw, labels = next(deferred)
        np.testing.assert_equal((np.asarray(transform_on_device(raw)), labels), expected)
        signatures.add((raw.pixels.shape, raw.channels_last))
        assert raw.pixels.dtype == np.result_type(*(images[i] for i in indices))
    assert len(signatures) == 1


def test_solver_feeds_are_uint8_and_equal_net_batches():
    create_database("db", UNIFORM)
    net = Net.from_string(
        """layer { name: "data" type: "Data" top: "data"
                   data_param { source: "db" backend: LMDB batch_size: 2 }
                   transform_param { crop_size: 8 mirror: true mean_value: 9 } }""",
        "train",
    )
    first, second = (next(feeds.generate_batches(net, None, seed=3, start=2))[0] for _ in range(2))
    assert (first["data"].pixels.dtype, first["data"].pixels.shape) == (np.uint8, (2, 3, 9, 11))
    # Equal tree structures share one compilation.
    assert jax.tree.structure(first) == jax.tree.structure(second)
    expected = next(net.batches(3, start=2))["data"]
    np.testing.assert_equal(np.asarray(net.apply({}, {}, first)[0]["data"]), expected)


@pytest.mark.parametrize("bad_index", [4, 5], ids=["first in its batch", "on a thread"])
def test_decode_error_is_raised_at_its_batch_and_stream_continues(bad_index):
    values = [formats.encode_datum(image, label) for label, image in enumerate(UNIFORM)]
    values[bad_index] = b"\xff"
    with backends.create_database("db", "lmdb") as write:
        write([(b"%d" % index, value) for index, value in enumerate(values)])
    stream = from_database("db", 2)
    assert [next(stream)[1].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(DataError, match=f'key "{bad_index}"'):
        next(stream)
    assert next(stream)[1].tolist() == [6, 0]


@given(st.integers(-8, 12), st.binary(max_size=2), st.sampled_from([b"", b"\x28\x05", b"\x08\x02"]))
@settings(max_examples=200)
def test_decode_record_agrees_with_protobuf_on_mutated_records(index, replacement, suffix):
    record = formats.encode_datum(generate_images(1, (1, 2, 3))[0], 4)
    index %= len(record)
    record = record[:index] + replacement + record[index + 1 :] + suffix
    try:
        expected = formats.decode_datum(record)
    except FormatError:
        expected = None
    if expected is None or isinstance(expected[0], bytes):
        with pytest.raises((FormatError, DataError)):
            decode_record((b"", memoryview(record)))
    else:
        np.testing.assert_equal(decode_record((b"", memoryview(record))), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_streams_in_a_forked_child_continue_or_raise():
    create_database("db", UNIFORM)
    code = """
import os, signal
from jcaffe.data import from_database, prefetch, workers
from jcaffe._utils.fork_guard import ForkError

workers.MIN_THREADED_IMAGE_SIZE = 1
stream, prefetched = from_database("db", 2), prefetch(range(99))
next(stream), next(stream)
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
assert [next(stream)[1].tolist() for _ in range(2)] == [[4, 5], [6, 0]]
try:
    list(prefetched)
except ForkError:
    os._exit(7)
"""
    with start_python("-c", code, cwd=".") as child:
        log = child.communicate(timeout=120)[1]
    assert child.returncode == 7, log


def test_missing_lmdb_records_raise(monkeypatch):
    backend = backends.open_backend(create_database("db", UNIFORM))
    backend.record_count += 1
    monkeypatch.setattr(backends, "open_backend", lambda *args: backend)
    stream = from_database("db", 4)
    assert next(stream)[1].tolist() == [0, 1, 2, 3]
    with pytest.raises(DataError, match="only 7 of its 8 records"):
        next(stream)
