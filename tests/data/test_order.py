"""Every source resumes and shards exactly, random choices included."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jcaffe import Net, data
from jcaffe.errors import DataError
from tests.support import datasets
from tests.support.datasets import concatenate_batches, format_data_layer, generate_images

RANDOM_TRANSFORM = "crop_size: 5 mirror: true"


def make_source_layer(source_type):
    if source_type in datasets.LIBRARIES:
        datasets.create_database("db", generate_images(7), source_type)
        return format_data_layer(
            "Data", f'source: "db" backend: {source_type.upper()} batch_size: 3', RANDOM_TRANSFORM
        )
    if source_type == "images":
        datasets.write_image_list(generate_images(7))
        fields = 'source: "list.txt" batch_size: 3 shuffle: true rand_skip: 5'
        return format_data_layer("ImageData", fields, RANDOM_TRANSFORM)
    if source_type == "hdf5":
        for name, row_count in (("a", 2), ("b", 5)):
            datasets.write_hdf5_file(
                name, data=generate_images(row_count, seed=row_count), label=np.arange(row_count)
            )
        Path("list").write_text("a b")
        return format_data_layer("HDF5Data", 'source: "list" batch_size: 3 shuffle: true')
    if source_type == "windows":
        datasets.write_window_file(
            generate_images(1)[0], [(1, i / 4, i, 1, 8, 7) for i in range(4)]
        )
        return format_data_layer(
            "WindowData", 'source: "windows.txt" batch_size: 4', RANDOM_TRANSFORM
        )
    return format_data_layer("DummyData", 'shape { dim: 3 } data_filler { type: "uniform" }')


@pytest.mark.parametrize("source_type", ["lmdb", "leveldb", "images", "hdf5", "windows", "dummy"])
def test_stream_is_determined_by_seed_start_and_shard(source_type):
    net = Net.from_string(make_source_layer(source_type), "train")
    with net.batches(3) as stream:
        all_batches = [next(stream) for _ in range(36)]
    assert {name: array.shape for name, array in all_batches[0].items()} == net.inputs
    assert not np.array_equal(
        concatenate_batches(net.batches(4), 8)[0], concatenate_batches(all_batches, 8)[0]
    )

    @given(st.integers(0, 8), st.integers(1, 3), st.integers(0, 2))
    def check_shard(start, count, index):
        index %= count
        with net.batches(3, start=start, shard=(index, count)) as stream:
            np.testing.assert_equal(
                concatenate_batches(stream, 3),
                concatenate_batches(all_batches[start * count + index :: count], 3),
            )

    check_shard()
    # Sequential reading could not reach this start, so the stream must seek.
    distant_images = concatenate_batches(net.batches(3, start=10**15), 2)[0]
    np.testing.assert_equal(
        concatenate_batches(net.batches(3, start=10**15 + 1), 1)[0],
        distant_images[len(distant_images) // 2 :],
    )


@given(st.integers(1, 9), st.integers(1, 12), st.integers(-5, 5))
def test_shuffled_arrays_yield_each_row_once_per_epoch(row_count, batch_size, seed):
    arrays = np.arange(row_count), -np.arange(row_count)
    first, second = concatenate_batches(
        data.from_arrays(arrays, batch_size, shuffle=True, seed=seed), row_count
    )
    np.testing.assert_equal(first, -second)
    assert (np.sort(first.reshape(batch_size, row_count)) == np.arange(row_count)).all()


@pytest.mark.parametrize(
    "arrays, options",
    [
        ([[1, 2], [1]], {}),
        ([[]], {}),
        (np.ones((2, 2)), {}),
        ([[1]], {"batch_size": 0}),
        ([[1]], {"start": -1}),
        ([[1]], {"shard": (2, 2)}),
    ],
)
def test_invalid_arguments_raise_before_iteration(arrays, options):
    with pytest.raises(DataError):
        data.from_arrays(arrays, **{"batch_size": 1} | options)
