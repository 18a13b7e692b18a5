"""Helpers that export and run a model without the exporter's own check."""

import numpy as np
import onnx
import onnxruntime

import jcaffe
from tests.support.compare import assert_close


def load_runner(path):
    """Validate a model, and return ``run(inputs) -> outputs``, which uses ONNX Runtime."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    input_names, output_names = (
        [argument.name for argument in arguments]
        for arguments in (session.get_inputs(), session.get_outputs())
    )

    def run(inputs):
        actual = session.run(
            None, {name: np.asarray(inputs[name], np.float32) for name in input_names}
        )
        return dict(zip(output_names, actual, strict=True))

    return run


def export_and_load(directory, net, params, state, **options):
    """Export a net, and return the function that runs its model."""
    jcaffe.onnx.export(net, params, state, directory / "net.onnx", check=False, **options)
    return load_runner(directory / "net.onnx")


def assert_onnx_matches_net(directory, net, params, state, *batches, **options):
    """Assert that one model matches the net on every batch. Return the last batch's outputs."""
    run = export_and_load(directory, net, params, state, **options)
    output_names = options.get("outputs") or [
        blob for blob in net.outputs if blob not in net.inputs
    ]
    for inputs in batches:
        actual = run(inputs)
        assert_close(actual, net.apply(params, state, inputs, outputs=output_names)[0], 1e-4)
    return actual


def assert_onnx_matches_layer(directory, layer, *extra_bottoms, **options):
    """Assert that a `OneLayer` matches its model on its own and extra bottoms. Return top 0."""
    batches = [dict(zip(layer.inputs, bottoms, strict=True)) for bottoms in extra_bottoms]
    weights = layer.params, layer.state
    return assert_onnx_matches_net(
        directory, layer.net, *weights, *batches, layer.inputs, **options
    )["y0"]


def read_operator_types(path):
    """Return the types of a model's operators, in order."""
    return [node.op_type for node in onnx.load(path).graph.node]
