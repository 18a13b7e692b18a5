"""Data layers, which pass their config blocks to the readers in `jcaffe.data`."""

from jcaffe._utils.builtin_loader import import_submodules

import_submodules(__name__, __path__)
