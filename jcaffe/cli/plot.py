"""``jcaffe plot``: plot the curves in a training log."""

import argparse
from pathlib import Path


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="the log of caffe train or jcaffe train")
    parser.add_argument(
        "out", metavar="OUT", nargs="?", help="a .png, .svg or .pdf (default: LOG.png)"
    )


def run_command(args: argparse.Namespace) -> None:
    from jcaffe import formats, plots
    from jcaffe.formats.files import write_atomically

    output_path = Path(args.out or f"{args.log}.png")
    formats.check_overwrite([output_path], [args.log])
    figure = plots.history(args.log)
    with write_atomically(output_path) as temporary:
        figure.savefig(temporary, format=output_path.suffix[1:])
    print(f"Wrote {output_path}")
