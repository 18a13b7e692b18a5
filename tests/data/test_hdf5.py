import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jcaffe import sample
from jcaffe.data import from_hdf5, hdf5
from jcaffe.errors import DataError
from tests.support.datasets import concatenate_batches, write_hdf5_file


def write_sequential_file(path, first_label, row_count, width=2, chunk_length=None):
    label = np.arange(first_label, first_label + row_count)
    options = (
        {"data": {"chunks": (min(chunk_length, row_count), 1), "compression": 1}}
        if chunk_length
        else {}
    )
    return write_hdf5_file(path, options, data=np.repeat(label[:, None], width, 1), label=label)


@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    chunk=st.sampled_from([None, 3, 50]),
    batch_size=st.integers(1, 7),
    start=st.integers(0, 20),
    shuffle=st.booleans(),
)
def test_small_windows_yield_each_row_once_per_epoch(
    monkeypatch, sizes, chunk, batch_size, start, shuffle
):
    monkeypatch.setattr(hdf5, "MIN_STRIP_BYTES", 48)
    monkeypatch.setattr(hdf5, "WINDOW_BYTES", 200)
    monkeypatch.setattr(hdf5, "MIN_SHUFFLED_STRIPS", 2)
    total = sum(sizes)
    files = [
        write_sequential_file(f"{i}.h5", sum(sizes[:i]), n, chunk_length=chunk)
        for i, n in enumerate(sizes)
    ]
    values, labels = concatenate_batches(
        from_hdf5(files, batch_size, shuffle=shuffle), total + start
    )
    np.testing.assert_equal(values[:, 1], labels)
    epochs = labels[: total * batch_size].reshape(batch_size, total)
    assert ((np.sort(epochs) if shuffle else epochs) == np.arange(total)).all()
    resumed = concatenate_batches(
        from_hdf5(files, batch_size, shuffle=shuffle, start=start), total
    )[1]
    np.testing.assert_equal(resumed, labels[start * batch_size :])


def test_shuffle_permutes_files_and_rows_in_each_epoch():
    files = [write_sequential_file(f"{i}.h5", 20 * i, 20) for i in range(4)]
    epochs = concatenate_batches(from_hdf5(files, 80, shuffle=True), 6)[1].reshape(6, 4, 20)
    assert (epochs // 20 == epochs[:, :, :1] // 20).all()
    assert len({tuple(row) for row in epochs[:, :, 0] // 20}) > 1
    assert len({tuple(row) for row in epochs.reshape(24, 20) % 20}) == 24


def test_large_sorted_file_is_shuffled_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(hdf5, "WINDOW_BYTES", 2**18)
    path = write_sequential_file("large.h5", 0, 8000, width=128)  # 8 MB
    tracemalloc.start()
    try:
        stream = from_hdf5(path, 100, shuffle=True)
        label_stds = [next(stream)[1].std() for _ in range(80)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**21
    assert min(label_stds) > 1000


@pytest.mark.parametrize(
    "second, message",
    [
        ({"data": np.ones((2, 3)), "label": [1, 2]}, r'b.h5: a row of "data" .*\(3,\), but \(2,\)'),
        ({"data": np.ones((2, 2)), "label": [1]}, r'b.h5: "label" has 1 rows'),
        ({"data": np.ones((2, 2)), "labels": [1, 2]}, r'b.h5: .*"label".*data, labels'),
        ({"data": np.ones((2, 2)), "label": 1}, "no row axis"),
        ({"data": np.ones((2, 2)), "label": [b"a", b"b"]}, "non-numeric dtype"),
        (b"version https://git-lfs", "b.h5: this is a Git LFS pointer"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "b.h5: .*(damaged|corrupt)"),
        (None, "b.h5: no such file"),
    ],
)
def test_invalid_second_file_raises_before_first_batch(second, message):
    if isinstance(second, dict):
        write_hdf5_file("b.h5", **second)
    elif second:
        Path("b.h5").write_bytes(second)
    with pytest.raises(DataError, match=message):
        from_hdf5([write_sequential_file("a.h5", 0, 4), "b.h5"], 1)


@pytest.mark.parametrize(
    "dtype, options",
    [
        *((dtype, {}) for dtype in ("f2", ">f4", "f8", "i1", ">i2", "u8")),
        ("f4", {"compression": "gzip", "shuffle": True, "fletcher32": True}),
        ("f4", {"compression": "lzf"}),
        ("i4", {"scaleoffset": 0}),
    ],
)
def test_every_numeric_dtype_and_built_in_filter_is_read(dtype, options):
    values = np.arange(60).reshape(5, 12)
    write_hdf5_file("größe.h5", {"data": options}, data=values.astype(dtype))
    np.testing.assert_equal(next(from_hdf5("größe.h5", 5, "data"))[0], values)


def test_files_may_differ_by_unit_axes_or_flattening_but_not_by_axis_order():
    values = np.arange(24).reshape(2, 3, 4)
    first = write_hdf5_file("a.h5", data=values, label=[0, 1])
    flat = write_hdf5_file("b.h5", data=values.reshape(2, 12), label=[[2], [3]])
    np.testing.assert_equal(next(from_hdf5([first, flat], 4)), ([*values, *values], [0, 1, 2, 3]))
    with pytest.raises(DataError, match=r"c.h5: .*\(4, 3\), but \(3, 4\)"):
        from_hdf5([first, write_hdf5_file("c.h5", data=values.swapaxes(1, 2), label=[0, 1])], 1)


def test_zeroed_sector_of_compressed_file_never_yields_wrong_rows():
    values = np.random.default_rng(0).integers(1, 99, (150, 8)).astype(np.float32)
    write_hdf5_file("a.h5", {"data": {"chunks": (2, 8), "compression": 1}}, data=values)
    original, messages = Path("a.h5").read_bytes(), []
    for offset in range(0, len(original) - 512, 512):
        Path("a.h5").write_bytes(original[:offset] + bytes(512) + original[offset + 512 :])
        try:
            np.testing.assert_equal(next(from_hdf5("a.h5", 150, "data"))[0], values)
        except DataError as error:
            messages.append(str(error))
    assert any("chunk index" in message for message in messages)


def test_unallocated_chunks_read_as_fill_value():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", (4,), "f4", chunks=(1,), fillvalue=7)[2] = 1
    assert next(from_hdf5("a.h5", 4, "data"))[0].tolist() == [7, 7, 1, 7]


@pytest.mark.parametrize(
    "name, message",
    [
        ("link", '"link" is a link to "rows" in missing.h5, which cannot be opened'),
        ("virtual", '"/virtual" has the source missing.h5, which does not exist'),
        ("filtered", '"/filtered" needs the HDF5 filter 399'),
    ],
)
def test_error_names_missing_dataset_dependency(name, message):
    with h5py.File("a.h5", "w") as file:
        file["link"] = h5py.ExternalLink("missing.h5", "rows")
        layout = h5py.VirtualLayout((2,), "f4")
        layout[:] = h5py.VirtualSource("missing.h5", "rows", (2,))
        file.create_virtual_dataset("virtual", layout)
        filtered = file.create_dataset(
            "filtered", (2,), "f4", compression=399, allow_unknown_filter=True
        )
        filtered.id.write_direct_chunk((0,), b"abc")
    with pytest.raises(DataError, match=message):
        next(from_hdf5("a.h5", 2, name))
    write_hdf5_file("missing.h5", rows=np.float32([3, 4]))
    if name != "filtered":
        assert next(from_hdf5("a.h5", 2, name))[0].tolist() == [3, 4]


def test_only_ascii_whitespace_separates_listed_paths():
    Path("list.txt").write_text("数据\u3000一.h5\tb.h5\r\n", "utf-8")
    expected = [Path("数据\u3000一.h5"), Path("b.h5")]
    assert hdf5.read_file_list(Path("list.txt"), Path()) == expected


def test_hdf5_file_as_source_list_raises():
    with pytest.raises(DataError, match="text file that lists"):
        hdf5.read_file_list(sample.TEST, Path())


@pytest.mark.parametrize("path, images_per_class", [(sample.TRAIN, 600), (sample.TEST, 100)])
def test_sample_classes_are_balanced(path, images_per_class):
    images, labels = next(from_hdf5(path, 10 * images_per_class))
    assert hdf5.read_metadata(path, ["data"]).row_count == 10 * images_per_class
    assert images.shape[1:] == (1, 28, 28) and images.max() == 255
    assert np.bincount(labels.astype(int)).tolist() == [images_per_class] * len(sample.CLASSES)
