"""jcaffe's side: `Solver.solve` for training, and `Net.predictor` for inference."""

import tempfile
from pathlib import Path

import jax
import numpy as np

import jcaffe
from benchmarks.sides.core import init_solver


def prepare_sides(directory, job, precision, batches):
    options = {} if precision == "float32" else {"compute_dtype": precision}
    prepare = prepare_training if job == "train" else prepare_inference
    yield "jcaffe", *prepare(directory, job, options, jax.device_put(batches))


def prepare_training(directory, job, options, batches):
    solver, state = init_solver(directory, options)

    def run(count):
        nonlocal state
        state = solver.solve(state, iterations=count, batches=batches, show=None)
        jax.block_until_ready(state)

    run(1)
    return solver.history.train[0].loss, run


def prepare_inference(directory, job, options, batches):
    net = jcaffe.Net.from_prototxt(directory / f"{job}.prototxt", **options)
    predict, (name,) = net.predictor(*net.load(directory / "weights.caffemodel")), net.outputs

    def run(count):
        for index in range(count):
            output = predict(batches[index % len(batches)])[name]
            if job == "single" or index == count - 1:
                output.block_until_ready()

    return np.asarray(predict(batches[0])[name], np.float32), run


def list_kernels(run):
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            run(1)
        (path,) = Path(directory).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        return [
            (event.name, event.duration_ns / 1e3)
            for plane in planes
            for line in plane.lines
            if plane.name.startswith("/device:") and line.name.startswith("Stream")
            for event in line.events
        ]
