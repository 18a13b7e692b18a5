import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jcaffe import formats
from jcaffe.data import backends, from_database, leveldb_view, write_database
from jcaffe.data.database import decode_uniform_records
from jcaffe.errors import DataError
from tests.support.datasets import LIBRARIES, concatenate_batches, create_database, generate_images


@pytest.fixture(params=list(LIBRARIES))
def backend(request):
    pytest.importorskip(LIBRARIES[request.param])
    return request.param


def read_directory(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir()}


@pytest.mark.parametrize("shape", [(3, 9, 11), (2, 90, 100)], ids=["one thread", "several"])
def test_concurrent_readers_wrap_in_key_order_and_modify_no_file(monkeypatch, backend, shape):
    monkeypatch.setattr(leveldb_view, "MAX_MAPPED_BYTES", 10**5)
    images = generate_images(5, shape)
    before = read_directory(create_database("db", images, backend))
    small, large = from_database("db", 2), from_database("db", 12, start=1)
    for i in range(4):
        for stream, rows in ((small, np.arange(2) + 2 * i), (large, np.arange(12) + 12 + 12 * i)):
            np.testing.assert_equal(next(stream), (images[rows % 5], rows % 5))
    assert read_directory("db") == before


def test_leveldb_with_orphaned_tables_is_read_unmodified():
    create_database("db", generate_images(3), "leveldb")
    for number in range(4, 12):  # Left behind by a killed writer.
        Path(f"db/{number:06d}.ldb").write_text("partial table")
    before = read_directory("db")
    assert next(from_database("db", 4))[1].tolist() == [0, 1, 2, 0]
    assert read_directory("db") == before


def test_skipped_records_are_not_decoded(backend):
    with backends.create_database("db", backend) as write:
        write([(b"a", b"\xff"), (b"b", formats.encode_datum(generate_images(1)[0], 7))])
    assert next(from_database("db", 1, start=5))[1] == 7


def test_batch_shape_follows_first_record():
    floats = np.linspace(-1, 1, 6, dtype=np.float32).reshape(1, 2, 3)
    stream = from_database(create_database("db", [generate_images(1)[0], floats]), 1)
    assert next(stream)[0].shape == (1, 3, 9, 11)
    np.testing.assert_equal(next(stream)[0], floats[None])


@pytest.mark.parametrize(
    "record, message",
    [
        (b"\xff\xff", "not a Datum"),
        (formats.encode_datum(generate_images(1, (3, 9, 10))[0]), r"\(3, 9, 10\)"),
        (formats.encode_datum(b"no image"), "cannot be decoded"),
    ],
    ids=["corrupt", "shape", "encoded"],
)
def test_invalid_record_error_includes_key(backend, record, message):
    pytest.importorskip("cv2")
    with backends.create_database("db", backend) as write:
        write([(b"a", formats.encode_datum(generate_images(1)[0])), (b"bad one", record)])
    with pytest.raises(DataError, match=f'db: key "bad one": .*{message}'):
        next(from_database("db", 2))


@given(
    st.lists(st.none() | st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=4),
    st.sampled_from([(1, 1, 1), (1, 2, 3), (3, 130, 1)]),
    st.data(),
)
@settings(max_examples=200)
def test_raw_record_fast_path_matches_protobuf(labels, shape, data):
    images = (
        generate_images(len(labels), shape) // 128 * 255
    )  # NumPy's strings treat zeros specially.
    values = list(map(formats.encode_datum, images, labels))
    decoded = decode_uniform_records([(b"", value) for value in values])
    np.testing.assert_equal(decoded, (images, np.float32([label or 0 for label in labels])))

    # In protobuf, a field that is appended replaces the earlier one.
    suffixes = st.sampled_from([b"\x28\x05", b"\x38\x01", b"\x08\x02", b"\x22\x01a", b""])
    row = data.draw(st.integers(0, len(values) - 1))
    original = values[row]
    offset = data.draw(st.integers(-8, 8)) % len(original)
    changed = original[:offset] + data.draw(st.binary(max_size=2)) + original[offset + 1 :]
    values[row] = data.draw(st.sampled_from([original, original[:offset], changed])) + data.draw(
        suffixes
    )
    if decoded := decode_uniform_records([(b"", value) for value in values]):
        images, labels = zip(*map(formats.decode_datum, values), strict=True)
        np.testing.assert_equal(decoded, (np.stack(images), np.float32(labels)))


def test_invalid_database_source_raises(backend):
    other = next(name for name in LIBRARIES if name != backend)
    create_database("empty", [], backend)
    Path("file").touch()
    for source, backend_name, message in [
        ("missing", None, "missing: no such database"),
        ("file", None, "not a file"),
        (".", None, "contains no LMDB"),
        ("empty", None, "no records"),
        ("empty", other, f"must be {backend.upper()}"),
    ]:
        with pytest.raises(DataError, match=message):
            from_database(source, 1, backend=backend_name)


def test_truncated_lmdb_raises():
    create_database("db", generate_images(200))
    os.truncate("db/data.mdb", os.path.getsize("db/data.mdb") // 2)
    with pytest.raises(DataError, match="truncated, at"):
        from_database("db", 1)


@pytest.mark.parametrize("pattern", ["*.log", "*.ldb"])
def test_leveldb_checksum_mismatch_raises(pattern):
    create_database("db", generate_images(300), "leveldb")
    if pattern == "*.ldb":
        pytest.importorskip("plyvel").DB("db").close()
    (file,) = Path("db").glob(pattern)
    with file.open("r+b") as handle:
        handle.seek(file.stat().st_size // 2)
        handle.write(b"damage")
    with pytest.raises(DataError, match=r"db: .*checksum"):
        concatenate_batches(from_database("db", 10), 29)


@pytest.mark.parametrize("corruption", ["truncated", "zeroed"])
@pytest.mark.parametrize("pattern", ["*.log", "MANIFEST-*"])
def test_truncated_leveldb_log_raises(pattern, corruption):
    with pytest.importorskip("plyvel").DB("db", create_if_missing=True) as handle:
        for index in range(90):
            handle.put(
                b"%05d" % index, formats.encode_datum(generate_images(1, (1, 30, 30))[0], index)
            )
            if index == 20:
                handle.compact_range()
    assert next(from_database("db", 90))[1].tolist() == list(range(90))
    (file,) = Path("db").glob(pattern)
    content = file.read_bytes()
    kept = content[: 2**15] if pattern == "*.log" else content[:-3]
    file.write_bytes(kept.ljust(len(content) + 50, b"\0") if corruption == "zeroed" else kept)
    with pytest.raises(DataError, match=f"db: {file.name} is truncated or corrupt"):
        from_database("db", 1)


@given(st.lists(st.integers(32730, 32750) | st.integers(0, 70000), min_size=1, max_size=4))
@settings(max_examples=40)
def test_valid_leveldb_log_is_read_at_any_block_boundary(tmp_path_factory, sizes):
    path = tmp_path_factory.mktemp("db")
    records = [(b"%d" % index, bytes(size)) for index, size in enumerate(sizes)]
    with pytest.importorskip("plyvel").DB(str(path), create_if_missing=True) as handle:
        for record in records:
            handle.put(*record)
    with backends.open_backend(path).open_scanner() as scan:
        assert list(scan(b"", True)) == records


def test_corrupt_last_leveldb_block_raises():
    images = generate_images(30)
    pytest.importorskip("plyvel").DB(create_database("db", images, "leveldb")).close()
    (file,) = Path("db").glob("*.ldb")
    content, last_pixels = file.read_bytes(), images[-1].tobytes()[100:120]
    assert last_pixels in content
    file.write_bytes(content.replace(last_pixels, bytes(20)))
    with pytest.raises(DataError, match=r"db: .*checksum"):
        next(from_database("db", 30))


def test_write_is_atomic_and_preserves_existing_database(backend):
    with pytest.raises(KeyboardInterrupt), write_database("db", backend) as put:
        put("a", generate_images(1)[0], 0)
        raise KeyboardInterrupt
    assert os.listdir() == []
    before = read_directory(create_database("db", generate_images(2), backend))
    with pytest.raises(DataError, match="already exists"):
        create_database("db", generate_images(3), backend)
    assert read_directory("db") == before


def test_lmdb_map_size_grows_during_write(monkeypatch):
    monkeypatch.setattr(backends, "INITIAL_MAP_BYTES", 2**16)
    images = generate_images(50, (3, 200, 200))
    np.testing.assert_equal(next(from_database(create_database("db", images), 50))[0], images)
