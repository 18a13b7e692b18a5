"""Helpers for the scripts: small nets built with NetSpec, and reproducible weights."""

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P

random = np.random.RandomState(0)


def write_text(path, text):
    with open(path, "w") as file:
        file.write(str(text))
    return path


def add_feature_layers(n, batch, height=12, width=14):
    n.data = L.Input(shape={"dim": [batch, 3, height, width]})
    n.conv1 = L.Convolution(n.data, num_output=5, kernel_size=3, pad=1)
    n.relu1 = L.ReLU(n.conv1, in_place=True)
    n.pool1 = L.Pooling(n.relu1, pool=P.Pooling.MAX, kernel_size=3, stride=2)
    n.left = L.Convolution(n.pool1, num_output=2, kernel_size=1)
    n.right = L.Convolution(n.pool1, num_output=3, kernel_size=3, pad=1)
    n.mixed = L.Concat(n.left, n.right)
    n.norm = L.LRN(n.mixed, local_size=3, alpha=0.125)
    n.fc = L.InnerProduct(n.norm, num_output=4)
    return n


def build_classifier(batch):
    n = add_feature_layers(caffe.NetSpec(), batch)
    n.drop = L.Dropout(n.fc, in_place=True)
    n.prob = L.Softmax(n.drop)
    return n.to_proto()


def randomize_weights(net):
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] = random.normal(0, 0.2, blob.data.shape)
