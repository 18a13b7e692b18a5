"""caffe_pb2, as scripts use it."""

import pickle

from google.protobuf import text_format

from jcaffe.pycaffe.proto import caffe_pb2


def test_messages_support_parsing_printing_and_mutation():
    net = caffe_pb2.NetParameter()
    text_format.Merge('layer { name: "a" pooling_param { pool: AVE } } layer { name: "b" }', net)
    assert net.layer[0].pooling_param.pool == caffe_pb2.PoolingParameter.AVE
    del net.layer[0]
    net.layer.add(name="c").include.add(phase=caffe_pb2.TEST)
    parsed = caffe_pb2.NetParameter.FromString(net.SerializeToString())
    text = " ".join(str(parsed).split())
    assert text == 'layer { name: "b" } layer { name: "c" include { phase: TEST } }'


def test_module_exposes_enums_and_message_names():
    assert caffe_pb2.Phase.Value("TEST") == caffe_pb2.TEST == 1
    assert {"Datum", "BlobProto", "ConvolutionParameter", "Phase"} <= set(dir(caffe_pb2))


def test_messages_are_picklable():
    datum = caffe_pb2.Datum(label=3, data=b"abc")
    assert pickle.loads(pickle.dumps(datum)) == datum
