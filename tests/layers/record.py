"""Records passes of real Caffe in a file, for machines that have no Caffe.

``python -m tests.layers.record`` regenerates the file. It holds the nets and inputs too, so a
change to the generators does not outdate it.
"""

import json
import math
from pathlib import Path

import numpy as np

from tests.support.caffe_passes import run_in_caffe
from tests.support.draft import Sample
from tests.support.random_nets import LAYER_TYPES, generate_graph_sample, generate_layer_sample

RECORDING_PATH = Path(__file__).with_name("recorded.npz")


def select_smallest(samples, count):
    return sorted(samples, key=lambda s: sum(x.size for x in s.inputs.values()))[:count]


def write_recording():
    samples = []
    for layer_type in LAYER_TYPES:
        samples += select_smallest(
            [generate_layer_sample(layer_type, -seed) for seed in (1, 2, 3)], 2
        )
    samples += select_smallest([generate_graph_sample(-seed) for seed in range(1, 13)], 4)
    arrays = []

    def encode_array(array):
        arrays.append(np.ravel(array))
        return {"shape": np.shape(array)}

    index = json.dumps(list(zip(samples, run_in_caffe(samples), strict=True)), default=encode_array)
    np.savez_compressed(RECORDING_PATH, index=index.encode(), values=np.concatenate(arrays))


def read_recording():
    """Each `Sample`, with Caffe's results for it."""
    with np.load(RECORDING_PATH) as file:
        index, values = file["index"].item(), file["values"]

    def decode_array(entry):
        nonlocal values
        if "shape" not in entry:
            return entry
        array, values = np.split(values, [math.prod(entry["shape"])])
        return array.reshape(entry["shape"])

    return [
        (Sample(*sample), expected)
        for sample, expected in json.loads(index, object_hook=decode_array)
    ]


if __name__ == "__main__":
    write_recording()
