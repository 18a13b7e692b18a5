"""``jcaffe convert_imageset [flags] ROOT/ LIST DB``."""

import argparse
import sys

from jcaffe.cli.flags import add_flag
from jcaffe.cli.signal_handlers import raise_on_termination

BOOLEAN_LITERALS = {True: ("true", "t", "yes", "y", "1"), False: ("false", "f", "no", "n", "0")}


def add_boolean_flag(parser: argparse.ArgumentParser, name: str, help: str) -> None:
    """Add a boolean flag with Caffe's syntax: ``-x``, ``--x=true`` or ``--nox``."""
    add_flag(parser, name, action="store_true", help=help)
    hidden_options = {"dest": name, "action": "store_const", "help": argparse.SUPPRESS}
    add_flag(parser, f"no{name}", const=False, **hidden_options)
    for value, literals in BOOLEAN_LITERALS.items():
        for literal in {
            case(literal) for literal in literals for case in (str.lower, str.title, str.upper)
        }:
            add_flag(parser, f"{name}={literal}", const=value, **hidden_options)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT/", help="the prefix of each path in the list")
    parser.add_argument("list", metavar="LIST", help="a path and a label on each line")
    parser.add_argument("database", metavar="DB", help="the directory to create")
    add_flag(parser, "backend", default="lmdb", help="lmdb (the default) or leveldb")
    add_boolean_flag(parser, "gray", "store one channel, not BGR")
    add_boolean_flag(parser, "shuffle", "store the images in a random order")
    add_flag(parser, "seed", type=int, default=0, help="the seed for --shuffle (default: 0)")
    add_flag(parser, "resize_height", type=int, default=0, help="the height to resize images to")
    add_flag(parser, "resize_width", type=int, default=0, help="the width to resize images to")
    add_boolean_flag(parser, "check_size", "fail if the images differ in size")
    add_boolean_flag(parser, "encoded", "store image files, not pixels")
    add_flag(parser, "encode_type", default="", help="the image file format, such as png or jpg")
    add_boolean_flag(
        parser, "skip_unreadable", "skip images that cannot be read, instead of failing"
    )


def run_command(args: argparse.Namespace) -> None:
    from jcaffe.data import convert_imageset

    with raise_on_termination():
        stored_count, skipped_count = convert_imageset(
            args.root,
            args.list,
            args.database,
            backend=args.backend,
            color=not args.gray,
            size=(args.resize_height, args.resize_width),
            check_size=args.check_size,
            encoded=args.encoded,
            encode_type=args.encode_type,
            shuffle=args.shuffle,
            seed=args.seed,
            skip_unreadable=args.skip_unreadable,
        )
    suffix = f" Skipped {skipped_count} that could not be read." if skipped_count else ""
    print(f"Processed {stored_count} files.{suffix}", file=sys.stderr)
