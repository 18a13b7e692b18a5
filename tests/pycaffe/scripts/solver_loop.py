"""Steps a solver on in-memory arrays, tests between steps, and resumes from a snapshot."""

import sys

import caffe
import numpy as np
from caffe import layers as L
from caffe.proto import caffe_pb2
from common import random, randomize_weights, write_text

n = caffe.NetSpec()
n.data, n.label = L.MemoryData(batch_size=4, channels=2, height=3, width=5, ntop=2)
n.hidden = L.InnerProduct(n.data, num_output=6, param=[{"lr_mult": 1}, {"lr_mult": 2}])
n.activation = L.PReLU(n.hidden, in_place=True)
n.score = L.InnerProduct(n.activation, num_output=3)
n.loss = L.SoftmaxWithLoss(n.score, n.label)
n.accuracy = L.Accuracy(n.score, n.label, include={"phase": caffe.TEST})

s = caffe_pb2.SolverParameter(net=write_text("net.prototxt", n.to_proto()), type="Adam")
s.base_lr, s.momentum, s.weight_decay, s.clip_gradients = 0.02, 0.9, 0.01, 1
s.lr_policy, s.gamma, s.stepsize = "step", 0.5, 4
s.test_iter.append(2)
s.test_interval, s.max_iter, s.display, s.snapshot, s.snapshot_prefix = 4, 12, 4, 5, "run"
s.solver_mode = caffe_pb2.SolverParameter.GPU
write_text("solver.prototxt", s)

images = random.randn(12, 2, 3, 5).astype(np.float32)
labels = random.randint(3, size=12).astype(np.float32)


def create_solver():
    solver = caffe.get_solver("solver.prototxt")
    solver.net.set_input_arrays(images, labels)
    solver.test_nets[0].set_input_arrays(images, labels)
    return solver


solver = create_solver()
randomize_weights(solver.net)
losses, accuracies = [], []
for _ in range(7):
    solver.step(1)
    losses.append(float(solver.net.blobs["loss"].data))
    accuracies.append(solver.test_nets[0].forward()["accuracy"].copy())
    images[0] *= 0.9
results = {"losses": losses, "accuracies": accuracies}
results["update"] = solver.net.params["hidden"][0].diff.copy()
results["score diff"] = solver.net.blobs["hidden"].diff.copy()
print(solver.iter, solver.param.max_iter, list(solver.net.blobs["label"].shape))

solver = create_solver()
solver.solve("run_iter_5.solverstate")
print(solver.iter)
final = caffe.Net("net.prototxt", "run_iter_12.caffemodel", caffe.TRAIN)
np.savez(sys.argv[1], weight=final.params["score"][0].data, **results)
