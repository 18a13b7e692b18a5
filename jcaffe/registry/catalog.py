"""The layers that one net was built with, which later registrations do not change."""

import copy
from collections.abc import Iterable
from typing import Any

from jcaffe.errors import NetError
from jcaffe.registry import lookup
from jcaffe.registry.contract import Layer
from jcaffe.schema import LayerParameter

_LayerKey = tuple[str, str, tuple[str, ...]]


class Catalog:
    """Copies of registered layers. A missing type or engine is copied on first use.

    Args:
        parent: A catalog whose layers and setup cache this one inherits.
    """

    def __init__(self, parent: "Catalog | None" = None) -> None:
        self._types: dict[str, lookup.Variants] = dict(parent._types) if parent else {}
        self._pinned: dict[_LayerKey, Layer] = dict(parent._pinned) if parent else {}
        self.setup_cache: dict[Any, Any] = dict(parent.setup_cache) if parent else {}

    def __getstate__(self) -> dict[str, Any]:
        # Another process repeats each set-up, but cannot import a class from this `__main__`.
        cache = {
            key: value
            for key, value in self.setup_cache.items()
            if isinstance(value, type) and value.__module__ == "__main__"
        }
        return vars(self) | {"setup_cache": cache}

    def list_variants(self, spec: LayerParameter) -> list[Layer]:
        """List the copies that a definition could resolve to.

        Args:
            spec: The layer's definition.

        Returns:
            Its pinned layer, if it has one, and each captured variant of its type.
        """
        return [*filter(None, [self.get_pinned(spec)]), *self._types.get(spec.type, {}).values()]

    def capture_types(self, specs: Iterable[LayerParameter]) -> None:
        """Copy every variant of the types in ``specs``, unless the catalog has them already.

        Args:
            specs: Layer definitions. Unknown types are skipped.
        """
        for name in {spec.type for spec in specs} - self._types.keys():
            try:
                self._capture_type(name)
            except NetError:  # An unknown type is an error only in a phase that keeps the layer.
                continue

    def pin_layer(self, spec: LayerParameter, layer: Layer) -> None:
        """Make ``layer`` the default for this one definition.

        Args:
            spec: The definition, which is identified by its type, name and tops.
            layer: The implementation to use for it.
        """
        self._pinned[spec.type, spec.name, spec.top] = layer

    def get_pinned(self, spec: LayerParameter) -> Layer | None:
        """Look up the layer that `pin_layer` assigned to a definition.

        Args:
            spec: The layer's definition.

        Returns:
            The pinned layer, or None.
        """
        if spec.python_value is not None:
            return spec.python_value.layer
        return self._pinned.get((spec.type, spec.name, spec.top))

    def get_layer(self, spec: LayerParameter, engine: str | None = None) -> Layer:
        """Look up a layer as `registry.get` does, but among the copies.

        Args:
            spec: The layer's definition.
            engine: The name of a variant, or None for the default.

        Returns:
            The newest matching layer.
        """
        if all(name != engine for name, _ in self._types.get(spec.type, ())):
            self._capture_type(spec.type)
        return lookup.choose_variant(self._types[spec.type], spec.type, engine, spec)

    def _capture_type(self, name: str) -> None:
        known = self._types.get(name, {})
        known_engines = {engine for engine, _ in known}
        # Copies, because `def_backward` and the other hooks mutate a registered layer.
        self._types[name] = known | {
            key: copy.copy(layer)
            for key, layer in lookup.get_variants(name).items()
            if key[0] not in known_engines
        }
