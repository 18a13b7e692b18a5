"""Times each stock layer's forward and backward against Caffe's, on a small and a large input.

    python -m benchmarks.layers [TYPE ...] [--sizes small,large] [--channels-first]

Each time is the median over ``--seconds`` of calls, without compilation. Both sides reuse their
output buffers. A layer that accepts channels-last blobs receives that layout, as it does after a
Convolution. Above 1x, jcaffe is faster. Caffe 1.0 has no Clip or Swish.

An isolated layer has two costs that it does not have inside a compiled net: the dispatch, and a
copy of any array that it returns unchanged (Flatten, Reshape, Split, Parameter, and the gradients
of Bias and of a sum).
"""

import argparse
import contextlib
import inspect
import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

import jcaffe
from benchmarks.compare import CAFFE_PYTHON
from jcaffe._utils.tables import Table
from jcaffe.registry import get_keywords
from jcaffe.runtime.executor import get_node_blobs
from jcaffe.testing import points


def generate_cases(n, c, s):
    """Yield ``(type, settings, bottom shapes, top count)``, for inputs of (n, c, s, s)."""
    x, labels, k = (n, c, s, s), (n, s, s), 16 * c
    rows, steps = (16 * n, k), (s // 2, 2 * n)
    default_types = (
        "AbsVal BatchNorm Bias BNLL Dropout ELU Exp Flatten Log LRN MVN PReLU ReLU Sigmoid"
    )
    for layer_type in (*default_types.split(), "Softmax", "Swish", "TanH", "Threshold"):
        yield layer_type, "", [x], 1
    yield "Accuracy", "accuracy_param { top_k: 5 }", [rows, rows[:1]], 1
    yield "ArgMax", "argmax_param { axis: 1 }", [x], 1
    yield "ArgMax top 5", "argmax_param { top_k: 5 }", [rows], 1
    yield "BatchReindex", "", [x, (2 * n,)], 1
    yield "Clip", "clip_param { min: 0 max: 6 }", [x], 1
    yield "Concat", "", [x, x], 1
    yield "ContrastiveLoss", "", [rows, rows, rows[:1]], 1
    window = f"num_output: {c} kernel_size: 3 pad: 1"
    yield "Convolution", f"convolution_param {{ {window} }}", [x], 1
    yield "Crop", "crop_param { offset: 1 }", [x, (n, c, s - 3, s - 3)], 1
    window = f"num_output: {c // 2} kernel_size: 4 stride: 2 pad: 1"
    yield "Deconvolution", f"convolution_param {{ {window} }}", [(n, c, s // 2, s // 2)], 1
    for operation in ("SUM", "PROD", "MAX"):
        yield f"Eltwise {operation}", f"eltwise_param {{ operation: {operation} }}", [x, x], 1
    yield "Embed", f"embed_param {{ input_dim: {8 * k} num_output: {4 * c} }}", [(8 * n, s)], 1
    yield "EuclideanLoss", "", [x, x], 1
    yield "Filter", "", [x, (n,)], 1
    yield "HingeLoss", "", [rows, rows[:1]], 1
    yield "Im2col", "convolution_param { kernel_size: 3 pad: 1 }", [(n, c // 4, s, s)], 1
    yield "InfogainLoss", "", [(n, 8, s, s), labels, (8, 8)], 1
    yield "InnerProduct", f"inner_product_param {{ num_output: {k} }}", [(4 * n, 4 * k)], 1
    yield "LRN within", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 }", [x], 1
    for layer_type in ("LSTM", "RNN"):
        yield layer_type, f"recurrent_param {{ num_output: {4 * c} }}", [(*steps, 4 * c), steps], 1
    yield "LSTMUnit", "", [(1, 8 * n, k), (1, 8 * n, 4 * k), (1, 8 * n)], 2
    yield "MultinomialLogisticLoss", "", [rows, rows[:1]], 1
    yield "Parameter", f"parameter_param {{ shape {{ dim: {list(rows)} }} }}", [], 1
    for pool in ("MAX", "AVE"):
        yield (
            f"Pooling {pool}",
            f"pooling_param {{ pool: {pool} kernel_size: 3 stride: 2 }}",
            [x],
            1,
        )
    yield "Power", "power_param { power: 0.75 scale: 2 shift: 1 }", [x], 1
    yield "Reduction", "reduction_param { operation: SUMSQ axis: 2 }", [x], 1
    yield "Reshape", "reshape_param { shape { dim: [0, 2, -1] } }", [x], 1
    yield "Scale", "scale_param { bias_term: true }", [x], 1
    yield "SigmoidCrossEntropyLoss", "", [x, x], 1
    yield "Slice", "", [x], 2
    yield "SoftmaxWithLoss", "", [rows, rows[:1]], 1
    yield "SoftmaxWithLoss pixels", "", [(n, 21, s, s), labels], 1
    yield "Split", "", [x], 2
    yield "SPP", "spp_param { pyramid_height: 3 }", [x], 1
    yield "Tile", "tile_param { tiles: 3 }", [x], 1


SIZES = {"small": (1, 16, 8), "large": (16, 64, 56)}


def measure_median_ms(function, seconds):
    """Return the median ms of ``function``. The imports are local for `CAFFE_SCRIPT`."""
    import statistics
    import time

    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[2:])


CAFFE_SCRIPT = f"""
import json, sys
import caffe, numpy as np
{inspect.getsource(measure_median_ms)}
for seconds in map(float, sys.stdin):
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    for name, value in np.load("inputs.npz").items():
        net.blobs[name].data[...] = value
    for blob in net.layer_dict["subject"].blobs:
        blob.data[...] = np.random.uniform(-0.05, 0.05, blob.data.shape)
    net.forward(), net.backward()
    i = list(net._layer_names).index("subject")
    steps = (lambda: net._forward(i, i), lambda: net._backward(i, i))
    print(json.dumps([measure_median_ms(step, seconds) for step in steps]), flush=True)
"""


def build_prototxt(layer_type, settings, shapes, top_count):
    """Return a prototxt in which Caffe runs the layer's backward, between a Bias and a loss."""
    layer, text = jcaffe.registry.get(layer_type), ""
    for i, shape in enumerate(shapes):
        block = f"input_param {{ shape {{ dim: {list(shape)} }} }}"
        text += f'layer {{ type: "Input" top: "x{i}" {block} }}'
        if layer.differentiable and not layer.is_label(i, len(shapes)):
            text += f'layer {{ type: "Bias" bottom: "x{i}" top: "x{i}" bias_param {{ axis: 0 }} }}'
    blob_fields = [f'bottom: "x{i}"' for i in range(len(shapes))] + [
        f'top: "y{i}"' for i in range(top_count)
    ]
    text += f'layer {{ name: "subject" type: "{layer_type}" {" ".join(blob_fields)} {settings} }}'
    for i in range(top_count * (layer.differentiable and not layer.loss)):
        text += f'layer {{ type: "Reduction" bottom: "y{i}" top: "sum{i}" loss_weight: 1 }}'
    return text


def jit_with_buffer_reuse(function, *args):
    """Return a jitted call of ``function`` that donates the previous call's results."""
    jitted = jax.jit(lambda previous, *args: function(*args), donate_argnums=0, keep_unused=True)
    shapes = jax.eval_shape(function, *args)
    results = [jax.tree.map(lambda s: jax.device_put(np.zeros(s.shape, s.dtype)), shapes)]

    def call_with_donation():
        results[0] = jax.block_until_ready(jitted(results[0], *args))
        return results[0]

    return call_with_donation


def time_jcaffe_layer(node, xs, args):
    """Return the milliseconds of the forward and, if the layer has one, of the backward."""
    layer, call, rng = node.layer, node.call, np.random.default_rng(0)
    blobs = {
        s.name: rng.uniform(-0.05, 0.05, s.shape).astype(np.float32) for s in node.parameter_refs
    }
    params, state = get_node_blobs(node, {"subject": blobs}, {"subject": blobs})
    allows_channels_last = layer.allows_channels_last or (lambda cfg, x: True)
    accepts_channel_axis = "channel_axis" in get_keywords(layer.forward) and xs[0].ndim == 4
    if (
        accepts_channel_axis
        and allows_channels_last(node.cfg, layer.pack_bottoms(xs))
        and not args.channels_first
    ):
        call = call._replace(channel_axis=-1)
        xs = tuple(np.moveaxis(x, 1, -1) if x.ndim == 4 else x for x in xs)

    def bind_arguments(function, *args):
        if layer.host:
            return lambda: function(*jax.tree.map(np.asarray, args))
        return jit_with_buffer_reuse(function, *jax.device_put(args))

    arguments = (params, xs), (state, None if layer.host else jax.random.key(0))
    forward = bind_arguments(call.forward, *arguments)
    times = [measure_median_ms(forward, args.seconds)]
    if layer.differentiable:
        ys, _, residuals = forward()

        def backward(*args):
            dparams, dxs = call.backward(*args)
            return dparams, [dx for i, dx in enumerate(dxs) if not layer.is_label(i, len(xs))]

        dys = tuple(np.ones(y.shape, y.dtype) for y in ys)
        times.append(
            measure_median_ms(
                bind_arguments(backward, *arguments, ys, residuals, dys), args.seconds
            )
        )
    return times


def measure_rows(size, caffe, directory, args):
    for name, *case in sorted(generate_cases(*SIZES[size]), key=lambda case: case[0].lower()):
        layer_type = name.split()[0]
        if args.types and layer_type not in args.types:
            continue
        text = build_prototxt(layer_type, *case)
        node = next(
            n for n in jcaffe.Net.from_string(text, "train").plan.nodes if n.name == "subject"
        )
        xs = points.draw_random_bottoms(node, case[1], np.random.default_rng(0), np.float32)
        jcaffe_times, caffe_times = time_jcaffe_layer(node, xs, args), []
        if caffe and layer_type not in ("Clip", "Swish"):
            (directory / "net.prototxt").write_text(text)
            np.savez(directory / "inputs.npz", **{f"x{i}": x for i, x in enumerate(xs)})
            print(args.seconds, file=caffe.stdin, flush=True)
            caffe_times = json.loads(caffe.stdout.readline())
        if len(jcaffe_times) == 2:
            jcaffe_times, caffe_times = (
                [*jcaffe_times, sum(jcaffe_times)],
                caffe_times and [*caffe_times, sum(caffe_times)],
            )
        cells = [name]
        for jcaffe_ms, caffe_ms in itertools.zip_longest(
            jcaffe_times, caffe_times[: len(jcaffe_times)]
        ):
            cells += [f"{jcaffe_ms:.3f}", f"{caffe_ms / jcaffe_ms:.2f}x" if caffe_ms else ""]
        yield cells + [""] * (7 - len(cells))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--sizes", type=lambda text: text.split(","), default=list(SIZES))
    parser.add_argument("--seconds", type=float, default=0.1, help="duration per measurement")
    parser.add_argument("--channels-first", action="store_true", help="keep Caffe's layout")
    args = parser.parse_args()
    if unknown := set(args.types) - {
        case[0].split()[0] for case in generate_cases(*SIZES["small"])
    }:
        parser.error(f"no case for {', '.join(sorted(unknown))}")
    with contextlib.ExitStack() as stack:
        directory, caffe = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        if CAFFE_PYTHON.exists():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            env = os.environ | {"GLOG_minloglevel": "2", "PYTHONPATH": ""}
            child = subprocess.Popen(
                [CAFFE_PYTHON, "-c", CAFFE_SCRIPT], cwd=directory, env=env, **pipes
            )
            caffe = stack.enter_context(child)
        for size in args.sizes:
            header = [
                f"{size}, ms",
                "forward",
                "vs Caffe",
                "backward",
                "vs Caffe",
                "both",
                "vs Caffe",
            ]
            print(
                Table(
                    header, list(measure_rows(size, caffe, directory, args)), numeric=range(1, 7)
                ).to_text()
            )
            print()


if __name__ == "__main__":
    main()
