"""Layers from forks of Caffe. They register like the stock ones; their fields have no numbers."""

from jcaffe._utils.builtin_loader import import_submodules

import_submodules(__name__, __path__)
