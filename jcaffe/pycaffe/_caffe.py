"""The names of Caffe's compiled module, which scripts use in type checks."""

from jcaffe.layers.python import Blob, BlobVec
from jcaffe.pycaffe import *  # noqa: F403
from jcaffe.pycaffe import __version__
from jcaffe.pycaffe.solver import Solver

RawBlobVec = BlobVec

__all__ = ["Blob", "BlobVec", "RawBlobVec", "Solver", "__version__"]
