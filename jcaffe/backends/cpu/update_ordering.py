"""Orders each large weight's update after its last read, so that XLA updates it in place."""

import functools

import jax

from jcaffe.graph.ir import ParameterRef, ParameterTree, Plan
from jcaffe.kernels.cpu.scheduling import CHUNK_ELEMENTS, delay_on_cpu


def order_updates(plan: Plan, grads: ParameterTree) -> ParameterTree:
    """``grads``, of which each large one depends on the gradient of the nearest earlier weight.

    XLA copies a weight to update it, unless it can prove that the backward pass has read it. A
    later dependency would keep the gradient's buffer from holding that pass's other temporaries.
    """
    ordered = dict(grads)
    for layer, ref in _find_upstream_weights(plan).items():
        delay = functools.partial(_delay_large_gradient, ref.read(grads, {}))
        ordered[layer] = jax.tree.map(delay, grads[layer])
    return ordered


def _delay_large_gradient(dependency: jax.Array, dw: jax.Array) -> jax.Array:
    return delay_on_cpu(dw, dependency) if dw.size > CHUNK_ELEMENTS // 4 else dw


def _find_upstream_weights(plan: Plan) -> dict[str, ParameterRef]:
    """For each layer that owns weights, a trainable one that its bottoms depend on, if any."""
    refs_by_blob: dict[str, ParameterRef] = {}
    refs_by_layer: dict[str, ParameterRef] = {}
    for node in plan.nodes:
        upstream = [refs_by_blob[blob] for blob in node.bottoms if blob in refs_by_blob]
        trainable = [ref for ref in node.parameter_refs if ref.kind == "param" and ref.lr_mult]
        for ref in trainable if upstream else ():
            refs_by_layer.setdefault(ref.owner[0], upstream[0])
        if nearest := trainable or upstream:
            refs_by_blob |= dict.fromkeys(node.tops, nearest[-1])
    return refs_by_layer
