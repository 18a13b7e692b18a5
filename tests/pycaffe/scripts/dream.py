"""Gradient ascent on an image, at two sizes that are incompatible with the net's last layers."""

import sys

import caffe
import numpy as np
from common import build_classifier, random, randomize_weights, write_text

model = build_classifier(1)
model.force_backward = True
net = caffe.Net(write_text("dream.prototxt", model), caffe.TEST)
randomize_weights(net)
source, results = net.blobs["data"], {}

for end, size in [("mixed", (9, 11)), ("mixed", (16, 19)), ("pool1", (16, 19))]:
    source.reshape(1, 3, *size)
    source.data[0] = random.rand(3, *size)
    for _ in range(3):
        source.data[0] = np.roll(source.data[0], 2, -1)
        net.forward(end=end)
        target = net.blobs[end]
        target.diff[:] = target.data
        net.backward(start=end)
        gradient = source.diff[0]
        source.data[:] += 0.05 / np.abs(gradient).mean() * gradient
    results[f"{end} {size}"] = source.data.copy()
results["accumulated"] = net.params["conv1"][0].diff

source.reshape(2, 3, 12, 14)
outputs, diffs = net.forward_backward_all(data=random.rand(3, 3, 12, 14), prob=np.eye(3, 4))
np.savez(sys.argv[1], prob=outputs["prob"], saliency=diffs["data"], **results)
