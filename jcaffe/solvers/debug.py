"""``debug_info``: the mean magnitude of every blob and gradient, for diagnosing divergence."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.net import Inputs, Net
from jcaffe.registry.values import is_floating
from jcaffe.solvers.stepping import Run, derive_pass_key


class MagnitudeReporter:
    """Runs an additional forward and backward pass that retains every blob."""

    def __init__(self, net: Net) -> None:
        self.net = net
        is_split = any(node.layer.splits_program for node in net.plan.nodes)
        self._compiled = self._compute_magnitudes if is_split else jax.jit(self._compute_magnitudes)

    def _compute_magnitudes(self, run: Run, batch: Inputs) -> Any:
        net = self.net
        blobs = [top for node in net.plan.nodes for top in node.tops]
        consumed = {bottom for node in net.plan.nodes for bottom in node.bottoms}

        def compute_loss(params: Any, nudges: Any) -> Any:
            result = net.run(
                params,
                run.state,
                batch,
                key=derive_pass_key(run),
                loss=True,
                outputs=blobs,
                nudges=nudges,
            )
            return result.loss, result.outputs

        values = compute_loss(run.params, None)[1]
        zeros = {
            name: jnp.zeros_like(values[name])
            for name in consumed - {*net.plan.inputs.values()}
            if is_floating(values[name])
        }
        grads, diffs = jax.grad(compute_loss, (0, 1), has_aux=True)(run.params, zeros)[0]
        arrays = (values, run.params, diffs, grads)
        return jax.tree.map(lambda x: jnp.abs(x).mean(dtype=jnp.float32), arrays)

    def format_lines(self, run: Run, batch: Inputs) -> Iterator[str]:
        """Yield Caffe's log lines: tops and weights in layer order, then gradients in reverse."""
        values, params, diffs, grads = jax.device_get(self._compiled(run, batch))
        nodes = self.net.plan.nodes
        for direction, field, kind, blobs, weights, order in (
            ("Forward", "top", "data", values, params, nodes),
            ("Backward", "bottom", "diff", diffs, grads, nodes[::-1]),
        ):
            for node in order:
                prefix = f"    [{direction}] Layer {node.name},"
                pairs = zip(getattr(node.spec, field), getattr(node, f"{field}s"), strict=False)
                for name, blob in pairs:
                    if blob in blobs:
                        yield f"{prefix} {field} blob {name} {kind}: {blobs[blob]:g}"
                for i, ref in enumerate(node.parameter_refs):
                    if ref.kind == "param":
                        yield f"{prefix} param blob {i} {kind}: {ref.read(weights, {}):g}"
