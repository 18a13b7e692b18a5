"""Runs the forward and backward passes of a single layer."""

from typing import NamedTuple

import jax
import numpy as np

import jcaffe


def format_layer_net(text, *shapes, tops=1):
    """Return a prototxt with inputs x0, x1, ... and one layer, "it", with tops y0, y1, ..."""
    inputs = "".join(
        f'input: "x{i}" input_shape {{ dim: {list(shape)} }} ' for i, shape in enumerate(shapes)
    )
    connections = [f'bottom: "x{i}"' for i in range(len(shapes))] + [
        f'top: "y{i}"' for i in range(tops)
    ]
    return f'{inputs} layer {{ name: "it" {text} {" ".join(connections)} }}'


def build_layer_net(text, *shapes, tops=1, **options):
    return jcaffe.Net.from_string(format_layer_net(text, *shapes, tops=tops), **options)


def name_inputs(*bottoms):
    return {f"x{i}": np.asarray(x, np.float32) for i, x in enumerate(bottoms)}


class LayerResult(NamedTuple):
    """The tops, and the gradients of the sum of all tops."""

    ys: list
    dxs: list
    dparams: dict
    state: dict

    @property
    def y(self):
        return self.ys[0]

    @property
    def dx(self):
        return self.dxs[0]


def run_layer_passes(text, *bottoms, tops=1, blobs=None, seed=0, **options):
    """``blobs`` overrides initial values by name. ``options`` are passed to `Net`."""
    inputs = name_inputs(*bottoms)
    net = build_layer_net(text, *(x.shape for x in inputs.values()), tops=tops, **options)

    def forward(params, inputs, state, key):
        out, state = net.apply(params, state, inputs, key=key)
        return sum(y.sum() for y in out.values()), (out, state)

    @jax.jit
    def compute_gradients(inputs, key):
        params, state = net.init(key)
        for name, value in (blobs or {}).items():
            tree = params if name in params.get("it", {}) else state
            tree["it"][name] = np.asarray(value, np.float32)
        return jax.grad(forward, (0, 1), has_aux=True)(params, inputs, state, key)

    (dparams, dxs), (out, state) = jax.device_get(compute_gradients(inputs, jax.random.key(seed)))
    return LayerResult([*out.values()], [*dxs.values()], dparams.get("it", {}), state.get("it", {}))
