"""ONNX export. `export` writes and verifies a model, and `rule` registers a layer's exporter."""

from jcaffe._utils import builtin_loader
from jcaffe.errors import import_optional_module

import_optional_module("onnx", "onnx")
import_optional_module("onnxruntime", "onnx")
builtin_loader.load_builtin_layers()

from jcaffe.onnx import rules  # noqa: E402, F401 (Importing them registers them.)
from jcaffe.onnx.exporting import Report, export  # noqa: E402
from jcaffe.onnx.graph import Graph, Value  # noqa: E402
from jcaffe.onnx.lookup import ExportError, rule  # noqa: E402

__all__ = ["ExportError", "Graph", "Report", "Value", "export", "rule"]
