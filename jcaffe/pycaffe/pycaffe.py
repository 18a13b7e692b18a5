"""``caffe.pycaffe``, from which some scripts import `Net` and the solvers."""

from jcaffe.pycaffe import *  # noqa: F403
