"""Builds nets from layer calls, and from other nets.

>>> from jcaffe.compose import layers as L
>>> x = L.Input(shape=(8, 1, 28, 28), name="data")
>>> y = L.InnerProduct(L.ReLU(x) * 0.5, num_output=10, name="scores")
>>> y
<Top "scores" float32[8, 10] of InnerProduct>
>>> [layer.name for layer in build_definition([y]).layer]
['data', 'ReLU1', 'Power1', 'scores']
"""

# The names outside `__all__` implement the methods of `Net` and pycaffe's NetSpec.
# ruff: noqa: F401

from jcaffe.compose.calls import Function, Top, collect_upstream_calls, to_proto
from jcaffe.compose.constructors import Layers, layers
from jcaffe.compose.definition import build_definition
from jcaffe.compose.fields import create_spec
from jcaffe.compose.loading import select_stored_layers
from jcaffe.compose.prototxt import format_prototxt
from jcaffe.compose.reuse import apply_plan, create_tops
from jcaffe.compose.surgery import Selector, insert_layers, replace_layers

__all__ = ["Function", "Layers", "Top", "layers"]
