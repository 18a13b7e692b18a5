"""Extracts ``train.h5`` and ``test.h5`` from Fashion-MNIST: ``python extract.py [DIRECTORY]``.

DIRECTORY contains the four ``*-ubyte.gz`` files. It defaults to the location of Debian's
dataset-fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import h5py
import numpy as np

CLASS_COUNT = 10


def read_idx(path: Path) -> np.ndarray:
    """Read a gzipped IDX file of bytes, whose header contains the rank and then each dimension."""
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())


def write_subset(directory: Path, split: str, image_count: int, output_path: Path) -> None:
    """Write the first images of each class, ``image_count`` in total, in their original order."""
    images = read_idx(directory / f"{split}-images-idx3-ubyte.gz")
    labels = read_idx(directory / f"{split}-labels-idx1-ubyte.gz")
    class_indices = [
        np.flatnonzero(labels == label)[: image_count // CLASS_COUNT]
        for label in range(CLASS_COUNT)
    ]
    indices = np.sort(np.concatenate(class_indices))
    with h5py.File(output_path, "w") as file:
        for name, values in (("data", images[indices, None]), ("label", labels[indices])):
            file.create_dataset(
                name,
                data=values,
                chunks=(250, *values.shape[1:]),
                compression="gzip",
                compression_opts=9,
                track_times=False,
            )


if __name__ == "__main__":
    source_directory = Path(sys.argv[1] if sys.argv[1:] else "/usr/share/datasets/fashion-mnist")
    write_subset(source_directory, "train", 6000, Path(__file__).with_name("train.h5"))
    write_subset(source_directory, "t10k", 1000, Path(__file__).with_name("test.h5"))
