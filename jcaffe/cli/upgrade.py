"""``jcaffe upgrade``: rewrite a legacy net, solver or weights file in the current format."""

import argparse

from jcaffe.cli.flags import add_flag
from jcaffe.errors import Error


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="a net's or a solver's prototxt, or a .caffemodel")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("output", nargs="?", help="the file to write")
    add_flag(target, "in-place", action="store_true", help="replace the input")  # type: ignore[arg-type]


def run_command(args: argparse.Namespace) -> int:
    from jcaffe import formats, registry

    def resolve_type(type_name: str) -> str:
        """Return the registered type for a V1 enum value, or the value itself if unknown."""
        try:
            return (
                type_name
                if type_name in registry.list_types()
                else registry.list_variants(type_name)[0].type
            )
        except Error:
            return type_name

    advice = "To replace it, pass --in-place and no output"
    formats.check_overwrite([args.output], [args.input], advice)
    output = args.output or args.input
    if formats.upgrade_file(args.input, output, resolve_type):
        print(f"Wrote {output}")
    else:
        print(f"{args.input} is already in the current format; {output} is identical")
    return 0
