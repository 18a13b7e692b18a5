"""Caffe's mutable blob, as Python layers and pycaffe scripts see it."""

import math
import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from jcaffe.errors import NetError, add_error_location
from jcaffe.layers.python.memory import Memory, Shape
from jcaffe.schema.limits import check_shape


class Blob:
    """``data`` and ``diff``: two writable arrays of one shape. Write into them, as in
    ``blob.data[...] = x``.
    """

    def __init__(self, shape: Shape | None = None) -> None:
        self.values, self.gradients = Memory(), Memory()
        # A callable computes the shape lazily.
        self.dims: Shape | Callable[[], Shape] | None = shape

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        if callable(self.dims):
            self.dims = self.dims()
        return self.dims or ()

    @property
    def data(self) -> np.ndarray:
        """A new array over the blob's values."""
        self.values.reserve(0)  # Computing pending values also resolves the shape.
        return self.values.view(self.shape)

    @property
    def diff(self) -> np.ndarray:
        """A new array over the blob's gradient."""
        return self.gradients.view(self.shape)

    def read(self) -> Any:
        """The values, as an array that later writes do not modify."""
        self.values.reserve(0)
        return self.values.read(self.shape)

    def reshape(self, *dims: SupportsIndex) -> None:
        """Change the shape. The contents are kept, unless the size exceeds the capacity."""
        shape = tuple(map(operator.index, dims))
        if shape != self.dims:
            with add_error_location("reshape"):
                check_shape(shape)
            self.dims = shape
            self.values.reserve(math.prod(shape))
            self.gradients.reserve(math.prod(shape))

    @property
    def count(self) -> int:
        """The number of elements."""
        return 0 if self.dims is None else math.prod(self.shape)

    num = property(lambda self: self._get_legacy_dim(0))
    channels = property(lambda self: self._get_legacy_dim(1))
    height = property(lambda self: self._get_legacy_dim(2))
    width = property(lambda self: self._get_legacy_dim(3))

    def _get_legacy_dim(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise NetError(f"num, channels, height and width need up to 4 axes, not {self.shape}")
        return (*self.shape, 1, 1, 1, 1)[axis]

    def __repr__(self) -> str:
        return f"<Blob {self.shape}>"


class BlobVec(list[Blob]):
    """A layer's own blobs, or its bottoms or tops."""

    def add_blob(self, *dims: Any) -> None:
        """Append a blob of zeros."""
        self.append(Blob())
        self[-1].reshape(*dims)

    def __setitem__(self, index: Any, other: Any) -> None:
        """Share the memory of ``other``, because the net still refers to the existing blob."""
        if isinstance(index, slice):
            super().__setitem__(index, other)
        elif not isinstance(other, Blob):
            raise TypeError(f"this is a list of blobs: write into [{index}].data[...] instead")
        else:
            blob = self[index]
            blob.values, blob.gradients, blob.dims = other.values, other.gradients, other.dims
