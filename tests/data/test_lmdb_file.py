"""Compares the LMDB reader with the LMDB library on valid files, and tests corrupt files."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jcaffe import Solver
from jcaffe.data import backends, from_database, lmdb_file
from jcaffe.errors import DataError
from tests.support.datasets import (
    create_database,
    format_data_layer,
    generate_images,
    read_raw_records,
)

lmdb = pytest.importorskip("lmdb")

PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")


def read_records(path, start_key=b"", zero_copy=False):
    with backends.open_backend(path).open_scanner(zero_copy) as scan:
        return [(key, bytes(value)) for key, value in scan(start_key, True)]


def overwrite_bytes(offset, content, path="db/data.mdb"):
    with open(path, "rb+") as file:
        file.seek(offset)
        file.write(content)


def write_random_transactions(path, seed, **options):
    """Inserts, replaces and deletes, with values on both sides of the overflow threshold."""
    rng = np.random.default_rng(seed)
    keys = [rng.bytes(rng.integers(1, 500)) for _ in range(rng.integers(1, 400))]
    with lmdb.open(str(path), map_size=2**28, sync=False, **options) as environment:
        for _ in range(rng.integers(1, 5)):
            with environment.begin(write=True) as transaction:
                for index in rng.integers(len(keys), size=300):
                    if rng.random() < 0.3:
                        transaction.delete(keys[index])
                    else:
                        size = rng.integers(rng.choice([2, 300, 3000, 12000]))
                        transaction.put(keys[index], rng.bytes(size))


@given(st.integers(0, 2**32), st.sampled_from([0, 1]), st.sampled_from([1, 3, 128]), st.booleans())
@settings(max_examples=30)
def test_records_match_lmdb_library(
    tmp_path_factory, monkeypatch, seed, version, group_size, zero_copy
):
    monkeypatch.setattr(lmdb_file, "LEAF_GROUP_SIZE", group_size)
    path = tmp_path_factory.mktemp("db")
    has_both_formats = int(lmdb.__version__.split(".")[0]) >= 3
    write_random_transactions(path, seed, **{"lib_version": version} if has_both_formats else {})
    expected = read_raw_records(path)
    assert read_records(path, zero_copy=zero_copy) == expected
    backend = backends.open_backend(path)
    assert backend.record_count == len(expected)
    for index in np.random.default_rng(seed).permutation(len(expected))[:8]:
        with backend.open_scanner() as scan:
            assert list(scan(expected[index][0], False)) == [key for key, _ in expected[index:]]


@pytest.mark.parametrize("flag", [2, 8], ids=["MDB_REVERSEKEY", "MDB_INTEGERKEY"])
def test_custom_key_order_matches_lmdb_library(flag):
    lmdb.open("db").close()
    for page in (0, 1):  # The binding cannot set the main database's flags.
        overwrite_bytes(page * PAGE_SIZE + 92, struct.pack("<H", flag))
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        for index in range(900):
            transaction.put(struct.pack("<Q", 37 * index), b"%d" % index)
    expected = read_raw_records("db")
    assert expected != sorted(expected)
    assert read_records("db") == expected
    assert read_records("db", expected[500][0]) == expected[500:]


def test_a_valid_file_that_ends_before_its_last_page_is_read():
    with lmdb.open("db", map_size=2**26, sync=False) as environment:
        for first in range(0, 60, 20):
            with environment.begin(write=True) as transaction:
                for index in range(first, first + 20):
                    transaction.put(b"%05d" % index, bytes([index]) * 3000)
        with environment.begin(write=True) as transaction:
            for index in range(100, 700):
                transaction.put(b"%05d" % index, b"x" * 3000)
            for index in range(110, 700):
                transaction.delete(b"%05d" % index)
        page_count = environment.info()["last_pgno"] + 1
    assert os.path.getsize("db/data.mdb") < page_count * PAGE_SIZE
    assert read_records("db") == read_raw_records("db")


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)], ids=["inline", "overflow"])
@pytest.mark.parametrize("fill", [b"\0", b"\xff", None], ids=["zeros", "ones", "another page"])
def test_replaced_page_raises_or_preserves_all_records(shape, fill):
    expected = read_raw_records(create_database("db", generate_images(60, shape)))
    original, error_count = Path("db/data.mdb").read_bytes(), 0
    for offset in range(0, len(original), PAGE_SIZE):
        other = (offset + 2 * PAGE_SIZE) % len(original)
        overwrite_bytes(offset, fill * PAGE_SIZE if fill else original[other : other + PAGE_SIZE])
        try:
            assert read_records("db") == expected
        except DataError as error:
            assert f"db: data.mdb is corrupt at page {offset // PAGE_SIZE}:" in str(error)
            error_count += 1
        overwrite_bytes(offset, original[offset : offset + PAGE_SIZE])
    assert error_count > 60 * np.prod(shape) / PAGE_SIZE


def test_bit_flip_raises_or_preserves_record_count():
    with backends.create_database("db", "lmdb") as write:
        write([(b"%0400d" % i, b"v" * (5000 if i % 9 == 0 else 600)) for i in range(60)])
    original, rng = Path("db/data.mdb").read_bytes(), np.random.default_rng(0)
    # Every other byte belongs to a key or a value, which LMDB stores without a checksum.
    offsets = [
        i
        for i, byte in enumerate(original)
        if byte not in b"0v" and original[i : i + 9].strip(b"\0")
    ]
    error_count = 0
    for offset in rng.choice(offsets, 1000):
        overwrite_bytes(offset, bytes([original[offset] ^ 1 << rng.integers(8)]))
        try:
            assert len(read_records("db")) == 60
        except DataError:
            error_count += 1
        overwrite_bytes(offset, original[offset : offset + 1])
    assert error_count > 300


def test_truncation_at_any_page_is_reported_when_the_database_is_opened():
    expected = read_raw_records(create_database("db", generate_images(12, (3, 50, 50))))
    for size in range(os.path.getsize("db/data.mdb") - 2000, 0, -PAGE_SIZE):
        os.truncate("db/data.mdb", size)
        try:
            backends.open_backend("db")
        except DataError as error:
            assert "data.mdb is truncated" in str(error) or size < PAGE_SIZE
        else:
            assert read_records("db") == expected


def test_database_is_readable_while_lmdb_library_has_it_open():
    images = generate_images(3)
    with lmdb.open(create_database("db", images), readonly=True):
        np.testing.assert_equal(next(from_database("db", 3))[0], images)


def test_training_saves_a_snapshot_when_it_reaches_a_zeroed_page():
    create_database("db", generate_images(120, (1, 28, 28)))
    overwrite_bytes(20 * PAGE_SIZE, bytes(PAGE_SIZE))
    Path("net.prototxt").write_text(
        format_data_layer("Data", 'source: "db" backend: LMDB batch_size: 4')
        + """layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" loss_weight: 1
                     inner_product_param { num_output: 1 } }"""
    )
    solver = Solver.from_string(
        'net: "net.prototxt" base_lr: 0 lr_policy: "fixed" max_iter: 30 snapshot_prefix: "run"'
    )
    with pytest.raises(DataError, match="corrupt at page 20: its header is zeroed"):
        solver.solve(show=None)
    (snapshot,) = Path().glob("run_iter_*.solverstate")
    assert int(solver.restore(snapshot).iter) > 10
