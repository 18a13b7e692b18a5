"""Generates names for the blobs and nodes that jcaffe adds to a net."""

from collections.abc import Container


def make_unique_name(name: str, *used_names: Container[str]) -> str:
    """``name``, with as many ``'`` appended as it needs to be in none of ``used_names``."""
    while any(name in names for names in used_names):
        name += "'"
    return name
