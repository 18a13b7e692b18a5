"""`Net`: a Caffe net as pure functions of its weights."""

from jcaffe.net.net import ForwardResult, Inputs, Net, check_is_net

__all__ = ["ForwardResult", "Inputs", "Net", "check_is_net"]
