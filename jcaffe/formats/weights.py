"""Reads and writes ``.caffemodel`` files, as protobuf or HDF5."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import h5py

from jcaffe.errors import FormatError, add_error_location, emit_warning
from jcaffe.formats import file_types, hdf5
from jcaffe.formats.blob_parser import BlobParser
from jcaffe.formats.blob_writer import Buffers, encode_blob_field, encode_field
from jcaffe.formats.files import (
    FilePath,
    Source,
    annotate_read_errors,
    get_file_type,
    read_bytes,
    write_atomically,
)
from jcaffe.schema import LayerParameter, field, get_message_class, message, to_proto
from jcaffe.schema.blobs import PackedBlob, StoredBlob
from jcaffe.schema.limits import MAX_BINARY_BYTES, MAX_NESTING

_NAME_ATTRIBUTE = "layer_name"
_LAYER_FIELD_NUMBER = 100
_BLOBS_FIELD_NUMBER = 7


@dataclasses.dataclass
class StoredLayer:
    """A layer in a weights file.

    Attributes:
        name: The layer's name.
        blobs: Its blobs, in Caffe's order. In HDF5, Caffe stores a shared blob only under its first
            owner, so some may be missing.
        definition: The definition to write with the blobs in protobuf. None after reading.
        type: The layer's type as read. It is empty for HDF5 and for the V0 and V1 formats.
    """

    name: str
    blobs: list[StoredBlob]
    definition: LayerParameter | None = None
    type: str = ""


def group_layers_by_name(layers: Iterable[StoredLayer]) -> dict[str, list[StoredLayer]]:
    """Group the layers that have blobs by name, preserving their order."""
    groups: dict[str, list[StoredLayer]] = {}
    for layer in layers:
        if layer.blobs:
            groups.setdefault(layer.name, []).append(layer)
    return groups


def read_weights(path: Source) -> list[StoredLayer]:
    """Read a weights file of any format version. Protobuf or HDF5 is detected from the content.

    Args:
        path: The file's path, or its content as bytes.

    Returns:
        The stored layers. Their arrays may be read-only.

    Raises:
        FormatError: If the file is unreadable, corrupt or of another type.
    """
    with annotate_read_errors(path, file_types.WEIGHTS):
        return _read_hdf5(path) if get_file_type(path) == file_types.HDF5 else _read_protobuf(path)


def write_weights(
    path: FilePath, layers: Iterable[StoredLayer], name: str = "", *, as_hdf5: bool = False
) -> None:
    """Write, atomically, a weights file that Caffe can read.

    Args:
        path: The destination. The format is HDF5 if it ends in ``.h5``, and protobuf otherwise.
        layers: The layers to store.
        name: The net's name. Only protobuf stores it.
        as_hdf5: Whether to write HDF5 regardless of the extension.

    Raises:
        FormatError: If the write fails, or a protobuf file would exceed 2 GiB.
    """
    if as_hdf5 or hdf5.is_hdf5_name(path):
        _write_hdf5(path, layers)
    else:
        _write_protobuf(path, layers, name)


# Forks reuse field numbers with other meanings, so only names, types and blobs are read.
@message
class _V0Layer:
    name: bytes = field(b"", number=1)
    blobs: tuple[PackedBlob, ...] = field((), number=50)


@message
class _V1Layer:
    layer: _V0Layer | None = field(None, number=1)
    name: bytes = field(b"", number=4)
    blobs: tuple[PackedBlob, ...] = field((), number=6)


@message
class _Layer:
    name: bytes = field(b"", number=1)
    type: bytes = field(b"", number=2)
    blobs: tuple[PackedBlob, ...] = field((), number=_BLOBS_FIELD_NUMBER)


@message
class WeightsMessage:
    """The subset of NetParameter that contains weights."""

    iter: int | None = field(None, number=1)  # An int here identifies a solver state.
    layers: tuple[_V1Layer, ...] = field((), number=2)
    layer: tuple[_Layer, ...] = field((), number=_LAYER_FIELD_NUMBER)


def _read_protobuf(source: Source) -> list[StoredLayer]:
    parser = BlobParser(WeightsMessage, read_bytes(source, MAX_BINARY_BYTES))
    net = parser.message
    if net.HasField("iter") or not (net.layer or net.layers):
        raise ValueError("the file has no layers; it may be truncated")
    legacy_layers = [layer.layer if layer.HasField("layer") else layer for layer in net.layers]
    stored = []
    for layer in (*legacy_layers, *net.layer):
        name = layer.name.decode(errors="replace")
        with add_error_location(f'layer "{name}"', FormatError):
            blobs = [parser.unpack_blob(blob) for blob in layer.blobs]
        layer_type = getattr(layer, "type", b"").decode(errors="replace")
        stored.append(StoredLayer(name, blobs, type=layer_type))
    return stored


def _write_protobuf(path: FilePath, layers: Iterable[StoredLayer], name: str) -> None:
    net = get_message_class("NetParameter")
    with write_atomically(path) as temporary, open(temporary, "wb") as file:
        file.write(net(name=name).SerializeToString())
        for layer in layers:
            definition = layer.definition or LayerParameter()
            definition = dataclasses.replace(definition, name=layer.name, blobs=())
            body: Buffers = [to_proto(definition, numbered_only=True).SerializePartialToString()]
            for blob in layer.blobs:
                body += encode_blob_field(_BLOBS_FIELD_NUMBER, blob)
            file.writelines(encode_field(_LAYER_FIELD_NUMBER, body))
            if file.tell() > MAX_BINARY_BYTES:
                raise ValueError(
                    "the file exceeds protobuf's 2 GiB limit; use an .h5 path for HDF5"
                )


def _read_hdf5(source: Source) -> list[StoredLayer]:
    with hdf5.open_file(source) as file:
        root = hdf5.get_members(file)
        if not isinstance(root.get("data"), h5py.Group):
            file_type = file_types.STATE if "history" in root else "HDF5 with no group /data"
            raise ValueError(file_types.format_file_type_error(file_type, file_types.WEIGHTS))
        diffs = dict(_walk_groups(root["diff"], set())) if "diff" in root else {}
        groups = dict(_walk_groups(root["data"], set()))
        layers = []
        # A duplicate name is stored under a generated one, and sorts after the original.
        for path in sorted(groups, key=lambda path: _NAME_ATTRIBUTE in groups[path].attrs):
            blobs = hdf5.read_numbered_blobs(groups[path], diffs.get(path))
            if blobs or not len(groups[path]):
                name = str(groups[path].attrs.get(_NAME_ATTRIBUTE, path))
                layers.append(StoredLayer(name, blobs))
        return layers


def _walk_groups(parent: Any, visited: set[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and the group of every descendant. A "/" in a layer's name nests groups."""
    if parent in visited or prefix.count("/") > MAX_NESTING:
        raise ValueError(f"groups repeat, or their depth exceeds the limit of {MAX_NESTING}")
    visited.add(parent)
    for name, member in hdf5.get_members(parent).items():
        if isinstance(member, h5py.Group):
            yield prefix + name, member
            yield from _walk_groups(member, visited, f"{prefix}{name}/")


def _write_hdf5(path: FilePath, layers: Iterable[StoredLayer]) -> None:
    used_names: set[str] = set()
    unreadable = []
    with hdf5.create_file(path) as file:
        file.create_group("data")
        for index, layer in enumerate(layers):
            if not layer.blobs:
                if is_hdf5_group_path(layer.name) and "/" not in layer.name:
                    file.require_group(f"data/{layer.name}")
                continue
            name = (
                layer.name
                if is_hdf5_group_path(layer.name) and layer.name not in used_names
                else f"~{index:09}"
            )
            used_names.add(name)
            group = file.require_group(f"data/{name}")
            if name != layer.name:
                group.attrs[_NAME_ATTRIBUTE] = layer.name
            if name != layer.name or "/" in name:
                unreadable.append(f'"{layer.name}"')
            for blob_index, blob in enumerate(layer.blobs):
                hdf5.write_dataset(group, blob_index, blob.data)
                if blob.diff is not None:
                    hdf5.write_dataset(file.require_group(f"diff/{name}"), blob_index, blob.diff)
    if unreadable:
        suffix = f" and {len(unreadable) - 3} more" if len(unreadable) > 3 else ""
        emit_warning(
            f"{path}: Caffe would skip the layers {', '.join(unreadable[:3])}{suffix}, because it "
            'cannot read duplicate names or names with a "/" from HDF5. jcaffe reads them; '
            "save a .caffemodel for Caffe"
        )


def is_hdf5_group_path(name: str) -> bool:
    """Return whether HDF5 preserves ``name``, and no part of it collides with a blob's index."""
    first, *rest = parts = name.split("/")
    return not (
        first.startswith("~")
        or "\0" in name
        or len(parts) > MAX_NESTING
        or any(part in ("", ".") for part in parts)
        or any(part.isdecimal() for part in rest)
    )
