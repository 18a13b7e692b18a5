"""Size limits above which a file is rejected. Each is well above the sizes of real files."""

import math
from collections.abc import Sequence

MAX_TEXT_BYTES = 2**30  # The list of ImageNet's 14 million images is under half of this.
MAX_PROTOTXT_BYTES = 2**26  # ResNet-1001 takes under 1 MiB.
MAX_BINARY_BYTES = 2**31 - 1  # Protobuf's own limit. HDF5 files may be larger.
MAX_NESTING = 32  # A filler in a solver's inline net is at depth 4.
MAX_COMPRESSION_RATIO = 2048  # An HDF5 dataset's compression ratio. gzip's maximum is 1,032.
MAX_AXES = 32  # As in Caffe.
MAX_ELEMENTS = 2**31 - 1  # As in Caffe.


def check_shape(shape: Sequence[int]) -> None:
    """Raise `ValueError` unless a blob can have this shape."""
    if len(shape) > MAX_AXES:
        raise ValueError(f"a blob has {len(shape)} axes, and the limit is {MAX_AXES}")
    shape = tuple(int(size) for size in shape)
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {shape} has a negative size")
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"the shape {shape} exceeds the limit of {MAX_ELEMENTS:,} values per blob")
