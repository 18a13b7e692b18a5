"""Runs a class from ``cv2.dnn_registerLayer`` as a host layer."""

import dataclasses
from typing import Any

import numpy as np

from jcaffe import registry
from jcaffe.schema import LayerParameter

TYPE, ENGINE = "Python", "opencv"


@dataclasses.dataclass(frozen=True)
class _Definition(LayerParameter):
    instance: Any = None


def replace_layer(spec: LayerParameter, instance: Any) -> LayerParameter:
    """Return a layer with the bottoms and tops of ``spec``, computed by ``instance``."""
    declared = {"bottoms": (0, None), "tops": (0, None), "differentiable": False}
    hooks = {"setup": _get_instance, "shapes": _infer_shapes}
    registry.layer(TYPE, engine=ENGINE, host=True, **declared, **hooks)(_call_forward)
    fields = {name: getattr(spec, name) for name in ("name", "bottom", "top", "line")}
    return _Definition(type=TYPE, instance=instance, **fields)


def flatten_fields(message: Any, is_nested: bool = False) -> dict[str, Any]:
    """Flatten the fields of a layer's nested blocks into the dict that OpenCV passes to a class."""
    fields: dict[str, Any] = {}
    for field, value in message.ListFields():
        if not (is_nested or field.name.endswith("_param")):
            continue
        is_singular = isinstance(value, str | bytes | int | float) or hasattr(value, "ListFields")
        values = [value] if is_singular else list(value)
        if field.message_type:
            fields |= flatten_fields(values[0], is_nested=True)
            continue
        if field.enum_type:
            values = [field.enum_type.values_by_number[number].name for number in values]
        values = [int(item) if isinstance(item, bool) else item for item in values]
        fields[field.name] = values[0] if len(values) == 1 else tuple(values)
    return fields


def _get_instance(cfg: None, x: Any, *, spec: _Definition) -> Any:
    return spec.instance


def _infer_shapes(instance: Any, x: Any, *, num_tops: int) -> list[tuple[int, ...]]:
    shapes = instance.getMemoryShapes(tuple(bottom.shape for bottom in x))
    if len(shapes) < num_tops:
        raise ValueError(f"getMemoryShapes returned {len(shapes)} shapes, for {num_tops} tops")
    return [tuple(map(int, shape)) for shape in shapes[:num_tops]]


def _call_forward(instance: Any, params: Any, x: Any, *, num_tops: int) -> tuple[np.ndarray, ...]:
    # Classes may store offsets in `getMemoryShapes`, so it is called before every pass.
    shapes = _infer_shapes(instance, x, num_tops=num_tops)
    tops = instance.forward(tuple(np.array(bottom) for bottom in x))
    if len(tops) < num_tops:
        raise ValueError(f"forward returned {len(tops)} arrays, for {num_tops} tops")
    pairs = zip(tops, shapes, strict=False)
    return tuple(np.asarray(top, np.float32).reshape(shape) for top, shape in pairs)
