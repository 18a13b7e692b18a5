"""Lists the files that a net reads and writes, so that no output overwrites an input."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jcaffe.data import hdf5, windows
from jcaffe.data.image_list import ImageList
from jcaffe.errors import DataError, NetError
from jcaffe.formats import file_types
from jcaffe.formats.files import FilePath, get_file_type
from jcaffe.formats.overwrite import Paths, check_overwrite, find_overwrites
from jcaffe.graph.ir import Node, Plan
from jcaffe.layers.data.writer import Writer
from jcaffe.schema import LayerParameter, get_block_name

PATH_FIELDS = ("source", "mean_file")  # Caffe's names for a path, in any parameter block.
# None is the type of a missing or unreadable file.
NON_IMAGE_TYPES = (None, file_types.WEIGHTS, file_types.STATE, file_types.HDF5)


def list_layer_inputs(
    specs: Iterable[LayerParameter], root: Path, outputs: Iterable[FilePath]
) -> Iterator[FilePath]:
    """The files and databases that the layers name, and the files that their lists name.

    A list can name millions of images, so they are omitted unless one of the ``outputs`` that the
    result will be compared with could be an image.
    """
    may_be_image = any(get_file_type(path) not in NON_IMAGE_TYPES for path in outputs)
    for block in (block for spec in specs for block in spec.blocks):
        for field in PATH_FIELDS:
            if isinstance(name := getattr(block, field, None), str) and name:
                yield root / name
        with contextlib.suppress(DataError):  # The layer reports a bad list when it reads it.
            yield from _read_source_list(block, root, may_be_image)


def _read_source_list(block: Any, root: Path, with_images: bool) -> Iterable[FilePath]:
    match get_block_name(type(block)):
        case "hdf5_data_param":
            return hdf5.read_file_list(root / block.source, root)
        case "image_data_param" if with_images:
            entries = ImageList(root / block.source)
            names: Iterable[str] = map(entries.get_path, range(len(entries)))
        case "window_data_param" if with_images:
            names = windows.read_window_file(root / block.source).paths
        case _:
            return ()
    return (os.path.join(root, block.root_folder + name) for name in names)


def list_inputs(
    plans: Sequence[Plan], root: Path, outputs: Iterable[FilePath]
) -> Iterator[FilePath]:
    """The nets' prototxts, and `list_layer_inputs` of their layers."""
    yield from (plan.source for plan in plans)
    specs = (node.spec for plan in plans for node in plan.nodes)
    yield from list_layer_inputs(specs, root, outputs)


def check_output(plan: Plan, root: Path, output: FilePath) -> None:
    """Raise if ``output`` is one of the net's inputs."""
    check_overwrite([output], list_inputs([plan], root, [output]))


def get_writer_nodes(plan: Plan) -> list[Node]:
    """The nodes whose ``cfg`` is a `Writer`."""
    return [node for node in plan.nodes if isinstance(node.cfg, Writer)]


def check_writers(plans: Sequence[Plan], root: Path, other_inputs: Paths = ()) -> None:
    """Raise if a layer would overwrite an input, or another layer's output."""
    nodes = [node for plan in plans for node in get_writer_nodes(plan)]
    nodes_by_file = {file: node for node in nodes for file in node.cfg.list_files()}
    inputs = itertools.chain(other_inputs, list_inputs(plans, root, nodes_by_file))
    for output, source in find_overwrites(nodes_by_file, inputs):
        node = nodes_by_file[output]
        raise NetError(f"{node.location}: writing {output} would overwrite the input {source}")
    nodes_by_target: dict[str, Node] = {}
    for node in nodes:
        if (other := nodes_by_target.setdefault(os.path.realpath(node.cfg.path), node)) is not node:
            raise NetError(
                f'{node.location}: {node.cfg.path} is also written by layer "{other.name}", in '
                "this net or in another of the solver's. Give each its own file, or an include rule"
            )
