"""Trains a net of Python layers, with callbacks around the gradients."""

import sys

import caffe
import numpy as np
from common import write_text
from python_layers import NET, SOLVER

write_text("net.prototxt", NET % [4, 2])
solver = caffe.NesterovSolver(write_text("solver.prototxt", SOLVER))
net, results = solver.net, {}


def print_iteration():
    print("iteration", solver.iter)


def halve_gradient():
    results[f"gradient {solver.iter}"] = net.params["gain"][0].diff.copy()
    net.params["fc"][0].diff[...] *= 0.5


solver.step(2)
solver.add_callback(print_iteration, halve_gradient)
net.after_backward(lambda layer: print("after", layer))
for _ in range(3):
    solver.step(1)
    for name, blob in net.blobs.items():
        results[f"{name} {solver.iter}"] = blob.data.copy()
print([layer.type for layer in net.layers], list(net.blob_loss_weights.items()), net.outputs)
np.savez(sys.argv[1], gain=net.params["gain"][0].data, fc=net.params["fc"][0].data, **results)
