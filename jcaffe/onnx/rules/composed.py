"""Constant, the layer of an array operand in `jcaffe.compose`."""

import numpy as np

from jcaffe.compose.python_values import ArrayValue
from jcaffe.onnx.graph import Graph, Values, Weights
from jcaffe.onnx.lookup import rule


@rule(ArrayValue.layer)
def export_constant(g: Graph, cfg: ArrayValue, params: Weights, x: Values) -> np.ndarray:
    return cfg.array
