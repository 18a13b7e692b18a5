"""``jcaffe check``: cross-check every layer's gradient, and the compiled net end to end."""

import argparse
import functools

from jcaffe.cli.flags import add_flag, add_net_flags, build_net, parse_non_negative_int, read_arrays


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "model", required=True, help="the net's prototxt")
    add_flag(parser, "weights", help="trained weights (default: the fillers)")
    add_flag(
        parser, "inputs", metavar="FILE.npz", help="arrays by input name (default: random values)"
    )
    add_flag(
        parser, "data", action="store_true", help="use the first batch of the net's data layers"
    )
    add_flag(
        parser, "rtol", type=float, help="the error allowed, relative to an array's largest element"
    )
    add_flag(parser, "atol", type=float, help="the absolute error allowed, in addition to --rtol")
    add_flag(parser, "step_size", type=float, help="the relative step of finite differences")
    add_flag(parser, "seed", type=parse_non_negative_int, default=0, help="the random seed")
    add_net_flags(parser, "TRAIN")


def run_command(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from jcaffe import compile_cache
    from jcaffe.testing import check_net

    compile_cache.enable()
    net = build_net(args.model, args)
    params, state = net.load(args.weights) if args.weights else (None, None)
    inputs = next(net.batches(args.seed)) if args.data else None
    if args.inputs:
        inputs = (inputs or {}) | read_arrays(args.inputs)
    progress_bar = functools.partial(tqdm, unit="layer", leave=False, disable=None)
    options = {name: getattr(args, name) for name in ("rtol", "atol", "step_size", "seed")}
    report = check_net(net, params, state, inputs, progress=progress_bar, **options)
    print(report)
    return 0 if report.ok else 1
