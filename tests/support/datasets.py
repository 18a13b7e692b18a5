"""Small data sets, written to the working directory."""

import itertools
from pathlib import Path

import h5py
import numpy as np
import pytest

from jcaffe import data

LIBRARIES = {"lmdb": "lmdb", "leveldb": "plyvel"}


def generate_images(count, shape=(3, 9, 11), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def create_database(path, contents, backend="lmdb"):
    """Write a database in which each record's label is its index."""
    pytest.importorskip(LIBRARIES[backend])
    with data.write_database(path, backend) as put:
        for i, content in enumerate(contents):
            put(f"{i:05d}", content, i)
    return path


def read_raw_records(path):
    """Return every (key, value), read directly with the database library."""
    if Path(path, "data.mdb").exists():
        with pytest.importorskip("lmdb").open(str(path), readonly=True) as env, env.begin() as txn:
            return list(txn.cursor())
    with pytest.importorskip("plyvel").DB(str(path)) as db:
        return list(db)


def write_image_list(images, source="list.txt", pattern="im {}.png"):
    """Write (C, H, W) images and their list file. Each image's label is its index."""
    cv2 = pytest.importorskip("cv2")
    for i, image in enumerate(images):
        assert cv2.imwrite(pattern.format(i), image.transpose(1, 2, 0))
    Path(source).write_text("".join(f"{pattern.format(i)} {i}\n" for i in range(len(images))))
    return source


def write_hdf5_file(path, options=None, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **(options or {}).get(name, {}))
    return path


def write_window_file(image, windows, source="windows.txt"):
    """Write a window file for one image. A window is (label, overlap, x1, y1, x2, y2)."""
    write_image_list([image], "unused.txt", "scene{}.png")
    rows = [["#", 0], ["scene0.png"], image.shape, [len(windows)], *windows]
    Path(source).write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return source


def concatenate_batches(stream, count):
    """Return the next ``count`` batches, concatenated into one array per top."""
    batches = [
        tuple(b.values()) if isinstance(b, dict) else b for b in itertools.islice(stream, count)
    ]
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]


def format_data_layer(layer_type, settings, transform=None, tops=("data", "label")):
    """Return the prototxt of a data layer."""
    block = {"HDF5Data": "hdf5_data"}.get(
        layer_type, layer_type.lower().replace("data", "_data").strip("_")
    )
    top_fields = " ".join(f'top: "{top}"' for top in tops)
    transform_field = "" if transform is None else f"transform_param {{ {transform} }}"
    blocks = f"{block}_param {{ {settings} }} {transform_field}"
    return f'layer {{ name: "in" type: "{layer_type}" {top_fields} {blocks} }}\n'
