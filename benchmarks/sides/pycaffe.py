"""Real Caffe, or jcaffe's facade, through the same pycaffe calls."""

import importlib


def create_call(directory, job, package):
    caffe = importlib.import_module(package)
    weights = str(directory / "weights.caffemodel")
    if job == "train":
        solver = caffe.SGDSolver(str(directory / "solver.prototxt"))
        net = solver.net
        net.copy_from(weights)
    else:
        net = caffe.Net(str(directory / f"{job}.prototxt"), weights, caffe.TEST)

    def run_job(batch):
        for name, value in batch.items():
            net.blobs[name].data[...] = value
        solver.step(1) if job == "train" else net.forward()
        return net.blobs[net.outputs[0]].data

    return run_job
