"""``jcaffe extract_features WEIGHTS MODEL BLOBS DBS BATCHES BACKEND [CPU|GPU] [DEVICE]``."""

import argparse
import contextlib
import os
import sys

from jcaffe.cli import devices
from jcaffe.cli.flags import add_net_flags, build_net, parse_comma_list
from jcaffe.cli.signal_handlers import raise_on_termination
from jcaffe.errors import DataError, escape_name, format_suggestions


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("weights", metavar="WEIGHTS", help="the trained weights")
    add_argument("model", metavar="MODEL", help="a net that has a data layer in the TEST phase")
    add_argument(
        "blobs", metavar="BLOB[,BLOB...]", type=parse_comma_list, help="the blobs to store"
    )
    add_argument(
        "databases", metavar="DB[,DB...]", type=parse_comma_list, help="one new directory per blob"
    )
    add_argument("batches", metavar="BATCHES", type=int, help="the number of batches")
    add_argument("backend", metavar="BACKEND", help="lmdb or leveldb")
    add_argument(
        "mode", nargs="?", type=str.upper, choices=("CPU", "GPU"), help="default: JAX's device"
    )
    add_argument("device", metavar="DEVICE", nargs="?", type=int, default=0, help="the GPU's index")
    add_net_flags(parser, phase=None)


def run_command(args: argparse.Namespace) -> None:
    import jax
    import numpy as np

    from jcaffe import compile_cache, data
    from jcaffe.data.progress import make_progress_bar

    distinct_paths = set(map(os.path.realpath, args.databases))
    if not 0 < len(args.blobs) == len(args.databases) == len(distinct_paths):
        raise DataError(f"each of the blobs {args.blobs} needs a database of its own")
    if args.batches < 1:
        raise DataError(f"the number of batches must be at least 1, not {args.batches}")
    compile_cache.enable()
    device = devices.select_devices(None, args.mode, args.device)[0]
    with raise_on_termination(), jax.default_device(device), contextlib.ExitStack() as stack:
        net = build_net(args.model, args)
        for blob in args.blobs:
            if blob not in net.shapes:
                raise DataError(
                    f'{args.model}: unknown blob "{blob}".{format_suggestions(blob, net.shapes)}'
                )
            if len(net.shapes[blob]) > 4:
                raise DataError(
                    f'"{blob}" has shape {net.shapes[blob]}; a record has at most 3 axes'
                )
        params, state = net.load(args.weights)
        writers = [
            stack.enter_context(data.write_database(db, args.backend)) for db in args.databases
        ]
        batches, counts = stack.enter_context(net.batches()), [0] * len(writers)
        progress_bar = stack.enter_context(make_progress_bar(args.batches, "batch"))
        for step in range(args.batches):
            key = jax.random.key(step)
            blobs, state = net.apply(params, state, next(batches), key=key, outputs=args.blobs)
            for i, name in enumerate(args.blobs):
                blob = np.asarray(blobs[name], np.float32)
                for row in blob.reshape(blob.shape + (1,) * (4 - blob.ndim)):
                    writers[i](f"{counts[i]:010d}", row, None)
                    counts[i] += 1
            progress_bar.update()
    for name, count in zip(args.blobs, counts, strict=True):
        print(
            f"Extracted features of {count} images for the blob {escape_name(name)}",
            file=sys.stderr,
        )
