"""Validates the types of the arguments that build a net."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from jcaffe import formats
from jcaffe.errors import NetError, describe_value
from jcaffe.registry import Catalog
from jcaffe.registry.evidence import StoredEvidence
from jcaffe.schema import NetParameter

# The accepted types of each argument, and their description in an error.
_ARGUMENT_TYPES: dict[str, tuple[Any, str]] = {
    "definition": (
        NetParameter,
        "a NetParameter (use Net.from_prototxt, Net.from_string or Net.from_layers)",
    ),
    "level": (Integral, "an int"),
    "stages": (Iterable, "a list of names"),
    "root": (str | os.PathLike, "the path of a directory"),
    "shapes": (Mapping | None, "a dict of shapes by input name"),
    "engines": (Mapping | None, "a dict of engine names by layer name or type"),
    "optimise": (Integral | np.bool_, "True or False"),
    "catalog": (Catalog | None, "another net's catalog"),
}


def check_argument_types(**arguments: Any) -> None:
    """Raise `NetError` for the first of `Net`'s ``arguments`` that has the wrong type."""
    for name, value in arguments.items():
        accepted_types, description = _ARGUMENT_TYPES[name]
        if not isinstance(value, accepted_types):
            raise NetError(f"{name} must be {description}, not {describe_value(value)}")


def read_evidence(source: Any) -> StoredEvidence:
    """Convert the ``weights`` argument of `Net`. `Net.replace` passes it already converted."""
    if isinstance(source, StoredEvidence):
        return source
    if isinstance(source, str | bytes | os.PathLike):
        return StoredEvidence(formats.read_weights(source))
    layers = () if source is None else source
    if isinstance(layers, Sequence) and all(isinstance(x, formats.StoredLayer) for x in layers):
        return StoredEvidence(layers)
    raise NetError(
        f"weights must be a weights file, not {describe_value(source)}. A net holds no params: "
        "pass them to apply"
    )
