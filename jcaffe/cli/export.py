"""``jcaffe export``: write a trained net as ONNX, and check it in ONNX Runtime."""

import argparse
import dataclasses
import itertools
import os
from typing import TYPE_CHECKING

import jcaffe
from jcaffe.cli.flags import add_flag, add_net_flags, parse_comma_list, read_arrays
from jcaffe.cli.signal_handlers import raise_on_termination

if TYPE_CHECKING:
    from jcaffe.schema import NetParameter


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "model", required=True, help="the net's prototxt")
    add_flag(parser, "weights", help="trained weights; required if the net has parameters")
    add_flag(parser, "output", required=True, metavar="FILE.onnx", help="the file to write")
    add_flag(parser, "outputs", type=parse_comma_list, help="the output blobs, separated by commas")
    add_flag(parser, "dynamic_size", action="store_true", help="make height and width dynamic too")
    add_flag(parser, "fixed_batch", action="store_true", help="keep the net's own batch size")
    add_flag(
        parser, "inputs", metavar="FILE.npz", help="arrays to check on (default: random values)"
    )
    add_net_flags(parser, phase=None)


def _truncate_net(net: "NetParameter", outputs: list[str]) -> "NetParameter":
    """Remove the layers after ``outputs``, so that they need no implementation or weights."""
    producer_indices = {top: i for i, layer in enumerate(net.layer) for top in layer.top}
    if not outputs or not producer_indices.keys() >= set(outputs):
        return net
    end = max(producer_indices[blob] for blob in outputs)
    kept = (layer for i, layer in enumerate(net.layer) if i <= end or layer.type == "Input")
    return dataclasses.replace(net, layer=tuple(kept))


def run_command(args: argparse.Namespace) -> int:
    import jax

    from jcaffe import compile_cache, formats
    from jcaffe.graph import file_usage, weights

    export = jcaffe.onnx.export  # First, so that a missing extra is reported at once.
    compile_cache.enable()
    definition = _truncate_net(formats.read_net(args.model), args.outputs or [])
    net = jcaffe.Net(
        definition,
        level=args.level,
        stages=args.stage,
        shapes=dict(args.shape),
        engines=dict(args.engine),
        weights=args.weights or None,
    )
    # The weights of a large model go to a second file.
    outputs = [args.output, f"{os.path.realpath(args.output)}.data"]
    sources = itertools.chain(
        [args.weights, args.inputs], file_usage.list_inputs([net.plan], net.root, outputs)
    )
    formats.check_overwrite(outputs, sources, "--output would replace this file")
    if args.weights:
        params, state = net.load(args.weights)
    else:  # Every parameter must then be embedded in the prototxt.
        weights.match_stored_weights(
            net.plan, [], args.model, partial=False, advice="Pass them with --weights"
        )
        params, state = net.init(jax.random.key(0))
    inputs = read_arrays(args.inputs) if args.inputs else None
    options = {name: getattr(args, name) for name in ("outputs", "dynamic_size", "fixed_batch")}
    with raise_on_termination():
        print(export(net, params, state, args.output, inputs=inputs, **options))
    return 0
