"""A net of one layer, for comparing its forward with a reference."""

import jax
import numpy as np

from jcaffe import Net
from tests.support import opencv
from tests.support.layer_passes import format_layer_net


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class OneLayer:
    """``text`` is the body of a ``layer { }``. Its blobs, if any, are random and positive."""

    def __init__(self, text, *bottoms, tops=1, **options):
        self.inputs = {f"x{i}": x for i, x in enumerate(bottoms)}
        self.tops = [f"y{i}" for i in range(tops)]
        self.text = format_layer_net(text, *(x.shape for x in bottoms), tops=tops)
        self.net = Net.from_string(self.text, **options)
        rng = np.random.default_rng(1)
        self.params, self.state = jax.tree.map(
            lambda blob: rng.uniform(0.5, 2, blob.shape).astype(np.float32),
            jax.eval_shape(self.net.init, jax.random.key(0)),
        )
        self.blobs = self.params.get("it", {}) | self.state.get("it", {})

    def run(self):
        """Return the tops and the layer's new state."""
        tops, state = self.net.apply(self.params, self.state, self.inputs)
        return [np.asarray(tops[name]) for name in self.tops], state.get("it")

    def run_jcaffe(self):
        """Return the first top, computed by jcaffe."""
        return self.run()[0][0]

    def run_opencv(self, directory):
        """Return the first top, computed by OpenCV 4."""
        (directory / "net.prototxt").write_text(self.text)
        self.net.save(directory / "net.caffemodel", self.params, self.state)
        net = opencv.read_net(directory / "net.prototxt", directory / "net.caffemodel")
        for name, x in self.inputs.items():
            net.setInput(x, name)
        return net.forward()
