"""ONNX Runtime, with all its optimisations, on PyTorch's export of the net."""

import numpy as np
import onnxruntime
import torch

from benchmarks.sides.pytorch import Model


def export_model(directory, job):
    """Write PyTorch's export of a job's net, and return its path."""
    model, path = Model(directory, job), directory / f"{job}.onnx"
    with np.load(directory / f"{job}.npz") as arrays:
        example = tuple(torch.from_numpy(arrays[name]) for name in model.inputs)
    torch.onnx.export(model, example, path, input_names=model.inputs, dynamo=False)
    return path


def create_call(directory, job, variant):
    providers = [p for p in onnxruntime.get_available_providers() if p.startswith(("CUDA", "CPU"))]
    session = onnxruntime.InferenceSession(export_model(directory, job), providers=providers)
    names = [model_input.name for model_input in session.get_inputs()]
    return lambda batch: session.run(None, {name: batch[name] for name in names})[0]
