"""``jcaffe draw``: draw a net's graph."""

import argparse
import itertools
from pathlib import Path

from jcaffe.cli.flags import add_flag, add_net_flags, build_net
from jcaffe.errors import DataError, NetError, add_error_location, emit_warning


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("net", metavar="NET", help="the net's prototxt")
    parser.add_argument("out", metavar="OUT", help="the output: a .svg, .png or .dot file")
    add_flag(
        parser,
        "rankdir",
        choices=("TB", "BT", "LR", "RL"),
        default="TB",
        help="the direction of the arrows (default: top to bottom)",
    )
    add_net_flags(parser)


def run_command(args: argparse.Namespace) -> None:
    from jcaffe import drawing, formats
    from jcaffe.graph.file_usage import list_layer_inputs
    from jcaffe.schema import NetState

    definition = formats.read_net(args.net)
    data = list_layer_inputs(definition.layer, Path(), [args.out])
    formats.check_overwrite([args.out], itertools.chain([args.net], data))
    try:
        boxes = drawing.create_boxes(build_net(args.net, args).plan)
    except (DataError, NetError) as error:
        # A net with missing data or unsupported layers is still drawn, without shapes.
        stages = (*definition.state.stage, *args.stage)
        state = NetState(phase=args.phase, level=args.level, stage=stages)
        with add_error_location(args.net):
            boxes = drawing.create_definition_boxes(definition, state)
        if not boxes:
            raise
        emit_warning(f"the drawing has no shapes, because the net cannot be built: {error}")
    drawing.write_graph(drawing.to_dot(boxes, args.rankdir), args.out)
    print(f"Wrote {args.out}")
