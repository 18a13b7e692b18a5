"""``jcaffe summary``: a table of a net's layers, shapes and costs."""

import argparse

from jcaffe.cli.flags import add_flag, add_net_flags, build_net


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("net", help="the net's prototxt")
    add_flag(parser, "weights", help="trained weights, to check against the net and to describe")
    add_net_flags(parser)


def run_command(args: argparse.Namespace) -> int:
    from jcaffe import summary

    net = build_net(args.net, args)
    weights = net.load(args.weights) if args.weights else None
    print(summary.build_table(net.plan, f"{args.net} ({net.phase} phase)", weights).to_text())
    return 0
