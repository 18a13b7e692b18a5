"""The built-in layers, a file for each layer or small family. Each registers itself."""

from jcaffe._utils.builtin_loader import import_submodules

import_submodules(__name__, __path__)
