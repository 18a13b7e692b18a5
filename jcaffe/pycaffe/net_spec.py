"""``caffe.NetSpec``, ``caffe.layers`` and ``caffe.params``, built on `jcaffe.compose`."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jcaffe import compose, registry, schema
from jcaffe.compose import Function, Top

__all__ = ["Function", "Layers", "NetSpec", "Parameters", "Top", "layers", "params", "to_proto"]


class Layers:
    """``layers.Type(*bottoms, **fields)`` returns the layer's `Top`, or ``ntop`` of them.

    As in Caffe, any type is accepted, fields have Caffe's defaults, and nothing is validated until
    ``to_proto``. With ``in_place=True``, the tops have the same names as the bottoms.
    """

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):
            raise AttributeError(type_name)
        return functools.partial(_call_layer, type_name)

    def __dir__(self) -> list[str]:
        return registry.list_types()


def _call_layer(type_name: str, /, *inputs: Top, **params: Any) -> Any:
    return Function(type_name, inputs, params).result


layers = Layers()


def to_proto(*tops: Top) -> Any:
    """Build the net that computes ``tops``, with generated names.

    Args:
        *tops: Results of ``caffe.layers`` functions.

    Returns:
        A ``NetParameter`` message.
    """
    return compose.to_proto([top.fn for top in tops], {})


class NetSpec:
    """Names tops, and their layers, by assignment: ``n.fc = L.InnerProduct(n.data, ...)``."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        self.__dict__["tops"] = OrderedDict()

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def __setattr__(self, name: str, top: Any) -> None:
        self[name] = top

    def __delattr__(self, name: str) -> None:
        del self[name]

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("tops", ()):
            raise AttributeError(f'this NetSpec has no top "{name}"')
        return self[name]

    def keys(self) -> list[str]:
        """List the names of the tops.

        Returns:
            The names, in assignment order.
        """
        return list(self.tops)

    def vals(self) -> list[Any]:
        """List the tops.

        Returns:
            The tops, in assignment order.
        """
        return list(self.tops.values())

    def update(self, *tops: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Assign several tops.

        Args:
            *tops: Mappings from name to top, or iterables of ``(name, top)`` pairs.
        """
        for named_tops in tops:
            self.tops.update(named_tops)

    def to_proto(self) -> Any:
        """Build the net that computes all assigned tops.

        Returns:
            A ``NetParameter`` message, whose ``str`` is the prototxt.
        """
        functions = [top.fn if isinstance(top, Top) else top for top in self.tops.values()]
        return compose.to_proto(functions, {top: name for name, top in self.tops.items()})


class Parameters:
    """Enum values by layer: ``params.Pooling.MAX``."""

    def __getattr__(self, name: str) -> Any:
        if f"{name}Parameter" not in schema.get_file_descriptor().message_types_by_name:
            raise AttributeError(f"there is no {name}Parameter")
        return schema.get_message_class(f"{name}Parameter")


params = Parameters()
