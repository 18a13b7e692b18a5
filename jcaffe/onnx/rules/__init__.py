"""Rules of the built-in layers, one module per family. They use the same API as users' rules."""

from jcaffe._utils.builtin_loader import import_submodules

import_submodules(__name__, __path__)
