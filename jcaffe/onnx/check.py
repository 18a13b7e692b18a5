"""Compares an exported model in ONNX Runtime with jcaffe.

A rounding error can change an argmax or a detection, and a Softmax can mask an error. The graph is
therefore cut at the bottoms of such layers: each cut blob is compared like an output, and both
implementations continue from ONNX Runtime's value.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from jcaffe.graph import Node, ParameterTree, Plan
from jcaffe.graph.names import make_unique_name
from jcaffe.onnx.dynamic import Shapes
from jcaffe.onnx.lookup import ExportError, get_rule
from jcaffe.onnx.model import Model
from jcaffe.runtime import blob_arguments
from jcaffe.runtime.compiler import compile_plan
from jcaffe.runtime.options import ExecutionOptions
from jcaffe.testing.inputs import draw_inputs

Arrays = Mapping[str, np.ndarray]

TOLERANCE = 1e-4  # Relative to a blob's scale, which is its maximum absolute value.
# ONNX Runtime's Sigmoid has an absolute error of up to 2e-7, even for tiny outputs.
SIGMOID_SCALE = 2e-7 / TOLERANCE
MAX_REORDERED_ROWS = 1024


@contextlib.contextmanager
def _wrap_errors(tool_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The exceptions of onnx and onnxruntime share no other base class.
        raise ExportError(f"{tool_name} rejects the model: {str(error).strip()}") from error


def validate_model(path: Path) -> None:
    """Raise `ExportError` if the file violates the ONNX specification or declares wrong shapes."""
    with _wrap_errors("onnx.checker"):
        onnx.checker.check_model(path, full_check=True)


class Checker:
    """Compares an ONNX file with the pruned plan that it was exported from."""

    def __init__(
        self, path: Path, model: Model, plan: Plan, params: ParameterTree, state: ParameterTree
    ) -> None:
        self.path, self.model, self.plan, self.weights = path, model, plan, (params, state)
        self._producers = {top: node for node in plan.nodes for top in node.tops}
        sharp_nodes = [node for node in plan.nodes if get_rule(node).is_sharp(node)]
        self._comparison = _OutputComparison(
            self, {bottom for node in sharp_nodes for bottom in node.bottoms}
        )

    def check_random_inputs(self, shapes: Shapes) -> float:
        """Run `check_inputs` on random inputs, made non-negative if an output is not finite."""
        for transform in (np.positive, np.abs):
            inputs = draw_inputs(self.plan, shapes, np.random.default_rng(0), transform)
            actual, expected = self._comparison.run(inputs)
            if all(np.isfinite(value).all() for value in expected.values()):
                break
        return self._check_outputs(inputs, actual, expected)

    def check_inputs(self, inputs: Arrays) -> float:
        """Return the maximum relative difference. Raise `ExportError` if it exceeds `TOLERANCE`."""
        return self._check_outputs(inputs, *self._comparison.run(inputs))

    def _check_outputs(self, inputs: Arrays, actual: Arrays, expected: Arrays) -> float:
        for blob, value in expected.items():
            if value.size and not np.isfinite(value).any():
                raise ExportError(
                    f'{self.plan.source}: "{blob}" has no finite value to compare. Either the '
                    "weights have diverged, or the check needs real data: pass --inputs"
                )
        differences = self._compute_differences(actual, expected)
        worst_blob = max(differences, key=differences.__getitem__)
        if differences[worst_blob] <= TOLERANCE:
            return differences[worst_blob]
        layer_differences = self._compute_differences(
            *_OutputComparison(self, self.model.names).run(inputs)
        )
        first_mismatch = next(
            (blob for blob in self._producers if layer_differences.get(blob, 0) > TOLERANCE), None
        )
        cause = "No single layer differs: the net amplifies rounding errors on these inputs"
        if first_mismatch is not None:
            cause = f"The first layer to differ is {self._producers[first_mismatch].location}"
        if actual[worst_blob].shape != expected[worst_blob].shape:
            description = (
                f"the shape {actual[worst_blob].shape}, and jcaffe {expected[worst_blob].shape}"
            )
        else:
            description = (
                f"values that differ from jcaffe's by {differences[worst_blob]:.1e} of their scale"
            )
        raise ExportError(f'for "{worst_blob}", ONNX Runtime returns {description}. {cause}')

    def _compute_differences(self, actual: Arrays, expected: Arrays) -> dict[str, float]:
        min_scale = SIGMOID_SCALE if "Sigmoid" in self.model.operator_types else 0
        return {
            blob: compute_relative_difference(actual[blob], value, min_scale, self._is_ranked(blob))
            for blob, value in expected.items()
        }

    def _is_ranked(self, blob: str) -> bool:
        return blob in self._producers and get_rule(self._producers[blob]).ranked


class _OutputComparison:
    """Runs the model and the plan, each with the cut blobs as additional outputs."""

    def __init__(self, checker: Checker, cut_blobs: Collection[str]) -> None:
        plan, self.names, self.weights = checker.plan, checker.model.names, checker.weights
        self.plan = plan
        self.cut_blobs = [b for b in self.names if b in cut_blobs and b not in plan.inputs]
        self.blobs = list(dict.fromkeys((*self.cut_blobs, *plan.outputs)))
        self.session = _create_session(
            checker.path, [self.names[blob] for blob in self.cut_blobs if blob not in plan.outputs]
        )
        self.program = compile_plan(
            dataclasses.replace(
                plan,
                nodes=tuple(map(self._rename_cut_tops, plan.nodes)),
                inputs={blob: blob for blob in (*plan.inputs, *self.cut_blobs)},
                outputs=tuple(map(self._get_computed_name, self.blobs)),
            ),
            ExecutionOptions(use_custom_backward=False, optimise=False),
        )

    def _get_computed_name(self, blob: str) -> str:
        return (
            make_unique_name(f"{blob}(ours)", self.plan.shapes) if blob in self.cut_blobs else blob
        )

    def _rename_cut_tops(self, node: Node) -> Node:
        return dataclasses.replace(node, tops=tuple(map(self._get_computed_name, node.tops)))

    def run(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """Return ONNX Runtime's blobs and jcaffe's blobs."""
        feed = {self.names[blob]: inputs[blob] for blob in self.plan.inputs}
        with _wrap_errors("ONNX Runtime"):
            values = self.session.run([self.names[blob] for blob in self.blobs], feed)
        actual = dict(zip(self.blobs, values, strict=True))
        arguments: Any = {**actual, **inputs}
        with jax.default_matmul_precision("highest"):
            result = self.program(*self.weights, arguments, None)
        blob_arguments.raise_faults(self.plan, result.faults)
        return actual, {
            blob: np.asarray(result.blobs[self._get_computed_name(blob)]) for blob in self.blobs
        }


def _create_session(path: Path, extra_outputs: list[str]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Otherwise each error is logged as well as raised.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.parent)
    )
    # Protobuf merges concatenated messages, so this appends to the graph's outputs.
    extra_graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in extra_outputs])
    content = path.read_bytes() + onnx.ModelProto(graph=extra_graph).SerializeToString()
    with _wrap_errors("ONNX Runtime"):
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def compute_relative_difference(
    actual: np.ndarray, expected: np.ndarray, min_scale: float = 0, ranked: bool = False
) -> float:
    """Return the maximum absolute difference, divided by the scale of ``expected``.

    NaN and infinity must match exactly. With ``ranked``, mismatched rows may match each other in
    any order.
    """
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        actual, expected = actual.astype(float), expected.astype(float)
    scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), min_scale) or 1

    def compute_errors(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            error = np.nan_to_num(np.abs(a - b) / scale, nan=np.inf, posinf=np.inf)
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, error)

    errors = compute_errors(actual, expected)
    if ranked:
        errors = errors.max(axis=-1)
        if 0 < (is_mismatched := errors > TOLERANCE).sum() <= MAX_REORDERED_ROWS:
            pairwise_errors = compute_errors(
                actual[is_mismatched][:, None], expected[is_mismatched]
            ).max(axis=-1)
            errors[is_mismatched] = np.maximum(
                pairwise_errors.min(axis=0), pairwise_errors.min(axis=1)
            )
    return float(errors.max(initial=0))
