"""Flags that several subcommands share."""

import argparse
import zipfile
import zlib
from typing import TYPE_CHECKING, Any

import jcaffe
from jcaffe.errors import FormatError, add_error_location

if TYPE_CHECKING:
    from jcaffe.net import Net


def add_flag(parser: argparse.ArgumentParser, name: str, **options: Any) -> None:
    """Add a flag with each of Caffe's syntaxes: ``-name x``, ``--name x`` and ``--name=x``."""
    parser.add_argument(f"--{name}", f"-{name}", **options)


def parse_comma_list(text: str) -> list[str]:
    """Split ``a,b`` into a list, dropping empty items."""
    return [item for item in text.split(",") if item]


def parse_non_negative_int(text: str) -> int:
    """Parse a non-negative integer."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a non-negative integer")
    return int(text)


def parse_named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """Parse ``data=1,3,224,224`` into a name and a shape."""
    name, _, dims = text.rpartition("=")
    sizes = dims.replace("x", ",").split(",")
    if not name or not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} does not have the form data=1,3,224,224")
    return name, tuple(map(int, sizes))


def parse_named_engine(text: str) -> tuple[str, str]:
    """Parse ``PriorBox=faceboxes`` into a layer name or type, and an engine."""
    name, _, engine = text.rpartition("=")
    if not (name and engine):
        raise argparse.ArgumentTypeError(f"{text!r} does not have the form PriorBox=faceboxes")
    return name, engine


def add_net_flags(parser: argparse.ArgumentParser, phase: str | None = "TEST") -> None:
    """Add the flags that `build_net` reads. ``phase`` is the default, or None for no such flag."""
    if phase:
        add_flag(
            parser,
            "phase",
            type=str.upper,
            choices=("TRAIN", "TEST"),
            default=phase,
            help="the phase to build (default: %(default)s)",
        )
    add_flag(parser, "level", type=int, default=0, help="the level that rules are tested against")
    add_flag(parser, "stage", type=parse_comma_list, default=[], help="stages, separated by commas")
    add_flag(
        parser,
        "shape",
        type=parse_named_shape,
        action="append",
        default=[],
        metavar="BLOB=N,C,H,W",
        help="an input's shape, which also replaces a missing data source; may be repeated",
    )
    add_engine_flag(parser, "LAYER", "a layer or a type")


def add_engine_flag(parser: argparse.ArgumentParser, metavar: str, target: str) -> None:
    """Add ``--engine``, which selects a variant for ``target``."""
    add_flag(
        parser,
        "engine",
        type=parse_named_engine,
        action="append",
        default=[],
        metavar=f"{metavar}=NAME",
        help=f"a variant for {target}, such as PriorBox=faceboxes; may be repeated",
    )


def build_net(path: str, args: argparse.Namespace, **options: Any) -> "Net":
    """Build the net at ``path`` with the flags that `add_net_flags` adds."""
    from jcaffe.graph.file_usage import check_writers

    net = jcaffe.Net.from_prototxt(
        path,
        getattr(args, "phase", "TEST"),
        level=args.level,
        stages=args.stage,
        shapes=dict(args.shape),
        engines=dict(args.engine),
        weights=getattr(args, "weights", None) or None,
        **options,
    )
    if inputs := getattr(args, "inputs", None):
        check_writers([net.plan], net.root, [inputs])
    return net


def read_arrays(path: str) -> dict[str, Any]:
    """Read the .npz file that ``--inputs`` names, as float32 arrays."""
    import numpy as np

    try:
        with open(path, "rb") as file, add_error_location(path, FormatError):
            arrays = np.lib.npyio.NpzFile(file)
            return {name: np.asarray(array, np.float32) for name, array in arrays.items()}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise FormatError(
            f"{path}: this is not a valid .npz file; write it with np.savez"
        ) from error
