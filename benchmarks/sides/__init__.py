"""The frameworks that `benchmarks.compare` times. Each runs in a separate process.

Each module defines ``create_call(directory, job, variant)``, which returns a function from a batch
of NumPy arrays to a NumPy result. Caffe's Python is 3.8, so its modules use only that syntax.
"""

import numpy as np


def load_batches(directory, job):
    """Load three different batches, so that no side can reuse the previous call's result."""
    with np.load(directory / f"{job}.npz") as arrays:
        first = dict(arrays)
    data = next(iter(first))
    return [{**first, data: first[data] * np.float32(1 - i / 8)} for i in range(3)]
