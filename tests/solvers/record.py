"""Random solver settings, and the weights that real Caffe computes for them.

``python -m tests.solvers.record`` writes recorded.json, for machines that have no Caffe.
"""

import json
import random
import tempfile
from pathlib import Path

import numpy as np

from tests.support import real_caffe
from tests.support.training import (
    BATCH_NORM_LAYERS,
    format_hdf5_layer,
    format_inner_product,
    format_loss_head,
    write_problem,
)

RECORDED = Path(__file__).with_name("recorded.json")
STEPS = 7
TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid")


def make_random_solver(seed):
    """Return solver text. Consecutive seeds cycle through every type and policy."""
    rng = random.Random(seed)
    kind, choose = TYPES[seed % 6], rng.choice

    def make_param_spec(name=""):
        lr, decay = choose([0, 0.5, 1, 1, 2]), choose([0, 1, 1, 3])
        return f'param {{ name: "{name}" lr_mult: {lr} decay_mult: {decay} }}'

    tied = make_param_spec("tied")
    net = (
        format_hdf5_layer(choose([3, 4]))
        + BATCH_NORM_LAYERS
        + format_inner_product("a", "norm", 6, tied + make_param_spec())
    )
    net += 'layer { name: "bend" type: "TanH" bottom: "a" top: "a" }'
    net += format_inner_product("b", "a", 6, choose([tied, make_param_spec()])) + format_loss_head(
        "b"
    )
    fields = {
        "type": f'"{kind}"',
        "lr_policy": f'"{POLICIES[seed % 7]}"',
        "base_lr": choose([0.5, 1]) if kind == "AdaDelta" else choose([0.01, 0.05]),
        "gamma": choose([0.3, 0.8]),
        "power": choose([0.75, 2]),
        "stepsize": choose([2, 3]),
        "stepvalue": choose([[2, 5], [3, 3, 3], [0, 1, 6], [4, 2]]),
        "max_iter": choose([STEPS, 20]),
        "momentum": 0 if kind in ("AdaGrad", "RMSProp") else choose([0, 0.5, 0.9, 0.95]),
        "momentum2": choose([0.9, 0.999]),
        "rms_decay": choose([0.5, 0.98]),
        "delta": choose([1e-8, 1e-6, 1e-3]),
        "weight_decay": choose([0, 0.004, 0.05]),
        "regularization_type": choose(['"L1"', '"L2"']),
        "iter_size": choose([1, 1, 2, 3]),
        "clip_gradients": choose([-1, 0.5, 3]),
    }
    settings = " ".join(f"{name}: {value}" for name, value in fields.items())
    return " ".join(f"{settings} net_param {{ {net} }}".split())


def make_initial_weights(number, shape):
    """Return the initial value of the learnable blob at index ``number``."""
    return 0.5 * np.cos((np.arange(np.prod(shape)) + 7.0 * number) ** 2).reshape(shape)


def train_in_caffe(texts, directory):
    """Return, for each solver text, the list of all blobs after `STEPS` iterations."""
    write_problem(directory)
    code = """
        texts, steps, result = *given, []
        for text in texts:
            open("case.prototxt", "w").write(text)
            solver = caffe.get_solver("case.prototxt")
            layers = solver.net.params
            # In reverse, so that a shared blob ends with its owner's values.
            numbered = list(enumerate((n, b) for n, blobs in layers.items() for b in blobs))
            for number, (name, blob) in reversed(numbered):
                if name != "norm":
                    angles = (np.arange(blob.count) + 7.0 * number) ** 2
                    blob.data[...] = 0.5 * np.cos(angles).reshape(blob.data.shape)
            solver.step(steps)
            result.append([blob.data.ravel().tolist() for _, (_, blob) in numbered])
    """
    return real_caffe.run_python(code, (texts, STEPS), cwd=directory)


if __name__ == "__main__":
    texts = [make_random_solver(seed) for seed in range(7)]
    with tempfile.TemporaryDirectory() as directory:
        results = train_in_caffe(texts, Path(directory))
    lines = [
        json.dumps({"solver": text, "blobs": [[float(f"{x:.7g}") for x in b] for b in blobs]})
        for text, blobs in zip(texts, results, strict=True)
    ]
    RECORDED.write_text("[\n" + ",\n".join(lines) + "\n]\n")
