"""Fuzz tests: a mutated file either parses or raises `jcaffe.Error`."""

import collections
import random
import re

import jax
import numpy as np
import pytest

from jcaffe import Error, Net, formats

pytestmark = pytest.mark.filterwarnings("ignore::jcaffe.errors.JcaffeWarning")

NET = """name: "n" input: "x" input_shape { dim: 2 dim: 4 dim: 5 dim: 6 }
layer { name: "l" type: "Input" top: "l" input_param { shape { dim: 2 } } }
layer { name: "c" type: "Convolution" bottom: "x" top: "c" param { name: "w" lr_mult: 1 }
  convolution_param { num_output: 4 kernel_size: 3 pad: 1 stride: 1 group: 2 axis: 1 } }
layer { name: "b" type: "BatchNorm" bottom: "c" top: "c" include { phase: TEST min_level: 0 } }
layer { name: "p" type: "Pooling" bottom: "c" top: "p" pooling_param { kernel_size: 2 stride: 2 } }
layer { name: "r" type: "Reshape" bottom: "p" top: "r" reshape_param { shape { dim: 0 dim: -1 } } }
layer { name: "f" type: "InnerProduct" bottom: "r" top: "f" inner_product_param { num_output: 3
  axis: 1 weight_filler { type: "gaussian" std: 0.1 } } }
layer { name: "s" type: "SoftmaxWithLoss" bottom: "f" bottom: "l" top: "s" loss_weight: 1 }
"""
LEGACY_NET = """input: "x" input_dim: 1 input_dim: 2 input_dim: 3 input_dim: 4
layers { layer { name: "p" type: "padding" pad: 1 } bottom: "x" top: "p" }
layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 3 blobs_lr: 1 } bottom: "p" top: "c" }
layers { name: "r" type: RELU bottom: "c" top: "c" relu_param { negative_slope: 0.5 } }
"""  # noqa: E501
SOLVER = f"base_lr: 0.1 solver_type: ADAM test_state {{ level: 1 }} net_param {{ {LEGACY_NET} }}"
NUMBERS = ["0", "-1", "1", "2", "7", "-9", "2147483647", "4294967296", "1e40", "nan", "0.5"]


def mutate_bytes(content, rng):
    start = rng.randrange(len(content))
    end = start + rng.choice([0, 1, 1, 1, 2, 8])
    replacement = rng.choice([b"", rng.randbytes(end - start), b"\xff" * (end - start), b"\0"])
    return content[:start] + replacement + (content[end:] if rng.random() < 0.9 else b"")


def mutate_tokens(content, rng):
    if rng.random() < 0.2:
        return mutate_bytes(content, rng)
    text = content.decode()
    pattern, choices = rng.choice(
        [
            (r"(?<=: )[-\d.]+", NUMBERS),
            (r"(?<=: )[-\d.]+", NUMBERS),
            (r'"\w*"', None),
            (r"\w+: \S+", None),
            (r"\w+: \S+", [""]),
            (r"\S+", None),
        ]
    )
    matches = list(re.finditer(pattern, text))
    match, replacement = rng.choice(matches), rng.choice(choices or [other[0] for other in matches])
    return (text[: match.start()] + replacement + text[match.end() :]).encode()


def check_mutants(read, content, mutate, path, count):
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(count):
        path.write_bytes(mutate(content, rng))
        try:
            read(path)
            outcomes["read"] += 1
        except Error as error:
            assert str(path) in str(error)
            outcomes["rejected"] += 1
    assert outcomes["read"] and outcomes["rejected"]


@pytest.mark.parametrize(
    ("read", "text"),
    [(Net.from_prototxt, NET), (Net.from_prototxt, LEGACY_NET), (formats.read_solver, SOLVER)],
    ids=["net", "legacy net", "solver"],
)
def test_mutated_prototxt(read, text, tmp_path):
    check_mutants(read, text.encode(), mutate_tokens, tmp_path / "mutant", 200)


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_mutated_weights_and_solver_states(suffix, tmp_path):
    net, path = Net.from_string(NET), tmp_path / f"file{suffix}"
    net.save(path, *net.init(jax.random.key(0)))
    check_mutants(net.load, path.read_bytes(), mutate_bytes, path, 200)

    history = [formats.StoredBlob(np.ones((2, 3), "f4"))]
    formats.write_solver_state(path, formats.SolverState(1, "w", history, 2, b"extra"))
    check_mutants(formats.read_solver_state, path.read_bytes(), mutate_bytes, path, 200)


def test_mutated_mean(tmp_path):
    path = tmp_path / "mean"
    formats.write_blob(path, np.ones((1, 2, 3), "f4"), legacy=True)
    check_mutants(formats.read_blob, path.read_bytes(), mutate_bytes, path, 200)
