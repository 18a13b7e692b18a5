"""Edits filters, and turns a classifier into a fully convolutional net by editing its prototxt."""

import sys

import caffe
import numpy as np
from caffe.proto import caffe_pb2
from common import build_classifier, random, randomize_weights, write_text
from google.protobuf import text_format

net = caffe.Net(write_text("deploy.prototxt", build_classifier(1)), 1)
randomize_weights(net)
filters = net.params["conv1"][0].data
image = random.rand(1, 3, 12, 14)
results = {"before": net.forward(data=image)["prob"].copy()}
filters[0] = np.outer([1, 2, 1], [-1, 0, 1])
net.params["conv1"][1].data[0] = 1.0
results["after"] = net.forward()["prob"].copy()
net.save("edited.caffemodel")

model = caffe_pb2.NetParameter()
with open("deploy.prototxt") as file:
    text_format.Merge(file.read(), model)
head = next(layer for layer in model.layer if layer.name == "fc")
head.name, head.type = "fc-conv", "Convolution"
head.ClearField("inner_product_param")
head.convolution_param.num_output = 4
head.convolution_param.kernel_h, head.convolution_param.kernel_w = 6, 7
del model.layer[-2]
model.layer[0].input_param.shape[0].dim[2:] = [17, 20]
print(model)

dense = caffe.Net(write_text("dense.prototxt", model), caffe.TEST, weights="edited.caffemodel")
dense.params["fc-conv"][0].data.flat = net.params["fc"][0].data.flat
dense.params["fc-conv"][1].data[...] = net.params["fc"][1].data
results["map"] = dense.forward_all(data=random.rand(2, 3, 17, 20))["prob"]
dense.save("dense.caffemodel")

saved = caffe_pb2.NetParameter()
with open("dense.caffemodel", "rb") as file:
    saved.ParseFromString(file.read())
for layer in saved.layer:
    for i, blob in enumerate(layer.blobs):
        results[f"{layer.name} {i}"] = caffe.io.blobproto_to_array(blob)
np.savez(sys.argv[1], **results)
