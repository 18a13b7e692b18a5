"""Exposes the gradients of intermediate blobs, by adding a perturbation input to each."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.errors import SourceLocation
from jcaffe.graph.ir import Node, Plan, create_node
from jcaffe.graph.names import make_unique_name


def get_perturbation_name(plan: Plan, blob: str) -> str:
    """The name of the input that `add_perturbations` adds to ``blob``."""
    return make_unique_name(f"{blob}(nudge)", plan.shapes)


def add_perturbations(plan: Plan, blobs: Collection[str]) -> Plan:
    """Add a perturbation input to each of ``blobs``. Its gradient equals the blob's."""
    values, inputs = dict(plan.values), dict(plan.inputs)
    nodes: list[Node] = []

    def get_unperturbed_name(blob: str) -> str:
        return make_unique_name(f"{blob}(bare)", plan.shapes) if blob in blobs else blob

    def create_perturbation_node(blob: str) -> Node:
        name = get_perturbation_name(plan, blob)
        values[get_unperturbed_name(blob)] = values[name] = values[blob]
        inputs[name] = name
        node = create_node(
            name,
            _add_perturbation,
            (get_unperturbed_name(blob), name),
            blob,
            values[blob].dtype.kind != "f",
            accepts_integers=True,
            mixed_axes=_get_mixed_axes,
        )
        return dataclasses.replace(
            node, location=SourceLocation(f'{plan.source}: the nudge of "{blob}"')
        )

    for blob in plan.inputs.keys() & blobs:
        inputs[blob] = get_unperturbed_name(blob)
        nodes.append(create_perturbation_node(blob))
    for node in plan.nodes:
        nodes.append(dataclasses.replace(node, tops=tuple(map(get_unperturbed_name, node.tops))))
        nodes.extend(create_perturbation_node(top) for top in node.tops if top in blobs)
    return dataclasses.replace(plan, nodes=tuple(nodes), values=values, inputs=inputs)


def _add_perturbation(is_integer: bool, params: Any, xs: tuple[jax.Array, ...]) -> jax.Array:
    blob, perturbation = xs
    if is_integer:  # A float sum would round the blob.
        perturbation = perturbation.astype(blob.dtype)
    return blob + jnp.broadcast_to(perturbation, blob.shape)


def _get_mixed_axes(cfg: bool, xs: Any) -> tuple[()]:
    return ()
