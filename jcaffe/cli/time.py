"""``jcaffe time``: time a net's forward and backward passes, per layer and in total."""

import argparse
import itertools

from jcaffe.cli import devices
from jcaffe.cli.flags import add_flag, add_net_flags, build_net
from jcaffe.errors import escape_name


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "model", required=True, help="the net's prototxt")
    devices.add_iterations_flag(parser, "passes to time")
    add_net_flags(parser, "TRAIN")
    devices.add_device_flags(parser)


def run_command(args: argparse.Namespace) -> int:
    import jax
    import numpy as np

    from jcaffe import compile_cache, summary
    from jcaffe.solvers import timing
    from jcaffe.solvers.report import log

    compile_cache.enable()
    with jax.default_device(devices.select_devices(args.gpu)[0]):
        net = build_net(args.model, args, compute_dtype=args.compute_dtype)
        params, state = net.init(jax.random.key(0))
        inputs = {name: np.zeros(shape, np.float32) for name, shape in net.inputs.items()}
        read_seconds = 0.0
        if not args.shape:  # With --shape, zeros replace the data.
            with net.batches() as batches:
                inputs |= (first_batch := next(batches))
                if first_batch:
                    read_seconds = timing.measure_mean_seconds(batches.__next__, args.iterations)

        log("Compiling the forward and backward passes")
        loss, forward_seconds, total_seconds = timing.time_full_net(
            net, params, state, inputs, args.iterations
        )
        log(f"Initial loss: {loss:g}")
        log("*** Benchmark begins ***")
        log(f"Testing for {args.iterations} iterations.")
        log("Average time per layer: ")
        flops = {row.name: 2 * row.multiply_adds for row in summary.rows(net.plan)}
        width = max(map(len, flops)) + len("(layout)")
        sources = [node.name for node in net.plan.nodes if node.layer.data]
        data_costs = [
            timing.LayerCost(name, timing.Cost(read_seconds / len(sources))) for name in sources
        ]
        layer_seconds = 0.0
        for layer in itertools.chain(
            data_costs, timing.time_layers(net, params, state, inputs, args.iterations)
        ):
            layer_flops = flops.get(layer.name, 0)
            name = escape_name(layer.name).rjust(width)
            log(f"{name}\tforward: {_format_timing(*layer.forward, layer_flops)}")
            backward_flops = layer_flops * layer.gradients
            log(f"{name}\tbackward: {_format_timing(*layer.backward, backward_flops)}")
            layer_seconds += (
                0 if layer in data_costs else layer.forward.seconds + layer.backward.seconds
            )

    log(
        f"Those layers, each compiled alone, add up to {1e3 * layer_seconds:g} ms. Compiled as one:"
    )
    log(f"Average Forward pass: {_format_timing(forward_seconds, 0, sum(flops.values()))}")
    log(f"Average Backward pass: {_format_timing(max(total_seconds - forward_seconds, 0), 0, 0)}")
    log(f"Average Forward-Backward: {_format_timing(total_seconds, 0, 0)}")
    log(f"Total Time: {1e3 * total_seconds * args.iterations:g} ms.")
    log("*** Benchmark ends ***")
    return 0


def _format_timing(seconds: float, byte_count: int, flops: int) -> str:
    """Format a duration with the memory bandwidth and FLOP rate that it implies."""
    rates = [
        f"{amount / 1e6:9.2f} M{unit} at {amount / seconds / 1e9:6.1f} G{unit}/s"
        for amount, unit in ((byte_count, "B"), (flops, "FLOP"))
        if amount and seconds
    ]
    return "\t".join([f"{1e3 * seconds:.4f} ms.", *rates])
