"""Applies a seeded sequence of operations to a solver's net, and records the observed arrays.

It also runs under Caffe's Python. It never reads what Caffe leaves undefined: a blob between a
reshape and the next pass, or the result of a backward pass after the weights have changed.
"""

import os

import caffe
import numpy as np

NET = """
force_backward: %(force)s
layer { name: "in" type: "Input" top: "data" top: "label"
        input_param { shape { dim: 3 dim: 2 dim: 6 dim: 7 } shape { dim: 3 } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 bias_term: false } }
layer { name: "norm" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" relu_param { negative_slope: 0.1 } }
layer { name: "side" type: "Convolution" bottom: "conv" top: "side" param { lr_mult: 0 }
        convolution_param { num_output: 1 kernel_size: 1 } }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
        pooling_param { pool: MAX global_pooling: true } }
layer { name: "flat" type: "Flatten" bottom: "pool" top: "flat" }
layer { name: "fc1" type: "InnerProduct" bottom: "flat" top: "fc1" param { name: "tied" }
        inner_product_param { num_output: 4 } }
layer { name: "activation" bottom: "fc1" top: "activation" %(activation)s }
layer { name: "fc2" type: "InnerProduct" bottom: "activation" top: "fc2" param { name: "tied" }
        inner_product_param { num_output: 4 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc2" bottom: "label" top: "loss"
        loss_weight: 2 }
"""
SOLVER = """
net: "net.prototxt" test_iter: 1 test_interval: 3 lr_policy: "exp" gamma: 0.9 base_lr: 0.05
momentum: 0.8 weight_decay: 0.01 iter_size: %d snapshot_prefix: "run"
"""
PYTHON = 'type: "Python" python_param { module: "random_session" layer: "Gain" }'
SHAPES = [(3, 2, 6, 7), (2, 2, 5, 7), (4, 2, 7, 6)]


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(4)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum(axis=0)
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class RandomSession:
    def __init__(self, seed):
        self.random = np.random.RandomState(seed)
        self.force = seed % 4 < 2
        activation = PYTHON if seed % 2 else 'type: "TanH"'
        with open("net.prototxt", "w") as file:
            file.write(NET % {"force": str(self.force).lower(), "activation": activation})
        with open("solver.prototxt", "w") as file:
            file.write(SOLVER % (2 if seed % 3 == 2 else 1))
        self.solver = caffe.SGDSolver("solver.prototxt")
        self.net, self.observations, self.views, self.files = self.solver.net, [], {}, []
        self.weights = [(k, i) for k, v in self.net.params.items() for i in range(len(v))]
        for layer, i in self.weights:
            if layer != "norm":
                self.fill_random(self.net.params[layer][i].data)
        self.has_data = self.has_diffs = True  # Whether blobs and diffs have defined contents.
        self.stale_from = (
            "all"  # The blob from which a forward pass must run before a backward one.
        )
        self.write_input()
        self.step()

    def pick_random(self, choices):
        return choices[self.random.randint(len(choices))]

    def fill_random(self, array):
        array[...] = self.random.uniform(-1, 1, array.shape)

    def record_array(self, label, array):
        self.observations.append((label, np.array(array)))

    def pick_array(self):
        """Pick a random array with defined contents, and return its name and a getter."""
        if self.random.rand() < 0.4 or not self.has_data:
            layer, i = self.pick_random(self.weights)
            name, blob, has_diff = f"{layer}[{i}]", self.net.params[layer][i], True
        else:
            name = self.pick_random(list(self.net.blobs))
            unforced = name in ("data", "conv_relu_0_split_0")
            blob, has_diff = (
                self.net.blobs[name],
                self.has_diffs and (self.force or not unforced),
            )
        part = self.pick_random(["data", "diff"]) if has_diff else "data"
        return f"{name}.{part}", lambda: getattr(blob, part)

    def read_array(self):
        name, get = self.pick_array()
        self.record_array(name, get())

    def hold_view(self):
        name, get = self.pick_array()
        self.views[name] = get()[...]

    def release_view(self):
        if self.views:
            del self.views[self.pick_random(sorted(self.views))]

    def write_input(self):
        self.fill_random(self.views.get("data.data", self.net.blobs["data"].data))
        labels = self.net.blobs["label"].data
        labels[...] = self.random.randint(4, size=labels.shape)
        self.stale_from = "all"

    def write_weight(self):
        layer, i = self.pick_random([pair for pair in self.weights if pair[0] != "norm"])
        name = f"{layer}[{i}].data"
        array = self.views[name] if name in self.views else self.net.params[layer][i].data
        self.fill_random(array[:1])
        if self.random.rand() < 0.5:
            self.views.pop(name, None)
        self.stale_from = "all"

    def write_intermediate(self):
        if self.has_data:
            self.fill_random(self.net.blobs[self.pick_random(["pool", "flat"])].data[0])
            self.stale_from = self.stale_from or "pool"

    def write_diff(self):
        if self.has_data and self.force:
            self.net.blobs["side"].diff[...] *= 0
            if self.random.rand() < 0.6:
                self.fill_random(self.net.blobs["side"].diff)

    def reshape(self):
        shape = self.pick_random(SHAPES)
        # Caffe frees the memory of a blob that grows.
        self.views = {name: view for name, view in self.views.items() if "[" in name}
        self.net.blobs["side"].diff[...] = 0
        self.net.blobs["data"].reshape(*shape)
        self.net.blobs["label"].reshape(shape[0])
        self.record_array("reshaped data", self.net.blobs["data"].data)
        if self.random.rand() < 0.5:
            self.net.reshape()
        self.record_array(
            "shape", list(self.net.blobs[self.pick_random(list(self.net.blobs))].shape)
        )
        self.has_data = self.has_diffs = False
        self.write_input()
        if self.random.rand() < 0.5:
            self.forward()

    def forward(self):
        outputs = self.net.forward()
        if not self.has_data:
            self.net.blobs["side"].diff[...] = 0
        self.has_data, self.stale_from = True, None
        self.record_arrays("forward", outputs)

    def forward_prefix(self):
        if self.has_data:
            self.record_arrays("prefix", self.net.forward(end=self.pick_random(["norm", "pool"])))
            self.stale_from = "all"

    def forward_suffix(self):
        if self.has_data:
            self.record_arrays("suffix", self.net.forward(start="flat"))
            self.stale_from = None if self.stale_from == "pool" else self.stale_from

    def backward(self):
        if self.stale_from:
            self.forward()
        diffs = self.net.backward()
        self.has_diffs = True
        self.record_arrays("backward", diffs if self.force else {})

    def backward_range(self):
        if not self.stale_from and self.has_diffs:
            self.fill_random(self.net.blobs["fc1"].diff)
            self.record_arrays("range", self.net.backward(start="fc1", end="relu"))

    def record_arrays(self, label, arrays):
        for name in sorted(arrays):
            self.record_array(f"{label} {name}", arrays[name])

    def clear_diffs(self):
        self.net.clear_param_diffs()

    def step(self):
        if not self.has_data:
            self.forward()
        self.solver.step(self.pick_random([1, 1, 2]))
        self.has_diffs, self.stale_from = True, "all"
        self.record_array("iter", self.solver.iter)

    def run_test_net(self):
        net = self.solver.test_nets[0]
        self.fill_random(net.blobs["data"].data)
        self.record_arrays("test", net.forward())

    def save_checkpoint(self):
        if self.random.rand() < 0.5:
            self.files.append(f"saved{len(self.files)}.caffemodel")
            self.net.save(self.files[-1])
        else:
            self.files.append(f"run_iter_{self.solver.iter}.solverstate")
            self.solver.snapshot()

    def load_checkpoint(self):
        if self.files:
            path = self.pick_random(self.files)
            (self.solver.restore if "state" in path else self.net.copy_from)(path)
            self.stale_from = "all"


ACTIONS = """read_array read_array read_array read_array hold_view hold_view
release_view write_input write_weight write_weight write_intermediate
write_diff reshape forward forward forward_prefix forward_suffix
forward_suffix backward backward backward_range clear_diffs step step
run_test_net save_checkpoint load_checkpoint""".split()  # noqa: SIM905


def run_session(seed, length):
    os.mkdir(str(seed))
    os.chdir(str(seed))
    session = RandomSession(seed)
    for _ in range(length):
        action = session.pick_random(ACTIONS)
        getattr(session, action)()
        for name in sorted(session.views):
            session.record_array(f"{name}, held during {action}", session.views[name])
    os.chdir("..")
    return session.observations
