"""``jcaffe test``: evaluate trained weights on a net's test data."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

from jcaffe.cli import devices
from jcaffe.cli.flags import add_flag, add_net_flags, build_net
from jcaffe.errors import escape_name


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "model", required=True, help="the net's prototxt")
    add_flag(parser, "weights", required=True, help="the trained weights")
    devices.add_iterations_flag(parser, "batches to evaluate")
    add_net_flags(parser, phase=None)
    devices.add_device_flags(parser)


def run_command(args: argparse.Namespace) -> int:
    import jax
    import numpy as np

    from jcaffe import compile_cache
    from jcaffe.solvers import feeds
    from jcaffe.solvers.evaluation import Scorer
    from jcaffe.solvers.report import format_output_lines, log

    compile_cache.enable()
    with jax.default_device(devices.select_devices(args.gpu)[0]):
        net = build_net(args.model, args, compute_dtype=args.compute_dtype)
        params, state = net.load(args.weights)
        batches = itertools.islice(feeds.validate_first_batch(net, net.batches()), args.iterations)
        scorer = Scorer(net)

        def log_results() -> Iterator[Any]:
            for i, result in enumerate(
                scorer.generate_results(params, state, batches, jax.random.key(0))
            ):
                for name in net.outputs:
                    for value in np.asarray(result.outputs[name], float).flat:
                        log(f"Batch {i}, {escape_name(name)} = {value:g}")
                yield result

        log(f"Running for {args.iterations} iterations.")
        loss, outputs, _ = scorer.average_results(log_results())
    log(f"Loss: {loss:g}")
    for line in format_output_lines(net, outputs):
        log(line)
    return 0
