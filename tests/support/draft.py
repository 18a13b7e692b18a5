"""Builds a random net's prototxt and inputs, layer by layer, from one seed."""

import random
import zlib
from typing import NamedTuple

import numpy as np

import jcaffe


class Sample(NamedTuple):
    """A net with its input values. ``weights`` has each layer's blobs in file order.

    ``skipped_gradients`` names the inputs whose gradient Caffe does not compute.
    """

    name: str
    text: str
    phase: str
    inputs: dict
    weights: dict
    skipped_gradients: tuple = ()

    def build_net(self, **options):
        return jcaffe.Net.from_string(self.text, self.phase, **options)

    def get_params_and_state(self, net):
        """Return ``params`` and ``state``, with zeros for a recurrent layer's carry."""
        params, state = {}, {}
        for node in net.plan.nodes:
            for i, ref in enumerate(node.parameter_refs):
                is_saved = ref.kind != "carry"
                value = self.weights[node.name][i] if is_saved else np.zeros(ref.shape, np.float32)
                if ref in node.owned_refs:
                    tree = params if ref.kind == "param" else state
                    tree.setdefault(node.name, {})[ref.name] = value
        return params, state


class QuotedString(str):
    """A string that a prototxt quotes, unlike an enum's value."""


def format_fields(settings):
    """Format a dict as prototxt. None omits a field, and a list repeats it."""
    lines = []
    for name, values in settings.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                lines.append(f"{name} {{ {format_fields(value)} }}")
            elif value is not None:
                text = f'"{value}"' if isinstance(value, QuotedString) else value
                lines.append(f"{name}: {str(text).lower() if isinstance(value, bool) else text}")
    return " ".join(lines)


class NetBuilder(random.Random):
    """A net under construction, and the random generator for its settings."""

    def __init__(self, name):
        super().__init__(name)
        self.name, self.layers, self.inputs = name, [], {}
        self.rng = np.random.RandomState(zlib.crc32(name.encode()))
        self.phase = self.choice(["train", "test"])
        self.force_backward = True
        self.loss_excluded_blobs, self.skipped_gradients, self._shapes = set(), [], {}

    def sample_bool(self):
        return self.random() < 0.5

    def sample_optional(self, value):
        return value if self.random() < 0.7 else None

    def sample_float(self, low, high):
        return round(self.uniform(low, high), 2)

    def sample_axis(self, axis, ndim):
        """Return ``axis`` or, with probability 0.35, its negative equivalent."""
        return axis - ndim if self.random() < 0.35 else axis

    def sample_axis_field(self, axis, ndim, default=1):
        return None if axis == default and self.sample_bool() else self.sample_axis(axis, ndim)

    def sample_shape(self, ndim):
        """Return a shape of distinct sizes, whose batch size is 1 with probability 0.2."""
        sizes = self.sample(range(2, 8 if ndim < 5 else 7), ndim)
        return (1, *sizes[1:]) if ndim > 1 and self.random() < 0.2 else tuple(sizes)

    def sample_normal(self, shape):
        return self.rng.standard_normal(shape)

    def add_input(self, values):
        """Add an input with these values, and return its name."""
        name = f"in{len(self.inputs)}"
        self.inputs[name] = np.asarray(values, np.float32)
        self._shapes[name] = self.inputs[name].shape
        return name

    def add_random_input(self, shape):
        return self.add_input(self.sample_normal(shape))

    def add_layer(self, layer_type, bottoms, tops=1, **settings):
        """Append a layer, and return its first top."""
        name = f"{layer_type.lower()}{len(self.layers)}"
        tops = [f"{name}_{i}" for i in range(tops)] if isinstance(tops, int) else tops
        connections = {
            "bottom": list(map(QuotedString, bottoms)),
            "top": list(map(QuotedString, tops)),
        }
        self.layers.append(
            {
                "name": QuotedString(name),
                "type": QuotedString(layer_type),
                **connections,
                **settings,
            }
        )
        return tops[0] if tops else None

    def format_prototxt(self):
        shapes = [{"dim": list(value.shape)} for value in self.inputs.values()]
        input_layer = {
            "name": QuotedString("in"),
            "type": QuotedString("Input"),
            "top": list(map(QuotedString, self.inputs)),
        }
        layers = [input_layer | {"input_param": {"shape": shapes}}] * bool(shapes) + self.layers
        lines = [{"force_backward": self.force_backward}, *({"layer": layer} for layer in layers)]
        return "\n".join(map(format_fields, lines))

    def build_net(self):
        return jcaffe.Net.from_string(self.format_prototxt(), self.phase)

    def get_shape(self, blob):
        if blob not in self._shapes:
            self._shapes |= self.build_net().shapes
        return self._shapes[blob]

    def build_sample(self, *, heads):
        """Return the `Sample`. ``heads`` adds each output, randomly weighted, to the loss."""
        net = self.build_net()
        for blob in net.outputs if heads else ():
            if blob not in self.loss_excluded_blobs and blob not in net.plan.loss_weights:
                self.add_layer(
                    "Eltwise", [blob, self.add_random_input(net.shapes[blob])], **LOSS_HEAD_SETTINGS
                )
        values_by_owner, weights = {}, {}
        for node in net.plan.nodes:
            for ref in (ref for ref in node.parameter_refs if ref.kind != "carry"):
                values = self.sample_normal(ref.shape) / np.sqrt(np.prod(ref.shape[1:]))
                values = np.abs(values) + 0.5 if ref.kind == "state" else values
                values_by_owner.setdefault(ref.owner, np.asarray(values, np.float32))
                weights.setdefault(node.name, []).append(
                    values_by_owner[ref.owner].reshape(ref.shape)
                )
        skipped = tuple(self.skipped_gradients)
        return Sample(self.name, self.format_prototxt(), self.phase, self.inputs, weights, skipped)


LOSS_HEAD_SETTINGS = {"eltwise_param": {"operation": "PROD"}, "loss_weight": 1}
