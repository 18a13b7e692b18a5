"""Times the forks' layers, each as a one-layer net, against ONNX Runtime and OpenCV 4.

    python -m benchmarks.forks [TYPE ...] [--shrink 4] [--seconds 1]

The sizes are those of the nets that the layers come from; --shrink divides height and width. ONNX
Runtime runs jcaffe's export. OpenCV is included if it has the layer and its result matches.
The sides are interleaved in one process, from NumPy arrays to a NumPy array.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import jax
import numpy as np

import jcaffe
from benchmarks.export import create_non_spinning_session
from benchmarks.facades import measure_interleaved_ms
from jcaffe import dnn, onnx
from jcaffe._utils.tables import Table

POOLING_FIELDS = "pooled_h: 7 pooled_w: 7 spatial_scale: 0.0625"
CORRELATION_FIELDS = "kernel_size: 1 max_displacement: 20 pad: 20 stride_2: 2"
REGIONS, INFO = "regions", "info"

# Each layer's block, and its bottoms as (C, H, W).
LAYERS = {
    "Normalize": ("norm_param { across_spatial: false channel_shared: false }", (512, 38, 38)),
    "ShuffleChannel": ("shuffle_channel_param { group: 3 }", (240, 28, 28)),
    "Interp": ("interp_param { zoom_factor: 8 }", (21, 60, 60)),
    "Upsample": ("upsample_param { scale: 2 }", (128, 52, 52)),
    "Mish": ("", (64, 208, 208)),
    "PixelShuffle": ("pixel_shuffle_param { upscale_factor: 2 }", (256, 96, 96)),
    "Resample": ("resample_param { factor: 4 }", (2, 112, 256)),
    "ImResize": ("imresize_param { factor: 8 }", (57, 46, 82)),
    "Nms": ("nms_param { num_parts: 18 max_peaks: 64 }", (57, 368, 656)),
    "Correlation": (f"correlation_param {{ {CORRELATION_FIELDS} }}", (256, 48, 64), (256, 48, 64)),
    "FlowWarp": ("", (3, 384, 512), (2, 384, 512)),
    "ROIPooling": (f"roi_pooling_param {{ {POOLING_FIELDS} }}", (512, 38, 50), REGIONS),
    "PSROIPooling": (
        "psroi_pooling_param { output_dim: 21 group_size: 7 spatial_scale: 0.0625 }",
        (1029, 38, 50),
        REGIONS,
    ),
    "ROIAlign": (
        f"roi_align_param {{ {POOLING_FIELDS} sampling_ratio: 2 }}",
        (256, 38, 50),
        REGIONS,
    ),
    "Proposal": (
        "proposal_param { ratio: [0.5, 1, 2] scale: [8, 16, 32] min_size: 0 }",
        (18, 38, 50),
        (36, 38, 50),
        INFO,
    ),
    "DeformableConvolution": (
        "deformable_convolution_param { num_output: 512 kernel_size: 3 pad: 1 deformable_group: 1 "
        'weight_filler { type: "xavier" } }',
        (512, 38, 50),
        (18, 38, 50),
    ),
    "MultiStageMeanfield": (
        "multi_stage_meanfield_param { num_iterations: 5 }",
        *[(21, 250, 250)] * 2,
        (3, 250, 250),
    ),
}


def generate_inputs(specs, shrink):
    rng, arrays = np.random.default_rng(0), {}
    image_size = 16 * (np.array(specs[0][1:]) // shrink)
    for i, spec in enumerate(specs):
        if spec == REGIONS:
            corners = np.sort(rng.uniform(0, image_size[::-1] - 1, (300 // shrink, 2, 2)), axis=1)
            value = np.pad(corners.reshape(-1, 4), ((0, 0), (1, 0)))
        elif spec == INFO:
            value = [[*image_size, 1]]
        else:
            value = rng.uniform(0, 1, (1, spec[0], spec[1] // shrink, spec[2] // shrink))
        arrays[f"x{i}"] = np.float32(value)
    return arrays


def create_dnn_call(module, directory):
    net = module.readNetFromCaffe(
        str(directory / "net.prototxt"), str(directory / "net.caffemodel")
    )

    def run_forward(batch):
        for name, value in batch.items():
            net.setInput(value, name)
        return net.forward()

    return run_forward


def matches_expected(call, batch, expected):
    actual, scale = np.ravel(call(batch)), np.abs(expected).max()
    return actual.size == expected.size and np.abs(actual - expected.ravel()).max() <= 1e-3 * scale


def create_calls(layer_type, batch, directory):
    """Return the calls that compute one layer: two of jcaffe's, then the other frameworks'."""
    text = "".join(
        f'input: "{k}" input_shape {{ dim: {list(x.shape)} }}\n' for k, x in batch.items()
    )
    bottom_fields = "".join(f'bottom: "{name}" ' for name in batch)
    settings = LAYERS[layer_type][0]
    text += f'layer {{ name: "y" type: "{layer_type}" {bottom_fields} top: "y" {settings} }}'
    (directory / "net.prototxt").write_text(text)
    net = jcaffe.Net.from_string(text)
    weights = net.init(jax.random.key(0))
    net.save(directory / "net.caffemodel", *weights)
    onnx.export(net, *weights, directory / "net.onnx", fixed_batch=True, check=False)
    session = create_non_spinning_session(directory / "net.onnx")
    input_names = [model_input.name for model_input in session.get_inputs()]
    calls = {
        "Net.apply": lambda batch: np.asarray(net.apply(*weights, batch)[0]["y"]),
        "dnn": create_dnn_call(dnn, directory),
        "ONNX Runtime": lambda batch: session.run(None, {k: batch[k] for k in input_names})[0],
    }
    expected = calls["Net.apply"](batch)
    for name, call in calls.items():
        assert matches_expected(call, batch, expected), f"{name} differs on {layer_type}"
    try:
        if matches_expected(opencv := create_dnn_call(cv2.dnn, directory), batch, expected):
            calls["OpenCV"] = opencv
    except (AttributeError, cv2.error):  # OpenCV 5, or a layer that it lacks.
        pass
    return calls


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=list(LAYERS))
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="duration per layer")
    args = parser.parse_args()
    header = ["Layer, ms", "Net.apply", "dnn", "ONNX Runtime", "OpenCV", "vs best other"]
    rows = []
    for layer_type in args.types:
        batch = generate_inputs(LAYERS[layer_type][1:], args.shrink)
        with tempfile.TemporaryDirectory() as directory:
            calls = create_calls(layer_type, batch, Path(directory))
        times = measure_interleaved_ms(list(calls.values()), batch, args.seconds)
        cells = [*(f"{ms:.3g}" for ms in times), ""][:4]
        rows.append([layer_type, *cells, f"{min(times[2:]) / times[0]:.2f}x"])
    print(Table(header, rows, numeric=range(1, len(header))).to_text())


if __name__ == "__main__":
    main()
