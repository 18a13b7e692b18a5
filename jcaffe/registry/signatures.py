"""Checks the signatures of a layer's functions against the contract."""

import inspect
from collections.abc import Callable
from typing import Any

from jcaffe.errors import NetError
from jcaffe.registry.contract import Layer

_STATIC_KEYWORDS = ("train", "num_tops", "channel_axis", "direct_forward", "direct_backward")
_PASS_KEYWORDS = ("key", "state", "row_mask", *_STATIC_KEYWORDS)
_HOST_KEYWORDS = ("write_params", "replica", "propagate_down")
_SOURCE_KEYWORDS = ("tops", "root", "seed", "start", "shard", *_STATIC_KEYWORDS)
_SETUP_KEYWORDS = ("spec", "layers", "root", "warn", "align", "cache", *_STATIC_KEYWORDS)


def check_signatures(layer: Layer) -> None:
    """Raise `NetError` if one of the layer's functions cannot take its arguments."""
    pass_keywords = (*_PASS_KEYWORDS, *(_HOST_KEYWORDS if layer.host else ()))
    contracts = {
        "forward": (("cfg", "params", "x"), pass_keywords),
        "backward": (("cfg", "params", "x", "y", "dy"), (*pass_keywords, "residuals")),
        "init": (("cfg", "key", "x"), _STATIC_KEYWORDS),
        "setup": (("cfg", "x"), _SETUP_KEYWORDS),
        "shapes": (("cfg", "x"), _SOURCE_KEYWORDS if layer.data else _STATIC_KEYWORDS),
        "load": (("name", "stored", "shape"), ()),
        "indices": (("cfg", "x"), _STATIC_KEYWORDS),
        "padding": (("cfg", "x", "y"), _STATIC_KEYWORDS),
        "example": (("cfg", "key", "x"), _STATIC_KEYWORDS),
        "allows_channels_last": (("cfg", "x"), ()),
        "mixed_axes": (("cfg", "x"), _STATIC_KEYWORDS),
        "window": (("cfg", "size"), _STATIC_KEYWORDS),
        "numpy_forward": (("cfg", "params", "x"), _STATIC_KEYWORDS),
    }
    if layer.data:  # The packages that open a source offer further keywords.
        contracts["forward"] = ("cfg",), tuple(inspect.signature(layer.forward).parameters)
    for hook, (positional, keywords) in contracts.items():
        if function := getattr(layer, hook):
            subject = "the forward" if hook == "forward" else f"the def_{hook} function"
            _check_signature(function, subject, positional, keywords)


def _check_signature(
    function: Callable[..., Any],
    subject: str,
    positional: tuple[str, ...],
    keywords: tuple[str, ...],
) -> None:
    parameters = list(inspect.signature(function).parameters.values())
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    leading = tuple(names[: len(positional)])
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    is_permuted = leading != positional and set(leading) == set(positional)
    if is_permuted or (len(leading) < len(positional) and not is_variadic):
        raise NetError(f"{subject} must take ({', '.join(positional)}), not ({', '.join(names)})")
    for p in parameters:
        is_required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if is_required and p.name not in (*leading, *keywords):
            offered = [name for name in keywords if not name.startswith("direct_")]
            raise NetError(
                f'{subject} requires the unknown argument "{p.name}". It takes '
                f"({', '.join(positional)})"
                + (f", and may name {', '.join(offered)}" if offered else "")
            )
