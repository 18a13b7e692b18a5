"""``jcaffe compute_image_mean [-backend lmdb] DB [OUT]``."""

import argparse
import contextlib
import sys

from jcaffe.cli.flags import add_flag
from jcaffe.cli.signal_handlers import raise_on_termination


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("database", metavar="DB", help="a database of equally sized images")
    parser.add_argument("output", metavar="OUT", nargs="?", help="the .binaryproto to write")
    add_flag(parser, "backend", help="lmdb or leveldb (default: detected from DB)")


def run_command(args: argparse.Namespace) -> None:
    from jcaffe import data, formats
    from jcaffe.data.backends import list_database_files

    formats.check_overwrite([args.output], list_database_files(args.database))
    # The output is created first, so that an invalid path fails before the database is read.
    output = formats.create_atomic_path(args.output) if args.output else contextlib.nullcontext()
    with raise_on_termination(), output as temporary:
        if temporary:
            temporary.touch()
        mean = data.compute_image_mean(args.database, args.backend)
        if temporary:
            formats.write_blob(temporary, mean[None], legacy=True)
    print(f"Number of channels: {len(mean)}", file=sys.stderr)
    for channel, plane in enumerate(mean):
        print(f"mean_value channel [{channel}]: {plane.mean(dtype=float):g}", file=sys.stderr)
