"""Preprocesses images, classifies them singly and in batches, and inspects the blobs."""

import sys

sys.path.insert(0, "/opt/caffe/python")
import caffe
import numpy as np
from common import build_classifier, random, randomize_weights, write_text

caffe.set_mode_cpu()
write_text("deploy.prototxt", build_classifier(10))
net = caffe.Net("deploy.prototxt", caffe.TEST)
randomize_weights(net)
net.save("trained.caffemodel")

net = caffe.Net("deploy.prototxt", "trained.caffemodel", caffe.TEST)
transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
transformer.set_transpose("data", (2, 0, 1))
transformer.set_mean("data", np.array([0.4, 0.5, 0.6]))
transformer.set_raw_scale("data", 2)
transformer.set_channel_swap("data", (2, 1, 0))
images = [transformer.preprocess("data", random.rand(12, 14, 3)) for _ in range(7)]

net.blobs["data"].reshape(3, 3, 12, 14)
net.blobs["data"].data[...] = images[0]
results = {"prob": net.forward()["prob"].copy()}
print("class", results["prob"][0].argmax())
for name, blob in net.blobs.items():
    print(name, blob.data.shape, blob.count, blob.num, blob.channels, blob.height, blob.width)
    results["blob " + name] = blob.data.copy()
for name, param in net.params.items():
    print(name, param[0].data.shape, param[1].data.shape)
for name, layer in zip(net._layer_names, net.layers):  # noqa: B905
    print(name, layer.type, len(layer.blobs), net.bottom_names[name], net.top_names[name])
print(net.inputs, net.outputs, list(net.blob_loss_weights.items()))
for name, array in net.forward_all(blobs=["pool1"], data=np.array(images)).items():
    results["all " + name] = array
np.savez(sys.argv[1], **results)
