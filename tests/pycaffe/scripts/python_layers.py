"""Typical Python layers: a data layer, a loss, one with weights, and one without a backward."""

import json

import caffe
import numpy as np


class Batches(caffe.Layer):
    """Regression data, whose batches change in size if ``param_str`` lists several."""

    def setup(self, bottom, top):
        self.sizes, self.count = json.loads(self.param_str), 0
        self.random = np.random.RandomState(self.phase)

    def reshape(self, bottom, top):
        top[0].reshape(self.sizes[self.count % len(self.sizes)], 3)
        top[1].reshape(top[0].num, 2)

    def forward(self, bottom, top):
        top[0].data[...] = self.random.randn(*top[0].shape)
        top[1].data[...] = 2 * top[0].data[:, 1:] + 1
        self.count += 1


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.blobs[0].data[...] = 1.5

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.x = bottom[0].data.copy()
        top[0].data[...] = self.x * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * self.x).sum(axis=0)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class SquaredError(caffe.Layer):
    def setup(self, bottom, top):
        assert len(bottom) == 2

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.error = bottom[0].data - bottom[1].data
        top[0].data[...] = np.sum(self.error**2) / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        self.asked = list(propagate_down)
        for i, sign in enumerate([1, -1]):
            if propagate_down[i]:
                bottom[i].diff[...] = sign * top[0].diff * self.error / bottom[i].num


class Positives(caffe.Layer):
    """Its top's shape depends on the values, and it has no backward."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        kept = bottom[0].data[bottom[0].data > 0]
        top[0].reshape(len(kept))
        top[0].data[...] = kept


NET = """
layer { name: "data" type: "Python" top: "x" top: "target"
        python_param { module: "python_layers" layer: "Batches" param_str: "%s" } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param {
        num_output: 2 weight_filler { value: 0.1 } bias_filler { value: 0.2 } } }
layer { name: "gain" type: "Python" bottom: "y" top: "y"
        python_param { module: "python_layers" layer: "Gain" } }
layer { name: "loss" type: "Python" bottom: "y" bottom: "target" top: "loss" loss_weight: 0.5
        python_param { module: "python_layers" layer: "SquaredError" } }
layer { name: "look" type: "Python" bottom: "y" top: "positives"
        python_param { module: "python_layers" layer: "Positives" } }
"""
SOLVER = """
net: "net.prototxt" base_lr: 0.05 momentum: 0.9 lr_policy: "fixed" max_iter: 6
snapshot_prefix: "run"
"""
