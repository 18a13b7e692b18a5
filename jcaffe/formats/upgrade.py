"""Upgrades legacy nets and solvers to the current format."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jcaffe.errors import FormatError, SourceLocation, add_error_location, emit_warning
from jcaffe.schema import (
    LayerParameter,
    NetParameter,
    SolverParameter,
    from_proto,
    get_message_class,
)
from jcaffe.schema.declare import get_fields
from jcaffe.schema.legacy import LegacyNetFields, V1LayerParameter

_V1_TYPES = get_fields(V1LayerParameter)["type"].values
_IRREGULAR_TYPES = {
    name.upper(): name.replace("_", "")
    for name in (
        "AbsVal",
        "ArgMax",
        "BNLL",
        "HDF5_Data",
        "HDF5_Output",
        "LRN",
        "MVN",
        "ReLU",
        "TanH",
    )
} | {"SOFTMAX_LOSS": "SoftmaxWithLoss"}
_V1_SPEC_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
_DATA_BLOCKS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
}

_V0_TYPES = {
    "conv": "CONVOLUTION",
    "innerproduct": "INNER_PRODUCT",
    "pool": "POOLING",
    "images": "IMAGE_DATA",
}
_V0_FIELD_NAMES = {
    "biasterm": "bias_term",
    "kernelsize": "kernel_size",
    "batchsize": "batch_size",
    "shuffle_images": "shuffle",
    "meanfile": "mean_file",
    "cropsize": "crop_size",
}
SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


class RawLayer(NamedTuple):
    """A layer's protobuf message of any format version, with metadata from the text parser."""

    message: Any
    line: int | None = None
    parse_error: str | None = None
    v1_type: str | None = None
    start: int = 0  # The offset of the layer's body in the text.


def net_from_proto(message: Any, source: str = "<message>") -> NetParameter:
    """Convert a protobuf ``NetParameter`` of any format version to a dataclass.

    Args:
        message: The protobuf message.
        source: The name used in error messages.

    Returns:
        The net's definition, upgraded to the current format.
    """
    layers = [RawLayer(layer) for layer in (*message.layers, *message.layer)]
    return build_net_definition(message, layers, source)


def solver_from_proto(message: Any, source: str = "<message>") -> SolverParameter:
    """Convert a protobuf ``SolverParameter`` of any format version to a dataclass.

    Args:
        message: The protobuf message.
        source: The name used in error messages.

    Returns:
        The solver's settings and inline nets, upgraded to the current format.
    """
    upgraded, nets = type(message)(), {}
    for descriptor, value in message.ListFields():
        if descriptor.name == "test_net_param":
            nets[descriptor.name] = tuple(net_from_proto(net, source) for net in value)
        elif descriptor.name.endswith("net_param"):
            nets[descriptor.name] = net_from_proto(value, source)  # type: ignore[assignment]
        elif descriptor.name != "solver_type":
            _assign_field(upgraded, descriptor.name, value)
    if message.HasField("solver_type"):
        if message.HasField("type"):
            raise FormatError(f"{source}: type and solver_type are both set; remove one")
        upgraded.type = SOLVER_TYPES[message.solver_type]
    with add_error_location(source, FormatError):
        return dataclasses.replace(from_proto(upgraded), source=source, **nets)


def build_net_definition(message: Any, layers: Sequence[RawLayer], source: str) -> NetParameter:
    """Build a net's definition from ``layers`` and the settings and inputs of ``message``."""
    with add_error_location(source, FormatError):
        settings = from_proto(extract_net_settings(message))
        upgraded = [*upgrade_inputs(message, layers), *upgrade_layers(layers)]
    definitions = []
    for layer in upgraded:
        with add_error_location(SourceLocation(source, layer.line), FormatError):
            definitions.append(build_layer_definition(layer))
    return dataclasses.replace(settings, layer=tuple(definitions), source=source)


def build_layer_definition(raw_layer: RawLayer) -> LayerParameter:
    """Build the definition of a layer that is in the current format."""
    layer = from_proto(raw_layer.message)
    return dataclasses.replace(
        layer, line=raw_layer.line, parse_error=raw_layer.parse_error or layer.parse_error
    )


def extract_net_settings(message: Any) -> Any:
    """Return a copy of a net's message without its inputs and layers."""
    if message.layer and message.layers:
        raise ValueError('the net mixes "layer" with the legacy "layers"; use one format')
    settings = type(message)()
    for descriptor, value in message.ListFields():
        if descriptor.name not in ("layer", *get_fields(LegacyNetFields)):
            _assign_field(settings, descriptor.name, value)
    return settings


def upgrade_layers(layers: Sequence[RawLayer]) -> list[RawLayer]:
    """Upgrade layers of any format version to the current format."""
    upgraded = []
    for raw_layer in _fold_v0_padding(layers):
        message, type_name = raw_layer.message, raw_layer.v1_type
        if message.DESCRIPTOR.name == "V1LayerParameter":
            if message.HasField("layer"):
                type_name = _V0_TYPES.get(message.layer.type, message.layer.type.upper())
                message = _upgrade_v0_layer(message, f"{type_name.lower()}_param")
            if type_name is None:
                type_name = _V1_TYPES[message.type] if message.type else ""
            message = _upgrade_v1_layer(message, type_name)
        upgraded.append(raw_layer._replace(message=message))
    return upgraded


def _assign_field(message: Any, name: str, value: Any) -> None:
    """Set a scalar, message or repeated field. A single value is appended to a repeated field."""
    target = getattr(message, name)
    if hasattr(target, "extend"):
        target.extend(value if hasattr(value, "extend") else [value])
    elif hasattr(target, "MergeFrom"):
        target.SetInParent()
        target.MergeFromString(value.SerializePartialToString())
    else:
        setattr(message, name, value)


def upgrade_inputs(net: Any, layers: Sequence[RawLayer]) -> list[RawLayer]:
    """Return a list of the Input layer that replaces a net's ``input`` fields, if it has any."""
    names, sizes = list(net.input), list(net.input_dim)
    shapes = [list(shape.dim) for shape in net.input_shape]
    if sizes and shapes:
        raise ValueError("input_dim and input_shape are both set; remove one")
    if sizes and len(names) == 1:
        shapes = [sizes]  # Forks allow ranks other than 4, such as C3D's 5.
    elif sizes and len(sizes) == 4 * len(names):
        shapes = [sizes[i : i + 4] for i in range(0, len(sizes), 4)]
    elif sizes:
        raise ValueError(
            f"{len(names)} inputs need four input_dim each, got {len(sizes)} in total; "
            "input_shape takes any number of axes"
        )
    elif not shapes:  # Old weights files name inputs that their data layers write.
        produced = {top for m, *_ in layers for top in m.top if top not in m.bottom}
        names = [name for name in names if name not in produced]
    elif len(shapes) != len(names):
        raise ValueError(f"{len(names)} inputs need one input_shape each, got {len(shapes)}")
    layer = get_message_class("LayerParameter")(name="input", type="Input", top=names)
    for dim in shapes:
        layer.input_param.shape.add(dim=dim)
    return [RawLayer(layer)] if names else []


def _fold_v0_padding(layers: Sequence[RawLayer]) -> list[RawLayer]:
    """Merge each V0 padding layer into the ``pad`` field of its consumer."""
    folded: list[RawLayer] = []
    padding: dict[str, Any] = {}
    for raw_layer in layers:
        v1 = raw_layer.message
        if v1.DESCRIPTOR.name == "V1LayerParameter" and v1.layer.type == "padding":
            if len(v1.bottom) != 1 or len(v1.top) != 1:
                raise ValueError(f'padding layer "{v1.layer.name}" needs one bottom and one top')
            padding[v1.top[0]] = v1
            continue
        if any(bottom in padding for bottom in v1.bottom):
            if v1.layer.type not in ("conv", "pool") or len(v1.bottom) != 1:
                raise ValueError(
                    f'layer "{v1.layer.name}" reads a padding layer, so it must be a conv or '
                    "a pool with one bottom"
                )
            pad, v1 = padding[v1.bottom[0]], type(v1).FromString(v1.SerializePartialToString())
            v1.layer.pad, v1.bottom[0] = pad.layer.pad, pad.bottom[0]
        for top in v1.top:
            padding.pop(top, None)
        folded.append(raw_layer._replace(message=v1))
    return folded


def _upgrade_v0_layer(v0: Any, block: str) -> Any:
    """Move V0's flat settings into ``block``, the parameter block of the layer's type."""
    v1 = type(v0).FromString(v0.SerializePartialToString())
    v1.ClearField("layer")
    for descriptor, value in v0.layer.ListFields():
        name = _V0_FIELD_NAMES.get(descriptor.name, descriptor.name).removeprefix("det_")
        if name in ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param"):
            _assign_field(v1, name, value)
        elif name in _TRANSFORM_FIELDS:
            _assign_field(v1.transform_param, name, value)
        elif hasattr(getattr(v1, block, None), name):
            _assign_field(getattr(v1, block), name, value)
        elif name != "type":
            emit_warning(
                f'layer "{v0.layer.name}": {descriptor.name} does not apply to a V0 '
                f'"{v0.layer.type}" layer, and is dropped as in Caffe'
            )
    return v1


def _upgrade_v1_layer(v1: Any, type_name: str) -> Any:
    layer = get_message_class("LayerParameter")(type=type_name)
    if type_name in _V1_TYPES:  # The registry resolves any other value.
        layer.type = _IRREGULAR_TYPES.get(
            type_name, "".join(map(str.capitalize, type_name.split("_")))
        )
    elif type_name == "CROP":  # Only HED's and the first FCNs' forks have this enum value.
        layer.type = "AutoCrop"
    for descriptor, value in v1.ListFields():
        if descriptor.name not in ("type", *_V1_SPEC_FIELDS):
            _assign_field(layer, descriptor.name, value)
    for values in itertools.zip_longest(*(getattr(v1, name) for name in _V1_SPEC_FIELDS)):
        layer.param.add(**dict(zip(_V1_SPEC_FIELDS.values(), values, strict=True)))
    if layer.type in _DATA_BLOCKS:
        block = getattr(layer, _DATA_BLOCKS[layer.type])
        for name in _TRANSFORM_FIELDS:
            if block.HasField(name):
                setattr(layer.transform_param, name, getattr(block, name))
                block.ClearField(name)
    return layer
