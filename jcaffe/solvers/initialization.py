"""The initial blobs of a run: filler values, overridden by weights files."""

from collections.abc import Sequence
from pathlib import Path

import jax
from jax.typing import DTypeLike

from jcaffe import formats
from jcaffe.errors import WeightsError, emit_warning
from jcaffe.formats.weights import group_layers_by_name
from jcaffe.graph import ParameterTree, weights
from jcaffe.net import Net
from jcaffe.solvers.evaluation import TestNetEvaluator


def init_blobs(
    net: Net,
    evaluators: Sequence[TestNetEvaluator],
    key: jax.Array,
    files: Sequence[Path],
    dtype: DTypeLike,
    partial: bool,
) -> tuple[ParameterTree, ParameterTree]:
    """Return ``params`` and ``state`` for the training net and the test nets' private blobs."""
    plans = [net.plan, *(evaluator.net.plan for evaluator in evaluators)]
    names = {node.spec.name for plan in plans for node in plan.nodes if node.parameter_refs}
    stored, source = _merge_weights_files(files, names), ", ".join(map(str, files))
    loaded = weights.match_stored_weights(net.plan, stored, source, partial=True) if files else {}
    params, state = weights.initialize_missing_weights(net.plan, loaded, key, dtype)
    for evaluator in evaluators:
        state |= init_private_blobs(evaluator, key, dtype, stored, source)
        untrained = [ref for ref in evaluator.private_slots if ref.kind == "param" and ref.lr_mult]
        if missing := {ref.owner[0] for ref in untrained} - {layer.name for layer in stored}:
            message = (
                f'{evaluator.net.definition.source}: layer "{min(missing)}" of test net '
                f"{evaluator.index} is not in the training net or in a weights file"
            )
            if not partial:
                raise WeightsError(
                    f"{message}, so the tests would score untrained weights. Rename it to match "
                    "a trained layer, or set lr_mult: 0 to keep the values of its fillers"
                )
            emit_warning(f"{message}, so it keeps the values of its fillers")
    return params, state


def init_private_blobs(
    evaluator: TestNetEvaluator,
    key: jax.Array,
    dtype: DTypeLike,
    stored: Sequence[formats.StoredLayer] = (),
    source: str = "",
) -> ParameterTree:
    """Return a test net's private blobs as entries of ``run.state``."""
    plan = evaluator.private_plan
    names = {ref.owner[0] for ref in evaluator.private_slots if ref.kind != "carry"}
    matching = [layer for layer in stored if layer.name in names]
    loaded = weights.match_stored_weights(plan, matching, source, partial=True) if matching else {}
    return evaluator.to_state_entries(
        evaluator.private_slots, *weights.initialize_missing_weights(plan, loaded, key, dtype)
    )


def _merge_weights_files(files: Sequence[Path], layer_names: set[str]) -> list[formats.StoredLayer]:
    """Read ``files`` in order. A later layer replaces earlier layers with the same name."""
    latest: dict[str, list[formats.StoredLayer]] = {}
    for path in files:
        layers = group_layers_by_name(formats.read_weights(path))
        # For a single file, `weights.match_stored_weights` raises a more detailed error.
        if len(files) > 1 and layer_names.isdisjoint(layers):
            raise WeightsError(f"{path}: no layer matches the name of a layer in the net")
        latest |= layers
    return [layer for layers in latest.values() for layer in layers]
