"""`export`, which converts a net and its weights to a verified ONNX file."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jcaffe.errors import WeightsError, add_error_location
from jcaffe.formats.files import FilePath, check_path, create_atomic_path
from jcaffe.graph import ParameterTree, Plan, Shape
from jcaffe.graph.file_usage import check_output
from jcaffe.net import Net, check_is_net
from jcaffe.onnx.check import Arrays, Checker, validate_model
from jcaffe.onnx.convert import add_export_context, convert_plan
from jcaffe.onnx.dynamic import DynamicShapes, Shapes
from jcaffe.onnx.lookup import ExportError, get_rule
from jcaffe.onnx.model import Model
from jcaffe.passes.prune import prune_plan
from jcaffe.runtime import blob_arguments
from jcaffe.runtime.call_arguments import check_weights

Dims = dict[str, tuple[int | str, ...]]


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `export`. Its string form is the output of ``jcaffe export``.

    Attributes:
        files: The model's path, then the external data file's if the weights need one.
        inputs: Input shapes by name, with a string for each dynamic size.
        outputs: Output shapes, in the same form.
        checked: The input shapes of each run of the check.
        difference: The maximum difference that the check found, relative to the blob's maximum
            absolute value. None if ``check`` is false.
        notes: Descriptions of where the model's behaviour differs from the net's.
    """

    files: tuple[Path, ...]
    inputs: Dims
    outputs: Dims
    checked: tuple[dict[str, Shape], ...]
    difference: float | None
    notes: tuple[str, ...]

    def __str__(self) -> str:
        def format_shapes(shapes: Mapping[str, Sequence[Any]]) -> list[str]:
            return [f"{name} ({', '.join(map(str, dims))})" for name, dims in shapes.items()]

        lines = [f"Wrote {' and '.join(map(str, self.files))}"]
        lines += [f"  input   {text}" for text in format_shapes(self.inputs)]
        lines += [f"  output  {text}" for text in format_shapes(self.outputs)]
        lines += [f"  checked {', '.join(format_shapes(shapes))}" for shapes in self.checked]
        if self.difference is not None:
            lines.append(
                f"Largest difference between ONNX Runtime and jcaffe: {self.difference:.1e} "
                "of the blob's scale"
            )
        return "\n".join([*lines, *self.notes])


def export(
    net: Net,
    params: ParameterTree,
    state: ParameterTree,
    path: FilePath,
    *,
    outputs: Sequence[str] | None = None,
    fixed_batch: bool = False,
    dynamic_size: bool = False,
    inputs: Mapping[str, Any] | None = None,
    check: bool = True,
) -> Report:
    """Write a net as an ONNX model and check it in ONNX Runtime. A failure modifies no file.

    Args:
        net: The net to export.
        params: Its parameters, from `Net.init` or `Net.load`.
        state: Its state, from the same call.
        path: The output file. Weights above protobuf's 2 GB limit go to ``<path>.data``.
        outputs: The names of the blobs to export. The default is the net's outputs.
        fixed_batch: Whether to keep the batch size that the net was built with.
        dynamic_size: Whether the inputs' height and width are dynamic too.
        inputs: Arrays for the check, by input name. The default is random arrays.
        check: Whether to compare ONNX Runtime's outputs with jcaffe's.

    Returns:
        A `Report` of the files, the model's shapes and the result of the check.

    Raises:
        ExportError: A layer cannot be exported, or the model fails the check.
        WeightsError: ``params`` or ``state`` lacks a layer's blobs.
    """
    check_is_net(net)
    check_path(path, "the last argument, path,")
    check_weights(net.plan, params, state)
    check_output(net.plan, net.root, path)
    plan = _prune_to_outputs(net.plan, outputs)
    for node in plan.nodes:
        with add_export_context(plan, node):
            get_rule(node)
    params, state = _collect_weights(plan, params, state)
    dynamic_shapes = DynamicShapes(plan, dynamic_batch=not fixed_batch, dynamic_size=dynamic_size)
    batches = (
        None
        if inputs is None
        else _create_check_batches(_prepare_inputs(net.plan, plan, inputs), dynamic_shapes)
    )
    input_names = {blob: name for name, blob in net.plan.inputs.items() if blob in plan.inputs}
    model = Model(*convert_plan(plan, params, state, dynamic_shapes), dynamic_shapes, input_names)

    runs: list[Shapes] = []
    differences: list[float] = []
    with (
        create_atomic_path(path) as staged_path,
        tempfile.TemporaryDirectory(
            prefix=f"{staged_path.name}.", dir=staged_path.parent
        ) as directory,
    ):
        # A large model stores its data file's name, so both are written with their final names.
        model_path = Path(directory, Path(os.path.realpath(path)).name)
        with add_error_location(path, ExportError):
            data_path = model.save(model_path, net.name or "net")
        validate_model(model_path)
        if check:
            checker = Checker(model_path, model, plan, params, state)
            runs = (
                dynamic_shapes.choose_check_shapes()
                if batches is None
                else [_get_shapes(batch) for batch in batches]
            )
            results = (
                map(checker.check_random_inputs, runs)
                if batches is None
                else map(checker.check_inputs, batches)
            )
            differences = list(results)
        if data_path:
            with create_atomic_path(staged_path.with_name(data_path.name)) as staged_data_path:
                data_path.replace(staged_data_path)
        model_path.replace(staged_path)

    return Report(
        files=(Path(path), *([staged_path.with_name(data_path.name)] if data_path else [])),
        inputs={model.names[blob]: dynamic_shapes.get_dims(blob) for blob in plan.inputs},
        outputs={model.names[blob]: dynamic_shapes.get_dims(blob) for blob in plan.outputs},
        checked=tuple({model.names[b]: shapes[b] for b in plan.inputs} for shapes in runs),
        difference=max(differences, default=None),
        notes=tuple(
            f'"{node.name}" starts each run from a zero state. To continue a sequence across '
            "runs, set expose_hidden in its recurrent_param."
            for node in plan.nodes
            if any(ref.kind == "carry" for ref in node.parameter_refs)
        ),
    )


def _prune_to_outputs(plan: Plan, outputs: Sequence[str] | None) -> Plan:
    """Return the subplan that computes ``outputs``, with its inputs in prototxt order."""
    input_blobs = list(plan.inputs.values())
    requested_outputs = list(dict.fromkeys(blob_arguments.resolve_output_names(plan, outputs)))
    if outputs is None:  # An unused input, such as a label, is not exported as an output.
        requested_outputs = [blob for blob in requested_outputs if blob not in input_blobs]
    if not requested_outputs:
        raise ExportError(f"{plan.source}: there is no output to export. Name one with --outputs")
    pruned = prune_plan(plan, input_blobs, requested_outputs)
    return dataclasses.replace(pruned, inputs={b: b for b in input_blobs if b in pruned.inputs})


def _collect_weights(plan: Plan, params: ParameterTree, state: ParameterTree) -> tuple[Any, Any]:
    """Return the plan's params and state as flat dicts, with float32 floats and zero carries."""
    trees: tuple[Any, Any] = ({}, {})
    for node in plan.nodes:
        for ref in node.parameter_refs:
            with add_error_location(f"{node.location}: it has no weights", WeightsError):
                value = np.zeros(ref.shape) if ref.kind == "carry" else ref.read(params, state)
            layer, blob = ref.owner
            tree = trees[ref.kind != "param"]
            tree.setdefault(layer, {})[blob] = np.asarray(
                value, np.float32 if ref.dtype is None else ref.dtype
            )
    return trees


def _prepare_inputs(
    full_plan: Plan, plan: Plan, inputs: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    blobs = blob_arguments.convert_inputs(full_plan, inputs)
    blob_arguments.check_required_inputs(full_plan, plan, blobs)
    return {blob: np.asarray(blobs[blob], np.float32) for blob in plan.inputs}


def _get_shapes(arrays: Arrays) -> Shapes:
    return {blob: array.shape for blob, array in arrays.items()}


def _create_check_batches(inputs: Arrays, dynamic_shapes: DynamicShapes) -> list[Arrays]:
    """Return ``inputs`` and, if the batch is dynamic, a copy enlarged by repeating items."""
    shapes = dynamic_shapes.enlarge_batch(_get_shapes(inputs))
    if shapes == _get_shapes(inputs):
        return [inputs]
    padding = {blob: np.subtract(shapes[blob], x.shape) for blob, x in inputs.items()}
    return [
        inputs,
        {
            b: np.pad(x, [(0, n) for n in padding[b]], "wrap") if x.ndim else x
            for b, x in inputs.items()
        },
    ]
