"""The ``jcaffe`` command.

Each subcommand is a module with ``add_flags(parser)`` and ``run_command(args)``, which returns the
exit status. It imports JAX only inside ``run_command``, so that ``--help`` is fast.
"""

import argparse
import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jcaffe
from jcaffe.cli.flags import add_flag
from jcaffe.errors import Error, escape_message

COMMANDS = {
    "demo": "train LeNet on the sample that ships with jcaffe",
    "train": "train or fine-tune a net",
    "test": "evaluate trained weights",
    "time": "time a net, layer by layer",
    "check": "cross-check every layer's gradient",
    "summary": "list a net's layers, shapes and costs",
    "draw": "draw a net as SVG, PNG or DOT",
    "plot": "plot a training log",
    "run": "run a pycaffe or cv2.dnn script unchanged",
    "export": "write a trained net as ONNX",
    "upgrade": "rewrite a legacy net, solver or weights file in the current format",
    "convert_imageset": "store a list of images in a database",
    "compute_image_mean": "write the mean image of a database",
    "extract_features": "store a net's blobs in a database",
    "device_query": "describe the devices that JAX finds",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="jcaffe", description="Caffe's tools, on JAX.")
    parser.add_argument(
        "--version", "-version", action="version", version=f"jcaffe {jcaffe.__version__}"
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    name = _move_command_to_front(argv)
    for command_name, summary in COMMANDS.items():
        subparser = commands.add_parser(
            command_name, help=summary, description=summary, allow_abbrev=False
        )
        if command_name == name:
            command = importlib.import_module(f"jcaffe.cli.{name}")
            command.add_flags(subparser)
            add_flag(
                subparser,
                "import",
                dest="imports",
                action="append",
                default=[],
                metavar="MODULE",
                help="a module or .py file that registers layers; may be repeated",
            )
    args = parser.parse_args(argv)

    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode a layer's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            for module in args.imports:
                _import_user_module(module)
            return int(command.run_command(args) or 0)
        except (Error, OSError, MemoryError) as error:
            print(f"jcaffe {name}: error: {escape_message(str(error))}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130


def _move_command_to_front(argv: list[str]) -> str | None:
    """Move the subcommand to the front of ``argv``, and return it.

    Caffe also accepts flags before the subcommand, where ``test`` may be a flag's value.
    """
    indices = [i for i, argument in enumerate(argv) if argument in COMMANDS]
    if not indices:
        return None
    positional = [
        i for i in indices if not i or not argv[i - 1].startswith("-") or "=" in argv[i - 1]
    ]
    argv.insert(0, argv.pop((positional or indices)[0]))
    return argv[0]


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"warning: {escape_message(str(message))}", file=sys.stderr)


def _import_user_module(module: str) -> None:
    """Import a user's module from a ``.py`` file, the working directory or ``sys.path``."""
    path = Path(module)
    directory, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), module)
    if path.suffix == ".py" and not path.is_file():
        raise Error(f"--import {module}: there is no such file")
    sys.path.insert(0, str(directory.absolute()))
    try:
        module_file = getattr(importlib.import_module(name), "__file__", None)
    except ModuleNotFoundError as error:
        raise Error(f"--import {module}: {error}") from error
    if path.suffix == ".py" and not (module_file and path.samefile(module_file)):
        raise Error(f'--import {module}: another module is named "{name}". Rename the file')
