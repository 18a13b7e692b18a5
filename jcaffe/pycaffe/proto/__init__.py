"""``caffe.proto``: the package that holds `caffe_pb2`."""

from jcaffe.pycaffe.proto import caffe_pb2

__all__ = ["caffe_pb2"]
