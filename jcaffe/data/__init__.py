"""Caffe's data sources as iterators of NumPy arrays. This package does not import JAX.

Each ``from_*`` function returns an infinite iterator of tuples of arrays. The batches depend only
on the arguments, which include ``seed``, ``start`` (the number of batches to skip) and ``shard``
(``(index, count)``: yield every ``count``-th batch, starting at ``index``).
"""

from jcaffe.data.arrays import from_arrays
from jcaffe.data.convert import convert_imageset
from jcaffe.data.database import from_database, write_database
from jcaffe.data.hdf5 import from_hdf5
from jcaffe.data.image_list import from_image_list
from jcaffe.data.mean import compute_image_mean
from jcaffe.data.prefetching import Prefetched, prefetch
from jcaffe.data.transform import Transform
from jcaffe.data.windows import from_windows

__all__ = [
    "Prefetched",
    "Transform",
    "compute_image_mean",
    "convert_imageset",
    "from_arrays",
    "from_database",
    "from_hdf5",
    "from_image_list",
    "from_windows",
    "prefetch",
    "write_database",
]
