"""``jcaffe run script.py ARGS``: ``python script.py ARGS``, after `jcaffe.shim.install`."""

import argparse
import builtins
import os
import sys
import types
import warnings
from importlib.machinery import SourceFileLoader
from pathlib import Path

import jcaffe
from jcaffe import shim
from jcaffe.cli.flags import add_engine_flag
from jcaffe.errors import Error

# Saved before `main` changes them, so that the script gets the interpreter's defaults.
_SHOW_WARNING = warnings.showwarning
_LAUNCHER_DIRECTORY = None if sys.flags.safe_path else sys.path[0]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "jcaffe run [--import MODULE] [--engine TYPE=NAME] SCRIPT [ARGS ...]"
    add_engine_flag(parser, "TYPE", "a type")
    parser.add_argument(
        "argv",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS ...]",
        help="a Python script; later arguments are passed to it",
    )


def run_command(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise Error("SCRIPT is required, as in: jcaffe run classify.py cat.jpg")
    path = os.path.join(os.getcwd(), argv[0])
    source = Path(argv[0]).read_bytes()
    for layer_type, engine in args.engine:
        jcaffe.registry.prefer(layer_type, engine)

    main = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"], sys.argv = main, argv
    if _LAUNCHER_DIRECTORY is not None:
        sys.path.remove(_LAUNCHER_DIRECTORY)
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    warnings.showwarning = _SHOW_WARNING
    shim.install()
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        assert error.__traceback__
        error.with_traceback(error.__traceback__.tb_next)  # Omit this frame.
        sys.excepthook(type(error), error, error.__traceback__)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
