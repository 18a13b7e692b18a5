"""The layer contract, and the registry that finds a layer by its type name."""

from jcaffe.kernels.window import Window
from jcaffe.registry.calling import BoundLayer, open_batches
from jcaffe.registry.catalog import Catalog
from jcaffe.registry.contract import (
    Arrays,
    Blobs,
    Indices,
    Layer,
    Padding,
    WindowRule,
    get_keywords,
    invoke_hook,
)
from jcaffe.registry.evidence import Evidence
from jcaffe.registry.lookup import (
    get,
    layer,
    list_types,
    list_variants,
    name_default_engine,
    prefer,
)
from jcaffe.registry.trees import flatten_blobs, replace_blobs
from jcaffe.registry.values import as_blob

__all__ = [
    "Arrays",
    "Blobs",
    "BoundLayer",
    "Catalog",
    "Evidence",
    "Indices",
    "Layer",
    "Padding",
    "Window",
    "WindowRule",
    "as_blob",
    "flatten_blobs",
    "get",
    "get_keywords",
    "invoke_hook",
    "layer",
    "list_types",
    "list_variants",
    "name_default_engine",
    "open_batches",
    "prefer",
    "replace_blobs",
]
